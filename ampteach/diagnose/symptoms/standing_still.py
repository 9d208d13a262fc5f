"""Weights that the updates do not change.

Each trainable weight gets an exact checksum before its first update. On sampled steps that is
taken again, until it has changed once, so a model that trains is soon left alone. No change at all
is a finding, unless the model has nothing left to learn. So are steps of optimizers that get no
gradient from the backward passes between them. Some weights at rest are an observation, and most
are a caveat. A weight whose gradient is always 0 is at rest too, although weight decay changes it.
Until an optimizer steps, the update may be by hand, so every tenth backward pass takes checksums.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from ampteach.diagnose.core.faults import Fault, Kind, Retraction, Verdict
from ampteach.diagnose.core.loop.check import Check, at_once, when_read
from ampteach.diagnose.core.loop.events import Backward, End, Event, StepEnd, Update
from ampteach.diagnose.core.loop.run import Run
from ampteach.diagnose.core.loop.summary import Summary
from ampteach.diagnose.core.tensors import local

STANDING_STILL = Kind(
    "standing_still",
    heading="The model does not change",
    observed_heading="Some or all weights are at rest",
    found_when="No weight has changed after 10 applied updates, or the optimizers get no gradient "
    "from 10 backward passes in a row. It is an observation if only some weights are at rest or in "
    "no optimizer, if the loop undoes its updates, if the model is at a minimum of its loss, "
    "during a warm-up, or if the learning rate is below 0.01% of its highest value for most of the "
    "run.",
    fix="# Fix any finding above first. Then check that the learning rate is above 0, and that\n"
    "# the loop calls backward(), step() and zero_grad() in this order. If the model or a layer\n"
    "# was replaced after the optimizer was built, build it again, with all of its settings:\n"
    "optimizer = type(optimizer)(model.parameters(), lr=optimizer.defaults['lr'])",
    lesson="07_your_own_model",
    only_once=True,
    running_count=True,
)
UPDATES = 10
NOTABLE_SHARE = 0.01  # of the elements; a bias that cancels out of the loss is less
_IF_AT_REST = "# If these weights should train, check their gradients and their learning rate."
_INTEGERS = {2: torch.int16, 4: torch.int32, 8: torch.int64}  # by the bytes of an element


@dataclass(eq=False)
class _Weight:
    name: str | None  # None if it is no part of a known model
    size: int
    checksum: Tensor
    since: int  # applied updates
    optimized: bool = False
    moved: bool = False
    pushed: bool | None = None  # whether a gradient was not 0; None until one has been read


def checksum(weight: Tensor) -> Tensor:
    """The sum of its bit patterns, which wraps around. A norm would round small changes away."""
    integers = _INTEGERS[weight.element_size()]
    return weight.detach().view(integers).sum(dtype=integers)


class StandingStill(Check):
    def __init__(self, run: Run) -> None:
        super().__init__(run)
        # By id: torch refuses to convert some models whose parameters have a weak reference.
        self._weights: dict[int, _Weight] = {}
        self._listed_at = self._gradient_at = -1  # a tick, and a count of backward passes
        self._any_moved = self._model_moved = False
        self._full_updates = 0  # applied, and not while the rate may be far from its peak
        self._has_rate = False  # above 0
        self._off_peak = False  # a schedule is under way, and its highest rate has not been seen
        self._updates_seen = self._passes_seen = 0  # before the latest checksums
        self._idle = 0  # backward passes in a row that gave no optimizer a gradient
        self._idle_since = run.now
        self._first: Fault | None = None  # where and when the updates began
        self._reported: Fault | None = None
        self._at_rest: Fault | None = None
        self._resting_share = 0.0

    def wants_sampled_step(self) -> bool:
        return bool(self._first) and not self._any_moved and self._full_updates < UPDATES

    def _parameters(self) -> dict[int, tuple[Tensor, str | None]]:
        unnamed = {id(p): (p, None) for p in self.run.optimized()}
        return {**unnamed, **{id(p): (p, name) for name, p in self.run.named_parameters()}}

    def _list_weights(self) -> None:
        known, self._weights = self._weights, {}
        for key, (parameter, name) in self._parameters().items():
            if key in known:
                self._weights[key] = known[key]
            elif parameter.requires_grad and (weight := local(parameter)) is not None:
                size, since = weight.numel(), self.run.applied
                self._weights[key] = _Weight(name, size, checksum(weight), since)

    @at_once(Update)
    def see_weights(self, event: Update) -> None:
        parameters = event.optimizer.parameters()
        self._first = self._first or event.fault(STANDING_STILL.name, phase="optimizer")
        if event.optimizer.is_stock and all(p.grad is None for p in parameters):
            self._idle_since = self._idle_since if self._idle else event.when
            self._idle += event.when.backward_passes > max(self._gradient_at, 0)
        else:
            self._idle = 0
        self._gradient_at = event.when.backward_passes
        if not (event.sampled or self._resting_share > 1 / 2):
            return
        unlisted = any(p.requires_grad and id(p) not in self._weights for p in parameters)
        if unlisted or (event.sampled and self._listed_at != event.when.tick):
            self._listed_at = event.when.tick
            self._list_weights()
        own = [self._weights.get(id(p)) for p in parameters if p.requires_grad]
        for weight in filter(None, own):
            weight.optimized = True
        if not own or None in own:  # what cannot be read, such as a complex weight, may change
            self._any_moved = self._model_moved = True
        pairs = ((self._weights.get(id(p)), local(p.grad)) for p in parameters)
        unpushed = {w: g for w, g in pairs if w and not w.pushed and g is not None}
        event.readings.add("pushes", self.run.meter.norms(list(unpushed.values())))
        event.readings.about["pushes"] = list(unpushed)

    @when_read(Update)
    def see_gradients(self, event: Update) -> None:
        weights = event.readings.about.get("pushes", ())
        for weight, peak in zip(weights, event.readings["pushes"], strict=True):
            weight.pushed = weight.pushed or (peak > 0 if math.isfinite(peak) else weight.pushed)

    @at_once(Backward)
    @at_once(StepEnd)
    @at_once(End)
    def measure(self, event: Event) -> None:
        if isinstance(event, Backward):
            if self.run.attempted or self._any_moved or event.when.backward_passes % UPDATES:
                return
            self._list_weights()
        elif isinstance(event, StepEnd) and not event.sampled:
            return
        measured = event.readings.about["moved"] = []
        if isinstance(event, StepEnd) and self._model_moved:
            parameters = event.optimizer.parameters()
        else:
            parameters = [parameter for parameter, _ in self._parameters().values()]
        for parameter in parameters:
            record = self._weights.get(id(parameter))
            if record and not record.moved and (weight := local(parameter)) is not None:
                moved = checksum(weight) != record.checksum.to(weight.device)
                event.readings.add("moved", self.run.meter.values(moved))
                measured.append(record)

    @when_read(Backward)
    @when_read(StepEnd)
    @when_read(End)
    def judge(self, event: Event) -> Iterator[Verdict]:
        readings, applied = event.readings, self.run.applied
        if isinstance(event, StepEnd):
            rates = event.optimizer.rates
            applied += not event.skipped
            self._full_updates += not (event.skipped or event.rate == 0 or rates.peak_unseen)
            self._off_peak = rates.peak_unseen and (rates.has_changed or rates.resumed)
            self._has_rate |= event.rate != 0
        measured = readings.about.get("moved", ())
        for record, moved in zip(measured, readings["moved"], strict=True):
            record.moved |= bool(moved)
            self._any_moved |= record.moved
            self._model_moved |= record.moved and record.name is not None
        if measured:
            self._updates_seen, self._passes_seen = applied, event.when.backward_passes
        if self._first is None or isinstance(event, Backward):
            return
        ended = isinstance(event, End)
        all_count = ended and not self._off_peak
        enough = (self._updates_seen if all_count else self._full_updates) >= UPDATES
        # Gradients of 0 may yet come back, as when a policy has had no reward so far.
        waits = not ended and {w.pushed for w in self._weights.values()} - {None} == {False}
        stands_still = enough and not waits and not (self._any_moved or self.run.at_minimum)
        if self._idle >= UPDATES:
            cause = (
                f"On {self._idle} steps in a row, no weight in the optimizer had a gradient, "
                "although backward() had run. The loss does not depend on the weights that the "
                "optimizer holds, or their gradients are cleared before the step."
            )
            self._reported = replace(self._first, when=self._idle_since, cause=cause)
            yield self._reported
        elif (measured or ended) and stands_still:
            cause = f"After {self._updates_seen} updates, no trainable weight had changed at all."
            if not self.run.now.backward_passes:
                cause += " No call of backward() was seen."
            if not self._has_rate:
                cause += " The learning rate was 0 on all of them."
            self._reported = replace(self._first, cause=cause)
            yield self._reported
        elif self._reported and (self._any_moved or self.run.at_minimum):
            yield Retraction(self._reported)
            self._reported = None
        # At the end the model may be gone, and then it is not known what else has moved.
        all_moved = ended and all(w.moved for w in self._weights.values() if w.optimized)
        if measured or (event.sampled and not ended) or all_moved:
            self._at_rest = self._describe_rest(self._first, applied)

    def _describe_rest(self, first: Fault, applied: int) -> Fault | None:
        judged = [w for w in self._weights.values() if w.optimized and applied - w.since >= UPDATES]
        resting = [weight for weight in judged if not weight.moved or weight.pushed is False]
        share = sum(weight.size for weight in resting) / max(1, sum(w.size for w in judged))
        self._resting_share = share
        if share < NOTABLE_SHARE:
            return None
        how = f"did not change at all in the first {applied} updates"
        if any(weight.moved for weight in resting):
            how = f"had no gradient but 0 on the sampled ones of the first {applied} updates"
            how += ", or did not change" * any(weight.pushed for weight in resting)
        cause = (
            f"{len(resting)} of the {len(judged)} trainable weight tensors in the optimizers "
            f"{how}. They hold {share:.0%} of the elements."
        )
        cause += next((f" One of them is {weight.name}." for weight in resting if weight.name), "")
        return replace(first, cause=cause, fix=_IF_AT_REST)

    def sum_up(self, summary: Summary) -> None:
        run = self.run
        if self._at_rest:
            summary.observations.append(self._at_rest)
        if run.at_minimum and not self._any_moved:
            summary.caveats.append(
                "No weight has changed, because every gradient was 0. The loss is lower than with "
                "untrained weights, so the model may have nothing left to learn from this data."
            )
        elif self._updates_seen and not self._any_moved:
            summary.caveats.append(
                "No weight has changed. The run is too short to tell whether that would go on; "
                "watch more steps."
            )
        elif self._any_moved and not self._model_moved:
            if any(weight.name is not None for weight in self._weights.values()):
                summary.caveats.append(
                    "The model's weights have not changed: the optimizer updates other tensors."
                )
        elif run.optimizers and run.now.backward_passes and not run.attempted:
            summary.caveats.append("backward() has run, but no step of the optimizer was seen.")
        elif self._passes_seen >= UPDATES and not (run.attempted or self._any_moved):
            summary.caveats.append(
                f"After {self._passes_seen} backward passes, no optimizer had stepped and no "
                "weight of the model had changed."
            )
        elif self._resting_share > 1 / 2:
            summary.caveats.append(
                f"{self._resting_share:.0%} of the optimizers' weights were not seen to learn."
            )
