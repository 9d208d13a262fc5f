"""Lesson 04: guard BatchNorm's statistics, and repair a poisoned model."""

import copy
import math
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.utils import parameters_to_vector

from ampteach.cases.small.bn_nan import batches_with_outlier, new_model
from ampteach.precision.device import autocast
from ampteach.teaching.exercises.exercise import Exercise
from ampteach.teaching.exercises.judging import matching_fault, need, need_close, same
from ampteach.teaching.exercises.updates import plant
from ampteach.training.networks.models import batchnorms
from ampteach.training.record import all_finite
from ampteach.training.tasks.data import fashion_batches

_TOLERANCE = 0.01


def guarded(model: nn.Module, step: Callable[[], object]) -> None:
    saved = [buffer.clone() for buffer in model.buffers()]
    step()
    if not all(buffer.isfinite().all() for buffer in model.buffers()):
        for buffer, old in zip(model.buffers(), saved, strict=True):
            buffer.copy_(old)


def _buffers(model: nn.Module) -> dict[str, Tensor]:
    return {name: buffer.clone() for name, buffer in model.named_buffers()}


def _differing(model: nn.Module, wanted: dict[str, Tensor]) -> list[str]:
    found = _buffers(model)
    return [name for name in wanted if name not in found or not same(found[name], wanted[name], 0)]


def _examine_guard(answer: Any, device: torch.device) -> str:
    model = new_model(device=device)
    model[-1].register_buffer("mean_logits", torch.zeros(10, device=device))  # not a BatchNorm's
    images, labels = (part[:8] for part in fashion_batches(1, device=device)[0])

    def guard(brightness: float = 1, planted: tuple[str, float] | None = None) -> dict[str, Tensor]:
        """Run the answer on one step, and return the buffers as the step itself left them."""
        written, weights = [], []

        def step() -> Tensor:
            need(model.training, "step() is called with the model in eval mode.")
            need(torch.is_grad_enabled(), "step() is called with gradients switched off.")
            with autocast(device, "fp16"):
                logits = model(images * brightness)
            model.get_buffer("head.mean_logits").lerp_(logits.detach().float().mean(0), 0.1)
            if planted:
                buffer = model.get_buffer(planted[0])
                buffer.copy_(plant(buffer, planted[1]))
            written.append(_buffers(model))
            for weight in model.parameters():
                weight.data = 0.99 * weight.data  # an update, as weight decay alone would make it
            weights.append(parameters_to_vector(model.parameters()))
            return F.cross_entropy(logits.float(), labels)

        answer(model, step)
        need(len(written) == 1, f"step() is called {len(written)} times. Call it once.")
        need(
            torch.equal(parameters_to_vector(model.parameters()), weights[0]),
            "The weights are not as step() left them. Restore only the buffers.",
        )
        return written[0]

    bad_steps = {"a batch that overflows": partial(guard, brightness=1e6)}
    for name, value in (
        ("block1.bn.running_mean", math.nan),
        ("block2.bn.running_var", math.inf),
        ("block3.bn.running_mean", -math.inf),
        ("head.mean_logits", math.nan),
    ):
        what = f"a step with a finite loss that makes one entry of {name} {value}"
        bad_steps[what] = partial(guard, planted=(name, value))
    for what, bad_step in bad_steps.items():
        need(
            not _differing(model, guard()),
            "After a good step, the buffers are not as that step left them. A good step should "
            "update them.",
        )
        before = _buffers(model)
        need(_differing(model, bad_step()), f"After {what}, no buffer is put back.")
        wrong = _differing(model, before)
        need(
            not wrong,
            f"After {what}, {len(wrong)} of the {len(before)} buffers are not as they were before "
            f"it. One of them is {next(iter(wrong), '')}.",
        )
    return "A good step updates the buffers. One NaN or inf in any of them puts them all back."


def repair(model: nn.Module, batches: list[torch.Tensor]) -> None:
    layers = [m for m in model.modules() if isinstance(m, torch.nn.BatchNorm2d)]
    momenta, was_training = [layer.momentum for layer in layers], model.training
    for layer in layers:
        layer.reset_running_stats()
        layer.momentum = None  # a plain average, in which every batch counts the same
    model.train()
    with torch.no_grad():
        for images in batches:
            model(images)
    for layer, momentum in zip(layers, momenta, strict=True):
        layer.momentum = momentum
    model.train(was_training)


def _statistics(model: nn.Module) -> list[Tensor]:
    return [buffer for name, buffer in model.named_buffers() if "running" in name]


