"""Operators that refuse to take a cure's fp32 values together with 16-bit ones.

During the search such a refusal would hide the answer, so the operands are cast, and the meeting is
noted. The patch has those casts written out, and is run without this help.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ampteach.diagnose.bisect.running import _torch_private as private
from ampteach.diagnose.bisect.running.stack import Stack, StackReader
from ampteach.diagnose.core.tensors import torch_name
from ampteach.fixes.fp32.functions import is_in_place
from ampteach.fixes.fp32.nested import HALF, half_dtype_in, map_tensors, tensors_in

_PLAIN = (Tensor, nn.Parameter)  # an island's result casts itself


class Meeting(NamedTuple):
    """An operator got fp32 and 16-bit operands, and refused them."""

    stack: Stack
    dtype: str  # what they were cast to
    operands: tuple[int | str, ...]  # of the reader's call, by position or keyword
    positional: int  # how many arguments that call passed by position, `self` of a tensor included


class Meetings:
    """None is smoothed over at `refused_at`, where it is the program's own failure."""

    def __init__(self, reader: StackReader, refused_at: tuple[str, int] | None) -> None:
        self._reader, self._refused_at = reader, refused_at
        self.found: dict[Stack, Meeting] = {}

    def call(self, func: Callable[..., Any], name: str, args: Any, kwargs: Any) -> tuple[Any, ...]:
        """The result, and the arguments and keywords that gave it."""
        if name.endswith("_loss"):  # a loss takes mixed dtypes, and refuses them only in backward
            args, kwargs = self._cast(name, args, kwargs) or (args, kwargs)
        try:
            return func(*args, **kwargs), args, kwargs
        except RuntimeError:
            if (cast := self._cast(name, args, kwargs)) is None:
                raise
            return func(*cast[0], **cast[1]), *cast

    def _cast(self, name: str, args: Any, kwargs: dict[str, Any]) -> Any:
        """The operands in one dtype, or None if this is no meeting. Weights keep their dtype."""
        with private.modes_off():
            operands, narrow = tensors_in((args, kwargs)), half_dtype_in((args, kwargs))
            wide = [tensor for tensor in operands if tensor.dtype == torch.float32]
            if narrow is None or not wide or any(type(t) not in _PLAIN for t in operands):
                return None
            if name.endswith("_loss") and torch.is_autocast_enabled(wide[0].device.type):
                return None
            weights = [tensor for tensor in operands if isinstance(tensor, nn.Parameter)]
            fixed = operands[:1] if is_in_place(name) else weights
            default = torch.float32 if name.endswith("_loss") else narrow
            dtype = next((t.dtype for t in fixed if t.is_floating_point()), default)
            if (stack := self._reader.read()) not in self.found:
                if self._refused_at in [frame.span[:2] for frame in stack.frames[:1]]:
                    return None
                self.found[stack] = self.describe(stack, dtype, args, kwargs)
        return map_tensors(lambda t: t.to(dtype) if _differs(t, dtype) else t, (args, kwargs))

    def describe(self, stack: Stack, dtype: torch.dtype, args: Any, kwargs: Any) -> Meeting:
        below = self._reader.frames_below_own_line()
        if calls := [frame for frame in below if frame.f_code is private.MODULE_CALL]:
            args, kwargs = calls[0].f_locals["args"], calls[0].f_locals["kwargs"]
        elif not stack.own_call:  # a library's function has others
            args, kwargs = (), {}
        given = by_position_or_keyword(args, kwargs).items()
        operands = tuple(key for key, value in given if _differs(value, dtype))
        return Meeting(stack, torch_name(dtype), operands, len(args))


def _differs(value: Any, dtype: torch.dtype) -> bool:
    return isinstance(value, Tensor) and value.dtype in {*HALF, torch.float32} - {dtype}


def by_position_or_keyword(args: Any, kwargs: dict[str, Any]) -> dict[int | str, Any]:
    return dict([*enumerate(args), *kwargs.items()])
