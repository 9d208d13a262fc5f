"""A non-finite value that the mathematics does not call for: an earlier rounding led to it."""

from collections import Counter
from dataclasses import replace

import torch
from torch import Tensor

from ampteach.diagnose.core.calls import Call
from ampteach.diagnose.core.faults import Fault, Kind
from ampteach.diagnose.core.loop.check import Check, explains
from ampteach.diagnose.core.loop.questions import Birth
from ampteach.diagnose.core.loop.run import Run
from ampteach.diagnose.core.sites import Site
from ampteach.diagnose.core.tensors import HALF, NAMES, finite
from ampteach.diagnose.experiment.rerun import causes
from ampteach.diagnose.experiment.rerun.shadows import Shadows
from ampteach.diagnose.experiment.rerun.witness import given_to, in_fp32, repeatable, testify

ROUNDED_SINGULARITY = Kind(
    "rounded_singularity",
    heading="Rounding moves a value to where an operator is undefined",
    found_when="An operator gives NaN or inf, but gives a finite result when the operators before "
    "it run in fp32.",
    fix=causes.IN_FP32,
    lesson="07_your_own_model",
)
UNDERFLOW = Kind(
    "underflow",
    heading="A value underflows",
    found_when="A value underflows to 0, and that makes a later result non-finite or far from the "
    "fp32 reference.",
    fix=causes.IN_FP32,
    lesson="01_floats_and_scaling",
)
HEARINGS = 4  # for each line: a guarded NaN may be born there on every step
_NOT_KNOWN = "it is not known whether an earlier rounding to 16 bits led to this."


class RoundedUpstream(Check):
    def __init__(self, run: Run) -> None:
        super().__init__(run)
        self._heard: Counter[Site] = Counter()
        self._last: dict[Site, Fault] = {}  # what the latest hearing of each line has found

    @explains(Birth)
    def explain(self, birth: Birth) -> Fault | None:
        call = birth.call
        if birth.out_of_range:
            return None
        self._heard[call.site] += 1
        calls = []
        if self._heard[call.site] > HEARINGS and (last := self._last.get(call.site)):
            return replace(last, when=call.when, node=call.number)
        if self._heard[call.site] <= HEARINGS:
            self._last.pop(call.site, None)
            calls = repeatable(self.run.recent.leading_to(call, birth.result), birth.result)
        if not calls:
            birth.remarks.append(f"It was not run again in fp32, so {_NOT_KNOWN}")
            return None
        testimony = finite(in_fp32(calls, birth.result)) and testify(calls, birth.result)
        if not testimony or not testimony.cure:
            if fault := self._rounded_buffer(birth, calls):
                self._last[call.site] = fault
            else:
                birth.remarks.append(self._failing_too(calls))
            return fault
        words = causes.explain(testimony)
        fault = call.fault(words.kind, words.cause, fix=words.fix)
        self._last[call.site] = replace(fault, site=words.blamed.site)
        return self._last[call.site]

    def _rounded_buffer(self, birth: Birth, calls: list[Call]) -> Fault | None:
        """A 16-bit buffer's own digits are gone, but it can be moved within its rounding."""
        for tensor in (t for t in given_to(calls) if t.dtype in HALF and not t.requires_grad):
            name = self.run.buffer_name(tensor)
            if not name or not _finite_nearby(calls, birth.result, tensor):
                continue
            cause = (
                f"The buffer {name} is {NAMES[tensor.dtype]}, and {birth.call.label} on line "
                f"{birth.call.site.line} gives a non-finite result for its values. The result is "
                "finite for nearby values that round to the same numbers (as 0.9999 rounds to 1). "
                "If the buffer was cast from fp32, that cast is the likely cause. Its values "
                "before the cast are not known."
            )
            fix = "# Keep the buffer in fp32: make it again after model.to(dtype) casts it."
            fault = birth.call.fault(ROUNDED_SINGULARITY.name, cause, fix=fix)
            reader = next(e for e in calls if any(t is tensor for t in e.arguments()))
            return replace(fault, site=self.run.casts.of(tensor) or reader.site)
        return None

    def _failing_too(self, calls: list[Call]) -> str:
        forward = [call for call in calls if not call.node_name]
        # What backward is given and does not differentiate is the incoming gradient.
        given = given_to(forward) + [t for t in given_to(calls) if t.requires_grad]
        narrow = any(
            t.dtype in HALF for call in calls for t in (*call.arguments(), *call.outputs())
        )
        opaque = not all(call.operator.runs_in_fp32 for call in calls)
        if not self.run.recent.complete or opaque or any(t.dtype in HALF for t in given):
            if not narrow:
                return f"The operators just before it ran in fp32 or wider, but {_NOT_KNOWN}"
            return f"It also fails when the operators just before it run in fp32, but {_NOT_KNOWN}"
        operands = [v for call in calls for v in call.operands() if isinstance(v, Tensor)]
        selects = any(t.dtype == torch.bool or not t.numel() for t in operands)
        selects |= not narrow and not all(t.is_floating_point() for t in operands)
        if selects and self.run.coverage.saw_half:
            return (
                "With the same masks and selections it fails in fp32 too. It is not known whether "
                "rounding to 16 bits has changed one of those."
            )
        if not narrow:
            return "None of the values that lead to it were rounded to 16 bits in this step."
        return (
            "It also fails when every operator that leads to it in this step is run again in "
            "fp32, from the same inputs and weights."
        )


def _finite_nearby(calls: list[Call], result: Tensor, given: Tensor) -> bool:
    within_rounding = torch.finfo(given.dtype).eps / 8
    for factor in (1 - within_rounding, 1 + within_rounding):
        moved = Shadows()
        moved.set(given, given.float() * factor)
        if finite(in_fp32(calls, result, moved)):
            return True
    return False
