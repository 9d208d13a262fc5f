"""A learning rate schedule that is used up by steps that the scaler skips.

Stepping the scheduler on every iteration is PyTorch's own recipe, and a few skips in a long
schedule cost nothing. So this counts what is lost. The schedule's budget is the sum of the rates of
its steps, and a step's rate is lost if the rate moves on before any update has been applied at it.
"""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from weakref import WeakKeyDictionary

from torch import UntypedStorage

from ampteach.diagnose.core.faults import Fault, Kind, Moment
from ampteach.diagnose.core.loop.check import Check, at_once, when_read
from ampteach.diagnose.core.loop.events import End, ScheduleStep, StepEnd
from ampteach.diagnose.core.loop.optimizers import OptimizerRecord
from ampteach.diagnose.core.loop.run import Run
from ampteach.diagnose.core.loop.summary import Summary
from ampteach.diagnose.core.sites import Site

SCHEDULE_ON_SKIPS = Kind(
    "schedule_on_skips",
    heading="Skipped steps use up the learning rate schedule",
    found_when="The learning rate moves on after steps that the scaler has skipped. At the end "
    "it is at most a quarter of its peak, and more than two thirds of the sum of all rates went to "
    "those steps. More than a third is an observation.",
    fix="scale = scaler.get_scale()\nscaler.step(optimizer)\nscaler.update()\n"
    "if scaler.get_scale() >= scale:  # the scale falls after a skip, with any optimizer\n"
    "    scheduler.step()",
    lesson="01_floats_and_scaling",
    fix_under={
        "trainer": "TrainingArguments(..., bf16=True)  # instead of fp16=True: it skips no steps",
        "lightning": 'Trainer(..., precision="bf16-mixed")  # which skips no steps',
        "accelerate": 'Accelerator(mixed_precision="bf16")  # which skips no steps',
    },
)
RUN_DOWN = 0.25  # of the peak rate
MOSTLY_LOST, PARTLY_LOST = 2 / 3, 1 / 3


@dataclass(eq=False)
class _Budget:
    """Of one set of weights, since a run that resumes builds a new optimizer and scheduler."""

    site: Site | None = None  # of the scheduler's step
    when: Moment = field(default_factory=Moment)  # of the latest update
    fused: bool = False
    rate: float = 0.0
    peak: float = 0.0
    waiting: int = 0  # skipped steps at this rate, while no update has been applied at it
    used: bool = False  # whether one has
    applied: float = 0.0
    lost: float = 0.0
    lost_steps: int = 0

    def fault(self, least_share: float) -> Fault | None:
        share = self.lost / (self.lost + self.applied)
        if share <= least_share or self.rate > RUN_DOWN * self.peak:
            return None
        cause = (
            f"The schedule has moved on after {self.lost_steps} steps that the scaler skipped. "
            f"They took {share:.0%} of the sum of all learning rates, and the rate has fallen "
            f"from {self.peak:.3g} to {self.rate:.3g}."
        )
        if self.fused:
            cause += " A fused optimizer's step(), with its hooks, runs on a skipped step too."
        site = (self.site or Site())._replace(module=None)
        return Fault(SCHEDULE_ON_SKIPS.name, self.when, "loop", site, cause)


class ScheduleOnSkips(Check):
    def __init__(self, run: Run) -> None:
        super().__init__(run)
        self._by_weight: WeakKeyDictionary[UntypedStorage, _Budget] = WeakKeyDictionary()
        self._budgets: WeakKeyDictionary[OptimizerRecord, _Budget] = WeakKeyDictionary()
        self._with_losses: list[_Budget] = []

    def _budget(self, optimizer: OptimizerRecord) -> _Budget:
        if optimizer not in self._budgets:
            storage, new = optimizer.first_storage(), _Budget()
            if storage and any("initial_lr" in group for group in optimizer.groups()):
                new = self._by_weight.setdefault(storage, new)
            self._budgets[optimizer] = new
        return self._budgets[optimizer]

    @at_once(ScheduleStep)
    def scheduler(self, event: ScheduleStep) -> None:
        self._budget(event.optimizer).site = event.site

    @at_once(StepEnd)
    def see_optimizer(self, event: StepEnd) -> None:
        if event.scaler is not None:
            groups = event.optimizer.groups()
            self._budget(event.optimizer).fused = any(group.get("fused") for group in groups)

    @when_read(StepEnd)
    def count(self, event: StepEnd) -> None:
        if event.scaler is None or (rate := event.rate) is None:
            return
        budget = self._budgets[event.optimizer]
        if rate != budget.rate:
            if budget.waiting and budget.rate and not budget.lost:
                self._with_losses.append(budget)
            budget.lost += budget.waiting * budget.rate
            budget.lost_steps += budget.waiting
            budget.rate, budget.peak = rate, max(budget.peak, rate)
            budget.waiting, budget.used = 0, False
        budget.site, budget.when = budget.site or event.site, event.when
        budget.used |= not event.skipped
        budget.waiting = 0 if budget.used else budget.waiting + 1
        budget.applied += 0 if event.skipped else rate

    @when_read(End)
    def judge(self, event: End) -> Iterator[Fault]:
        """Until the end, a restart or a long tail may still make up for the loss."""
        yield from filter(None, (budget.fault(MOSTLY_LOST) for budget in self._with_losses))

    def sum_up(self, summary: Summary) -> None:
        faults = filter(None, (budget.fault(PARTLY_LOST) for budget in self._with_losses))
        summary.observations += [replace(fault, fix=SCHEDULE_ON_SKIPS.fix) for fault in faults]
