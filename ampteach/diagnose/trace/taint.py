"""Follow each non-finite value from its birth, through every tensor that it reaches."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import NamedTuple
from weakref import WeakKeyDictionary

from torch import Tensor, UntypedStorage

from ampteach.diagnose.core.calls import Call
from ampteach.diagnose.core.faults import Fault
from ampteach.diagnose.core.loop.questions import Arrival, Birth, Comeback, Passage, Worsening
from ampteach.diagnose.core.operators import PRODUCTS
from ampteach.diagnose.core.tensors import extent, finite, readable

_NEGATIVE_INF, _INF, _NAN = range(1, 4)
_OVERWRITES = {"copy", "fill"}


class _Mark(NamedTuple):
    fault: Fault
    severity: int
    in_backward: bool


def _severity(low: float, high: float) -> int:
    if math.isnan(high):
        return _NAN
    return _INF if high == math.inf else _NEGATIVE_INF if low == -math.inf else 0


def _priority(mark: _Mark) -> tuple[object, ...]:
    """Of several causes that meet, the one that is likeliest to be the real one is the largest."""
    fault = mark.fault
    benign = fault.on_purpose or mark.severity == _NEGATIVE_INF
    meant = fault.on_purpose or fault.only_moved
    return not benign, not meant, not fault.scale_may_cure, mark.severity


class Taint:
    """Marks live on storages, so views share them and they go when the memory does."""

    def __init__(self, explain: Callable[[object], Fault | None]) -> None:
        self._explain = explain
        self.marks: WeakKeyDictionary[UntypedStorage, _Mark] = WeakKeyDictionary()
        self.any = False  # whether there may be marks; far cheaper to ask than `marks`
        self.in_backward: Fault | None = None  # behind this step's latest non-finite gradient

    def _marks_of(self, tensors: Sequence[Tensor]) -> list[_Mark]:
        self.any = bool(self.marks)
        found = (self.marks.get(t.untyped_storage()) for t in tensors if self.any and readable(t))
        return list(filter(None, found))

    def origin(self, tensors: Sequence[Tensor]) -> Fault | None:
        """The fault behind the non-finite values in these tensors."""
        marks = self._marks_of(tensors) if self.any else []
        return max(marks, key=_priority).fault if marks else None

    def touches(self, call: Call) -> bool:
        return bool(self._marks_of(call.operands()))

    def end_step(self) -> None:
        # Gradient buffers are reused, and written by other ranks where we cannot see it.
        for storage in [s for s, mark in self.marks.items() if mark.in_backward]:
            del self.marks[storage]
        self.in_backward = None

    def forget(self) -> None:
        self.marks.clear()
        self.in_backward = None

    def clean(self, result: Tensor) -> None:
        """An in-place operator left `result` finite."""
        if result.nbytes == (storage := result.untyped_storage()).nbytes():
            self.marks.pop(storage, None)

    def inherit(self, call: Call, result: Tensor) -> None:
        """`result` only moves the operands' values, and can no longer be read."""
        self.marks[result.untyped_storage()] = max(self._marks_of(call.operands()), key=_priority)

    def follow(self, call: Call, index: int, peak: float) -> None:
        """A result of `call` is non-finite. Find out whose fault that is."""
        result = call.results[index]
        if math.isnan(peak):
            severity = _NAN
        elif call.gone(result):  # its sign is lost, so take that of the operands' infinities
            masked = any(m.severity == _NEGATIVE_INF for m in self._marks_of(call.operands()))
            written = any(isinstance(v, float) and v == -math.inf for v in call.operands())
            severity = _NEGATIVE_INF if masked or written else _INF
        else:
            severity = _severity(*extent(result))
        if (fault := self._blame(call, index, severity)) is None:
            return
        mark = _Mark(fault, severity, call.phase == "backward")
        for tensor in (result, *(t for t in call.statistics() if not finite(t))):
            self.marks[tensor.untyped_storage()] = mark
        self.any = True
        if mark.in_backward and fault.is_traced and (severity > _NEGATIVE_INF or fault.excess):
            self.in_backward = fault

    def _blame(self, call: Call, index: int, severity: int) -> Fault | None:
        marks, foreign, stranger = self._inherited(call, index)
        news = foreign and (call.phase != "backward" or (not marks and foreign != _NEGATIVE_INF))
        if news and (arrived := self._explain(Arrival(call, foreign == _NAN, stranger))):
            marks.append(_Mark(arrived, foreign, False))
        if not marks:
            return self._explain(Birth(call, index, severity == _NAN))

        worst = max(marks, key=_priority)
        fault = worst.fault
        if fault.only_moved and not _moves(call):
            fault = replace(fault, only_moved=False)
        if fault.on_purpose and call.phase != "backward":
            if any(call.results[index].numel() < t.numel() for t in call.inputs()):
                fault = self._explain(Passage(call, fault)) or fault
            if _is_layer(call):
                return replace(fault, on_purpose=False)  # no mask may go into a layer
        was_benign = fault.on_purpose or worst.severity == _NEGATIVE_INF
        worsened = was_benign and severity > worst.severity
        if worsened and (worse := self._explain(Worsening(call, index, severity == _NAN, fault))):
            return worse
        if call.phase == "backward" != fault.phase and fault.node == call.number:
            return self._explain(Comeback(call, fault)) or fault
        return fault

    def _inherited(self, call: Call, index: int) -> tuple[list[_Mark], int, Tensor | None]:
        """The operands' marks; and the worst non-finite value without one, with its tensor."""
        marks, foreign, stranger = [], 0, None
        for tensor in call.inputs():
            mark = self.marks.get(tensor.untyped_storage())
            if call.overwritten(tensor):  # only its mark says what it held
                if mark and not (tensor is call.results[index] and call.name in _OVERWRITES):
                    marks.append(mark)
            elif found := _severity(*extent(tensor)):
                if mark:
                    marks.append(mark._replace(severity=found))
                elif found > foreign:
                    foreign, stranger = found, tensor
        constants = [_severity(n, n) for n in call.operands() if isinstance(n, float)]
        constant = 0 if "norm" in call.name else max(constants, default=0)  # as in norm(p=inf)
        if constant or call.name == "lift_fresh":
            stranger = None
        return marks, max(foreign, constant), stranger


def _moves(call: Call) -> bool:
    """Whether each entry of the result comes from one entry of one tensor."""
    return call.operator.moves or (call.operator.pointwise and len(call.inputs()) == 1)


def _is_layer(call: Call) -> bool:
    return (
        call.name in PRODUCTS - {"baddbmm"} or "_norm" in call.name or call.name.endswith("_loss")
    )
