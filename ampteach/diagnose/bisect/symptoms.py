"""What counts as a failure. Each symptom says why a run fails, or returns None if it passes."""

import math
import re
import statistics
from dataclasses import dataclass
from typing import ClassVar

from ampteach.diagnose.bisect.running.failure import Failure
from ampteach.diagnose.bisect.running.trial import Outcome
from ampteach.errors import UsageError

NO_NUMBER = "no number"
LAST_SHARE = 5  # the final loss is the mean of the last fifth
_COLOURS = re.compile(r"\x1b\[[\d;]*[A-Za-z]")
_HAS_DIGITS = re.compile(r"\\[dS]|0-9|\.[+*]$")  # such a pattern takes in the number itself
_NUMBER = re.compile(
    r"""[ \t:='"(\[]*(?:tensor\(\[?)?  # what may stand between a name and its number
    ([-+]?(?:(?:\d{1,3}(?:,\d{3})+(?!\d)|\d+)(?:\.\d*)?|\.\d+)(?:e[-+]?\d+)?|[-+]?(?:nan|inf|null|none)\b)""",
    re.IGNORECASE | re.VERBOSE,
)


class Symptom:
    """An exception, an exit code, or False. The other symptoms include these."""

    needs_watch: ClassVar[bool] = False

    def failure(self, outcome: Outcome) -> Failure | None:
        failure = outcome.failure or self._of_finished_run(outcome)
        if failure is None and not outcome.history.weights_finite:  # `loss > 1` is False for NaN
            return Failure("ends with NaN in its weights", "NaN", is_check=True)
        return failure

    def detail(self, outcome: Outcome) -> str:
        """What a run that passes has measured."""
        return ""

    def _of_finished_run(self, outcome: Outcome) -> Failure | None:
        return None


class Metric(Symptom):
    """The last number that the program prints after a pattern must be below or above a limit."""

    def __init__(self, pattern: str, below: float | None, above: float | None) -> None:
        if (below is None) == (above is None):
            raise UsageError("a metric needs one limit: below or above")
        self._below, self._limit = below is not None, above if below is None else below
        if not isinstance(self._limit, int | float) or math.isnan(self._limit):
            raise UsageError(f"a metric's limit must be a number, got {self._limit!r}")
        try:
            self._pattern = re.compile(pattern, re.MULTILINE)
        except (re.error, TypeError) as error:
            raise UsageError(f"the metric is not a regular expression: {error}") from None

    def detail(self, outcome: Outcome) -> str:
        return f"the metric is {self._value(outcome):.4g}"

    def _value(self, outcome: Outcome) -> float | None:
        output = _COLOURS.sub("", outcome.output)
        for match in reversed(list(self._pattern.finditer(output))):
            if self._pattern.groups:
                number = _NUMBER.match(output, max(match.start(1), 0))
            elif _HAS_DIGITS.search(self._pattern.pattern):
                number = next(reversed([*_NUMBER.finditer(output, *match.span())]), None)
                number = number and _NUMBER.match(output, number.start())
            else:
                number = _NUMBER.match(output, match.end())
            if number:
                text = number[1].replace(",", "")  # JSON has no NaN, so loggers write null
                return math.nan if text.lower() in ("null", "none") else float(text)
        return None

    def _of_finished_run(self, outcome: Outcome) -> Failure | None:
        value, limit = self._value(outcome), self._limit
        if value is None or limit is None:
            return Failure(f"prints no number for {self._pattern.pattern}", NO_NUMBER, True)
        if value < limit if self._below else value > limit:
            return None
        side = "below" if self._below else "above"
        return Failure(f"the metric is {value:.4g}, not {side} {limit:g}", "metric", True)


@dataclass(frozen=True)
class Watched(Symptom):
    """A finding of `watch`, other than those that have been shown to be another matter."""

    unrelated: frozenset[str] = frozenset()
    needs_watch: ClassVar[bool] = True

    def _of_finished_run(self, outcome: Outcome) -> Failure | None:
        for finding in outcome.report.findings if outcome.report else ():
            if finding.kind not in self.unrelated:
                return Failure(f"watch finds {finding.kind} at step {finding.step}", "watch", True)
        return None


@dataclass(frozen=True)
class FinalLoss(Symptom):
    limit: float

    def detail(self, outcome: Outcome) -> str:
        return f"the final loss is {final_loss(outcome.history.losses):.4g}"

    def _of_finished_run(self, outcome: Outcome) -> Failure | None:
        if final_loss(outcome.history.losses) <= self.limit:
            return None
        return Failure(f"{self.detail(outcome)}, above {self.limit:.4g}", "loss", True)


def symptom_of(metric: str | None, below: float | None, above: float | None) -> Symptom:
    if metric is None and (below, above) != (None, None):
        raise UsageError("a limit needs a metric: the pattern of the number that is printed")
    return Symptom() if metric is None else Metric(metric, below, above)


def final_loss(losses: list[float]) -> float:
    """A batch that a loop throws away is no part of it."""
    last = [loss for loss in losses[-max(len(losses) // LAST_SHARE, 1) :] if math.isfinite(loss)]
    return statistics.fmean(last) if last else math.nan
