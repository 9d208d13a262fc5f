"""Freeze BatchNorm so that `model.train()` does not undo it."""

import warnings
from functools import partial
from typing import TypeVar

from torch import nn

M = TypeVar("M", bound=nn.Module)
_BATCHNORM = nn.modules.batchnorm._BatchNorm  # also the lazy kinds, and other libraries' subclasses


def freeze_batchnorm(model: M, affine: bool = True) -> M:
    """Hold every BatchNorm layer in `model` in eval mode, and return `model`.

    With `affine`, their weights and biases stop training too. `state_dict` is unchanged, and
    the layers stay frozen in copies of the model and through `convert_sync_batchnorm`. Other layers
    with running statistics get a warning.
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
        _hold_in_eval(layer)
        if affine:
            for parameter in layer.parameters():
                parameter.requires_grad = False
                parameter.grad = None  # or the optimizer would go on applying the last one
    left_out = [
        name
        for name, layer in model.named_modules()
        if getattr(layer, "running_var", None) is not None
        and name not in layers
        and "Frozen" not in type(layer).__name__
    ]
    if left_out:
        warnings.warn(
            f"not frozen: {len(left_out)} layer(s), first {left_out[0]}, with running statistics "
            "but scripted or no subclass of torch's BatchNorm; call eval() on them yourself",
            stacklevel=2,
        )
    return model


def unfreeze_batchnorm(model: M) -> M:
    """Put the layers that `freeze_batchnorm` froze back into training, weights and biases too."""
    for layer in model.modules():
        if isinstance(layer, _BATCHNORM) and vars(layer).pop("train", None):
            layer.train().requires_grad_(True)
    return model


def _hold_in_eval(layer: nn.Module) -> None:
    vars(layer)["train"] = partial(_stay_in_eval, layer)
    layer.eval()


def _stay_in_eval(layer: nn.Module, mode: bool = True) -> nn.Module:
    return type(layer).train(layer, False)


def _follow_conversion(parent: nn.Module, name: str, new: nn.Module | None) -> None:
    """`convert_sync_batchnorm` replaces a layer by a new one that has the same statistics."""
    old = getattr(parent, name, None) if isinstance(new, _BATCHNORM) else None
    was_frozen = getattr(getattr(old, "train", None), "func", None) is _stay_in_eval
    if new is not None and old is not None and was_frozen and new.running_var is old.running_var:
        _hold_in_eval(new)


nn.modules.module.register_module_module_registration_hook(_follow_conversion)
