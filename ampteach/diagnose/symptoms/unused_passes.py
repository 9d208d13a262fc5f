"""Passes of training that no update makes use of, although nothing may be non-finite.

A guard against spikes, an `except`, or a step outside the inner loop leaves forward passes without
a backward pass, or gradients that are cleared without a step. Sound code does both: it samples,
attacks its own model, or adds up copies of the gradients. So this is an observation. It is a caveat
too, unless the loop leaves that many unused before each of its updates, as a method would. The same
goes for a loop that has stopped stepping, for one that steps without a backward pass, and for one
that never gets as far as its first.
"""

from dataclasses import dataclass, replace

from ampteach.diagnose.core import _torch_private as private
from ampteach.diagnose.core.faults import Fault, Moment
from ampteach.diagnose.core.loop.check import Check, at_once
from ampteach.diagnose.core.loop.events import Backward, BackwardDone, Forward, Output, StepEnd
from ampteach.diagnose.core.loop.run import Run
from ampteach.diagnose.core.loop.summary import Summary
from ampteach.diagnose.symptoms.lost_batches import LOST_BATCHES
from ampteach.diagnose.symptoms.lost_updates import LOST_UPDATES
from ampteach.diagnose.symptoms.tally import ENOUGH_KEPT, FEWEST, FEWEST_WITH_CAUSE

_IF_NOT_MEANT = "# If that is not meant, look at the if, continue or except that comes before {}."


@dataclass
class _Passes:
    total: int = 0
    unused: int = 0
    first: Fault | None = None
    updates: int = 0
    fewest: int = 0  # unused ones from one update to the next
    _earlier: int = 0  # unused ones until the latest update

    def see_update(self) -> None:
        recent = max(0, self.unused - self._earlier)
        self.fewest = min(self.fewest, recent) if self.updates else recent
        self.updates, self._earlier = self.updates + 1, self.unused

    def sum_up(self, summary: Summary, what: str, skipped: str, may_hide_nan: bool = False) -> None:
        if self.first and self.unused >= FEWEST and 2 * self.unused > self.total:
            cause = f"{self.unused} of {self.total} {what}."
            if may_hide_nan:
                cause += " If the loop skips non-finite losses, the full level finds their cause."
            fix = _IF_NOT_MEANT.format(skipped)
            summary.observations.append(replace(self.first, cause=cause, fix=fix))
            irregular = 2 * (self.unused - self.fewest * self.updates) > self.total
            hardly_any = 2 * (self.total - self.unused) < self.updates
            if irregular or hardly_any or may_hide_nan or self.updates < ENOUGH_KEPT:
                summary.caveats.append(cause)


class UnusedPasses(Check):
    def __init__(self, run: Run) -> None:
        super().__init__(run)
        self._in_mode = {True: _Passes(), False: _Passes()}  # forward passes, by `training`
        self._backward, self._steps = _Passes(), _Passes()
        self._stepped = Moment()  # when the latest step ended
        self._unstepped: Fault | None = None  # the first backward pass since
        self._pending = False  # the latest backward pass left gradients, and no step has followed

    @property
    def _forward(self) -> _Passes:
        """A loop may train in eval mode, which is how `from_pretrained` returns a model."""
        return self._in_mode[self._in_mode[True].total > 0]

    @at_once(Forward)
    def count_pass(self, event: Forward) -> None:
        """At its start, since it may raise."""
        if event.grad_enabled:
            passes = self._in_mode[event.training]
            if not passes.unused:  # so this may be the first that stays so
                passes.first = event.fault(LOST_BATCHES.name, may_be_precision=False)
            passes.total, passes.unused = passes.total + 1, passes.unused + 1

    @at_once(Output)
    def follow_graph(self, event: Output) -> None:
        if not event.grad_enabled:
            return
        nodes = list(filter(None, (private.base(output).grad_fn for output in event.tensors)))
        passes, waiting = self._in_mode[event.training], True
        if not nodes:  # a frozen model
            passes.total, passes.unused = passes.total - 1, passes.unused - 1

        def reached(gradients: object) -> None:
            nonlocal waiting
            passes.unused, waiting = passes.unused - waiting, False

        for node in nodes:
            node.register_prehook(reached)

    @at_once(Backward)
    def see_cleared(self, event: Backward) -> None:
        passes = self._backward
        passes.total += 1
        if not event.when.micro_batch:
            self._unstepped = event.fault(LOST_UPDATES.name, may_be_precision=False)
        if self._pending and not event.trial and not self.run.gradients():
            passes.unused += 1
            passes.first = passes.first or event.fault(LOST_UPDATES.name, may_be_precision=False)

    @at_once(BackwardDone)
    def see_gradients(self, event: BackwardDone) -> None:
        self._pending = bool(self.run.gradients())

    @at_once(StepEnd)
    def see_update(self, event: StepEnd) -> None:
        self._pending = False
        if event.when.micro_batch:  # or else another optimizer has had these passes
            self._forward.see_update()
            self._backward.see_update()
        if event.when.forward_passes > self._stepped.forward_passes:
            self._steps.total += 1
            if event.optimizer.is_stock and not (event.when.micro_batch or self.run.gradients()):
                fault = event.fault(LOST_UPDATES.name, may_be_precision=False)
                self._steps.unused, self._steps.first = (
                    self._steps.unused + 1,
                    self._steps.first or fault,
                )
        self._stepped = event.when

    def sum_up(self, summary: Summary) -> None:
        if self.run.trains:
            what = "forward passes in training had no backward()"
            self._forward.sum_up(summary, what, "backward()", may_hide_nan=not self.run.full)
        elif self._in_mode[True].unused >= FEWEST_WITH_CAUSE or self._forward.unused >= FEWEST:
            summary.caveats.append(
                f"Nothing was trained: {self._forward.unused} forward passes with gradients on had "
                "no backward(). Look at the if, continue or except that comes before it. If this "
                "is inference, use torch.no_grad()."
            )
        if self.run.attempted:  # or else the update may be by hand
            what = "backward passes had their gradients cleared, with no step in between"
            self._backward.sum_up(summary, what, "step()")
            if 2 * self._backward.unused <= self._backward.total:
                last = _Passes(self._backward.total, self.run.now.micro_batch, self._unstepped)
                last.sum_up(summary, "backward passes came after the last step", "step()")
            self._steps.sum_up(summary, "steps had no backward() and no gradient", "backward()")
