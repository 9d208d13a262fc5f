"""A loss that runs away and stays away, because the updates blow the weights up.

Each optimizer is judged by the losses whose backward passes came before its own steps. A loss also
rises when a term is switched on, the targets grow, or a loss scale is kept by hand. So a rise alone
is an observation. It is a finding if the weights grew first and the loss stays up, or if both keep
growing, or if their growth ends in an overflow.

The gradient tells weights that have overshot from weights that follow growing targets. Its dot
product with the weights is positive if smaller weights would lower the loss. After an overshoot
that is so on nearly every step. A negative loss, such as a log density or a value, falls because
training succeeds, so it must go much further.
"""

import math
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from statistics import median
from weakref import WeakKeyDictionary, ref

from torch import Tensor, UntypedStorage

from ampteach.diagnose.core.faults import Damage, Fault, Kind, Retraction, Verdict
from ampteach.diagnose.core.loop.check import Check, at_once, explains, when_read
from ampteach.diagnose.core.loop.events import (
    Backward,
    BackwardDone,
    End,
    Recovered,
    StepEnd,
    Update,
)
from ampteach.diagnose.core.loop.optimizers import OptimizerRecord
from ampteach.diagnose.core.loop.run import Run, Stage
from ampteach.diagnose.core.loop.summary import Summary
from ampteach.diagnose.core.sites import Site
from ampteach.diagnose.core.tensors import all_finite, local

_LOWER = "# Lower the learning rate, bound the loss term that grows, or clip:\n"
_IF_NOT_MEANT = "# If no target or loss weight was meant to grow, try a lower learning rate."
DIVERGENCE = Kind(
    "divergence",
    heading="Training diverges",
    observed_heading="The magnitude of the loss has grown far beyond its start",
    found_when="The norm of a weight matrix grows 3 times, and the same model's loss overflows, "
    "stays 10 times above its start for 10 steps, or keeps rising to 1,000 times its start (a "
    "million times if it is negative). Any other rise of the loss is an observation. So is a rise "
    "below 10^12 in which the gradient often asks for larger weights, as when the targets grow.",
    fix=f"{_LOWER}scaler.unscale_(optimizer)  # if there is a scaler\n"
    "torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)",
    lesson="02_frozen_batchnorm",
    fix_under={
        "trainer": f"{_LOWER}TrainingArguments(..., learning_rate=lower, max_grad_norm=1.0)",
        "lightning": f"{_LOWER}def on_before_optimizer_step(self, optimizer):"
        "  # in the LightningModule\n    self.clip_gradients(optimizer, 1.0, 'norm')",
        "accelerate": f"{_LOWER}if accelerator.sync_gradients:\n"
        "    accelerator.clip_grad_norm_(model.parameters(), 1.0)",
    },
)
FIRST_LOSSES = 5  # the largest of them is where the loss started
SMALLEST_START = 0.1
LOSS_RISE, WEIGHT_GROWTH, GROWTH_UPDATES = 10, 3, 5
NOTABLE_GROWTH = 1.1
RUNAWAY, NEGATIVE_RUNAWAY = 1000, 1e6  # times the start, and as a magnitude
BEYOND_ANY_TARGET = NEGATIVE_RUNAWAY**2  # the squared error of such a value
MEASURED_STEPS = 50  # of a rise, on which the gradient is asked
OVERSHOT_SHARE = 0.75  # of those, on which it must ask for smaller weights
FEWEST_STEPS, STAYS_STEPS = 3, 10  # for which a loss is up
# A matrix is expected to grow if it starts below this norm, or below this share of the median one.
NEARLY_ZERO, SMALL_SHARE = 1e-3, 0.1


@dataclass
class _Rise:
    """A run of steps on which the loss of one line is far above its start."""

    site: Site
    update: Fault  # the last one before it
    start: float
    first: float
    norms: list[float]  # of the weights, a few updates before it
    weights_first: bool  # whether they had grown by then
    loss: float = 0.0
    steps: int = 0
    dip: int = 0  # the latest steps in a row on which the loss was not up
    slopes: list[float] = field(default_factory=list)  # of the loss, along the weights

    @property
    def follows_targets(self) -> bool:
        overshot = sum(slope > 0 for slope in self.slopes) >= OVERSHOT_SHARE * len(self.slopes)
        return not overshot and 0 < self.loss < BEYOND_ANY_TARGET * max(self.start, 1)


