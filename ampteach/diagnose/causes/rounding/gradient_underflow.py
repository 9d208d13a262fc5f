"""Gradients that fp16 rounds to zero, where that costs weights their gradient."""

import math
from collections.abc import Iterator
from dataclasses import replace

import torch

from ampteach.diagnose.core.faults import Fault, Kind
from ampteach.diagnose.core.loop.check import Check, when_read
from ampteach.diagnose.core.loop.events import Operation, StepEnd
from ampteach.diagnose.core.loop.run import Run
from ampteach.diagnose.core.tensors import widened

GRADIENT_UNDERFLOW = Kind(
    "gradient_underflow",
    heading="Gradients underflow to zero",
    found_when="fp16 underflow loses more than 25% of a gradient that the weights depend on, and "
    "a higher loss scale would keep it.",
    fix="scaler = torch.amp.GradScaler(device.type)  # once, before the loop\n"
    "scaler.scale(loss).backward()\nscaler.step(optimizer)\nscaler.update()\n"
    "# If you have a scaler already, raise its init_scale, or use bf16.",
    lesson="01_floats_and_scaling",
    fix_under={
        "trainer": "TrainingArguments(..., bf16=True)  # or fp16=True with fp32 weights: it scales",
        "lightning": 'Trainer(..., precision="bf16-mixed")  # or "16-mixed", which scales the loss',
        "accelerate": 'Accelerator(mixed_precision="bf16")  # or "fp16" with accelerator.backward',
    },
)
FP16 = torch.finfo(torch.float16)
NEARLY_LOST = 2.0**-19  # fp16 has at most five bits left
LOST_SHARE = 0.25
MUCH_LARGER = 1000  # a later loss replaces the first as the suspect if it is this much larger
LEAST_ROOM = 256  # by which the scale could be raised


class GradientUnderflow(Check):
    def __init__(self, run: Run) -> None:
        super().__init__(run)
        self._first: Fault | None = None  # from an earlier step, and waiting to be seen again
        self._forget()

    def _forget(self) -> None:
        self._suspect: Fault | None = None
        self._lost = self._largest = self._largest_cast = 0.0

    def wants_sampled_step(self) -> bool:
        return self._first is not None

    @when_read(
        Operation,
        operators=lambda operator: not operator.harmless,
        calls=lambda call: call.phase == "backward" and call.results[0].dtype == torch.float16,
    )
    def see(self, operation: Operation) -> None:
        call, peak = operation.call, operation.peak
        if not math.isfinite(peak):
            return
        self._largest = max(self._largest, peak)
        if call.name == "_to_copy":  # where a gradient enters fp16
            self._largest_cast = max(self._largest_cast, peak)
        if peak >= NEARLY_LOST or call.gone(call.results[0]) or (wide := call.replay()) is None:
            return
        exact, rounded = widened(wide, torch.float64), widened(call.results[0], torch.float64)
        error, lost = ((rounded - exact).norm() / exact.norm()).item(), exact.abs().max().item()
        if error > LOST_SHARE and lost > MUCH_LARGER * self._lost:
            cause = (
                f"In fp32, the largest element of this gradient is {lost:.1e}. The smallest "
                f"positive fp16 number is 6e-08, so {error:.0%} of the gradient is lost to "
                "underflow. The loss scale is missing or too low."
            )
            self._suspect, self._lost = call.fault(GRADIENT_UNDERFLOW.name, cause), lost

    @when_read(StepEnd)
    def judge(self, event: StepEnd) -> Iterator[Fault]:
        """A saturated or side branch may underflow without harm."""
        if not event.sampled or event.skipped or event.ruined:
            return
        suspect, everywhere = self._suspect, self._largest_cast < NEARLY_LOST
        room = FP16.max / self._largest if self._largest else math.inf
        curable = room > LEAST_ROOM and self._lost * room > FP16.smallest_normal
        self._forget()
        if not (suspect and curable and (everywhere or _has_zero_matrix(event))):
            self._first = None
        elif self._first is None:
            self._first = suspect
        else:
            yield replace(self._first, reached="the weights' gradients")
            self._first = None


def _has_zero_matrix(event: StepEnd) -> bool:
    return any(g.ndim > 1 and not g.any() for g in event.optimizer.gradients())
