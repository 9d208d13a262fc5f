"""Every gradient that one backward pass makes, not only those that end up in `.grad`."""

from collections.abc import Callable, Mapping
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn


def collect_gradients(
    models: Mapping[str, nn.Module], compute_loss: Callable[[], Tensor]
) -> dict[str, Tensor]:
    """The gradients of each convolution's and linear layer's output, weight and bias.

    They come in the order of the backward pass, as fp32 on the CPU. `.grad` is left alone.
    """
    wanted: dict[str, Tensor] = {}

    def note(name: str, layer: nn.Module, inputs: Any, output: Tensor) -> None:
        found: dict[str, Tensor] = {f"{name} {part}": p for part, p in layer.named_parameters()}
        found[f"{name} output"] = output
        wanted.update({key: tensor for key, tensor in found.items() if tensor.requires_grad})

    with ExitStack() as hooks:
        for prefix, model in models.items():
            for name, layer in model.named_modules(prefix=prefix):
                if isinstance(layer, nn.Conv2d | nn.Linear):
                    hooks.enter_context(layer.register_forward_hook(partial(note, name)))
        loss = compute_loss()
    names = list(reversed(wanted))
    gradients = torch.autograd.grad(loss, [wanted[name] for name in names])
    return {name: g.float().cpu() for name, g in zip(names, gradients, strict=True)}
