"""What the scored loops share."""

import torch
import torch.nn.functional as F
from torch import nn

FP16, BF16 = torch.float16, torch.bfloat16


def mlp(inputs=8, outputs=1):
    return nn.Sequential(nn.Linear(inputs, 32), nn.ReLU(), nn.Linear(32, outputs))


def regression(model, i=0):
    x = torch.randn(32, 8)
    return F.mse_loss(model(x).float(), x[:, :1] - x[:, 1:2])


def in_fp32(wanted=True):
    return torch.autocast("cpu", torch.get_autocast_dtype("cpu"), enabled=not wanted)


def amp(model, loss_of=regression, dtype=FP16, lr=1e-2, scale=1024.0, after=None):
    """The standard loop. Its figure is the loss, or what `after` returns; inf after a skip."""
    optimizer = torch.optim.Adam([p for p in model.parameters() if p.requires_grad], lr)
    scaler = torch.amp.GradScaler("cpu", scale, enabled=dtype == FP16)

    def step(i):
        optimizer.zero_grad()
        with torch.autocast("cpu", dtype):
            loss = loss_of(model, i)
        scaler.scale(loss).backward()
        before = scaler.get_scale()
        scaler.step(optimizer)
        scaler.update()
        if after:
            with torch.no_grad():
                return after(i)
        return loss.item() if scaler.get_scale() >= before else float("inf")

    return model, optimizer, step


def gap(values, wanted):
    """The relative distance between two lists of tensors."""
    values, wanted = (
        torch.cat([t.detach().float().flatten() for t in x]) for x in (values, wanted)
    )
    return ((values - wanted).norm() / wanted.norm()).item()
