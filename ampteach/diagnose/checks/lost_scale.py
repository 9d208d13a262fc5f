"""A part of the loss or of a gradient that carries the loss scale too seldom or too often."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import replace
from weakref import WeakKeyDictionary, ref

from torch import Tensor, UntypedStorage
from torch.amp import GradScaler

from ampteach.diagnose.core.check import Check, at_once
from ampteach.diagnose.core.events import (
    Backward,
    BackwardDone,
    Computed,
    Differentiated,
    Scaled,
    StepEnd,
    Unscale,
)
from ampteach.diagnose.core.faults import Fault, Kind, Moment
from ampteach.diagnose.core.run import Run, Stage
from ampteach.diagnose.rerun.graph import nodes_behind
from ampteach.diagnose.rerun.operators import is_plain
from ampteach.diagnose.rerun.powers import Power, carried, includes_scale
from ampteach.diagnose.rerun.recall import entries_of, leading_to
from ampteach.diagnose.rerun.tape import Entry, storage_id, stretch
from ampteach.diagnose.rerun.witness import given_to

LOST_SCALE = Kind(
    "lost_scale",
    order=42,
    heading="Part of the gradient is missing the loss scale",
    found_when="A loss term, the result of a custom backward, or a value added to `.grad` is not "
    "multiplied by the loss scale, but the scaler still divides it by that scale.",
    fix="scaler.scale(main + side).backward()  # scale the whole loss, or each part of it",
    lesson="01_floats_and_scaling",
)
KEPT_SCALE = Kind(
    "kept_scale",
    order=44,
    heading="Part of the loss is scaled twice",
    found_when="A value that already contains the loss scale goes into the loss: a scaled "
    "gradient (as in a gradient penalty) or a scaled loss term.",
    fix="scaler.scale(main + side).backward()  # scale once, after the terms are added",
    lesson="01_floats_and_scaling",
)
_PENALTY = (
    "slopes = torch.autograd.grad(scaler.scale(output), inputs, create_graph=True)\n"
    "slopes = [slope / scaler.get_scale() for slope in slopes]  # before the penalty is formed"
)


class LostScale(Check):
    def __init__(self, run: Run) -> None:
        super().__init__(run)
        self._seeds: WeakKeyDictionary[UntypedStorage, Power] = WeakKeyDictionary()
        self._scaler: GradScaler | None = None
        self._plain: tuple[Fault, list[ref[Tensor]]] | None = None  # a backward pass under way
        self._unscaled: WeakKeyDictionary[UntypedStorage, Fault] = WeakKeyDictionary()  # gradients
        self._scaled_gradients: set[int] = set()

    def _calls(self, targets: Iterable[Tensor]) -> list[Entry]:
        return stretch(entries_of(self.run.recent.calls), targets)

    def _power(self, tensor: Tensor, consume: bool = False) -> Power | None:
        storage = tensor.untyped_storage()
        if storage in self._seeds or not self._seeds or self._scaler is None:
            return self._seeds.pop(storage, None) if consume else self._seeds.get(storage)
        seeds = {id(storage): power for storage, power in self._seeds.items()}
        return carried(self._calls([tensor]), seeds, self._scaler.get_scale()).get(id(storage))

    @at_once(Scaled)
    def scaled(self, event: Scaled) -> None:
        self._scaler = event.scaler
        for given, result in zip(event.given, event.results, strict=False):
            if is_plain(given) and is_plain(result):
                power = self._power(given)
                if power is None or not (power.exponent or power.clash):
                    power = Power(0, event.site)
                self._seeds[result.untyped_storage()] = power._replace(exponent=power.exponent + 1)

    @at_once(Differentiated)
    def differentiated(self, event: Differentiated) -> None:
        powers = [self._power(t, consume=True) for t in event.given if is_plain(t)]
        exponents = {power.exponent if power else 0 for power in powers}
        for gradient in filter(is_plain, event.results) if len(exponents) == 1 else ():
            self._seeds[gradient.untyped_storage()] = Power(max(exponents), event.site, True)

    @at_once(Backward)
    def backward(self, event: Backward) -> Iterator[Fault]:
        self._plain = None
        if self._scaler is None or self.run.stage is not Stage.TRACING:
            return
        if event.seeded:
            self._see_seeds(event)
        if not event.single or event.seeded:
            return
        (loss,) = event.losses
        power = self._power(loss, consume=True)
        if power and (power.clash or power.exponent != 1):
            if (scale := self._scaler.get_scale()) != 1 and (
                fault := _fault(power, scale, event.when)
            ):
                yield fault
        elif power is None and event.close and not self._may_be_scaled(loss):
            site = event.site._replace(module=None)
            self._plain = Fault(LOST_SCALE.name, event.when, "loop", site, ""), _weights([loss])

    def _see_seeds(self, event: Backward) -> None:
        """`backward(gradient)`, with a gradient that an earlier `autograd.grad` has given."""
        seeds = [self._seeds.get(t.untyped_storage()) for t in event.seeds if is_plain(t)]
        seed = next((p for p in seeds if p and p.of_gradient and not p.exponent), None)
        if seed and not any(self._power(t) for t in event.losses if is_plain(t)):
            cause = (
                "This gradient is taken from a loss that is not scaled, and it is passed to "
                f"backward() on line {event.site.line}."
            )
            fix = "torch.autograd.grad(scaler.scale(loss), ...)"
            fault = Fault(LOST_SCALE.name, event.when, "loop", seed.source, cause, fix=fix)
            self._plain = fault, _weights(event.losses)

    def _may_be_scaled(self, loss: Tensor) -> bool:
        """By hand, or along calls that could not be followed."""
        assert self._scaler is not None
        calls, scale = self._calls([loss]), self._scaler.get_scale()
        seeds = {id(storage) for storage, power in self._seeds.items() if power.exponent}
        if not calls or seeds.intersection(storage_id(t) for c in calls for t in c.inputs()):
            return True
        factors = [v for call in calls[-4:] if call.name == "mul" for v in call.args]
        numbers = [float(v) for v in factors if not isinstance(v, Tensor) or v.numel() == 1]
        return scale == 1 or scale in numbers

    @at_once(BackwardDone)
    def backward_done(self, event: BackwardDone) -> None:
        if self._plain:
            fault, weights = self._plain
            for weight in (reference() for reference in weights):
                if weight is not None and is_plain(weight.grad):
                    self._unscaled[weight.grad.untyped_storage()] = fault
        self._plain = None
        if event.scaled and event.close and self.run.stage is Stage.TRACING:
            records = self.run.optimizers.values()
            self._scaled_gradients = {storage_id(g) for r in records for g in r.gradients()}

    @at_once(Computed, operators=lambda operator: operator.mutable)
    def written(self, computed: Computed) -> None:
        call = computed.call
        if call.phase == "backward" or not (self._unscaled or self._scaled_gradients):
            return
        if call.name not in ("add", "sub"):
            for tensor in call.results:  # zeroed, or perhaps scaled by hand
                self._unscaled.pop(tensor.untyped_storage(), None)
            return
        target, added = call.results[0], call.args[1]
        added = added[0] if isinstance(added, list | tuple) else added
        if storage_id(target) in self._scaled_gradients and is_plain(added):
            calls = leading_to(self.run.recent, call, added, most=16)
            if self._lacks_scale(added, calls, call.kwargs.get("alpha", 1)):
                cause = "This line adds an unscaled term to gradients that are still scaled."
                fix = "scaler.unscale_(optimizer)  # first, and only then change .grad"
                fault = call.fault(LOST_SCALE.name, cause, fix=fix, phase="loop")
                self._unscaled[target.untyped_storage()] = fault

    def _lacks_scale(self, added: Tensor, calls: list[Entry], alpha: float) -> bool:
        """Whether it is made of weights or of noise alone, with no factor as large as the scale."""
        weights = {storage_id(weight) for _, weight in self.run.named_weights()}
        made = [call for call in calls if not call.facts.is_random(call.args, call.kwargs)]
        noise = {storage_id(t) for call in calls if call not in made for t in call.outputs()}
        sources = given_to(stretch(made, [added])) or [added]
        numbers = [v for call in calls for v in call.args if isinstance(v, int | float)]
        factor = math.prod([alpha, *numbers])
        # A factor that includes the scale is a round number only once that is divided out.
        plain = self._scaler is not None and not includes_scale(factor, self._scaler.get_scale())
        return plain and all(storage_id(t) in weights | noise for t in sources)

    @at_once(Unscale)
    def unscale(self, event: Unscale) -> Iterator[Fault]:
        self._scaled_gradients = set()
        gradients = event.optimizer.gradients() if self._unscaled else []
        faults = [self._unscaled.pop(gradient.untyped_storage(), None) for gradient in gradients]
        if (fault := next(filter(None, faults), None)) and (scale := event.scaler.get_scale()) != 1:
            cause = fault.cause or "The loss of this backward pass is not scaled."
            after = (
                f"The scaler still divides by {scale:g}, so this part is {scale:g} times too small."
            )
            yield replace(fault, cause=f"{cause} {after}", reached="the weights' gradients")

    @at_once(StepEnd)
    def end_step(self, event: StepEnd) -> None:
        self._scaled_gradients = set()
        for gradient in event.optimizer.gradients() if self._unscaled else ():
            self._unscaled.pop(gradient.untyped_storage(), None)
        for storage in [s for s, power in self._seeds.items() if power.of_gradient]:
            del self._seeds[storage]


def _weights(losses: Iterable[Tensor]) -> list[ref[Tensor]]:
    return [ref(node.variable) for node in nodes_behind(list(losses)) if hasattr(node, "variable")]


def _fault(power: Power, scale: float, when: Moment) -> Fault | None:
    term = power.clash.power if power.clash else power
    excess = term.exponent if power.clash else power.exponent - 1
    fault = Fault(KEPT_SCALE.name, when, "loop", term.source, "", reached="the loss")
    if term.of_gradient and excess > 0:
        cause = (
            f"This gradient is taken from a scaled output, so it still carries the loss scale of "
            f"{scale:g}. It goes into the loss without being divided by that first."
        )
        return replace(fault, cause=cause, fix=_PENALTY)
    if term.of_gradient and term.divided:
        cause = (
            f"This line divides a gradient by the loss scale of {scale:g} once too often: its "
            "output was never scaled, or it has been divided already. Its part of the loss is lost."
        )
        return replace(fault, kind=LOST_SCALE.name, site=term.divided, cause=cause, fix=_PENALTY)
    if not term.of_gradient and power.exponent > 1:
        cause = (
            f"The value that is scaled here is scaled a second time, so it is {scale:g} times too "
            "large."
        )
        return replace(fault, cause=cause)
    if not term.of_gradient and power.clash:
        cause = (
            "This line adds an unscaled term to a scaled one. The scaler divides both by "
            f"{scale:g}, so the unscaled term becomes {scale:g} times too small."
        )
        return replace(fault, kind=LOST_SCALE.name, site=power.clash.site, cause=cause)
    return None
