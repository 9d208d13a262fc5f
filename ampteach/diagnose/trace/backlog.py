"""On a GPU, calls wait here with their operands, and their results are measured together.

A batch is read only once the next has been sent, so the device always has work queued. A tensor is
read late only if its memory is still there and nothing has written to it, and it is measured on
the stream that made it.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from torch import Tensor

from ampteach.diagnose.core import devices
from ampteach.diagnose.core.calls import Call
from ampteach.diagnose.core.loop.readings import Meter, Numbers, Shipment
from ampteach.diagnose.core.tensors import all_finite, has_memory

BATCH_CALLS, BATCH_BYTES = 512, 2**28


@dataclass(slots=True, eq=False)
class Entry:
    call: Call
    listeners: Any  # handed back with the call
    serial: int
    numbers: Numbers | None = None  # None if the results were not measured
    first: int = 0  # where in `numbers` theirs begin


@dataclass
class _Batch:
    entries: list[Entry] = field(default_factory=list)
    size: int = 0
    measured: list[Numbers] = field(default_factory=list)
    shipment: Shipment | None = None


class Backlog:
    def __init__(self, examine: Callable[[list[Entry], bool], None]) -> None:
        """`examine` gets the calls of a batch, and whether all that was measured is finite."""
        self._examine = examine
        self.busy = False  # whether any call waits
        self._meter, self._batch = Meter(), _Batch()
        self._sent: _Batch | None = None
        self._serial = 0
        self._unmeasured: list[Entry] = []
        self._addresses: set[int] = set()  # of their results' storages
        self._place: tuple[int, int] | None = None  # their device and stream
        self._stream: Any = None
        self._written: dict[int, int] = {}  # by storage: how many calls preceded its last write

    def add(self, call: Call, listeners: Any, measure: bool, stream_id: int) -> None:
        result = call.results[0]
        if (place := (result.get_device(), stream_id)) != self._place:
            if devices.capturing():
                return
            self._leave_stream()
            self._place, self._stream = place, devices.stream_of(result)
        self._serial += 1
        entry, batch = Entry(call, listeners, self._serial), self._batch
        batch.entries.append(entry)
        self.busy = True
        if measure:
            self._unmeasured.append(entry)
        for tensor in call.results:
            batch.size += tensor.nbytes
            if measure:
                self._addresses.add(
                    _address(tensor) if call.operator.mutable else tensor.data_ptr()
                )
        if len(batch.entries) >= BATCH_CALLS or batch.size >= BATCH_BYTES:
            self._send()

    def before_write(self, targets: list[Tensor]) -> None:
        addresses = list(map(_address, targets))
        if not self._addresses.isdisjoint(addresses) and not devices.capturing():
            self._measure()
        self._written.update(dict.fromkeys(addresses, self._serial))

    def written_since(self, entry: Entry) -> Callable[[Tensor], bool]:
        return partial(self._written_since, entry.serial)

    def _written_since(self, serial: int, tensor: Tensor) -> bool:
        return self._written.get(_address(tensor), 0) >= serial

    def flush(self) -> None:
        """Examine every call that waits."""
        if self.busy:
            self._send()
            self._receive()
            self._written.clear()
            self.busy = False

    def _leave_stream(self) -> None:
        """Measuring the last call makes the batch wait for all of this stream's work."""
        entries = self._batch.entries
        if entries and entries[-1].numbers is None and entries[-1] not in self._unmeasured[-1:]:
            self._unmeasured.append(entries[-1])
        self._measure()

    def _measure(self) -> None:
        entries, self._unmeasured = self._unmeasured, []
        self._addresses.clear()
        tensors: list[Tensor] = []
        alive = [entry for entry in entries if all(map(has_memory, entry.call.results))]
        for entry in alive:
            entry.first = len(tensors)
            tensors += entry.call.results
        if tensors:
            with devices.on_stream(self._stream):
                numbers = self._meter.peaks(tensors)
            self._batch.measured.append(numbers)
            for entry in alive:
                entry.numbers = numbers

    def _send(self) -> None:
        if devices.capturing():
            return
        self._leave_stream()
        batch, self._batch = self._batch, _Batch()
        batch.shipment = self._meter.send()
        try:
            self._receive()
        finally:
            self._sent = batch
        if batch.entries:
            oldest = batch.entries[0].serial
            self._written = {a: serial for a, serial in self._written.items() if serial >= oldest}

    def _receive(self) -> None:
        batch, self._sent = self._sent, None
        if batch is not None and batch.shipment is not None:
            batch.shipment.read()
            self._examine(batch.entries, all(all_finite(n.values) for n in batch.measured))


def _address(tensor: Tensor) -> int:
    return tensor.untyped_storage().data_ptr()
