"""Numbers that are computed on the device, and reach the host together and late."""

import math
import weakref
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ampteach.diagnose.core import _torch_private as private
from ampteach.diagnose.core import devices, tensors


class Numbers:
    """One number for each of some tensors. `values` are filled in when their shipment is read."""

    def __init__(self, count: int) -> None:
        self.values = [math.nan] * count
        self.sources: list[tuple[weakref.ref[Tensor], int]] = []  # of norms, with their versions

    def recheck_overflows(self) -> None:
        """A norm is also inf if only the sum of squares overflowed, which takes entries of 1e19."""
        for index, (source, version) in enumerate(self.sources if math.inf in self.values else ()):
            tensor = source() if self.values[index] == math.inf else None
            if tensor is not None and private.version(tensor) == version:
                self.values[index] = (
                    tensors.peak(tensor) if tensors.has_memory(tensor) else math.inf
                )


class Readings:
    """An event's named lists of numbers. A name that was not measured gives an empty list."""

    def __init__(self, **known: Sequence[float]) -> None:
        self._named: dict[str, list[tuple[Numbers, Sequence[int] | None]]] = {}
        self.about: dict[str, Any] = {}  # what the numbers are of, in a form that holds no tensor
        for name, values in known.items():
            self.add(name, values)

    def add(
        self, name: str, numbers: Numbers | Sequence[float], only: Sequence[int] | None = None
    ) -> None:
        """Append `numbers`, or those at the positions `only`, to the list called `name`."""
        if not isinstance(numbers, Numbers):
            values, numbers = list(numbers), Numbers(0)
            numbers.values = values
        self._named.setdefault(name, []).append((numbers, only))

    def __contains__(self, name: str) -> bool:
        return name in self._named

    def __getitem__(self, name: str) -> list[float]:
        result: list[float] = []
        for numbers, only in self._named.get(name, ()):
            result += numbers.values if only is None else [numbers.values[i] for i in only]
        return result


_Part = tuple[Numbers, Sequence[int], Tensor]  # which values of which Numbers a vector holds


class Shipment:
    """All that a meter had measured, on its way to the host."""

    def __init__(self, parts: dict[Any, list[_Part]]) -> None:
        self._transfers = []
        for (_, stream), group in parts.items():
            with devices.on_stream(stream):
                transfer = devices.Transfer(torch.cat([vector for *_, vector in group]))
            self._transfers.append((transfer, [(numbers, at) for numbers, at, _ in group]))

    def arrived(self) -> bool:
        return all(transfer.arrived() for transfer, _ in self._transfers)

    def read(self) -> None:
        """Fill in the values. This waits, unless they have arrived."""
        transfers, self._transfers = self._transfers, []
        for transfer, group in transfers:
            values = iter(transfer.read())
            for numbers, positions in group:
                for position, value in zip(positions, values, strict=False):
                    numbers.values[position] = value
        for numbers in {numbers for _, group in transfers for numbers, _ in group}:
            numbers.recheck_overflows()


class Meter:
    """Starts measurements of readable tensors on the current stream. It never waits."""

    def __init__(self) -> None:
        self._parts: dict[Any, list[_Part]] = defaultdict(list)

    def norms(self, items: Sequence[Tensor]) -> Numbers:
        """Each tensor's Euclidean norm."""
        numbers = self._norms(items, 2)
        numbers.sources = [(weakref.ref(tensor), private.version(tensor)) for tensor in items]
        return numbers

    def peaks(self, items: Sequence[Tensor]) -> Numbers:
        """Each tensor's largest magnitude, or NaN."""
        return self._norms(items, math.inf)

    def values(self, tensor: Tensor) -> Numbers:
        """The present entries of a small tensor."""
        numbers = Numbers(tensor.numel())
        if not devices.is_remote(tensor):  # reading it is cheaper than keeping a copy
            entries = tensor.reshape(-1).tolist() if tensor.ndim else [tensor.item()]
            numbers.values = list(map(float, entries))
            return numbers
        wide = torch.promote_types(tensor.dtype, torch.float32)
        self._keep(numbers, range(tensor.numel()), tensor.reshape(-1).to(wide, copy=True))
        return numbers

    def _norms(self, items: Sequence[Tensor], order: float) -> Numbers:
        numbers = Numbers(len(items))
        groups: dict[Any, list[int]] = defaultdict(list)
        for index, tensor in enumerate(items):
            groups[tensor.get_device(), tensor.dtype].append(index)
        for positions in groups.values():
            norms = private.norms([items[i] for i in positions], order)
            self._keep(numbers, positions, torch.stack(norms))
        return numbers

    def _keep(self, numbers: Numbers, positions: Sequence[int], vector: Tensor) -> None:
        self._parts[vector.device, devices.stream_of(vector)].append((numbers, positions, vector))

    def send(self) -> Shipment:
        """Start one copy to the host for each device and stream."""
        parts, self._parts = self._parts, defaultdict(list)
        return Shipment(parts)


def read_norms(items: Sequence[Tensor]) -> list[float]:
    """Each tensor's norm, non-finite only if an entry is. This waits for the device."""
    meter = Meter()
    numbers = meter.norms(items)
    meter.send().read()
    return numbers.values
