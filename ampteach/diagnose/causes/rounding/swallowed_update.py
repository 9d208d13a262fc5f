"""16-bit weights that stay where they are although their gradients are not zero.

A sample of each weight is compared with what it was up to 8 updates before. Every schedule has
learning rates too low for 16 bits, at its start or its end. So this is a finding only near the
highest learning rate, and otherwise an observation. Without a scheduler, the first stair of a warm-
up by epochs looks like a constant rate, so the finding is withdrawn if the weights move at a far
higher one. A model that converges comes to rest as well. So it is also an observation for a weight
that did move, and whose gradient has faded since.

Nobody may have asked for 16 bits: a loader can take the dtype from the checkpoint. A loaded model
does not say what its checkpoint's dtype was, so the finding gives that only as a possibility.
"""

from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from itertools import islice
from weakref import WeakKeyDictionary, ref

import torch
from torch import Tensor

from ampteach.diagnose.core.faults import Fault, Kind, Moment, Retraction, Suspicion, Verdict
from ampteach.diagnose.core.loop.check import Check, at_once, when_read
from ampteach.diagnose.core.loop.events import StepEnd, Update
from ampteach.diagnose.core.loop.optimizers import NEAR_PEAK, OptimizerRecord
from ampteach.diagnose.core.loop.run import Run
from ampteach.diagnose.core.loop.summary import Summary
from ampteach.diagnose.core.tensors import HALF, NAMES, describe, local, sample_of
from ampteach.diagnose.experiment.rerun import causes

SWALLOWED_UPDATE = Kind(
    "swallowed_update",
    heading="Updates are too small for 16-bit weights",
    found_when="90% of the elements of a 16-bit weight do not change on 8 updates in a row, "
    "although they have gradients. During a warm-up, or below half of the highest learning rate, "
    "that is an observation; also if the weight moved earlier and its gradient has since fallen to "
    "a tenth, or if only half of its elements are stuck. With an optimizer from outside torch, it "
    "is found when a third of the update is lost on 6 steps in a row and nothing compensates for "
    "that.",
    fix="model.float()  # keep the weights in fp32, and compute under torch.autocast",
    lesson="08_bf16",
)
SAMPLE = 4096  # entries of each weight
FEWEST_ENTRIES = 8
STUCK_SHARE, STUCK_UPDATES = 0.9, 8
PARTLY_STUCK, FEWEST_SAMPLED = 0.5, 4  # an observation: this share, on each of so many updates
FADED = 0.1  # of a weight's largest gradient


@dataclass(eq=False)
class _Weight:
    samples: deque[Tensor] = field(default_factory=lambda: deque(maxlen=STUCK_UPDATES))
    share: float = 0.0  # of the elements with a gradient that have not changed
    least_share: float = 1.0
    sampled: int = 0  # updates
    gradient: float = 0.0  # the latest mean size
    largest_gradient: float = 0.0

    def see(self, share: float, gradient: float) -> None:
        self.share, self.least_share = share, min(share, self.least_share)
        self.sampled += 1
        self.gradient, self.largest_gradient = gradient, max(gradient, self.largest_gradient)

    @property
    def is_stuck(self) -> bool:
        return self.share >= STUCK_SHARE

    @property
    def has_converged(self) -> bool:
        return self.least_share < STUCK_SHARE and self.gradient < FADED * self.largest_gradient


@dataclass
class _Stuck:
    since: Moment
    rate: float  # the highest learning rate since
    updates: int = 0


@dataclass
class _History:
    """Of one optimizer."""

    weights: dict[int, _Weight] = field(default_factory=dict)  # by id
    stuck: _Stuck | None = None
    reported: list[Fault] = field(default_factory=list)
    reported_rate: float = 0.0  # the highest at which they were


