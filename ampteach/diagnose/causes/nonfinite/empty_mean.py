"""0 / 0 from a mean with nothing to average."""

import torch
from torch import Tensor

from ampteach.diagnose.core.calls import Call
from ampteach.diagnose.core.check import Check, explains
from ampteach.diagnose.core.events import Birth
from ampteach.diagnose.core.faults import Fault, Kind

EMPTY_MEAN = Kind(
    "empty_mean",
    heading="A mean is taken over zero elements",
    found_when="A mean is 0 / 0, because the tensor is empty or every label is ignored.",
    fix="loss = ampteach.fixes.global_masked_mean(losses, mask)  # losses with reduction='none'\n"
    "# or divide by count.clamp(min=1)",
    lesson="06_syncbn_ddp",
    fix_under={
        "trainer": "# If a truncated example has lost all its labels, drop it from the data:\n"
        'dataset = dataset.filter(lambda row: any(label != -100 for label in row["labels"][1:]))\n'
        "# In a loss of your own, divide by count.clamp(min=1)."
    },
)


class EmptyMean(Check):
    @explains(Birth)
    def explain(self, birth: Birth) -> Fault | None:
        if birth.call.phase == "backward" or not _is_empty_mean(birth.call, birth.nan):
            return None
        cause = (
            "This is a mean over no elements, 0 / 0: every label is ignored or masked, or the "
            "selection is empty."
        )
        return birth.call.fault(EMPTY_MEAN.name, " ".join([cause, *birth.remarks]))


def _is_empty_mean(call: Call, nan: bool) -> bool:
    if call.name in ("nll_loss_forward", "nll_loss2d_forward"):
        return nan and call.results[0].numel() == 1
    if any(isinstance(v, Tensor) and v.numel() == 0 for v in call.operands()):
        return True
    if call.name != "div" or not nan or any(map(call.overwritten, call.inputs())):
        return False
    total, count = (torch.as_tensor(value) for value in call.args[:2])
    if total.ndim == 0 or not count.is_floating_point():
        return bool((count == 0).any())
    return bool((count == count.round()).all() and (count > 0).any() and (count == 0).any())
