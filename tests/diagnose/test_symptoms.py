"""A run that mostly did not train is never "No finding", and sound code gets only observations."""

import copy
import math
import re

import pytest
import torch
import torch.nn.functional as F
from support import loops
from support.loops import loss_of
from support.watching import complete, kinds, observed, watched
from torch import nn

import ampteach
from ampteach import fixes

BF16 = torch.bfloat16
pytestmark = pytest.mark.usefixtures("lateness")


def guarded(guard, is_bad, steps, level, micro_batches=1, **options):
    model = loops.mlp()
    optimizer = torch.optim.AdamW(model.parameters(), 1e-2)
    step_guard = fixes.StepGuard(optimizer, patience=steps + 1)
    bad = guard if guard in ("output", "loss") else "gradient"
    with ampteach.watch(level=level, **options) as watcher:
        for i in range(steps):
            if guard != "never cleared" or step_guard.skipped == 0:
                optimizer.zero_grad()
            for _ in range(micro_batches):
                loss = loss_of(model, bad if is_bad(i) else None)
                if loss.isfinite():
                    loss.backward()
            if guard == "nan_to_num":
                for weight in model.parameters():
                    weight.grad.nan_to_num_(0, 0, 0)
            if loss.isfinite():
                step_guard.step()
    return complete(watcher)


CAUSES = {"output": "overflow", "loss": "singularity"}
GUARDS = ["output", "loss", "StepGuard", "nan_to_num"]


@pytest.mark.parametrize("is_bad", [lambda i: i >= 8, lambda i: i % 5 != 0])
@pytest.mark.parametrize("guard", GUARDS)
def test_a_guard_that_takes_most_of_the_run(guard, is_bad, level):
    report = guarded(guard, is_bad, 40, level)
    if (guard, level) == ("loss", "light"):
        assert "32 of 40 forward passes" in report.caveat
        return
    last = report.findings[-1]
    assert last.kind == ("lost_batches" if guard in CAUSES else "lost_updates"), report
    lost, of = map(int, re.match(r"(\d+) of (\d+)", last.cause).groups())
    assert of == 40 and (lost == 32 or (guard == "nan_to_num" and lost > 20)), report
    assert level == "light" or kinds(report)[:-1] == [CAUSES.get(guard, "singularity")]


@pytest.mark.parametrize("micro_batches", [1, 24])
@pytest.mark.parametrize("guard", GUARDS)
def test_a_rare_guarded_batch_is_healthy(guard, micro_batches, level):
    report = guarded(guard, lambda i: i == 1, 11, level, micro_batches, stop=True)
    assert observed(report) == [] and (report.caveat is None)


def test_gradients_that_stay_non_finite_after_one_guarded_step(level):
    report = guarded("never cleared", lambda i: i == 6, 40, level)
    assert "34 of 40 updates were lost" in report.findings[-1].cause


def test_stop_ends_a_run_that_has_stopped_training(level):
    with pytest.raises(ampteach.FaultFound):
        guarded("StepGuard", lambda i: i > 2 and (i < 30 or pytest.fail()), 40, level, stop=True)


def test_a_long_stretch_of_lost_updates_counts_in_a_longer_run():
    assert kinds(guarded("StepGuard", lambda i: i >= 60, 112, "light"))[-1] == "lost_updates"


def test_a_bad_start_is_withdrawn_when_the_run_goes_on_well():
    report = guarded("StepGuard", lambda i: 0 < i < 23, 60, "light")
    assert "lost_updates" in [seen.kind for seen in report.observations]
    assert "lost_updates" not in kinds(report)


def test_a_scaler_that_is_still_searching_makes_the_run_too_short(level):
    report = watched(loops.amp(loops.mlp(), init_scale=2.0**40), 30, level=level)
    assert observed(report) == [] and str(report).startswith(f"Only {report.applied} of 30")


def test_a_model_that_is_called_many_times_for_one_batch(level):
    cell = nn.Linear(8, 8)
    optimizer = torch.optim.SGD(cell.parameters(), 1e-3)
    with ampteach.watch(level=level) as watcher:
        for i in range(6):
            h = torch.randn(4, 8) * (1e6 if i == 3 else 1)
            with torch.autocast("cpu", torch.float16):
                for _ in range(30):
                    h = cell(h)
            if (loss := h.float().square().mean()).isfinite():
                optimizer.zero_grad()
                loss.backward()
                optimizer.step()
    assert observed(complete(watcher)) == [] and watcher.report().caveat is None