class SwallowedUpdate(Check):
    def __init__(self, run: Run) -> None:
        super().__init__(run)
        self._before: list[tuple[Tensor, _Weight, Tensor]] = []  # with its gradient's sizes
        self._histories: WeakKeyDictionary[OptimizerRecord, _History] = WeakKeyDictionary()
        self._observed: Fault | None = None
        self._too_short = self._peak_unseen = False

    def wants_sampled_step(self) -> bool:
        return any(history.stuck for history in self._histories.values())

    @at_once(Update)
    def sample(self, event: Update) -> None:
        history = self._histories.setdefault(event.optimizer, _History())
        self._before = []
        judged = event.sampled and (event.optimizer.is_stock or not self.run.full)
        for group in event.optimizer.groups() if judged else ():
            lr = group.get("lr")
            moving = lr > 0 if isinstance(lr, Tensor) else bool(lr is None or lr > 0)
            for p in group["params"] if moving is not False else ():
                if p.dtype in HALF and p.grad is not None and not p.grad.is_sparse:
                    weight, gradient = local(p), local(p.grad)
                    if weight is not None and gradient is not None:
                        known = history.weights.setdefault(id(p), _Weight())
                        known.samples.append(sample_of(weight, SAMPLE).clone())
                        sizes = sample_of(gradient, SAMPLE).float().abs() * moving
                        self._before.append((weight, known, sizes))
        for known in {*history.weights.values()} - {known for _, known, _ in self._before}:
            known.samples.clear()

    @at_once(StepEnd)
    def count(self, event: StepEnd) -> None:
        before, self._before = self._before, []
        for weight, known, sizes in before:
            pushed, unmoved = sizes != 0, sample_of(weight, SAMPLE) == known.samples[0]
            sums = torch.stack([pushed & unmoved, pushed, sizes]).sum(1)
            event.readings.add("unmoved, pushed, gradient", self.run.meter.values(sums))
        event.readings.about["half weights"] = [(ref(w), known) for w, known, _ in before]

    @when_read(StepEnd)
    def judge(self, event: StepEnd) -> Iterator[Verdict]:
        if not event.sampled or event.skipped or event.ruined:
            return
        readings, history = event.readings, self._histories.setdefault(event.optimizer, _History())
        rate, rates = event.rate or 0.0, event.optimizer.rates
        sums, judged = iter(readings["unmoved, pushed, gradient"]), {}
        for source, known in readings.about["half weights"]:
            unmoved, pushed, gradient = islice(sums, 3)
            if pushed >= FEWEST_ENTRIES:
                known.see(unmoved / pushed, gradient / pushed)
                judged[known] = source()
        at_rest = [known for known in judged if known.is_stuck]
        worst = max(at_rest, key=lambda known: (not known.has_converged, known.share), default=None)
        if worst is None or (weight := judged[worst]) is None:
            history.stuck, self._too_short, self._peak_unseen = None, False, False
            self._observed = self._partly_stuck(event, judged)
            while judged and history.reported and history.reported_rate < NEAR_PEAK * rate:
                yield Retraction(history.reported.pop())
            return
        stuck = history.stuck = history.stuck or _Stuck(event.when, rate)
        rising = rate > stuck.rate
        stuck.updates, stuck.rate = stuck.updates + 1, max(rate, stuck.rate)
        self._too_short = event.optimizer.applied + 1 < STUCK_UPDATES
        if stuck.updates < STUCK_UPDATES and not self._too_short:
            return
        cause = (
            f"In {stuck.updates} updates in a row, {worst.share:.0%} of the sampled elements of "
            f"{self.run.name_of(weight) or 'a weight'} that had a gradient did not change. Of the "
            f"{len(judged)} 16-bit weight tensors that are trained, {len(at_rest)} had at least "
            f"90% of their elements unchanged. {causes.smallest_change(weight.dtype, 'weight')}"
        )
        site = self.run.at_weight(event.site, weight)
        fault = Fault(SWALLOWED_UPDATE.name, stuck.since, "optimizer", site, cause)
        if event.optimizer.is_stock:
            then = f" The learning rate was {rate:.2g}; the highest watched was {rates.peak:.2g}."
            faded = " Its gradient has faded, as when a model converges." * worst.has_converged
            self._observed = replace(fault, cause=cause + faded + then)
        if stuck.updates < STUCK_UPDATES:
            return
        history.stuck, self._peak_unseen = None, rates.peak_unseen
        near_peak = stuck.rate >= NEAR_PEAK * rates.peak and not (rising or rates.peak_unseen)
        if not event.optimizer.is_stock:
            # It may carry over what does not land. Only its operators can tell.
            yield Suspicion()
        elif near_peak and not worst.has_converged:
            fault = replace(fault, operands=[describe(weight)], reached="the weights")
            history.reported += [fault] * all(fault.site != old.site for old in history.reported)
            history.reported_rate = max(history.reported_rate, stuck.rate)
            yield with_advice(fault, self.run, weight)

    def _partly_stuck(self, event: StepEnd, judged: dict[_Weight, Tensor | None]) -> Fault | None:
        known = max(judged, key=lambda known: known.least_share, default=None)
        if known is None or (weight := judged[known]) is None or not event.optimizer.is_stock:
            return None
        if known.least_share < PARTLY_STUCK or known.sampled < FEWEST_SAMPLED:
            return None
        cause = (
            f"On each of {known.sampled} sampled updates, at least {known.least_share:.0%} of the "
            f"sampled elements of {self.run.name_of(weight) or 'a weight'} that had a gradient did "
            f"not change. {causes.smallest_change(weight.dtype, 'weight')}"
        )
        site, fix = self.run.at_weight(event.site, weight), self.run.upcast_fix()
        return Fault(SWALLOWED_UPDATE.name, event.when, "optimizer", site, cause, fix=fix)

    def sum_up(self, summary: Summary) -> None:
        summary.observations += filter(None, [self._observed])
        if self._too_short:
            summary.caveats.append(
                "Some 16-bit weights have hardly changed. The run is too short to tell whether "
                f"their updates are rounded away; watch at least {STUCK_UPDATES} updates."
            )
        elif self._peak_unseen and self._observed:
            summary.caveats.append(
                "Some 16-bit weights have hardly changed, but the learning rate may still be "
                "warming up, or be past its peak. Watch the steps around that peak, to tell "
                "whether their updates are rounded away."
            )


def with_advice(fault: Fault, run: Run, weight: Tensor) -> Fault:
    """`fault`, with the fix for a weight that loses its updates, and the checkpoint's part."""
    dtype = NAMES[weight.dtype]
    fix = (
        f"{run.upcast_fix()}\n"
        f"# Save and load the checkpoint in fp32 too: {dtype} rounds small changes away."
    )
    checkpoint = _checkpoint_of(run, weight)
    if checkpoint is None or run.casts.of(weight):
        return replace(fault, fix=fix)
    cause = (
        f"{fault.cause} If the checkpoint {checkpoint} is stored in {dtype}, the dtype may have "
        "come from there: since Transformers 5, from_pretrained keeps it by default."
    )
    return replace(fault, cause=cause, fix=fix, lesson="12_finetuning")


def _checkpoint_of(run: Run, weight: Tensor) -> str | None:
    """The name or path that a Transformers model with this weight has on record."""
    for module in list(run.locator.names):
        checkpoint = vars(module).get("name_or_path")
        if checkpoint and any(own is weight for _, own in run.named_weights(module)):
            return str(checkpoint)
    return None
