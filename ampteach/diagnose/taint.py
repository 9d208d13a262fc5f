"""Follow each non-finite value from its birth, through every tensor that it reaches."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple
from weakref import WeakKeyDictionary

from torch import Tensor, UntypedStorage

from ampteach.diagnose import births
from ampteach.diagnose.calls import PRODUCTS, Call
from ampteach.diagnose.ledger import Fault
from ampteach.diagnose.tensors import HALF, NAMES, extent, finite, readable

_NEGATIVE_INF, _INF, _NAN = range(1, 4)
_EPSILON_HOPS = 4
EPSILON_OPERATORS = {"add", "clamp", "clamp_min", "clamp_max", "maximum", "_to_copy", "full"}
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
    return not benign, not fault.on_purpose, not fault.scale_may_cure, mark.severity


class Taint:
    """Marks live on storages, so views share them and they go when the memory does."""

    def __init__(self) -> None:
        self.marks: WeakKeyDictionary[UntypedStorage, _Mark] = WeakKeyDictionary()
        self.epsilons: WeakKeyDictionary[UntypedStorage, tuple[Fault, int]] = WeakKeyDictionary()

    def origin(self, tensors: Sequence[Tensor]) -> Fault | None:
        """The fault behind the non-finite values in these tensors."""
        marks = [m for t in tensors if readable(t) and (m := self.marks.get(t.untyped_storage()))]
        return max(marks, key=_priority).fault if marks else None

    def end_step(self) -> None:
        # Gradient buffers are reused, and written by other ranks where we cannot see it.
        for storage in [s for s, mark in self.marks.items() if mark.in_backward]:
            del self.marks[storage]

    def clean(self, result: Tensor) -> None:
        """An in-place operator left `result` finite."""
        if result.nbytes == (storage := result.untyped_storage()).nbytes():
            self.marks.pop(storage, None)

    def follow(self, call: Call, index: int, low: float, high: float) -> None:
        """A result of `call` is non-finite. Find out whose fault that is."""
        severity = _severity(low, high)
        mark = _Mark(self._blame(call, index, severity), severity, call.phase == "backward")
        for tensor in (call.results[index], *(t for t in call.statistics() if not finite(t))):
            self.marks[tensor.untyped_storage()] = mark

    def _blame(self, call: Call, index: int, severity: int) -> Fault:
        result, marks, unmarked = call.results[index], [], 0
        for tensor in call.inputs():
            mark = self.marks.get(tensor.untyped_storage())
            if call.overwritten(tensor):  # only its mark says what it held
                if mark and not (tensor is result and call.name in _OVERWRITES):
                    marks.append(mark)
            elif found := _severity(*extent(tensor)):
                if mark:
                    marks.append(mark._replace(severity=found))
                else:
                    unmarked = max(unmarked, found)
        constants = [_severity(n, n) for n in call.operands() if isinstance(n, float)]
        constant = 0 if "norm" in call.name else max(constants, default=0)  # as in norm(p=inf)
        if foreign := max(unmarked, constant):
            if call.phase != "backward":
                earlier = not constant and call.name != "lift_fresh"
                marks.append(_Mark(births.written(call, foreign == _NAN, earlier), foreign, False))
            elif not marks and foreign != _NEGATIVE_INF:
                cause = "A non-finite gradient arrived from another rank or from unobserved code."
                return call.fault("untraced", cause, scale_may_cure=True)
        if not marks:
            return self._born(call, index)

        worst = max(marks, key=_priority)
        fault = worst.fault
        if fault.on_purpose and call.phase != "backward" and _is_layer(call):
            return replace(fault, on_purpose=False)  # no mask goes into a layer: it is bad data
        if (fault.on_purpose or worst.severity == _NEGATIVE_INF) and severity > worst.severity:
            if (wide := call.replay(index)) is not None and finite(wide):
                return births.overflow(call, result, wide)
            if fault.on_purpose and severity == _NAN:
                return births.from_infinity(call)
        born_here = call.phase == "backward" != fault.phase and fault.node == call.number
        if born_here and fault.kind in ("singularity", "overflow"):
            hidden = " A mask keeps it out of the loss, but in backward 0 times it is NaN."
            changes = {"kind": "masked_singularity", "phase": "backward", "fix": None}
            return replace(fault, cause=fault.cause + hidden, **changes)  # type: ignore[arg-type]
        return fault

    def _born(self, call: Call, index: int) -> Fault:
        fault = births.explain(call, index)
        if fault.kind in ("singularity", "masked_singularity", "empty_mean"):
            for tensor in call.inputs():
                if lost := self.epsilons.get(tensor.untyped_storage()):
                    after = f" Then {fault.op}, on line {fault.site.line}, is non-finite."
                    return replace(lost[0], cause=lost[0].cause + after)
        return fault

    def swallowed(self, call: Call) -> Fault | None:
        """An overflow that this finite call has turned into 0, as a home-made norm layer can."""
        if call.name not in ("div", "rsqrt", "reciprocal") or call.phase == "backward":
            return None
        divisor = call.args[call.name == "div"]
        fault = self.origin([divisor])
        # For 1 / (1 + exp(x)), 0 is the right answer.
        wrong = fault and fault.kind == "overflow" and fault.op not in ("exp", "expm1", "cosh")
        # Clipping divides by the gradients' norm, also on a step that the scaler then skips.
        return fault if wrong and fault and not (fault.scale_may_cure or finite(divisor)) else None

    def follow_epsilon(self, call: Call, low: float, high: float) -> None:
        """Remember for a few operators that an epsilon was rounded away, in case that matters."""
        result = call.results[0]
        if result.dtype in HALF and (cause := _lost_epsilon(call, result, low, high)):
            self.epsilons[result.untyped_storage()] = call.fault("lost_epsilon", cause), 0
        elif self.epsilons:
            for tensor in call.inputs():
                lost = self.epsilons.get(tensor.untyped_storage())
                if lost and lost[1] < _EPSILON_HOPS and call.name not in PRODUCTS:
                    self.epsilons[result.untyped_storage()] = lost[0], lost[1] + 1


def _is_layer(call: Call) -> bool:
    return (
        call.name in PRODUCTS - {"baddbmm"} or "_norm" in call.name or call.name.endswith("_loss")
    )


def _lost_epsilon(call: Call, result: Tensor, low: float, high: float) -> str | None:
    if call.name not in EPSILON_OPERATORS:
        return None
    name = NAMES[result.dtype]
    for number in call.numbers():
        if 0 < abs(number) < 1e-7 and result.new_tensor(number) == 0 and (result == 0).any():
            return f"The epsilon {number:g} rounds to 0 in {name}, so it protects nothing."
        if call.name.startswith("clamp") and 0.99 < abs(number) < 1 and max(high, -low) == 1:
            return f"The limit {number:.9g} rounds to 1 in {name}, so its epsilon protects nothing."
    return None
