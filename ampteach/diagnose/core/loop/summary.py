"""What checks add to a report besides their findings."""

from dataclasses import dataclass, field

import torch

from ampteach.diagnose.core.faults import Fault
from ampteach.diagnose.core.tensors import NAMES

USABLE, NOT_SEEN = "usable", "not seen"
_LARGEST = {name: torch.finfo(dtype).max for dtype, name in NAMES.items()}


@dataclass
class Headroom:
    """The largest magnitude that a layer's products gave, and that their scaled gradients had."""

    module: str
    forward: float = 0.0
    backward: float = 0.0
    dtype: str = "fp16"  # of the products; a report that does not say measured against fp16
    overflowed: bool = False  # `forward` is then the largest of the results that were finite

    @property
    def share(self) -> float:
        """`forward` over the largest number of `dtype`."""
        return self.forward / _LARGEST[self.dtype]


@dataclass
class Summary:
    state: dict[str, str] = field(
        default_factory=lambda: dict.fromkeys(("weights", "optimizer state", "buffers"), NOT_SEEN)
    )
    headroom: list[Headroom] = field(default_factory=list)
    not_checked: list[str] = field(default_factory=list)
    faults: list[Fault] = field(default_factory=list)  # that show only when the state is read
    observations: list[Fault] = field(default_factory=list)  # what sound code can also show
    caveats: list[str] = field(default_factory=list)  # why "no finding" would say too much
    saved: str | None = None  # the file of the first damaged step
    replay: str | None = None  # code that runs it again

    def judge(self, part: str, verdict: str) -> None:
        """Of several verdicts on one part of the training state, the worst stands."""
        self.state[part] = max(self.state[part], verdict, key=severity)


def severity(verdict: str) -> tuple[bool, bool, bool]:
    return "non-finite" in verdict, verdict not in (USABLE, NOT_SEEN), verdict != NOT_SEEN
