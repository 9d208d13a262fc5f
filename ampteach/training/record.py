"""The record of one training run."""

import math
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn

from ampteach.training.measurements.gradients import Histogram


class Run:
    """What happened during training, step by step.

    `history` has a list for `loss` (unscaled), `scale` (the one that the step used; 1 without a
    scaler) and `skipped`, and for anything else given to `record`. `metrics` holds held-out
    results, and `model` is as training left it. Runs of a case also carry their `variant`, `label`,
    `seed` and `settings`.
    """

    def __init__(
        self,
        model: nn.Module,
        optimizer: torch.optim.Optimizer | None = None,
        *,
        variant: str = "broken",
        label: str = "your loop",
    ) -> None:
        self.model = model
        self.history: dict[str, list[Any]] = {"loss": [], "scale": [], "skipped": []}
        self.metrics: dict[str, float] = {}
        self.variant, self.label = variant, label
        self.seed: int | None = None
        self.settings: dict[str, Any] = {}
        self.histogram: Histogram | None = None  # of the first step, where a widget draws it
        self._stepped = False
        self._scaler: torch.amp.GradScaler | None = None
        self._next_scale = 1.0
        if optimizer is not None:
            optimizer.register_step_post_hook(self._note_step)

    def _note_step(self, optimizer: torch.optim.Optimizer, args: Any, kwargs: Any) -> None:
        # GradScaler has no public skip flag. It withholds step(), except from a fused optimizer,
        # which is called every time and told through `found_inf`.
        self._stepped |= not getattr(optimizer, "found_inf", False)

    def record(
        self, loss: Tensor, scaler: torch.amp.GradScaler | None = None, **extra: Any
    ) -> None:
        """Note one step. Call it last in the loop, after `scaler.update()`."""
        skipped, self._stepped = not self._stepped, False
        if scaler is None or not scaler.is_enabled():
            scale = 1.0
        elif scaler is self._scaler:
            scale = self._next_scale
        else:  # a scaler not seen before: undo the back-off that it may just have made
            scale = scaler.get_scale() / (scaler.get_backoff_factor() if skipped else 1)
        self._scaler, self._next_scale = scaler, 1.0 if scaler is None else scaler.get_scale()
        for key, value in {"loss": loss, "scale": scale, "skipped": skipped, **extra}.items():
            plain = value.tolist() if isinstance(value, Tensor) else value
            self.history.setdefault(key, []).append(plain)

    @property
    def steps(self) -> int:
        return len(self.history["loss"])

    @property
    def skips(self) -> int:
        return sum(self.history["skipped"])

    @property
    def first_nonfinite(self) -> int | None:
        """The first step whose loss was NaN or infinite."""
        return next((i for i, v in enumerate(self.history["loss"]) if not math.isfinite(v)), None)

    @property
    def exploded_at(self) -> int | None:
        """The first step whose loss was non-finite, or over ten times the first in magnitude."""
        losses = self.history["loss"]
        wild = (not math.isfinite(v) or abs(v) > 10 * abs(losses[0]) for v in losses)
        return next((step for step, is_wild in enumerate(wild) if is_wild), None)

    def __repr__(self) -> str:
        metrics = "".join(f", {name} {value:.3g}" for name, value in self.metrics.items())
        return f"<Run: {self.steps} steps, {self.skips} skipped{metrics}>"


def all_finite(tensors: Iterable[Tensor]) -> bool:
    """Whether no tensor holds a NaN or an infinity."""
    return all(tensor.isfinite().all() for tensor in tensors)
