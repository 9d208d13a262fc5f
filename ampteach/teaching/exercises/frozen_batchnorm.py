"""Lesson 02: take the gain out of a BatchNorm layer, and keep the layers frozen."""

from typing import Any

import torch
from torch import nn

from ampteach.teaching.exercises.exercise import Exercise, error, need
from ampteach.training.models import conv_bn_relu, named


def rescale(conv: nn.Conv2d, bn: Any) -> None:
    sigma = (bn.running_var + bn.eps).sqrt()
    conv.weight.div_(sigma.view(-1, 1, 1, 1))  # one filter for each output channel
    bn.running_mean.div_(sigma)
    bn.running_var.fill_(1 - bn.eps)


@torch.no_grad()
def _examine_rescale(answer: Any, device: torch.device) -> str:
    conv, bn = nn.Conv2d(4, 8, 3, bias=False), nn.BatchNorm2d(8, momentum=1)
    conv.weight *= torch.linspace(0.1, 0.5, 8).view(-1, 1, 1, 1)
    block, x = nn.Sequential(conv, bn).to(device), (1 + torch.randn(16, 4, 8, 8)).to(device)
    block(x)
    before, gamma = block.eval()(x), bn.weight.clone()
    answer(conv, bn)
    after, variance = block.eval()(x), bn.get_buffer("running_var")
    need(
        (variance - 1).abs().max() < 0.01,
        f"running_var should end at 1, and it is from {variance.min():.3g} to "
        f"{variance.max():.3g}. Change the layers in place.",
    )
    need(
        error(bn.weight, gamma) < 0.01,
        "γ has changed, so the gain has only moved from σ into γ. Leave γ, and change the filters.",
    )
    centred = [y - y.mean((0, 2, 3), keepdim=True) for y in (after, before)]
    need(
        error(*centred) < 0.02,
        "The output has changed size. Divide each filter by its own σ, the root of running_var.",
    )
    need(
        error(after, before) < 0.02,
        "The output has the right size, and is shifted. What else was measured on the old filters?",
    )
    return "The block computes what it did before, and σ is 1."


def start_epoch(model: nn.Module) -> None:
    model.train()
    for layer in model.modules():
        if isinstance(layer, nn.BatchNorm1d | nn.BatchNorm2d | nn.BatchNorm3d):
            layer.eval()  # the statistics
            layer.requires_grad_(False)  # γ and β


def _examine_epoch(answer: Any, device: torch.device) -> str:
    model = named(
        body=nn.Sequential(conv_bn_relu(1, 4), conv_bn_relu(4, 4)),
        flatten=nn.Flatten(),
        dropout=nn.Dropout(),
        linear=nn.Linear(64, 8),
        bn=nn.BatchNorm1d(8),
    ).to(device)
    answer(model.eval())  # as validation leaves it
    need(model[2].training, "Dropout is still off. All but BatchNorm should be training.")
    need(
        all(p.requires_grad for name, p in model.named_parameters() if "bn." not in name),
        "The other layers' weights should still be trained.",
    )
    for name, layer in model.named_modules():
        if isinstance(layer, nn.BatchNorm1d | nn.BatchNorm2d):
            which = f"{name}, a {type(layer).__name__},"
            need(not layer.training, f"{which} still normalises with each batch's statistics.")
            need(
                not any(p.requires_grad for p in layer.parameters()),
                f"{which} keeps its statistics, but its γ and β would still be trained.",
            )
    return "Every BatchNorm layer is frozen, and everything else is training."


EXERCISES = {
    "rescale": Exercise(
        _examine_rescale,
        rescale,
        (
            "σ is (bn.running_var + bn.eps).sqrt(), one number for each filter.",
            "conv.weight has shape (filters, inputs, 3, 3), so σ needs .view(-1, 1, 1, 1). "
            "Smaller outputs have a smaller mean too.",
        ),
    ),
    "start_epoch": Exercise(
        _examine_epoch,
        start_epoch,
        (
            "Call model.train() first. model.modules() then visits every layer, however deep.",
            "eval() holds the statistics, and requires_grad_(False) holds γ and β. You need both.",
        ),
    ),
}
