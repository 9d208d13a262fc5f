"""What training did in one run: its losses, its first gradients, and its scaler's skipped steps."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.amp import GradScaler
from torch.optim import Optimizer
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

from ampteach.diagnose.bisect.running import _torch_private as private
from ampteach.diagnose.core._torch_private import local_shard, unobserved
from ampteach.diagnose.experiment.reach import wrapped

COMPARED_STEPS = 3
NUDGE = 2.0**-9  # bf16's largest relative rounding error


@dataclass
class History:
    losses: list[float] = field(default_factory=list)  # one for each backward pass, unscaled
    gradients: list[list[float]] = field(default_factory=list)  # norms, as they were applied
    optimizers: int = 0  # that have stepped in turn
    scales: list[float] = field(default_factory=list)  # at each backward pass with a scaler
    scaler_steps: int = 0
    skipped: int = 0
    weights_finite: bool = True
    starts_ranks: bool = False


class Recorder:
    """With a `nudge`, that seed moves the first weights as a rounding would."""

    def __init__(self, nudge: int | None) -> None:
        self._nudge, self._history = nudge, History()
        self._losses: list[tuple[Tensor, Tensor | None]] = []
        self._scale: Tensor | None = None  # of the loss of the next backward pass
        self._skips: list[list[Tensor]] = []
        self._stepped: set[int] = set()
        self._latest: Optimizer | None = None
        self.passes = 0  # backward passes so far

    @contextmanager
    def hooks(self) -> Iterator[None]:
        spawn = sys.modules["torch.multiprocessing.spawn"]
        with (
            wrapped(*private.BACKWARD_PASS, self._backward),
            wrapped(GradScaler, "scale", self._scaled),
            wrapped(GradScaler, "step", self._scaler_step),
            wrapped(spawn, "start_processes", self._spawn),
            wrapped(torch.multiprocessing, "start_processes", self._spawn),
            register_optimizer_step_pre_hook(self._before_step),
            register_optimizer_step_post_hook(self._after_step),
        ):
            yield

    def result(self, can_read: bool) -> History:
        history = self._history
        if not can_read:
            return history
        for loss, scale in self._losses:
            history.scales += [] if scale is None else [float(scale)]
            history.losses.append(float(loss if scale is None else loss / scale))
        history.scaler_steps = len(self._skips)
        history.skipped = sum(any(map(float, flags)) for flags in self._skips)
        # A weight may hold -inf on purpose, as a mask.
        history.weights_finite = not any(w.isnan().any() for w in _weights(self._latest))
        distributed = torch.distributed
        if distributed.is_available() and distributed.is_initialized():
            history.starts_ranks |= distributed.get_world_size() > 1
        return history

    def _backward(self, run: Callable[..., Any], tensors: Any, *args: Any, **kwargs: Any) -> Any:
        self.passes += 1
        is_outermost = private.current_node() is None and kwargs.get("accumulate_grad")
        if is_outermost and len(tensors) == 1 and isinstance(tensors[0], Tensor):
            unobserved(self._note_loss, local_shard(tensors[0]))
        return run(tensors, *args, **kwargs)

    def _note_loss(self, loss: Tensor) -> None:
        if loss.numel() == 1:
            self._losses.append((loss.detach().to(torch.float32, copy=True), self._scale))
        self._scale = None

    def _scaled(self, scale: Callable[..., Any], scaler: GradScaler, *args: Any, **kw: Any) -> Any:
        result = scale(scaler, *args, **kw)
        if scaler.is_enabled() and (factor := private.scale_of(scaler)) is not None:
            self._scale = unobserved(torch.clone, factor)
        return result

    def _scaler_step(
        self, step: Callable[..., Any], scaler: GradScaler, optimizer: Any, *args: Any, **kw: Any
    ) -> Any:
        result = step(scaler, optimizer, *args, **kw)
        if scaler.is_enabled():
            self._skips.append([local_shard(f) for f in private.found_infs(scaler, optimizer)])
        return result

    def _spawn(self, start: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        self._history.starts_ranks = True
        return start(*args, **kwargs)

    def _before_step(self, optimizer: Optimizer, args: Any, kwargs: Any) -> None:
        if id(optimizer) not in self._stepped:
            self._stepped.add(id(optimizer))
            self._history.optimizers += 1
            if self._nudge is not None:
                unobserved(self._move_weights, optimizer, self._nudge)
        self._latest = optimizer

    def _move_weights(self, optimizer: Optimizer, seed: int) -> None:
        generator = torch.Generator().manual_seed(seed)
        for weight in _weights(optimizer):
            noise = torch.rand(weight.shape, generator=generator, device="cpu") * 2 - 1
            weight.data.mul_(1 + NUDGE * noise.to(weight.device))

    def _after_step(self, optimizer: Optimizer, args: Any, kwargs: Any) -> None:
        if len(self._history.gradients) < COMPARED_STEPS:  # after: a fused step unscales them
            self._history.gradients.append(unobserved(_gradient_norms, optimizer))


def _parameters(optimizer: Optimizer | None) -> list[Tensor]:
    return [p for group in optimizer.param_groups for p in group["params"]] if optimizer else []


def _weights(optimizer: Optimizer | None) -> list[Tensor]:
    return [local_shard(weight) for weight in _parameters(optimizer)]


def _gradient_norms(optimizer: Optimizer) -> list[float]:
    gradients = (local_shard(p.grad) for p in _parameters(optimizer) if p.grad is not None)
    return [float(gradient.norm()) for gradient in gradients]
