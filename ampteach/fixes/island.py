"""Keep one part of a model in fp32 under autocast."""

import copy
import dataclasses
from collections.abc import Callable, MutableMapping
from contextlib import ExitStack
from functools import partial
from typing import Any, TypeVar

import torch
from torch import nn

M = TypeVar("M", bound=nn.Module)
_HALF = (torch.float16, torch.bfloat16)


def fp32_island(module: M) -> M:
    """Make `module` run with autocast off and its 16-bit inputs cast to fp32, and return it.

    The module is changed in place, so `state_dict` keeps its keys. Inputs may be nested in lists,
    tuples, dictionaries and dataclasses. An island cannot restore a value that overflowed before
    it: include the layer that overflows. Not for `nn.DataParallel`; DDP is fine.
    """
    for name, parameter in module.named_parameters():
        if parameter.dtype in _HALF:
            raise ValueError(f"{name} is {parameter.dtype}; call .float() on the module first")
    forward = vars(module).get("forward") or partial(type(module).forward, module)
    module.forward = partial(_call_in_fp32, forward)
    return module


def _call_in_fp32(forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    with ExitStack() as stack:
        for device_type in ("cpu", "cuda", "mps", "xpu"):
            if torch.is_autocast_enabled(device_type):
                stack.enter_context(torch.autocast(device_type, enabled=False))
        return forward(*_to_fp32(args), **_to_fp32(kwargs))


def _to_fp32(value: Any) -> Any:
    """`value` with its 16-bit tensors cast. A container that holds none is passed on as it is."""
    if isinstance(value, torch.Tensor):
        return value.float() if value.dtype in _HALF else value
    parts: dict[Any, Any]
    if isinstance(value, list | tuple):
        parts = dict(enumerate(value))
    elif isinstance(value, MutableMapping):
        parts = dict(value)
    elif dataclasses.is_dataclass(value) and not isinstance(value, type):
        parts = {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    else:
        return value
    changed = {key: new for key, old in parts.items() if (new := _to_fp32(old)) is not old}
    if not changed:
        return value
    if isinstance(value, tuple):
        return getattr(value, "_make", type(value))((parts | changed).values())
    result = copy.copy(value)
    for key, new in changed.items():
        if isinstance(result, list | MutableMapping):
            result[key] = new
        else:
            object.__setattr__(result, key, new)  # a dataclass, perhaps frozen
    return result
