"""Sound loops beside the faults that they resemble: only the fault gets a finding."""

import copy

import pytest
import torch
import torch.nn.functional as F
from support import faults, loops
from support.watching import complete, kinds, observed, watched
from torch import nn

import ampteach

BF16 = torch.bfloat16
pytestmark = pytest.mark.usefixtures("lateness")


def trained(model, loss, steps, level, lr=1e-2, kind=torch.optim.Adam):
    return watched(loops.amp(model, loss, BF16, kind(model.parameters(), lr)), steps, level=level)


# divergence


@pytest.mark.parametrize("size", [lambda i: 1.2**i, lambda i: 1 + 40 * max(i - 4, 0)])
def test_weights_that_follow_growing_targets(size, level):
    def loss(model, i):
        x, y = loops.data()
        return F.mse_loss(model(x).float(), (y + 1) * size(i))

    assert observed(trained(loops.mlp(), loss, 50, level, lr=0.1)) == ["divergence"]


def test_a_target_that_runs_away_with_the_model(level):
    def loss(model, i):
        value = model(loops.data()[0]).float()
        return F.mse_loss(value, 2 * value.detach() + 1)

    assert kinds(trained(loops.mlp(), loss, 40, level, 0.01, torch.optim.SGD))[0] == "divergence"


def test_one_easy_batch_does_not_end_a_divergence(level):
    def loss(model, i):
        return loops.mse(model, i) * (1e-12 if i == 15 else 1)

    assert kinds(trained(loops.mlp(), loss, 22, level, lr=30)) == ["divergence"]


# poisoned_buffer


def with_large_batches(is_large, steps, level, **options):
    def loss(model, i):
        x, y = loops.data()
        return F.mse_loss(model(x * (100 if is_large(i) else 1)).float(), y)

    model = nn.Sequential(nn.Linear(8, 8), nn.BatchNorm1d(8), nn.Linear(8, 1))
    return watched(loops.amp(model, loss, BF16), steps, level=level, **options)


@pytest.mark.parametrize("period", [3, 10, 22])
def test_large_batches_that_recur(period, level):
    report = with_large_batches(lambda i: i % period == period - 1, 48, level, stop=True)
    assert observed(report) == ["poisoned_buffer"]


def test_one_large_batch_counts_only_while_the_statistics_remember_it(level):
    (finding,) = with_large_batches(lambda i: i == 5, 30, level).findings
    assert (finding.kind, finding.step) == ("poisoned_buffer", 5) and "24 steps" in finding.cause
    assert observed(with_large_batches(lambda i: i == 5, 80, level)) == ["poisoned_buffer"]


# lost_updates and standing_still


@pytest.mark.parametrize("offset", [0, 1])
def test_a_model_that_starts_at_the_solution(offset, level):
    teacher = loops.mlp()

    def loss(model, i):
        x = loops.data()[0]
        return F.mse_loss(model(x).float(), teacher(x).detach().float()) + offset

    report = trained(copy.deepcopy(teacher), loss, 30, level)
    assert "standing_still" in observed(report) and "nothing left to learn" in report.caveat


@pytest.mark.parametrize(
    "loss",
    [
        lambda model, i: model(loops.data()[0]).sum() * 0,
        lambda model, i: F.cross_entropy(
            model(loops.data()[0]), torch.full((32,), -100), reduction="sum"
        ),
        lambda model, i: (model(loops.data()[0]) * 1e30 * 1e30).sum().nan_to_num(0, 0, 0),
    ],
)
def test_a_loss_of_zero_that_the_model_has_not_earned(loss, level):
    assert kinds(trained(loops.mlp(2), loss, 14, level))[-1] == "standing_still"


@pytest.mark.parametrize("period", [4, 30])
def test_rewards_that_are_mostly_zero(period, level):
    def loss(model, i):
        return loops.mse(model, i) * (i % period == 0) + 2

    report = trained(loops.mlp(), loss, 90, level)
    assert observed(report) == ["lost_updates"] and "every gradient was 0" in report.caveat


@pytest.mark.parametrize("dies", [False, True])
def test_gradients_that_stay_zero_from_some_step_on(dies, level):
    x, labels = loops.data()[0][:8], torch.arange(8) % 4

    def loss(model, i):
        scores = model(x).float()
        return F.multi_margin_loss((scores - 50).relu() if dies and i > 5 else scores, labels) + 1

    report = trained(loops.mlp(4), loss, 85, level, lr=0.05)
    assert kinds(report) == (["lost_updates"] if dies else []), report


def test_gradients_that_the_loop_clears_are_lost_even_at_a_low_loss(level):
    model = loops.mlp()
    built = loops.amp(model, dtype=BF16, between=lambda *_: model.zero_grad(set_to_none=False))
    report = watched(built, 30, level=level)
    assert kinds(report) == ["lost_updates", "standing_still"]
    assert "the loop set to 0" in report.findings[0].cause


