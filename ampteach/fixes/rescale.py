"""Rescale filters so that frozen BatchNorm no longer multiplies the learning rate."""

import dataclasses
import warnings
from collections.abc import Iterator, Mapping
from contextlib import ExitStack
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

M = TypeVar("M", bound=nn.Module)
_BATCHNORM = nn.modules.batchnorm._BatchNorm  # also the lazy kinds, and other libraries' subclasses
_FILTERS = (nn.Conv1d, nn.Conv2d, nn.Conv3d, nn.Linear)
_CHANGE_IN_FP32, _CHANGE_IN_16_BITS = 1e-3, 1e-2  # of an output's norm: room for rounding


@torch.no_grad()
def rescale_filters(model: M, example: Any) -> M:
    """Divide each filter by the standard deviation that its BatchNorm divides by. Returns `model`.

    The model computes the same function afterwards, and the running variances are 1. `example` is
    one batch of input: it shows which convolution or linear layer feeds which BatchNorm, and it
    checks the result. If the output changes, the model is put back and ValueError is raised.
    A warning counts the BatchNorm layers that no filter feeds directly, which stay as they were.
    Call this on the fp32 model, before training.
    """
    if any(hasattr(module, "unshard") for module in model.modules()):
        raise ValueError("the model is sharded already; call rescale_filters before fully_shard")
    with ExitStack() as finish:
        for module in model.modules():
            finish.callback(setattr, module, "training", module.training)
        finish.enter_context(torch.compiler.set_stance("force_eager"))  # or hooks may not run
        model.eval()
        _use_all_of_fp32(finish)
        pairs, before = _trace(model, example)
        if not pairs:
            raise ValueError("no convolution or linear layer feeds a BatchNorm layer directly")
        if not before:
            raise ValueError("the model returns no tensor to check, so nothing was changed")
        is_narrow = any(p.dtype in (torch.float16, torch.bfloat16) for p in model.parameters())
        allowed = _CHANGE_IN_16_BITS if is_narrow else _CHANGE_IN_FP32
        with ExitStack() as undo:
            for norm, filters in pairs.items():
                for tensor in (*filters.parameters(), *norm.buffers()):
                    undo.callback(tensor.copy_, tensor.clone())
                _rescale(filters, norm)
            for old, new in zip(before, _tensors(model(example), set()), strict=True):
                if not (old - new).norm() <= allowed * old.norm():
                    raise ValueError(
                        "rescaling would change the model's output, so nothing was changed: a "
                        "filter also feeds something other than its BatchNorm, or the output is "
                        "random or not finite"
                    )
            undo.pop_all()
    _warn_of_others(model, pairs)
    return model


def _use_all_of_fp32(finish: ExitStack) -> None:
    """TF32 or autocast would round the two outputs apart by more than a small real change does."""
    for backend in (torch.backends.cuda.matmul, torch.backends.cudnn.conv):  # type: ignore[attr-defined]
        finish.callback(setattr, backend, "fp32_precision", backend.fp32_precision)
        backend.fp32_precision = "ieee"
    for device in ("cpu", "cuda"):
        if torch.is_autocast_enabled(device):
            finish.enter_context(torch.autocast(device, enabled=False))


def _warn_of_others(model: nn.Module, pairs: Mapping[nn.Module, nn.Module]) -> None:
    having = {n: m for n, m in model.named_modules() if getattr(m, "running_var", None) is not None}
    if left_out := [name for name, layer in having.items() if layer not in pairs]:
        warnings.warn(
            f"not rescaled: {len(left_out)} of {len(having)} layers with running statistics, first "
            f"{left_out[0]}. No filter feeds them directly, or they are no subclass of torch's "
            "BatchNorm. Frozen, they can still multiply the learning rate",
            stacklevel=4,  # past torch.no_grad's wrapper
        )


def _rescale(filters: Any, norm: Any) -> None:
    sigma = (norm.running_var + norm.eps).sqrt()
    filters.weight /= sigma.view(-1, *[1] * (filters.weight.ndim - 1))
    if filters.bias is not None:
        filters.bias /= sigma
    norm.running_mean /= sigma
    norm.running_var.fill_(1 - norm.eps)


def _trace(model: nn.Module, example: Any) -> tuple[dict[nn.Module, nn.Module], list[Tensor]]:
    """Run the model once. Returns the filters behind each BatchNorm layer, and the outputs."""
    made_by: dict[Tensor, nn.Module] = {}
    pairs: dict[nn.Module, nn.Module] = {}

    def note(module: nn.Module, inputs: tuple[Tensor, ...], output: Tensor) -> None:
        if isinstance(module, _FILTERS):
            made_by[output] = module
        elif inputs and inputs[0] in made_by and module.running_var is not None:
            pairs[module] = made_by[inputs[0]]

    with ExitStack() as hooks:
        for module in model.modules():
            if isinstance(module, (*_FILTERS, _BATCHNORM)):
                hooks.enter_context(module.register_forward_hook(note))
        return pairs, list(_tensors(model(example), set()))


def _tensors(value: Any, seen: set[int]) -> Iterator[Tensor]:
    """Copies of the tensors in an output, be it a container, a dataclass or any other object."""
    if isinstance(value, Tensor):
        yield value.clone() if value.is_complex() else value.to(torch.float32, copy=True)
    elif id(value) not in seen and not callable(value):
        seen.add(id(value))
        for part in _parts(value):
            yield from _tensors(part, seen)


def _parts(value: Any) -> list[Any]:
    if isinstance(value, Mapping):
        return list(value.values())
    if isinstance(value, list | tuple):
        return list(value)
    if dataclasses.is_dataclass(value):
        return [getattr(value, field.name) for field in dataclasses.fields(value)]
    return list(getattr(value, "__dict__", {}).values())
