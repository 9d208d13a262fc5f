"""Cheap facts about tensors."""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any, TypeGuard

import torch
from torch import Tensor, nn

from ampteach.diagnose import _torch_private as private

HALF = (torch.float16, torch.bfloat16)
NAMES = {
    torch.float16: "fp16",
    torch.bfloat16: "bf16",
    torch.float32: "fp32",
    torch.float64: "fp64",
}
_PLAIN = (Tensor, nn.Parameter)


def readable(value: object) -> TypeGuard[Tensor]:
    """Whether this is an ordinary dense tensor of floats, with at least one entry."""
    tensor: Any = value
    return (
        type(tensor) in _PLAIN
        and tensor.dtype in NAMES
        and tensor.layout is torch.strided
        and not (tensor.is_nested or tensor.is_meta)
        and tensor.numel() > 0
    )


def flatten(values: Any) -> Iterator[Any]:
    for value in values:
        if isinstance(value, list | tuple):
            yield from value
        else:
            yield value


def dense(tensor: Tensor) -> Tensor:
    """A sparse tensor's values; any other tensor as it is."""
    return tensor.coalesce().values() if tensor.is_sparse else tensor


def extent(tensor: Tensor) -> tuple[float, float]:
    """The smallest and the largest entry. Both are NaN if any entry is."""
    low, high = torch.aminmax(tensor)
    return low.item(), high.item()


def finite(tensor: Tensor) -> bool:
    return all(map(math.isfinite, extent(tensor)))


def sizes(tensors: Sequence[Tensor]) -> list[float]:
    """Each tensor's norm, non-finite only if an entry is. It waits for each GPU once a dtype."""
    groups: dict[tuple[Any, ...], list[int]] = defaultdict(list)
    for index, tensor in enumerate(tensors):
        groups[tensor.device, tensor.dtype].append(index)
    result = [0.0] * len(tensors)
    for indices in groups.values():
        norms = torch.stack(private.norms([tensors[i] for i in indices])).tolist()
        for index, norm in zip(indices, norms, strict=True):
            overflowed = norm == math.inf  # perhaps only the sum of squares did
            result[index] = tensors[index].abs().max().item() if overflowed else norm
    return result


def describe(value: Any) -> str:
    """An operand, as in `fp16[8, 64], -3.1 to 412`."""
    if not isinstance(value, Tensor):
        return f"the number {value:g}"
    head = f"{NAMES.get(value.dtype, str(value.dtype).removeprefix('torch.'))}{list(value.shape)}"
    if value.layout is not torch.strided or value.is_complex() or value.numel() == 0:
        return head
    good = value[value.isfinite()]
    parts = [head]
    if good.numel():
        low, high = extent(good)
        parts.append(f"{low:.4g}" if low == high else f"{low:.4g} to {high:.4g}")
    if bad := value.numel() - good.numel():
        parts.append(f"{bad} non-finite")
    return ", ".join(parts)
