"""Weights that get gradients and are in no optimizer, if they outnumber those that are trained.

That happens when a layer is replaced or unfrozen after the optimizer was built, or when one of two
optimizers is never stepped. A linear probe may mean it, so this is an observation and a caveat. A
model that no optimizer holds at all counts only if the loop clears its gradients: any other may be
a teacher, or a part of the loss.
"""

from dataclasses import replace

from torch import Tensor, nn

from ampteach.diagnose.core.faults import Fault
from ampteach.diagnose.core.loop.check import Check, at_once, when_read
from ampteach.diagnose.core.loop.events import Backward, StepEnd
from ampteach.diagnose.core.loop.run import Run
from ampteach.diagnose.core.loop.summary import Summary
from ampteach.diagnose.core.tensors import local
from ampteach.diagnose.symptoms.standing_still import STANDING_STILL, checksum

_IF_NOT_MEANT = (
    "# If they should train, build their optimizer after the model's last change, and step it.\n"
    "# If not, say so with requires_grad_(False), which also saves time."
)


class LeftOut(Check):
    def __init__(self, run: Run) -> None:
        super().__init__(run)
        self._cleared: set[int] = set()  # the ids of the weights that began a step without .grad
        self._largest: tuple[int, Tensor] | None = None  # its id, and its latest checksum
        self._tick = -1
        self._observed: Fault | None = None

    @at_once(Backward)
    def see_cleared(self, event: Backward) -> None:
        if event.sampled and not event.when.micro_batch:
            self._cleared = {id(p) for _, p in self.run.named_parameters() if p.grad is None}

    def _sort_weights(self) -> tuple[set[nn.Parameter], dict[nn.Parameter, str]]:
        """The models' weights that an optimizer holds, and those left out, with their names."""
        held, trained, left_out = set(map(id, self.run.optimized())), set(), {}
        for model in self.run.models():
            named = list(self.run.named_parameters(model))
            trained |= (own := {p for _, p in named if id(p) in held})
            for name, p in named:
                if id(p) not in held and p.grad is not None and (own or id(p) in self._cleared):
                    left_out[p] = f"{type(model).__name__}'s {name}"
        return trained, left_out

    @at_once(StepEnd)
    def measure(self, event: StepEnd) -> None:
        if not event.sampled or event.when.tick == self._tick:  # once, with several optimizers
            return
        self._tick, event.readings.about["left out"] = event.when.tick, None
        trained, left_out = self._sort_weights()
        inside, outside = (sum(p.numel() for p in weights) for weights in (trained, left_out))
        before, self._largest = self._largest, None
        if (
            outside <= inside
            or (shard := local(largest := max(left_out, key=Tensor.numel))) is None
        ):
            return
        self._largest = id(largest), checksum(shard)
        if before and before[0] == id(largest):  # the loop may update it in another way
            event.readings.add("left out", self.run.meter.values(before[1] == self._largest[1]))
            event.readings.about["left out"] = (
                f"{outside:,} of {outside + inside:,} trainable elements get gradients, but are in "
                f"no optimizer that was seen. {left_out[largest]} is among them, and stands still."
            )

    @when_read(StepEnd)
    def judge(self, event: StepEnd) -> None:
        if "left out" in event.readings.about and not event.skipped:
            cause = any(event.readings["left out"]) and event.readings.about["left out"]
            self._observed = event.fault(STANDING_STILL.name, cause, "optimizer") if cause else None

    def sum_up(self, summary: Summary) -> None:
        if fault := self._observed:
            summary.caveats += [] if summary.caveats else [fault.cause]
            summary.observations.append(replace(fault, fix=_IF_NOT_MEANT, may_be_precision=False))
