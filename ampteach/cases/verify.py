"""Measure every claim of a case over several seeds."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from ampteach.cases.declaration import Case, Claim
from ampteach.cases.runner import train
from ampteach.errors import UnsupportedError
from ampteach.precision.conditions import conditions
from ampteach.training.record import Run


class SeedRuns:
    """The runs of one case for one seed, each trained when a claim first asks for it."""

    def __init__(self, case: Case, seed: int, device: torch.device) -> None:
        self.case, self.seed, self.device = case, seed, device
        self._done: dict[tuple[Any, ...], Run] = {}

    def __call__(self, variant: str, **parameters: Any) -> Run:
        key = tuple(self.case.settings(variant, parameters).values())
        if key not in self._done:
            self._done[key] = train(self.case, variant, parameters, self.seed, self.device)
        return self._done[key]


@dataclass
class Result:
    """One claim's figures, a seed each. `note` says why it was skipped or could not be measured."""

    case: str
    claim: Claim
    figures: list[float | None] = field(default_factory=list)
    note: str = ""
    skipped: bool = False

    @property
    def held(self) -> int:
        return sum(f is not None and self.claim.low <= f <= self.claim.high for f in self.figures)

    @property
    def needed(self) -> int:
        seeds = len(self.figures)
        return seeds // 2 + 1 if self.claim.usually else seeds - seeds // 10

    @property
    def status(self) -> str:
        if self.skipped:
            return "skip"
        return "pass" if self.held >= self.needed and not self.note else "fail"

    def __str__(self) -> str:
        head = f"{self.status.upper()}  {self.case}: {self.claim.text}"
        if self.note:
            return f"{head}\n      {self.note}"
        limits = (("at least", self.claim.low), ("at most", self.claim.high))
        wanted = " and ".join(f"{words} {x:g}" for words, x in limits if math.isfinite(x))
        figures = " ".join("none" if f is None else f"{f:.3g}" for f in self.figures)
        tally = f"held on {self.held} of {len(self.figures)}"
        return f"{head}\n      {self.claim.figure}: {figures} ({wanted or 'any'}; {tally})"


def verify(case: Case, seeds: Sequence[int], device: torch.device) -> Iterator[Result]:
    """Yield each claim's result as soon as it is known. A claim that raises fails; the rest run."""
    all_runs = [SeedRuns(case, seed, device) for seed in seeds]
    for claim in case.claims:
        result = Result(case.name, claim)
        try:
            with conditions(device):
                for runs in all_runs:
                    figure = claim.measure(runs)
                    result.figures.append(None if figure is None else float(figure))
        except UnsupportedError as error:
            result.note, result.skipped = str(error), True
        except Exception as error:
            result.note = f"{type(error).__name__}: {error}"
        yield result
