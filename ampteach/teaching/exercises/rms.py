"""The check of an RMS normalisation on fp16 rows, which lessons 07 and 09 share."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ampteach.teaching.exercises.judging import matching_fault, need_close, need_dtype, tensor

TOLERANCE = 0.0015  # a few roundings to fp16 stay below it, and a computation in bf16 does not


def exact_rms_norm(x: Tensor, eps: float) -> Tensor:
    return x.double() / (x.double().square().mean(-1, keepdim=True) + eps).sqrt()


def rows_of_size(size: float, device: torch.device, dtype: torch.dtype = torch.float16) -> Tensor:
    """Rows of 16 entries, whose root mean squares go from half of `size` to twice `size`."""
    sizes = size * torch.linspace(0.5, 2, 12).view(2, 6, 1)
    rows = sizes * exact_rms_norm(torch.randn(2, 6, 16), 0)
    rows[1, 2] = -rows[1, 2].abs()
    return rows.to(device, dtype)


def _squares_in_fp16(x: Tensor) -> Tensor:
    return x / (x * x).float().mean(-1, keepdim=True).sqrt()


_FAULTS = {
    "the squares are computed in fp16. The square of 256 or more overflows to inf, and dividing "
    "by inf gives 0.": _squares_in_fp16,
    "you divide by the root of the sum of the squares. Use their mean.": lambda x: (
        exact_rms_norm(x, 0) / 4
    ),
}


def need_rms_norm(answer: Any, sizes: Sequence[float], eps: float, device: torch.device) -> None:
    """The answer must be right on fp16 rows of these sizes and on zeros, and must return fp16."""
    probes = [rows_of_size(size, device) for size in (1, 100, 500)]  # at 100, some rows overflow

    def results(function: Any) -> list[Tensor]:
        return [tensor(function(x.clone()), x.shape) for x in probes]

    cause = partial(matching_fault, results, answer, _FAULTS, TOLERANCE)
    trials = {f"For entries of about {size:,g}": rows_of_size(size, device) for size in sizes}
    trials["For a row of zeros"] = rows_of_size(0, device)
    trials["For large, small and zero rows in one tensor"] = torch.cat(list(trials.values()))
    # Every entry fits in fp16, but a row's norm and its sum of magnitudes do not.
    long_rows = 60_000 * (2 * torch.rand(2, 6, 128) - 1)
    trials["For rows of 128 entries of up to 60,000"] = long_rows.to(device, torch.float16)
    for what, x in trials.items():
        found = tensor(answer(x.clone()), x.shape)
        need_close(found, exact_rms_norm(x, eps), TOLERANCE, f"{what}, the result", cause)
    need_dtype(found, torch.float16)
