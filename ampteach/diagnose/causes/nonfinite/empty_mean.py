"""0 / 0 from a mean with nothing to average.

A division by hand is a mean only if the recent calls show a sum that is divided by a count.
"""

import torch
from torch import Tensor

from ampteach.diagnose.core.calls import Call
from ampteach.diagnose.core.faults import Fault, Kind
from ampteach.diagnose.core.loop.check import Check, explains
from ampteach.diagnose.core.loop.questions import Birth
from ampteach.diagnose.core.operators import PRODUCTS, aten, names_of
from ampteach.diagnose.experiment.rerun.causes import SUMS

EMPTY_MEAN = Kind(
    "empty_mean",
    heading="A mean is taken over zero elements",
    found_when="A mean is 0 / 0, because the tensor is empty or every label is ignored.",
    fix="loss = ampteach.fixes.global_masked_mean(losses, mask)  # losses with reduction='none'\n"
    "# or divide by count.clamp(min=1). If most batches are empty, fix the labels or the mask.",
    lesson="06_syncbn_ddp",
    fix_under={
        "trainer": "# If a truncated example has lost all its labels, drop it from the data:\n"
        'dataset = dataset.filter(lambda row: any(label != -100 for label in row["labels"][1:]))\n'
        "# In a loss of your own, divide by count.clamp(min=1)."
    },
)
_SUMS = SUMS | PRODUCTS | names_of(aten.sum, aten.nansum, aten.dot, aten.bincount)
_PASS_ON = names_of(aten._to_copy, aten.clone, aten.clamp, aten.add)


class EmptyMean(Check):
    @explains(Birth)
    def explain(self, birth: Birth) -> Fault | None:
        if birth.call.phase == "backward" or not self._is_empty_mean(birth.call, birth.nan):
            return None
        cause = (
            "This is a mean over no elements, 0 / 0: every label is ignored or masked, the "
            "selection is empty, or every weight is 0."
        )
        return birth.call.fault(EMPTY_MEAN.name, " ".join([cause, *birth.remarks]))

    def _is_empty_mean(self, call: Call, nan: bool) -> bool:
        if call.name in ("nll_loss_forward", "nll_loss2d_forward"):
            return nan and call.results[0].numel() == 1
        if any(isinstance(v, Tensor) and v.numel() == 0 for v in call.operands()):
            return True
        if call.name != "div" or not nan:
            return False
        total, count = call.args[:2]
        if not isinstance(total, Tensor):
            return False
        if not torch.as_tensor(count).is_floating_point():
            maker = self._maker(call, total)
            return _adds_up(maker) or (maker is None and total.ndim == 0)
        if not isinstance(count, Tensor) or count.requires_grad:
            return False
        return _adds_up(self._maker(call, total)) and _counts(self._maker(call, count))

    def _maker(self, call: Call, operand: Tensor) -> Call | None:
        """The call that has computed an operand. None if that was before the recent calls."""
        earlier = self.run.recent.leading_to(call, operand)
        return next((c for c in reversed(earlier) if c is not call and not _passes_on(c)), None)


def _passes_on(call: Call) -> bool:
    """A sum stays one when it is cast, added to another, or rescaled by a number."""
    return call.name in _PASS_ON or (call.name in ("mul", "div") and len(call.arguments()) == 1)


def _adds_up(maker: Call | None) -> bool:
    """A loss function does so with reduction="sum"."""
    return maker is not None and (maker.name in _SUMS or "reduction" in maker.operator.names)


def _counts(maker: Call | None) -> bool:
    """Whether it adds up a mask. A divisor that was not seen being made may come with the data."""
    if maker is None:
        return True
    terms = (t for t in maker.inputs() if not maker.overwritten(t))
    return _adds_up(maker) and all(((t == 0) | (t == 1)).all() for t in terms)
