"""Damage that no backward pass sees: a non-finite output, and an exception that it causes.

In validation, such an output is damage at once. In training it is held back, since a loop may test
its loss and skip the batch: if training then goes on, `lost_batches` counts that batch. A model
that returns only indices is judged by its last floats. `metrics` has what is computed afterwards.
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
    Forward,
    OperatorFailed,
    Output,
)
from ampteach.diagnose.core.loop.run import Run, Stage
from ampteach.diagnose.core.loop.summary import Summary
from ampteach.diagnose.core.operators import PRODUCTS
from ampteach.diagnose.core.precedence import UNTRACED
from ampteach.diagnose.core.sites import where_raised
from ampteach.diagnose.core.tensors import all_finite, all_local, finite, has_memory, tensors_in

SEARCHED_FRAMES = 4  # the innermost of an exception, for a non-finite variable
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
        self._held: Damage | None = None  # in training, since the last backward pass
        self._unproved: Damage | None = None  # a +inf whose origin the light level has not seen
        self._gaps: dict[int, set[int]] = {}  # by the number of outputs, as last traced
        self._last = Output()
        self._last_damage: Damage | None = None  # of that output
        self._failed: tuple[str, Fault] | None = None  # an operator's error, and its bad operand
        self._inf_is_meant = self._last_was_bad = self._called = self._raised_unseen = False
        self._warming_up = False  # on an input from torch.empty

    @at_once(Forward)
    def see_inputs(self, event: Forward) -> None:
        self._called, unwritten = True, self.run.unwritten
        inputs = all_local(tensors_in((event.args, event.kwargs))) if unwritten else []
        fresh = (t for t in inputs if not private.version(t) and not t.requires_grad)
        self._warming_up = any(tensor.untyped_storage() in unwritten for tensor in fresh)

    @when_read(Output)
    def output(self, event: Output) -> Iterator[Verdict]:
        self._last, self._last_damage = event.for_later(), None
        largest = event.readings["outputs"]
        if gaps := self._gaps_in(event):
            largest = [0.0 if place in gaps else top for place, top in enumerate(largest)]
            if self.run.stage is Stage.TRACING and all_finite(largest):
                yield Retraction(event.fault(UNTRACED))
        self._last_was_bad = not all_finite(largest)
        if self._warming_up and self._last_was_bad and not self.run.trains:
            self.run.note("A non-finite output for an input that torch.empty had left unwritten.")
            return
        bad = [
            tensor for tensor, value in zip(event.tensors, largest, strict=False) if _is_bad(value)
        ]
        origin = self.run.origin(bad) if bad else self._negative_overflow(event.tensors)
        if event.validation and not largest:
            origin = self._behind_indices(event)
        if self._unproved and self.run.stage is Stage.TRACING:
            yield from [] if origin and origin.on_purpose else [self._unproved]
            self._unproved = None
        if origin and origin.on_purpose:
            self._inf_is_meant = True
            yield Retraction(event.fault(UNTRACED))
        elif origin or any(map(math.isnan if self._inf_is_meant else _is_bad, largest)):
            damage = self._last_damage = Damage(origin, OUTPUT, event.when, "forward", event.site)
            if not event.validation:
                self._held = self._held or damage
            elif self._may_be_meant(largest):
                self._unproved = self._unproved or damage
                yield Suspicion()
            else:
                yield damage

    def _gaps_in(self, event: Output) -> set[int]:
        """The places of the outputs that are NaN where labels have gaps, or as padding."""
        count = len(event.readings["outputs"])
        if self.run.stage is Stage.TRACING:
            origins = enumerate(self.run.origin([tensor]) for tensor in event.tensors)
            self._gaps[count] = {place for place, origin in origins if origin and origin.only_moved}
            if self._gaps[count]:
                self.run.note("Outputs with NaN that the model only pads with, or passes on.")
        return self._gaps.get(count, set())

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

    def _behind_indices(self, event: Output) -> Fault | None:
        """The origin of the model's last floats, if most of them are NaN."""
        last = next(self.run.recent.unused(event.when.forward_passes), None)
        origin = self.run.origin([last]) if last is not None and has_memory(last) else None
        return origin if origin and last is not None and last.isnan().float().mean() > 0.5 else None

    def sum_up(self, summary: Summary) -> None:
        if self._raised_unseen:
            summary.caveats.append(
                "The loop ended with an error about its values, and the light level did not see "
                "where they came from. Run it at the full level."
            )
        run = self.run
        uncalled = run.locator.names and run.coverage.saw_work and not self._called
        if (run.coverage.missed_outputs or uncalled) and not run.trains:
            summary.caveats.append(
                "The model's own result was not seen. Call it as model(x), not through forward() "
                "or another method, and let it return floating-point tensors."
            )

    @when_read(Backward)
    def training_goes_on(self, event: Backward) -> None:
        if self._held and all_finite(event.readings["losses"]):
            self._note_guard()
        self._held = None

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
        yield from filter(None, [self._unproved])
        if self._held and (not event.when.backward_passes or event.readings.about.get("failed")):
            yield self._held
        elif self._held:
            self._note_guard()
        if damage := event.readings.about.get("exception"):
            yield damage
        elif (site := event.readings.about.get("raised at")) and self._last_damage:
            yield replace(self._last_damage, reached="an exception", site=site)
        elif site:
            self._raised_unseen = self.run.stage is Stage.MONITORING


def _bad_among(values: object) -> list[Tensor]:
    return [tensor for tensor in all_local(tensors_in(values)) if _is_bad(tensor.amax().item())]


def _is_about_values(error: Exception) -> bool:
    """Whether its message, or a bare assertion's own line, speaks of non-finite values."""
    lines = [(f.f_code.co_filename, line) for f, line in walk_tb(error.__traceback__)]
    asserted = linecache.getline(*lines[-1]) if lines and isinstance(error, AssertionError) else ""
    return bool(_ABOUT_VALUES.search(f"{error} {asserted}"))
