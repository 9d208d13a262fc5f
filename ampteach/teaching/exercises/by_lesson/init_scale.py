"""Lesson 03: work out the largest scale that fits, and fix a loop that hides its skips."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial, wraps
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor, nn
from torch.nn.utils import parameters_to_vector

from ampteach.cases.small.init_scale import PerceptualLoss, new_generator
from ampteach.teaching.exercises.exercise import Exercise
from ampteach.teaching.exercises.judging import Mistake, matching_fault, need, need_fp16, number
from ampteach.training.tasks.data import Batch, photo_batches

# The entry of largest magnitude in each trial. Two of them end just under fp16's limit, and just
# over it, and one needs a scale below 1.
_PEAKS = (150, -150, 0.045, -3e5, 65500 / 256, -65530 / 256, 0.7, -0.004)


def largest_scale(gradients: dict[str, torch.Tensor]) -> float:
    largest = max(gradient.abs().max().item() for gradient in gradients.values())
    return 2.0 ** math.floor(math.log2(65504 / largest))


def _scale_for(
    gradients: dict[str, Tensor], size: Callable, rounded: Callable = math.floor
) -> float:
    return 2.0 ** rounded(math.log2(65504 / max(size(g).item() for g in gradients.values())))


_SCALE_FAULTS = {
    "you return the exponent. Return 2 to that power.": lambda g: math.log2(largest_scale(g)),
    "you use each gradient's norm. Overflow happens entry by entry, so only the entry of largest "
    "magnitude matters.": partial(_scale_for, size=torch.norm),
    "you take the maximum without abs(). A negative entry overflows too.": partial(
        _scale_for, size=torch.max
    ),
    "the exponent is rounded up. Round it down.": partial(
        _scale_for, size=lambda g: g.abs().max(), rounded=math.ceil
    ),
}


def _gradients(peak: float, holder: int, device: torch.device) -> dict[str, Tensor]:
    """Many entries are up to a third of `peak`, so that a norm or a sum is far above it."""
    shapes = {"conv3 weight": (12, 16, 3, 3), "conv2 bias": (16,), "conv1 weight": (16, 3, 3, 3)}
    gradients = {name: (2 * torch.rand(shape) - 1) * peak / 3 for name, shape in shapes.items()}
    list(gradients.values())[holder % len(shapes)].view(-1)[5] = peak
    gradients["conv2 weight"] = torch.zeros(16, 16, 3, 3)
    return {name: gradients[name].to(device) for name in sorted(gradients, reverse=True)}


def _examine_scale(answer: Any, device: torch.device) -> str:
    trials = [_gradients(peak, holder, device) for holder, peak in enumerate(_PEAKS)]

    def scales(function: Any, trials: list[dict[str, Tensor]] = trials) -> list[float]:
        return [number(function({name: g.clone() for name, g in t.items()})) for t in trials]

    # With nothing to round, an exponent that is rounded up differs from one that is 1 too high.
    probes = [*trials, _gradients(65504 / 256, 0, device)]
    cause = partial(matching_fault, partial(scales, trials=probes), answer, _SCALE_FAULTS, 0)
    for peak, scale in zip(_PEAKS, scales(answer), strict=True):
        need(math.frexp(scale)[0] == 0.5, f"It returns {scale:g}, not a power of two.", cause)
        becomes = (
            f"At your scale of {scale:g}, the largest entry, {peak:g}, becomes {peak * scale:g}"
        )
        need(abs(peak) * scale <= 65504, f"{becomes}, which overflows fp16.", cause)
        need(abs(peak) * scale > 65504 / 2, f"{becomes}. Twice that would fit too.", cause)
    return "That is the largest power of two at which nothing overflows."


def train(
    generator: nn.Module, perceptual: nn.Module, optimizer: torch.optim.Optimizer, batches: list
) -> int:
    device = next(generator.parameters()).device
    scaler, skipped = torch.amp.GradScaler(device.type), 0
    for low, high in batches:
        optimizer.zero_grad()
        with torch.autocast(device.type, torch.float16):
            loss = perceptual(generator(low), high)
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        before = scaler.get_scale()
        scaler.update()
        skipped += scaler.get_scale() < before  # only a skip lowers the scale
    return skipped


_STEPS = 40
_LOSS_WEIGHT = 10  # so that the stub's scale of 2^11 overflows, and a scale of 1 does not
_SPIKES, _SPIKE_WEIGHT = (28, 29), 1e25  # these steps overflow at any scale; the loss stays finite
_GROWTH_INTERVAL = 4  # so that the scale grows, as it does in a long run
_SAME_DIRECTION = 0.99  # the cosine between an fp16 gradient and the fp32 one


@dataclass
class _Step:
    scale: float
    finite: bool = True
    updates: int = 0
    leftover: bool = False  # whether .grad still held something when the backward pass began

    def leftover_cause(self) -> str:
        if not self.leftover:
            return ""
        return (
            "Gradients from an earlier step were still in .grad, and backward() adds to them. "
            "Call optimizer.zero_grad() on every step, skipped or not."
        )


class _Observer:
    """Hooks that weight the loss, and note what the reader's loop does in each step."""

    def __init__(self, generator: nn.Module, perceptual: nn.Module, optimizer: Any) -> None:
        self.generator = generator
        self.steps: list[_Step] = []
        self.scalers: list[torch.amp.GradScaler] = []
        self.dtypes: set[torch.dtype] = set()
        self.last_update: tuple[int, dict[str, Tensor], Tensor] | None = None
        generator.register_forward_hook(self._on_output)
        perceptual.register_forward_hook(self._on_loss)
        for weight in generator.parameters():
            weight.register_hook(self._on_gradient)
        optimizer.register_step_pre_hook(self._on_update)

    def _on_output(self, module: nn.Module, inputs: object, output: Tensor) -> None:
        if output.requires_grad:  # an evaluation on the side may be in any precision
            self.dtypes.add(output.dtype)

    def _on_loss(self, module: nn.Module, inputs: object, loss: Tensor) -> Tensor:
        loss = loss.float() * (_SPIKE_WEIGHT if len(self.steps) in _SPIKES else _LOSS_WEIGHT)
        if loss.requires_grad:
            loss.register_hook(self._on_backward)
        return loss

    def _on_backward(self, gradient: Tensor) -> None:
        leftover = any(p.grad is not None and p.grad.any() for p in self.generator.parameters())
        self.steps.append(_Step(gradient.item(), leftover=leftover))

    def _on_gradient(self, gradient: Tensor) -> None:
        if self.steps:
            self.steps[-1].finite &= bool(gradient.isfinite().all())

    def _on_update(self, *_: object) -> None:
        gradients = [p.grad for p in self.generator.parameters() if p.grad is not None]
        if self.steps and gradients:
            self.steps[-1].updates += 1
            weights = {name: w.clone() for name, w in self.generator.state_dict().items()}
            self.last_update = len(self.steps) - 1, weights, parameters_to_vector(gradients)

    def run(self, loop: Callable[[], object]) -> object:
        """The loop builds its own scaler, so the scaler can only be reached through its class."""
        scale = torch.amp.GradScaler.scale

        @wraps(scale)
        def noted(scaler: torch.amp.GradScaler, outputs: Any) -> Any:
            if scaler not in self.scalers:
                self.scalers.append(scaler)
                scaler.set_growth_interval(_GROWTH_INTERVAL)
            return scale(scaler, outputs)

        with patch.object(torch.amp.GradScaler, "scale", noted):
            return loop()


