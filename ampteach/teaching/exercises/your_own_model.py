"""Lesson 07: make two small functions safe, in value and in gradient."""

import math
from typing import Any

import torch

from ampteach.precision.device import autocast
from ampteach.teaching.exercises.exercise import Exercise, error, need, tensor


def rms_norm(x: torch.Tensor) -> torch.Tensor:
    wide = x.float()
    return (wide / ((wide * wide).mean(-1, keepdim=True) + 1e-8).sqrt()).to(x.dtype)


def _examine_norm(answer: Any, device: torch.device) -> str:
    trials = {
        1: "On ordinary input the result has changed.",
        500: "On inputs near 500 the result is wrong: their squares overflow fp16.",
        1e-3: "On inputs near 0.001 the result is wrong: their squares underflow fp16, or the "
        "epsilon is no longer 1e-8.",
    }
    for size, wrong in trials.items():
        x = (size * torch.randn(4, 32)).to(device, torch.float16)
        found = tensor(answer(x.clone()), (4, 32))
        need(error(found, rms_norm(x)) < 0.01, wrong)
        need(
            found.dtype == x.dtype,
            f"The values are right, but the next layer expects fp16 and gets {found.dtype}.",
        )
    x = torch.zeros(4, 32, device=device, dtype=torch.float16, requires_grad=True)
    found = answer(x)
    need(
        found.isfinite().all(), "A row of zeros gives NaN: the epsilon is missing, or rounds to 0."
    )
    need(found.requires_grad, "The result has no gradient.")
    need(
        torch.autograd.grad(found.sum(), x)[0].isfinite().all(),
        "A row of zeros has a finite result and a non-finite gradient. The root's slope at 0 is "
        "infinite, so the epsilon belongs inside it.",
    )
    return "It is right for large, small and zero rows, and returns fp16."


def entropy(logits: torch.Tensor) -> torch.Tensor:
    log_p = logits.log_softmax(-1)
    return -(log_p.exp() * log_p.masked_fill(logits.isinf(), 0)).sum(-1)


def _examine_entropy(answer: Any, device: torch.device) -> str:
    plain = torch.randn(4, 8)
    masked, peaked = plain.clone(), plain.clone()
    masked[:, 5:], peaked[0, 0] = -math.inf, 200
    trials = {
        "ordinary logits": plain,
        "masked logits": masked,
        "one logit of 200, which rounds the other probabilities to 0": peaked,
    }
    for name, values in trials.items():
        logits = values.to(device, torch.float16).requires_grad_()
        with autocast(device, "fp16"):
            found, right = tensor(answer(logits), (4,)), entropy(logits)
        need(found.isfinite().all(), f"With {name}, the entropy is NaN: 0 × inf.")
        need(error(found, right) < 0.005, f"With {name}, the entropy is finite but wrong.")
        need(found.requires_grad, "The result has no gradient.")
        mine, true = (torch.autograd.grad(y.sum(), logits)[0] for y in (found, right))
        need(
            mine.isfinite().all(),
            f"With {name}, the value is right and the gradient is NaN. Hiding a NaN afterwards "
            "does not help backward: keep the inf out of the product.",
        )
        need(error(mine, true) < 0.02, f"With {name}, the gradient is finite but wrong.")
    return "Value and gradient are right, with masks and with probabilities that round to 0."


EXERCISES = {
    "rms_norm": Exercise(
        _examine_norm,
        rms_norm,
        (
            "fp16 ends at 65,504, which is 256 squared. And what is 1e-8 in fp16?",
            "Compute in x.float(), and cast only the result back.",
        ),
    ),
    "entropy": Exercise(
        _examine_entropy,
        entropy,
        (
            "log_softmax gives the logarithm without passing through a probability of 0.",
            "It is still -inf where the mask is. Replace those by 0 before you multiply.",
        ),
    ),
}
