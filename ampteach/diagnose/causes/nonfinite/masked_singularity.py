"""A non-finite value that a mask keeps out of the loss, but not out of the gradient."""

from dataclasses import replace

from torch import Tensor

from ampteach.diagnose.core.faults import Fault, Kind
from ampteach.diagnose.core.loop.check import Check, explains, when_read
from ampteach.diagnose.core.loop.events import Backward
from ampteach.diagnose.core.loop.questions import Birth, Comeback
from ampteach.diagnose.core.tensors import all_finite

MASKED_SINGULARITY = Kind(
    "masked_singularity",
    heading="The loss is finite, but the backward pass multiplies 0 by an inf or a NaN",
    found_when="A mask keeps a non-finite value or derivative out of the loss, but the backward "
    "pass computes 0 * inf, which is NaN.",
    fix="safe = torch.where(mask, x, 1.0)  # mask the input too\n"
    "y = torch.where(mask, f(safe), 0.0)",
    lesson="07_your_own_model",
)


class MaskedSingularity(Check):
    _loss_is_finite = True  # and so are the gradients that the loop has passed to backward()

    @when_read(Backward)
    def see_loss(self, event: Backward) -> None:
        self._loss_is_finite = all_finite(event.readings["losses"])
        self._loss_is_finite &= self.run.origin(event.seeds) is None

    @explains(Birth)
    def infinite_derivative(self, birth: Birth) -> Fault | None:
        call = birth.call
        if call.phase != "backward" or call.name != "div" or not isinstance(call.args[0], Tensor):
            return None
        if call.gone(birth.result) or birth.result.isinf().any():
            return None
        cause = (
            "The derivative of this line is infinite where a divisor, or the input of a root or a "
            "logarithm, is 0. The incoming gradient is 0 there, as it is behind a mask or a "
            "weight of 0. The backward pass multiplies the two, and 0 * inf is NaN."
        )
        fix = (
            f"{MASKED_SINGULARITY.fix}\n"
            "# Without a mask, keep that input away from 0: x.clamp(min=1e-6), or (x + "
            "1e-6).sqrt()"
        )
        return call.fault(MASKED_SINGULARITY.name, " ".join([cause, *birth.remarks]), fix=fix)

    @explains(Comeback)
    def infinite_value(self, comeback: Comeback) -> Fault | None:
        fault = comeback.earlier
        if not MASKED_SINGULARITY.may_replace(fault) or not self._loss_is_finite:
            return None
        cause = (
            f"{fault.cause} A mask or a saturating function keeps it out of the loss, but the "
            "backward pass multiplies it by 0, which gives NaN."
        )
        return replace(fault, kind=MASKED_SINGULARITY.name, cause=cause, phase="backward", fix=None)
