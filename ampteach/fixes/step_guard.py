"""Skip an update whose gradients are not finite. In bf16 and fp32 no GradScaler does that."""

import math

import torch
from torch import nn


class NonFiniteGradientsError(RuntimeError):
    """So many steps in a row were skipped that skipping cannot be the cure."""


class StepGuard:
    """Call `guard.step()` in place of `optimizer.step()`, in a loop that has no GradScaler.

    It clips the gradients to `max_norm`, if that is given. After `patience` skips in a row it
    raises NonFiniteGradientsError. `skipped` counts the skips, and `norm` is the last gradient
    norm, before clipping. Reading that norm waits for the GPU, once a step.
    """

    def __init__(
        self, optimizer: torch.optim.Optimizer, max_norm: float | None = None, patience: int = 10
    ) -> None:
        if not isinstance(optimizer, torch.optim.Optimizer):
            raise TypeError(f"StepGuard takes an optimizer, got {type(optimizer).__name__}")
        if max_norm is not None and not max_norm > 0:
            raise ValueError(f"max_norm must be above 0 or None, got {max_norm}")
        if not patience >= 1:
            raise ValueError(f"patience must be at least 1, got {patience}")
        self.optimizer, self.max_norm, self.patience = optimizer, max_norm, patience
        self.skipped, self.norm = 0, math.nan
        self._in_a_row = 0

    def step(self) -> bool:
        """Update the weights if every gradient is finite, and say whether it did.

        Like `optimizer.step()`, it leaves clearing the gradients to you.
        """
        weights = [weight for group in self.optimizer.param_groups for weight in group["params"]]
        gradients = [weight.grad for weight in weights if weight.grad is not None]
        norm = nn.utils.get_total_norm([_measurable(gradient) for gradient in gradients])
        if hasattr(norm, "full_tensor"):  # under FSDP2 each rank has measured only its shards
            norm = norm.full_tensor()
        self.norm = norm.item()
        if math.isfinite(self.norm):
            if self.max_norm is not None:
                nn.utils.clip_grads_with_norm_(weights, self.max_norm, norm)
            self.optimizer.step()
            self._in_a_row = 0
            return True
        self.skipped += 1
        self._in_a_row += 1
        if self._in_a_row >= self.patience:
            raise NonFiniteGradientsError(
                f"the gradient norm was not finite on {self._in_a_row} steps in a row, and "
                "none of them was applied. Look for non-finite weights or data, a loss that "
                "divides by zero, or gradients that are not cleared after a skipped step."
            )
        return False


def _measurable(gradient: torch.Tensor) -> torch.Tensor:
    """A tensor with the same norm. That of a finite fp16 gradient may not fit fp16."""
    values = gradient.coalesce().values() if gradient.is_sparse else gradient
    if values.dtype == torch.float16:
        return torch.linalg.vector_norm(values, dtype=torch.float32)
    return values
