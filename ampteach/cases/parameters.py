"""The kinds of parameter that a case can declare, and their checks."""

import math
import numbers
import os
from collections.abc import Callable
from dataclasses import dataclass, replace
from types import SimpleNamespace
from typing import Any

from ampteach.errors import UsageError, unknown


def show(value: Any) -> str:
    """A value as a reader would type it; large and small powers of two as such."""
    if isinstance(value, bool):
        return "on" if value else "off"
    if isinstance(value, float):
        fraction, exponent = math.frexp(value)
        return f"2^{exponent - 1}" if fraction == 0.5 and abs(exponent) > 5 else f"{value:.12g}"
    return str(value)


def _got(value: object) -> str:
    if isinstance(value, int) and abs(value) > 10**20:
        return "a number of over 20 digits"
    if isinstance(value, float):
        return repr(float(value)).removesuffix(".0")
    return " ".join(repr(value).split())[:60]


@dataclass(frozen=True)
class Ceiling:
    """A highest value that depends on the case's other settings, and the reason for it."""

    of: Callable[[SimpleNamespace], float]
    reason: str


@dataclass(frozen=True)
class Number:
    """A number from `low` to `high`; a whole one if `default` is. `stops` gives it a slider."""

    name: str
    meaning: str
    default: float
    low: float
    high: float
    stops: tuple[float, ...] = ()
    zero: str = ""  # what 0 means, where it switches something off
    ceiling: Ceiling | None = None  # where other settings make the real limit lower than `high`

    @property
    def span(self) -> str:
        return f"from {show(self.low)} to {show(self.high)}"

    def given(self, settings: SimpleNamespace) -> "Number":
        """This parameter with the limits that it really has beside the other `settings`."""
        if self.ceiling is None:
            return self
        return replace(self, high=min(self.high, self.ceiling.of(settings)))

    def check(self, value: Any) -> float:
        whole = isinstance(self.default, int)
        if isinstance(value, bool) or not isinstance(value, numbers.Real):
            raise UsageError(f"{self.name} must be a number, got {_got(value)}")
        number: Any = value
        if number != number or abs(number) == math.inf:
            raise UsageError(f"{self.name} must be finite, got {_got(value)}")
        if not self.low <= number <= self.high:
            why = f": {self.ceiling.reason}" if self.ceiling and number > self.high else ""
            raise UsageError(f"{self.name} must be {self.span}, got {_got(value)}{why}")
        if whole and number != int(number):
            raise UsageError(f"{self.name} must be a whole number, got {_got(value)}")
        return int(number) if whole else float(number)

    def label(self, value: Any) -> str:
        return self.zero if self.zero and value == 0 else show(value)


@dataclass(frozen=True)
class Choice:
    """One of a few names, or True or False. The first is the default."""

    name: str
    meaning: str
    stops: tuple[str, ...] | tuple[bool, bool]

    @property
    def default(self) -> str | bool:
        return self.stops[0]

    def check(self, value: Any) -> str | bool:
        if isinstance(self.default, bool):
            if not isinstance(value, bool):
                raise UsageError(f"{self.name} must be True or False, got {_got(value)}")
        elif not isinstance(value, str) or value not in self.stops:
            raise unknown(self.name, value, map(str, self.stops))
        return value

    def label(self, value: Any) -> str:
        return show(value)


@dataclass(frozen=True)
class Weights:
    """Where pre-trained weights come from. None leaves them random."""

    name: str = "weights"
    meaning: str = 'None, "torchvision", "hf:OWNER/NAME" or a file'
    default: None = None
    stops: tuple[()] = ()

    def check(self, value: Any) -> str | None:
        source = os.fspath(value) if isinstance(value, os.PathLike) else value
        if source is not None and not (isinstance(source, str) and source):
            raise UsageError(f"{self.name} must be {self.meaning}, got {_got(value)}")
        return source

    def label(self, value: Any) -> str:
        return value or "random"


Parameter = Number | Choice | Weights

SEED = Number("seed", "seeds the initial weights and the batches", 0, 0, 2**32 - 1)


def steps(default: int) -> Number:
    return Number("steps", "training steps", default, 1, 5000)


def precision(*more: str) -> Choice:
    meaning = "fp16 runs with a GradScaler; bf16 needs none"
    return Choice("precision", meaning, ("fp16", "bf16", "fp32", *more))