class Course:
    """Of one optimizer's losses and weights."""

    def __init__(self) -> None:
        self._first_losses: dict[Site, list[float]] = {}  # of each backward() line
        self._norms: deque[list[float]] = deque(maxlen=GROWTH_UPDATES + 1)
        self._began_at_zero: set[int] = set()
        self._update: Fault | None = None  # the latest
        self.rise: _Rise | None = None
        self.storage: ref[UntypedStorage] | None = None  # of the first weight

    def has_rolled_back(self, earlier: "Course") -> bool:
        """Whether it has another optimizer's weights, at their size from before they diverged."""
        same = self is not earlier and self.storage and self.storage == earlier.storage
        if not (same and earlier.rise and self._norms):
            return False
        return math.hypot(*self._norms[-1]) <= NOTABLE_GROWTH * math.hypot(*earlier.rise.norms)

    def see_loss(self, site: Site, loss: float) -> None:
        size, first = abs(loss), self._first_losses.setdefault(site, [])
        if not first or (len(first) < FIRST_LOSSES and size < LOSS_RISE * max(first)):
            first.append(size)
        start = max(*first, SMALLEST_START)
        if size > LOSS_RISE * start and self._update and not self.rise:
            grown = loss > 0 and self._growth(self._norms[0]) > WEIGHT_GROWTH
            self.rise = _Rise(site, self._update, start, size, self._norms[0], grown)
        if self.rise and self.rise.site == site:
            rise = self.rise
            if size > LOSS_RISE * start:
                rise.loss, rise.steps, rise.dip = loss, rise.steps + 1, 0
            else:  # one easy batch does not end a long rise
                rise.dip += 1
                if rise.steps < STAYS_STEPS or rise.dip >= FEWEST_STEPS:
                    self.rise = None

    def see_weights(self, norms: list[float], update: Fault) -> None:
        if not self._norms or len(norms) != len(self._norms[0]):
            self._norms.clear()
            small = max(NEARLY_ZERO, SMALL_SHARE * median(norms))
            self._began_at_zero = {i for i, norm in enumerate(norms) if norm < small}
            self.rise = None
        self._norms.append(norms)
        self._update = update

    def _growth(self, earlier: list[float]) -> float:
        pairs = enumerate(zip(earlier, self._norms[-1], strict=True))
        return max((b / a for i, (a, b) in pairs if a and i not in self._began_at_zero), default=1)

    def diverges(self, steps: int, overflowed: bool = False) -> bool:
        """`steps`: for how many the loss must have stayed up."""
        if (rise := self.rise) is None:  # the weights may overflow before any loss is seen to rise
            sizes = [math.hypot(*norms) for norms in self._norms]
            return overflowed and bool(sizes) and sizes[-1] > WEIGHT_GROWTH * max(sizes[0], 1)
        if overflowed and self._growth(self._norms[0]) > WEIGHT_GROWTH:
            return True
        if rise.follows_targets:
            return False
        runaway = RUNAWAY if rise.loss > 0 else NEGATIVE_RUNAWAY
        climbs = abs(rise.loss) > max(runaway * max(rise.start, 1), LOSS_RISE * rise.first)
        if climbs and self._growth(rise.norms) > WEIGHT_GROWTH:
            return rise.steps >= min(steps, FEWEST_STEPS)
        return rise.weights_first and rise.steps >= steps

    def describe(self) -> Fault | None:
        rise, update = self.rise, self.rise.update if self.rise else self._update
        if update is None:
            return None
        growth = self._growth(rise.norms if rise else self._norms[0])
        cause = f"The weight matrix that grew most has {growth:.3g} times its earlier norm."
        if growth < NOTABLE_GROWTH:
            cause = "The weights have hardly grown."
        if rise:
            start = f"{'at most ' * (rise.start == SMALLEST_START)}{rise.start:.3g}"
            rose = f"The magnitude of the loss rose from {start} to {abs(rise.loss):.3g}."
            cause = f"{rose} {cause}"
        return replace(update, cause=cause)


