"""Damage that no backward pass sees: a non-finite output, and an exception that it causes.

Without gradients, such an output is damage at once. With them it is held back, since a loop may
test its loss and skip the batch: if training then goes on, `lost_batches` counts that batch. A NaN
or an overflow that the loop reads after a pass without gradients is a validation metric. So is a
result that no operator uses, but the loop may take that out to a `nanmean`. A model that returns
only indices is judged by its last floats.
"""

import linecache
import math
import re
from collections.abc import Iterator
from dataclasses import replace
from traceback import walk_tb

from torch import Tensor

from ampteach.diagnose.core import _torch_private as private
from ampteach.diagnose.core.faults import OUTPUT, Damage, Fault, Retraction, Suspicion, Verdict
from ampteach.diagnose.core.loop.check import Check, at_once, when_read
from ampteach.diagnose.core.loop.events import (
    Backward,
    End,
    Event,
    Forward,
    NonFiniteRead,
    OperatorFailed,
    Output,
)
from ampteach.diagnose.core.loop.run import Run, Stage
from ampteach.diagnose.core.loop.summary import Summary
from ampteach.diagnose.core.operators import PRODUCTS
from ampteach.diagnose.core.precedence import OF_SOUND_METRICS, UNDEFINED, UNTRACED
from ampteach.diagnose.core.sites import where_raised
from ampteach.diagnose.core.tape import storage_id
from ampteach.diagnose.core.tensors import all_finite, all_local, finite, has_memory, tensors_in

SEARCHED_FRAMES = 4  # the innermost of an exception, for a non-finite variable
METRIC = "a metric that the loop reads"
RESULT = "a result that the loop computes after the model"
_ABOUT_VALUES = re.compile(
    r"\b(is_?)?(nans?|infs?|finite)\b|infinity|invalid values|between 0 and 1"
    r"|positive.definite|failed to converge",
    re.IGNORECASE,
)


def _is_bad(largest: float) -> bool:
    """-inf is left out: masked logits are no fault."""
    return math.isnan(largest) or largest == math.inf


