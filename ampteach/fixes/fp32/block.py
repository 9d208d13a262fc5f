"""`in_fp32`: a block of code in which nothing is computed in 16 bits.

A torch function mode sees every call that the block makes. It hands each one fp32 copies of its
16-bit operands, with autocast off. No parameter is replaced, and autograd takes the gradients back
through the copies. Two kinds of call need more care. A view or a query gets the tensor itself, so
that it goes on sharing memory. A call that writes to an operand has its result copied back.
"""

import inspect
import sys
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from types import FrameType
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from . import _torch_private as private
from .functions import NO_ARITHMETIC, UPDATE_STATISTICS, VIEW_OR_COPY, is_in_place
from .nested import HALF, half_dtype_in, map_tensors, tensors_in, widen

_DEVICE_TYPES = ("cpu", "cuda", "mps", "xpu")


class in_fp32:
    """A block, or a decorator, in which autocast is off and 16-bit operands are widened as used.

    A request for 16 bits, such as `.half()` or `dtype=torch.bfloat16`, gives fp32. A write to a
    tensor that is 16-bit already still lands in it. Results leave the block as fp32. It holds in
    backward too: for custom autograd functions, and for checkpoints that are made inside it.
    """

    def __init__(self) -> None:
        self._entered: list[AbstractContextManager[None]] = []

    def __enter__(self) -> None:
        self._entered.append(fp32_block())
        self._entered[-1].__enter__()

    def __exit__(self, kind: Any, error: Any, traceback: Any) -> None:
        self._entered.pop().__exit__(None, None, None)

    def __call__(self, function: private.F) -> private.F:
        return private.decorate(fp32_block, function)


@contextmanager
def fp32_block() -> Iterator[None]:
    if not torch.compiler.is_compiling():  # a compiled graph has the casts written into it
        private.extend_to_backward(_Widening, fp32_block)
    with _autocast_off(autocast_devices()), _Widening():
        yield


def autocast_devices() -> list[str]:
    return [name for name in _DEVICE_TYPES if torch.is_autocast_enabled(name)]


@contextmanager
def _autocast_off(devices: list[str]) -> Iterator[None]:
    if not devices:
        yield
        return
    with torch.autocast(devices[0], enabled=False), _autocast_off(devices[1:]):
        yield


class _Widening(TorchFunctionMode):
    @private.never_compiled_alone
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = private.name_of(func), kwargs or {}
        if name in NO_ARITHMETIC:
            result = func(*args, **kwargs)
            # A recurrent layer refuses an input whose dtype is not that of its weights.
            if isinstance(result, torch.dtype) and _is_called_by("torch.nn.modules.rnn"):
                return _widen_dtype(result)
            if name in VIEW_OR_COPY and _is_half_copy(result, args):
                return result.float()  # or a write to it would be rounded
            return result
        if _is_called_by("torch.distributed."):  # FSDP and the collectives move 16-bit memory
            return func(*args, **kwargs)
        if name in ("half", "bfloat16"):
            return args[0].float(**kwargs)
        args = tuple([_widen_dtype(arg) for arg in args])
        kwargs = {key: _widen_dtype(arg) for key, arg in kwargs.items()}
        if name in ("to", "type"):
            return _convert(func, name, args, kwargs)
        if devices := autocast_devices():  # code in the block has switched it on again
            with _autocast_off(devices):
                return _call_widened(func, name, args, kwargs)
        return _call_widened(func, name, args, kwargs)


def _is_half_copy(result: Any, args: tuple[Any, ...]) -> bool:
    if not (args and isinstance(result, Tensor) and result.dtype in HALF):
        return False
    return private.is_copy(result, args[0]) and not _is_called_by("torch.distributed.")


def _widen_dtype(value: Any) -> Any:
    return torch.float32 if isinstance(value, torch.dtype) and value in HALF else value


def _convert(func: Any, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """`x.to(...)` or `x.type(...)`. Where only a device is named, the dtype stays."""
    tensor, *targets = args
    result = func(tensor, *map_tensors(widen, targets), **map_tensors(widen, kwargs))
    if name == "type" and isinstance(result, Tensor) and result.dtype in HALF:
        return tensor.to(result.device, torch.float32)  # as for x.type(torch.HalfTensor)
    return result


def _call_widened(func: Any, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    if half_dtype_in((args, kwargs)) is None:
        return func(*args, **kwargs)
    wide_args, wide_kwargs = map_tensors(widen, (args, kwargs))
    result = func(*wide_args, **wide_kwargs)
    originals = tensors_in(_written(func, name, args, kwargs))
    copies = tensors_in(_written(func, name, wide_args, wide_kwargs))
    for original, wide in zip(originals, copies, strict=True):
        if original.dtype in HALF:
            if original.shape != wide.shape:  # an empty out=
                original.resize_(wide.shape)
            (original.detach() if name == "embedding" else original).copy_(wide)
            result = _with_original(result, wide, original)
    return result


def _with_original(result: Any, wide: Tensor, original: Tensor) -> Any:
    return map_tensors(lambda tensor: original if tensor is wide else tensor, result)


def _written(func: Any, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """The arguments that the call writes to."""
    if not torch.compiler.is_compiling():
        declared = private.declared_writes(func, args, kwargs)
        if declared is not None:
            return declared
    if name.startswith("_fused_"):  # an optimizer, which writes to the weights and to its state
        return args
    if is_in_place(name) or kwargs.get("inplace"):
        return args[:1] or kwargs.get("tensor")
    if name in UPDATE_STATISTICS:
        places = args[1:3] if inspect.isfunction(func) else args[3:5]  # F.batch_norm, or torch's
        return places, kwargs.get("running_mean"), kwargs.get("running_var")
    if name == "embedding" and kwargs.get("max_norm") is not None:
        return args[1]
    return kwargs.get("out")


def _is_called_by(package: str) -> bool:
    """Whether that part of torch makes the call itself, and not through a model's code."""
    if torch.compiler.is_compiling():
        return False
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        module = frame.f_globals.get("__name__", "")
        if module.startswith(package):
            return frame.f_code.co_name != private.FSDP_CAST_OF_ACTIVATIONS
        in_torch = module.startswith("torch.") and not module.startswith("torch.nn.modules.")
        in_a_mode = module == __name__ or frame.f_code.co_name == "__torch_function__"
        if not (in_torch or in_a_mode):
            return False
        frame = frame.f_back
    return False
