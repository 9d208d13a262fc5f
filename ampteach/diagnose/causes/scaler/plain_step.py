"""An `optimizer.step()` that goes around the scaler, and so around its test for overflows."""

from collections import deque
from collections.abc import Iterator
from weakref import WeakSet

from ampteach.diagnose.core.faults import Damage, Fault, Kind
from ampteach.diagnose.core.loop.check import Check, at_once, explains, when_read
from ampteach.diagnose.core.loop.events import Unscale, Update
from ampteach.diagnose.core.loop.optimizers import OptimizerRecord
from ampteach.diagnose.core.loop.run import Run
from ampteach.diagnose.core.tensors import all_finite

PLAIN_STEP = Kind(
    "plain_step",
    heading="optimizer.step() goes around the GradScaler",
    found_when="`optimizer.step()` applies the same gradients that `scaler.step` has just handled, "
    "or it applies gradients of a scaled loss that have overflowed.",
    fix="scaler.step(optimizer)  # this calls optimizer.step(), so delete your own call\n"
    "scaler.update()",
    lesson="01_floats_and_scaling",
    fix_under={"accelerate": "optimizer = accelerator.prepare(optimizer)  # step only this one"},
)
UNREAD_UPDATES = 16  # more than the readings ever lag behind
_AGAIN = (
    "optimizer.step() is called after scaler.step(optimizer), with the same gradients. So they are "
    "applied twice, and gradients that have overflowed are applied although the scaler skips them."
)
_UNCHECKED = (
    "The gradients of the scaled loss are non-finite. scaler.step would have skipped this update, "
    "but optimizer.step() is called directly, and applies them."
)


class PlainStep(Check):
    def __init__(self, run: Run) -> None:
        super().__init__(run)
        self._scaled: WeakSet[OptimizerRecord] = WeakSet()  # whose losses are scaled
        self._latest: deque[Fault] = deque(maxlen=UNREAD_UPDATES)  # true if they were non-finite

    @at_once(Unscale)
    @at_once(Update)
    def see(self, event: Unscale | Update) -> None:
        if "after backward" in event.readings:
            self._scaled.add(event.optimizer)
        if isinstance(event, Update) and self._is_plain(event):
            self._latest.append(_fault(event))

    def _is_plain(self, event: Update) -> bool:
        scaled = event.optimizer in self._scaled and "scale" in event.readings
        return event.scaler is None and (scaled or event.after_scaler)

    @when_read(Update)
    def judge(self, event: Update) -> Iterator[Fault]:
        norms = event.readings["gradients"]
        if self._is_plain(event) and (any(norms) if event.after_scaler else not all_finite(norms)):
            yield _fault(event)

    @explains(Damage)
    def applied(self, damage: Damage) -> Fault | None:
        """An overflow that the scaler would have dealt with is no fault of its own."""
        if damage.origin is None or damage.origin.scale_may_cure:
            here = damage.when, damage.site[:2]
            return next((f for f in self._latest if (f.when, f.site[:2]) == here), None)
        return None


def _fault(event: Update) -> Fault:
    return event.fault(PLAIN_STEP.name, _AGAIN if event.after_scaler else _UNCHECKED)
