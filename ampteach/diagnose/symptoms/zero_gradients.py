"""Updates on which backward gives every weight a gradient of 0.

Sound code has many: a batch without a reward, or a margin that every example meets. So they are an
observation. A model has learnt its task if a rerun shows that a blank model's loss would be higher.
If it has not, and they do not stop, they are a finding: at a loss that is still high, or behind a
NaN that the loop has hidden. At a low loss, as when no label is left, they are only a caveat.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

from ampteach.diagnose.core.faults import Fault, Retraction, Suspicion, Verdict
from ampteach.diagnose.core.loop.check import Check, when_read
from ampteach.diagnose.core.loop.events import Backward, BackwardDone, StepEnd
from ampteach.diagnose.core.loop.run import Run, Stage
from ampteach.diagnose.core.loop.summary import Summary
from ampteach.diagnose.core.tape import stretch
from ampteach.diagnose.symptoms.lost_updates import LOST_UPDATES
from ampteach.diagnose.symptoms.tally import FEWEST, IN_A_ROW, is_notable

CONVERGED = 0.1  # of the first loss
RERUN_AFTER = 3  # such updates in a row
FAR_LONGER = 4  # times the longest run of them after which the gradients came back
_WHERE_TO_LOOK = "# Look for a dead or saturated activation, a clamp, or a mask that is empty."


@dataclass
class _Streak:
    """An unbroken run of such updates."""

    first: Fault
    updates: int = 0
    at_high_loss: int = 0
    unearned: int = 0  # counted as those of a model that has not learnt
    has_learnt: bool | None = None  # what the rerun has shown, if there was one
    hidden: Fault | None = None  # behind a non-finite value on the way to the loss
    reported: bool = False


class ZeroGradients(Check):
    def __init__(self, run: Run) -> None:
        super().__init__(run)
        self._norms: list[float] = []  # after the latest backward pass, if they were measured
        self._first_loss = self._loss = 0.0
        self._streak: _Streak | None = None
        self._longest = 0  # of the streaks that have ended
        self._first: Fault | None = None
        self._updates = self._unearned = 0  # all; and such ones, of a model that has not learnt

    @when_read(Backward)
    def see_loss(self, event: Backward) -> Iterator[Suspicion]:
        self._loss, streak = abs(event.loss), self._streak
        if not self._first_loss and math.isfinite(self._loss):
            self._first_loss = self._loss
        if streak is None or streak.has_learnt is not None or not event.single:
            return
        if streak.updates < max(RERUN_AFTER, FAR_LONGER * self._longest / 2):
            return
        if self.run.stage is not Stage.TRACING or not event.losses:
            yield Suspicion()
            return
        calls = stretch(self.run.recent.calls, event.losses)
        origin = self.run.origin([result for call in calls for result in call.outputs()])
        streak.hidden = origin if origin and not origin.on_purpose else None
        streak.has_learnt = not streak.hidden and self.run.has_learnt(calls, event.losses[0])
        self.run.at_minimum = streak.has_learnt

    @when_read(BackwardDone)
    def see_gradients(self, event: BackwardDone) -> None:
        self._norms = event.readings["raw gradients"]

    @when_read(StepEnd)
    def count(self, event: StepEnd) -> Iterator[Verdict]:
        self._updates += 1
        norms, self._norms = self._norms, []
        if any(norms) or len(self.run.optimizers) > 1:  # of several, each may have its own phases
            yield from self._end_streak()
        elif norms:
            streak = self._streak = self._streak or _Streak(event.fault(LOST_UPDATES.name))
            streak.updates += 1
            high = self._loss > CONVERGED * self._first_loss or streak.hidden
            if streak.has_learnt is False or (high and not streak.has_learnt):
                self._first = self._first or streak.first
                self._unearned += streak.updates - streak.unearned
                streak.unearned = streak.updates
                streak.at_high_loss += bool(high)
                yield from self._judge(streak)

    def _end_streak(self) -> Iterator[Retraction]:
        if streak := self._streak:
            self._longest = max(self._longest, streak.updates)
            self._streak, self.run.at_minimum = None, False
            if streak.reported:
                yield Retraction(streak.first)

    def _judge(self, streak: _Streak) -> Iterator[Fault]:
        fewest = FEWEST if 2 * streak.at_high_loss > self._updates else IN_A_ROW
        if streak.at_high_loss >= max(fewest, FAR_LONGER * self._longest):
            streak.reported = True
            cause = (
                f"{streak.updates} of {self._updates} updates were lost: on the last "
                f"{streak.updates} in a row, backward gave a gradient of 0 for every weight."
            )
            if streak.hidden:
                yield replace(streak.hidden, reached="updates that were lost")
            yield replace(streak.first, cause=cause, fix=None if streak.hidden else _WHERE_TO_LOOK)

    def sum_up(self, summary: Summary) -> None:
        count = self._unearned
        if self._first and is_notable(count, self._updates):
            cause = f"On at least {count} of {self._updates} updates, every gradient was 0."
            summary.observations.append(replace(self._first, cause=cause, fix=_WHERE_TO_LOOK))
            summary.caveats += [cause] if 2 * count > self._updates else []
