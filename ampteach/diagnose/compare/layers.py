"""Measure each module's error as a pass goes by, against fp32 shadows computed alongside.

`Shadowed` leaves the pass as it is, and sees what each module receives and returns. `Aligned` gives
each module a correct input, so that the error of its output is its own. Where that error is large,
the witness runs the module's operators again to find the line.
"""

from collections import Counter, defaultdict
from dataclasses import dataclass, field
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, UntypedStorage, nn

from ampteach.diagnose.compare.flips import CHOICES, Flip, find_flip
from ampteach.diagnose.compare.outcome import Outcome
from ampteach.diagnose.compare.trial import Pass, Trial
from ampteach.diagnose.core import _torch_private as private
from ampteach.diagnose.core.calls import Call
from ampteach.diagnose.core.operators import Operator, operator_of
from ampteach.diagnose.core.sites import Locator, Site
from ampteach.diagnose.core.tape import Tape, stretch
from ampteach.diagnose.core.tensors import HALF, holds_numbers, map_nested, tensors_in
from ampteach.diagnose.experiment.distance import GROSS, ORDINARY, percent
from ampteach.diagnose.experiment.rerun import causes
from ampteach.diagnose.experiment.rerun.shadows import Indices, Shadows
from ampteach.diagnose.experiment.rerun.witness import testify
from ampteach.fixes.fp32.result import IslandResult

OUTSIDE = None  # in place of a module's name: the user's function, around the model
_MOST_CALLS, _MOST_BYTES = 2048, 2**28  # on the tape
_FEWEST_CALLS = 16  # that it has room for, however large their results are
_SEAM = operator_of(Tensor.detach)  # no operator of the dispatcher's, so a stretch ends at it
_JUMP = 4  # a module that multiplies the error it inherits by this much is to blame for it


@dataclass
class Errors:
    """Of one module: the worst over its calls."""

    inherited: float = 0.0
    output: float = 0.0
    own: float | None = None
    own_gradient: float | None = None


@dataclass(frozen=True)
class Suspect:
    """A module that loses more than ordinary rounding does."""

    module: str | None
    error: float
    backward: bool
    kind: str
    cause: str
    site: Site = field(default_factory=Site)
    op: str | None = None
    operands: list[str] = field(default_factory=list)
    feeders: tuple[str, ...] = ()  # the modules that gave it rounded values, if those are to blame


@dataclass
class _Frame:
    """One running call of a module."""

    name: str | None
    tape_position: int = 0
    received: float = 0.0  # the largest error among its inputs and its children's outputs