def _examine_train(answer: Any, device: torch.device) -> str:
    generator, perceptual = new_generator(device=device), PerceptualLoss("frobenius").to(device)
    optimizer = torch.optim.Adam(generator.parameters(), lr=2e-3)
    batches = [(low[:1], high[:1]) for low, high in photo_batches(_STEPS, device=device)]
    seen = _Observer(generator, perceptual, optimizer)
    result = seen.run(lambda: answer(generator, perceptual, optimizer, list(batches)))
    need(
        len(seen.steps) == _STEPS,
        f"There were {len(seen.steps)} backward passes for {_STEPS} batches.",
    )
    need_fp16(seen.dtypes)
    _need_sound_steps(seen)
    _need_true_gradient(seen, batches, device)
    skipped = sum(not step.updates for step in seen.steps)
    need(
        result is not None and number(result) == skipped,
        f"It trains now. But {skipped} steps were skipped, and your function returns {result}. "
        f"(The checker sets growth_interval to {_GROWTH_INTERVAL}, as a stand-in for a long run.)",
    )
    return f"It trains. The scaler skipped {skipped} of {_STEPS} steps, and you counted them."


def _need_sound_steps(seen: _Observer) -> None:
    def rebuilt() -> str:
        if len(seen.scalers) < _STEPS or len({step.scale for step in seen.steps}) > 1:
            return ""
        return "You build a new scaler on every step, so it forgets each overflow."

    for index, step in enumerate(seen.steps):
        where = f"On step {index}, at scale {step.scale:g}, the batch's gradients"
        if step.finite:
            need(
                step.updates == 1,
                f"{where} were finite. {step.updates} updates were applied, and one should be.",
                str if step.updates else step.leftover_cause,
            )
        else:
            need(not step.updates, f"{where} overflowed, and the update was applied. Skip it.")
            if index + 1 < len(seen.steps):
                following = seen.steps[index + 1]
                need(
                    following.scale < step.scale,
                    f"{where} overflowed. The next step uses scale {following.scale:g}, and "
                    "should use a lower one.",
                    rebuilt,
                )


def _need_true_gradient(seen: _Observer, batches: list[Batch], device: torch.device) -> None:
    if seen.last_update is None:
        raise Mistake(f"The scale falls, but no update was applied in {_STEPS} steps.")
    index, weights, applied = seen.last_update
    generator, (low, high) = new_generator(device=device), batches[index]
    generator.load_state_dict(weights)
    loss = PerceptualLoss("frobenius").to(device)(generator(low), high)
    true = parameters_to_vector(torch.autograd.grad(loss, list(generator.parameters())))
    need(
        applied.shape == true.shape and torch.cosine_similarity(applied, true, 0) > _SAME_DIRECTION,
        f"The gradient that was applied on step {index} is not the gradient of that batch's loss.",
        seen.steps[index].leftover_cause,
    )


EXERCISES = {
    "largest_scale": Exercise(
        _examine_scale,
        largest_scale,
        (
            "One entry decides: the one with the largest magnitude, whatever its sign.",
            "Divide 65504 by that magnitude, take math.log2, and round down. That is the exponent.",
        ),
    ),
    "count_skips": Exercise(
        _examine_train,
        train,
        (
            "The scaler must remember its scale from one step to the next. Where is it built?",
            "There is no flag for a skip, and the loss stays finite. Compare scaler.get_scale() "
            "before and after scaler.update(): only a skip lowers it.",
        ),
    ),
}
