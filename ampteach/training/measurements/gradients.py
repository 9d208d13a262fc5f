"""Every gradient that one backward pass makes, not only those that end up in `.grad`."""

from collections.abc import Callable, Iterable, Mapping
from contextlib import ExitStack
from dataclasses import dataclass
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


EDGES = range(-48, 25)  # of the histograms' bins, as powers of two


@dataclass(frozen=True)
class Histogram:
    """The magnitudes of scaled, non-zero gradient entries, and what fp16 does to them."""

    counts: list[int]
    lost: float  # the share that becomes 0
    overflowed: int


def histogram(gradients: Iterable[Tensor], scale: float) -> Histogram:
    counts, lost, overflowed = torch.zeros(len(EDGES) - 1, dtype=torch.long), 0, 0
    for gradient in gradients:
        scaled = torch.from_numpy((values := gradient.float().numpy())[values != 0]).abs() * scale
        bins = (scaled.log2() - EDGES[0]).clamp(0, len(counts) - 1).to(torch.uint8)
        counts += torch.bincount(bins, minlength=len(counts))
        rounded = scaled.half()
        lost += len(rounded) - int(rounded.count_nonzero())
        overflowed += int(rounded.isinf().count_nonzero())
    return Histogram(counts.tolist(), lost / max(int(counts.sum()), 1), overflowed)
