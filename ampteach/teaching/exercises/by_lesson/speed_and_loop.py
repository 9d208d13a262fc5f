"""Lesson 11: time a step on a device that works asynchronously, and fix a whole update."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any
from unittest.mock import patch

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ampteach.teaching.exercises.exercise import Exercise
from ampteach.teaching.exercises.judging import Mistake, need, number
from ampteach.teaching.exercises.updates import UpdateCheck
from ampteach.training.tasks.cipher import NO_TARGET, new_decoder, token_loss, uneven_batches
from ampteach.training.tasks.data import Batch

_STEP_TIMES = (0.030, 0.0047, 0.41)  # seconds, on three simulated GPUs
_LAUNCH = 0.01  # the part of a step's time that Python needs to launch it
_TOLERANCE = 0.02


@dataclass
class _SimulatedGpu:
    """A step returns at once and joins a queue. The first one also pays for starting up."""

    step_time: float
    start_up: float = 2.0
    asynchronous: bool = True
    now: float = 5000.0
    busy_until: float = 0.0
    steps: int = 0
    readings: list[tuple[int, bool]] = field(default_factory=list)  # steps so far; whether busy

    def step(self) -> None:
        self.now += _LAUNCH * self.step_time
        work = self.step_time + (0 if self.steps else self.start_up)
        self.busy_until = max(self.busy_until, self.now) + work
        self.steps += 1
        if not self.asynchronous:
            self.synchronize()

    def synchronize(self) -> None:
        self.now = max(self.now, self.busy_until)

    def clock(self) -> float:
        self.readings.append((self.steps, self.now < self.busy_until))
        return self.now

    def time(self, answer: Any) -> float:
        return number(answer(self.step, self.synchronize, self.clock))


def seconds_per_step(step: Callable, synchronize: Callable, clock: Callable) -> float:
    for _ in range(3):  # warm up
        step()
    synchronize()
    began = clock()
    for _ in range(10):
        step()
    synchronize()
    return (clock() - began) / 10


def _examine_timing(answer: Any, device: torch.device) -> str:
    for step_time in _STEP_TIMES:
        gpu = _SimulatedGpu(step_time)
        seconds = gpu.time(answer)
        need(
            gpu.steps and len(gpu.readings) > 1,
            f"It calls step() {gpu.steps} times and clock() {len(gpu.readings)} times. Read the "
            "clock before and after some steps.",
        )
        need(
            math.isclose(seconds, step_time, rel_tol=_TOLERANCE),
            f"A step takes {step_time:g} seconds, and your function returns {seconds:.3g}.",
            partial(_why_mistimed, answer, gpu),
        )
    return "It measures the GPU's time for a step, without the start-up."


def _why_mistimed(answer: Any, gpu: _SimulatedGpu) -> str:
    """Runs the answer on GPUs that lack the start-up, the queue, or both."""

    def gives(factor: float, **simpler: Any) -> bool:
        return all(
            math.isclose(_SimulatedGpu(t, **simpler).time(answer), factor * t, rel_tol=_TOLERANCE)
            for t in _STEP_TIMES
        )

    (warm_up, busy_at_start), (steps, busy_at_end) = gpu.readings[0], gpu.readings[-1]
    plain = partial(gives, start_up=0, asynchronous=False)
    if not plain(1):
        if plain(1000) and steps - warm_up != 1000:
            return "Your result is in milliseconds. Return seconds."
        if steps - warm_up > 1 and steps - warm_up != 1000 and plain(steps - warm_up):
            return f"You return the time of {steps - warm_up} steps. Divide by their number."
        return ""
    if busy_at_end and not gives(1, start_up=0):
        return "The GPU is still working when you stop the clock. Wait for it first."
    if not warm_up and not gives(1, asynchronous=False):
        return "You time the very first step, which also pays for starting up."
    if busy_at_start:
        return (
            "The GPU is still working on the warm-up when you start the clock. Wait for it first."
        )
    return ""


def my_update(
    model: nn.Module,
    optimizer: torch.optim.Optimizer,
    scheduler: torch.optim.lr_scheduler.LRScheduler,
    scaler: torch.amp.GradScaler,
    micro_batches: list,
) -> None:
    count = sum((targets != -100).sum() for _, targets in micro_batches)
    for tokens, targets in micro_batches:
        with torch.autocast(tokens.device.type, torch.float16):
            scores = model(tokens)
        loss = F.cross_entropy(scores.float().mT, targets, reduction="sum") / count
        scaler.scale(loss).backward()
    scaler.unscale_(optimizer)
    norm = nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    scaler.step(optimizer)
    if norm.isfinite():
        scheduler.step()
    scaler.update()
    optimizer.zero_grad()


def _whole_loss(model: nn.Module, micro_batches: list[Batch]) -> Tensor:
    tokens, targets = (torch.cat(part) for part in zip(*micro_batches, strict=True))
    return token_loss(model(tokens), targets)


def _mean_of_means(model: nn.Module, micro_batches: list[Batch]) -> Tensor:
    return torch.stack([_whole_loss(model, [batch]) for batch in micro_batches]).mean()


def _mean_of_sums(model: nn.Module, micro_batches: list[Batch]) -> Tensor:
    count = sum(int((targets != NO_TARGET).sum()) for _, targets in micro_batches)
    return _whole_loss(model, micro_batches) * count / len(micro_batches)


_WRONG_LOSSES = {
    "you average the micro-batches' mean losses. They have different numbers of targets, and "
    "every target should count the same.": _mean_of_means,
    "the summed loss is divided by the number of micro-batches. Divide it by the number of "
    "targets.": _mean_of_sums,
}


def _need_finite_loss(answer: Any, device: torch.device) -> None:
    """On a micro-batch of a real size, the sum of the tokens' losses is too large for fp16."""
    model = nn.Sequential(nn.Embedding(32, 16), nn.Linear(16, 32)).to(device)
    nn.init.normal_(model.get_parameter("1.weight"), std=1.5)  # a loss of about 12 per token
    tokens, targets = torch.randint(32, (2, 8, 1250)).to(device)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda _: 1)
    scaler = torch.amp.GradScaler(device.type, 1.0)
    true = _whole_loss(model, [(tokens, targets)]).item()
    with patch.object(scaler, "scale", wraps=scaler.scale) as scale:
        answer(model, optimizer, scheduler, scaler, [(tokens, targets)])
    for call in scale.call_args_list:
        (loss,) = (*call.args, *call.kwargs.values())
        if not loss.isfinite().all():
            raise Mistake(
                f"For a micro-batch of {targets.numel():,} tokens, the mean loss is {true:.3g}. "
                f"The loss that you pass to scaler.scale is {loss.sum().item()}.",
                "Your loss is in fp16, whose largest number is 65,504, and the sum over these "
                "tokens is larger. Compute it from scores.float()."
                if loss.dtype == torch.float16
                else "",
            )


def _examine_update(answer: Any, device: torch.device) -> str:
    first, second = (uneven_batches(step, device=device) for step in (0, 1))
    first[0][1][:, -2:] = 0  # 0 is a target like any other
    batches = [first, [second[1], first[1], second[0]]]
    model = new_decoder(device=device)
    UpdateCheck(answer, model, batches, _whole_loss, _WRONG_LOSSES).examine(scheduled=True)
    _need_finite_loss(answer, device)
    return (
        "It applies the whole batch's gradient, clipped to norm 1. An overflow changes only the "
        "scale."
    )


EXERCISES = {
    "time_a_step": Exercise(
        _examine_timing,
        seconds_per_step,
        (
            "step() returns before its work is done. synchronize() waits for all of that work.",
            "Run a few steps first, as a warm-up. Then synchronize before each of the two "
            "readings of the clock.",
        ),
    ),
    "mend_the_update": Exercise(
        _examine_update,
        my_update,
        (
            "Ask three questions. What is each micro-batch's loss divided by? Are the gradients "
            "still scaled when they are clipped? When does the scheduler step?",
            "clip_grad_norm_ returns the gradient norm, which is inf or NaN on a skipped step.",
        ),
    ),
}
