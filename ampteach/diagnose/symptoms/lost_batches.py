"""Batches that the loop threw away before backward, as it does after `if not loss.isfinite()`.

A loop may call several models for one batch, or one model many times. So the calls between two
backward passes are cut into rounds, each of which begins with the model that was called first. A
round is lost if it gave a non-finite output or loss, and another round follows it. A backward pass
does not count if a guard has given it another loss, which is not computed from the round's outputs.
The usual number of rounds before a backward pass makes one batch.

The light level does not see a loss that never reaches backward. `unused_passes` counts those.
"""

import math
from collections import Counter
from collections.abc import Iterator
from itertools import takewhile

from ampteach.diagnose.core import _torch_private as private
from ampteach.diagnose.core.faults import Fault, Kind, Verdict
from ampteach.diagnose.core.graph import nodes_behind
from ampteach.diagnose.core.loop.check import Check, at_once, when_read
from ampteach.diagnose.core.loop.events import Backward, End, Event, Forward, Output, Update
from ampteach.diagnose.core.loop.run import Run, Stage
from ampteach.diagnose.core.loop.summary import Summary
from ampteach.diagnose.symptoms.tally import FIND_THE_CAUSE, Tally

LOST_BATCHES = Kind(
    "lost_batches",
    heading="Most batches are thrown away",
    observed_heading="Some forward passes led to no update",
    found_when="More than half of the training batches, or 50 in a row, give a non-finite output "
    "or loss, and the loop goes on to the next batch without a backward pass.",
    fix=FIND_THE_CAUSE,
    lesson="07_your_own_model",
    only_once=True,
    running_count=True,
)


class LostBatches(Check):
    def __init__(self, run: Run) -> None:
        super().__init__(run)
        self._tally = Tally(LOST_BATCHES.name, "batches")
        self._leader: int | None = None  # the id of the first model since the last backward pass
        self._round_began = 0  # after so many forward passes
        self._outputs: set[int] = set()  # the numbers of that round's autograd nodes
        self._lost_loss: Fault | None = None  # behind a non-finite loss of that round
        self._rounds = self._bad_rounds = 0  # since the last backward pass
        self._uncounted = 0  # lost rounds that do not make a whole batch yet
        self._usual: Counter[int] = Counter()  # how often so many rounds made a sound batch
        self._bad: Event | None = None  # what showed that the current round is non-finite
        self._origin: Fault | None = None
        self._training = False  # the mode of the latest pass with gradients
        self._is_training_loop = False

    @at_once(Forward)
    @at_once(End)
    def begin_round(self, event: Forward | End) -> None:
        model = id(event.model) if isinstance(event, Forward) and not event.validation else None
        if isinstance(event, End) or (model and self._leader in (None, model)):
            self.look_for_loss(event)
            event.readings.about |= {"new round": True, "lost loss": self._lost_loss}
            self._leader, self._round_began = model, event.when.forward_passes
            self._lost_loss, self._outputs = None, set()

    @at_once(Output)
    def note_outputs(self, event: Output) -> None:
        nodes = filter(None, (private.base(output).grad_fn for output in event.tensors))
        self._outputs.update(map(private.node_number, nodes))

    @at_once(Backward)
    def end_rounds(self, event: Backward) -> None:
        self.look_for_loss(event)
        replaced = event.losses and not any(loss.grad_fn for loss in event.losses)
        if self._lost_loss and self._outputs and not self.run.origin(event.losses):
            replaced = self._outputs.isdisjoint(
                map(private.node_number, nodes_behind(event.losses))
            )
        if replaced:
            event.readings.about["other loss"] = True
        else:
            self._leader = self._lost_loss = None

    @at_once(Update)
    def look_for_loss(self, event: Event) -> None:
        """Among the latest operators of a round that had no backward pass. A step clears those."""
        if self._leader is None or self.run.stage is not Stage.TRACING:
            return
        latest = reversed(self.run.recent.calls)
        calls = takewhile(lambda call: call.when.forward_passes > self._round_began, latest)
        losses = [t for call in calls for t in call.results if t.requires_grad and t.numel() == 1]
        if (origin := self.run.origin(losses)) and not origin.on_purpose:
            self._lost_loss = origin

    @when_read(Output)
    def see_output(self, event: Output) -> None:
        self._training = event.training if event.grad_enabled else self._training
        if not event.validation and not all(top < math.inf for top in event.readings["outputs"]):
            origin = self.run.origin(event.tensors)
            if not (origin and origin.on_purpose):
                self._bad, self._origin = event.for_later(), origin

    @when_read(Forward)
    @when_read(End)
    def count_round(self, event: Event) -> Iterator[Verdict]:
        about, ended = event.readings.about, isinstance(event, End)
        if "new round" not in about:
            return
        # Until a backward pass has come, a non-finite output is damage in itself.
        self._is_training_loop |= bool(about["lost loss"] and self._training and not self._bad)
        if self._bad or about["lost loss"]:
            self._bad_rounds += 1
            self._uncounted += 1
            if self._uncounted >= max(self._usual, key=self._usual.__getitem__, default=1):
                reason = "gave a non-finite output or loss, and had no backward pass"
                self._tally.lose(self._bad or event, reason, about["lost loss"] or self._origin)
                self._uncounted = 0
        self._rounds += 1
        self._bad = self._origin = None
        if self._is_training_loop:
            yield from self._tally.verdicts(ended)

    @when_read(Backward)
    def count_batch(self, event: Backward) -> None:
        self._is_training_loop = True
        if "other loss" in event.readings.about:
            return
        if self._rounds:
            self._tally.keep()
            if not self._bad_rounds:
                self._usual[self._rounds] += 1
        self._rounds = self._bad_rounds = 0
        self._bad = self._origin = None

    def sum_up(self, summary: Summary) -> None:
        if self._is_training_loop:
            self._tally.sum_up(summary)
