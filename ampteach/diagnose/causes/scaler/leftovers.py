"""A gradient that is unscaled again, since nothing has zeroed it or two optimizers hold it."""

import math
from collections.abc import Iterator
from weakref import WeakSet

from torch import UntypedStorage

from ampteach.diagnose.causes.scaler.dependence import UNSCALED_TWICE
from ampteach.diagnose.core.faults import Fault, Kind
from ampteach.diagnose.core.loop.check import Check, explains, when_read
from ampteach.diagnose.core.loop.events import StepEnd, Unscale
from ampteach.diagnose.core.loop.questions import Birth
from ampteach.diagnose.core.loop.run import Run

STALE_GRADIENT = Kind(
    "stale_gradient",
    heading="A skipped step's gradient is never zeroed",
    found_when="A gradient is still non-finite from a skipped step when the next backward pass "
    "begins.",
    fix="optimizer.zero_grad()  # also after a skip; model.zero_grad() can miss a weight",
    lesson="01_floats_and_scaling",
    only_once=True,
)
_EFFECT = (
    "is still non-finite from a skipped step, since nothing zeroed it. The next backward pass "
    "adds to it, so every step is skipped, at any scale."
)


class Leftovers(Check):
    def __init__(self, run: Run) -> None:
        super().__init__(run)
        self._skipped: WeakSet[UntypedStorage] = WeakSet()  # gradients of the last skipped steps

    @when_read(Unscale)
    def judge(self, event: Unscale) -> Iterator[Fault]:
        stale = [g for g, norms in event.leftovers if norms and not any(map(math.isfinite, norms))]
        if event.leftovers and not stale:
            why = "they were unscaled and then not zeroed"
            if len(self.run.optimizers) > 1:
                why = f"either two optimizers share them, or {why}"
            cause = f"Some gradients are divided by the loss scale a second time: {why}."
            yield event.fault(UNSCALED_TWICE.name, cause)
        if not stale:
            return
        names = (n for n, p in self.run.named_parameters() if p.grad is stale[0] is not None)
        shape = "" if stale[0] is None else f" of shape {list(stale[0].shape)}"
        whose = next(names, f"a weight{shape} in the optimizer")
        cause = f"The gradient of {whose} {_EFFECT}"
        yield event.fault(STALE_GRADIENT.name, cause)

    @when_read(StepEnd)
    def remember(self, event: StepEnd) -> None:
        if event.skipped or self._skipped:
            storages = {gradient.untyped_storage() for gradient in event.optimizer.gradients()}
            self._skipped = self._skipped | storages if event.skipped else self._skipped - storages

    @explains(Birth)
    def added_to(self, birth: Birth) -> Fault | None:
        """The sum is made in place, so the old value is gone, and the tracer sees a birth."""
        adds = "AccumulateGrad" in (birth.call.label or "")
        if adds and birth.result.untyped_storage() in self._skipped:
            return birth.call.fault(STALE_GRADIENT.name, f"A gradient {_EFFECT}", phase="loop")
        return None
