"""One pass of `run` over the reader's own model: in fp32, in 16 bits, or with a fix applied.

Every pass happens inside a snapshot, so it starts from the same state and the same random numbers,
and leaves no trace. A cast acts on stand-ins for the parameters, never on the reader's own.
"""

import copy
import inspect
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass, field
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.overrides import TorchFunctionMode

import ampteach
from ampteach.diagnose.compare._torch_private import no_reentrant_checkpoints
from ampteach.diagnose.compare.masks import Masks
from ampteach.diagnose.compare.outcome import Outcome
from ampteach.diagnose.compare.state import Snapshot
from ampteach.diagnose.core import _torch_private as private
from ampteach.diagnose.core.operators import Operator, operator_of
from ampteach.diagnose.core.tensors import HALF, holds_numbers, readable, tensors_in
from ampteach.diagnose.experiment.rerun.shadows import call_in_fp32
from ampteach.errors import UsageError
from ampteach.fixes import in_fp32
from ampteach.fixes.fp32.nested import widen
from ampteach.precision.device import turn_off_tf32

_MOST_OUTPUTS = 8  # of the model's own, kept since a loss or a token id hides their error
_NO_GRADIENT = (
    "gradients=True needs an output that depends on a trainable weight of the model; "
    "return the loss before .detach(), .item() or backward()"
)