@pytest.mark.parametrize(("factor", "seen"), [(0.1, ["standing_still"]), (0.8, [])])
def test_a_schedule_that_ends_early(factor, seen, level):
    model, optimizer, step = loops.amp(loops.mlp(), dtype=BF16)
    schedule = torch.optim.lr_scheduler.ExponentialLR(optimizer, factor)
    report = watched((model, optimizer, lambda i: step(i) or schedule.step()), 30, level=level)
    assert observed(report) == seen and ("learning rate was below" in str(report)) == bool(seen)
    assert "bisect" not in str(report)


# swallowed_update


@pytest.mark.parametrize("has_gain", [False, True])
def test_a_converged_bf16_model_is_at_fault_only_for_a_weight_that_never_moved(has_gain, level):
    x, labels = loops.data()[0][:8].bfloat16(), torch.arange(8) % 4
    model = nn.Sequential(loops.mlp(16), nn.LayerNorm(16), nn.Linear(16, 4))
    model[1].weight.requires_grad_(has_gain).data.fill_(64)
    model[2].weight.data /= 64

    def loss(model, i):
        return F.cross_entropy(model(x).float(), labels) + 1

    report = trained(model.bfloat16(), loss, 110, level, lr=0.01)
    assert kinds(report) == ["swallowed_update"] * has_gain, report
    assert has_gain or observed(report) == ["swallowed_update"]


@pytest.mark.parametrize(("lr", "seen"), [(2e-5, ["swallowed_update"]), (1e-3, [])])
def test_a_bf16_head_of_which_most_cannot_move(lr, seen, level):
    model = nn.Linear(8, 64, bias=False).bfloat16()
    nn.init.normal_(model.weight, std=0.02)
    report = trained(
        model, lambda model, i: model(loops.data()[0] + 1).float().mean(), 10, level, lr
    )
    assert observed(report) == seen and report.caveat is None


# rounded_state and optimizer_nan


def test_rounded_state_is_found_after_a_skipped_step(level):
    model = nn.Sequential(nn.Embedding(256, 8), nn.Linear(8, 64))

    def loss(model, i):
        for state in optimizer.state.values() if i == 8 else ():
            state["exp_avg_sq"] = state["exp_avg_sq"].half().float()
        return model(torch.randint(256, (64,))).float().square().mean() * (1e9 if i == 8 else 1)

    _, optimizer, step = loops.amp(model, loss, init_scale=256.0)
    first = watched((model, optimizer, step), 12, level=level).findings[0]
    assert (first.kind, first.step) == ("rounded_state", 9) and "exp_avg_sq" in first.cause


def test_rounded_state_is_not_blamed_for_an_update_that_fails_anyway(level):
    def between(scaler, optimizer):
        for state in optimizer.state.values():
            state["exp_avg_sq"] = -state["exp_avg_sq"].bfloat16().float() * 2**20

    report = watched(loops.amp(loops.mlp(), dtype=BF16, between=between), 4, level=level)
    assert kinds(report) == ["optimizer_nan"]
    assert [seen.kind for seen in report.observations] == ["rounded_state"]


def test_the_rerun_that_proves_rounded_state_changes_nothing(level):
    loop, results = faults.FAULTY["offloading_the_state_of_centred_rmsprop"], []
    for watching in (False, True):
        torch.manual_seed(0)
        model, optimizer, step = built = loop.build(False)
        if watching:
            assert kinds(watched(built, loop.steps, level=level))[0] == "rounded_state"
        else:
            list(map(step, range(loop.steps)))
        results.append((model.state_dict(), optimizer.state_dict()["state"]))
    torch.testing.assert_close(*results, rtol=0, atol=0, equal_nan=True)


def test_state_that_is_read_on_a_sampled_step_is_not_said_to_fail_on_it(level):
    def loss(model, i):
        return loops.mse(model, i) * (1e25 if i == 8 else 1)

    first = watched(loops.amp(loops.mlp(), loss, BF16), 30, level=level).findings[0]
    assert first.kind == "optimizer_nan" and first.step <= 8
    assert f"one of the steps from {first.step} to 2" in first.cause


# What a report advises


@pytest.mark.parametrize("in_bf16", [False, True])
def test_bisect_is_advised_only_where_there_are_16_bits(in_bf16, level):
    model = loops.mlp()
    groups = [{"params": model[0].parameters(), "lr": 0}, {"params": model[2].parameters()}]
    optimizer = torch.optim.SGD(groups)
    with ampteach.watch(level=level) as watcher:
        for i in range(12):
            optimizer.zero_grad()
            with torch.autocast("cpu", BF16, enabled=in_bf16):
                loops.mse(model, i).backward()
            optimizer.step()
    (seen,) = complete(watcher).observations
    assert "learning rate" in seen.fix and ("ampteach.bisect(run)" in seen.fix) == in_bf16


def test_a_pass_that_autograd_grad_uses_is_not_thrown_away():
    def loss(model, i):
        x = loops.data()[0].requires_grad_()
        for _ in range(3):
            x = (x + 0.01 * torch.autograd.grad(model(x).sum(), x)[0]).detach().requires_grad_()
        return model(x).float().square().mean()

    assert watched(loops.amp(loops.mlp(), loss, BF16), 12, level="light").caveat is None
