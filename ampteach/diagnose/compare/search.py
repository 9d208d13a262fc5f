"""Search for the fewest modules that must stay in fp32. A set is judged by running its fix.

The suspects are tried first. If they are not enough, then so are the modules that fed them rounded
values, the suspects that an overflow had hidden, their parents, and at last the modules that ran
just before them. The set that works is then shrunk.
"""

import json
import math
from collections.abc import Callable, Iterator
from typing import NamedTuple

from ampteach.diagnose.compare.layers import Aligned, Suspect
from ampteach.diagnose.compare.trial import Trial
from ampteach.diagnose.experiment.distance import GROSS, ORDINARY
from ampteach.diagnose.experiment.shrink import shrink

NEGLIGIBLE = 0.25  # of the ordinary limit: no module is kept in fp32 only to get below this
_MOST_ROUNDS = 3  # of keeping the suspects in fp32 and looking for new ones
_MOST_PASSES = 12  # after so many, no further needed module is looked for
_UPSTREAM = (3, 12)  # how many of the modules that ran before a suspect are tried, in turn
_SLACK = 2  # how much worse than the set that works a smaller one may be
_REFUSALS = (RuntimeError, ValueError)  # of a mix of dtypes by the model, or of a module by the fix


class Cure(NamedTuple):
    names: list[str]
    score: float
    code: str
    smallest: bool  # whether it failed without any one of them


class Search:
    """`score` runs a fix, and gives the error that is left of `error`.

    `order` has the modules in the order in which they first returned.
    """

    def __init__(
        self,
        trial: Trial,
        suspects: list[Suspect],
        order: list[str],
        score: Callable[[str], float],
        error: float,
    ) -> None:
        self.trial, self.order, self.score, self.error = trial, order, score, error
        self.suspects = sorted(suspects, key=lambda suspect: -suspect.error)
        self.gross = error > GROSS and self.suspects[0].error > GROSS
        self._scores: dict[str, float] = {}

    def run(self) -> Cure | None:
        limit = ORDINARY[self.trial.dtype]
        wanted = min(limit, self.error / 2)
        tolerable = self.error / 4 if self.error < math.inf else GROSS
        tried = []
        for names in self._growing_sets(tolerable):
            tried.append((self._best(names, wanted)[0], names))
            if tried[-1][0] <= wanted:
                break
        reached, names = min(tried)
        if reached > max(wanted, tolerable):
            return None
        bound = wanted if reached <= wanted else tolerable
        target = min(bound, max(_SLACK * reached, NEGLIGIBLE * limit))

        def cures(names: list[str]) -> bool:
            return self._best(names, target)[0] <= target

        last_pass = len(self._scores) + _MOST_PASSES
        names = shrink(names, cures, lambda _: len(self._scores) < last_pass) or names
        names = self._outermost(names)
        smallest = all(
            len(self._scores) < last_pass and not cures([n for n in names if n != name])
            for name in names
        )
        return Cure(names, *self._best(names, target), smallest)

    def _growing_sets(self, tolerable: float) -> Iterator[list[str]]:
        for _ in range(_MOST_ROUNDS):
            names = [s.module for s in self.suspects if s.module]
            yield list(dict.fromkeys(names))
            names = list(dict.fromkeys(names + [n for s in self.suspects for n in s.feeders if n]))
            yield names
            if not (names and self._find_more(names)):
                break
        for dots in range(max((name.count(".") for name in names), default=0), 0, -1):
            if self.gross and min(self._scores.values()) > tolerable:
                parents = [name.rpartition(".")[0] for name in names if name.count(".") == dots]
                yield (names := list(dict.fromkeys(names + parents)))
        # A feeder cannot hand over an exact value if its own input was rounded.
        ends = [self.order.index(n) for s in self.suspects for n in s.feeders if n in self.order]
        for count in _UPSTREAM if self.gross and ends else ():
            if min(self._scores.values(), default=math.inf) > tolerable:
                earlier = [n for end in ends for n in self.order[max(0, end - count) : end]]
                yield list(dict.fromkeys(names + earlier))
        # The whole model is no answer, unless its own code is a suspect and nothing less will do.
        if any(s.module == "" for s in self.suspects):
            yield [*names, ""]

    def _find_more(self, names: list[str]) -> bool:
        """One fault can hide the next, as an overflow does."""
        try:
            self.trial.in_16_bits(observer := Aligned(), self._code(names, narrow=False))
        except _REFUSALS:
            return False
        known = {(s.module, s.feeders) for s in self.suspects}
        new = [s for s in observer.suspects.values() if (s.module, s.feeders) not in known]
        self.suspects += new
        return bool(new)

    def _best(self, names: list[str], target: float) -> tuple[float, str]:
        """The score and the code of the fix's first form that reaches `target`, or of its best."""
        forms = [(math.inf, "")]
        for code in (self._code(names, narrow) for narrow in (True, False) if names):
            if code not in self._scores:
                try:
                    self._scores[code] = self.score(code)
                except _REFUSALS:
                    self._scores[code] = math.inf
            forms.append((self._scores[code], code))
            if self._scores[code] <= target:
                break
        return min(forms)

    def _outermost(self, names: list[str]) -> list[str]:
        """In the model's order, without those that lie inside another."""
        ordered = [name for name, _ in self.trial.model.named_modules() if name in names]
        return [n for n in ordered if not any(n != o and is_inside(n, o) for o in ordered)]

    def _code(self, names: list[str], narrow: bool) -> str:
        quoted = [json.dumps(name, ensure_ascii=False) for name in self._outermost(names)]
        listed = "".join(f"\n    {name}," for name in quoted) + "\n" if quoted[1:] else quoted[0]
        apply = "for name in keep:\n    ampteach.fixes.fp32_island(model.get_submodule(name))"
        if self.trial.cast_weights:
            dtype, option = self.trial.dtype, "" if narrow else ", narrow=False"
            apply = f"ampteach.fixes.cast_except(model, {dtype}, keep{option})"
            apply += f"  # in place of model.to({dtype})"
        note = "# A checkpoint does not hold this fix: apply it again after loading."
        return f"keep = [{listed}]\n{apply}\n{note}"


def is_inside(name: str, outer: str) -> bool:
    return not outer or f"{name}.".startswith(f"{outer}.")
