"""Trainable weights that take part in the forward pass, and never get a gradient."""

import sys
from collections.abc import Iterator
from dataclasses import dataclass, replace
from types import FrameType
from weakref import WeakKeyDictionary

from torch import Tensor, nn
from torch.utils.checkpoint import CheckpointFunction

from ampteach.diagnose.core import _torch_private as private
from ampteach.diagnose.core.check import Check, at_once
from ampteach.diagnose.core.events import End, LayerCall, Update
from ampteach.diagnose.core.faults import Fault, Kind, Moment, Retraction, Verdict
from ampteach.diagnose.core.run import Run
from ampteach.diagnose.core.sites import Site

NO_GRADIENT = Kind(
    "no_gradient",
    order=55,
    heading="Trainable weights never get a gradient",
    found_when="A module has run and its weights are in the optimizer, but they get no gradient "
    "in 10 updates (or in every update of a shorter run). The finding is withdrawn if a gradient "
    "comes later.",
    fix="# Take out the detach(), .data or no_grad() between this module and the loss. Or, if it\n"
    "# is meant to be frozen:\n"
    "module.requires_grad_(False)",
    lesson="07_your_own_model",
    only_once=True,
)
UPDATES, FEWEST_UPDATES = 10, 2
_NOT_REENTRANT = (
    "torch.utils.checkpoint.checkpoint(..., use_reentrant=False)\n"
    "# For a Hugging Face model:\n"
    'model.gradient_checkpointing_enable(gradient_checkpointing_kwargs={"use_reentrant": False})'
)
_NOT_REENTRANT_IN_TRAINER = (
    'TrainingArguments(..., gradient_checkpointing_kwargs={"use_reentrant": False})'
)


@dataclass
class _Layer:
    """One that has run, and has not had a gradient yet."""

    when: Moment
    site: Site
    grad_enabled: bool
    cut_checkpoint: bool  # it ran in a reentrant checkpoint, none of whose inputs has a gradient
    updates: int = 0


class NoGradient(Check):
    def __init__(self, run: Run) -> None:
        super().__init__(run)
        self._layers: WeakKeyDictionary[nn.Module, _Layer] = WeakKeyDictionary()
        self._suspicion: Fault | None = None
        self._reported: Fault | None = None

    @at_once(LayerCall)
    def see_layer(self, event: LayerCall) -> None:
        site = event.site._replace(module=self.run.locator.names.get(event.module))
        cut = not event.grad_enabled and _in_cut_checkpoint()
        self._layers[event.module] = _Layer(event.when, site, event.grad_enabled, cut)

    @at_once(Update)
    def see_update(self, event: Update) -> Iterator[Verdict]:
        if not self._layers:
            return
        owned = set(map(id, event.optimizer.parameters()))
        for module, layer in list(self._layers.items()):
            weights = _trainable(module)
            # A module that uses only some of its weights, as one with options does, is healthy.
            if not weights or any(weight.grad is not None for weight in weights):
                del self._layers[module]
            elif any(id(weight) in owned for weight in weights):
                layer.updates += 1
            elif self.run.now.step > UPDATES and not layer.updates:  # no optimizer has it
                del self._layers[module]
        starved = [layer for layer in self._layers.values() if layer.updates >= FEWEST_UPDATES]
        self._suspicion = self._fault(starved) if starved else None
        if self._reported and not any(layer.site == self._reported.site for layer in starved):
            yield Retraction(self._reported)
            self._reported = None
        if self._suspicion and starved[0].updates >= UPDATES:
            self._reported = self._suspicion
            yield self._suspicion

    @at_once(End)
    def short_run(self, event: End) -> Iterator[Fault]:
        if self._suspicion and not self._reported:
            yield self._suspicion

    def _fault(self, starved: list[_Layer]) -> Fault:
        first = starved[0]
        others = f" and {len(starved) - 1} more" if len(starved) > 1 else ""
        cause = (
            f"The weights of module {first.site.module or '(the model itself)'}{others} are in "
            f"the optimizer, but had no gradient in any of {first.updates} updates."
        )
        fault = Fault(NO_GRADIENT.name, first.when, "loop", first.site, cause)
        if first.cut_checkpoint:
            why = (
                "It runs in a reentrant checkpoint, none of whose inputs requires a gradient, so "
                "backward never enters it."
            )
            trainer = self.run.framework == "trainer"
            fault = replace(fault, fix=_NOT_REENTRANT_IN_TRAINER if trainer else _NOT_REENTRANT)
        elif not first.grad_enabled:
            why = "It was called with gradients switched off."
        else:
            why = "It has run, but what it returned was detached or not used in the loss."
        return replace(fault, cause=f"{cause} {why}")


def _trainable(module: nn.Module) -> list[nn.Parameter]:
    own = private.own_parameters(module).values()
    return [weight for weight in own if weight is not None and weight.requires_grad]


def _in_cut_checkpoint() -> bool:
    frame: FrameType | None = sys._getframe()
    while frame is not None and frame.f_code is not CheckpointFunction.forward.__code__:
        frame = frame.f_back
    if frame is None:
        return False
    return not any(isinstance(a, Tensor) and a.requires_grad for a in frame.f_locals["args"])