@pytest.mark.parametrize("trained_first", [False, True])
def test_an_optimizer_that_holds_another_model_and_its_fix(trained_first, level):
    def train(model, optimizer):
        for _ in range(12):
            optimizer.zero_grad()
            loss_of(model).backward()
            optimizer.step()

    old, model = loops.mlp(), loops.mlp()
    optimizer = torch.optim.Adam(old.parameters())
    with ampteach.watch(level=level) as watcher:
        if trained_first:
            train(old, optimizer)
        train(model, optimizer)
    (finding,) = complete(watcher).findings
    exec(finding.fix, names := {"model": model, "optimizer": optimizer})
    with ampteach.watch(level=level) as watcher:
        train(model, names["optimizer"])
    assert finding.kind == "standing_still" and observed(complete(watcher)) == []
    assert finding.step == 12 * trained_first


@pytest.mark.parametrize(("steps", "found"), [(4, []), (12, ["standing_still"])])
def test_a_learning_rate_of_zero(steps, found, level):
    model = loops.mlp()
    built = loops.amp(model, dtype=BF16, optimizer=torch.optim.SGD(model.parameters(), 0))
    report = watched(built, steps, level=level)
    assert kinds(report) == found and "No finding" not in str(report)


def test_a_change_that_a_norm_would_round_away_is_movement(level):
    model = loops.mlp()
    built = loops.amp(model, dtype=BF16, optimizer=torch.optim.SGD(model.parameters(), 1e-9))
    assert watched(built, 12, level=level).findings == []


def test_weights_that_cannot_be_read_are_not_said_to_stand_still(level):
    model = loops.mlp()
    gain = nn.Parameter(torch.ones(1, dtype=torch.complex64))

    def loss(model, i):
        return loops.mse(model, i) * gain.abs().sum()

    built = loops.amp(model, loss, BF16, torch.optim.SGD([gain], 1e-2))
    assert observed(watched(built, 12, level=level)) == []


def test_a_trained_weight_can_still_be_swapped():
    model, optimizer, step = loops.amp(loops.mlp(), dtype=BF16)
    with ampteach.watch(model, optimizer, level="light") as watcher:
        step(0)
        assert complete(watcher).applied == 1
        torch.utils.swap_tensors(model[0].bias, nn.Parameter(torch.ones(32)))
    assert model[0].bias.eq(1).all()


def test_master_weights_that_are_never_copied_back(level):
    model = loops.mlp()
    master = copy.deepcopy(model)
    optimizer = torch.optim.SGD(master.parameters(), 0.1)
    with ampteach.watch(model, optimizer, level=level) as watcher:
        for _ in range(12):
            loss_of(model).backward()
            for own, used in zip(master.parameters(), model.parameters(), strict=True):
                own.grad, used.grad = used.grad, None
            optimizer.step()
    assert str(complete(watcher)).startswith("The model's weights have not changed")


def test_optimizer_state_that_turns_infinite_between_sampled_steps(level):
    def loss(model, i):
        return loops.mse(model, i) * (1e25 if i == 8 else 1)

    report = watched(loops.amp(loops.mlp(), loss, BF16), 20, level=level)
    assert (
        kinds(report)[-1] == "non_finite_state" and "roll back" in report.state["optimizer state"]
    )


def test_a_weight_with_a_mask_in_it_is_usable(level):
    model = loops.mlp(4)
    model[2].bias.data[3] = -math.inf

    def loss(model, i):
        return F.cross_entropy(model(loops.data()[0]), torch.randint(3, (32,)))

    assert observed(watched(loops.amp(model, loss, BF16), 12, level=level)) == []


