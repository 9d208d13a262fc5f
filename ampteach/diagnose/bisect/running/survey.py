"""Where a run computes in 16 bits, and how much: the candidates for a cure."""

import math
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_parameter_registration_hook

from ampteach.diagnose.bisect.patching.edits import Island, Kept
from ampteach.diagnose.bisect.patching.source import Span
from ampteach.diagnose.bisect.running import _torch_private as private
from ampteach.diagnose.bisect.running.meetings import Meeting, Meetings, by_position_or_keyword
from ampteach.diagnose.bisect.running.stack import Stack, StackReader
from ampteach.diagnose.bisect.running.work import MATMULS, multiply_adds
from ampteach.diagnose.core.tensors import torch_name
from ampteach.diagnose.experiment.changes import has_16_bits
from ampteach.diagnose.experiment.reach import Mode, wrapped
from ampteach.fixes.fp32.functions import NO_ARITHMETIC
from ampteach.fixes.fp32.nested import HALF, tensors_in

_TO_NUMPY = ("numpy", "__array__")
_UNSEEN = NO_ARITHMETIC - {"copy_", *_TO_NUMPY}
# These give the same in fp32, unless they make 16 bits.
_CASTS = frozenset(["bool", "double", "float", "int", "long", "to", "type", "type_as"])


class Asked(NamedTuple):
    """What a survey does besides counting."""

    casts: bool = False  # at meetings
    refused_at: tuple[str, int] | None = None  # not here: this meeting is the program's own failure
    peaks: bool = False  # of each layer's result
    leftovers: bool = False  # the 16-bit tensors that an fp32 run still meets


@dataclass
class Survey:
    calls: dict[Stack, float] = field(default_factory=dict)  # 16-bit ones: their multiply-adds
    stores_weights: set[Stack] = field(default_factory=set)
    cast_tensors: list[Kept] = field(default_factory=list)  # the parts of a model that was cast
    autocasts: list[Span] = field(default_factory=list)  # the reader's 16-bit ones
    meetings: list[Meeting] = field(default_factory=list)
    formats: Counter[torch.dtype] = field(default_factory=Counter)  # how many calls had each
    beyond_fp16: set[Island] = field(default_factory=set)  # layers whose fp32 result is too large
    multiply_adds: float = 0  # in any precision
    conversions: list[Meeting] = field(default_factory=list)  # to NumPy, which has no bf16
    default_dtypes: list[Span] = field(default_factory=list)  # calls that set a 16-bit one
    uses_autocast: bool = False
    asks_for_cuda: bool = False
    leftover: Span | None = None  # the reader's first line that meets one

    @property
    def share_in_16_bits(self) -> float | None:
        return sum(self.calls.values()) / self.multiply_adds if self.multiply_adds else None


