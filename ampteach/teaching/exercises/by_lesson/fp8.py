"""Lesson 10: scale a tensor into fp8, and then give each block a scale of its own."""

import math
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ampteach.precision.fp8 import E4M3, E5M2
from ampteach.teaching.exercises.exercise import Exercise
from ampteach.teaching.exercises.judging import (
    matching_fault,
    need,
    need_close,
    need_dtype,
    number,
    pair,
    tensor,
)

_ROUNDING = {E4M3: 0.04, E5M2: 0.08}  # about 1.5 times the error of a well-scaled normal sample
_NAMES = {E4M3: "e4m3", E5M2: "e5m2"}
# How far up the format's range the largest entry should land. A scale that is a power of two can
# promise only half.
_WHOLE_RANGE, _HALF_RANGE = 0.85, 0.5
_EXTREMES = (1e-7, 1e5, 1e-11, 1e11)  # sizes of entries; a floor of 1e-12 on amax still passes


def quantize(x: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    top = torch.finfo(dtype).max
    scale = x.abs().max().clamp(min=1e-30) / top
    return (x / scale).clamp(-top, top).to(dtype), scale


def _quantized(answer: Any, x: Tensor, dtype: torch.dtype) -> tuple[Tensor, float]:
    values, scale = pair(answer(x.clone(), dtype), "the fp8 tensor and its scale")
    need_dtype(tensor(values, x.shape), dtype)
    return values.float(), number(scale)


def _with_scale(scale_of: Any, x: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    return x.to(dtype), scale_of(x, torch.finfo(dtype).max)


_SCALE_FAULTS = {
    words: partial(_with_scale, scale_of)
    for words, scale_of in {
        "the scale is upside down. values * scale should give x back.": lambda x, top: (
            top / x.abs().max()
        ),
        "you take the maximum without abs(). The largest magnitude may be a negative entry's.": (
            lambda x, top: x.max() / top
        ),
        "you use 448 for both formats. That is the largest number of e4m3 only.": lambda x, top: (
            x.abs().max() / 448
        ),
    }.items()
}
_VALUE_FAULTS = {
    "x is cast as it is. Divide it by the scale first.": lambda x, dtype: (x.to(dtype), 1)
}


def _examine_quantize(answer: Any, device: torch.device) -> str:
    sample = torch.randn(32, 32).to(device)
    positive = sample.where(sample > 0, 0.01 * sample)
    ordinary = [(x, dtype) for dtype in _ROUNDING for x in (positive, -3 * positive)]
    extreme = [(size * sample.view(4, 16, 16), dtype) for dtype in _ROUNDING for size in _EXTREMES]

    def cause(which: int, faults: dict[str, Any]) -> str:
        return matching_fault(
            lambda f: [_quantized(f, *t)[which] for t in ordinary], answer, faults
        )

    for x, dtype in ordinary + extreme:
        values, scale = _quantized(answer, x, dtype)
        peak, top = x.abs().max().item(), torch.finfo(dtype).max
        lands = peak / scale if scale else math.inf
        enough = _HALF_RANGE if math.frexp(scale)[0] == 0.5 else _WHOLE_RANGE
        need(
            enough * top <= lands <= 1.001 * top,
            f"The largest magnitude in x is {peak:.3g}. Divided by your scale, it becomes "
            f"{lands:.4g}. It should land at or just under {top:,.0f}, the largest number of "
            f"{_NAMES[dtype]}.",
            partial(cause, 1, _SCALE_FAULTS),
        )
        what = f"The scale is right. But in {_NAMES[dtype]}, values * scale should be x, and it"
        need_close(values * scale, x, _ROUNDING[dtype], what, partial(cause, 0, _VALUE_FAULTS))
        _need_small_entries((values * scale).flatten(), x.flatten(), scale, dtype)
    for dtype in _ROUNDING:
        values, scale = _quantized(answer, zeros := torch.zeros_like(sample), dtype)
        what = f"For a tensor of zeros, your scale is {scale:g}, and values * scale"
        need_close(values * scale, zeros, 0, what)
    return "Tiny, huge and zero tensors all survive, in both formats."


def _need_small_entries(found: Tensor, x: Tensor, scale: float, dtype: torch.dtype) -> None:
    """Each entry must be within one spacing of the format. A norm sees only the large ones."""
    limits = torch.finfo(dtype)
    spacings = (found - x).abs() / (limits.eps * x.abs().clamp(min=limits.tiny * scale))
    worst = spacings.argmax()
    need(
        spacings[worst] <= 1,
        f"The scale is right. But an entry of {x[worst]:.3g} comes back as {found[worst]:.3g}, "
        f"which is further than rounding to {_NAMES[dtype]} takes it.",
    )


def round_in_blocks(x: Tensor, size: int) -> Tensor:
    blocks = x.unflatten(-1, (-1, size))
    scales = blocks.abs().amax(-1, keepdim=True).clamp(min=1e-30) / 448
    values = (blocks / scales).clamp(-448, 448).to(torch.float8_e4m3fn)
    return (values.float() * scales).flatten(-2)


_SIZES, _ROWS, _COLUMNS = (16, 32, 6), 24, 96
_OUTLIER = 1e7  # so far above its neighbours that they round to 0 if they share its scale
_E4M3_ROUNDING, _E4M3_SMALLEST = 2**-4, 2**-9  # its largest relative error; its smallest number


def _with_outliers(size: int, device: torch.device) -> tuple[Tensor, Tensor]:
    """A matrix in which a quarter of the blocks hold an outlier, and where its neighbours are."""
    blocks = (_ROWS, _COLUMNS // size)
    x = (0.5 + torch.rand(*blocks, size)) * torch.randn(*blocks, size).sign()
    spoiled = torch.rand(*blocks, 1) < 0.25
    outliers = spoiled & (torch.arange(size) == torch.randint(size, (*blocks, 1)))
    x = x.where(~outliers, _OUTLIER * x)
    return x.flatten(1).to(device), (spoiled & ~outliers).flatten(1).to(device)


def _examine_blocks(answer: Any, device: torch.device) -> str:
    def rounded(x: Tensor, size: int, function: Any = answer) -> Tensor:
        result = tensor(function(x.clone(), size), x.shape)
        need_dtype(result, torch.float32)
        return result

    trials = {size: _with_outliers(size, device) for size in _SIZES}

    def lost_entries(function: Any) -> list[Tensor]:
        return [rounded(x, size, function) == 0 for size, (x, _) in trials.items()]

    faults = {
        f"each scale is shared by {'a whole row' if n == _COLUMNS else f'{n} entries'}, whatever "
        "size is.": lambda x, size, n=n: round_in_blocks(x, n)
        for n in range(2, _COLUMNS + 1)
        if _COLUMNS % n == 0
    }
    cause = partial(matching_fault, lost_entries, answer, faults, 0)
    for size, (x, neighbours) in trials.items():
        where = f"With size={size}"
        _need_rounded(rounded(plain := x.clamp(-1.5, 1.5), size), plain, where)
        result = rounded(x, size)
        need(
            not (lost := int((result[~neighbours] == 0).sum())),
            f"{where}, {lost} entries become 0, although they share their block with no outlier.",
            cause,
        )
        need(
            not (kept := int(result[neighbours].count_nonzero())),
            f"{where}, {kept} entries survive in a block with an outlier that is {_OUTLIER:,.0f} "
            "times larger. With one scale for that block, they would round to 0.",
            cause,
        )
        _need_rounded(result[~neighbours], x[~neighbours], f"{where} and outliers")
        for factor in (1e-3, *_EXTREMES):
            what = f"{where} and entries of about {factor:g}"
            _need_rounded(rounded(factor * plain, size), factor * plain, what)
    edge = torch.full((2, 32), 1.15 * _E4M3_SMALLEST / 2, device=device)  # only just rounds up
    edge[:, ::2] = 447
    need(
        rounded(edge, 16).all(),
        f"In a block whose largest entry is 447, an entry of {edge[0, 1]:.2g} becomes 0. It "
        "survives if the scale puts the largest entry at 448, the top of e4m3's range.",
    )
    edge[:, 16:] = 0
    need_close(rounded(edge, 16)[:, 16:], edge[:, 16:], 0, "For a block of zeros, the result")
    return "Each outlier now spoils only its own block."


def _need_rounded(found: Tensor, x: Tensor, where: str) -> None:
    """`found` must be as far from `x` as rounding to e4m3 takes it, and no further."""
    errors = ((found - x) / x).abs().flatten()
    worst = errors.argmax()
    need(
        errors[worst] <= _E4M3_ROUNDING,
        f"{where}, an entry of {x.flatten()[worst]:.3g} comes back as "
        f"{found.flatten()[worst]:.3g}. Rounding to e4m3 changes it by 1/16 at most.",
    )
    need(
        errors.mean() > _E4M3_ROUNDING / 10,
        f"{where}, the entries change by {errors.mean():.1%} on average. Rounding to e4m3 changes "
        "them by about 2%.",
    )


EXERCISES = {
    "fp8_scale": Exercise(
        _examine_quantize,
        quantize,
        (
            "torch.finfo(dtype).max is the largest number of either format.",
            "The scale is the largest magnitude in x, divided by that number. Keep it above 0 "
            "with clamp(min=...), or a tensor of zeros gives 0 / 0.",
        ),
    ),
    "block_scales": Exercise(
        _examine_blocks,
        round_in_blocks,
        (
            "x.unflatten(-1, (-1, size)) puts each block's entries along a new last dimension.",
            "Take amax(-1, keepdim=True) of the magnitudes, so that the scales broadcast. Keep "
            "them above 0, or a block of zeros gives 0 / 0.",
        ),
    ),
}
