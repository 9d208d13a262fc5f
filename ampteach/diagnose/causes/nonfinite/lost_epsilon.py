"""An epsilon that rounds away, so that what it was to prevent happens."""

from dataclasses import replace
from weakref import WeakKeyDictionary

from torch import UntypedStorage

from ampteach.diagnose.core.calls import Call
from ampteach.diagnose.core.faults import Fault, Kind
from ampteach.diagnose.core.loop.check import Check, explains, when_read
from ampteach.diagnose.core.loop.events import Operation
from ampteach.diagnose.core.loop.questions import Birth
from ampteach.diagnose.core.loop.run import Run
from ampteach.diagnose.core.operators import PRODUCTS, aten, names_of
from ampteach.diagnose.core.tensors import HALF, NAMES

LOST_EPSILON = Kind(
    "lost_epsilon",
    heading="An epsilon is rounded away",
    found_when="An epsilon is lost to rounding, and within four operators the value that it "
    "should have protected gives NaN or inf.",
    fix="x = x.float()  # before the epsilon is applied, and stay in fp32 until after its use\n"
    "# If x comes from a sigmoid, a softmax or a tanh, cast before that.",
    lesson="07_your_own_model",
)
FOLLOWED_OPERATORS = 4
LARGEST_EPSILON = 1e-7
NEARLY_ONE = 0.99
_OPERATORS = names_of(
    aten.add, aten.clamp, aten.clamp_min, aten.clamp_max, aten.maximum, aten._to_copy, aten.full
)


def _has_constant(call: Call) -> bool:
    return call.results[0].dtype in HALF and not all(getattr(a, "ndim", 0) for a in call.args)


class LostEpsilon(Check):
    def __init__(self, run: Run) -> None:
        super().__init__(run)
        self._lost: WeakKeyDictionary[UntypedStorage, tuple[Fault, int]] = WeakKeyDictionary()

    @when_read(
        Operation,
        operators=lambda operator: operator.name in _OPERATORS,
        calls=_has_constant,
        every_step=True,
    )
    def follow(self, operation: Operation) -> None:
        """Remember for a few operators that an epsilon was rounded away, in case that matters."""
        call = operation.call
        if cause := _lost_epsilon(call, operation.peak):
            self._lost[call.results[0].untyped_storage()] = call.fault(LOST_EPSILON.name, cause), 0
            self.run.following.add(self)
        elif not self._lost:
            self.run.following.discard(self)
        elif call.name not in PRODUCTS:
            for tensor in call.inputs():
                lost = self._lost.get(tensor.untyped_storage())
                if lost and lost[1] < FOLLOWED_OPERATORS:
                    self._lost[call.results[0].untyped_storage()] = lost[0], lost[1] + 1

    @explains(Birth)
    def explain(self, birth: Birth) -> Fault | None:
        call = birth.call
        for tensor in call.inputs():
            if (lost := self._lost.get(tensor.untyped_storage())) and not birth.out_of_range:
                after = f" Then {call.label}, on line {call.site.line}, gives a non-finite result."
                return replace(lost[0], cause=lost[0].cause + after)
        return None


def _lost_epsilon(call: Call, peak: float) -> str | None:
    result = call.results[0]
    if call.name not in _OPERATORS or result.dtype not in HALF:
        return None
    name = NAMES[result.dtype]
    for number in call.numbers():
        tiny = 0 < abs(number) < LARGEST_EPSILON and result.new_tensor(number, device="cpu") == 0
        if tiny and not call.gone(result) and (result == 0).any():
            return f"The epsilon {number:g} rounds to 0 in {name}, so it has no effect."
        if call.name.startswith("clamp") and NEARLY_ONE < abs(number) < 1 and peak == 1:
            return (
                f"The limit {number:.9g} rounds to 1 in {name}, so the value can still be exactly "
                "1."
            )
    return None
