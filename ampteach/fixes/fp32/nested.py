"""Tensors inside lists, tuples, dictionaries and dataclasses."""

import copy
import dataclasses
from collections.abc import Callable, MutableMapping
from types import FunctionType
from typing import Any

import torch
from torch import Tensor

HALF = (torch.float16, torch.bfloat16)
# Older versions of torch.compile cannot ask whether one of these is a dataclass.
_SIMPLE = (
    *(int, float, str, slice, FunctionType),
    *(torch.dtype, torch.device, torch.layout, torch.memory_format),
)


def widen(tensor: Tensor) -> Tensor:
    return tensor.float() if tensor.dtype in HALF else tensor


def parts_of(value: Any) -> dict[Any, Any]:
    """What a container holds, by index, key or field. Empty for anything else."""
    if value is None or value is Ellipsis or isinstance(value, _SIMPLE):
        return {}
    if isinstance(value, (list, tuple)):
        return dict(enumerate(value))
    if isinstance(value, MutableMapping):
        return dict(value.items())
    if hasattr(type(value), "__dataclass_fields__"):
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    return {}


def tensors_in(value: Any) -> list[Tensor]:
    if isinstance(value, Tensor):
        return [value]
    return [tensor for part in parts_of(value).values() for tensor in tensors_in(part)]


def half_dtype_in(value: Any) -> torch.dtype | None:
    for tensor in tensors_in(value):
        if tensor.dtype in HALF:
            return tensor.dtype
    return None


def map_tensors(change: Callable[[Tensor], Tensor], value: Any) -> Any:
    """`value` with its tensors changed. A container in which none changes is passed on as it is."""
    if isinstance(value, Tensor):
        return change(value)
    if not tensors_in(value):
        return value
    old = parts_of(value)
    new = {key: map_tensors(change, part) for key, part in old.items()}
    pairs = zip(tensors_in(old), tensors_in(new), strict=True)
    # For torch.compile, a tensor *is* its alias of another class.
    if all(before is after and type(before) is type(after) for before, after in pairs):
        return value
    if isinstance(value, tuple) and hasattr(value, "_fields"):
        return type(value)(*new.values())
    if isinstance(value, (list, tuple)):
        return type(value)(list(new.values()))
    if type(value) is dict:
        return new
    is_model_output = isinstance(value, dict) and hasattr(type(value), "__dataclass_fields__")
    if is_model_output and torch.compiler.is_compiling():  # torch 2.10 cannot trace copy.copy
        return type(value)(**new)
    return fill(copy.copy(value), new)


def fill(container: Any, parts: dict[Any, Any]) -> Any:
    """Set entries of a dictionary, or fields of a dataclass, be it frozen."""
    for key, part in parts.items():
        if isinstance(container, MutableMapping):
            container[key] = part
        else:
            object.__setattr__(container, key, part)
    return container
