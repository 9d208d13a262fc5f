"""Streams and events. On a CPU, all work is done by the time that it is asked about."""

import time
from contextlib import nullcontext
from typing import Any

import torch

from ampteach.precision.redirect import places
from ampteach.precision.redirect.patches import Patches, always, owners_of, sees_a_gpu


class _Event:
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        self.at = 0.0

    def record(self, stream: object = None) -> None:
        self.at = time.perf_counter()

    def elapsed_time(self, end_event: "_Event") -> float:
        return 1000 * (end_event.at - self.at)

    synchronize = wait = always(None)
    query = always(True)


class _Stream(nullcontext):
    """All streams are the default stream."""

    cuda_stream = stream_id = priority = 0

    def __init__(self, device: Any = None, *args: Any, **kwargs: Any) -> None:
        super().__init__(self)
        self.device = (places.gpu_named(device) or places.current_gpu()).device
        self.device_index = self.device.index

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Stream) and other.device == self.device

    def __hash__(self) -> int:
        return hash(self.device)

    def record_event(self, event: _Event | None = None) -> _Event:
        (event := event or _Event()).record()
        return event

    synchronize = wait_stream = wait_event = always(None)
    query = always(True)


def _for_any_device(stock: type, stand_in: type) -> type:
    """`torch.Stream` and `torch.Event` belong to the accelerator, unless a device is named."""

    class Either(type):
        def __instancecheck__(cls, instance: object) -> bool:
            return isinstance(instance, stock | stand_in)

        def __call__(cls, *args: Any, **kwargs: Any) -> Any:
            device = args[0] if args else kwargs.get("device")
            on_gpu = sees_a_gpu() and (device is None or places.gpu_named(device))
            return (stand_in if on_gpu else stock)(*args, **kwargs)

    return Either(stock.__name__, (), {"__module__": stock.__module__})


def install(patches: Patches) -> None:
    for name, kind in (("Event", _Event), ("Stream", _Stream)):
        patches.replace(torch, name, _for_any_device(getattr(torch, name), kind))
        for owner in owners_of(name):
            patches.replace(owner, name, kind)
    patches.replace(torch.cuda, "StreamContext", nullcontext)
    patches.answer(
        {
            **dict.fromkeys(("current_stream", "default_stream"), _Stream),
            **dict.fromkeys(("set_stream", "synchronize"), always(None)),
            "stream": always(nullcontext()),
            "is_current_stream_capturing": always(False),
        }
    )
    patches.wrap(torch.Tensor, "record_stream", always(None))