class Outputs(Check):
    def __init__(self, run: Run) -> None:
        super().__init__(run)
        self._held: dict[bool, Damage] = {}  # by whether the model was in training mode
        self._unproved: Damage | None = None  # a +inf whose origin the light level has not seen
        self._printed: Damage | None = None  # a NaN loss that the loop has read
        self._last = Output()
        self._last_damage: Damage | None = None  # of that output
        self._trained_in: bool | None = None  # the mode of the pass before the last backward()
        self._reported: Fault | None = None
        self._failed: tuple[str, Fault] | None = None  # an operator's error, and its bad operand
        self._inf_is_meant = self._last_was_bad = False
        self._mostly_nan = False  # such a metric is a whole tensor
        self._warming_up = False  # on an input from torch.empty
        self._metric: Fault | None = None  # the first NaN metric that may be meant

    @at_once(Forward)
    def see_inputs(self, event: Forward) -> None:
        unwritten = self.run.unwritten
        inputs = all_local(tensors_in((event.args, event.kwargs))) if unwritten else []
        fresh = (t for t in inputs if not private.version(t) and not t.requires_grad)
        self._warming_up = any(tensor.untyped_storage() in unwritten for tensor in fresh)

    @when_read(Output)
    def output(self, event: Output) -> Iterator[Verdict]:
        self._last, self._last_damage = event.for_later(), None
        largest = event.readings["outputs"]
        self._last_was_bad = not all_finite(largest)
        if self._warming_up and self._last_was_bad and not self.run.trains:
            self.run.note("A non-finite output for an input that torch.empty had left unwritten.")
            return
        bad = [
            tensor for tensor, value in zip(event.tensors, largest, strict=False) if _is_bad(value)
        ]
        origin = self.run.origin(bad) if bad else self._negative_overflow(event.tensors)
        if not (largest or event.grad_enabled):
            origin = next(map(self._origin_if_mostly_nan, self._unused_results(event)), None)
        if self._unproved and self.run.stage is Stage.TRACING:
            yield from [] if origin and origin.on_purpose else [self._unproved]
            self._unproved = None
        if origin and origin.on_purpose:
            self._inf_is_meant = True
            yield Retraction(event.fault(UNTRACED))
        elif origin or any(map(math.isnan if self._inf_is_meant else _is_bad, largest)):
            damage = self._last_damage = Damage(origin, OUTPUT, event.when, "forward", event.site)
            if event.grad_enabled:
                self._held.setdefault(event.training, damage)
            elif self._may_be_meant(largest):
                self._unproved = self._unproved or damage
                yield Suspicion()
            else:
                yield damage

    def _may_be_meant(self, largest: list[float]) -> bool:
        """The next pass is traced to tell whether a +inf is. A step to be saved cannot wait."""
        untraced = self.run.stage is Stage.MONITORING and not self.run.save_to
        return untraced and not any(map(math.isnan, largest))

    def _negative_overflow(self, outputs: tuple[Tensor, ...]) -> Fault | None:
        """A -inf that a layer has computed is no mask, and nor is one that fills the output."""
        for output in outputs:
            origin = self.run.origin([output])
            if origin and origin.is_overflow:
                computed = origin.op in PRODUCTS - {"baddbmm"} and not finite(output)
                if computed or output.amax() == -math.inf:
                    return origin
        return None

    def _unused_results(self, event: Event) -> Iterator[Tensor]:
        """The floats since a model last returned from which no others came, the latest first."""
        used: set[int] = set()
        for call in reversed(self.run.recent.calls):
            if call.when.forward_passes != event.when.forward_passes:
                return
            if call.results:
                if storage_id(call.results[0]) not in used:
                    yield call.results[0]
                used.update(map(storage_id, call.arguments()))

    def _origin_if_mostly_nan(self, result: Tensor) -> Fault | None:
        origin = self.run.origin([result]) if has_memory(result) else None
        return origin if origin and 2 * result.isnan().sum() > result.numel() else None

    @at_once(Forward)
    @at_once(End)
    def last_results(self, event: Event) -> Iterator[Damage]:
        """The loop may take them out unseen, as with `.numpy()`."""
        if self._last.grad_enabled or self._last_damage:
            return
        for result in self._unused_results(event):
            if origin := self._origin_if_mostly_nan(result):
                if origin.is_overflow and not origin.on_purpose:
                    yield Damage(origin, RESULT, origin.when, "forward", origin.site)
                else:
                    self._observe(origin, RESULT)
                    self._mostly_nan |= result.numel() > 1

    @at_once(NonFiniteRead)
    def read(self, event: NonFiniteRead) -> Iterator[Damage]:
        origin, number = self.run.origin([event.tensor]), event.tensor
        if origin is None or origin is self._reported or origin.phase == "backward":
            return
        validating = not self._last.grad_enabled
        if number.isinf() and not (validating and origin.is_overflow and not origin.on_purpose):
            return  # an inf is an answer too: the best loss so far, or the PSNR of a perfect copy
        reached = "the loss" if number.requires_grad else METRIC
        damage = Damage(origin, reached, origin.when, "forward", origin.site)
        in_model = number.requires_grad or origin.site.module is not None
        if validating and not self._last_damage:
            zero_by_zero = origin.kind == UNDEFINED and origin.op == "div"
            sound = zero_by_zero or origin.on_purpose or origin.kind in OF_SOUND_METRICS
            if sound and not in_model:
                self._observe(origin, METRIC)
            else:
                yield damage
        elif in_model and not validating:
            if event.when.backward_passes > self._last.when.backward_passes:
                self._observe(origin, METRIC)  # the loss has gone to backward, so this is not it
            else:
                self._printed = self._printed or damage

    def _observe(self, origin: Fault, reached: str) -> None:
        self._metric = self._metric or replace(origin, reached=reached, fix=None)

    def sum_up(self, summary: Summary) -> None:
        summary.observations += filter(None, [self._metric])
        if self._mostly_nan:
            summary.caveats.append("A result that the loop computes after the model is mostly NaN.")
        run = self.run
        uncalled = run.locator.names and run.coverage.saw_work and not run.now.forward_passes
        if (run.coverage.missed_outputs or uncalled) and not run.trains:
            summary.caveats.append(
                "The model's own result was not seen. Call it as model(x), not through forward() "
                "or another method, and let it return floating-point tensors."
            )

    @when_read(Damage)
    def remember(self, damage: Damage) -> None:
        self._reported = damage.origin if damage.reached == "the loss" else self._reported

    @when_read(Backward)
    def training_goes_on(self, event: Backward) -> Iterator[Damage]:
        self._trained_in = self._last.training
        yield from self._validation()
        if (self._held or self._printed) and all_finite(event.readings["losses"]):
            self._note_guard()
        self._held, self._printed = {}, None

    def _validation(self) -> Iterator[Damage]:
        """A pass in eval mode between training passes, though gradients were left on."""
        if self._trained_in and False in self._held:
            yield self._held.pop(False)

    def _note_guard(self) -> None:
        self.run.note("Non-finite outputs in training that the loop skipped or masked by itself.")

    @at_once(OperatorFailed)
    def operator_failed(self, event: OperatorFailed) -> None:
        origin = self.run.origin(_bad_among(event.args)) if self.run.origin(event.args) else None
        self._failed = (str(event.error), origin) if origin else None

    @at_once(End)
    def exception(self, event: End) -> None:
        if isinstance(event.error, Exception) and _is_about_values(event.error):
            event.readings.about["raised at"] = where_raised(event.error)
            event.readings.about["exception"] = self._cause_of(event.error, event)
        quiet = isinstance(event.error, SystemExit) and not event.error.code
        failed = isinstance(event.error, Exception | SystemExit) and not quiet
        event.readings.about["failed"] = failed

    def _cause_of(self, error: Exception, event: End) -> Damage | None:
        when = event.when if self.run.trains or not self._last_was_bad else self._last.when
        damage = Damage(None, "an exception", when, "forward", where_raised(error))
        if self._failed and self._failed[0] in str(error):
            return replace(damage, origin=self._failed[1])
        frames = [frame for frame, _ in walk_tb(error.__traceback__)][-SEARCHED_FRAMES:]
        for frame in reversed(frames):
            if bad := _bad_among(list(frame.f_locals.values())):
                origin = self.run.origin(bad)
                return None if origin and origin.on_purpose else replace(damage, origin=origin)
        return None

    @when_read(End)
    def end(self, event: End) -> Iterator[Damage]:
        yield from self._validation()
        yield from filter(None, [self._unproved, self._printed])
        if self._trained_in is None or event.readings.about.get("failed"):
            yield from self._held.values()
        elif self._held and not self._printed:
            self._note_guard()
        if damage := event.readings.about.get("exception"):
            yield damage
        elif (site := event.readings.about.get("raised at")) and self._last_damage:
            yield replace(self._last_damage, reached="an exception", site=site)


def _bad_among(values: object) -> list[Tensor]:
    return [tensor for tensor in all_local(tensors_in(values)) if _is_bad(tensor.amax().item())]


def _is_about_values(error: Exception) -> bool:
    """Whether its message, or a bare assertion's own line, speaks of non-finite values."""
    lines = [(f.f_code.co_filename, line) for f, line in walk_tb(error.__traceback__)]
    asserted = linecache.getline(*lines[-1]) if lines and isinstance(error, AssertionError) else ""
    return bool(_ABOUT_VALUES.search(f"{error} {asserted}"))
