"""Whether the weights and the optimizer's state can still be used.

A script's model is often gone by the time of the report. So an optimizer's tensors are measured at
the moment that it is freed, which keeps nothing alive. An infinity that a weight had from the start
is a mask, unless it has done damage.
"""

import math
import weakref
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from ampteach.diagnose.core import _torch_private as private
from ampteach.diagnose.core import devices
from ampteach.diagnose.core.faults import Fault, Kind
from ampteach.diagnose.core.loop.check import Check, at_once, when_read
from ampteach.diagnose.core.loop.events import Backward, End, Event, Forward, StepEnd
from ampteach.diagnose.core.loop.optimizers import OptimizerRecord, state_tensors
from ampteach.diagnose.core.loop.readings import read_norms
from ampteach.diagnose.core.loop.run import Run, Stage
from ampteach.diagnose.core.loop.summary import USABLE, Summary
from ampteach.diagnose.core.sites import Site
from ampteach.diagnose.core.tensors import all_finite, all_local

NON_FINITE_STATE = Kind(
    "non_finite_state",
    heading="The training state is not finite",
    found_when="The weights or the optimizer's state contain NaN or inf when the report is made, "
    "and no other finding accounts for that.",
    fix="model.load_state_dict(checkpoint['model'])  # the last one that is finite\n"
    "optimizer.load_state_dict(checkpoint['optimizer'])\n"
    "# If the state grew too large, clip the gradients from there on.",
    lesson="07_your_own_model",
    only_once=True,
)


@dataclass
class _Contents:
    """Of an optimizer. Loading a state dict replaces both."""

    groups: list[dict[str, Any]]
    state: dict[Any, Any]


class TrainingState(Check):
    def __init__(self, run: Run) -> None:
        super().__init__(run)
        self._contents: dict[OptimizerRecord, _Contents] = {}
        self._finalizers: dict[OptimizerRecord, Any] = {}
        self._left: list[
            tuple[list[float], list[float]]
        ] = []  # weights and state of the last to go
        self._first_weights: dict[str, float] = {}  # of models that nothing has trained
        self._update = Site()

    @at_once(Forward)
    @at_once(StepEnd)
    def keep_track(self, event: Event) -> None:
        if isinstance(event, StepEnd):
            self._update = event.site._replace(module=None)
        if self._left and isinstance(event, StepEnd):  # another optimizer has taken over
            self._left = []
        for optimizer, record in self.run.optimizers.items():
            self._contents[record] = _Contents(optimizer.param_groups, optimizer.state)
            if record not in self._finalizers:
                self._finalizers[record] = weakref.finalize(optimizer, self._on_free, record)
                self._finalizers[record].atexit = False

    def _on_free(self, record: OptimizerRecord) -> None:
        contents = self._contents.pop(record)
        del self._finalizers[record]
        with suppress(Exception):  # this is called from the garbage collector
            if not devices.capturing():
                private.unobserved(self._measure, contents)

    def _measure(self, contents: _Contents) -> None:
        weights = all_local(p for group in contents.groups for p in group["params"])
        state = state_tensors(contents.state)
        self._left.append((read_norms(weights), read_norms(state)))

    @at_once(End)
    def let_go(self, event: End) -> None:
        for finalizer in list(self._finalizers.values()):
            finalizer.detach()
        self._finalizers, self._contents = {}, {}

    @when_read(Forward)
    @when_read(Backward)
    def see_first_weights(self, event: Event) -> None:
        names = event.readings.about.get("model weights", ())
        self._first_weights.update(zip(names, event.readings["model weights"], strict=True))

    def sum_up(self, summary: Summary) -> None:
        run, records = self.run, list(self.run.optimizers.values())
        tensors = all_local([*(p for _, p in run.named_parameters()), *run.optimized()])
        weights = read_norms(list({id(tensor): tensor for tensor in tensors}.values()))
        state = read_norms([tensor for record in records for tensor in record.state()])
        state += [norm for _, left in self._left for norm in left]
        first = list(self._first_weights.values())
        weights = weights or [norm for left, _ in self._left for norm in left] or first
        explained = run.stage is Stage.DAMAGED
        if weights:
            masked = not explained and weights.count(math.inf) <= first.count(math.inf)
            finite = not any(map(math.isnan, weights)) if masked else all_finite(weights)
            self._judge(summary, "weights", finite, explained)
        if records or self._left:
            self._judge(summary, "optimizer state", all_finite(state), explained)

    def _judge(self, summary: Summary, part: str, finite: bool, explained: bool) -> None:
        summary.judge(part, USABLE if finite else "roll back: non-finite")
        if not finite and not explained:
            cause = f"There is NaN or inf in the {part}."
            fault = Fault(NON_FINITE_STATE.name, self.run.now, "loop", self._update, cause)
            summary.faults.append(fault)
