"""What a report holds. docs/watch.md describes the format.

`text`, `html` and `merge` work on these fields. `data` joins them into the public classes.
"""

from dataclasses import dataclass, field
from typing import Generic, TypeVar

from ampteach.diagnose.core.loop.summary import Headroom

LISTS = ("findings", "observations", "ignored")  # of findings


@dataclass
class FindingFields:
    kind: str
    step: int
    phase: str
    module: str | None
    op: str | None
    file: str | None
    line: int | None
    cause: str
    fix: str
    lesson: str
    source: str = ""
    library: str | None = None
    operands: list[str] = field(default_factory=list)
    damage: list[str] = field(default_factory=list)
    count: int = 1
    rank: int | None = None
    cell: int | None = None  # the execution count of the notebook cell that `file` stands for
    micro_batch: int | None = None  # within its step, if gradients are accumulated
    batch: int | None = None  # the same, counted from the start of the watch
    also_on: list[int] = field(default_factory=list)  # other ranks, in a merged report


F = TypeVar("F", bound=FindingFields)


@dataclass
class Updates:
    """Of one optimizer."""

    optimizer: str
    attempted: int = 0
    applied: int = 0


@dataclass(repr=False)
class ReportFields(Generic[F]):
    findings: list[F]
    attempted: int
    applied: int
    state: dict[str, str]
    headroom: list[Headroom]
    not_checked: list[str]
    level: str
    rank: int | None = None
    ended_by: str | None = None
    caveat: str | None = None  # why "no finding" would mean nothing here
    updates: list[Updates] = field(default_factory=list)
    ranks: list[int] = field(default_factory=list)  # those of a merged report
    running: bool = False  # written to a file while the loop was still going
    saved: str | None = None  # the file of the first damaged step
    replay: str | None = None  # code that runs that step again
    emulated: bool = False  # "cuda" meant the CPU
    observations: list[F] = field(default_factory=list)  # what sound code can also show
    ignored: list[F] = field(default_factory=list)  # findings of the kinds given as `ignore`

    def all_ranks(self) -> list[int]:
        return self.ranks or ([] if self.rank is None else [self.rank])
