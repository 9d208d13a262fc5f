"""Measure BatchNorm's running statistics anew, without touching a weight."""

import warnings
from collections.abc import Iterable
from contextlib import ExitStack
from typing import Any, TypeVar

import torch
from torch import nn

M = TypeVar("M", bound=nn.Module)
_BATCHNORM = nn.modules.batchnorm._BatchNorm  # also the lazy kinds, and other libraries' subclasses


@torch.no_grad()
def recalibrate_batchnorm(model: M, batches: Iterable[Any]) -> M:
    """Replace the running statistics by their average over `batches`, and return `model`.

    A batch is the model's input, or a list or tuple that starts with it, as a DataLoader gives. A
    tensor is moved to the model's device. Every batch counts the same, whatever its size.

    Unlike `torch.optim.swa_utils.update_bn`, this keeps dropout off, leaves layers held by
    `freeze_batchnorm` alone, and puts the old statistics back if anything goes wrong. A warning
    names the layers that were left as they were.
    """
    if isinstance(batches, torch.Tensor):
        raise TypeError("batches is one tensor; pass several, such as images.split(32)")
    if any(nn.parameter.is_lazy(buffer) for buffer in model.buffers()):
        raise ValueError("the model has a lazy layer that never ran; pass one batch through first")
    with ExitStack() as finish, ExitStack() as undo:
        for module in model.modules():
            finish.callback(setattr, module, "training", module.training)
        finish.enter_context(torch.compiler.set_stance("force_eager"))
        model.eval()
        layers = {
            name: module
            for name, module in model.named_modules()
            if isinstance(module, _BATCHNORM)
            and module.running_var is not None
            and module.train().training  # a frozen layer stays in eval mode
        }
        if not layers:
            raise ValueError(f"{type(model).__name__} has no unfrozen BatchNorm statistics")
        saved = {layer: [b.clone() for b in layer.buffers()] for layer in layers.values()}
        averages = {layer: _Average() for layer in layers.values()}
        for layer in layers.values():
            undo.callback(_restore, layer, saved[layer])
            finish.callback(setattr, layer, "momentum", layer.momentum)
            layer.reset_running_stats()  # NaN survives any average that starts from it
            layer.momentum = 1.0  # so the buffers hold each batch's own statistics
            finish.enter_context(layer.register_forward_hook(averages[layer].add))

        device = next(iter(saved.values()))[0].device
        seen = 0
        for batch in batches:
            inputs = batch[0] if isinstance(batch, list | tuple) else batch
            model(inputs.to(device) if isinstance(inputs, torch.Tensor) else inputs)
            seen += 1
        if not seen:
            raise ValueError("batches is empty; the statistics were left as they were")
        measured = set()
        for name, layer in layers.items():
            averages[layer].write(layer)
            if not all(buffer.isfinite().all() for buffer in layer.buffers()):
                raise ValueError(
                    f"these batches make the statistics of {name or 'this layer'} non-finite, so "
                    "the old ones were kept; check the batches and the weights"
                )
            if layer.num_batches_tracked:
                measured.add(name)
            else:  # never reached, as an auxiliary head in eval mode
                _restore(layer, saved[layer])
        undo.pop_all()
    _warn_of_others(model, measured)
    return model


class _Average:
    """Kept in fp32 at least: a running average in 16-bit buffers soon stops moving."""

    def __init__(self) -> None:
        self.total, self.count = torch.zeros(()), 0

    def add(self, layer: Any, inputs: Any, output: Any) -> None:
        both = torch.stack([layer.running_mean, layer.running_var])
        self.total = self.total + both.to(torch.promote_types(both.dtype, torch.float32))
        self.count += 1

    def write(self, layer: Any) -> None:
        if self.count:
            layer.running_mean.copy_(self.total[0] / self.count)
            layer.running_var.copy_(self.total[1] / self.count)


def _warn_of_others(model: nn.Module, measured: set[str]) -> None:
    having = [n for n, m in model.named_modules() if getattr(m, "running_var", None) is not None]
    if left_out := [name for name in having if name not in measured]:
        warnings.warn(
            f"not recalibrated: {len(left_out)} of {len(having)} layers with running statistics, "
            f"first {left_out[0]}. They are frozen, never run in eval mode, are scripted, or are "
            "no subclass of torch's BatchNorm",
            stacklevel=4,  # past torch.no_grad's wrapper
        )


def _restore(layer: nn.Module, values: list[torch.Tensor]) -> None:
    for buffer, value in zip(layer.buffers(), values, strict=True):
        buffer.copy_(value)
