"""Batches that the loop threw away before backward, as it does after `if not loss.isfinite()`.

A loop may call several models for one batch, or one model many times. So the calls between two
backward passes are cut into rounds, each of which begins with the model that was called first. A
round is lost if it gave a non-finite output or loss, and another round follows it. A backward pass
does not count if a guard has given it another loss, which is not computed from the round's outputs.
The usual number of rounds before a backward pass makes one batch.

If the very last round is lost, the loop has either skipped it or given up. `guards` tells which.

The light level does not see a loss that never reaches backward. `unused_passes` counts those.
"""

import math
from collections import Counter, deque
from collections.abc import Iterator
from dataclasses import replace
from itertools import takewhile

from ampteach.diagnose.core import _torch_private as private
from ampteach.diagnose.core.faults import OUTPUT, Damage, Fault, Kind, Verdict
from ampteach.diagnose.core.graph import nodes_behind
from ampteach.diagnose.core.guards import gives_up
from ampteach.diagnose.core.loop.check import Check, at_once, when_read
from ampteach.diagnose.core.loop.events import Backward, End, Event, Forward, Output, Update
from ampteach.diagnose.core.loop.run import Run, Stage
from ampteach.diagnose.core.loop.summary import Summary
from ampteach.diagnose.core.sites import Site, own_lines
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
MOST_OUTPUTS = 4096  # since the last backward pass


class LostBatches(Check):
    def __init__(self, run: Run) -> None:
        super().__init__(run)
        self._tally = Tally(LOST_BATCHES.name, "batches")
        self._leader: int | None = None  # the id of the first model since the last backward pass
        self._round_began = 0  # after so many forward passes
        self._outputs: deque[int] = deque(maxlen=MOST_OUTPUTS)  # the numbers of autograd nodes
        self._lost_loss: Fault | None = None  # behind a non-finite loss of that round
        self._rounds = self._bad_rounds = 0  # since the last backward pass
        self._uncounted = 0  # lost rounds that do not make a whole batch yet
        self._usual: Counter[int] = Counter()  # how often so many rounds made a sound batch
        self._bad: Event | None = None  # what showed that the current round is non-finite
        self._origin: Fault | None = None
        self._training = False  # the mode of the latest pass, validation apart
        self._is_training_loop = False
        self._called_at = Site()
        self._stack: list[tuple[str, int]] = []  # of that pass
        self._unclear_end: Damage | None = None

    @at_once(Forward)
    @at_once(End)
    def begin_round(self, event: Forward | End) -> None:
        model = id(event.model) if isinstance(event, Forward) and not event.validation else None
        if not model or self._leader == model:
            self.look_for_loss(event)
        if isinstance(event, End) or (model and self._leader in (None, model)):
            event.readings.about |= {"new round": True, "lost loss": self._lost_loss}
            self._leader, self._round_began = model, event.when.forward_passes
            self._lost_loss = None

    @at_once(Output)
    def note_outputs(self, event: Output) -> None:
        self._stack = self._stack if event.validation else own_lines()
        nodes = filter(None, (private.base(output).grad_fn for output in event.tensors))
        self._outputs.extend(map(private.node_number, nodes))

    @at_once(Backward)
    def end_rounds(self, event: Backward) -> None:
        self.look_for_loss(event)
        replaced = event.losses and not any(loss.grad_fn for loss in event.losses)
        if self._lost_loss and self._outputs and not self.run.origin(event.losses):
            used = map(private.node_number, nodes_behind(event.losses))
            replaced = set(self._outputs).isdisjoint(used)
        self._outputs.clear()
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
        if event.validation:
            return
        self._training, self._called_at = event.training, event.site
        if not all(top < math.inf for top in event.readings["outputs"]):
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
            if ended and self._tally.kept:
                yield from self._last_round(self._bad or event, about["lost loss"])
        self._rounds += 1
        self._bad = self._origin = None
        if self._is_training_loop:
            yield from self._tally.verdicts(ended)

    def _last_round(self, event: Event, lost_loss: Fault | None) -> Iterator[Damage]:
        origin, reached = (lost_loss, "the loss") if lost_loss else (self._origin, OUTPUT)
        damage = Damage(origin, reached, (origin or event).when, "forward", self._called_at)
        stopped = gives_up(self._stack)
        # If the loop has survived a lost batch before, its `break` may only leave an inner loop.
        if stopped and self._tally.lost <= 1:
            yield damage
        elif stopped is not False and not self._tally.ends_in_losses:
            self._unclear_end = damage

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
        if end := self._unclear_end:
            summary.caveats.append(
                "The last batch gave a non-finite output or loss, and had no backward pass. "
                "Check whether the loop stopped because of it."
            )
            summary.observations += [replace(end.origin, reached=end.reached)] if end.origin else []
