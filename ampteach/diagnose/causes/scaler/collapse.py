"""Skipped updates. A skip is the scaler's job, unless no scale would have avoided it."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from weakref import WeakKeyDictionary

from torch.amp import GradScaler

from ampteach.diagnose.core.faults import (
    Damage,
    Fault,
    Kind,
    Moment,
    Retraction,
    Suspicion,
    Verdict,
)
from ampteach.diagnose.core.loop.check import Check, when_read
from ampteach.diagnose.core.loop.events import Backward, End, StepEnd
from ampteach.diagnose.core.loop.optimizers import OptimizerRecord
from ampteach.diagnose.core.loop.run import Run
from ampteach.diagnose.core.sites import Site

SCALE_COLLAPSE = Kind(
    "scale_collapse",
    heading="The loss scale has collapsed or is stuck",
    found_when="Steps are skipped at a loss scale below 2^-10. Also when 30 steps in a row are "
    "skipped and the scale is below 1 or does not fall, or when the run ends with 20 skipped steps "
    "and a scale below 1.",
    fix="# Fix any finding above first. This call fixes nothing, but stops a hopeless run:\n"
    "ampteach.fixes.stop_if_scale_collapsed(scaler)  # after scaler.update()",
    lesson="05_multi_loss",
    fix_under={
        "trainer": "# Fix any finding above first. Then, to train without a loss scale:\n"
        "TrainingArguments(..., bf16=True)  # instead of fp16=True",
        "lightning": "# Fix any finding above first. Then, to train without a loss scale:\n"
        'Trainer(..., precision="bf16-mixed")',
        "accelerate": "ampteach.fixes.stop_if_scale_collapsed(accelerator.scaler)",
    },
)
COLLAPSED = 2.0**-10
# Skips in a row: that make the light level look closer, once training has been under way; that are
# a finding, if the scale is below 1; and that are one if the scale does not fall.
SUSPECT_RUN, LONG_RUN, LONGEST_SEARCH = 6, 20, 30


@dataclass
class _Skips:
    """An unbroken run of them, by one scaler."""

    scaler: GradScaler | None
    first_scale: float
    since: Moment
    long: Fault | None = None  # what has been said of its length
    origin: Fault | None = None  # the first of the latest skips that were born on one line
    count: int = 0


class ScaleCollapse(Check):
    def __init__(self, run: Run) -> None:
        super().__init__(run)
        self._skips: WeakKeyDictionary[OptimizerRecord, _Skips] = WeakKeyDictionary()
        self._collapsed = False
        self._long: Fault | None = None  # of a run of skips that has not ended
        self._scaled_seed: Site | None = None  # the line on which one has overflowed

    @when_read(Backward)
    def see_seeds(self, event: Backward) -> None:
        """A scaled gradient that the loop passes to backward() may overflow like any other."""
        if (origin := self.run.origin(event.seeds)) and origin.is_overflow:
            self._scaled_seed = origin.site

    @when_read(StepEnd)
    def judge(self, event: StepEnd) -> Iterator[Verdict]:
        if not event.skipped:
            ended = self._skips.pop(event.optimizer, None)
            if ended and ended.long and not self._collapsed:
                self._long = None
                yield Retraction(ended.long)
            return
        (scale,) = event.readings["scale"]
        skips = self._skips.get(event.optimizer)
        if skips is None or skips.scaler is not event.scaler:
            skips = self._skips[event.optimizer] = _Skips(event.scaler, scale, event.when)
        skips.count += 1
        yield from self._scale_faults(event, skips, scale)
        yield from self._causes(event, skips, scale)

    @when_read(End)
    def end(self, event: End) -> Iterator[Fault]:
        if self._long and not self._collapsed:
            yield self._long

    def _scale_faults(self, event: StepEnd, skips: _Skips, scale: float) -> Iterator[Verdict]:
        fault = replace(event.fault(SCALE_COLLAPSE.name), when=skips.since)
        if scale < COLLAPSED:
            cause = (
                f"The loss scale has collapsed to {scale:.2g}, and steps are still skipped: the "
                "gradients are non-finite at any reasonable scale, so the scale is not the cause. "
                "The step shown above is the first of these skipped steps."
            )
            if skips.long and not self._collapsed:
                yield Retraction(skips.long)
            self._collapsed = True
            yield replace(fault, cause=cause)
        elif skips.count >= LONGEST_SEARCH and scale > skips.first_scale / 2:
            cause = (
                f"{skips.count} steps in a row were skipped, and the scale is still {scale:g}: "
                "something keeps the scaler from lowering it."
            )
            fix = "scaler.update()  # with no argument, and the default backoff_factor"
            yield replace(fault, cause=cause, fix=fix)
        elif skips.count >= LONG_RUN and scale < 1:
            cause = (
                f"{skips.count} steps in a row were skipped, and halving the scale to {scale:.2g} "
                "has not helped. Below 1, a scale no longer protects small gradients."
            )
            skips.long = replace(fault, cause=cause)
            self._long = skips.long
            if skips.count >= LONGEST_SEARCH:  # until then the search may still end well
                yield skips.long

    def _causes(self, event: StepEnd, skips: _Skips, scale: float) -> Iterator[Verdict]:
        hopeless = scale < COLLAPSED
        origin = self.run.gradient_origin(event.optimizer)
        if origin is None:
            if hopeless or skips.count >= (SUSPECT_RUN if event.optimizer.applied else LONG_RUN):
                yield Suspicion()
            return
        if skips.origin is None or skips.origin.site != origin.site:
            skips.origin = origin
        origin = replace(origin, when=skips.origin.when)
        if (origin.scale_may_cure or origin.site == self._scaled_seed) and not hopeless:
            if origin.excess * COLLAPSED <= scale:
                return
            needed = f" It would fit only with a loss scale below {scale / origin.excess:.1g}."
            origin = replace(origin, cause=origin.cause + needed)
        yield Damage(origin, "a skipped update", event.when, "backward", event.site)
