"""Follow the loss scale from the scaler's own tensor to the gradients.

The operators that Python calls go by the rules of `powers`. Autograd's own are not looked into: a
backward pass is linear, so its results carry what the loss did. Only a hook or a custom backward
can make a gradient deviate, and such a mark is passed on to whatever is computed from it.
"""

import math
from collections import deque
from functools import partial
from types import FrameType
from typing import Any
from weakref import WeakSet

import torch
from torch import Tensor
from torch.amp import GradScaler
from torch.autograd.function import BackwardCFunction

from ampteach.diagnose.causes.scaler import powers
from ampteach.diagnose.causes.scaler.floats import TENSOR_READERS, Floats
from ampteach.diagnose.causes.scaler.marks import Marks
from ampteach.diagnose.causes.scaler.powers import PLAIN, UNKNOWN, UNSEEN, Power, Term, Turn
from ampteach.diagnose.core import _torch_private as private
from ampteach.diagnose.core.graph import nodes_behind, return_of
from ampteach.diagnose.core.loop.events import Backward, Differentiated, Scaled
from ampteach.diagnose.core.loop.run import Run
from ampteach.diagnose.core.operators import Operator, aten, names_of
from ampteach.diagnose.core.sites import Site
from ampteach.diagnose.core.tensors import all_local, flatten, tensors_in

REMEMBERED_LOSSES = 256
# A kernel may fill the results of these unseen.
_ZEROS = names_of(aten.zero, aten.zeros, aten.zeros_like, aten.new_zeros)
_SHAPED_LIKE = names_of(
    aten.ones_like, aten.randn_like, aten.rand_like, aten.full_like, aten.new_ones, aten.new_full
)


