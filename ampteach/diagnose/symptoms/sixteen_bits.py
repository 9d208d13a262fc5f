"""Without operators to look at, the weights and autocast tell whether a loop was in 16 bits.

Weights count only while they are used, so a cast for a checkpoint is no 16-bit arithmetic.
"""

import torch
from torch import Tensor, nn

from ampteach.diagnose.core.loop.check import Check, at_once
from ampteach.diagnose.core.loop.events import Event, Forward, StepEnd
from ampteach.diagnose.core.loop.summary import Summary
from ampteach.diagnose.core.tensors import HALF


class SixteenBits(Check):
    @at_once(Forward)
    @at_once(StepEnd)
    def see(self, event: Event) -> None:
        self.run.coverage.saw_work = True
        if event.sampled:
            self._look(HALF, event.model if isinstance(event, Forward) else None)

    def sum_up(self, summary: Summary) -> None:
        self._look(())

    def _look(self, dtypes: tuple[torch.dtype, ...], model: nn.Module | None = None) -> None:
        run, coverage = self.run, self.run.coverage
        traced = run.full and not coverage.missed_operators
        if coverage.saw_half or not coverage.saw_work or traced:
            return
        weights: list[Tensor] = [p for _, p in run.named_parameters(model)]
        if model is None:
            weights += run.optimized()
        coverage.saw_half = any(
            p.dtype in dtypes or run.device_type_of(p) in coverage.half_autocast_devices
            for p in weights
        )
