"""What a check can say, and the registry of the kinds of finding."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from ampteach.diagnose.core.precedence import IN_THE_DATA, OF_16_BITS, OUT_OF_RANGE, ROWS, UNTRACED
from ampteach.diagnose.core.sites import Site

OUTPUT = "the model's output"  # what damage has reached in inference or validation
GRADIENTS = "the last gradients before the loop ended"


class Moment(NamedTuple):
    """How far the loop has come. Each count is of what was finished before."""

    step: int = 0
    micro_batch: int = 0  # backward passes since the last attempted update
    backward_passes: int = 0
    forward_passes: int = 0  # of a model as a whole
    tick: int = 0  # steps of either sort: those of training, and passes of inference


@dataclass(frozen=True)
class Kind:
    """A kind of finding. Making one registers it. Its rank is in `precedence`."""

    name: str
    heading: str
    found_when: str  # its row in docs/watch.md
    fix: str
    lesson: str
    fix_under: Mapping[str, str] = field(default_factory=dict)  # where a framework owns the loop
    observed_heading: str = ""  # as an observation, where `heading` would say too much
    only_once: bool = False  # one finding in all, rather than one for each line
    running_count: bool = False  # its cause gives counts, so the latest one stands

    def __post_init__(self) -> None:
        if self.name not in ROWS:
            raise ValueError(f"the kind {self.name} needs a row in core/precedence.py")
        if KINDS.setdefault(self.name, self) is not self:
            raise ValueError(f"there is already a kind called {self.name}")

    def may_replace(self, origin: "Fault") -> bool:
        return origin.kind in ROWS[self.name].replaces


KINDS: dict[str, Kind] = {}


@dataclass(frozen=True)
class Fault:
    """Something that went wrong. One that a check yields goes into the ledger."""

    kind: str
    when: Moment
    phase: str  # input, forward, backward, optimizer or loop
    site: Site
    cause: str
    op: str | None = None
    operands: list[str] = field(default_factory=list)
    fix: str | None = None  # where the kind's own does not fit
    lesson: str | None = None
    reached: str | None = None  # what it has damaged
    ruins_weights: bool = False  # all that follows is noise, until they are finite again
    node: int | None = None  # the autograd node of the operator
    on_purpose: bool = False  # an inf that was written as such, like a mask
    only_moved: bool = False  # a NaN of the data, with which nothing has been computed yet
    excess: float = 0.0  # by what factor an overflow passed the limit, if that was measured
    scale_may_cure: bool = False  # an overflow in backward, which a lower loss scale avoids
    may_be_precision: bool = True  # whether a run in fp32 could differ

    @property
    def is_overflow(self) -> bool:
        return self.kind == OUT_OF_RANGE

    @property
    def is_of_16_bits(self) -> bool:
        """Whether a narrow dtype is known to have made this non-finite value."""
        proved = self.kind in OF_16_BITS or (self.is_overflow and self.may_be_precision)
        return proved and not self.on_purpose

    @property
    def is_in_the_data(self) -> bool:
        return self.kind == IN_THE_DATA

    @property
    def is_traced(self) -> bool:
        return self.kind != UNTRACED


@dataclass(frozen=True)
class Damage:
    """A non-finite value has reached something that matters. The checks are asked for its cause."""

    origin: Fault | None  # its birth, if that was traced
    reached: str
    when: Moment
    phase: str
    site: Site


@dataclass(frozen=True)
class Suspicion:
    """No fault yet, but a reason for the light level to trace the next steps."""


@dataclass(frozen=True)
class Retraction:
    """Later steps have disproved this fault."""

    fault: Fault


Verdict = Fault | Damage | Suspicion | Retraction
