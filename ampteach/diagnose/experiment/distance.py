"""How far a 16-bit result lies from its fp32 counterpart, and how far is ordinary."""

import math

import torch
from torch import Tensor

# One rounding costs 0.17% in bf16 and 0.02% in fp16, on average. A layer may lose a few bits more.
ORDINARY = {torch.bfloat16: 1 / 16, torch.float16: 1 / 50}
GROSS = 0.25  # an error that no chain of ordinary roundings excuses
_MASK = -1e8  # this and below hides an entry from a softmax, and is no measurement
_FP16_MASK = -65504.0


def one_rounding(dtype: torch.dtype) -> float:
    """The relative error that rounding to `dtype` typically leaves in a tensor."""
    return 0.21 * torch.finfo(dtype).eps


def relative_error(value: Tensor, reference: Tensor) -> float:
    """‖value − reference‖ / ‖reference‖, and inf if `value` is non-finite where `reference` is not.

    Entries that are masked in both are left out, and so are those where `reference` is non-finite.
    """
    return ratio(*gap_and_size(value, reference))


def ratio(gap: float, size: float) -> float:
    if not math.isfinite(gap):
        return math.inf
    return gap / size if size else float(gap > 0)


def gap_and_size(value: Tensor, reference: Tensor) -> tuple[float, float]:
    """The two norms of `relative_error`."""
    value, reference = value.detach(), reference.detach()
    if not reference.is_floating_point():
        reference = reference.float()
    gap, size = torch.stack([(value - reference).norm(), reference.norm()]).tolist()
    if math.isfinite(gap) and size < -0.99 * _FP16_MASK:
        return gap, size
    masked = (reference <= _MASK) | ((reference / _FP16_MASK - 1).abs() < 0.01)
    counted = reference.isfinite() & ~(masked & (value <= 0.99 * _FP16_MASK))
    value, reference = value[counted], reference[counted]
    if not reference.numel():
        return 0.0, 0.0
    unit = reference.abs().max().item() or 1.0  # so that the squares fit
    gap = ((value - reference) / unit).norm().item() * unit
    return gap if math.isfinite(gap) else math.inf, (reference / unit).norm().item() * unit


def blur(values: Tensor, dtype: torch.dtype) -> Tensor:
    """For each column, the typical error of a cast to `dtype` over the standard deviation."""
    centred = (values - values[:1]).float()
    gap = (values.to(dtype).to(values.dtype) - values).float()
    return (gap.square().mean(0).sqrt() / centred.std(0, correction=0)).nan_to_num(0, 0, 0)


def percent(error: float) -> str:
    """An error in words: `0.17%`, `3.3%`, `218%` or `non-finite`."""
    if not math.isfinite(error):
        return "non-finite"
    if error >= 100:
        return f"{error:.2g}-fold"
    return f"{100 * error:.0f}%" if error >= 0.1 else f"{100 * error:.2g}%"
