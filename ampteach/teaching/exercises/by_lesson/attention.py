"""Lesson 09: write a QK-norm that survives fp16, and attention with fully masked rows."""

import math
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ampteach.teaching.exercises.exercise import Exercise
from ampteach.teaching.exercises.judging import (
    DTYPE_NAMES,
    Cause,
    gradients_of,
    matching_fault,
    need,
    need_close,
    need_dtype,
    tensor,
)
from ampteach.teaching.exercises.rms import TOLERANCE, exact_rms_norm, need_rms_norm, rows_of_size

_TOLERANCES = {torch.float32: 0.002, torch.float16: 0.01, torch.bfloat16: 0.04}
# The logits of the allowed keys and of the masked keys. All three dtypes hold them exactly.
_EXTREME_LOGITS = ((-32, -32), (-256, 0), (0, 256), (-16_384, 16_384), (16_384, -16_384))


def rms_norm(x: Tensor) -> Tensor:
    wide = x.float()  # in fp16, the square of anything from 256 on is inf
    return (wide * (wide.square().mean(-1, keepdim=True) + 1e-6).rsqrt()).to(x.dtype)


def _examine_norm(answer: Any, device: torch.device) -> str:
    eps = 1e-30  # the reader may choose any that is small beside these sizes
    need_rms_norm(answer, (1, 1000, 8000), eps, device)
    for dtype, tolerance in ((torch.float32, TOLERANCE), (torch.bfloat16, 8 * TOLERANCE)):
        x = rows_of_size(1, device, dtype).unflatten(-1, (2, 8))  # another head size
        found = tensor(answer(x.clone()), x.shape)
        what = f"For {DTYPE_NAMES[dtype]} vectors of 8 entries, the result"
        need_close(found, exact_rms_norm(x, eps), tolerance, what)
        need_dtype(found, dtype)
    return "It is right for ordinary, large and zero vectors, and keeps the dtype."


def attend(q: Tensor, k: Tensor, v: Tensor, allowed: Tensor) -> Tensor:
    fully_masked = ~allowed.any(-1, keepdim=True)  # rows that may attend to no key
    logits = q @ k.mT / math.sqrt(q.shape[-1])
    weights = logits.masked_fill(~(allowed | fully_masked), -math.inf).softmax(-1)
    return (weights @ v).masked_fill(fully_masked, 0)


_ATTENTION_FAULTS = {
    "the logits are not divided by the square root of the head size.": lambda q, k, v, allowed: (
        attend(q * math.sqrt(q.shape[-1]), k, v, allowed)
    ),
    "the mask is not applied before the softmax.": lambda q, k, v, allowed: attend(
        q, k, v, torch.ones_like(allowed)
    ),
}

Inputs = tuple[Tensor, Tensor, Tensor, Tensor]


def _attention_inputs(device: torch.device) -> list[Inputs]:
    causal = torch.ones(8, 8, dtype=torch.bool).tril()
    padded = causal & (torch.arange(8) >= 2)  # rows 0 and 1 are fully masked
    scattered = (torch.rand(6, 6) < 0.5) | torch.eye(6, dtype=torch.bool)
    scattered[3], scattered[:, 1] = False, False  # a fully masked row, and another key left out
    shapes = ((2, 8, 16), (2, 8, 16), (2, 3, 6, 4))
    trials = []
    for shape, allowed in zip(shapes, (causal, padded, scattered), strict=True):
        q, k, v = torch.randn(3, *shape).to(device)
        trials.append((q, k, v, allowed.to(device)))
    return trials


