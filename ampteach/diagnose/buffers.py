"""Check the buffers once a step."""

import math
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from ampteach.diagnose.ledger import Fault, Ledger
from ampteach.diagnose.tensors import describe, readable, sizes
from ampteach.diagnose.tracer import Tracer

_JUMP = 100


class Buffers:
    """Buffers that turn non-finite, or jump. An inf that was there from the start is a mask."""

    def __init__(self, ledger: Ledger, tracer: Tracer) -> None:
        self.ledger, self.tracer = ledger, tracer
        self.spoiled: set[str] = set()
        self._largest: dict[tuple[int, str], tuple[float, int]] = {}  # and on how many steps seen
        self._usual: dict[tuple[int, str], float] = {}  # of those that have jumped

    def _all(self) -> Iterator[tuple[nn.Module, str, str, Tensor]]:
        for module, name in list(self.tracer.locator.names.items()):
            for key, buffer in vars(module)["_buffers"].items():
                if readable(buffer):
                    yield module, name, key, buffer

    def check(self) -> list[int]:
        """Returns the buffers' addresses."""
        found, self.spoiled = list(self._all()), set()
        for (module, name, key, buffer), size in zip(
            found, sizes([f[3] for f in found]), strict=True
        ):
            identity: Any = id(module), key
            largest, seen = self._largest.get(identity, (size, 0))
            statistic = key.startswith("running_")
            if not statistic and not math.isfinite(largest):
                self._largest[identity] = size, 0
                continue
            placeholder = math.isclose(largest**2, buffer.numel(), rel_tol=1e-4)  # all ones
            settled = not placeholder if key == "running_var" else seen > 3 and not statistic
            label = f"{name}.{key}".lstrip(".")
            if not math.isfinite(size):
                self.spoiled.add(label)
                if math.isfinite(largest) or not seen:
                    self._report(
                        name, buffer, f"{label} is non-finite" + " from the start" * (not seen)
                    )
            elif settled and module.training and size > _JUMP * largest > 0:
                self._usual[identity] = largest
                self._report(
                    name,
                    buffer,
                    f"{label} jumped {size / largest:.2g}-fold in one step, on an outlier",
                )
            if size > 3 * self._usual.get(identity, math.inf):
                self.spoiled.add(label)
            # The memory of the largest size fades, as the buffer's own memory of a batch does.
            self._largest[identity] = (
                max(size, 0.9 * largest) if seen and math.isfinite(largest) else size,
                seen + 1,
            )
        return [buffer.data_ptr() for *_, buffer in found]

    def _report(self, module: str, buffer: Tensor, what: str) -> None:
        if self.ledger.wrecked:
            return
        if origin := self.tracer.taint.origin([buffer]):
            self.ledger.add(origin, "a buffer")
        site = self.tracer.writers.get(buffer.data_ptr()) or self.tracer.last_in_module.get(module)
        cause = (
            f"{what}. Buffers are written in the forward pass, so a skipped step does not protect "
            "them. Training may look well, while eval mode, which reads them, does not."
        )
        if buffer.dtype == torch.float16:
            cause += (
                " This one is fp16, where a variance overflows easily: use autocast, not .half()."
            )
        place = (site or self.tracer.locator.here())._replace(module=module)
        self.ledger.add(
            Fault(
                "poisoned_buffer",
                self.ledger.step,
                "forward",
                place,
                cause,
                operands=[describe(buffer)],
            )
        )
