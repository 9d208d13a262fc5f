"""Measure BatchNorm's running statistics anew, without touching a weight."""

from collections.abc import Iterable
from contextlib import ExitStack
from typing import Any, TypeVar

import torch
from torch import nn

M = TypeVar("M", bound=nn.Module)
_BATCHNORM = (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d, nn.SyncBatchNorm)


@torch.no_grad()
def recalibrate_batchnorm(model: M, batches: Iterable[Any]) -> M:
    """Replace the running statistics by their average over `batches`, and return `model`.

    A batch is the model's input, or a list or tuple that starts with it, as a DataLoader gives. A
    tensor is moved to the model's device. Unlike `torch.optim.swa_utils.update_bn`, this keeps
    dropout off, leaves layers held by `freeze_batchnorm` alone, and puts the old statistics back
    if anything goes wrong.
    """
    if isinstance(batches, torch.Tensor):
        raise TypeError("batches is one tensor; pass several, such as images.split(32)")
    with ExitStack() as finish, ExitStack() as undo:
        for module in model.modules():
            finish.callback(setattr, module, "training", module.training)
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
        for layer in layers.values():
            undo.callback(_restore, layer, saved[layer])
            finish.callback(setattr, layer, "momentum", layer.momentum)
            layer.reset_running_stats()  # NaN survives any average that starts from it
            layer.momentum = None  # every batch counts the same

        device = next(iter(saved.values()))[0].device
        seen = 0
        for batch in batches:
            inputs = batch[0] if isinstance(batch, list | tuple) else batch
            model(inputs.to(device) if isinstance(inputs, torch.Tensor) else inputs)
            seen += 1
        if not seen:
            raise ValueError("batches is empty; the statistics were left as they were")
        for name, layer in layers.items():
            if not all(buffer.isfinite().all() for buffer in layer.buffers()):
                raise ValueError(
                    f"these batches make the statistics of {name or 'this layer'} non-finite, so "
                    "the old ones were kept; check the batches and the weights"
                )
            if not layer.num_batches_tracked:  # never reached, as an auxiliary head in eval mode
                _restore(layer, saved[layer])
        undo.pop_all()
    return model


def _restore(layer: nn.Module, values: list[torch.Tensor]) -> None:
    for buffer, value in zip(layer.buffers(), values, strict=True):
        buffer.copy_(value)
