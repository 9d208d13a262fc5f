"""A mask's infinity that nothing takes out again. It is reported only if it does damage."""

import math
from dataclasses import replace

from ampteach.diagnose.core.faults import Fault, Kind
from ampteach.diagnose.core.loop.check import Check, explains
from ampteach.diagnose.core.loop.questions import Arrival, Passage
from ampteach.diagnose.core.operators import aten, names_of

LEAKED_MASK = Kind(
    "leaked_mask",
    heading="A mask's infinity gets into the result",
    found_when="A line writes an infinity as a mask does, and no softmax or later mask takes it "
    "out: as with `amax` over a fully masked row, or label smoothing over a masked logit.",
    fix="# After a maximum or logsumexp over a row that may be fully masked:\n"
    "result = result.masked_fill(masked.all(-1), 0)\n"
    "# Before a sum, a mean, a layer or label smoothing, leave the masked entries out.",
    lesson="09_attention",
)
_MASKING = names_of(aten.masked_fill, aten.where, aten.scalar_tensor, aten.full, aten.full_like)
_NOT_TAKEN_OUT = "No later operator takes it out."


class LeakedMask(Check):
    @explains(Arrival)
    def written(self, arrival: Arrival) -> Fault | None:
        call = arrival.call
        if arrival.nan or arrival.tensor is not None:
            return None
        if not (-math.inf in (numbers := call.numbers()) or call.name in _MASKING):
            return None
        value = "-inf" if -math.inf in numbers else "inf"
        cause = f"This line writes {value}, as a mask does. {_NOT_TAKEN_OUT}"
        return call.fault(LEAKED_MASK.name, cause, phase="forward", on_purpose=True)

    @explains(Passage)
    def reduced(self, passage: Passage) -> Fault | None:
        """The first operator that reduces the masked tensor is where it should have gone."""
        call, mask = passage.call, passage.earlier
        if not mask.cause.endswith(_NOT_TAKEN_OUT):
            return None
        kept = f"Then {call.label}, on line {call.site.line}, keeps it in its result."
        return replace(mask, cause=mask.cause.replace(_NOT_TAKEN_OUT, kept))
