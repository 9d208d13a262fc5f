"""Runs of skipped updates that no halving of the scale can end."""

import torch
import torch.nn.functional as F
from torch import nn

from support.faults.parts import amp, mlp, regression
from support.faults.registry import faulty, healthy


def _quiet_from(start, i, x, factor):
    x[0] *= factor if i >= start else 1
    return x


@faulty("overflow", "any loss scale", "float()", steps=14, step=10)
def phase_of_a_quiet_frame(fixed):
    """pytorch/pytorch issue 193040."""
    model = nn.Linear(2, 2, bias=False)
    nn.init.eye_(model.weight)

    def loss(model, i):
        phase = 6 * torch.rand(64) - 3
        out = model(_quiet_from(10, i, torch.stack([phase.cos(), phase.sin()], 1), 2e-3))
        out = out.float() if fixed else out
        angle = torch.atan2(out[:, 1], out[:, 0])  # here
        return (1 - (angle.float() - phase - 0.3).cos()).mean()

    return amp(model, loss)


@faulty("overflow", "any loss scale", "float()", steps=10, step=5)
def ratio_with_a_small_divisor(fixed):
    def loss(model, i):
        out = model(torch.randn(32, 8))
        out = out.float() if fixed else out
        depth = out[:, 1].sigmoid() * _quiet_from(5, i, torch.ones_like(out[:, 1]), 1e-3)
        projected = (out[:, 0].abs() + 1) / depth  # here
        return projected.float().log().mean()

    return amp(mlp(8, 2), loss, scale=16.0)


@faulty("overflow", "any loss scale", "float()", steps=10, step=5)
def inverse_root_of_a_dark_pixel(fixed):
    """Autocast has no rule for the power in place."""

    def loss(model, i):
        light = model(torch.randn(32, 8)).sigmoid() + 0.5
        light = light.float() if fixed else light
        light = light * _quiet_from(5, i, torch.ones_like(light), 1e-4)
        return light.clone().pow_(-1 / 3).float().log().mean()  # here

    return amp(mlp(8, 2), loss, scale=16.0)


@faulty("underflow", "underflows", "enabled=False", steps=10, step=5)
def magnitude_of_a_silent_bin(fixed):
    def loss(model, i):
        out = model(_quiet_from(5, i, torch.randn(32, 8), 1e-5))
        out = out.float() if fixed else out
        energy = out[:, 0] * out[:, 0] + out[:, 1] * out[:, 1]  # here
        return F.mse_loss(energy.sqrt().float(), torch.ones(32))

    return amp(nn.Linear(8, 2, bias=False), loss, scale=16.0)


@healthy(steps=40)
def long_search_from_a_high_scale():
    return amp(mlp(), scale=2.0**40)


@healthy(steps=40)
def summed_loss_that_needs_a_scale_below_one():
    return amp(mlp(), lambda model, i: 1e5 * regression(model), scale=65536.0)


@faulty("stale_gradient", "nothing zeroed it", "zero_grad", steps=45)
def zeroing_only_after_an_applied_update(fixed):
    model = mlp()
    optimizer = torch.optim.Adam(model.parameters(), 3e-2)
    scaler = torch.amp.GradScaler("cpu", 2.0**20)

    def step(i):
        with torch.autocast("cpu", torch.float16):
            loss = regression(model)
        scaler.scale(loss).backward()
        before = scaler.get_scale()
        scaler.step(optimizer)  # here
        scaler.update()
        if fixed or scaler.get_scale() >= before:
            optimizer.zero_grad()
        return loss.item()

    return model, optimizer, step


@faulty("stale_gradient", "nothing zeroed it", "zero_grad", steps=45)
def a_temperature_that_the_model_does_not_own(fixed):
    model, gain = mlp(), nn.Parameter(torch.ones(1))
    optimizer = torch.optim.Adam([*model.parameters(), gain], 3e-2)
    scaler = torch.amp.GradScaler("cpu", 2.0**24)

    def step(i):
        (optimizer if fixed else model).zero_grad(set_to_none=False)
        with torch.autocast("cpu", torch.float16):
            loss = regression(lambda x: model(x) * gain.half())
        scaler.scale(loss).backward()
        scaler.step(optimizer)  # here
        scaler.update()
        return loss.item()

    return model, optimizer, step
