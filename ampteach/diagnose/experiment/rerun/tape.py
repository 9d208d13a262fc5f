"""The latest operator calls with their tensors, so that a stretch of them can be run again."""

from collections import deque
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from ampteach.diagnose.core.operators import Operator
from ampteach.diagnose.core.sites import Site
from ampteach.diagnose.core.tensors import holds_numbers, tensors_in

MOST_CALLS, MOST_BYTES = 2048, 2**28


def storage_id(tensor: Tensor) -> int:
    """Tells storages apart for as long as a tape keeps them alive."""
    return id(tensor.untyped_storage())


@dataclass(eq=False, slots=True)
class Entry:
    """One call of an operator."""

    operator: Operator
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    result: Any
    site: Site
    node: str | None = None  # in backward, the name of the autograd node

    @property
    def name(self) -> str:
        return self.operator.name

    def inputs(self) -> list[Tensor]:
        return list(filter(holds_numbers, tensors_in([self.args, list(self.kwargs.values())])))

    def outputs(self) -> list[Tensor]:
        if self.operator.mutable:
            return list(filter(holds_numbers, self.operator.written(self.args, self.kwargs)))
        return list(filter(holds_numbers, tensors_in(self.result)))


@dataclass(eq=False, slots=True)
class Seam:
    """From here on a tensor counts as given: what made it is no part of any stretch."""

    tensor: Tensor


class Tape:
    """It keeps the tensors of its calls alive, and so forgets the oldest beyond its limits."""

    def __init__(self, most_calls: int = MOST_CALLS, most_bytes: int = MOST_BYTES) -> None:
        self._most_calls, self._most_bytes = most_calls, most_bytes
        self._items: deque[tuple[Entry | Seam, int]] = deque()
        self._bytes = 0
        self.position = 0  # how many items it would hold, had it forgotten none

    def add(self, item: Entry | Seam) -> None:
        held = item.outputs() if isinstance(item, Entry) else [item.tensor]
        size = sum(tensor.nbytes for tensor in held)
        self._items.append((item, size))
        self._bytes += size
        self.position += 1
        while len(self._items) > self._most_calls or self._bytes > max(self._most_bytes, 16 * size):
            self._bytes -= self._items.popleft()[1]

    def rewind(self, position: int) -> None:
        """Drop what was added since the tape stood at `position`."""
        while self.position > position and self._items:
            self._bytes -= self._items.pop()[1]
            self.position -= 1
        self.position = position

    def stretch(self, target: Tensor) -> list[Entry]:
        return stretch([item for item, _ in self._items], [target])


def stretch(items: Sequence[Entry | Seam], targets: Iterable[Tensor]) -> list[Entry]:
    """The calls that `targets` depend on, in the order in which they ran."""
    wanted = {storage_id(tensor) for tensor in targets}
    found = []
    for item in reversed(items):
        if isinstance(item, Seam):
            wanted.discard(storage_id(item.tensor))
        elif made := wanted.intersection(map(storage_id, item.outputs())):
            found.append(item)
            if not item.operator.mutable:
                wanted -= made
            wanted.update(map(storage_id, item.inputs()))
    return found[::-1]
