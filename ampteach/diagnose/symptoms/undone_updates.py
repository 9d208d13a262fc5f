"""Updates that the loop takes back, as by loading a saved state after every step.

Each sampled update takes checksums of its optimizer's weights, before and after. If it has changed
them, and the next sampled update begins from the earlier ones again, the updates in between are
undone. Adapting a model to one example at a time does that on purpose, so this is an observation.
It is a caveat too, since such a run has not trained its model.
"""

from dataclasses import dataclass, replace
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from ampteach.diagnose.core.faults import Fault
from ampteach.diagnose.core.loop.check import Check, at_once, when_read
from ampteach.diagnose.core.loop.events import StepEnd, Update
from ampteach.diagnose.core.loop.optimizers import OptimizerRecord
from ampteach.diagnose.core.loop.run import Run
from ampteach.diagnose.core.loop.summary import Summary
from ampteach.diagnose.symptoms.standing_still import STANDING_STILL, UPDATES, checksum

_IF_NOT_MEANT = "# If that is not meant, look for a load_state_dict() or a copy into the weights."


@dataclass
class _Samples:
    """Of one optimizer."""

    checksums: Tensor | None = None  # before the latest sampled update
    earlier: int = 0  # the updates that had been applied by then
    changed: bool = False  # whether that update changed the weights
    undone: int = 0
    confirming: bool = False  # the latest were undone, but too few have been to say so
    first: Fault | None = None


class UndoneUpdates(Check):
    def __init__(self, run: Run) -> None:
        super().__init__(run)
        self._samples: WeakKeyDictionary[OptimizerRecord, _Samples] = WeakKeyDictionary()
        self._latest = _Samples()  # of the last optimizer with undone updates, which it outlives

    def wants_sampled_step(self) -> bool:
        return any(samples.confirming for samples in self._samples.values())

    @at_once(Update)
    @at_once(StepEnd)
    def measure(self, event: Update | StepEnd) -> None:
        if not event.sampled or not (weights := event.optimizer.weights()):
            return
        samples = self._samples.setdefault(event.optimizer, _Samples())
        before, now = (
            samples.checksums,
            torch.stack([checksum(w).to(weights[0].device) for w in weights]),
        )
        if before is not None and (before.shape, before.device) == (now.shape, now.device):
            event.readings.add("same weights", self.run.meter.values((before == now).all()))
        if isinstance(event, Update):
            samples.checksums = now

    @when_read(StepEnd)
    def see_change(self, event: StepEnd) -> None:
        if event.sampled and not event.skipped and (samples := self._samples.get(event.optimizer)):
            samples.changed = event.readings["same weights"] == [False]

    @when_read(Update)
    def count(self, event: Update) -> None:
        if not (event.sampled and (samples := self._samples.get(event.optimizer))):
            return
        undone = samples.changed and any(event.readings["same weights"])
        if undone:
            samples.undone += event.optimizer.applied - samples.earlier
            fault = event.fault(STANDING_STILL.name, phase="optimizer", may_be_precision=False)
            samples.first, self._latest = samples.first or fault, samples
        samples.confirming = undone and samples.undone < UPDATES
        samples.earlier = event.optimizer.applied

    def sum_up(self, summary: Summary) -> None:
        undone, total, first = self._latest.undone, self._latest.earlier, self._latest.first
        if first and undone >= UPDATES and 2 * undone > total:
            cause = (
                f"{undone} of an optimizer's first {total} updates had no lasting effect: the "
                "weights changed, and were then put back exactly as they had been."
            )
            summary.caveats.append(cause)
            summary.observations.append(replace(first, cause=cause, fix=_IF_NOT_MEANT))
