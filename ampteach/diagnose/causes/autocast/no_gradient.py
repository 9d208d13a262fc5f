"""Trainable weights that take part in the forward pass, and never get a gradient.

Sound code freezes weights by `detach` or `no_grad` too, so this is an observation. It is a finding
only behind a reentrant checkpoint that cuts the graph, which nobody does on purpose.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from weakref import WeakKeyDictionary

from torch import Tensor, nn
from torch.utils.checkpoint import CheckpointFunction

from ampteach.diagnose.core import _torch_private as private
from ampteach.diagnose.core.faults import Fault, Kind, Moment, Retraction, Verdict
from ampteach.diagnose.core.loop.check import Check, at_once
from ampteach.diagnose.core.loop.events import BackwardDone, End, LayerCall, Update
from ampteach.diagnose.core.loop.run import Run
from ampteach.diagnose.core.loop.summary import Summary
from ampteach.diagnose.core.sites import Site, callers

NO_GRADIENT = Kind(
    "no_gradient",
    heading="Trainable weights never get a gradient",
    found_when="A module's weights are in the optimizer, but get no gradient in 10 updates, "
    "because it runs in a reentrant checkpoint none of whose inputs requires one. Any other module "
    "that runs and gets no gradient is an observation.",
    fix="torch.utils.checkpoint.checkpoint(..., use_reentrant=False)\n"
    "# For a Hugging Face model:\n"
    'model.gradient_checkpointing_enable(gradient_checkpointing_kwargs={"use_reentrant": False})',
    fix_under={
        "trainer": 'TrainingArguments(..., gradient_checkpointing_kwargs={"use_reentrant": False})'
    },
    lesson="07_your_own_model",
    only_once=True,
)
UPDATES, FEWEST_UPDATES = 10, 2
_IF_MEANT = (
    "# If these weights should train, look for a detach(), .data or no_grad() before the loss.\n"
    "# If not, say so with requires_grad_(False)."
)


@dataclass
class _Layer:
    """One that has run, and has not had a gradient yet."""

    when: Moment
    site: Site
    weights: str  # their names
    grad_enabled: bool
    cut_checkpoint: bool  # it ran in a reentrant checkpoint, none of whose inputs has a gradient
    updates: int = 0


class NoGradient(Check):
    def __init__(self, run: Run) -> None:
        super().__init__(run)
        self._layers: WeakKeyDictionary[nn.Module, _Layer] = WeakKeyDictionary()
        self._starved: list[_Layer] = []
        self._reported: Fault | None = None

    @at_once(LayerCall)
    def see_layer(self, event: LayerCall) -> None:
        site = event.site._replace(module=self.run.locator.names.get(event.module))
        cut = not event.grad_enabled and _in_cut_checkpoint()
        names = (f"{site.module or ''}.{name}".lstrip(".") for name in _trainable(event.module))
        layer = _Layer(event.when, site, ", ".join(names), event.grad_enabled, cut)
        self._layers[event.module] = layer

    @at_once(BackwardDone)
    def see_gradients(self, event: BackwardDone | Update) -> None:
        """Also before the step, since a loop may freeze weights by dropping their gradients."""
        for module in list(self._layers):
            weights = _trainable(module).values()
            # A module that uses only some of its weights, as one with options does, is healthy.
            if not weights or any(weight.grad is not None for weight in weights):
                del self._layers[module]

    @at_once(Update)
    def see_update(self, event: Update) -> Iterator[Verdict]:
        if not self._layers and not self._starved:
            return
        self.see_gradients(event)
        owned = set(map(id, event.optimizer.parameters()))
        for module, layer in list(self._layers.items()):
            if any(id(weight) in owned for weight in _trainable(module).values()):
                layer.updates += 1
            elif self.run.now.step > UPDATES and not layer.updates:  # no optimizer has it
                del self._layers[module]
        self._starved = [one for one in self._layers.values() if one.updates >= FEWEST_UPDATES]
        if self._reported and not any(one.site == self._reported.site for one in self._starved):
            yield Retraction(self._reported)
            self._reported = None
        yield from self.judge(event)

    @at_once(End)
    def judge(self, event: End | Update) -> Iterator[Fault]:
        cut = [layer for layer in self._starved if layer.cut_checkpoint]
        if cut and (cut[0].updates >= UPDATES or isinstance(event, End)):
            self._reported = _fault(cut)
            yield self._reported

    def sum_up(self, summary: Summary) -> None:
        if self._starved:
            fault = _fault(self._starved)
            summary.observations.append(replace(fault, fix=_IF_MEANT, may_be_precision=False))


def _fault(starved: list[_Layer]) -> Fault:
    first = starved[0]
    others = f" The same holds for {len(starved) - 1} more of the modules." * (len(starved) > 1)
    cause = (
        f"The optimizer holds {first.weights}, which got no gradient in {first.updates} updates."
    )
    if first.cut_checkpoint:
        cause += (
            " The module runs in a reentrant checkpoint, none of whose inputs requires a gradient, "
            "so backward never enters it."
        )
    elif not first.grad_enabled:
        cause += " The module was called with gradients switched off."
    return Fault(NO_GRADIENT.name, first.when, "loop", first.site, cause + others)


def _trainable(module: nn.Module) -> dict[str, nn.Parameter]:
    own = private.own_parameters(module).items()
    return {name: weight for name, weight in own if weight is not None and weight.requires_grad}


def _in_cut_checkpoint() -> bool:
    frame = next((f for f in callers() if f.f_code is CheckpointFunction.forward.__code__), None)
    if frame is None:
        return False
    return not any(isinstance(a, Tensor) and a.requires_grad for a in frame.f_locals["args"])
