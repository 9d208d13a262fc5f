"""One pass of the user's function over a copy of their model, which leaves no trace."""

import copy
import json
import math
import random
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.overrides import TorchFunctionMode

from ampteach.diagnose.core import _torch_private as private
from ampteach.diagnose.core.tensors import HALF, tensors_in
from ampteach.diagnose.rerun import _torch_private as rerun_private
from ampteach.diagnose.rerun.distance import gap_and_size, ratio, relative_error
from ampteach.diagnose.rerun.operators import Facts, facts, is_plain
from ampteach.diagnose.rerun.shadows import call_in_fp32, widen
from ampteach.diagnose.rerun.tape import storage_id
from ampteach.errors import UsageError
from ampteach.fixes import cast_except, fp32_island
from ampteach.precision.device import turn_off_tf32

_MOST_OUTPUTS = 8  # of the model's own, kept when the function returns only a loss
_NOT_SAVED = "# A checkpoint does not hold this fix: apply it again after loading."


@dataclass(frozen=True)
class Keep:
    """The modules that stay in fp32."""

    names: tuple[str, ...] = ()
    narrow: bool = True  # with 16-bit weights: whether their outputs are cast back


@dataclass
class Outcome:
    outputs: list[Tensor]  # the floats that the function returned
    inner: list[Tensor]  # those that the model returned, if the function's are single numbers
    gradients: dict[str, Tensor]

    def output_error(self, reference: "Outcome") -> float:
        return _worst(self.outputs, reference.outputs)

    def forward_error(self, reference: "Outcome") -> float:
        """A loss is an average, and hides much of the error of the outputs that it came from."""
        alike = [t.shape for t in self.inner] == [t.shape for t in reference.inner]
        inner = _worst(self.inner, reference.inner) if alike else 0.0
        return max(self.output_error(reference), inner)

    def gradient_errors(self, reference: "Outcome") -> dict[str, tuple[float, float]]:
        """For each weight, the norm of its gradient's error and that of its fp32 gradient."""
        return {
            name: gap_and_size(self.gradients.get(name, torch.zeros_like(wanted)), wanted)
            for name, wanted in reference.gradients.items()
        }


def joint_error(norms: list[tuple[float, float]]) -> float:
    """The relative error of several tensors taken as one."""
    return ratio(*(math.hypot(*(pair[i] for pair in norms)) for i in (0, 1)))


def _worst(values: list[Tensor], references: list[Tensor]) -> float:
    shapes = [[list(t.shape) for t in tensors] for tensors in (values, references)]
    if shapes[0] != shapes[1]:
        raise UsageError(
            f"run returned shapes {shapes[0]} in 16 bits and {shapes[1]} in fp32; return "
            "something whose shape does not depend on the values, such as the logits of one pass"
        )
    return max(map(relative_error, values, references), default=0.0)


def _floats(value: Any) -> list[Tensor]:
    found = (torch.view_as_real(t) if t.is_complex() else t for t in tensors_in(value))
    return [t for t in found if t.is_floating_point() and t.numel()]


