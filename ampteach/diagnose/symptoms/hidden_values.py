"""A tensor on the way to the loss that is nearly all NaN or inf, while the loss is finite.

The loop hides it: with `nan_to_num`, by keeping the finite entries, or by a comparison, which is
false for NaN. What is left to learn from is then next to nothing. Sound code may compute such a
tensor and use little of it, so this is an observation, and a caveat if it is so on most steps.
"""

import math
from dataclasses import replace

from ampteach.diagnose.core.faults import Fault
from ampteach.diagnose.core.loop.check import Check, when_read
from ampteach.diagnose.core.loop.events import Backward
from ampteach.diagnose.core.loop.run import Run, Stage
from ampteach.diagnose.core.loop.summary import Summary
from ampteach.diagnose.core.tape import stretch
from ampteach.diagnose.core.tensors import has_memory

NEARLY_ALL = 0.9
FEWEST_PASSES = 3


class HiddenValues(Check):
    def __init__(self, run: Run) -> None:
        super().__init__(run)
        self._sampled = self._spoiled = 0  # backward passes
        self._origin: Fault | None = None

    @when_read(Backward)
    def look(self, event: Backward) -> None:
        run = self.run
        if not (event.sampled and run.stage is Stage.TRACING and math.isfinite(event.loss)):
            return
        self._sampled += 1
        if run.origin([result for call in run.recent.calls for result in call.results]) is None:
            return
        for call in stretch(run.recent.calls, event.losses):
            for result in filter(has_memory, call.results):
                origin = run.origin([result]) if result.numel() > 1 else None
                made = origin and not (origin.on_purpose or origin.is_in_the_data)
                if made and (result < math.inf).float().mean() < 1 - NEARLY_ALL:
                    self._spoiled, self._origin = self._spoiled + 1, self._origin or origin
                    return

    def sum_up(self, summary: Summary) -> None:
        if self._origin and self._spoiled >= FEWEST_PASSES and 2 * self._spoiled > self._sampled:
            count = (
                f"On {self._spoiled} of {self._sampled} sampled passes, a tensor that leads to the "
                f"loss was over {NEARLY_ALL:.0%} NaN or inf, and the loop hid that."
            )
            summary.caveats.append(count)
            summary.observations.append(
                replace(self._origin, cause=f"{self._origin.cause} {count}")
            )
