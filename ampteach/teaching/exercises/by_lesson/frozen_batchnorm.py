"""Lesson 02: take the gain out of a BatchNorm layer, and keep the layers frozen."""

import copy
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from ampteach.teaching.exercises.exercise import Exercise
from ampteach.teaching.exercises.judging import matching_fault, need, need_close, same
from ampteach.training.networks.models import conv_bn_relu, named

_TOLERANCE = 0.005  # leaves room for a running_var of 1 as well as 1 - eps


def rescale(conv: nn.Conv2d, bn: Any) -> None:
    sigma = (bn.running_var + bn.eps).sqrt()
    conv.weight.div_(sigma.view(-1, 1, 1, 1))  # one filter for each output channel
    bn.running_mean.div_(sigma)
    bn.running_var.fill_(1 - bn.eps)


def _divide(conv: nn.Conv2d, bn: Any, eps: bool = True, power: float = 0.5) -> Tensor:
    """The solution without its line on running_mean, and with switches for two more faults."""
    sigma = (bn.running_var + eps * bn.eps) ** power
    conv.weight.div_(sigma.view(-1, 1, 1, 1))
    bn.running_var.fill_(1 - bn.eps)
    return sigma


def _divide_all(conv: nn.Conv2d, bn: Any, **fault: Any) -> None:
    bn.running_mean.div_(_divide(conv, bn, **fault))


_RESCALE_FAULTS = {
    "running_mean is left as it was. It was measured with the old filters.": _divide,
    "σ leaves out bn.eps, which matters where the variance is tiny.": partial(
        _divide_all, eps=False
    ),
    "you divide by the variance. σ is its square root.": partial(_divide_all, power=1),
}


def _block(filters: int, kernel: int, eps: float, x: Tensor) -> nn.Sequential:
    """A pair whose channels have variances from below eps to above 1."""
    conv, bn = nn.Conv2d(4, filters, kernel, bias=False), nn.BatchNorm2d(filters, eps, momentum=1)
    conv.weight *= torch.logspace(-2.5, 0.5, filters).view(-1, 1, 1, 1)
    bn.weight.uniform_(0.5, 1.5)
    bn.bias.uniform_(-0.5, 0.5)
    block = nn.Sequential(conv, bn).to(x.device)
    block(x)
    return block.eval()


@torch.no_grad()
def _examine_rescale(answer: Any, device: torch.device) -> str:
    x = (1 + torch.randn(16, 4, 8, 8)).to(device)
    blocks = [_block(8, 3, 1e-5, x), _block(6, 1, 1e-3, x)]

    def changed(function: Any, block: nn.Sequential) -> Any:
        function(*(block := copy.deepcopy(block)))
        return block.eval()

    def outputs(function: Any) -> list[Tensor]:
        return [changed(function, block)(x) for block in blocks]

    cause = partial(matching_fault, outputs, answer, _RESCALE_FAULTS, _TOLERANCE)
    for block in blocks:
        new = changed(answer, block)
        variance = new[1].running_var
        need(
            (variance - 1).abs().max() < _TOLERANCE,
            f"After your function, running_var goes from {variance.min():.3g} to "
            f"{variance.max():.3g}. It should be 1 in every channel.",
        )
        need(
            all(
                map(partial(same, tolerance=_TOLERANCE), new[1].parameters(), block[1].parameters())
            ),
            "γ or β has changed. Leave them as they are, and change the filters.",
        )
        what = f"The output should stay the same. With bn.eps = {new[1].eps:g}, it"
        need_close(new(x), block(x), _TOLERANCE, what, cause)
    return "The pair computes what it did before, and σ is 1."


def start_epoch(model: nn.Module) -> None:
    model.train()
    for layer in model.modules():
        if isinstance(layer, nn.BatchNorm1d | nn.BatchNorm2d | nn.BatchNorm3d):
            layer.eval()  # the statistics
            layer.requires_grad_(False)


def _mixed_model() -> nn.Module:
    """It is only inspected, so its layers need not fit together."""
    return named(
        body=nn.Sequential(conv_bn_relu(1, 4), conv_bn_relu(4, 4)),
        video=named(conv=nn.Conv3d(4, 4, 1), bn=nn.BatchNorm3d(4)),
        group_norm=nn.GroupNorm(2, 4),
        instance_norm=nn.InstanceNorm2d(4, affine=True, track_running_stats=True),
        dropout=nn.Dropout(),
        linear=nn.Linear(64, 8),
        layer_norm=nn.LayerNorm(8),
        features=nn.BatchNorm1d(8),
    )


def _examine_epoch(answer: Any, device: torch.device) -> str:
    for mode in ("eval", "train"):
        model = _mixed_model().to(device).train(mode == "train")
        for values in model.state_dict().values():
            values += 1  # so that a reset shows
        before = copy.deepcopy(model.state_dict())
        answer(model)
        for name, layer in model.named_modules():
            which = f"The layer {name} ({type(layer).__name__})" if name else "The model itself"
            trained = [p.requires_grad for p in layer.parameters(recurse=False)]
            if isinstance(layer, nn.BatchNorm1d | nn.BatchNorm2d | nn.BatchNorm3d):
                need(
                    not layer.training,
                    f"{which} is in train mode, so it normalises with each batch's statistics.",
                )
                need(not any(trained), f"{which} is in eval mode, but γ or β is still trained.")
            else:
                need(layer.training, f"{which} is in eval mode. All but BatchNorm should train.")
                need(all(trained), f"{which} has frozen weights. All but BatchNorm should train.")
        after = model.state_dict()
        for name, values in before.items():
            need(name in after and torch.equal(after[name], values), f"{name} has changed.")
    return "Every BatchNorm layer is frozen, and everything else is training."


EXERCISES = {
    "rescale": Exercise(
        _examine_rescale,
        rescale,
        (
            "σ is (bn.running_var + bn.eps).sqrt(), one number for each filter. Change the "
            "tensors in place, with div_ and fill_.",
            "conv.weight has shape (filters, inputs, height, width), so σ needs "
            ".view(-1, 1, 1, 1). Dividing the filters also divides the mean of their outputs.",
        ),
    ),
    "start_epoch": Exercise(
        _examine_epoch,
        start_epoch,
        (
            "Call model.train() first. model.modules() then visits every layer, however deep.",
            "eval() freezes the statistics, and requires_grad_(False) freezes γ and β. You need "
            "both.",
        ),
    ),
}
