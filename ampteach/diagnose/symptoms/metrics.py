"""Non-finite values that the loop computes after the model: a printed loss, or a metric.

`.item()` is an operator, so that read is seen. `print`, `.numpy()` and `.tolist()` are not. So
after a validation pass, a tensor that comes from the model, and that nothing uses, is a result too.

A sound metric can be NaN, when it has nothing to count, and inf, as the PSNR of a perfect copy is.
A rerun tells whether 16 bits are to blame. Where the loop may yet handle the value, as a `nansum`
in NumPy does, there is an observation and a caveat.
"""

import math
from collections.abc import Iterator
from dataclasses import replace

from torch import Tensor

from ampteach.diagnose.core.faults import OUTPUT, Damage, Fault
from ampteach.diagnose.core.loop.check import Check, at_once, when_read
from ampteach.diagnose.core.loop.events import Backward, End, Event, Forward, NonFiniteRead, Output
from ampteach.diagnose.core.loop.run import Run
from ampteach.diagnose.core.loop.summary import Summary
from ampteach.diagnose.core.precedence import OF_SOUND_METRICS, UNDEFINED
from ampteach.diagnose.core.tape import stretch
from ampteach.diagnose.core.tensors import finite, has_memory

METRIC = "a metric that the loop reads"
RESULT = "a result that the loop computes after the model"


def _damage(origin: Fault, reached: str) -> Damage:
    return Damage(origin, reached, origin.when, "forward", origin.site)


def _may_be_meant(origin: Fault) -> bool:
    """A NaN that is 0 / 0, or comes from a gap in the data."""
    zero_by_zero = origin.kind == UNDEFINED and origin.op == "div"
    return zero_by_zero or origin.on_purpose or origin.kind in OF_SOUND_METRICS


class Metrics(Check):
    def __init__(self, run: Run) -> None:
        super().__init__(run)
        self._last = Output()
        self._reported: Fault | None = None  # behind the latest damage to a loss or an output
        self._printed: Damage | None = None  # a loss in training, which a guard may yet skip
        self._observed: Fault | None = None
        self._caveat: str | None = None

    @when_read(Output)
    def see_pass(self, event: Output) -> None:
        self._last = event.for_later()

    @when_read(Damage)
    def remember(self, damage: Damage) -> None:
        if damage.reached in ("the loss", OUTPUT, METRIC):
            self._reported = damage.origin

    def _is_news(self, origin: Fault) -> bool:
        seen = origin.is_traced or self.run.full  # or else the output has been reported
        return seen and origin is not self._reported and origin.phase != "backward"

    def _is_validation(self, event: Event, result: Tensor) -> bool:
        """A pass without gradients may also be a teacher's, in the middle of a training step."""
        last = self._last
        trained = event.when.backward_passes > last.when.backward_passes
        return last.validation and not trained and (last.grad_enabled or not result.requires_grad)

    def _comes_from_the_model(self, result: Tensor) -> bool:
        calls = stretch(self.run.recent.calls, [result])
        return any(call.when.forward_passes <= self._last.when.forward_passes for call in calls)

    def _observe(self, origin: Fault, reached: str) -> None:
        self._observed = self._observed or replace(origin, reached=reached, fix=None)

    @at_once(NonFiniteRead)
    def read(self, event: NonFiniteRead) -> Iterator[Damage]:
        number, origin = event.tensor, self.run.origin([event.tensor])
        if origin is None or not self._is_news(origin):
            return
        is_nan = bool(number.isnan())
        if self._is_validation(event, number):
            if origin.is_of_16_bits or (is_nan and not _may_be_meant(origin)):
                yield _damage(origin, METRIC)
            elif is_nan or origin.is_overflow:
                self._observe(origin, METRIC)
        elif number.requires_grad or origin.site.module is not None:
            if event.when.backward_passes > self._last.when.backward_passes:
                if is_nan:
                    self._observe(origin, METRIC)  # the loss has gone to backward without it
            elif is_nan and not number.requires_grad and _may_be_meant(origin):
                self._observe(origin, METRIC)
            elif is_nan or (origin.is_of_16_bits and not self.run.trains):
                reached = "the loss" if number.requires_grad else METRIC
                self._printed = self._printed or _damage(origin, reached)

    @at_once(Forward)
    @at_once(End)
    def results(self, event: Event) -> Iterator[Damage]:
        if not self._last.validation:
            return
        for result in filter(has_memory, self.run.recent.unused(event.when.forward_passes)):
            origin = self.run.origin([result])
            if not origin or not self._is_news(origin) or finite(result):
                continue
            if origin.on_purpose or origin.is_in_the_data:
                continue
            if not (self._is_validation(event, result) and self._comes_from_the_model(result)):
                continue
            # In a whole tensor, -inf is the logarithm of a probability that is too small to matter.
            single, share = result.numel() == 1, 1 - (result < math.inf).float().mean().item()
            if origin.is_of_16_bits and (single or (origin.is_overflow and share > 1 / 2)):
                yield _damage(origin, RESULT)
            elif result.isnan() if single else share > (0 if origin.is_of_16_bits else 1 / 2):
                self._observe(origin, RESULT)
                if not single:
                    what = f"NaN or inf in {share:.2%} of its entries"
                    self._caveat = self._caveat or f"{RESULT.capitalize()} is {what}."

    @when_read(Backward)
    def training_goes_on(self, event: Backward) -> None:
        if self._printed and math.isfinite(event.loss):
            self.run.note("Non-finite losses in training that the loop skipped by itself.")
        self._printed = None

    @when_read(End)
    def end(self, event: End) -> Iterator[Damage]:
        """After a backward pass and without an error, `lost_batches` judges the last batch."""
        if not event.when.backward_passes or event.readings.about.get("failed"):
            yield from filter(None, [self._printed])

    def sum_up(self, summary: Summary) -> None:
        summary.observations += filter(None, [self._observed])
        summary.caveats += filter(None, [self._caveat])
