"""A loop that stops on an overflow which the scaler would have handled."""

from ampteach.diagnose.causes.refusals import SCALER_MISUSE
from ampteach.diagnose.core.faults import GRADIENTS, Damage, Fault
from ampteach.diagnose.core.loop.check import Check, explains, when_read
from ampteach.diagnose.core.loop.events import Backward
from ampteach.diagnose.core.sites import Site

_FIX = (
    "scaler.unscale_(optimizer)\n"
    "torch.nn.utils.clip_grad_norm_(model.parameters(), max_norm)  # no error_if_nonfinite\n"
    "scaler.step(optimizer)  # always: it skips non-finite gradients, so do not test them first\n"
    "scaler.update()  # always: it lowers the scale after a skip"
)


class NormalOverflow(Check):
    _scale, _site = 1.0, Site()  # of the latest backward pass

    @when_read(Backward)
    def see_scale(self, event: Backward) -> None:
        self._scale, self._site = max(event.readings["scale"], default=1), event.site

    @explains(Damage)
    def stopped_on(self, damage: Damage) -> Fault | None:
        origin, scale = damage.origin, self._scale
        stopped = damage.reached in (GRADIENTS, "an exception")
        if not (stopped and origin and origin.scale_may_cure and 0 < origin.excess < scale):
            return None
        cause = (
            f"The loop stops on a gradient that overflows at the loss scale of {scale:.0f}, and "
            f"would fit below {scale / origin.excess:.0f}. That is how a scaler finds its scale: "
            "it would have skipped this step, and lowered the scale."
        )
        return Fault(SCALER_MISUSE.name, origin.when, "loop", self._site, cause, fix=_FIX)
