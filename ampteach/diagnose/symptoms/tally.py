"""How many batches or updates were lost, and when that is harm beyond doubt."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import replace

from ampteach.diagnose.core.faults import Fault, Retraction, Suspicion, Verdict
from ampteach.diagnose.core.loop.events import Event
from ampteach.diagnose.core.loop.summary import Summary

FEWEST = 20  # lost ones that are a finding, if they are most of the run
FEWEST_WITH_CAUSE = 3  # the same for a run that has ended, if their cause was traced
IN_A_ROW = 50  # lost ones that are a finding in a run of any length
ENOUGH_KEPT = 10  # after a long search for the loss scale, these make a run long enough
NOTABLE_SHARE = 0.1  # from here on, lost ones are an observation
FIND_THE_CAUSE = (
    "# Fix any finding above first. If there is none, take out any test or nan_to_num that\n"
    "# hides non-finite values. The full level then traces them."
)


def is_notable(lost: int, total: int) -> bool:
    return lost >= max(FEWEST_WITH_CAUSE, NOTABLE_SHARE * total)


class Tally:
    def __init__(self, kind: str, noun: str) -> None:
        self._kind, self._noun = kind, noun
        self.kept = 0
        self.excused = 0  # lost for a good reason: they make a run too short, but never faulty
        self._reasons: Counter[str] = Counter()  # of the lost ones
        self._in_a_row = self._longest = 0
        self._first: Fault | None = None
        self._origin: Fault | None = None  # the first traced cause of a lost one
        self._reported: list[Fault] = []

    def keep(self) -> None:
        self.kept += 1
        self._in_a_row = 0

    def lose(self, event: Event, reason: str, origin: Fault | None = None, count: int = 1) -> None:
        self._reasons[reason] += count
        self._in_a_row += count
        self._longest = max(self._longest, self._in_a_row)
        self._first = self._first or event.fault(self._kind)
        # A loop that keeps its own loss scale must overflow in backward to find that scale.
        better = origin and (not self._origin or origin.is_traced > self._origin.is_traced)
        if origin and better and not origin.scale_may_cure:
            self._origin = replace(origin, reached=f"{self._noun} that were lost")

    @property
    def lost(self) -> int:
        return self._reasons.total()

    @property
    def ends_in_losses(self) -> bool:
        return self._in_a_row >= FEWEST

    @property
    def _total(self) -> int:
        return self.lost + self.kept + self.excused

    def _fault(self, first: Fault) -> Fault:
        reasons = "; ".join(f"{count} {reason}" for reason, count in self._reasons.most_common())
        cause = f"{self.lost} of {self._total} {self._noun} were lost: {reasons}."
        return replace(first, cause=cause)

    def verdicts(self, ended: bool = False) -> Iterator[Verdict]:
        if self._first is None:
            return
        most = 2 * self.lost > self._total
        fewest = FEWEST_WITH_CAUSE if ended and self._origin else FEWEST
        if (most and self.lost >= fewest) or self._longest >= IN_A_ROW:
            if self._origin and self._origin not in self._reported:
                yield self._origin
            self._reported = [*filter(None, [self._origin]), self._fault(self._first)]
            yield self._reported[-1]
        elif self._reported:  # the run has gone on well for longer; a proved cause still stands
            yield Retraction(self._reported[-1])
            self._reported = []
        elif most and self.lost >= FEWEST_WITH_CAUSE and not self._origin:
            yield Suspicion()

    def sum_up(self, summary: Summary) -> None:
        if 2 * self.kept < self._total and self.kept < max(self.lost, ENOUGH_KEPT):
            search = (
                f" The scaler skipped {self.excused} to find its scale." if self.excused else ""
            )
            summary.caveats.append(
                f"Only {self.kept} of {self._total} {self._noun} trained the model.{search} "
                "The run is too short to tell whether that would go on; watch more steps."
            )
        elif self.ends_in_losses:
            summary.caveats.append(f"The last {self._in_a_row} {self._noun} were all lost.")
        if self._first and is_notable(self.lost, self._total):
            summary.observations.append(self._fault(self._first))
