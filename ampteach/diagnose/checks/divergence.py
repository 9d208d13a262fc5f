"""Tell a run that diverges from one that merely overflows."""

import math
from collections import deque
from collections.abc import Iterator
from dataclasses import replace
from weakref import WeakKeyDictionary

from ampteach.diagnose.core.check import Check, explains, when_read
from ampteach.diagnose.core.events import Backward, Recovered, StepEnd, Update
from ampteach.diagnose.core.faults import Damage, Fault, Kind
from ampteach.diagnose.core.optimizers import OptimizerRecord
from ampteach.diagnose.core.run import Run, Stage
from ampteach.diagnose.core.sites import Site
from ampteach.diagnose.core.summary import Summary
from ampteach.diagnose.core.tensors import all_finite

_LOWER = "# Lower the learning rate, bound the loss term that grows, or clip:\n"
DIVERGENCE = Kind(
    "divergence",
    order=60,
    heading="Training diverges",
    found_when="After updates with finite gradients, the loss has risen 10 times and the norm of "
    "a weight matrix 3 times. Also when one of the two is followed by an overflow, or when the "
    "loss stays 1,000 times above its start.",
    fix=f"{_LOWER}scaler.unscale_(optimizer)  # if there is a scaler\n"
    "torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)",
    lesson="02_frozen_batchnorm",
    effect_of=("rounded_state", "kept_scale"),
    fix_under={
        "trainer": f"{_LOWER}TrainingArguments(..., learning_rate=lower, max_grad_norm=1.0)",
        "lightning": f"{_LOWER}Trainer(..., gradient_clip_val=1.0)",
        "accelerate": f"{_LOWER}if accelerator.sync_gradients:\n"
        "    accelerator.clip_grad_norm_(model.parameters(), 1.0)",
    },
)
FIRST_LOSSES = 5  # the largest of them is where the loss started
SMALLEST_START = 0.1
LOSS_RISE, WEIGHT_GROWTH, GROWTH_UPDATES = 10, 3, 5
RUNAWAY_RATIO, RUNAWAY_FLOOR, RUNAWAY_STEPS = 1000, 1000, 3
NEARLY_ZERO = 1e-3  # a matrix that starts below this norm is expected to grow


class Course:
    """Whether updates that were themselves finite have blown the loss or the weights up."""

    def __init__(self) -> None:
        self._first_losses: dict[Site, list[float]] = {}  # of each backward() line
        self._start = self._loss = 0.0
        self._runaway_steps = 0
        self._norms: deque[list[float]] = deque(maxlen=GROWTH_UPDATES + 1)
        self._began_at_zero: set[int] = set()
        self._update: Fault | None = None  # the last one before the loss rose

    @property
    def _rise(self) -> float:
        return self._loss / (self._start or 1)

    def see_loss(self, site: Site, size: float) -> None:
        first = self._first_losses.setdefault(site, [])
        if not first or (len(first) < FIRST_LOSSES and size < LOSS_RISE * max(first)):
            first.append(size)
        self._start, self._loss = max(*first, SMALLEST_START), size
        runaway = self._rise > RUNAWAY_RATIO and size > RUNAWAY_FLOOR
        self._runaway_steps = self._runaway_steps + 1 if runaway else 0

    def see_weights(self, norms: list[float], update: Fault) -> None:
        if not self._norms or len(norms) != len(self._norms[0]):
            self._norms.clear()
            self._began_at_zero = {i for i, norm in enumerate(norms) if norm < NEARLY_ZERO}
        self._norms.append(norms)
        if self._update is None or self._rise < LOSS_RISE:
            self._update = update

    def _growth(self) -> float:
        if len(self._norms) < 2:
            return 1
        pairs = enumerate(zip(self._norms[0], self._norms[-1], strict=True))
        return max((b / a for i, (a, b) in pairs if a and i not in self._began_at_zero), default=1)

    def verdict(self, overflowed: bool) -> Fault | None:
        """Less evidence is needed once something has overflowed."""
        rose = self._rise > LOSS_RISE
        if self._update is None or not (rose or overflowed):
            return None
        grew = (growth := self._growth()) > WEIGHT_GROWTH
        if not (grew or (rose if overflowed else self._runaway_steps >= RUNAWAY_STEPS)):
            return None
        evidence = []
        if rose:
            evidence.append(
                f"the magnitude of the loss rose from {self._start:.3g} to {self._loss:.3g}"
            )
        if grew:
            evidence.append(
                f"the norm of a weight matrix grew {growth:.3g} times within five updates"
            )
        cause = (
            f"The updates overshoot: {', and '.join(evidence)}. Their gradients were finite. The "
            "usual reasons are a learning rate that is too high for this loss, or an unbounded "
            "loss term. The run was not repeated in fp32, so it is not known whether rounding "
            "plays a part."
        )
        return replace(self._update, cause=cause)


class Divergence(Check):
    def __init__(self, run: Run) -> None:
        super().__init__(run)
        self._courses: WeakKeyDictionary[OptimizerRecord, Course] = WeakKeyDictionary()
        self._last_loss: tuple[Site, float] | None = None
        self._diverged = False

    def _verdict(self, overflowed: bool) -> Fault | None:
        verdicts = (course.verdict(overflowed) for course in self._courses.values())
        fault = next(filter(None, verdicts), None)
        self._diverged |= fault is not None
        return fault

    @when_read(Backward)
    def see_loss(self, event: Backward) -> Iterator[Fault]:
        (scale,) = event.readings["scale"] or [1.0]
        if event.trial or not event.single or not scale:
            return
        if math.isfinite(size := event.readings["losses"][0] / scale):
            self._last_loss = event.site, size
            for record in self.run.optimizers.values():
                self._course(record).see_loss(event.site, size)
            if self.run.stage is not Stage.DAMAGED and (fault := self._verdict(overflowed=False)):
                yield fault

    def _course(self, optimizer: OptimizerRecord) -> Course:
        return self._courses.get(optimizer) or self._courses.setdefault(optimizer, Course())

    @when_read(Update)
    def see_start(self, event: Update) -> None:
        if not event.optimizer.applied:
            if self._last_loss:  # an optimizer that is found only now has missed it
                self._course(event.optimizer).see_loss(*self._last_loss)
            self._see_weights(event)

    @when_read(StepEnd)
    def see_update(self, event: StepEnd) -> None:
        if not event.skipped and self.run.stage is not Stage.DAMAGED:
            self._see_weights(event)

    def _see_weights(self, event: Update | StepEnd) -> None:
        norms = event.readings["weights"]
        if norms and all_finite(norms):
            shapes = zip(norms, event.readings.about["weights"], strict=True)
            matrices = [norm for norm, dimensions in shapes if dimensions > 1]
            op = f"{event.optimizer.name}.step"
            update = Fault(DIVERGENCE.name, event.when, "optimizer", event.site, "", op)
            self._course(event.optimizer).see_weights(matrices or norms, update)

    @explains(Damage, order=20)
    def explain(self, damage: Damage) -> Fault | None:
        maybe_range = damage.origin is None or damage.origin.kind == "overflow" or self._diverged
        return self._verdict(overflowed=True) if maybe_range else None

    @when_read(Recovered)
    def start_again(self, event: Recovered) -> None:
        self._courses.clear()
        self._last_loss, self._diverged = None, False

    def sum_up(self, summary: Summary) -> None:
        for part in ("weights", "optimizer state") if self._diverged else ():
            summary.judge(part, "roll back: finite, but from a run that diverged")