def _examine_attend(answer: Any, device: torch.device) -> str:
    trials = _attention_inputs(device)

    def ordinary_rows(function: Any) -> list[Tensor]:
        return [function(*map(torch.clone, trial))[..., trial[3].any(-1), :] for trial in trials]

    cause = partial(matching_fault, ordinary_rows, answer, _ATTENTION_FAULTS)
    for dtype, tolerance in _TOLERANCES.items():
        for *qkv, allowed in trials:
            inputs = [x.to(dtype, copy=True).requires_grad_() for x in qkv]
            found, saved = _attend_and_save(answer, inputs, allowed)
            q, k, v = (x.double() for x in inputs)
            right = attend(q, k, v, allowed)
            where = f"In {DTYPE_NAMES[dtype]}"
            _need_rows(found, right, allowed, tolerance, where, cause)
            gradients = zip("qkv", *(gradients_of(y, inputs) for y in (found, right)), strict=True)
            for name, gradient, true in gradients:
                what = f"{where}, the output is right. The gradient of {name}"
                need(
                    not gradient.isnan().any(), f"{what} contains NaN.", partial(_saved_nan, saved)
                )
                need_close(gradient, true, tolerance, what)
    for dtype in _TOLERANCES:
        for logits in _EXTREME_LOGITS:
            _need_extreme_logits(answer, *logits, dtype, device)
    return "Fully masked rows give 0. All else is right, gradients included, in all three dtypes."


def _need_rows(
    found: Tensor, right: Tensor, allowed: Tensor, tolerance: float, where: str, cause: Cause = str
) -> None:
    ordinary = allowed.any(-1)
    for rows, name in ((ordinary, "the ordinary rows"), (~ordinary, "a fully masked row")):
        what = f"{where}, the output of {name}"
        need_close(found[..., rows, :], right[..., rows, :], tolerance, what, cause)


def _need_extreme_logits(
    answer: Any, of_allowed: int, of_masked: int, dtype: torch.dtype, device: torch.device
) -> None:
    """A mask of -100 or -1e4 hides only small logits, and adding finfo.min can overflow."""
    allowed = torch.ones(8, 8, dtype=torch.bool, device=device).tril()
    allowed[:, :2] = False  # two keys of padding, so rows 0 and 1 are fully masked
    q, k = torch.zeros(2, 2, 8, 4)
    q[..., 0] = 128  # with a head size of 4, each logit is 64 times the key's first entry
    k[:, :2, 0], k[:, 2:, 0] = of_masked / 64, of_allowed / 64
    inputs = [x.to(device, dtype).requires_grad_() for x in (q, k, torch.randn(2, 8, 4))]
    found = tensor(answer(*(x.clone() for x in (*inputs, allowed))), q.shape)
    q, k, v = (x.double() for x in inputs)
    where = (
        f"In {DTYPE_NAMES[dtype]}, with logits of {of_allowed:,} for the real keys and "
        f"{of_masked:,} for the masked padding"
    )
    _need_rows(found, attend(q, k, v, allowed), allowed, _TOLERANCES[dtype], where)
    for name, gradient in zip("qkv", gradients_of(found, inputs), strict=True):
        need(gradient.isfinite().all(), f"{where}, the gradient of {name} contains inf or NaN.")


def _attend_and_save(
    answer: Any, inputs: list[Tensor], allowed: Tensor
) -> tuple[Tensor, list[Tensor]]:
    """The answer's result, and what autograd saved for the backward pass."""
    saved: list[Tensor] = []

    def save(value: Tensor) -> Tensor:
        saved.append(value.detach())
        return saved[-1]

    arguments = [x.clone() for x in (*inputs, allowed)]
    with torch.autograd.graph.saved_tensors_hooks(save, lambda value: value):
        answer(*arguments)
    # Called again without the hooks, which switch off autograd's check for in-place changes.
    return tensor(answer(*(x.clone() for x in (*inputs, allowed))), inputs[0].shape), saved


def _saved_nan(saved: list[Tensor]) -> str:
    if not any(value.isnan().any() for value in saved):
        return ""
    return (
        "The forward pass makes a NaN and covers it up, but autograd has saved that NaN for the "
        "backward pass. Keep it from being made."
    )


EXERCISES = {
    "qk_norm": Exercise(
        _examine_norm,
        rms_norm,
        (
            "What is 1,000 squared in fp16? And what is 0 / 0?",
            "Cast to fp32 first, add a small epsilon under the square root, and cast back to "
            "x.dtype at the end.",
        ),
    ),
    "hidden_rows": Exercise(
        _examine_attend,
        attend,
        (
            "The softmax of a row that is all -inf is NaN. allowed.any(-1, keepdim=True) is False "
            "for those rows.",
            "Let the fully masked rows attend to every key, so that their softmax is finite. Then "
            "set their output to 0 with masked_fill.",
        ),
    ),
}
