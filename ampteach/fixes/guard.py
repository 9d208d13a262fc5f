"""Keep a bad batch out of BatchNorm's running statistics."""

import warnings
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

_BATCHNORM = nn.modules.batchnorm._BatchNorm  # also the lazy kinds, and other libraries' subclasses


class BatchNormGuard:
    """Undo any update of running statistics that is non-finite or a sudden jump.

    GradScaler protects the weights from a bad batch; this does the same for the buffers. Build it
    once, before the loop. It works through hooks until `remove()` or the end of a `with` block,
    also after `convert_sync_batchnorm`. It adds nothing to `state_dict`, and never waits for the
    GPU.

    A jump is a channel whose running variance grows more than `max_jump` times in one batch, or
    whose mean moves as far on the same scale; `math.inf` allows every finite update. After
    `patience` jumps in a row the data is taken to have really changed, and the next is accepted.
    """

    def __init__(self, model: nn.Module, max_jump: float = 100.0, patience: int = 10) -> None:
        if not max_jump > 1:
            raise ValueError(f"max_jump must be above 1, got {max_jump}")
        if not patience >= 1:
            raise ValueError(f"patience must be at least 1, got {patience}")
        layers = {
            name: module
            for name, module in model.named_modules()
            if isinstance(module, _BATCHNORM) and module.running_var is not None
        }
        if not layers:
            raise ValueError(f"{type(model).__name__} has no BatchNorm statistics to guard")
        for name, layer in layers.items():
            if not all(nn.parameter.is_lazy(b) or b.isfinite().all() for b in layer.buffers()):
                raise ValueError(
                    f"the statistics of {name or 'this layer'} are already non-finite; "
                    "repair them with recalibrate_batchnorm first"
                )
        _warn_of_others(model)
        _make_compiled_code_notice_hooks()
        self._guards = {name: _LayerGuard(max_jump, patience) for name in layers}
        for name, layer in layers.items():
            self._guards[name].attach(layer)

    @property
    def rejected(self) -> dict[str, int]:
        """How many updates were undone, for each layer that had any. Log it: it means bad data."""
        counts = {name: int(guard.rejected) for name, guard in self._guards.items()}
        return {name: count for name, count in counts.items() if count}

    def remove(self) -> None:
        for guard in self._guards.values():
            guard.detach()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.remove()


class _LayerGuard:
    def __init__(self, max_jump: float, patience: int) -> None:
        self.max_jump, self.patience = max_jump, patience
        self.rejected = self.jumps_in_a_row = torch.tensor(0)
        self.before: list[Tensor] = []
        self.hooks: list[RemovableHandle] = []

    def attach(self, layer: nn.Module) -> None:
        self.hooks.append(layer.register_forward_pre_hook(self.remember))
        # Checkpointing ends its second forward pass by an exception from inside the layer.
        self.hooks.append(layer.register_forward_hook(self.check, always_call=True))

    def detach(self) -> None:
        while self.hooks:
            self.hooks.pop().remove()

    def remember(self, layer: Any, inputs: Any) -> None:
        if layer.training:
            self.before = [buffer.clone() for buffer in _statistics(layer)]

    def check(self, layer: Any, inputs: Any, output: Any) -> None:
        before, self.before = self.before, []
        if not before:
            return
        old_mean, old_var = (buffer.float() for buffer in before[:2])
        mean, var = layer.running_mean.float(), layer.running_var.float()
        finite = (mean + var).isfinite().all()
        # A quiet channel that wakes up is no jump, so none is held to less than the median.
        usual = old_var.maximum(_median(old_var)) + layer.eps
        jumped = (var + (mean - old_mean).square() > self.max_jump * usual).any()
        jumped &= (old_var != 1).any()  # a new layer's variance of 1 is only a placeholder
        streak = self.jumps_in_a_row.to(var.device)
        accept = finite & (~jumped | (streak >= self.patience))
        self.jumps_in_a_row = torch.where(accept, 0, streak + finite)
        self.rejected = self.rejected.to(var.device) + ~accept
        for buffer, old in zip(_statistics(layer), before, strict=True):
            # Through .data: autograd has saved these buffers, though training never reads them.
            buffer.data.copy_(torch.where(accept, buffer, old))


def _median(values: Tensor) -> Tensor:
    """torch 2.10 cannot compile `quantile`, and `median` takes the lower of two middle values."""
    ordered = values.sort().values
    return (ordered[(len(values) - 1) // 2] + ordered[len(values) // 2]) / 2


def _make_compiled_code_notice_hooks() -> None:
    """By default torch.compile goes on using a graph that it made for a layer without hooks."""
    if torch._dynamo.config.skip_nnmodule_hook_guards:
        torch._dynamo.config.skip_nnmodule_hook_guards = False
        torch.compiler.reset()


def _warn_of_others(model: nn.Module) -> None:
    left_out = [
        name
        for name, layer in model.named_modules()
        if getattr(layer, "running_var", None) is not None
        and not isinstance(layer, _BATCHNORM)
        and "Frozen" not in type(layer).__name__
    ]
    if left_out:
        warnings.warn(
            f"not guarded: {len(left_out)} layer(s), first {left_out[0]}, with running statistics "
            "but scripted or no subclass of torch's BatchNorm",
            stacklevel=3,
        )


def _statistics(layer: Any) -> tuple[Tensor, Tensor, Tensor]:
    return layer.running_mean, layer.running_var, layer.num_batches_tracked


def _follow_conversion(parent: nn.Module, name: str, new: nn.Module | None) -> None:
    """`convert_sync_batchnorm` replaces a layer by a new one that has the same statistics."""
    if not isinstance(new, _BATCHNORM) or new is (old := getattr(parent, name, None)):
        return
    if isinstance(old, _BATCHNORM) and new.running_var is old.running_var:
        for hook in list(old._forward_hooks.values()):
            if isinstance(guard := getattr(hook, "__self__", None), _LayerGuard):
                guard.attach(new)


nn.modules.module.register_module_module_registration_hook(_follow_conversion)
