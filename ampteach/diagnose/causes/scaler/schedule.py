"""A learning rate schedule that is used up by steps that the scaler skips.

Stepping the scheduler on every iteration is PyTorch's own recipe, and a few skips in a long
schedule cost nothing. So this counts what is lost. The schedule's budget is the sum of the rates of
its steps, and a step's rate is lost if the rate moves on before any update has been applied at it.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from weakref import WeakKeyDictionary

from torch import Tensor

from ampteach.diagnose.core.check import Check, at_once, when_read
from ampteach.diagnose.core.events import ScheduleStep, StepEnd
from ampteach.diagnose.core.faults import Fault, Kind, Retraction, Verdict
from ampteach.diagnose.core.optimizers import OptimizerRecord
from ampteach.diagnose.core.run import Run
from ampteach.diagnose.core.sites import Site
from ampteach.diagnose.core.summary import Summary

SCHEDULE_ON_SKIPS = Kind(
    "schedule_on_skips",
    order=170,
    heading="Skipped steps use up the learning rate schedule",
    found_when="The learning rate moves on after steps that the scaler has skipped, it has fallen "
    "to a quarter of its peak, and more than two thirds of the sum of the rates went to those "
    "steps. More than a third is an observation.",
    fix="scale = scaler.get_scale()\nscaler.step(optimizer)\nscaler.update()\n"
    "if scaler.get_scale() >= scale:  # the scale falls after a skip, with any optimizer\n"
    "    scheduler.step()",
    lesson="01_floats_and_scaling",
    fix_under={
        "trainer": "TrainingArguments(..., bf16=True)  # instead of fp16=True: it skips no steps",
        "lightning": 'Trainer(..., precision="bf16-mixed")  # which skips no steps',
        "accelerate": 'Accelerator(mixed_precision="bf16")  # which skips no steps',
    },
    effect_of=("scaler_rebuilt", "stale_gradient", "scale_collapse"),
    running_count=True,
)
RUN_DOWN = 0.25  # of the peak rate
MOSTLY_LOST, PARTLY_LOST = 2 / 3, 1 / 3


@dataclass
class _Budget:
    site: Site | None = None  # of the scheduler's step
    rate: float = 0.0
    peak: float = 0.0
    waiting: int = 0  # skipped steps at this rate, while no update has been applied at it
    used: bool = False  # whether one has
    applied: float = 0.0
    lost: float = 0.0
    lost_steps: int = 0
    fault: Fault | None = None
    reported: Fault | None = None

    @property
    def share(self) -> float:
        return self.lost / (self.lost + self.applied) if self.lost else 0.0


class ScheduleOnSkips(Check):
    def __init__(self, run: Run) -> None:
        super().__init__(run)
        self._budgets: WeakKeyDictionary[OptimizerRecord, _Budget] = WeakKeyDictionary()

    @at_once(ScheduleStep)
    def scheduler(self, event: ScheduleStep) -> None:
        if event.optimizer in self._budgets:
            self._budgets[event.optimizer].site = event.site

    @at_once(StepEnd)
    def read_rate(self, event: StepEnd) -> None:
        if event.scaler is not None:
            self._budgets.setdefault(event.optimizer, _Budget())
            for rate in (group.get("lr") for group in event.optimizer.groups()):
                if isinstance(rate, Tensor):
                    event.readings.add("rates", self.run.meter.values(rate))
                elif isinstance(rate, int | float):
                    event.readings.add("rates", [rate])

    @when_read(StepEnd)
    def judge(self, event: StepEnd) -> Iterator[Verdict]:
        if not (rates := event.readings["rates"]):
            return
        budget, rate = self._budgets[event.optimizer], max(rates)
        if rate != budget.rate:
            budget.lost += budget.waiting * budget.rate
            budget.lost_steps += budget.waiting
            budget.rate, budget.peak = rate, max(budget.peak, rate)
            budget.waiting, budget.used = 0, False
        budget.used |= not event.skipped
        budget.waiting = 0 if budget.used else budget.waiting + 1
        budget.applied += 0 if event.skipped else rate
        if budget.share > PARTLY_LOST and rate <= RUN_DOWN * budget.peak:
            cause = (
                f"The schedule has moved on after {budget.lost_steps} steps that the scaler "
                f"skipped. They took {budget.share:.0%} of the sum of all learning rates so far, "
                f"and the rate has fallen from {budget.peak:.3g} to {rate:.3g}."
            )
            if event.optimizer.groups()[:1] and event.optimizer.groups()[0].get("fused"):
                cause += " A fused optimizer's step(), with its hooks, runs on a skipped step too."
            site = (budget.site or event.site)._replace(module=None)
            budget.fault = Fault(SCHEDULE_ON_SKIPS.name, event.when, "loop", site, cause)
        if budget.fault and budget.share > MOSTLY_LOST:
            budget.reported = budget.fault
            yield budget.fault
        elif budget.reported:
            yield Retraction(budget.reported)
            budget.reported = None

    def sum_up(self, summary: Summary) -> None:
        for budget in self._budgets.values():
            if budget.fault and budget.share > PARTLY_LOST:
                summary.observations.append(replace(budget.fault, fix=SCHEDULE_ON_SKIPS.fix))