class Follower:
    def __init__(self, run: Run) -> None:
        self.run, self.marks, self.floats = run, Marks(), Floats()
        self.scalers: WeakSet[GradScaler] = WeakSet()
        self._scales: frozenset[float] = frozenset()
        self._scaled_nodes: deque[int] = deque(maxlen=REMEMBERED_LOSSES)  # followed or not
        self.scaled_gradients = False  # whether a backward pass has left some
        self._pass: Power | None = None  # what the running backward() gives its gradients
        self._passes = 0
        self._deviated = self._traced = False  # in this pass
        self._hooks: list[Any] = []
        self._site = Site()  # of the operator that is being looked at

    @property
    def is_on(self) -> bool:
        return self.run.onlooker is not None

    def switch(self, on: bool) -> None:
        """Switching it on waits for the device, and takes note of the scales as they are now."""
        if self.is_on and not on:
            self.marks, self._pass = Marks(), None
        self.run.onlooker = self._see if on else None
        if on:
            self._scales = frozenset(scaler.get_scale() for scaler in self.scalers)
            for scaler in self.scalers:
                self.marks.set(private.scale_of(scaler), Power(1))

    # What the loop asks of the scaler and of autograd

    def scaled(self, event: Scaled) -> None:
        self._scaled_nodes += (private.node_number(t.grad_fn) for t in event.results if t.grad_fn)
        for given, result in zip(event.given, event.results, strict=False) if self.is_on else ():
            power = self._power(given)
            if not (power.exponent or power.mixed):
                power = Power(gradient=power.gradient)
            elif (power.exponent or 0) > 0:
                how: powers.How = "kept" if power.gradient else "scaled"
                power = power._replace(turn=Turn(how, power.gradient or event.site, "loss"))
            elif power.turn:
                power = power._replace(turn=power.turn._replace(place="loss"))
            exponent = (power.exponent or 0) + 1
            self.marks.set(result, power._replace(exponent=exponent))

    def differentiated(self, event: Differentiated) -> None:
        power = self._seed(event.given, event.seeds, event.site)
        for gradient in event.results:
            self.marks.set(gradient, power)

    def start_backward(self, event: Backward) -> None:
        self._pass = power = self._seed(event.losses, event.seeds, event.site)
        self._passes += 1
        self._deviated = self._traced = False
        for node in nodes_behind(event.losses) if power.exponent else ():
            if isinstance(node, BackwardCFunction):
                hook = partial(self._after_node, private.function_of(node))
                self._hooks.append(node.register_hook(hook))  # type: ignore[attr-defined]

    def end_backward(self, gradients: tuple[Tensor, ...]) -> None:
        while self._hooks:
            self._hooks.pop().remove()
        power, self._pass = self._pass if self._traced else UNKNOWN, None
        for gradient in gradients:
            if not self._is_odd(self.marks.get(gradient)):
                self.marks.set(gradient, power)
        for weight in all_local(self.run.optimized()):  # also when they are used detached
            self.marks.set(weight, self.marks.get(weight) or PLAIN)
        self.scaled_gradients |= bool(power and power.exponent)

    def _seed(self, losses: tuple[Tensor, ...], seeds: tuple[Tensor, ...], site: Site) -> Power:
        """The power of the gradients of `losses`."""
        found = [self._power(loss) for loss in losses]
        if len({power[:3] for power in found}) != 1 or len({self._power(t)[:3] for t in seeds}) > 1:
            return UNKNOWN
        power, here = found[0], Turn("unscaled", site, "loss")
        if seeds:
            seed = self._power(seeds[0])
            power = powers.product(seed, power, here) if seed.sure else UNKNOWN
        if power.exponent == 0 and not power.mixed:
            if any(private.node_number(n) in self._scaled_nodes for n in nodes_behind(losses)):
                return power._replace(sure=power.sure and bool(power.turn), gradient=site)
            power = power._replace(turn=power.turn or here)
        return power._replace(gradient=site)

    # Operators

    def _see(
        self, operator: Operator, args: Any, kwargs: Any, result: Any, caller: FrameType | None
    ) -> None:
        """It comes before an operator that writes in place, and after any other."""
        node = private.current_node()
        if operator.mutable:
            result = args[0] if operator.in_place else operator.targets(args, kwargs)
        outputs = list(tensors_in(result))
        if node is not None and self._pass is None:  # in autograd.grad, or the like
            for output in outputs:
                self.marks.set(output, UNKNOWN)
        elif self._pass is not None and (caller is None or caller.f_code is private.ENGINE_CALL):
            power, self._traced = self._after_autograd(operator, args, node), True
            for output in outputs:
                self.marks.set(output, power)
        elif isinstance(result, float):
            self._see_item(self.marks.get(args[0]), caller)
        elif outputs := [output for output in outputs if output.is_floating_point()]:
            self._site = self.run.locator.here(caller)
            on_lists = operator.all_results and isinstance(args[0], list | tuple)
            for index, output in enumerate(outputs):
                own = [a[index] if on_lists and isinstance(a, list | tuple) else a for a in args]
                self.marks.set(output, self._after_python(operator.name, own, kwargs, node))

    def _see_item(self, power: Power | None, caller: FrameType | None) -> None:
        if power and power.gradient and power.exponent != 0:
            self.floats.size_is_out = True
        elif power and power.exponent and caller and caller.f_code.co_name != "get_scale":
            self.floats.see_scale_read(self.run.locator.here(caller), TENSOR_READERS)

    def _after_autograd(self, operator: Operator, args: Any, node: Any) -> Power | None:
        assert self._pass is not None
        if self._deviated:
            marks = (self.marks.get(value) for value in flatten(args) if isinstance(value, Tensor))
            if odd := next(filter(self._is_odd, marks), None):
                return odd
        if operator.name == "add" and hasattr(node, "variable"):  # it adds to an earlier gradient
            old = self.marks.get(args[0])
            if old and old.gradient and old[:3] != self._pass[:3]:
                here = Turn("added", self._pass.gradient or Site(), "loss")
                return self._odd(powers.added(Term(args[0], old), Term(args[1], self._pass), here))
        return self._pass

    def _after_python(self, name: str, args: Any, kwargs: Any, node: Any) -> Power | None:
        operands = list(flatten([*args[name in _SHAPED_LIKE :], *kwargs.values()]))
        factors = args[1:2] if name in ("mul", "fill") else ()
        if name in _ZEROS or any(type(n) in (int, float) and n == 0 for n in factors):
            return None
        if name == "lift_fresh":  # as in torch.tensor(x)
            return self._term(args[0].item(), True).power if args[0].numel() == 1 else None
        tensors = [self._power(value) for value in operands if isinstance(value, Tensor)]
        carried = any(power.exponent or power.mixed for power in tensors)
        learns = torch.is_grad_enabled() and any(getattr(v, "requires_grad", 0) for v in operands)
        strict = carried or (not learns and (self.scaled_gradients or node is not None))
        strict |= self.floats.scale_is_out and not (learns and self._site.module is not None)
        here = Turn("added", self._site, "loss" if learns else "gradient")
        if isinstance(node, BackwardCFunction):
            here = here._replace(place="function", function=private.function_of(node).__name__)
        elif node is not None:
            here = here._replace(place="hook")
        power = powers.after(name, args, kwargs, partial(self._term, strict=strict), here)
        if power is None:
            numbers = [v for v in operands if isinstance(v, float) and not self._site.module]
            found = tensors + [self._term(number, strict).power for number in numbers]
            plain = all(power.exponent == 0 and not power.mixed for power in found)
            power = Power(sure=all(power.sure for power in found)) if plain else UNKNOWN
        if learns and power.exponent == 0:
            power = power._replace(sure=True)
        if self._pass is None:
            return power
        handles_gradient = any(p.gradient and (p.exponent or self._is_odd(p)) for p in tensors)
        deviates = (power.exponent, power.mixed) != (self._pass.exponent, self._pass.mixed)
        # Code that cannot be followed is taken to be linear, unless it may know the scale.
        if handles_gradient and deviates and (power.sure or self.floats.scale_is_out):
            return self._odd(power)
        return power._replace(odd_in=0)

    def _after_node(self, function: Any, made: Any, handed: Any) -> None:
        try:
            private.unobserved(self._after_function, function, made, handed)
        except Exception as error:  # the reader's backward pass goes on
            self.run.note(f"A check failed with {type(error).__name__}.")

    def _after_function(self, function: Any, made: Any, handed: Any) -> None:
        """Find the results of a custom backward that no operator has computed from its gradient.

        A kernel can also do that unseen, in place. Then the result is as large as the scale.
        """
        handed, scale = all_local(handed), max(self._scales, default=1)
        if not any((mark := self.marks.get(t)) and mark.exponent and mark.gradient for t in handed):
            return
        for result in all_local(made):
            power = self.marks.get(result)
            if power and power.exponent == 0 and not self._is_odd(power) and result.any():
                given = math.hypot(*(t.float().norm().item() for t in handed))
                site = return_of(function.backward)
                small = result.float().norm() < given / math.sqrt(scale) < math.inf
                if small and "-packages" not in (site.file or ""):
                    turn = Turn("ignored", site, "function", function.__name__)
                    self.marks.set(result, self._odd(Power(gradient=site, turn=turn)))

    def _odd(self, power: Power) -> Power:
        self._deviated = True
        return power._replace(odd_in=self._passes)

    def _is_odd(self, power: Power | None) -> bool:
        return power is not None and power.odd_in == self._passes

    def _power(self, tensor: Tensor) -> Power:
        if not tensor.is_floating_point():
            return UNKNOWN if tensor.is_complex() else UNSEEN
        if power := self.marks.get(tensor):
            return power
        if tensor.requires_grad:
            return PLAIN
        return UNKNOWN if tensor.numel() == 1 else UNSEEN  # a number may be a copy of the scale

    def _term(self, value: Any, strict: bool) -> Term:
        if isinstance(value, Tensor):
            return Term(value, self._power(value))
        exponent = self.floats.exponent(value, self._site, self._scales, strict)
        return Term(value, UNKNOWN if exponent is None else Power(exponent))
