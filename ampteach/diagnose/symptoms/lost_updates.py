"""Updates that never reached the weights, whoever held them back.

A scaler says when it skips. A guard does not: its update is known by non-finite gradients after a
backward pass, which no step follows. `nan_to_num` is known by gradients that were non-finite after
backward, and are 0 at the step. A healthy loop pays for those readings only on sampled steps.
Gradients that backward itself leaves at 0 are judged in `zero_gradients`.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from weakref import WeakKeyDictionary

from torch.amp import GradScaler

from ampteach.diagnose.core.faults import Fault, Kind, Verdict
from ampteach.diagnose.core.loop.check import Check, at_once, when_read
from ampteach.diagnose.core.loop.events import Backward, BackwardDone, End, Event, StepEnd, Update
from ampteach.diagnose.core.loop.run import Run, Stage
from ampteach.diagnose.core.loop.summary import Summary
from ampteach.diagnose.core.tensors import all_finite, all_local
from ampteach.diagnose.symptoms.tally import FIND_THE_CAUSE, Tally

LOST_UPDATES = Kind(
    "lost_updates",
    heading="Most updates are lost",
    observed_heading="Some updates were lost",
    found_when="More than half of the updates, or 50 in a row, are skipped by a scaler or a guard, "
    "or have their gradients set to 0 by the loop. The skips with which a scaler finds its scale "
    "do not count. Also when backward gives a gradient of 0 on 50 updates in a row (20, if that is "
    "most of the run), and the loss is no lower than with untrained weights. Gradients of 0 that "
    "come and go are an observation.",
    fix=f"{FIND_THE_CAUSE}\n# No zero_grad() or clip to 0 may come between backward() and step().\n"
    "# A GradScaler lowers its scale only if step() and update() follow non-finite gradients.",
    lesson="01_floats_and_scaling",
    only_once=True,
    running_count=True,
)
ALERT_PASSES = 100  # backward passes whose gradients are read after a suspicious one
MOST_MICRO_BATCHES = 256  # that a first update is believed to have


@dataclass
class _Search:
    """A scaler's skips are its search for a scale, while each is at a new low since it grew."""

    scale: float = math.inf
    lowest: float = math.inf  # at which it has skipped
    skipped_at: int = -1  # the tick of the latest skip that was part of the search


class LostUpdates(Check):
    def __init__(self, run: Run) -> None:
        super().__init__(run)
        self._tally = Tally(LOST_UPDATES.name, "updates")
        self._searches: WeakKeyDictionary[GradScaler, _Search] = WeakKeyDictionary()
        self._lowest = math.inf  # of the latest search
        self._usual = 0  # backward passes in an update; 0 until one has been seen
        self._passes = self._spoiled = 0  # since the last update: all, and up to the last bad one
        self._bad: BackwardDone | None = None  # the latest pass, if its gradients were non-finite
        self._origin: Fault | None = None
        self._alert_until = 0
        self._emptied: str | None = None  # why the update that is under way has no gradient
        self._finite_loss = True  # of the latest pass
        self._has_gradient = False  # after that pass, as far as that was measured

    def _is_alert(self, event: Event) -> bool:
        return event.sampled or event.when.backward_passes < self._alert_until

    @at_once(BackwardDone)
    def measure(self, event: BackwardDone) -> None:
        overdue = event.when.micro_batch >= self._usual > 0
        if overdue or self._is_alert(event):
            event.readings.add(
                "raw gradients", self.run.meter.norms(all_local(self.run.gradients()))
            )

    @at_once(Update)
    def measure_again(self, event: Update) -> None:
        if "gradients" not in event.readings and self._is_alert(event):
            event.readings.add("final gradients", self.run.meter.norms(event.optimizer.gradients()))

    @when_read(Backward)
    def see_loss(self, event: Backward) -> Iterator[Verdict]:
        self._finite_loss = all_finite(event.readings["losses"])
        if event.trial:  # a line search may reject a point, and that loses no update
            self._passes = self._spoiled = 0
        elif self._spoiled >= (self._usual or MOST_MICRO_BATCHES):
            self._count_guarded(event)
            yield from self._tally.verdicts()

    @when_read(BackwardDone)
    def see_gradients(self, event: BackwardDone) -> None:
        self._passes += 1
        # Without an optimizer the update may be by hand, and a non-finite loss is damage already.
        counts, norms = self.run.optimizers or self._finite_loss, event.readings["raw gradients"]
        self._bad = event if counts and not all_finite(norms) else None
        self._has_gradient = any(norms)
        if norms and not self._has_gradient:
            self._alert_until = self._later()
        if self._bad:
            self._spoiled, self._alert_until = self._passes, self._later()
            if self.run.stage is Stage.TRACING:
                self._origin = self.run.origin(all_local(self.run.gradients()))

    def _later(self) -> int:
        return self.run.now.backward_passes + ALERT_PASSES

    def _count_guarded(self, event: Event) -> None:
        count = max(1, self._spoiled // (self._usual or 1))
        reason = "had non-finite gradients, and no step of an optimizer followed"
        self._tally.lose(self._bad or event, reason, self._origin, count)
        self._passes, self._spoiled = self._passes - self._spoiled, 0

    @when_read(Update)
    def see_update(self, event: Update) -> None:
        norms = event.readings["gradients"] or event.readings["final gradients"]
        alone = len(self.run.optimizers) == 1  # or else this one's turn may not have come
        self._emptied = None
        if self._bad and 2 * norms.count(0) > len(norms):
            self._emptied = "had non-finite gradients, which the loop set to 0"
        elif norms and not any(norms) and alone:
            self._alert_until = self._later()  # to learn what backward has left
            if self._has_gradient:
                self._emptied = "had gradients, which the loop set to 0 before the step"
                self._origin = None

    @when_read(StepEnd)
    def count(self, event: StepEnd) -> Iterator[Verdict]:
        tally, emptied, self._emptied = self._tally, self._emptied, None
        if self._bad:
            self._usual = self._usual or self._passes
        else:
            self._usual = max(self._usual, self._passes - self._spoiled)
            if self._spoiled:
                self._count_guarded(event)
        self._passes = self._spoiled = 0
        if self._is_searching(event):
            tally.excused += 1
        elif event.skipped:
            tally.lose(event, "were skipped by the scaler")
        elif emptied:
            tally.lose(event, emptied, self._origin)
        else:
            tally.keep()
        yield from tally.verdicts()

    def _is_searching(self, event: StepEnd) -> bool:
        if event.scaler is None or not (scales := event.readings["scale"]):
            return False
        # A later scaler has no need to try again what an earlier one has tried.
        start = _Search(lowest=self._lowest if event.when.tick else math.inf)
        search, (scale,) = self._searches.setdefault(event.scaler, start), scales
        if scale > search.scale:
            search.lowest = math.inf
        search.scale = scale
        if event.skipped and scale < search.lowest:
            search.lowest, search.skipped_at = scale, event.when.tick
        self._lowest = search.lowest
        return event.skipped and search.skipped_at == event.when.tick  # for each optimizer

    @when_read(End)
    def end(self, event: End) -> Iterator[Verdict]:
        if self._spoiled and (self.run.attempted or self._spoiled > 1):
            self._count_guarded(event)
        yield from self._tally.verdicts(ended=True)

    def sum_up(self, summary: Summary) -> None:
        self._tally.sum_up(summary)