@pytest.mark.parametrize("factor", [lambda i: 1 + 500 * (i >= 8), lambda i: 2.0 ** (i // 2)])
def test_a_loss_that_is_weighted_or_scaled_by_hand_does_not_diverge(factor, level):
    model = loops.mlp()
    optimizer = torch.optim.Adam(model.parameters(), 1e-2)
    with ampteach.watch(level=level, stop=True) as watcher:
        for i in range(40):
            optimizer.zero_grad()
            with torch.autocast("cpu", BF16):
                (loops.mse(model, i) * factor(i)).backward()
            for weight in model.parameters():
                weight.grad /= factor(i)
            optimizer.step()
    assert observed(complete(watcher)) == ["divergence"]


def test_each_model_is_judged_by_its_own_loss(level):
    with ampteach.watch(level=level) as watcher:
        builts = []
        for weight in (1, 1e5):
            builts.append(loops.amp(loops.mlp(), lambda m, i, w=weight: w * loops.mse(m, i), BF16))
            for i in range(14):
                builts[-1][2](i)
    assert observed(complete(watcher)) == []


@pytest.mark.parametrize(
    "make", [lambda w: torch.optim.Adam(w, 30), lambda w: torch.optim.SGD(w, 0.04, maximize=True)]
)
def test_a_loss_that_runs_away_and_stays_finite(make, level):
    model = loops.mlp()
    _, _, step = loops.amp(model, dtype=BF16, optimizer=make(model.parameters()))
    with ampteach.watch(level=level) as watcher:
        for i in range(40):
            if max(weight.abs().max() for weight in model.parameters()) < 1e8:
                step(i)
    assert kinds(complete(watcher)) == ["divergence"]


def test_a_loss_that_runs_away_although_the_gradients_are_clipped(level):
    def clip(scaler, optimizer):
        nn.utils.clip_grad_norm_(model.parameters(), 1)

    model = loops.mlp()
    optimizer = torch.optim.SGD(model.parameters(), 0.5, maximize=True)
    built = loops.amp(model, dtype=BF16, optimizer=optimizer, between=clip)
    assert kinds(watched(built, 60, level=level)) == ["divergence"]


def test_a_buffer_that_the_loop_sets(level):
    model = loops.mlp()
    model.beta = nn.Buffer(torch.tensor(1e-4))

    def loss(model, i):
        return loops.mse(model, i) * (1 + model.beta.fill_(1e-4 if i < 8 else 1))

    assert observed(watched(loops.amp(model, loss, BF16), 14, level=level)) == ["poisoned_buffer"]


def test_statistics_that_follow_the_data_to_another_size(level):
    def loss(model, i):
        x, y = loops.data()
        return F.mse_loss(model(x * (300 if i >= 6 else 1)).float(), y)

    model = nn.Sequential(nn.Linear(8, 8), nn.BatchNorm1d(8), nn.Linear(8, 1))
    assert observed(watched(loops.amp(model, loss, BF16), 30, level=level)) == ["poisoned_buffer"]


def in_bf16(model, rate_of, steps, level):
    optimizer = torch.optim.AdamW(model.bfloat16().parameters(), 1, weight_decay=0)
    schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, rate_of)
    with ampteach.watch(level=level) as watcher:
        for _ in range(steps):
            loops.pure_half(model, optimizer, BF16)
            optimizer.step()
            schedule.step()
    return complete(watcher)


@pytest.mark.parametrize(
    ("rate_of", "seen"),
    [
        (lambda i: 2e-2 if i < 20 else 1e-6, ["swallowed_update"]),
        (lambda i: 1e-6 * (i + 1) if i < 16 else 2e-2, []),
        (lambda i: 1e-6 if i < 16 else 2e-2, []),  # a warm-up by epochs
    ],
)
def test_the_ends_of_a_schedule_are_no_swallowed_update(rate_of, seen, level):
    assert observed(in_bf16(loops.mlp(), rate_of, 40, level)) == seen


def test_a_run_that_is_too_short_for_swallowed_updates_says_so(level):
    assert "too short" in in_bf16(loops.mlp(), lambda i: 1e-5, 5, level).caveat


def test_the_share_that_is_stuck_is_the_true_one_and_the_extent_is_given():
    model = nn.Sequential(nn.Linear(8, 512, bias=False), nn.Linear(512, 1, bias=False)).bfloat16()
    start = copy.deepcopy(model)
    (finding,) = in_bf16(model, lambda i: 1e-5 * (1 - i / 12), 8, "full").findings
    share, name = re.search(r"(\d+)% of the sampled elements of (\S+)", finding.cause).groups()
    true = (model.get_parameter(name) == start.get_parameter(name)).double().mean().item()
    assert abs(int(share) - 100 * true) <= 0.5 and "trained, 2 had" in finding.cause


def test_a_long_search_for_the_scale_is_healthy_once_training_is_under_way(level):
    report = watched(loops.amp(loops.mlp(), init_scale=2.0**40), 40, level=level)
    assert 2 * report.applied < report.attempted and str(report).startswith("No finding")


@pytest.mark.parametrize("by_hand", [False, True])
def test_backward_passes_that_no_update_follows(by_hand, level):
    def train():
        model = loops.mlp()
        for _ in range(12):
            model.zero_grad()
            loss_of(model).backward()
            for weight in model.parameters() if by_hand else ():
                weight.data -= 0.01 * weight.grad

    with ampteach.watch(level=level) as watcher:
        train()
    assert kinds(complete(watcher)) == []
    assert str(watcher.report()).startswith("No finding" if by_hand else "After 10 backward passes")


def test_a_learning_rate_of_zero_is_named_after_the_model_is_gone(level):
    with ampteach.watch(level=level) as watcher:
        model = loops.mlp()
        step = loops.amp(model, dtype=BF16, optimizer=torch.optim.SGD(model.parameters(), 0))[2]
        for i in range(12):
            step(i)
        del model, step
    (finding,) = complete(watcher).findings
    assert finding.kind == "standing_still" and "learning rate was 0" in finding.cause


def test_gradients_of_zero_are_named_when_the_model_stands_still(level):
    def dead(model, i):
        return (model(loops.data()[0]) - 50).relu().mean() + 1

    report = watched(loops.amp(loops.mlp(), dead, BF16), 30, level=level)
    assert kinds(report) == ["lost_updates", "standing_still"], report
    assert "gradient of 0" in report.findings[0].cause and "dead" in report.findings[0].fix


@pytest.mark.parametrize(("is_bad", "lost"), [(lambda i: i % 5, True), (lambda i: i == 3, False)])
def test_a_guard_that_puts_a_constant_in_place_of_the_loss(is_bad, lost, level):
    model = loops.mlp()
    optimizer = torch.optim.AdamW(model.parameters())
    with ampteach.watch(level=level) as watcher:
        for i in range(40):
            optimizer.zero_grad()
            loss = loss_of(model, "output" if is_bad(i) else None)
            (loss if loss.isfinite() else torch.zeros((), requires_grad=True)).backward()
            optimizer.step()
    assert kinds(complete(watcher))[-1:] == (["lost_batches"] if lost else [])


@pytest.mark.parametrize(("size", "found"), [(1.0, []), (1e12, ["overflow"])])
def test_a_scaled_gradient_that_the_loop_passes_to_backward(size, found):
    model, scaler = loops.mlp(), torch.amp.GradScaler("cpu")
    optimizer = torch.optim.SGD(model.parameters(), 1e-3)
    with ampteach.watch() as watcher:
        for _ in range(8):
            optimizer.zero_grad()
            with torch.autocast("cpu", torch.float16):
                out = model(loops.data()[0]).relu() / 100
            out.backward(scaler.scale(torch.full(out.shape, size)).half())
            scaler.step(optimizer)
            scaler.update()
    assert kinds(complete(watcher)) == found and watcher.report().applied < 8


def test_underflow_at_a_scale_that_another_model_has_collapsed_is_no_cause():
    models, scaler = (loops.mlp(), loops.mlp()), torch.amp.GradScaler("cpu", 1.0)
    optimizers = [torch.optim.Adam(model.parameters()) for model in models]
    with ampteach.watch() as watcher:
        for _ in range(40):
            for model, optimizer, bad in zip(models, optimizers, (None, "gradient"), strict=True):
                optimizer.zero_grad()
                scaler.scale(loss_of(model, bad)).backward()
                scaler.step(optimizer)
            scaler.update()
    assert kinds(complete(watcher)) == ["singularity", "scale_collapse"]


def test_a_small_head_that_grows_while_a_term_is_switched_on_does_not_diverge(level):
    model = loops.mlp()
    nn.init.normal_(model[2].weight, std=2e-3)

    def loss(model, i):
        return loops.mse(model, i) + 500 * (i >= 3) * (1 + model(loops.data()[0]).square().mean())

    built = loops.amp(model, loss, BF16, torch.optim.Adam(model.parameters(), 1e-2))
    assert observed(watched(built, 20, level=level)) == ["divergence"]


@pytest.mark.parametrize("bounded", [True, False])
def test_a_negative_loss_diverges_only_if_nothing_bounds_it(bounded, level):
    model = loops.mlp()

    def loss(model, i):
        value = model(loops.data()[0]).float()
        return -(value.clamp(max=5e3) if bounded else value.square()).mean()

    built = loops.amp(model, loss, BF16, torch.optim.Adam(model.parameters(), 0.1))
    assert kinds(watched(built, 70, level=level)) == ([] if bounded else ["divergence"])


def test_one_update_after_a_long_accumulation_is_not_said_to_change_nothing(level):
    with ampteach.watch(level=level) as watcher:
        model = loops.mlp()
        optimizer = torch.optim.SGD(model.parameters(), 1e-3)
        for _ in range(64):
            loss_of(model).backward()
        optimizer.step()
        del model, optimizer
    assert complete(watcher).caveat is None


def skipping(what, is_used, level):
    model = loops.mlp()
    optimizer = torch.optim.AdamW(model.parameters())
    with ampteach.watch(level=level) as watcher:
        for i in range(48):
            optimizer.zero_grad()
            loss = loss_of(model)
            if is_used(i) or what == "step":
                loss.backward()
            if is_used(i):
                optimizer.step()
    return complete(watcher)


@pytest.mark.parametrize(("what", "kind"), [("backward", "lost_batches"), ("step", "lost_updates")])
@pytest.mark.parametrize("is_used", [lambda i: i < 12, lambda i: i % 16 == 15])
def test_a_guard_that_takes_most_batches_although_they_are_finite(what, kind, is_used, level):
    report = skipping(what, is_used, level)
    assert observed(report) == [kind] and re.match(r"\d+ of 48 \w+ passes", str(report))


def test_as_many_unused_passes_before_each_update_are_no_caveat(level):
    report = skipping("step", lambda i: i % 4 == 3, level)
    assert observed(report) == ["lost_updates"] and report.caveat is None


@pytest.mark.parametrize("what", ["backward", "step"])
def test_a_few_unused_passes_are_healthy(what, level):
    report = skipping(what, lambda i: i % 4, level)
    assert observed(report) == [] and report.caveat is None


@pytest.mark.parametrize("decay", [0, 0.01])
@pytest.mark.parametrize("straight_through", [False, True])
def test_a_model_of_which_only_the_last_bias_learns(straight_through, decay, level):
    model = nn.Linear(16, 4)
    optimizer = torch.optim.AdamW(model.parameters(), weight_decay=decay)
    with ampteach.watch(model, optimizer, level=level) as watcher:
        for _ in range(12):
            weight = (model.weight * 64).round() / 64
            if straight_through:
                weight = model.weight + (weight - model.weight).detach()
            optimizer.zero_grad()
            with torch.autocast("cpu", BF16):
                F.linear(torch.randn(8, 16), weight, model.bias).square().mean().backward()
            optimizer.step()
    report = complete(watcher)
    assert observed(report) == ([] if straight_through else ["standing_still"])
    assert ("94% of the optimizers' weights" in str(report)) != straight_through


@pytest.mark.parametrize(("dtype", "seen"), [(BF16, ["swallowed_sum"]), (torch.float32, [])])
def test_a_fast_average_that_stands_still_is_observed(dtype, seen):
    model = loops.mlp()
    average = copy.deepcopy(model).to(dtype).requires_grad_(False)
    optimizer = torch.optim.AdamW(model.parameters(), 1e-5)
    with ampteach.watch() as watcher:
        for _ in range(12):
            optimizer.zero_grad()
            loss_of(model).backward()
            optimizer.step()
            for kept, weight in zip(average.parameters(), model.parameters(), strict=True):
                kept += 0.05 * (weight.detach() - kept)
    assert observed(complete(watcher)) == seen


@pytest.mark.parametrize("scheduled", [False, True])
def test_a_warm_up_by_epochs_does_not_stop_the_run(scheduled, level):
    """Without a scheduler, its first stair is told from a constant rate only by being 0."""
    stairs = [1e-6 * scheduled, 2e-6, 2e-2]
    model = loops.mlp().bfloat16()
    optimizer = torch.optim.AdamW(model.parameters(), stairs[-1], weight_decay=0)
    if scheduled:
        torch.optim.lr_scheduler.LambdaLR(optimizer, lambda i: 1)
    with ampteach.watch(level=level, stop=True) as watcher:
        for i in range(42):
            optimizer.param_groups[0]["lr"] = stairs[i // 14]
            loops.pure_half(model, optimizer, BF16)
            optimizer.step()
            assert i != 26 or "warming up" in watcher.report().caveat
    assert observed(complete(watcher)) == [] and watcher.report().caveat is None


@pytest.mark.parametrize("stair", [1, 6])
def test_a_rate_that_is_too_low_after_its_warm_up(stair, level):
    model = loops.mlp().bfloat16()
    optimizer = torch.optim.AdamW(model.parameters(), 1e-5)
    schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda i: min(1, (i // stair + 1) / 3))
    with ampteach.watch(level=level) as watcher:
        for _ in range(40):
            loops.pure_half(model, optimizer, BF16)
            optimizer.step()
            schedule.step()
    assert kinds(complete(watcher))[0] == "swallowed_update"
