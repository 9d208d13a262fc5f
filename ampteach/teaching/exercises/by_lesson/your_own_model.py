"""Lesson 07: make two small functions safe, in value and in gradient."""

import math
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ampteach.precision.device import autocast
from ampteach.teaching.exercises.exercise import Exercise
from ampteach.teaching.exercises.judging import (
    gradients_of,
    matching_fault,
    need,
    need_close,
    tensor,
)
from ampteach.teaching.exercises.rms import exact_rms_norm, need_rms_norm, rows_of_size

_EPS = 1e-8
_VOCABULARY = 50_257  # GPT-2's
_VALUE_TOLERANCE, _GRADIENT_TOLERANCE = 0.002, 0.02


def rms_norm(x: torch.Tensor) -> torch.Tensor:
    wide = x.float()
    return (wide / ((wide * wide).mean(-1, keepdim=True) + 1e-8).sqrt()).to(x.dtype)


def _examine_norm(answer: Any, device: torch.device) -> str:
    need_rms_norm(answer, (1, 500, 8000, 1e-3, 1e-4), _EPS, device)  # at 1e-4, epsilon matters

    def gradient(function: Any, x: Tensor) -> Tensor:
        x = x.clone().requires_grad_()
        return gradients_of(function(x.clone()), [x])[0]

    x = rows_of_size(1, device)
    true = gradient(partial(exact_rms_norm, eps=_EPS), x)
    what = "The values are right. For entries of about 1, the gradient"
    need_close(gradient(answer, x), true, _GRADIENT_TOLERANCE, what)
    need(
        gradient(answer, torch.zeros_like(x)).isfinite().all(),
        "The values are right. For a row of zeros, the gradient contains inf or NaN.",
    )
    return "It is right for large, small and zero rows, and returns fp16."


def entropy(logits: torch.Tensor) -> torch.Tensor:
    log_p = logits.log_softmax(-1)
    return -(log_p.exp() * log_p.masked_fill(logits.isinf(), 0)).sum(-1)


def _plain_entropy(logits: Tensor) -> Tensor:
    p = logits.softmax(-1)
    return -(p * p.log()).sum(-1)


def _covered_entropy(logits: Tensor) -> Tensor:
    p = logits.softmax(-1)
    return -(p * p.log()).nan_to_num().sum(-1)


_ENTROPY_FAULTS = {
    "a probability of 0 is multiplied by its logarithm. 0 × -inf is NaN.": _plain_entropy,
    "log(0) is computed, and the result is replaced afterwards. The backward pass still goes "
    "through that logarithm.": _covered_entropy,
}


def _examine_entropy(answer: Any, device: torch.device) -> str:
    plain = 2 * torch.randn(2, 4, 8)
    masked, peaked = plain.clone(), plain.clone()
    masked[:, 1, 5:], masked[0, 2, :7], masked[1, 3, 2] = -math.inf, -math.inf, -math.inf
    peaked[0, 0, 0] = 200
    trials = {
        "ordinary logits": plain,
        "some logits of -inf": masked,
        "one logit of 200, which rounds the other probabilities to 0": peaked,
        f"{_VOCABULARY:,} choices": torch.randn(2, _VOCABULARY),
        "logits near -4,000 and some of -inf": masked - 4000,
        "logits near 4,000 and some of -inf": masked + 4000,
    }

    def run(function: Any, values: Tensor) -> list[Tensor]:
        logits = values.to(device, torch.float16).requires_grad_()
        with autocast(device, "fp16"):
            result = tensor(function(logits.clone()), values.shape[:-1])
        return [result, *gradients_of(result, [logits])]

    def results(function: Any) -> list[Tensor]:
        return [part for values in trials.values() for part in run(function, values)]

    cause = partial(matching_fault, results, answer, _ENTROPY_FAULTS, _GRADIENT_TOLERANCE)
    for name, values in trials.items():
        (found, gradient), (right, true) = run(answer, values), run(entropy, values)
        need_close(found, right, _VALUE_TOLERANCE, f"With {name}, the entropy", cause)
        what = f"With {name}, the entropy is right. Its gradient"
        need_close(gradient, true, _GRADIENT_TOLERANCE, what, cause)
    return "Value and gradient are right, with masks, extreme logits and a large vocabulary."


EXERCISES = {
    "rms_norm": Exercise(
        _examine_norm,
        rms_norm,
        (
            "fp16's largest number is 65,504, just under 256 squared. And what is 1e-8 in fp16?",
            "Compute with x.float(), and cast only the result back. Keep the epsilon under the "
            "square root, whose slope at 0 is infinite.",
        ),
    ),
    "entropy": Exercise(
        _examine_entropy,
        entropy,
        (
            "log_softmax gives the logarithm without first computing a probability that can "
            "round to 0.",
            "log_softmax is still -inf where the logit is -inf. Replace those entries with 0 "
            "before you multiply.",
        ),
    ),
}
