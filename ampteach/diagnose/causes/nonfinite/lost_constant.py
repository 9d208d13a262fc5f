"""A constant, usually a mask's, that its dtype cannot hold."""

import math
from collections.abc import Iterator

import torch
from torch import Tensor

from ampteach.diagnose.core.calls import Call
from ampteach.diagnose.core.check import Check, at_once, explains
from ampteach.diagnose.core.events import Birth, OperatorFailed, Worsening
from ampteach.diagnose.core.faults import Fault, Kind
from ampteach.diagnose.core.tensors import NAMES
from ampteach.diagnose.experiment.rerun import causes

LOST_CONSTANT = Kind(
    "lost_constant",
    heading="A constant does not fit its dtype",
    found_when="A constant, such as a mask's `-1e9`, is too large for its dtype and becomes "
    "infinite.",
    fix="# If the constant is not a mask value, compute this line in fp32. For a mask:\n"
    + causes.NO_FULLY_MASKED_ROW,
    lesson="09_attention",
)
SAME_CONSTANT = 1.001  # a mask's values differ this little once small scores are added to them


class LostConstant(Check):
    @explains(Birth)
    @explains(Worsening)
    def explain(self, birth: Birth) -> Fault | None:
        call, dtype = birth.call, birth.result.dtype
        limit = torch.finfo(dtype).max
        if call.phase == "backward" or not birth.out_of_range:
            return None
        if not (constant := _oversized_constant(call, dtype, limit)):
            return None
        cause = (
            f"The constant {constant:g} is beyond the range of {NAMES[dtype]}, whose largest "
            f"number is {limit:.5g}, so it becomes infinite. If it is a mask value, softmax then "
            "gives NaN for every fully masked row."
        )
        return call.fault(LOST_CONSTANT.name, cause, phase="forward")

    @at_once(OperatorFailed)
    def refused(self, event: OperatorFailed) -> Iterator[Fault]:
        if "without overflow" in str(event.error):
            cause = f"A constant is beyond the range of its tensor's dtype: {event.error}."
            yield Fault(LOST_CONSTANT.name, event.when, "forward", event.site, cause, event.name)


def _oversized_constant(call: Call, dtype: torch.dtype, limit: float) -> float | None:
    if call.name in ("_to_copy", "copy"):
        source = call.args[0 if call.name == "_to_copy" else 1]
        if isinstance(source, Tensor) and source.dtype != dtype and not call.gone(source):
            values = source[source.abs() > limit].unique()
            if len(values) and values[-1] < 0 and values[0] >= SAME_CONSTANT * values[-1]:
                return float(values[0])
        return None
    uses_constant = call.name in ("add", "sub", "rsub", "where") or _scales_a_mask(call)
    numbers = call.numbers() if uses_constant else []
    return next((number for number in numbers if limit < abs(number) < math.inf), None)


def _scales_a_mask(call: Call) -> bool:
    """A factor is applied in fp32. Unless it meets only 0 and 1, the product is at fault."""
    if call.name != "mul":
        return False
    tensors = [t for t in call.inputs() if t.ndim]
    if any(map(call.overwritten, tensors)):
        return any(number < 0 for number in call.numbers())
    return all(((t == 0) | (t.abs() == 1)).all() for t in tensors)
