"""A small model and the standard training loop, from which the tests of `watch` build theirs."""

import torch
import torch.nn.functional as F
from torch import nn

FP16, BF16 = torch.float16, torch.bfloat16


def mlp(outputs=1):
    return nn.Sequential(nn.Linear(8, 32), nn.ReLU(), nn.Linear(32, outputs))


def data():
    x = torch.randn(32, 8)
    return x, x[:, :1] - x[:, 1:2]


def mse(model, i):
    x, y = data()
    return F.mse_loss(model(x).float(), y)


def amp(model, loss_of=mse, dtype=FP16, optimizer=None, between=None, **scaler_options):
    """The standard loop around a loss."""
    optimizer = optimizer or torch.optim.Adam(model.parameters(), 1e-3)
    scaler = torch.amp.GradScaler("cpu", **{"enabled": dtype == FP16} | scaler_options)

    def step(i):
        optimizer.zero_grad()
        with torch.autocast("cpu", dtype):
            loss = loss_of(model, i)
        scaler.scale(loss).backward()
        if between:
            between(scaler, optimizer)
        scaler.step(optimizer)
        scaler.update()

    return model, optimizer, step


class Apply(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


def around(function):
    """A network with `function` as its module "1"."""
    return nn.Sequential(nn.Linear(8, 16), Apply(function), nn.Linear(16, 1))


def pure_half(model, optimizer, dtype):
    x, y = data()
    optimizer.zero_grad()
    F.mse_loss(model(x.to(dtype)).float(), y).backward()


def loss_of(model, bad=None):
    """`bad` says what is not finite: the output, the loss or only the gradient."""
    x, y = data()
    with torch.autocast("cpu", torch.float16):
        out = model(x * (1e6 if bad == "output" else 1)).float()
    loss = F.mse_loss(out, y)
    if bad == "loss":
        return loss + (out * 0).log().mean()
    return loss + (out * 0).abs().sqrt().mean() if bad == "gradient" else loss


def loud(device="cpu"):
    """Its module "1" overflows on inputs of about 100."""
    model = nn.Sequential(nn.Linear(8, 8), nn.Linear(8, 8), nn.LayerNorm(8)).to(device).half()
    model[1].weight.data *= 5000
    return model.eval()


def inputs(size, device="cpu"):
    return size * torch.randn(4, 8, device=device).half()
