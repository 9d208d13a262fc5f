"""A loss that runs away and stays away, because the updates blow the weights up.

Each optimizer is judged by the losses whose backward passes came before its own steps. A loss also
rises when a term is switched on, the task changes, or a loss scale is kept by hand. So a rise alone
is an observation. It is a finding if the weights grew first and the loss stays up, or if both keep
growing, or if their growth ends in an overflow. A negative loss, such as a log density or a value,
falls because training succeeds, so it must go much further.
"""

import math
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass, replace
from statistics import median
from weakref import WeakKeyDictionary

from ampteach.diagnose.core.check import Check, at_once, explains, when_read
from ampteach.diagnose.core.events import Backward, End, Recovered, StepEnd, Update
from ampteach.diagnose.core.faults import Damage, Fault, Kind, Retraction, Verdict
from ampteach.diagnose.core.optimizers import OptimizerRecord
from ampteach.diagnose.core.run import Run, Stage
from ampteach.diagnose.core.sites import Site
from ampteach.diagnose.core.summary import Summary
from ampteach.diagnose.core.tensors import all_finite

_LOWER = "# Lower the learning rate, bound the loss term that grows, or clip:\n"
DIVERGENCE = Kind(
    "divergence",
    heading="Training diverges",
    observed_heading="The loss has risen far above its start",
    found_when="The norm of a weight matrix grows 3 times, and the same model's loss stays 10 "
    "times above its start for 10 steps, keeps rising to 1,000 times its start (a million "
    "times if it is negative), or overflows. A loss that rises without that is an observation.",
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
RUNAWAY, NEGATIVE_RUNAWAY = 1000, 1e6  # times the start, and as a magnitude
FEWEST_STEPS, STAYS_STEPS = 3, 10  # for which a loss is up
# A matrix is expected to grow if it starts below this norm, or below this share of the median one.
NEARLY_ZERO, SMALL_SHARE = 1e-3, 0.1


@dataclass
class _Rise:
    """An unbroken run of steps on which the loss of one line is far above its start."""

    site: Site
    update: Fault  # the last one before it
    start: float
    first: float
    norms: list[float]  # of the weights, a few updates before it
    weights_first: bool  # whether they had grown by then
    loss: float = 0.0
    steps: int = 0


class Course:
    """Of one optimizer's losses and weights."""

    def __init__(self) -> None:
        self._first_losses: dict[Site, list[float]] = {}  # of each backward() line
        self._norms: deque[list[float]] = deque(maxlen=GROWTH_UPDATES + 1)
        self._began_at_zero: set[int] = set()
        self._update: Fault | None = None  # the latest
        self._first_gradient = 0.0
        self._may_be_scaled = False  # by hand: then the applied gradient does not rise with it
        self.rise: _Rise | None = None

    def see_loss(self, site: Site, loss: float) -> None:
        size, first = abs(loss), self._first_losses.setdefault(site, [])
        if not first or (len(first) < FIRST_LOSSES and size < LOSS_RISE * max(first)):
            first.append(size)
        start = max(*first, SMALLEST_START)
        if size > LOSS_RISE * start and self._update and not self.rise:
            grown = loss > 0 and self._growth(self._norms[0]) > WEIGHT_GROWTH
            self.rise = _Rise(site, self._update, start, size, self._norms[0], grown)
        if self.rise and self.rise.site == site:
            self.rise.loss, self.rise.steps = loss, self.rise.steps + 1
            if size <= LOSS_RISE * start:
                self.rise = None

    def see_gradient(self, norm: float, has_factor: bool) -> None:
        self._first_gradient = self._first_gradient or norm
        self._may_be_scaled = has_factor and norm < LOSS_RISE * self._first_gradient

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
        runaway = RUNAWAY if rise.loss > 0 else NEGATIVE_RUNAWAY
        climbs = abs(rise.loss) > max(runaway * max(rise.start, 1), LOSS_RISE * rise.first)
        if climbs and not self._may_be_scaled and self._growth(rise.norms) > WEIGHT_GROWTH:
            return rise.steps >= min(steps, FEWEST_STEPS)
        return rise.weights_first and rise.steps >= steps

    def describe(self) -> Fault | None:
        rise, update = self.rise, self.rise.update if self.rise else self._update
        if update is None:
            return None
        growth = self._growth(rise.norms if rise else self._norms[0])
        cause = f"The weight matrix that grew most has {growth:.3g} times its earlier norm."
        if rise:
            rose = f"The magnitude of the loss rose from {rise.start:.3g} to {abs(rise.loss):.3g}."
            cause = f"{rose} {cause}"
        return replace(update, cause=cause)


class Divergence(Check):
    def __init__(self, run: Run) -> None:
        super().__init__(run)
        self._courses: WeakKeyDictionary[OptimizerRecord, Course] = WeakKeyDictionary()
        self._losses: dict[Site, float] = {}  # of the step that is under way
        self._stepped = False  # since the last of those
        self._has_factor = False  # whether the latest is a product, as a scaled loss is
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

    @at_once(Backward)
    def see_graph(self, event: Backward) -> None:
        nodes = [loss.grad_fn for loss in event.losses if loss.grad_fn]
        nodes += [earlier for node in nodes for earlier, _ in node.next_functions if earlier]
        event.readings.about["has factor"] = any(n.name().startswith("Mul") for n in nodes)

    @when_read(Backward)
    def see_loss(self, event: Backward) -> None:
        (scale,) = event.readings["scale"] or [1.0]
        self._has_factor = event.readings.about.get("has factor", False)
        if self._stepped:
            self._losses, self._stepped = {}, False
        if event.single and scale and not event.trial and all_finite(event.readings["losses"]):
            self._losses[event.site] = event.readings["losses"][0] / scale

    @when_read(Update)
    def see_start(self, event: Update) -> None:
        course = self._courses.setdefault(event.optimizer, Course())
        if event.scaler is None:
            course.see_gradient(math.hypot(*event.readings["gradients"]), self._has_factor)
        if not event.optimizer.applied:
            self._see_weights(course, event)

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
        summary.observations += filter(None, [self._observed])
        for part in ("weights", "optimizer state") if self._diverged else ():
            summary.judge(part, "roll back: finite, but from a run that diverged")
