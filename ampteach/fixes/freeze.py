"""Freeze BatchNorm so that `model.train()` does not undo it."""

from functools import partial
from typing import TypeVar

from torch import nn

M = TypeVar("M", bound=nn.Module)
_BATCHNORM = (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d, nn.SyncBatchNorm)


def freeze_batchnorm(model: M, affine: bool = True) -> M:
    """Hold every BatchNorm layer in `model` in eval mode, and return `model`.

    With `affine`, their weights and biases stop training too. `state_dict` is unchanged, and
    copies of the model stay frozen.
    """
    layers = {name: m for name, m in model.named_modules() if isinstance(m, _BATCHNORM)}
    if not layers:
        raise ValueError(f"{type(model).__name__} has no BatchNorm layer to freeze")
    for name, layer in layers.items():
        if layer.running_var is None:
            raise ValueError(
                f"{name or 'this layer'} has track_running_stats=False, so it has no statistics "
                "to freeze; pass only the parts of the model that have them"
            )
    for layer in layers.values():
        vars(layer)["train"] = partial(_stay_in_eval, layer)
        layer.eval()
        if affine:
            for parameter in layer.parameters():
                parameter.requires_grad_(False)
                parameter.grad = None  # or the optimizer would go on applying the last one
    return model


def unfreeze_batchnorm(model: M) -> M:
    """Put the layers that `freeze_batchnorm` froze back into training, weights and biases too."""
    for layer in model.modules():
        if isinstance(layer, _BATCHNORM) and vars(layer).pop("train", None):
            layer.train().requires_grad_(True)
    return model


def _stay_in_eval(layer: nn.Module, mode: bool = True) -> nn.Module:
    return type(layer).train(layer, False)
