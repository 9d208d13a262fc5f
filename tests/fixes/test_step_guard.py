import math

import pytest
import torch

from ampteach import fixes


def guarded(device="cpu", **settings):
    weight = torch.zeros(2, device=device, requires_grad=True)
    guard = fixes.StepGuard(torch.optim.SGD([weight], lr=1, momentum=0.5), **settings)

    def step(*gradient):
        weight.grad = torch.tensor(gradient, device=device)
        return guard.step()

    return weight, guard, step


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
@pytest.mark.parametrize("bad", [math.nan, math.inf, -math.inf])
def test_a_bad_step_leaves_no_trace(bad, device):
    weight, guard, step = guarded(device)
    assert [step(1.0, 2.0), step(bad, 2.0), step(0.0, 0.0)] == [True, False, True]
    assert weight.tolist() == [-1.5, -3] and guard.skipped == 1


def test_it_clips_and_keeps_the_length_from_before():
    weight, guard, step = guarded(max_norm=1)
    step(3.0, 4.0)
    assert weight.tolist() == pytest.approx([-0.6, -0.8]) and guard.norm == 5


def test_only_skips_in_a_row_raise():
    _, guard, step = guarded(patience=3)
    for gradient in (math.nan, math.nan, 1.0, math.nan, math.nan):
        step(gradient, 0.0)
    with pytest.raises(fixes.NonFiniteGradientsError, match="on 3 steps in a row"):
        step(math.nan, 0.0)
    assert guard.skipped == 5


def test_sparse_and_missing_gradients():
    table, unused = torch.nn.Embedding(4, 1, sparse=True), torch.nn.Linear(1, 1)
    before = table.weight.detach().clone()
    guard = fixes.StepGuard(torch.optim.SGD([table.weight, unused.weight], lr=1), max_norm=1)
    table(torch.tensor([1, 1])).sum().backward()
    assert guard.step() and guard.norm == 2
    assert (before - table.weight).flatten().tolist() == pytest.approx([0, 1, 0, 0], abs=1e-5)


def test_bad_settings_are_named():
    with pytest.raises(TypeError, match="takes an optimizer, got Linear"):
        fixes.StepGuard(torch.nn.Linear(1, 1))
    with pytest.raises(ValueError, match="max_norm must be above 0"):
        guarded(max_norm=0)
    with pytest.raises(ValueError, match="patience must be at least 1"):
        guarded(patience=0)


def test_a_finite_fp16_gradient_whose_norm_is_beyond_fp16_is_clipped():
    weight = torch.zeros(100, dtype=torch.float16, requires_grad=True)
    weight.grad = torch.full_like(weight, 10_000)
    guard = fixes.StepGuard(torch.optim.SGD([weight], lr=1), max_norm=10)
    assert guard.step() and round(guard.norm) == 1e5 and (weight + 1).abs().max() < 0.01