class Divergence(Check):
    def __init__(self, run: Run) -> None:
        super().__init__(run)
        self._courses: WeakKeyDictionary[OptimizerRecord, Course] = WeakKeyDictionary()
        self._losses: dict[Site, float] = {}  # of the step that is under way
        self._stepped = False  # since the last of those
        self._course: Course | None = None  # of the latest step; it outlives its optimizer
        self._diverged: tuple[Course, Fault] | None = None
        self._observed: Fault | None = None

    def _verdict(self, course: Course, steps: int, overflowed: bool = False) -> Fault | None:
        if not course.diverges(steps, overflowed) or (fault := course.describe()) is None:
            return None
        cause = (
            f"{fault.cause} The gradients of those updates were finite. The usual reasons are a "
            "learning rate that is too high for this loss, or an unbounded loss term. The run was "
            "not repeated in fp32, so it is not known whether rounding plays a part; `ampteach "
            "bisect` decides that."
        )
        self._diverged = course, replace(fault, cause=cause)
        return self._diverged[1]

    @at_once(BackwardDone)
    def measure_slope(self, event: BackwardDone) -> None:
        """Before the loop clips the gradients or clears them."""
        for optimizer, course in self._courses.items():
            if (rise := course.rise) and rise.site == event.site and rise.steps <= MEASURED_STEPS:
                name = f"slope {id(rise)}"
                for product in _dot_products(optimizer):
                    event.readings.add(name, self.run.meter.values(product))

    @when_read(BackwardDone)
    def see_slope(self, event: BackwardDone) -> None:
        for rise in filter(None, (course.rise for course in self._courses.values())):
            if (slope := sum(event.readings[f"slope {id(rise)}"])) and math.isfinite(slope):
                rise.slopes.append(slope)

    @when_read(Backward)
    def see_loss(self, event: Backward) -> None:
        if self._stepped:
            self._losses, self._stepped = {}, False
        if event.single and not event.trial and math.isfinite(event.loss):
            self._losses[event.site] = event.loss

    @when_read(Update)
    def see_start(self, event: Update) -> None:
        course = self._courses.setdefault(event.optimizer, Course())
        if not event.optimizer.applied:
            self._see_weights(course, event)
            if (storage := event.optimizer.first_storage()) is not None:
                course.storage = ref(storage)
            if self._diverged and course.has_rolled_back(self._diverged[0]):
                self._diverged[0].rise, self._diverged = None, None

    @when_read(StepEnd)
    def see_update(self, event: StepEnd) -> Iterator[Verdict]:
        if self.run.stage is Stage.DAMAGED:
            return
        course = self._course = self._courses.setdefault(event.optimizer, Course())
        self._stepped, was_up = True, course.rise
        for site, loss in self._losses.items():
            course.see_loss(site, loss)
        if not event.skipped:
            self._see_weights(course, event)
        if course.rise and course.rise.steps >= FEWEST_STEPS:
            self._observed = course.describe()
        if fault := self._verdict(course, STAYS_STEPS):
            yield fault
        elif was_up and not course.rise and self._diverged and self._diverged[0] is course:
            yield Retraction(self._diverged[1])  # the loss has come back
            self._diverged = None

    def _see_weights(self, course: Course, event: Update | StepEnd) -> None:
        norms = event.readings["weights"]
        if norms and all_finite(norms):
            shapes = zip(norms, event.readings.about["weights"], strict=True)
            matrices = [norm for norm, dimensions in shapes if dimensions > 1]
            op = f"{event.optimizer.name}.step"
            update = Fault(DIVERGENCE.name, event.when, "optimizer", event.site, "", op)
            course.see_weights(matrices or norms, update)

    @when_read(End)
    def short_run(self, event: End) -> Iterator[Fault]:
        if self._course and not self._diverged:
            yield from filter(None, [self._verdict(self._course, FEWEST_STEPS)])

    @explains(Damage)
    def explain(self, damage: Damage) -> Fault | None:
        if not (damage.origin is None or DIVERGENCE.may_replace(damage.origin) or self._diverged):
            return None
        verdicts = (self._verdict(course, 1, overflowed=True) for course in self._courses.values())
        return next(filter(None, verdicts), None)

    @when_read(Recovered)
    def start_again(self, event: Recovered) -> None:
        self._courses.clear()
        self._losses, self._course, self._diverged = {}, None, None

    def sum_up(self, summary: Summary) -> None:
        if self._observed:
            summary.observations.append(replace(self._observed, fix=_IF_NOT_MEANT))
        for part in ("weights", "optimizer state") if self._diverged else ():
            summary.judge(part, "roll back: finite, but from a run that diverged")


def _dot_products(optimizer: OptimizerRecord) -> Iterator[Tensor]:
    """Of each weight with its gradient."""
    for parameter in optimizer.parameters():
        weight, gradient = local(parameter), local(parameter.grad)
        if weight is not None and gradient is not None and weight.shape == gradient.shape:
            yield weight.flatten().float() @ gradient.flatten().float()
