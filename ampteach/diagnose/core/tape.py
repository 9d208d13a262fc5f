"""The latest operator calls with their tensors, so that a stretch of them can be run again.

A tape keeps those tensors alive, and so forgets the oldest calls beyond its limits.
"""

from collections import deque
from collections.abc import Iterable, Iterator, Sequence

from torch import Tensor
from torch.autograd.function import BackwardCFunction

from ampteach.diagnose.core.calls import Call


def storage_id(tensor: Tensor) -> int:
    """Tells storages apart for as long as a tape keeps them alive."""
    return id(tensor.untyped_storage())


class Tape:
    def __init__(self, most_calls: int, most_bytes: int) -> None:
        self.most_calls, self.most_bytes = most_calls, most_bytes
        self.calls: deque[Call] = deque()
        self.position = 0  # how many calls it would hold, had it forgotten none
        self._bytes = 0
        self._in_backward: Call | None = None  # the latest

    @property
    def complete(self) -> bool:
        return len(self.calls) == self.position

    def add(self, call: Call, size: int, allowance: float = 1) -> None:
        """For now the tape may hold `allowance` times its limits."""
        self.calls.append(call)
        call.size = size
        self._bytes += size
        self.position += 1
        if len(self.calls) > self.most_calls or self._bytes > self.most_bytes:
            self.trim(allowance)

    def link(self, call: Call) -> None:
        """In place of `add`: join a call in backward to the earlier ones of its autograd node."""
        last = self._in_backward
        if last is not None and last.number == call.number:
            call.previous = last
        # Autograd copies a weight's gradient if anyone else still holds it.
        heavy = call.operator.product or call.operator.all_results or call.node is None
        keep = not heavy or isinstance(call.node, BackwardCFunction)
        self._in_backward = call if keep else None

    def trim(self, allowance: float = 1) -> None:
        calls = self.calls
        while len(calls) > allowance * self.most_calls or self._bytes > allowance * self.most_bytes:
            self._bytes -= calls.popleft().size

    def rewind(self, position: int = 0) -> None:
        """Drop what was added since the tape stood at `position`."""
        for _ in range(min(self.position - position, len(self.calls))):
            self._bytes -= self.calls.pop().size
        self.position, self._in_backward = position, None

    def unused(self, forward_passes: int) -> Iterator[Tensor]:
        """The floats since so many passes from which no others are computed, the latest first."""
        used: set[int] = set()
        for call in reversed(list(self.calls)):
            if call.when.forward_passes != forward_passes:
                return
            if call.results:
                if storage_id(call.results[0]) not in used:
                    yield call.results[0]
                used.update(map(storage_id, call.arguments()))

    def leading_to(self, call: Call, target: Tensor, most: int | None = None) -> list[Call]:
        """The calls up to `call` that `target` depends on; none if a value has been overwritten.

        Only the `most` latest are searched.
        """
        calls = list(self.calls)
        later: list[Call] = []
        if call.phase == "backward":
            calls += node_calls(call)
        elif call in calls:
            end = calls.index(call) + 1
            calls, later = calls[:end], calls[end:]
        else:
            return []
        found = stretch(calls[-most:] if most else calls, [target])
        used = [tensor for one in found for tensor in (*one.arguments(), *one.outputs())]
        written = {storage_id(t) for c in later if c.operator.mutable for t in c.results}
        return [] if written.intersection(map(storage_id, used)) else found


def node_calls(last: Call | None) -> list[Call]:
    """A call in backward, after the earlier ones of its autograd node."""
    calls = []
    while last is not None:
        calls.append(last)
        last = last.previous
    return calls[::-1]


def stretch(calls: Sequence[Call], targets: Iterable[Tensor]) -> list[Call]:
    """The calls that `targets` depend on, in the order in which they ran.

    What an opaque call has made counts as given. So does a result that has since become the `.data`
    of its own operand, as in `model.half()`: the operand's old values are gone.
    """
    wanted = {storage_id(tensor) for tensor in targets}
    found = []
    for call in reversed(calls):
        if made := wanted.intersection(map(storage_id, call.outputs())):
            given = set(map(storage_id, call.arguments()))
            fresh = not call.operator.mutable and call.name != "lift_fresh"
            if not call.operator.mutable:
                wanted -= made
            if not (call.operator.opaque or (fresh and made & given)):
                found.append(call)
                wanted |= given
    return found[::-1]
