"""Lesson 05: bound a contrastive loss, and choose a loss's weight by its gradient."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ampteach.cases.small.multi_loss import contrastive_loss, new_model
from ampteach.teaching.exercises.exercise import Exercise
from ampteach.teaching.exercises.judging import (
    Mistake,
    gradients_of,
    matching_fault,
    need,
    need_close,
    number,
)
from ampteach.training.tasks.data import fashion_batches

_TOLERANCE = 0.002
_WEIGHT_TOLERANCE = 1e-4  # a bias that is left out changes a norm very little
_LABELS = ([0, 1, 2, 0, 1, 0, 7, 2], [3, 4, 3], [0, 1, 2, 3], [5, 5, 5], [4, 4], [1, 2], [6])


def bounded(features: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
    d = F.pdist(F.normalize(features.flatten(1))).pow(2)
    same = F.pdist(labels[:, None].float()) == 0
    pull, push = d[same], (1 - d[~same]).relu()
    return pull.sum() / max(len(pull), 1) + push.sum() / max(len(push), 1)


def _pair_loss(features: Tensor, labels: Tensor, normalise: Callable[[Tensor], Tensor]) -> Tensor:
    d = F.pdist(normalise(features).flatten(1)).pow(2)
    same = F.pdist(labels[:, None].float()) == 0
    return d[same].mean() + (1 - d[~same]).relu().mean()


_BOUNDED_FAULTS = {
    "the features are normalised along the channels, at each pixel. Flatten each image's features "
    "first.": partial(_pair_loss, normalise=F.normalize),
    "the features' norm is detached. The gradient then still rewards a change of size.": partial(
        _pair_loss, normalise=lambda x: x.flatten(1) / x.flatten(1).norm(dim=1)[:, None].detach()
    ),
}


def _features(count: int, device: torch.device) -> Tensor:
    """They have a part in common, so that some pairs are inside the hinge's margin and some not."""
    spread = torch.linspace(0.3, 2.5, 8)[:count].view(-1, 1, 1, 1)
    return (torch.randn(4, 3, 3) + spread * torch.randn(count, 4, 3, 3)).to(device)


def _examine_bounded(answer: Any, device: torch.device) -> str:
    trials = [(_features(len(row), device), torch.tensor(row, device=device)) for row in _LABELS]

    def gradient(function: Any, features: Tensor, labels: Tensor) -> Tensor:
        features = features.clone().requires_grad_()
        return gradients_of(function(features.clone(), labels), [features])[0]

    def results(function: Any) -> list[Any]:
        mixed = trials[:2]  # both terms have pairs
        losses = [number(function(features.clone(), labels)) for features, labels in mixed]
        return losses + [gradient(function, *trial) for trial in mixed]

    cause = partial(matching_fault, results, answer, _BOUNDED_FAULTS)
    for features, labels in trials:
        where = f"With the labels {labels.tolist()}"
        sizes = torch.logspace(-1, 2, len(labels), device=device).view(-1, 1, 1, 1)
        loss, resized = (number(answer(size * features, labels)) for size in (1, sizes))
        right = bounded(features, labels).item()
        measured = f"{where}, the loss is {loss:.4g}, and should be {right:.4g}."
        kinds = len(labels.unique())
        if kinds in (1, len(labels)):
            measured += f" No two of these labels {'differ' if kinds == 1 else 'are equal'}."
        need(math.isfinite(loss), measured)
        need(
            math.isclose(resized, loss, rel_tol=_TOLERANCE),
            f"When each image's features are multiplied by a number from 0.1 to 100, the loss goes "
            f"from {loss:.4g} to {resized:.4g}. It should not depend on their size.",
        )
        need(math.isclose(loss, right, rel_tol=_TOLERANCE), measured, cause)
        if len(labels) > 1:
            found, true = (gradient(f, features, labels) for f in (answer, bounded))
            need_close(found, true, _TOLERANCE, f"{where}, the loss is right. Its gradient", cause)
    return "It ignores the size of the features, and is right for any mix of labels."


def extra_weight(main: torch.Tensor, extra: torch.Tensor, weights: list[torch.Tensor]) -> float:
    def gradient_norm(loss: torch.Tensor) -> float:
        gradients = torch.autograd.grad(loss, weights, retain_graph=True)
        return torch.cat([g.flatten() for g in gradients]).norm().item()

    return 0.1 * gradient_norm(main) / gradient_norm(extra)


_WEIGHT_FAULTS = {
    "you balance the values of the losses. Balance their gradients.": lambda main, extra, _: (
        0.1 * main / extra
    ),
    "the ratio is upside down. A larger extra gradient needs a smaller weight.": lambda *losses: (
        0.01 / extra_weight(*losses)
    ),
    "the factor 0.1 is left out.": lambda *losses: 10 * extra_weight(*losses),
    "you divide by 0.1. Multiply by it.": lambda *losses: 100 * extra_weight(*losses),
    "you compare squared norms. Take their square roots.": lambda *losses: (
        10 * extra_weight(*losses) ** 2
    ),
}


def _losses(seed: int, device: torch.device) -> tuple[nn.Module, Tensor, Tensor, list[Tensor]]:
    model = new_model(seed, device)
    ((images, labels),) = fashion_batches(1, seed, device)
    logits, features = model(images)
    weights: list[Tensor] = [p for name, p in model.named_parameters() if "conv" in name]
    return model, F.cross_entropy(logits, labels), contrastive_loss(features, labels), weights


def _examine_weight(answer: Any, device: torch.device) -> str:
    seeds = (0, 1)

    def results(function: Any) -> list[float]:
        return [number(function(*_losses(seed, device)[1:])) for seed in seeds]

    for seed in seeds:
        model, main, extra, weights = _losses(seed, device)
        right = extra_weight(main, extra, weights)
        result = answer(main, extra, weights)
        found = number(result)
        need(
            math.isclose(found, right, rel_tol=_WEIGHT_TOLERANCE),
            f"With your w, the gradient of w * extra is {0.1 * found / right:.5g} times as large "
            "as that of main, by their norms. It should be 0.1 times as large.",
            partial(matching_fault, results, answer, _WEIGHT_FAULTS),
        )
        for name, weight in model.named_parameters():
            need(
                weight.grad is None or not weight.grad.any(),
                f"w is right, but your function leaves a gradient in {name}.grad, which the next "
                "update would apply.",
            )
        need(
            not getattr(result, "requires_grad", False),
            "w is right, but it is a tensor with a gradient of its own, which would change the "
            "caller's backward pass. Return a plain number.",
        )
        try:
            (main + found * extra).backward()
        except RuntimeError as raised:
            if "a second time" not in str(raised):
                raise
            raise Mistake(
                "w is right, but the caller's backward pass now fails.",
                "torch reports that the graph has been freed. Pass retain_graph=True.",
            ) from None
    return "The extra gradient has a tenth of the main gradient's norm, and the step can go on."


EXERCISES = {
    "bounded": Exercise(
        _examine_bounded,
        bounded,
        (
            "F.normalize gives each row a norm of 1, so flatten each image's features first.",
            "The mean of an empty tensor is NaN, but its sum is 0. Divide the sum by a count of "
            "at least 1.",
        ),
    ),
    "extra_weight": Exercise(
        _examine_weight,
        extra_weight,
        (
            "torch.autograd.grad(loss, weights, retain_graph=True) returns one gradient for each "
            "weight. Unlike backward(), it writes to no .grad.",
            "Flatten the gradients, join them with torch.cat, and take the norm of the result.",
        ),
    ),
}
