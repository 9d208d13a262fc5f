"""A non-finite loss or gradient in training. Other checks name the cause.

A guard may come after `backward()`, and throw the gradients away. So a non-finite loss is held
until the next step shows whether its pass is part of an update. If it is not, there is only an
observation, and `lost_updates` counts it. If the loop ends first, `guards` tells if it gave up.
"""

from collections.abc import Iterator
from dataclasses import replace

from ampteach.diagnose.core.faults import GRADIENTS, Damage, Fault, Moment
from ampteach.diagnose.core.guards import gives_up
from ampteach.diagnose.core.loop.check import Check, at_once, when_read
from ampteach.diagnose.core.loop.events import (
    Backward,
    BackwardDone,
    End,
    Event,
    ScalerStep,
    StepEnd,
    Update,
)
from ampteach.diagnose.core.loop.run import Run, Stage
from ampteach.diagnose.core.loop.summary import Summary
from ampteach.diagnose.core.sites import Site, own_lines
from ampteach.diagnose.core.tensors import all_finite, all_local

MOST_HELD = 20  # non-finite losses with no applied update between them


class TrainingDamage(Check):
    def __init__(self, run: Run) -> None:
        super().__init__(run)
        self._held: list[Damage] = []
        # Of the latest backward pass:
        self._when, self._site = Moment(), Site()
        self._stack: list[tuple[str, int]] = []
        self._scaled = self._bad_loss = self._sound_gradients = False
        self._gradient_origin: Fault | None = None
        self._last_is_held = self._went_on = self._has_guard = self._unclear_end = False
        self._observed: Fault | None = None

    @at_once(Backward)
    def note_stack(self, event: Backward) -> None:
        self._stack = own_lines()

    @when_read(Backward)
    def loss(self, event: Backward) -> Iterator[Damage]:
        if self._went_on:
            self._forgive()
        self._when, self._site, self._scaled = event.when, event.site, bool(event.readings["scale"])
        self._last_is_held = self._went_on = False
        self._bad_loss = not all_finite(event.readings["losses"])
        if self._bad_loss and not event.trial:
            origin = self.run.origin(event.losses)
            if event.probing and (origin is None or origin.scale_may_cure):
                return  # a penalty overflows with its gradient, and the scaler will back off
            self._held.append(Damage(origin, "the loss", event.when, "forward", event.site))
            self._last_is_held = True
            if not self._has_optimizer(event) or len(self._held) >= MOST_HELD:
                yield from self._release()

    def _has_optimizer(self, event: Event) -> bool:
        return bool(event.when.step or self.run.optimizers)

    @when_read(BackwardDone)
    def see_gradients(self, event: BackwardDone) -> None:
        """The light level seldom knows. A script's gradients may be gone by its end."""
        norms, tracing = event.readings["raw gradients"], self.run.stage is Stage.TRACING
        origin = self.run.origin(all_local(self.run.gradients())) if tracing else None
        self._gradient_origin = origin
        self._sound_gradients = all_finite(norms) if norms else tracing and not origin

    def _release(self) -> list[Damage]:
        held, self._held = self._held, []
        return held

    def _forgive(self) -> None:
        for damage in self._release():
            self._has_guard = True
            if damage.origin and not self._observed:
                self._observed = replace(damage.origin, reached=damage.reached)

    @when_read(ScalerStep)
    def scaler_step(self, event: ScalerStep) -> list[Damage]:
        carried = self._held and self.run.gradient_origin(event.optimizer)
        return self._release() if self._last_is_held or carried else []

    @when_read(Update)
    def gradients(self, event: Update) -> Iterator[Damage]:
        norms = event.readings["gradients"]
        finite = all_finite(norms)
        emptied = not self._sound_gradients and 2 * norms.count(0) > len(norms)  # by nan_to_num
        if (self._last_is_held and not emptied) or not finite:
            yield from self._release()
        if not finite:
            origin = self.run.gradient_origin(event.optimizer)
            yield Damage(origin, "an applied update", event.when, "backward", event.site)

    @when_read(StepEnd)
    def step_end(self, event: StepEnd) -> list[Damage]:
        self._went_on = True
        return self._release() if event.skipped or event.ruined else []

    @at_once(End)
    def measure_last_gradients(self, event: End) -> None:
        if event.when.micro_batch:
            gradients = all_local(self.run.gradients())
            event.readings.add("last gradients", self.run.meter.norms(gradients))

    @when_read(End)
    def end(self, event: End) -> list[Damage]:
        bad_gradients = self._gradient_origin or not all_finite(event.readings["last gradients"])
        if not self._went_on and (self._held or (bad_gradients and self._has_optimizer(event))):
            stopped = "raised at" in event.readings.about or gives_up(self._stack)
            if self._held and (stopped or (stopped is None and not self._has_guard)):
                return self._release()
            if not (self._held or self._bad_loss) and stopped is not False:
                return self._last_gradients(bool(stopped))
        self._forgive()
        return []

    def _last_gradients(self, stopped: bool) -> list[Damage]:
        origin = self._gradient_origin
        if stopped:
            return [Damage(origin, GRADIENTS, self._when, "backward", self._site)]
        if not self._scaled or (origin and not origin.scale_may_cure):
            self._unclear_end = True
            self._observed = replace(origin, reached=GRADIENTS) if origin else self._observed
        return []

    def sum_up(self, summary: Summary) -> None:
        summary.observations += filter(None, [self._observed])
        if self._unclear_end:
            summary.caveats.append(
                "The last backward pass gave non-finite gradients, and no step followed. "
                "Check whether the loop stopped because of it."
            )
