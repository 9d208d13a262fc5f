"""Which tensors the script believes to be on its GPU.

Every tensor is really on the CPU. Those that would be on a GPU have a mark on their storage, which
their views therefore share. A move or a `device=` sets the mark, and the results of a call inherit
it from the operands. A tensor without a mark is on the host. Marks are not saved with a tensor.

A script that asks a marked tensor for its device gets a real `torch.device("cuda", index)`. torch's
own code must get the CPU, or it would look for CUDA's kernels. It gets the GPU's `twin`: a CPU
device that is recognised by its identity, so that `device=x.device` keeps a tensor beside `x`.
"""

import functools
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ampteach.precision.redirect import _torch_private as private
from ampteach.precision.redirect.patches import is_cuda

_MARK = "ampteach_gpu"
_SEQUENCES = (tuple, list)
_MAY_HOLD_TENSORS = (Tensor, *_SEQUENCES)


@dataclass(frozen=True, eq=False)
class Gpu:
    device: torch.device
    twin: torch.device


class Current:
    index = 0  # from `torch.cuda.set_device`. Every index is valid, so each rank can have one
    in_use = False  # whether a tensor has been put on a GPU


_by_twin: dict[int, Gpu] = {}


@functools.cache
def _gpu(index: int) -> Gpu:
    with private.modes_off():
        gpu = Gpu(torch.device("cuda", index), torch.device("cpu"))
    _by_twin[id(gpu.twin)] = gpu
    return gpu


def current_gpu() -> Gpu:
    return _gpu(Current.index)


def gpu_named(device: Any) -> Gpu | None:
    """The GPU that a `device` argument means, or None if it means anything else."""
    if not is_cuda(device):
        return _by_twin.get(id(device))
    if isinstance(device, str):
        with private.modes_off():
            device = torch.device(device)
    index = device if isinstance(device, int) else device.index
    return current_gpu() if index is None else _gpu(index)


def gpu_of(tensor: Tensor) -> Gpu | None:
    with private.modes_off():
        return getattr(_storage(tensor), _MARK, None)


def gpu_of_storage(storage: torch.UntypedStorage) -> Gpu | None:
    return getattr(storage, _MARK, None)


def mark_storage(storage: torch.UntypedStorage, gpu: Gpu) -> None:
    setattr(storage, _MARK, gpu)
    Current.in_use = True


def mark(values: Any, gpu: Gpu | None, unless_in: Any = ()) -> None:
    """Put the tensors in `values` on `gpu`, except those that share memory with `unless_in`."""
    if gpu is None:
        return
    with private.modes_off():
        taken = [_storage(tensor) for tensor in tensors_in(unless_in)]
        for tensor in tensors_in((values,)):
            storage = _storage(tensor)
            if storage is not None and not any(storage is other for other in taken):
                mark_storage(storage, gpu)


def follow(result: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    """The results of a call are on the GPU if an operand is, as with `cpu_scalar * gpu_tensor`."""
    first = args[0] if args else None
    if result is first or not isinstance(result, _MAY_HOLD_TENSORS):
        return
    with private.modes_off():
        gpu = getattr(_storage(first), _MARK, None) if isinstance(first, Tensor) else None
        if gpu and isinstance(result, Tensor):  # nearly every call, so it has a short way
            if (storage := _storage(result)) is not None:
                setattr(storage, _MARK, gpu)
            return
    operands = (*args, *kwargs.values())
    mark(result, first_gpu_in(operands), unless_in=operands)


def first_gpu_in(values: Iterable[Any]) -> Gpu | None:
    with private.modes_off():
        for tensor in tensors_in(values):
            if (gpu := getattr(_storage(tensor), _MARK, None)) is not None:
                return gpu
    return None


def tensors_in(values: Iterable[Any]) -> Iterator[Tensor]:
    for value in values:
        if isinstance(value, Tensor):
            yield value
        elif isinstance(value, _SEQUENCES):
            yield from tensors_in(value)


def _storage(tensor: Tensor) -> torch.UntypedStorage | None:
    """torch keeps a storage's Python object, with its attributes, for as long as the storage."""
    try:
        return private.storage_of(tensor)
    except RuntimeError:
        inner = private.inner_tensor(tensor)
        return None if inner is None else _storage(inner)
