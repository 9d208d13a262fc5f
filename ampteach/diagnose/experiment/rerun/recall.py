"""Stretches out of what `watch` remembers, ready for the witness."""

from collections.abc import Iterable

from torch import Tensor

from ampteach.diagnose.core.calls import Call
from ampteach.diagnose.core.recent import Recent
from ampteach.diagnose.experiment.rerun.tape import Entry, storage_id, stretch


def entry_of(call: Call) -> Entry:
    node = call.label if call.phase == "backward" else None
    return Entry(call.operator, call.args, call.kwargs, call.returned, call.site, node)


def entries_of(calls: Iterable[Call]) -> list[Entry]:
    return [entry_of(call) for call in calls if not call.operator.opaque]


def node_calls(last: Call | None) -> list[Call]:
    """A call in backward, after the earlier ones of its autograd node."""
    calls = []
    while last is not None:
        calls.append(last)
        last = last.previous
    return calls[::-1]


def leading_to(recent: Recent, call: Call, target: Tensor, most: int | None = None) -> list[Entry]:
    """The calls up to `call` that `target` depends on; none if a value has been overwritten since.

    Only the `most` latest are searched.
    """
    calls = list(recent.calls)
    later: list[Call] = []
    if call.phase == "backward":
        calls += node_calls(call)
    elif call in calls:
        end = calls.index(call) + 1
        calls, later = calls[:end], calls[end:]
    else:
        return []
    found = stretch(entries_of(calls[-most:] if most else calls), [target])
    used = [tensor for entry in found for tensor in (*entry.inputs(), *entry.outputs())]
    written = {storage_id(t) for c in later if c.operator.mutable for t in c.results}
    return [] if written.intersection(map(storage_id, used)) else found
