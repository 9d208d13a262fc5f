"""Lesson 01: write a loss scaler, and fix an update that accumulates and clips."""

import math
from contextlib import nullcontext
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.utils import parameters_to_vector

from ampteach.cases.probes.scaler_habits import new_classifier
from ampteach.precision.device import autocast
from ampteach.teaching.exercises.exercise import Exercise
from ampteach.teaching.exercises.judging import Mistake, need, number, same
from ampteach.teaching.exercises.updates import UpdateCheck, plant
from ampteach.training.tasks.data import Batch, fashion_batches

# Each run has a first scale, a growth interval, a number of steps, and the steps at which one entry
# of one gradient is made non-finite. The second overflows by itself. The third sinks below 1.
_RUNS: tuple[tuple[float, int, int, dict[int, float]], ...] = (
    (2.0**8, 3, 26, {7: math.inf, 10: math.nan, 12: -math.inf, 13: math.inf}),
    (2.0**21, 5, 18, {}),
    (2.0, 4, 4, {0: math.inf, 1: math.nan}),
)
_EXACT = 1e-6  # dividing by a power of two does not round


class MyScaler:
    def __init__(self, value: float, growth_interval: int) -> None:
        self.value, self.growth_interval = value, growth_interval
        self.good_steps = 0

    def scale(self, loss: torch.Tensor) -> torch.Tensor:
        return loss * self.value

    def step(self, optimizer: torch.optim.Optimizer) -> None:
        grads = [p.grad for group in optimizer.param_groups for p in group["params"]]
        for grad in grads:
            grad /= self.value
        self.finite = all(grad.isfinite().all() for grad in grads)
        if self.finite:
            optimizer.step()

    def update(self) -> None:
        self.good_steps = self.good_steps + 1 if self.finite else 0
        if not self.finite:
            self.value /= 2
        elif self.good_steps == self.growth_interval:
            self.value, self.good_steps = self.value * 2, 0


def _examine_scaler(answer: Any, device: torch.device) -> str:
    for scale, interval, steps, planted in _RUNS:
        own = answer(scale, interval)
        stock = torch.amp.GradScaler(device.type, scale, growth_interval=interval)
        scaled = number(own.scale(torch.tensor(3.0, device=device)))
        need(scaled == 3 * scale, f"At scale {scale:g}, scale() turns a loss of 3 into {scaled:g}.")
        runs = [_Training(scaler, device) for scaler in (own, stock)]
        in_a_row = 0
        for step, batch in enumerate(fashion_batches(steps, device=device)):
            before = stock.get_scale()
            found, right = (run.step(batch, step, planted.get(step)) for run in runs)
            after = stock.get_scale()
            where = f"On step {step} of a run with growth_interval={interval}"
            _need_same_update(found, right, before, where, planted.get(step))
            in_a_row = in_a_row + 1 if after == before else 0
            if after < before:
                rule = "It halves the scale after a skipped update."
            elif after > before:
                rule = f"It doubles the scale after {interval} updates in a row."
            else:
                rule = f"It counts from 0 after each skip and each doubling, and is at {in_a_row}."
            value = number(own.value)
            need(
                value == after,
                f"{where}, your scale goes from {before:g} to {value:g}, and GradScaler's to "
                f"{after:g}. {rule}",
            )
    steps = sum(run[2] for run in _RUNS)
    return f"It has the same scale and applies the same gradients as GradScaler, in {steps} steps."


