"""A custom backward whose result is not proportional to the gradient that it is handed.

Without a scaler that gradient is often 1, so such code can be right until a scaler comes.
"""

import math
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import Any

from torch import Tensor
from torch.amp import GradScaler
from torch.autograd.function import BackwardCFunction

from ampteach.diagnose.core import _torch_private as private
from ampteach.diagnose.core.check import Check, at_once
from ampteach.diagnose.core.events import Backward, BackwardDone, Scaled
from ampteach.diagnose.core.faults import Fault
from ampteach.diagnose.core.run import Run, Stage
from ampteach.diagnose.core.tensors import finite, readable
from ampteach.diagnose.rerun._torch_private import function_of
from ampteach.diagnose.rerun.distance import GROSS, percent, relative_error
from ampteach.diagnose.rerun.graph import nodes_behind, return_of
from ampteach.diagnose.rerun.powers import includes_scale
from ampteach.diagnose.rerun.recall import entries_of, node_calls
from ampteach.diagnose.rerun.shadows import Shadows
from ampteach.diagnose.rerun.tape import storage_id, stretch
from ampteach.diagnose.rerun.witness import given_to, in_fp32, repeatable

LEAST_SCALE = 4
NODES_OF_A_KIND = 2  # that are tested in one pass


class CustomBackward(Check):
    def __init__(self, run: Run) -> None:
        super().__init__(run)
        self._scaler: GradScaler | None = None  # that has scaled something since the last pass
        self._hooks: list[Any] = []
        self._found: list[Fault] = []

    @at_once(Scaled)
    def scaled(self, event: Scaled) -> None:
        self._scaler = event.scaler

    @at_once(Backward)
    def hook(self, event: Backward) -> None:
        scaler, self._scaler = self._scaler, None
        if not (scaler and event.close and self.run.stage is Stage.TRACING):
            return
        kinds: list[type] = []
        for node in nodes_behind(event.losses):
            if not isinstance(node, BackwardCFunction):
                continue
            kinds.append(kind := function_of(node))
            if kinds.count(kind) <= NODES_OF_A_KIND and not kind.__module__.startswith("torch."):
                number = private.node_number(node)
                hook = partial(self._after_node, kind, number, scaler.get_scale())
                self._hooks.append(node.register_hook(hook))  # type: ignore[attr-defined]

    @at_once(BackwardDone)
    def report(self, event: BackwardDone) -> Iterator[Fault]:
        while self._hooks:
            self._hooks.pop().remove()
        found, self._found = self._found, []
        yield from found

    def _after_node(self, kind: Any, number: int, scale: float, made: Any, handed: Any) -> None:
        try:
            private.unobserved(self._judge, kind, number, scale, made, handed)
        except Exception as error:  # the reader's backward pass goes on
            self.run.note(f"A check failed with {type(error).__name__}.")

    def _judge(self, kind: Any, number: int, scale: float, made: Any, handed: Any) -> None:
        handed = [t for t in handed if readable(t)]
        if scale < LEAST_SCALE or not handed or not all(map(finite, handed)):
            return
        calls = entries_of(c for c in node_calls(self.run.recent.in_backward) if c.number == number)
        numbers = [v for call in calls for v in call.args if isinstance(v, float) and v]
        if any(math.isclose(v, scale) or math.isclose(v, 1 / scale) for v in numbers):
            return  # it knows the scale
        bounds = [v for c in calls if c.name.startswith("clamp") for v in c.args[1:]]
        if any(isinstance(v, int | float) and v and includes_scale(v, scale) for v in bounds):
            return
        for result in (t for t in made if readable(t) and finite(t) and t.any()):
            behind = stretch(calls, [result])
            if storage_id(result) in map(storage_id, handed) or behind != repeatable(
                behind, result
            ):
                continue
            if set(map(storage_id, handed)).isdisjoint(map(storage_id, given_to(behind))):
                self._independent(kind, scale, result, handed)
                continue
            unscaled = Shadows()
            for gradient in handed:
                unscaled.set(gradient, gradient.float() / scale)
            error = relative_error(result.float() / scale, in_fp32(behind, result, unscaled))
            if GROSS < error < math.inf and not unscaled.unfollowed:
                cause = (
                    f"The result of {kind.__name__}.backward is not proportional to its incoming "
                    f"gradient, which contains the loss scale of {scale:g}. After unscaling, the "
                    f"result differs by {percent(error)} from what the same operators give "
                    "without loss scaling."
                )
                fix = (
                    "# The incoming gradient contains the loss scale, so multiply every added "
                    "term and\n"
                    "# every threshold by that scale too. Or put the extra term into the loss "
                    "instead."
                )
                self._add(kind, cause, fix, ignoring=False)

    def _independent(self, kind: Any, scale: float, result: Tensor, handed: list[Tensor]) -> None:
        """A kernel of its own, or NumPy, can use the gradient unseen. Then the scale shows."""
        size, given = result.float().norm().item(), math.hypot(*(t.float().norm() for t in handed))
        library = "-packages" in return_of(kind.backward, True).file  # type: ignore[operator]
        if size < given / math.sqrt(scale) and not library:
            cause = (
                f"{kind.__name__}.backward ignores its incoming gradient, and therefore the loss "
                f"scale. It receives a gradient of norm {given:.3g}, and returns one of norm "
                f"{size:.3g} that no operator computed from it. The scaler then divides that "
                f"result by {scale:g}."
            )
            fix = "return gradient * incoming, ...  # incoming is the argument of backward"
            self._add(kind, cause, fix, ignoring=True)

    def _add(self, kind: Any, cause: str, fix: str, ignoring: bool) -> None:
        site, op = return_of(kind.backward, ignoring), f"{kind.__name__}Backward"
        fault = Fault("lost_scale", self.run.now, "backward", site, cause, op, fix=fix)
        self._found.append(replace(fault, reached="the weights' gradients"))
