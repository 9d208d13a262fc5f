"""Sound loops that `stop=True` must let run to their end."""

import copy

import pytest
import torch
from support import loops
from support.watching import complete, kinds, observed, watched
from torch import nn

import ampteach

BF16 = torch.bfloat16
pytestmark = pytest.mark.usefixtures("lateness")


def unstopped(built, steps, level="full"):
    return watched(built, steps, level=level, stop=True)


def test_a_weight_that_is_cast_and_then_edited_in_place():
    with ampteach.watch(stop=True) as watcher, torch.no_grad():
        model = loops.mlp(8).bfloat16()
        model[2].weight.add_(torch.randn(8, 32).bfloat16())
        model(loops.data()[0].bfloat16())
    assert kinds(complete(watcher)) == []


@pytest.mark.parametrize(("bound", "unscaled"), [(torch.inf, True), (1e12, False)])
def test_a_norm_that_is_only_logged_while_the_scaler_skips(bound, unscaled):
    def log(scaler, optimizer):
        if unscaled:
            scaler.unscale_(optimizer)
        nn.utils.clip_grad_norm_(model.parameters(), bound)

    model = loops.mlp()
    report = unstopped(loops.amp(model, between=log, init_scale=2.0**20), 14)
    assert observed(report) == [] and report.applied < 14


def test_a_mask_that_grows_in_a_buffer(level):
    def loss(model, i):
        model.mask = torch.full((i + 1, i + 1), -torch.inf).triu(1)
        return loops.mse(model, i)

    model = loops.mlp()
    model.mask = nn.Buffer(torch.zeros(1, 1))
    seen = observed(unstopped(loops.amp(model, loss, BF16), 12, level))
    assert seen == ["poisoned_buffer"] * (level == "light")


def test_a_policy_that_gets_its_first_reward_late(level):
    def loss(model, i):
        return loops.mse(model, i) * (i in (14, 31, 32))

    model = loops.mlp()
    built = loops.amp(model, loss, BF16, torch.optim.Adam(model.parameters(), 1e-2))
    assert "not seen to learn" not in str(unstopped(built, 52, level))


def test_an_output_with_an_infinity_that_is_meant(level):
    model = nn.Sequential(nn.Linear(8, 32), loops.Apply(lambda x: x.fill_diagonal_(torch.inf)))
    with ampteach.watch(level=level, stop=True) as watcher, torch.no_grad():
        for _ in range(8):
            model.bfloat16()(loops.data()[0].bfloat16())
    assert kinds(complete(watcher)) == []


def test_a_scaler_that_finds_its_scale_below_one(level):
    built = loops.amp(loops.mlp(), lambda model, i: 5e6 * loops.mse(model, i))
    report = watched(built, 20, level=level)
    built = loops.amp(loops.mlp(), lambda model, i: 5e6 * loops.mse(model, i))
    assert kinds(report) == ["scale_collapse"] and unstopped(built, 45, level).applied >= 10


def test_weights_that_are_restored_after_a_sweep_are_usable(level):
    model = loops.mlp()
    saved = copy.deepcopy(model.state_dict())
    with ampteach.watch(level=level) as watcher:
        for lr in (30, 1e-2):
            model.load_state_dict(saved)
            built = loops.amp(model, dtype=BF16, optimizer=torch.optim.Adam(model.parameters(), lr))
            for i in range(16):
                built[2](i)
    report = complete(watcher)
    assert kinds(report) == ["divergence"] and report.state["weights"] == "usable"


def test_a_cached_gradient_that_overflows_with_the_scale():
    model, scaler = loops.mlp(), torch.amp.GradScaler("cpu", 2.0**22)
    optimizer = torch.optim.SGD(model.parameters(), 1e-3)
    with ampteach.watch(stop=True) as watcher:
        for _ in range(20):
            optimizer.zero_grad()
            with torch.autocast("cpu", torch.float16):
                out = model(loops.data()[0])
            cached = out.detach().float().requires_grad_()
            scaler.scale(cached.square().mean()).backward()
            out.backward(cached.grad.half())
            scaler.step(optimizer)
            scaler.update()
    assert observed(complete(watcher)) == [] and watcher.report().applied < 20
