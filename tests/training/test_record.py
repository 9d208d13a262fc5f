import math

import pytest
import torch
from torch import nn

from ampteach.training.record import Run


def train(factors, fused=False, rebuilt=False, init_scale=8.0):
    model = nn.Linear(1, 1)
    optimizer = torch.optim.Adam(model.parameters(), fused=fused)
    run, scaler = Run(model, optimizer), None
    for factor in factors:
        if rebuilt or scaler is None:
            scaler = torch.amp.GradScaler("cpu", init_scale)
        optimizer.zero_grad()
        loss = factor * (model(torch.ones(1)).sum() + 10)
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
        run.record(loss, scaler)
    return run


@pytest.mark.parametrize("fused", [False, True])
def test_skips_and_the_scale_that_each_step_used(fused):
    run = train([math.inf, 1, math.nan, 1], fused)
    assert run.history["skipped"] == [True, False, True, False]
    assert run.history["scale"] == [8, 4, 4, 2]


def test_a_rebuilt_scaler_never_moves():
    assert train([math.inf, 1, math.inf], rebuilt=True).history["scale"] == [8, 8, 8]


def test_skips_are_seen_at_scale_zero():
    run = train([math.nan] * 4, init_scale=2.0**-148)
    assert run.history["scale"][-1] == 0 and run.skips == 4


def test_explosions():
    run = train([1, 5, -20, math.nan])
    assert (run.exploded_at, run.first_nonfinite) == (2, 3)
    assert train([1, 2]).exploded_at is None