class Surveyor(Mode):
    def __init__(self, reader: StackReader, asked: Asked) -> None:
        super().__init__()
        self._reader, self._asked = reader, asked
        self._peaks: dict[Island, Tensor] = {}
        self._survey = Survey()
        self._meetings = Meetings(reader, asked.refused_at)

    @contextmanager
    def hooks(self) -> Iterator[None]:
        with (
            register_module_parameter_registration_hook(self._see_parameter),
            wrapped(torch.autocast, "__init__", self._see_autocast),
            wrapped(torch, "set_default_dtype", self._see_default_dtype),
        ):
            yield

    def result(self, can_read: bool) -> Survey:
        survey, largest = self._survey, torch.finfo(torch.float16).max
        peaks = self._peaks.items() if can_read else ()
        survey.beyond_fp16 = {layer for layer, peak in peaks if peak > largest}
        survey.meetings = list(self._meetings.found.values())
        return survey

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = getattr(func, "__name__", ""), kwargs or {}
        if name in _UNSEEN or not self.is_on:
            return func(*args, **kwargs)
        if name in _TO_NUMPY:
            self._see_conversion(args[0])
            return func(*args, **kwargs)
        try:
            if self._asked.casts:
                result, args, kwargs = self._meetings.call(func, name, args, kwargs)
            else:
                result = func(*args, **kwargs)
        except RuntimeError:
            self._see(name, args, kwargs, None)
            raise
        self._see(name, args, kwargs, result)
        return result

    def _see(self, name: str, args: Any, kwargs: dict[str, Any], result: Any) -> None:
        with private.modes_off():
            survey, first = self._survey, result[0] if type(result) is tuple and result else result
            gives_16_bits = isinstance(first, Tensor) and first.dtype in HALF
            work = 0.0
            if name in MATMULS and isinstance(first, Tensor):
                work = multiply_adds(name, tensors_in((args, kwargs)), first)
                survey.multiply_adds += work
                if self._asked.peaks and work and type(first) is Tensor:
                    private.unobserved(self._see_peak, first)
            if not (gives_16_bits or has_16_bits(args, kwargs)):
                return
            if name == "copy_" or (name in _CASTS and not gives_16_bits):
                if self._asked.leftovers and survey.leftover is None:
                    stack = self._reader.read()
                    # Loading a 16-bit checkpoint into fp32 weights does not count.
                    if gives_16_bits or (stack.own_call and name != "copy_"):
                        survey.leftover = stack.own_line
                return
            stack = self._reader.read()
            survey.calls[stack] = survey.calls.get(stack, 0) + (work if gives_16_bits else 0)
            if gives_16_bits:
                survey.formats[first.dtype] += 1
                if name in ("to", "half", "bfloat16", "type") and stack.called is None:
                    self._see_cast(stack, args[0], first.dtype)

    def _see_conversion(self, tensor: Tensor) -> None:
        if tensor.dtype == torch.bfloat16:
            meeting = self._meetings.describe(self._reader.read(), torch.float32, (tensor,), {})
            self._survey.conversions.append(meeting)

    def _see_default_dtype(self, set_default: Callable[..., None], dtype: torch.dtype) -> None:
        if dtype in HALF and (call := self._reader.read().own_call):
            self._survey.default_dtypes.append(call)
        set_default(dtype)

    def _see_peak(self, result: Tensor) -> None:
        if not private.inside_functorch() and (layer := self._reader.read().called):
            peak = torch.linalg.vector_norm(result, math.inf)  # it stays on the device
            self._peaks[layer] = torch.maximum(peak, self._peaks.get(layer, peak))

    def _see_cast(self, stack: Stack, tensor: Tensor, dtype: torch.dtype) -> None:
        """Note the part of a model that `model.to` and its like have come to, if they have."""
        if tensor.dtype == dtype or not self._reader.is_called_by(private.MODULE_CAST):
            return
        self._survey.stores_weights.add(stack)
        cast, below = stack.own_line, self._reader.frames_below_own_line()
        owners = [f.f_locals["self"] for f in below if f.f_code is private.MODULE_CAST]
        if cast is None or not owners:
            return
        names = [n for n, buffer in owners[-1].named_buffers(recurse=False) if buffer is tensor]
        name = ".".join(filter(None, [self._reader.name_in(owners[0], owners[-1]), *names]))
        argument = None
        for to in [frame.f_locals for frame in below if frame.f_code is private.MODULE_TO][:1]:
            given = by_position_or_keyword(to["args"], to["kwargs"])
            argument = next((key for key, value in given.items() if value is dtype), None)
        if name:
            parts = self._survey.cast_tensors
            parts.append(Kept(cast, name, torch_name(dtype), argument, len(parts)))

    def _see_parameter(self, module: nn.Module, name: str, weight: nn.Parameter | None) -> None:
        with private.modes_off():
            if weight is not None and weight.dtype in HALF:
                self._survey.calls.setdefault(stack := self._reader.read(), 0)
                self._survey.stores_weights.add(stack)
                self._survey.formats[weight.dtype] += 1

    def _see_autocast(
        self, build: Callable[..., None], autocast: Any, *args: Any, **kw: Any
    ) -> None:
        build(autocast, *args, **kw)
        self._survey.asks_for_cuda |= autocast.device == "cuda" and not torch.cuda.is_available()
        if private.is_half_autocast(autocast):
            self._survey.uses_autocast = True
            if (call := self._reader.read().own_call) and call not in self._survey.autocasts:
                self._survey.autocasts.append(call)
