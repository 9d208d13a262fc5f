"""A model of which the optimizers hold only a small part, although the rest gets gradients too.

That happens when a layer is replaced or unfrozen after the optimizer was built. A linear probe may
mean it, so this is an observation and a caveat. A model that no optimizer holds at all is not
counted: it may be a teacher, or a part of the loss.
"""

from dataclasses import replace

from torch import Tensor, nn

from ampteach.diagnose.core.check import Check, at_once, when_read
from ampteach.diagnose.core.events import StepEnd
from ampteach.diagnose.core.faults import Fault
from ampteach.diagnose.core.run import Run
from ampteach.diagnose.core.summary import Summary
from ampteach.diagnose.core.tensors import local
from ampteach.diagnose.symptoms.standing_still import STANDING_STILL, checksum

_IF_NOT_MEANT = (
    "# If they should train, build the optimizer after the model's last change, from\n"
    "# model.parameters(). If not, say so with requires_grad_(False), which also saves time."
)


class LeftOut(Check):
    def __init__(self, run: Run) -> None:
        super().__init__(run)
        self._checksums: dict[int, Tensor] = {}  # of each model's largest such weight, by its id
        self._observed: Fault | None = None

    @at_once(StepEnd)
    def measure(self, event: StepEnd) -> None:
        if not event.close:
            return
        held = set(map(id, self.run.optimized()))
        before, self._checksums = self._checksums, {}
        for model in [module for module, name in self.run.locator.names.items() if not name]:
            if found := self._most_of(model, held):
                key, weight, cause = found
                now = self._checksums[key] = checksum(weight)
                if key in before and "left out" not in event.readings.about:
                    # Something other than a watched optimizer may update them.
                    event.readings.add("left out", self.run.meter.values(before[key] == now))
                    event.readings.about["left out"] = cause

    def _most_of(self, model: nn.Module, held: set[int]) -> tuple[int, Tensor, str] | None:
        """The id and the shard of the largest weight that is left out, and a sentence."""
        named = dict(self.run.named_parameters(model))
        trained = sum(p.numel() for p in set(named.values()) if id(p) in held)
        others = {p: n for n, p in named.items() if id(p) not in held and p.grad is not None}
        left_out = sum(p.numel() for p in others)
        if not left_out > trained > 0:
            return None
        largest = max(others, key=Tensor.numel)
        cause = (
            f"{left_out:,} of the {left_out + trained:,} trainable elements of "
            f"{type(model).__name__} get gradients, but no watched optimizer holds them. "
            f"{others[largest]} is among them, and has not changed."
        )
        return None if (shard := local(largest)) is None else (id(largest), shard, cause)

    @when_read(StepEnd)
    def judge(self, event: StepEnd) -> None:
        if event.close and not event.skipped:
            cause = any(event.readings["left out"]) and event.readings.about["left out"]
            self._observed = event.fault(STANDING_STILL.name, cause, "optimizer") if cause else None

    def sum_up(self, summary: Summary) -> None:
        if fault := self._observed:
            summary.caveats.append(fault.cause)
            summary.observations.append(replace(fault, fix=_IF_NOT_MEANT, may_be_precision=False))