class Shadowed(Pass):
    """With `blame`, a module that multiplies the error which it receives is a suspect."""

    def __init__(self, blame: bool = False) -> None:
        super().__init__()
        self.blame = blame
        self.shadows, self.locator = Shadows(Indices.USED), Locator()
        self.tape = Tape(_MOST_CALLS, _MOST_BYTES)
        self.errors: dict[str | None, Errors] = {}  # in the order of the first returns
        self.suspects: dict[tuple[str | None, bool], Suspect] = {}
        self.narrow_dtypes: set[torch.dtype] = set()
        self.final_error = 0.0  # of what `run` returned, against its shadow
        self.flip: Flip | None = None  # the first, of the most telling operator
        self.flip_site: Site | None = None
        self.before_flip: int | None = None  # how many of `returned` precede any flip or sample
        self.samples = False
        self.miscast: tuple[float, Site] | None = None  # the first cast to integers that differs
        self.score_error = 0.0  # the worst among the scores of the choices that flipped
        self._choices: Counter[str] = Counter()
        self._entered: dict[str | None, Errors] = defaultdict(Errors)
        self._frames = [_Frame(OUTSIDE)]
        self._makers: WeakKeyDictionary[UntypedStorage, str | None] = WeakKeyDictionary()
        self._state: WeakKeyDictionary[UntypedStorage, str] = WeakKeyDictionary()
        self._measured: WeakKeyDictionary[UntypedStorage, tuple[Any, float]] = WeakKeyDictionary()
        self._sites: dict[int, Site] = {}  # by autograd node

    def attach(self, trial: Trial, unrounded: dict[str, Tensor]) -> None:
        self.limit, self.masks, model = ORDINARY[trial.dtype], trial.masks, trial.model
        self.locator.adopt(model)
        state = {"weight": model.named_parameters(), "buffer": model.named_buffers()}
        for what, named in state.items():
            for name, tensor in named:
                if holds_numbers(tensor):
                    self._state[tensor.untyped_storage()] = f"the {what} {name}"
                    if tensor.dtype in HALF and unrounded.get(name, tensor).dtype == torch.float32:
                        self.shadows.set(tensor, unrounded[name].detach(), borrowed=True)
        for module in model.modules():
            if not isinstance(module, torch.jit.ScriptModule):
                module.register_forward_pre_hook(self._enter, with_kwargs=True)
                module.register_forward_hook(self._leave, always_call=True)

    def call(self, known: Operator, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if known.idle:
            return known.op(*args, **kwargs)
        plain = map_nested(args, _plain)
        wide = self.shadows.start(known, plain, kwargs)
        result = super().call(known, args, kwargs)
        self.shadows.finish(known, plain, kwargs, result, wide)
        if known.name in CHOICES and wide is not None:
            self._see_choice(known.name, known.named(plain, kwargs), [result, wide])
        if known.name == "_to_copy" and wide is not None and self.miscast is None:
            self._see_cast(plain[0], result, wide)
        self.samples |= known.name == "multinomial"
        if self.before_flip is None and (self.flip or self.samples):
            self.before_flip = len(self.returned)
        node = None if torch.is_grad_enabled() else private.current_node()
        phase = "forward" if node is None else "backward"
        call = Call(known, plain, kwargs, result, self._site(node), phase, node)
        for tensor in call.outputs():
            if tensor.dtype in HALF:
                self.narrow_dtypes.add(tensor.dtype)
            self._measured.pop(tensor.untyped_storage(), None)
            self._state.pop(tensor.untyped_storage(), None)  # once written, a buffer is a result
            if self.blame:
                maker = call.site.module if node else self._frames[-1].name
                self._makers[tensor.untyped_storage()] = maker
        if self.blame:
            self.record(call)
        return result

    def record(self, call: Call) -> None:
        size = sum(tensor.nbytes for tensor in call.outputs())
        self.tape.most_bytes = max(_MOST_BYTES, _FEWEST_CALLS * size)
        self.tape.add(call, size)

    def _see_cast(self, source: Tensor, result: Tensor, wide: Tensor) -> None:
        whole = not (result.is_floating_point() or result.is_complex())
        if whole and source.is_floating_point() and not torch.equal(result, wide):
            self.miscast = (result != wide).float().mean().item(), self.locator.here()

    def _see_choice(self, op: str, given: dict[str, Any], results: list[Any]) -> None:
        self._choices[op] += 1
        exact = self.shadows.unrounded(given["self"])
        if flip := find_flip(op, self._choices[op], given, exact, results, self.masks):
            self.score_error = max(self.score_error, flip.error)
            if self.blame and flip.error > GROSS:  # the scores may never leave this module
                self.accuse(self._frames[-1].name, given["self"], flip.error, backward=False)
            if self.flip is None or CHOICES.index(op) < CHOICES.index(self.flip.op):
                self.flip, self.flip_site = flip, self.locator.here()

    def _site(self, node: Any) -> Site:
        if not self.blame:
            return Site()
        if node is not None:
            number = private.node_number(node)
            sites = (self._sites.get(nearby) for nearby in range(number, number + 8))
            return next(filter(None, sites), Site())  # a view has none, but the call it feeds has
        site = self.locator.here()._replace(module=self._frames[-1].name)
        self._sites.setdefault(private.next_node_number() - 1, site)
        return site

    def _floats(self, value: Any) -> list[Tensor]:
        """Weights that are passed around are no part of the flow."""
        tensors = private.unobserved(map_nested, list(tensors_in(value)), _plain)
        found = {id(t): t for t in tensors if holds_numbers(t) and t.is_floating_point()}
        return [t for t in found.values() if t.untyped_storage() not in self._state]

    def error(self, tensor: Tensor) -> float:
        """One tensor is often a module's output, its parent's, and the next one's input."""
        view = tensor.shape, tensor.stride(), tensor.storage_offset()
        known = self._measured.get(tensor.untyped_storage())
        if known is None or known[0] != view:
            shadow = self.shadows.get(tensor)
            error = 0.0 if shadow is None else self.masks.error(tensor, shadow)
            known = self._measured[tensor.untyped_storage()] = view, error
        return known[1]

    def _enter(self, module: nn.Module, args: Any, kwargs: Any) -> None:
        name = self.locator.names[module]
        received = private.unobserved(self.hand_over, self._floats((args, kwargs)))
        self._frames.append(_Frame(name, self.tape.position, received))
        self._entered[name].inherited = max(self._entered[name].inherited, received)

    def _leave(self, module: nn.Module, args: Any, result: Any) -> None:
        returned = private.unobserved(self.hand_over, self._floats(result))
        frame = self._frames.pop()
        errors = self.errors.setdefault(frame.name, self._entered[frame.name])
        errors.output = max(errors.output, returned)
        self._frames[-1].received = max(self._frames[-1].received, returned)

    def finish(self, outcome: Outcome) -> None:
        error = private.unobserved(self.hand_over, self._floats(outcome.floats))
        self.final_error = max(error, self._frames[0].received if outcome.is_summary else 0.0)

    def hand_over(self, tensors: list[Tensor]) -> float:
        """The running module passes these on, to a child or to its caller. Returns their error."""
        frame = self._frames[-1]
        for tensor in tensors if self.blame else []:
            if self.error(tensor) > max(self.limit, _JUMP * frame.received):
                self.accuse(frame.name, tensor, self.error(tensor), backward=False)
        return max(map(self.error, tensors), default=0.0)

    def accuse(self, name: str | None, tensor: Tensor, error: float, backward: bool) -> None:
        earlier = self.suspects.get((name, backward))
        if earlier and earlier.error >= error / 2:
            return
        calls = stretch(self.tape.calls, [tensor])
        testimony = testify(calls, tensor, self.shadows, self.masks.error)
        if testimony is None and calls and not backward:
            cause = (
                f"This module's output has an error of {percent(error)}. Its operators "
                "could not be run again to find the line, as after a write to a buffer or a cache."
            )
            self.suspects[name, False] = Suspect(name, error, False, "amplified_rounding", cause)
        if testimony is None or testimony.error == 0:
            return
        given = [] if testimony.cure else testimony.given
        makers = [self._makers.get(t.untyped_storage()) for t in given]
        makers += [call.site.module for call in testimony.cure]
        feeders = tuple(dict.fromkeys(m for m in makers if m is not None and m != name))
        words = causes.explain(testimony, self._name_of(given[0]) if given else "its input")
        blamed = words.blamed if words.blamed.site.module == name and not backward else words.parted
        site, op = blamed.site, causes.operator_name(words.parted)
        self.suspects[name, backward] = Suspect(
            name, error, backward, words.kind, words.cause, site, op, words.operands, feeders
        )

    def _name_of(self, tensor: Tensor) -> str:
        storage = tensor.untyped_storage()
        maker = self._makers.get(storage)
        return self._state.get(storage) or (f"the output of {maker}" if maker else "its input")


def _plain(value: Any) -> Any:
    """A shadow belongs to memory, so an alias of an island's result can stand for it."""
    return value.as_subclass(Tensor) if isinstance(value, IslandResult) else value


class Aligned(Shadowed):
    """Whatever passes between modules is replaced by its fp32 value, rounded to its dtype.

    So the error that a module hands over is its own, and one pass measures that for all of them.
    """

    def __init__(self) -> None:
        super().__init__(blame=True)
        self._aligned: WeakKeyDictionary[UntypedStorage, None] = WeakKeyDictionary()
        self._spoiled_gradients = False

    def attach(self, trial: Trial, unrounded: dict[str, Tensor]) -> None:
        super().attach(trial, unrounded)
        for name, module in trial.model.named_modules():
            weights = [p for p in module.parameters(recurse=False) if p.requires_grad]
            # A bias before a norm layer has a gradient of 0, whose relative error means nothing.
            for weight in [p for p in weights if p.ndim > 1] or weights[:1]:
                self.state.enter_context(weight.register_hook(partial(self._see_weight, name)))

    def call(self, known: Operator, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        for tensor in filter(holds_numbers, known.written(args, kwargs)):
            if self._aligned.pop(tensor.untyped_storage(), False) is None:
                self._save(tensor)
        return super().call(known, args, kwargs)

    def _save(self, tensor: Tensor) -> None:
        """What a module was given is about to be overwritten, so the tape gets a copy of it."""
        shadow = self.shadows.get(tensor)
        if shadow is not None and tensor.nbytes == tensor.untyped_storage().nbytes():
            saved, storage = tensor.clone(), tensor.untyped_storage()
            self.shadows.set(saved, shadow.clone())
            self._makers[saved.untyped_storage()] = self._makers.get(storage)
            site = Site(module=self._frames[-1].name)
            self.record(Call(operator_of(torch.ops.aten.clone.default), (saved,), {}, tensor, site))

    def hand_over(self, tensors: list[Tensor]) -> float:
        frame = self._frames[-1]
        fresh = [t for t in tensors if t.untyped_storage() not in self._aligned]
        # What did not fit its dtype on the way in is another module's fault.
        if frame.received <= self.limit:
            errors = self._entered[frame.name]
            errors.own = max([errors.own or 0.0, *map(self.error, fresh)])
            for tensor in fresh:
                if self.error(tensor) > self.limit:
                    self.accuse(frame.name, tensor, self.error(tensor), backward=False)
        for tensor in fresh:
            self._align(tensor)
            if tensor.grad_fn is not None:
                self.state.enter_context(tensor.register_hook(self._see_gradient))
        return max((self.error(t) for t in tensors if t.dtype in HALF), default=0.0)

    def _align(self, tensor: Tensor) -> None:
        self.shadows.align(tensor)
        self._aligned[tensor.untyped_storage()] = None
        self._measured.pop(tensor.untyped_storage(), None)
        self.record(Call(_SEAM, (), {}, tensor, Site()))

    def _leave(self, module: nn.Module, args: Any, result: Any) -> None:
        frame = self._frames[-1]
        super()._leave(module, args, result)
        if private.current_node() is None:
            self.tape.rewind(frame.tape_position)
            for tensor in self._floats(result):
                self.record(Call(_SEAM, (), {}, tensor, Site()))

    def _charge_gradient(self, name: str | None, gradient: Tensor) -> None:
        if self._spoiled_gradients:
            return
        error, errors = self.error(gradient), self._entered[name]
        errors.own_gradient = max(errors.own_gradient or 0.0, error)
        if error > self.limit:
            self.accuse(name, gradient, error, backward=True)

    def _see_weight(self, name: str, gradient: Tensor) -> None:
        if holds_numbers(gradient):
            private.unobserved(self._charge_gradient, name, gradient)

    def _see_gradient(self, gradient: Tensor | None) -> None:
        if holds_numbers(gradient) and gradient.untyped_storage() not in self._aligned:
            private.unobserved(self._pass_gradient, gradient)

    def _pass_gradient(self, gradient: Tensor) -> None:
        self._charge_gradient(self._makers.get(gradient.untyped_storage()), gradient)
        self._align(gradient)
        if gradient.dtype in HALF and self.error(gradient) > self.limit:
            self._spoiled_gradients = True
