"""A learning rate that falls to next to nothing, and stays there for most of the run.

That is what a schedule for epochs does when it is stepped after every batch. A loop may also mean
it, so this is an observation.
"""

from dataclasses import dataclass, replace
from weakref import WeakKeyDictionary

from ampteach.diagnose.core.faults import Fault
from ampteach.diagnose.core.loop.check import Check, when_read
from ampteach.diagnose.core.loop.events import StepEnd
from ampteach.diagnose.core.loop.optimizers import OptimizerRecord
from ampteach.diagnose.core.loop.run import Run
from ampteach.diagnose.core.loop.summary import Summary
from ampteach.diagnose.symptoms.standing_still import STANDING_STILL, UPDATES

NEXT_TO_NOTHING = 1e-4  # of the highest rate
_CHECK = "# Check the schedule's length, and whether scheduler.step() belongs after each epoch."


@dataclass
class _Rates:
    highest: float = 0.0
    updates: int = 0
    spent: int = 0  # the latest updates in a row whose rate was next to nothing
    since: Fault | None = None


class SpentSchedule(Check):
    def __init__(self, run: Run) -> None:
        super().__init__(run)
        self._rates: WeakKeyDictionary[OptimizerRecord, _Rates] = WeakKeyDictionary()
        self._latest = _Rates()  # of the last optimizer with such a rate, which it outlives

    @when_read(StepEnd)
    def count(self, event: StepEnd) -> None:
        rates, rate = self._rates.setdefault(event.optimizer, _Rates()), event.rate or 0.0
        rates.highest, rates.updates = max(rates.highest, rate), rates.updates + 1
        rates.spent = rates.spent + 1 if rate < NEXT_TO_NOTHING * rates.highest else 0
        if rates.spent == 1:
            rates.since, self._latest = event.fault(STANDING_STILL.name, phase="optimizer"), rates

    def sum_up(self, summary: Summary) -> None:
        rates = self._latest
        if rates.since and rates.spent >= UPDATES and 2 * rates.spent > rates.updates:
            cause = (
                f"On the last {rates.spent} of {rates.updates} updates, the learning rate was "
                f"below {NEXT_TO_NOTHING:.2%} of its highest value, {rates.highest:.3g}."
            )
            summary.caveats.append(cause)
            summary.observations.append(
                replace(rates.since, cause=cause, fix=_CHECK, may_be_precision=False)
            )
