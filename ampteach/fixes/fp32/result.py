"""An island's result in a 16-bit model: it stays fp32 until it meets a layer that needs 16 bits."""

from typing import Any

import torch
from torch import Tensor

from . import _torch_private as private
from .functions import NARROWING, UPDATE_STATISTICS, WIDENING, is_in_place
from .nested import half_dtype_in, map_tensors, widen

_OPERANDS = 3  # of a matmul or of attention, at most


class IslandResult(Tensor):
    """An fp32 tensor that 16-bit layers accept. What is computed from it is one too."""

    @classmethod
    @private.never_compiled_alone
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = private.name_of(func), kwargs or {}
        with private.subclasses_off():
            if name in NARROWING:
                args, kwargs = _narrowed(name, args, kwargs)
            elif name in WIDENING:
                args, kwargs = map_tensors(widen, (args, kwargs))
            result = func(*args, **kwargs)
            is_stored = name == "__get__" and func in _STORED_TENSORS
            return result if is_stored else mark(result)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.as_subclass(Tensor).__reduce_ex__(protocol)

    def __deepcopy__(self, memo: Any) -> Tensor:
        return self.as_subclass(Tensor).detach().clone()


_STORED_TENSORS = tuple(torch.overrides.get_default_nowrap_functions())  # such as .grad


def mark(value: Any) -> Any:
    """`value`, with an IslandResult for each fp32 tensor. A single number mixes with any dtype."""

    def marked(tensor: Tensor) -> Tensor:
        wide = type(tensor) is Tensor and tensor.dtype == torch.float32 and tensor.ndim > 0
        return tensor.as_subclass(IslandResult) if wide else tensor

    return map_tensors(marked, value)


def _narrowed(name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    if is_in_place(name) and args[0].dtype == torch.float32:  # a cast would write to a copy
        return map_tensors(widen, (args, kwargs))
    dtype = half_dtype_in((args, kwargs))
    if dtype is None:
        return args, kwargs

    def narrow(tensor: Tensor) -> Tensor:
        return tensor.to(dtype) if tensor.dtype == torch.float32 else tensor

    # The first operands may be plain fp32, as from a cache that took its dtype from such a result.
    # The others are left alone: a mask may be fp32, and running statistics must not be copied.
    first = 1 if name in UPDATE_STATISTICS else _OPERANDS
    args = (*map_tensors(narrow, args[:first]), *args[first:])
    return map_tensors(lambda t: narrow(t) if isinstance(t, IslandResult) else t, (args, kwargs))