class _Training:
    """A classifier that is trained with one scaler. Its optimizer has two parameter groups."""

    def __init__(self, scaler: Any, device: torch.device) -> None:
        self.scaler, self.model = scaler, new_classifier(device=device)
        self.weights = list(self.model.parameters())
        groups = [{"params": self.weights[:2]}, {"params": self.weights[2:]}]
        self.optimizer = torch.optim.SGD(groups, lr=0.05)
        self.applied: list[Tensor] = []
        self.optimizer.register_step_pre_hook(self._note)

    def _note(self, *_: object) -> None:
        gradients = (torch.zeros_like(p) if p.grad is None else p.grad for p in self.weights)
        self.applied.append(parameters_to_vector(gradients))

    def step(self, batch: Batch, step: int, planted: float | None) -> list[Tensor]:
        """The gradients that the optimizer got, at each call of its `step`."""
        self.applied = []
        self.optimizer.zero_grad()
        with autocast(batch[0].device, "fp16"):
            loss = F.cross_entropy(self.model(batch[0]), batch[1])
        weight = self.weights[step % len(self.weights)]
        spoil = partial(plant, value=planted or 0)
        with weight.register_hook(spoil) if planted else nullcontext():
            self.scaler.scale(loss).backward()
        self.scaler.step(self.optimizer)
        self.scaler.update()
        return self.applied


def _need_same_update(
    found: list[Tensor], right: list[Tensor], scale: float, where: str, planted: float | None
) -> None:
    if not right:
        what = f"one entry of one gradient was {planted}" if planted else "the gradients overflowed"
        need(not found, f"{where}, {what}. GradScaler skipped the update, and you applied it.")
        return
    need(
        len(found) == 1,
        f"{where}, all gradients were finite. The optimizer stepped {len(found)} times, and should "
        "step once.",
    )
    if not same(found[0], right[0], _EXACT):
        raise Mistake(
            f"{where}, the gradients that you pass to the optimizer differ from GradScaler's.",
            "Yours are still multiplied by the scale. Divide them by it, in place, before the step."
            if same(found[0], scale * right[0], _EXACT)
            else "",
        )


def one_update(
    model: nn.Module, optimizer: torch.optim.Optimizer, scaler: torch.amp.GradScaler, parts: list
) -> None:
    optimizer.zero_grad()
    for images, labels in parts:
        with torch.autocast(images.device.type, torch.float16):
            loss = F.cross_entropy(model(images), labels) / len(parts)
        scaler.scale(loss).backward()
    scaler.unscale_(optimizer)
    nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    scaler.step(optimizer)
    scaler.update()


def _whole_loss(model: nn.Module, parts: list[Batch]) -> Tensor:
    images, labels = (torch.cat(part) for part in zip(*parts, strict=True))
    return F.cross_entropy(model(images), labels)


def _examine_update(answer: Any, device: torch.device) -> str:
    batches = [
        list(zip(images.chunk(4), labels.chunk(4), strict=True))
        for images, labels in fashion_batches(2, device=device)
    ]
    model = new_classifier(device=device)
    model[2] = nn.Tanh()  # a ReLU that rounding switches off would change the gradient by a jump
    wrong_losses = {
        "the parts' losses are summed. Average them.": lambda model, parts: (
            len(parts) * _whole_loss(model, parts)
        ),
        "only the last part's gradient is kept.": lambda model, parts: (
            _whole_loss(model, parts[-1:]) / len(parts)
        ),
    }

    def update(model: nn.Module, optimizer: Any, scheduler: Any, scaler: Any, parts: Any) -> None:
        answer(model, optimizer, scaler, parts)

    UpdateCheck(update, model, batches, _whole_loss, wrong_losses).examine(scheduled=False)
    return "It applies the whole batch's gradient once, clips it to norm 1, and skips an overflow."


EXERCISES = {
    "scaler": Exercise(
        _examine_scaler,
        MyScaler,
        (
            "grad /= self.value divides in place. grad.isfinite().all() tests one gradient.",
            "update() needs to know what step() found. Keep that in an attribute, such as "
            "self.finite.",
        ),
    ),
    "one_update": Exercise(
        _examine_update,
        one_update,
        (
            "Only the forward and backward passes belong inside the loop over the parts.",
            "After the loop: unscale, clip, step, update. Also, the sum of four mean losses is "
            "four times the mean loss of the whole batch.",
        ),
    ),
}
