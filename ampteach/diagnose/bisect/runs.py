"""The runs of one bisection: it counts them, keeps them within the limits, and shows progress."""

import math
import time
from collections.abc import Callable
from dataclasses import dataclass, replace

from ampteach.diagnose.bisect.running.failure import CUDA_ERROR, HANG, Failure
from ampteach.diagnose.bisect.running.subjects import Subject
from ampteach.diagnose.bisect.running.trial import Allowance, Outcome, Trial
from ampteach.diagnose.bisect.symptoms import Symptom
from ampteach.errors import UsageError

TIME_LIMIT = 3600.0  # seconds
# A run hangs if it takes this many times as long as the slowest one that ended, and this much more.
HANG_FACTOR, HANG_SECONDS = 5, 20
FIRST_RUN_SECONDS = 600  # without a backward pass; it may have a model to download
NEEDS_A_NEW_PROCESS = (
    "A run ended with a CUDA error, after which this process cannot use the GPU. Put the code in a "
    "script, and use the command `ampteach bisect`, which gives each run its own process."
)


class Stopped(Exception):
    """There will be no further run. The message is for the reader."""


@dataclass(frozen=True)
class Limits:
    in_all: float  # seconds
    each_run: float | None = None

    def __post_init__(self) -> None:
        for limit in (self.in_all, 1 if self.each_run is None else self.each_run):
            if not isinstance(limit, int | float) or not 0 < limit < math.inf:
                raise UsageError(f"a time limit is a number of seconds above 0, got {limit!r}")


class Runs:
    def __init__(
        self, subject: Subject, symptom: Symptom, limits: Limits, show: Callable[[str], object]
    ) -> None:
        self.subject, self.symptom, self.limits, self._show = subject, symptom, limits, show
        self.count = 0
        self.planned = 0  # about how many there will be in all
        self._began = time.monotonic()
        self._slowest, self._has_passed = 0.0, False

    @property
    def seconds(self) -> float:
        return time.monotonic() - self._began

    def expect(self, more: int) -> None:
        self.planned = self.count + more

    def run(self, label: str, trial: Trial) -> Outcome:
        left, began = self.limits.in_all - self.seconds, time.monotonic()
        out_of_time = Stopped(f"The time limit of {self.limits.in_all:g} s was reached.")
        if left <= 0:
            raise out_of_time
        self.count += 1
        trial = replace(trial, watch=trial.watch or self.symptom.needs_watch)
        outcome = self.subject.run(trial, self._allowance(left))
        seconds = time.monotonic() - began
        if outcome.refusal:
            raise Stopped(outcome.refusal)
        kind = outcome.failure and outcome.failure.kind
        if kind == CUDA_ERROR and not self.subject.in_own_process:
            raise Stopped(NEEDS_A_NEW_PROCESS)
        if kind != HANG:
            self._slowest = max(self._slowest, seconds)
            self._has_passed |= outcome.failure is None
        elif seconds >= left:
            raise out_of_time
        self._report(label, self.failure(outcome), seconds)
        return outcome

    def failure(self, outcome: Outcome) -> Failure | None:
        return self.symptom.failure(outcome)

    def _allowance(self, left: float) -> Allowance:
        """Until a run has passed, nobody knows how long the whole program trains."""
        if self.limits.each_run is not None:
            seconds = min(self.limits.each_run, left)
            return Allowance(seconds, seconds)
        usual = HANG_FACTOR * self._slowest + HANG_SECONDS if self._slowest else FIRST_RUN_SECONDS
        seconds = min(usual, left)
        return Allowance(seconds, seconds if self._has_passed else left)

    def _report(self, label: str, failure: Failure | None, seconds: float) -> None:
        left = self.planned - self.count
        to_come = f", about {left} left" if left > 0 else ""
        result = "fails" if failure else "passes"
        self._show(f"run {self.count}: {label}: {result} ({seconds:.1f} s{to_come})")
