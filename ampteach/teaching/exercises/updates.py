"""The check of one fp16 update from several micro-batches, which lessons 01 and 11 share.

Clipping hides a gradient of the wrong size, so the trials set the true gradient's norm: far below
the limit of 1, just below it, just above it and far above it.
"""

import copy
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.utils import parameters_to_vector

from ampteach.teaching.exercises.judging import (
    Mistake,
    matching_fault,
    need,
    need_close,
    need_fp16,
    same,
)
from ampteach.training.tasks.data import Batch

Loss = Callable[[nn.Module, list[Batch]], Tensor]

_LR = 0.1
_NORM_TOLERANCE, _TOLERANCE = 0.01, 0.03  # fp16's rounding changes the direction more than the norm


class _Trial(NamedTuple):
    batch: int
    norm: float  # of the true gradient, before clipping
    scale: float
    grows: bool = False  # whether an applied update doubles the scale
    planted: float | None = None  # in one entry of one gradient


_ORDINARY = (
    _Trial(0, 0.01, 256),
    _Trial(1, 0.95, 512, grows=True),
    _Trial(0, 1.05, 512),
    _Trial(1, 20, 256),
)
_OVERFLOWS = {
    "the gradients overflow": _Trial(0, 0.5, 2.0**40),
    "one entry of a gradient is inf": _Trial(0, 0.5, 256, planted=math.inf),
    "one entry of a gradient is NaN": _Trial(0, 0.5, 256, planted=math.nan),
}


@dataclass
class _Outcome:
    applied: Tensor = field(init=False)  # the change of the weights, over minus the learning rate
    scale: float = field(init=False)
    scheduler_steps: int = field(init=False)
    steps: list[int] = field(default_factory=list)  # at each update, the scheduler's steps so far
    dtypes: set[torch.dtype] = field(default_factory=set)


def _clipped(gradient: Tensor) -> Tensor:
    return gradient / max(1, gradient.norm().item())