class Pass(private.DispatchMode):
    """Has every write undone later, and draws random numbers in fp32, so that all passes agree."""

    supports_higher_order_operators = False

    def __init__(self) -> None:
        super().__init__()
        self.state = Snapshot()
        self.returned: list[Tensor] = []  # by the first few outermost calls of the model
        self.rounded_writes = False

    def attach(self, trial: "Trial", unrounded: dict[str, Tensor]) -> None:
        """The model is about to run. `unrounded` has its weights and buffers before any cast."""

    def finish(self, outcome: Outcome) -> None:
        """`run` has returned."""

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        known, kwargs = operator_of(func), kwargs or {}
        if known.decomposes:
            with self:
                return private.decompose(func, *args, **kwargs)
        self.state.before_write(written := known.written(args, kwargs))
        self.rounded_writes |= any(tensor.dtype in HALF for tensor in written)
        result = self.call(known, args, kwargs)
        if not (known.mutable or func.is_view or known.name.startswith(("unsafe", "_unsafe"))):
            self.state.made(tensors_in(result))
        return result

    def call(self, known: Operator, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if "attention" in known.name or "rnn" in known.name or not known.is_random(args, kwargs):
            return known.op(*args, **kwargs)
        dtype = kwargs.get("dtype") or next((a.dtype for a in args if isinstance(a, Tensor)), None)
        if dtype not in HALF:
            return known.op(*args, **kwargs)
        drawn = call_in_fp32(known, args, kwargs)
        if known.mutable:
            return known.written(args, kwargs)[0].copy_(drawn)
        if isinstance(drawn, Tensor):
            return drawn.to(dtype) if drawn.is_floating_point() else drawn
        return tuple(part.to(dtype) if part.is_floating_point() else part for part in drawn)


class _SameDropout(TorchFunctionMode):
    """A GPU picks its attention kernel by dtype, and each kernel draws other masks."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        place = {F.scaled_dot_product_attention: 4, F.multi_head_attention_forward: 10}.get(func)
        drops = place and (args[place] if len(args) > place else kwargs.get("dropout_p"))
        with sdpa_kernel(SDPBackend.MATH) if drops else nullcontext():
            return func(*args, **kwargs)


@dataclass(frozen=True)
class Trial:
    model: nn.Module
    run: Callable[[nn.Module], Any]
    dtype: torch.dtype
    device: torch.device
    autocast: bool
    cast_weights: bool
    cast_inputs: bool
    gradients: bool
    loss_scale: float = 1.0
    masks: Masks = field(default_factory=Masks)

    def in_fp32(self, mode: Pass) -> Outcome:
        with self._snapshot(mode), turn_off_tf32():
            if self.gradients:  # a gradient has the dtype of its weight
                self._replace_parameters(widen)
            mode.state.widen_state()
            return self._execute(mode, wide=True)

    def in_16_bits(self, mode: Pass, fix: str = "") -> Outcome:
        """`fix` is code, and runs just as it is printed."""
        unrounded = dict(self.model.named_parameters()) | dict(self.model.named_buffers())
        with self._snapshot(mode):
            if self.cast_weights or self.gradients:  # the same weights as in fp32 have stand-ins
                self._replace_parameters(lambda weight: weight)
            if fix:
                exec(fix, {"ampteach": ampteach, "torch": torch, "model": self.model})
            elif self.cast_weights:
                self.model.half() if self.dtype == torch.float16 else self.model.bfloat16()
            mode.attach(self, unrounded)
            return self._execute(mode, wide=False)

    def _replace_parameters(self, change: Callable[[Tensor], Tensor]) -> None:
        """Those that are 16-bit or will be, by stand-ins that share their memory.

        A cast of the originals would detach DDP's hooks.
        """
        weights = (w for w in self.model.parameters() if self.cast_weights or w.dtype in HALF)
        stand_ins = {weight: copy.copy(weight) for weight in weights}
        for weight in stand_ins.values():
            weight.data = change(weight.data)
        for own in map(private.own_parameters, self.model.modules()):
            own.update({name: stand_ins[w] for name, w in own.items() if w in stand_ins})

    def _snapshot(self, mode: Pass) -> Snapshot:
        mode.state.add(self.model)
        mode.state.add_optimizers()
        mode.state.add_random_state(self.device)
        torch.clear_autocast_cache()  # which outlives our block if the caller has one open
        mode.state.callback(torch.clear_autocast_cache)
        # nn.Transformer's fused path, with its nested tensors, can be neither observed nor widened.
        mha = torch.backends.mha
        mode.state.callback(mha.set_fastpath_enabled, mha.get_fastpath_enabled())
        mha.set_fastpath_enabled(False)
        return mode.state

    def _execute(self, mode: Pass, wide: bool) -> Outcome:
        calls = _Calls(self, mode, wide)
        dropout = self.device.type == "cuda" and any(m.training for m in self.model.modules())
        change = in_fp32() if wide else torch.autocast(self.device.type, self.dtype, self.autocast)
        with (
            torch.compiler.set_stance("force_eager"),
            torch.set_grad_enabled(self.gradients),
            no_reentrant_checkpoints() if self.gradients else nullcontext(),
            _SameDropout() if dropout else nullcontext(),
            mode,
        ):
            with change:
                returned = self._call()
            outcome = Outcome(returned, mode.returned, self.masks)
            if not outcome.outputs:
                kind = type(returned).__name__
                if isinstance(returned, Tensor) and not returned.numel():
                    kind = "an empty tensor"
                raise UsageError(f"run must return tensors or numbers, got {kind}")
            if not calls.count:
                raise UsageError("run called no module of the model that it was given")
            mode.finish(outcome)
            if self.gradients:
                outcome.gradients = self._gradients(outcome, 1.0 if wide else self.loss_scale)
        # They may be views of a buffer or a cache, which is about to be restored.
        outcome.outputs = {path: t.detach().clone() for path, t in outcome.outputs.items()}
        return outcome

    def _call(self) -> Any:
        try:
            return self.run(self.model)
        except RuntimeError as error:
            if self.gradients or "does not require grad" not in str(error):
                raise
            raise UsageError(
                "run takes a gradient, and compare calls it under no_grad; pass gradients=True, "
                "and return the loss without calling backward()"
            ) from error

    def _gradients(self, outcome: Outcome, scale: float) -> dict[str, Tensor]:
        """Of the first single number that was returned, or else of a fixed mix of the first."""
        outputs = [tensor for tensor in outcome.floats if tensor.requires_grad]
        weights = {name: p for name, p in self.model.named_parameters() if p.requires_grad}
        if not (outputs and weights):
            raise UsageError(_NO_GRADIENT)
        loss = next((t for t in outputs if t.numel() == 1), outputs[0]).float()
        if loss.numel() > 1:
            mix = torch.randn(loss.shape, generator=torch.Generator().manual_seed(0), device="cpu")
            loss = (loss * mix.to(loss.device).masked_fill(self.masks.hidden(loss), 0)).mean()
        found = torch.autograd.grad(loss * scale, list(weights.values()), allow_unused=True)
        if all(gradient is None for gradient in found):
            raise UsageError(_NO_GRADIENT)
        return {
            name: private.unobserved(lambda g: g.to_dense().float() / scale, gradient)
            for name, gradient in zip(weights, found, strict=True)
            if gradient is not None
        }


class _Calls:
    """Hooks that read the masks, and see to the inputs and outputs of each outermost call."""

    def __init__(self, trial: Trial, mode: Pass, wide: bool) -> None:
        self.trial, self.state, self.returned, self.wide = trial, mode.state, mode.returned, wide
        self.count = self.depth = 0
        self._cast: list[tuple[Tensor, Tensor]] = []  # the inputs of this call, and their casts
        for module in trial.model.modules():
            if not isinstance(module, torch.jit.ScriptModule):
                module.register_forward_pre_hook(self._enter, with_kwargs=True, prepend=True)
                module.register_forward_hook(self._leave, always_call=True)

    def _enter(self, module: nn.Module, args: Any, kwargs: Any) -> Any:
        self.count, self.depth = self.count + 1, self.depth + 1
        names = list(inspect.signature(module.forward).parameters) if len(args) > 1 else [""]
        given = dict(zip(names, args, strict=False)) | kwargs
        private.unobserved(self.trial.masks.see_call, module, given)
        if self.depth > 1 or private.current_node() is not None:
            return None
        private.unobserved(self.state.add, (*args, *kwargs.values()))
        if self.wide:
            private.unobserved(self.state.widen_state)
        return self._narrow((args, kwargs)) if self.trial.cast_inputs and not self.wide else None

    def _narrow(self, value: Any) -> Any:
        """Lists and dictionaries are changed in place, since the model may write to them."""
        if type(value) is tuple:
            return tuple(map(self._narrow, value))
        if isinstance(value, list | dict):
            for key, part in list(value.items() if isinstance(value, dict) else enumerate(value)):
                value[key] = self._narrow(part)
        elif holds_numbers(value) and value.dtype in {torch.float32, *HALF} - {self.trial.dtype}:
            if not any(value is original for original, _ in self._cast):
                self._cast.append((value, value.to(self.trial.dtype)))
            return next(cast for original, cast in self._cast if original is value)
        return value

    def _leave(self, module: nn.Module, args: Any, result: Any) -> None:
        self.depth -= 1
        if self.depth == 0 and private.current_node() is None:
            floats = [t.detach() for t in tensors_in(result) if readable(t)]
            self.returned += floats[: _MOST_OUTPUTS - len(self.returned)]
            while self._cast:
                original, cast = self._cast.pop()
                if not torch.allclose(cast, original.to(cast.dtype), 0, 0, equal_nan=True):
                    original.detach().copy_(cast.detach())  # the model has written to it
