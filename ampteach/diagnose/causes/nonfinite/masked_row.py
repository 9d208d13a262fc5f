"""Softmax over a row that a mask hides entirely."""

from ampteach.diagnose.core.faults import Fault, Kind
from ampteach.diagnose.core.loop.check import Check, explains
from ampteach.diagnose.core.loop.questions import Worsening
from ampteach.diagnose.experiment.rerun import causes

MASKED_ROW = Kind(
    "masked_row",
    heading="Softmax gets a fully masked row",
    found_when="Softmax gets a fully masked row, in which every entry is `-inf`.",
    fix=f"{causes.NO_FULLY_MASKED_ROW}\n"
    "# That gives such a row weights of 0. To sample from it, leave one entry unmasked instead.",
    lesson="09_attention",
)


class MaskedRow(Check):
    @explains(Worsening)
    def explain(self, birth: Worsening) -> Fault | None:
        name = birth.call.name
        softmax = any(part in name for part in ("softmax", "attention", "logsumexp", "transformer"))
        if not (softmax and birth.nan and birth.earlier.on_purpose):
            return None
        cause = (
            "A row is fully masked: every entry is -inf, so softmax divides 0 by 0. This happens "
            "in every precision."
        )
        return birth.call.fault(MASKED_ROW.name, cause)