@torch.no_grad()
def _measure_again(
    model: nn.Module, batches: list[Tensor], momentum: Any = None, count: bool = False
) -> None:
    """The solution's statistics. `momentum` may be "own", and `count` keeps the old count."""
    for layer in batchnorms(model):
        layer.get_buffer("running_mean").zero_()
        layer.get_buffer("running_var").fill_(1)
        layer.get_buffer("num_batches_tracked").mul_(count)
        layer.momentum = layer.momentum if momentum == "own" else momentum
    for images in batches:
        model.train()(images)


_REPAIR_FAULTS = {
    "the statistics are reset and never measured. BatchNorm measures them only when batches pass "
    "through it in train mode.": lambda model, batches: _measure_again(model, []),
    "the layers keep their momentum while they measure. Much of the reset values is then still in "
    "the result.": partial(_measure_again, momentum="own"),
    "only the last batch counts, as with a momentum of 1.": partial(_measure_again, momentum=1),
    "num_batches_tracked is not reset. The average then counts the old batches too.": partial(
        _measure_again, count=True
    ),
}


@torch.no_grad()
def _trained_model(poisoned: bool, device: torch.device) -> nn.Module:
    model: Any = new_model(device=device)[:3]  # the three blocks
    del model[-1].relu  # so that the very last module is a BatchNorm layer
    with autocast(device, "fp16"):
        for images, _ in batches_with_outlier(2, 1, 65000 if poisoned else 1, device=device):
            model(images)
    for layer, momentum in zip(batchnorms(model), (0.1, 0.05, 0.2), strict=True):
        layer.momentum = momentum
        for weight in layer.parameters():
            weight.add_(0.25)  # so that a reset shows
    return model.eval()


def _examine_repair(answer: Any, device: torch.device) -> str:
    poisoned = _trained_model(True, device)
    # Each batch has its own brightness, so that it shows if one is left out or counts more.
    batches = [
        brightness * images
        for brightness, (images, _) in zip(
            (1, 0.6, 0.9, 0.7, 0.5), fashion_batches(5, device=device), strict=True
        )
    ]

    def after(function: Any, model: nn.Module = poisoned) -> nn.Module:
        function(model := copy.deepcopy(model), [images.clone() for images in batches])
        return model

    def old_nan_is_kept() -> str:
        if not all_finite(after(answer, _trained_model(False, device)).buffers()):
            return ""
        return (
            "On a healthy model your function leaves none, so these are the old ones. Reset the "
            "statistics first: a running average that contains NaN stays NaN."
        )

    model = after(answer)
    need(all_finite(model.buffers()), "The statistics contain inf or NaN.", old_nan_is_kept)
    for (name, new), old in zip(model.named_parameters(), poisoned.parameters(), strict=True):
        need(torch.equal(new, old), f"The weight {name} has changed. Leave the weights alone.")
        need(new.requires_grad, f"The weight {name} is now frozen. Leave the weights alone.")
    # The statistics of one joined batch are as good an average as the mean of five.
    joined = after(lambda model, batches: _measure_again(model, [torch.cat(batches)]))
    pooled = all(map(partial(same, tolerance=_TOLERANCE), _statistics(model), _statistics(joined)))
    if not pooled:
        cause = partial(matching_fault, lambda f: _statistics(after(f)), answer, _REPAIR_FAULTS)
        for name, right in after(_measure_again).named_buffers():
            if "running" in name:
                what = f"{name} should be the average over the five batches. It"
                need_close(model.get_buffer(name), right, _TOLERANCE, what, cause)
    now, before = ([layer.momentum for layer in batchnorms(m)] for m in (model, poisoned))
    need(
        now == before,
        f"The statistics are right, but the layers' momentum was {before} and is now {now}.",
    )
    need(
        not any(module.training for module in model.modules()),
        "The statistics are right, but the model came in eval mode, and all or part of it is left "
        "in train mode. There, a validation batch would change the statistics.",
    )
    kept = "Weights, momentum and mode are kept."
    if pooled:
        return (
            "The statistics are those of the five batches joined into one. Unlike an average over "
            f"the batches, that variance includes the spread of the batches' means. {kept}"
        )
    return f"The statistics are the average over the clean batches. {kept}"


EXERCISES = {
    "guard": Exercise(
        _examine_guard,
        guarded,
        (
            "model.buffers() gives the live tensors, which step() overwrites. Save copies, with "
            "clone(). Afterwards test every entry of every buffer, with isfinite().all().",
            "buffer.copy_(old) writes into the model's tensor. buffer = old changes only your "
            "variable.",
        ),
    ),
    "repair": Exercise(
        _examine_repair,
        repair,
        (
            "Each BatchNorm layer has reset_running_stats(). Then run the batches in train mode.",
            "With layer.momentum = None, a layer keeps the plain average of all the batches that "
            "it has seen since the reset.",
        ),
    ),
}