class UpdateCheck:
    """`update(model, optimizer, scheduler, scaler, micro_batches)` is the reader's answer.

    `loss` is the right one for a whole batch, and `wrong_losses` are faults for `matching_fault`.
    """

    def __init__(
        self,
        update: Callable[..., object],
        model: nn.Module,
        batches: Sequence[list[Batch]],
        loss: Loss,
        wrong_losses: Mapping[str, Loss],
    ) -> None:
        self.update, self.model, self.batches = update, model, batches
        self.wrong_losses = wrong_losses
        self.true = [self._gradient(loss, batch) for batch in batches]

    def examine(self, scheduled: bool) -> None:
        outcomes = [self._run(trial) for trial in _ORDINARY]
        for trial, outcome in zip(_ORDINARY, outcomes, strict=True):
            self._need_applied(trial, outcome, partial(self._cause, outcomes))
            if scheduled:
                _need_one_scheduler_step(trial, outcome)
        for what, trial in _OVERFLOWS.items():
            outcome = self._run(trial)
            need(not outcome.applied.any(), f"When {what}, the update is applied. Skip it.")
            moves = "stays at" if outcome.scale == trial.scale else f"goes from {trial.scale:g} to"
            need(
                outcome.scale == trial.scale / 2,
                f"When {what}, the scale should halve. It {moves} {outcome.scale:g}.",
            )
            need(
                not outcome.scheduler_steps,
                f"When {what}, the update is skipped, but the scheduler still takes a step.",
            )
        self._need_fresh_gradients()

    def _gradient(self, loss: Loss, batch: list[Batch]) -> Tensor:
        weights = list(self.model.parameters())
        return parameters_to_vector(torch.autograd.grad(loss(self.model, batch), weights))

    def _gain(self, trial: _Trial) -> float:
        return trial.norm / self.true[trial.batch].norm().item()

    def _right(self, trial: _Trial) -> Tensor:
        return self._gain(trial) * self.true[trial.batch]

    def _run(self, trial: _Trial, model: nn.Module | None = None) -> _Outcome:
        """One call of the answer. A `model` that is passed in keeps what is left in `.grad`."""
        model = copy.deepcopy(self.model) if model is None else model
        model.load_state_dict(self.model.state_dict())
        weights, gain, outcome = list(model.parameters()), self._gain(trial), _Outcome()
        optimizer = torch.optim.SGD(weights, _LR)
        scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda _: 1)
        scaler = torch.amp.GradScaler(
            weights[0].device.type, trial.scale, growth_interval=1 if trial.grows else 2000
        )
        layer = next(module for module in model.modules() if isinstance(module, nn.Linear))
        hooks = [
            *(weight.register_hook(lambda gradient: gain * gradient) for weight in weights),
            layer.register_forward_hook(lambda *call: outcome.dtypes.add(call[-1].dtype)),
            optimizer.register_step_post_hook(
                lambda *_: outcome.steps.append(scheduler.last_epoch)
            ),
        ]
        if trial.planted is not None:
            hooks.append(weights[1].register_hook(partial(plant, value=trial.planted)))
        self.update(model, optimizer, scheduler, scaler, list(self.batches[trial.batch]))
        for hook in hooks:
            hook.remove()
        before, after = (parameters_to_vector(m.parameters()) for m in (self.model, model))
        outcome.applied = (before - after).detach() / _LR
        outcome.scale, outcome.scheduler_steps = scaler.get_scale(), scheduler.last_epoch
        return outcome

    def _need_applied(self, trial: _Trial, outcome: _Outcome, cause: Callable[[], str]) -> None:
        need_fp16(outcome.dtypes)
        need(
            len(outcome.steps) == 1,
            f"The optimizer stepped {len(outcome.steps)} times, and should step once.",
        )
        right, norm = _clipped(self._right(trial)), outcome.applied.norm().item()
        clipping = "should be clipped to 1" if trial.norm > 1 else "needs no clipping"
        need(
            math.isclose(norm, min(trial.norm, 1), rel_tol=_NORM_TOLERANCE),
            f"The whole batch's gradient has a norm of {trial.norm:g}, which {clipping}. The "
            f"gradient that you apply has a norm of {norm:.3g}.",
            cause,
        )
        what = "The gradient that you apply has the right norm, but its direction"
        need_close(outcome.applied, right, _TOLERANCE, what, cause)
        wanted = trial.scale * (2 if trial.grows else 1)
        moves = f"take the scale from {trial.scale:g} to" if trial.grows else "keep the scale at"
        need(
            outcome.scale == wanted,
            f"After this update, scaler.update() would {moves} {wanted:g}. Your function leaves "
            f"it at {outcome.scale:g}.",
        )

    def _cause(self, outcomes: list[_Outcome]) -> str:
        found = [outcome.applied for outcome in outcomes]
        scaled = (g.norm() * trial.scale for g, trial in zip(found, _ORDINARY, strict=True))
        if all(same(norm, 1, _NORM_TOLERANCE) for norm in scaled):
            return (
                "In every trial that norm is 1 divided by the loss scale. That is what you get if "
                "the gradients are clipped while they are still scaled. Unscale them first."
            )
        faults: dict[str, Any] = {
            "the gradient's norm is not clipped.": [self._right(trial) for trial in _ORDINARY]
        }
        for words, loss in self.wrong_losses.items():
            wrong = [self._gradient(loss, batch) for batch in self.batches]
            faults[words] = [_clipped(self._gain(t) * wrong[t.batch]) for t in _ORDINARY]
        return matching_fault(list, found, faults, _TOLERANCE)

    def _need_fresh_gradients(self) -> None:
        """The second call was right on a new model, so only what is left in `.grad` differs."""
        second = _ORDINARY[0]
        firsts = {"an applied": _ORDINARY[1], "a skipped": _OVERFLOWS["the gradients overflow"]}
        for kind, first in firsts.items():
            model = copy.deepcopy(self.model)
            self._run(first, model)
            left = any(p.grad is not None and p.grad.any() for p in model.parameters())
            if not same(self._run(second, model).applied, self._right(second), _TOLERANCE):
                raise Mistake(
                    f"An update that is right on its own goes wrong after {kind} update.",
                    "The old gradients are still in .grad. Clear them." if left else "",
                )


def _need_one_scheduler_step(trial: _Trial, outcome: _Outcome) -> None:
    need(
        outcome.scheduler_steps == 1,
        f"In an applied update after which the scale {'doubles' if trial.grows else 'stays'}, the "
        f"scheduler takes {outcome.scheduler_steps} steps. It should take one.",
    )
    need(
        outcome.steps == [0],
        "The scheduler steps before the optimizer, so the update uses the next learning rate.",
    )


def plant(values: Tensor, value: float) -> Tensor:
    """A copy with `value` in one entry, which is neither the first nor the last."""
    flat = values.flatten().clone()
    flat[len(flat) // 2] = value
    return flat.view(values.shape)