class Pass(private.DispatchMode):
    """Draws random numbers in fp32 whatever the dtype, so that every pass gets the same ones."""

    supports_higher_order_operators = False

    def __init__(self) -> None:
        super().__init__()
        self.shared: set[int] = set()  # storages of the user's own weights
        self.originals: set[int] = set()  # the user's own weights and buffers
        self.overwritten: list[tuple[Tensor, Tensor]] = []

    def attach(self, model: nn.Module, original: nn.Module) -> None:
        """`model` is the copy of `original` that is about to run."""

    def finish(self, outputs: list[Tensor]) -> None:
        """The user's function has returned these."""

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        known, kwargs = facts(func), kwargs or {}
        if not self.originals.isdisjoint(map(id, args)):
            raise UsageError(
                "run used the original model instead of the copy that it was given; "
                "write lambda model: model(x)"
            )
        if known.decomposes:
            with self:
                return rerun_private.call_decomposed(func, args, kwargs)
        for tensor in filter(is_plain, known.written(args, kwargs)):
            if storage_id(tensor) in self.shared:
                self.shared.remove(storage_id(tensor))
                row = rerun_private.whole(tensor)
                self.overwritten.append((row, row.clone()))
        return self.call(known, args, kwargs)

    def call(self, known: Facts, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if "attention" in known.name or "rnn" in known.name or not known.is_random(args, kwargs):
            return known.op(*args, **kwargs)
        dtype = kwargs.get("dtype") or next((a.dtype for a in args if isinstance(a, Tensor)), None)
        if dtype not in HALF:
            return known.op(*args, **kwargs)
        drawn = call_in_fp32(known, args, kwargs, widen)
        if known.mutable:
            return known.written(args, kwargs)[0].copy_(drawn)
        if isinstance(drawn, Tensor):
            return drawn.to(dtype) if drawn.is_floating_point() else drawn
        return tuple(part.to(dtype) if part.is_floating_point() else part for part in drawn)


class Fp32Pass(Pass):
    """Nothing is rounded to 16 bits, even where the code itself asks for it."""

    def call(self, known: Facts, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        narrow = any(t.dtype in HALF for t in known.written(args, kwargs))
        if known.op.is_view or narrow:
            return known.op(*args, **kwargs)
        return call_in_fp32(known, args, kwargs, widen)


class _SameDropout(TorchFunctionMode):
    """A GPU picks its attention kernel by dtype, and each kernel draws other masks."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        place = {F.scaled_dot_product_attention: 4, F.multi_head_attention_forward: 10}.get(func)
        if place and (args[place] if len(args) > place else kwargs.get("dropout_p")):
            with sdpa_kernel(SDPBackend.MATH):
                return func(*args, **kwargs)
        return func(*args, **kwargs)


class _Detaching(TorchFunctionMode):
    """Lets `deepcopy` take a tensor that a module has kept from its last forward pass."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is Tensor.__deepcopy__ and not args[0].is_leaf:
            return args[0].detach().clone()
        return func(*args, **(kwargs or {}))


@dataclass(frozen=True)
class Trial:
    model: nn.Module
    run: Callable[[nn.Module], Any]
    dtype: torch.dtype
    autocast: bool
    gradients: bool
    device: torch.device
    loss_scale: float = 1.0

    def in_fp32(self) -> Outcome:
        model = self._copy().float()
        with turn_off_tf32():
            return self._execute(model, Fp32Pass(), torch.float32, self.loss_scale)

    def in_16_bits(self, keep: Keep | None = None, observer: Pass | None = None) -> Outcome:
        model, keep = self._copy(), keep or Keep()
        if self.autocast:
            for name in keep.names:
                fp32_island(model.get_submodule(name).float())
        else:
            cast_except(model, self.dtype, keep.names, narrow=keep.narrow)
        return self._execute(model, observer or Pass(), self.dtype, self.loss_scale)

    def code(self, keep: Keep) -> str:
        """What `in_16_bits` does about `keep`, for the user to paste."""
        names = "".join(f"    {json.dumps(name, ensure_ascii=False)},\n" for name in keep.names)
        listed = f"[\n{names}]" if len(keep.names) > 1 else f"[{names.strip(' ,' + chr(10))}]"
        if not self.autocast:
            narrow = "" if keep.narrow else ", narrow=False"
            return (
                f"keep = {listed}\n"
                f"ampteach.fixes.cast_except(model, {self.dtype}, keep{narrow})"
                f"  # in place of model.to({self.dtype})\n{_NOT_SAVED}"
            )
        half = any(p.dtype in HALF for p in self.model.parameters())
        return (
            f"keep = {listed}\nfor name in keep:\n"
            f"    ampteach.fixes.fp32_island(model.get_submodule(name){'.float()' * half})\n"
            f"{_NOT_SAVED}"
        )

    def _copy(self) -> nn.Module:
        """The weights' memory is shared with the original, and `Pass` undoes any write to it."""
        shared: dict[int, Any] = {}
        for weight in self.model.parameters():
            if type(weight) is nn.Parameter:
                twin = nn.Parameter(weight.data, weight.requires_grad)
                vars(twin).update(vars(weight))
                shared[id(weight)] = twin
        try:
            with _Detaching():
                return copy.deepcopy(self.model, shared)
        except Exception as error:
            raise UsageError(
                f"compare works on a copy of the model, and copy.deepcopy fails on this one "
                f"({type(error).__name__}: {error}); pass a part of it that can be copied"
            ) from error

    def _call(self, model: nn.Module) -> Any:
        try:
            return self.run(model)
        except RuntimeError as error:
            if self.gradients or "does not require grad" not in str(error):
                raise
            raise UsageError(
                "run takes a gradient, and compare calls it under no_grad; pass gradients=True, "
                "and return the loss without calling backward()"
            ) from error

    def _execute(self, model: nn.Module, mode: Pass, dtype: torch.dtype, scale: float) -> Outcome:
        mode.shared = {storage_id(p) for p in self.model.parameters() if is_plain(p)}
        mode.originals = set(map(id, [*self.model.parameters(), *self.model.buffers()]))
        inner: list[Tensor] = []
        with ExitStack() as stack:
            stack.callback(_restore, mode.overwritten)
            stack.enter_context(_same_random_numbers(self.device))
            stack.enter_context(torch.compiler.set_stance("force_eager"))
            if self.device.type == "cuda" and any(m.training for m in model.modules()):
                stack.enter_context(_SameDropout())
            stack.enter_context(torch.set_grad_enabled(self.gradients))
            entry = None if self.autocast and dtype in HALF else dtype
            calls = _guard_entrance(model, entry, inner)
            mode.attach(model, self.model)
            stack.enter_context(mode)
            enabled = self.autocast and dtype in HALF
            with torch.autocast(self.device.type, self.dtype, enabled):
                outputs = _floats(returned := self._call(model))
            if not outputs:
                raise UsageError(
                    f"run must return floating-point tensors, got {_kind_of(returned)}; "
                    "return the logits or the loss"
                )
            if not calls:
                raise UsageError("run called no module of the model that it was given")
            mode.finish(outputs)
            gradients = _gradients(model, outputs, scale) if self.gradients else {}
        scalars = all(t.numel() == 1 for t in outputs)
        return Outcome([t.detach() for t in outputs], inner if scalars else [], gradients)


def _kind_of(value: Any) -> str:
    return f"a {value.dtype} tensor" if isinstance(value, Tensor) else type(value).__name__


def _restore(overwritten: list[tuple[Tensor, Tensor]]) -> None:
    for row, saved in overwritten:
        row.copy_(saved)


@contextmanager
def _same_random_numbers(device: torch.device) -> Iterator[None]:
    numpy = sys.modules.get("numpy")  # not a dependency: only a program that uses it has its state
    python_state, numpy_state = random.getstate(), numpy and numpy.random.get_state()
    accelerator = "cuda" if device.type == "cpu" else device.type
    devices = [] if device.type == "cpu" else range(torch.get_device_module(device).device_count())
    try:
        with torch.random.fork_rng(devices, device_type=accelerator):
            yield
    finally:
        random.setstate(python_state)
        if numpy:
            numpy.random.set_state(numpy_state)


def _guard_entrance(
    model: nn.Module, dtype: torch.dtype | None, outputs: list[Tensor]
) -> list[int]:
    """Give each outermost call copies of its inputs, in `dtype`, and collect what it returns.

    Returns a list that is empty until a module has been called.
    """
    depth: list[int] = []

    def enter(module: nn.Module, args: Any, kwargs: Any) -> Any:
        depth[:] = [depth[0] + 1 if depth else 1]
        if depth[0] > 1 or private.current_node() is not None:
            return None
        copies: dict[int, Tensor] = {}

        def copied(value: Any) -> Any:
            if type(value) in (list, tuple):
                return type(value)(map(copied, value))
            if type(value) is dict:
                return {key: copied(item) for key, item in value.items()}
            if not (is_plain(value) and value.is_floating_point()):
                return value
            if id(value) not in copies:
                wanted = dtype if dtype and value.dtype != torch.float64 else value.dtype
                copies[id(value)] = value.to(wanted, copy=True)
            return copies[id(value)]

        return copied(args), copied(kwargs)

    def leave(module: nn.Module, args: Any, result: Any) -> None:
        depth[0] -= 1
        if depth[0] == 0 and private.current_node() is None:
            outputs.extend(t.detach() for t in _floats(result)[: _MOST_OUTPUTS - len(outputs)])

    for module in model.modules():
        if not isinstance(module, torch.jit.ScriptModule):
            module.register_forward_pre_hook(enter, with_kwargs=True, prepend=True)
            module.register_forward_hook(leave, always_call=True)
    return depth


def _gradients(model: nn.Module, outputs: list[Tensor], scale: float) -> dict[str, Tensor]:
    """Of the first single number among `outputs`, or else of a fixed random mix of the first."""
    outputs = [t for t in outputs if t.requires_grad]
    if not outputs:
        raise UsageError(
            "gradients=True needs an output that depends on a trainable weight; "
            "return the loss before .detach(), .item() or backward()"
        )
    loss = next((t for t in outputs if t.numel() == 1), outputs[0]).float()
    if loss.numel() > 1:
        mix = torch.randn(loss.shape, generator=torch.Generator().manual_seed(0), device="cpu")
        loss = (loss * mix.to(loss.device)).mean()
    weights = {name: p for name, p in model.named_parameters() if p.requires_grad}
    found = torch.autograd.grad(loss * scale, list(weights.values()), allow_unused=True)
    return {
        name: private.unobserved(_unscaled, gradient, scale)
        for name, gradient in zip(weights, found, strict=True)
        if gradient is not None
    }


def _unscaled(gradient: Tensor, scale: float) -> Tensor:
    return (gradient.to_dense() if gradient.is_sparse else gradient).float() / scale
