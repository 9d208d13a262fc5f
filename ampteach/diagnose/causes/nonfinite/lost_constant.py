"""A constant, usually a mask's, that its dtype cannot hold."""

import math
from collections.abc import Iterator

import torch

from ampteach.diagnose.core.calls import Call
from ampteach.diagnose.core.faults import Fault, Kind
from ampteach.diagnose.core.loop.check import Check, at_once, explains
from ampteach.diagnose.core.loop.events import End, OperatorFailed
from ampteach.diagnose.core.loop.questions import Birth, Worsening
from ampteach.diagnose.core.loop.run import Stage
from ampteach.diagnose.core.operators import aten, names_of
from ampteach.diagnose.core.sites import where_raised
from ampteach.diagnose.core.tensors import NAMES, readable
from ampteach.diagnose.experiment.rerun import causes
from ampteach.diagnose.experiment.rerun.witness import given_to

LOST_CONSTANT = Kind(
    "lost_constant",
    heading="A constant does not fit its dtype",
    found_when="A constant, such as a mask's `-1e9`, is too large for its dtype and becomes "
    "infinite.",
    fix="# If the constant is not a mask value, compute this line in fp32. For a mask:\n"
    + causes.NO_FULLY_MASKED_ROW,
    lesson="09_attention",
)
SMALL_SCORES = 1e-3  # of a mask's value, to which they may have been added
_CASTS = names_of(aten._to_copy, aten.copy)


class LostConstant(Check):
    @explains(Birth)
    @explains(Worsening)
    def explain(self, birth: Birth) -> Fault | None:
        call, dtype = birth.call, birth.result.dtype
        limit = torch.finfo(dtype).max
        if call.phase == "backward" or not birth.out_of_range:
            return None
        find = self._cast_constant if call.name in _CASTS else _oversized_operand
        if not (constant := find(call, limit)):
            return None
        cause = (
            f"The constant {constant:g} is beyond the range of {NAMES[dtype]}, whose largest "
            f"number is {limit:.5g}, so it becomes infinite. If it is a mask value, softmax then "
            "gives NaN for every fully masked row."
        )
        return call.fault(LOST_CONSTANT.name, cause, phase="forward")

    def _cast_constant(self, call: Call, limit: float) -> float | None:
        """One that an earlier line has written, or that stands several times or alone in a mask."""
        source = call.args[call.name == "copy"]
        if not readable(source) or call.gone(source):
            return None
        earlier = self.run.recent.leading_to(call, source)
        constants = [v for one in earlier for v in one.operands() if isinstance(v, int | float)]
        for tensor in filter(readable, [source, *given_to(earlier)]):
            values, counts = tensor[tensor < -limit].unique(return_counts=True)
            among_zeros = tensor.count_nonzero() == 1 < tensor.numel()
            constants += values[(counts > 1) | (among_zeros)].tolist()
        lost = source[source.isfinite() & (source.abs() > limit)]
        masks = (constant for constant in constants if constant < -limit and len(lost))
        return next(
            (mask for mask in masks if ((lost / mask - 1).abs() < SMALL_SCORES).all()), None
        )

    @at_once(OperatorFailed)
    @at_once(End)
    def refused(self, event: OperatorFailed | End) -> Iterator[Fault]:
        if event.error and "without overflow" in str(event.error):
            cause = f"A constant is beyond the range of its tensor's dtype: {event.error}."
            if isinstance(event, OperatorFailed):
                site = event.site
                yield Fault(LOST_CONSTANT.name, event.when, "forward", site, cause, event.name)
            elif self.run.stage is Stage.MONITORING:
                site = where_raised(event.error)
                yield Fault(LOST_CONSTANT.name, event.when, "forward", site, cause)


def _oversized_operand(call: Call, limit: float) -> float | None:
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
