"""The power of the loss scale that each tensor carries. A mark goes when its memory does."""

from typing import Any
from weakref import WeakKeyDictionary

from torch import UntypedStorage

from ampteach.diagnose.causes.scaler.powers import UNKNOWN, Power
from ampteach.diagnose.core import _torch_private as private
from ampteach.diagnose.core.tensors import readable

_Span = tuple[int, int]


class Marks:
    """They are kept by part of a storage, since gradients may be views of one buffer, as in DDP."""

    def __init__(self) -> None:
        self._marks: WeakKeyDictionary[UntypedStorage, dict[_Span, Power]] = WeakKeyDictionary()

    def get(self, tensor: Any) -> Power | None:
        if not readable(tensor := private.local_shard(tensor)):
            return UNKNOWN
        if not (parts := self._marks.get(tensor.untyped_storage())):
            return None
        if (span := _span(tensor)) in parts:
            return parts[span]
        found = {power for part, power in parts.items() if _overlap(part, span)}
        return UNKNOWN if len(found) > 1 else next(iter(found), None)

    def set(self, tensor: Any, power: Power | None) -> None:
        """None stands for zeros, which change nothing of what a larger tensor carries."""
        if not readable(tensor := private.local_shard(tensor)):
            return
        parts, span = self._marks.setdefault(tensor.untyped_storage(), {}), _span(tensor)
        if parts.get(span) == power and power is not None:
            return
        for part in [part for part in parts if _overlap(part, span)]:
            if span[0] <= part[0] and part[1] <= span[1]:
                del parts[part]
            elif power is not None and parts[part][:3] != power[:3]:
                parts[part] = power if power.mixed else UNKNOWN
        if power is not None:
            parts[span] = power


def _span(tensor: Any) -> _Span:
    return (start := tensor.storage_offset()), start + tensor.numel()


def _overlap(a: _Span, b: _Span) -> bool:
    return a[0] < b[1] and b[0] < a[1]
