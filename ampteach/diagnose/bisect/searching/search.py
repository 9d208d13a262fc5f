"""The search for the cure that leaves the most work in 16 bits.

First it finds the statements that must run in fp32, the reader's or a library's. A library's is
then replaced by an edit of the reader's files, and one of the reader's by its parts, such as the
modules that it calls. Last come the casts that fp32 values need where they meet a 16-bit layer.
Each step is taken only if a run has passed with it.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TypeGuard

from ampteach.diagnose.bisect.patching.edits import Block, Cast, Edit, NoWeightCache
from ampteach.diagnose.bisect.patching.patch import edited_files
from ampteach.diagnose.bisect.patching.source import Sources, line_name
from ampteach.diagnose.bisect.running.survey import Asked
from ampteach.diagnose.bisect.running.trial import Outcome, Trial
from ampteach.diagnose.bisect.runs import Runs
from ampteach.diagnose.bisect.searching.places import Places
from ampteach.diagnose.core.tensors import torch_name
from ampteach.diagnose.experiment.shrink import shrink
from ampteach.fixes.fp32.nested import HALF

MOST_LINES = 6  # a failure that needs more is spread over the model, and has no line to name
MOST_CALLERS = 3
MOST_ROUNDS_OF_CASTS = 4
SMALL_SHARE = 0.02  # of the matmul work; taking less than this apart is not worth a run
MOST_CONFIRMATIONS = 5
RUNS_TO_FINISH = 2  # the patch, and the program as it is once more


def run_budget(candidates: int) -> int:
    return int(10 + 2 * math.log2(max(candidates, 1)))


def confirmations(runs_left: int) -> int:
    return min(max(runs_left, 1), MOST_CONFIRMATIONS)


@dataclass
class Cure:
    """For each edit that the search found, the edits that stand for it in the patch."""

    edits: dict[Edit, list[Edit]]
    casts: list[Edit] = field(default_factory=list)

    def all(self) -> list[Edit]:
        return [*(edit for edits in self.edits.values() for edit in edits), *self.casts]

    def without(self, found: Edit) -> list[Edit]:
        return [edit for key, edits in self.edits.items() if key != found for edit in edits]


class Search:
    def __init__(self, runs: Runs, sources: Sources, baseline: Outcome, fp32: Outcome) -> None:
        self._runs, self._sources, self._baseline = runs, sources, baseline
        self.places = Places(sources, fp32.survey.beyond_fp16)
        self.places.add(baseline.survey)
        self._tried: dict[frozenset[Edit], Outcome] = {}
        self._seen: set[Edit] = set(self.places.candidates())
        self.stopped_early = False  # with a set that cures, but may be larger than it need be
        self.narrowest: list[Edit] | None = None  # that has cured, for a search that is cut short

    @property
    def candidates(self) -> int:
        return len(self._seen)

    @property
    def budget(self) -> int:
        """For runs that only confirm, callers and modules do not count as candidates."""
        return run_budget(self.places.computing_lines)

    def without_weight_cache(self) -> Cure | None:
        spans = self._baseline.survey.autocasts
        calls = [span for span in spans if self._sources[span.file].expression_at(span)]
        found = self._shrink([NoWeightCache(span) for span in calls])
        return None if found is None else Cure({edit: [edit] for edit in found})

    def lines(self, only_own: bool = False) -> Cure | None:
        found: list[Edit] | None = None
        candidates: list[Edit] = []
        while found is None and len(candidates) < len(self.places.candidates()):
            candidates = self.places.candidates()  # a run that gets further shows new lines
            allowed = [edit for edit in candidates if not (only_own and self._is_librarys(edit))]
            found = self._shrink(allowed, go_on=lambda needed: len(needed) < MOST_LINES)
        if found is not None and len(found) > MOST_LINES:
            found = self._one_caller(found[-1])
        return None if found is None else Cure({edit: [edit] for edit in found})

    def move_to_own_files(self, cure: Cure) -> bool:
        """Returns whether that was possible."""
        for found, edits in cure.edits.items():
            if edits == [found] and self._is_librarys(found):
                options = self.places.stand_ins(found.place)
                tried = (self._shrink(o, cure.without(found), self._has_runs_left) for o in options)
                if (stand_in := next(filter(None, tried), None)) is None:
                    return False
                cure.edits[found] = stand_in
        return True

    def narrow(self, cure: Cure) -> None:
        """Replace the reader's statements by their parts, where that leaves more in 16 bits."""
        for found, (block, *others) in list(cure.edits.items()):
            before = self.share(cure)
            if others or not isinstance(block, Block) or before is None:
                continue
            parts = self.places.parts(block.place)
            if len(parts) < 2 or before > self._share_before() - SMALL_SHARE:
                continue
            needed = self._shrink(parts, cure.without(found), self._has_runs_left) or []
            inner = [edit for edit in needed if isinstance(edit, Block) and not edit.hoisted]
            edits = {**cure.edits, found: [edit for edit in needed if edit not in inner]}
            narrower = Cure({key: value for key, value in edits.items() if value})
            narrower.edits |= {edit: [edit] for edit in inner}  # lines in their own right
            if not needed or len(inner) > MOST_LINES or not self.move_to_own_files(narrower):
                continue
            if (self.share(narrower) or 0) > before:
                cure.edits = narrower.edits

    def cast_back(self, cure: Cure) -> None:
        """An fp32 result widens what follows it. Where it fits 16 bits, it is cast back at once."""
        survey = self._outcome(cure.all()).survey
        blocks = [edit for edit in cure.all() if isinstance(edit, Block) and not edit.hoisted]
        own_work = sum(self.places.cost(block.place) for block in blocks)
        expected = self._share_before() - own_work / (self._baseline.survey.multiply_adds or 1)
        share = 1 if survey.share_in_16_bits is None else survey.share_in_16_bits
        if not (survey.meetings or share < expected - SMALL_SHARE):
            return
        dtype = torch_name(max(HALF, key=self._baseline.survey.formats.__getitem__))
        changed = {
            found: [self.places.with_cast_back(edit, dtype) for edit in edits]
            for found, edits in cure.edits.items()
        }
        if changed != cure.edits and self._cures(edits := Cure(changed).all()):
            after = self._outcome(edits).survey
            if not after.meetings and (after.share_in_16_bits or 0) >= (self.share(cure) or 0):
                cure.edits = changed

    def add_casts(self, cure: Cure) -> None:
        """A meeting that a cast does not end gets a block."""
        for _ in range(MOST_ROUNDS_OF_CASTS):
            meetings = self._outcome(cure.all()).survey.meetings
            has_cast = {edit.place[:2] for edit in cure.casts if isinstance(edit, Cast)}
            new: list[Edit] = []
            for meeting in meetings:
                again = any(frame.span[:2] in has_cast for frame in meeting.stack.frames)
                new += self.places.block_for(meeting) if again else self.places.casts_for(meeting)
            if not (new := [edit for edit in dict.fromkeys(new) if edit not in cure.casts]):
                return
            cure.casts += new

    def share(self, cure: Cure) -> float | None:
        """Of the matmul work that the cured program does in 16 bits."""
        return self._outcome(cure.all()).survey.share_in_16_bits

    def _share_before(self) -> float:
        return self._baseline.survey.share_in_16_bits or 1

    def _is_librarys(self, edit: Edit) -> TypeGuard[Block]:
        return isinstance(edit, Block) and not self.places.is_own(edit.place)

    def _one_caller(self, edit: Edit) -> list[Edit] | None:
        callers = self.places.callers(edit.place) if isinstance(edit, Block) else []
        return next(([c] for c in callers[:MOST_CALLERS] if self._cures([c])), None)

    def _has_runs_left(self, needed: list[Edit]) -> bool:
        runs = self._runs.count + math.log2(self.candidates) + RUNS_TO_FINISH
        self.stopped_early |= runs > run_budget(self.candidates)
        return not self.stopped_early

    def _shrink(
        self,
        candidates: list[Edit],
        given: list[Edit] | None = None,
        go_on: Callable[[list[Edit]], bool] = lambda needed: True,
    ) -> list[Edit] | None:
        self._seen.update(candidates)
        searching, left = len(candidates).bit_length() + 2, self.budget - self._runs.count
        self._runs.expect(searching + confirmations(left - searching))
        return shrink(candidates, lambda edits: self._cures([*(given or []), *edits]), go_on)

    def _cures(self, edits: list[Edit]) -> bool:
        cures = self._runs.failure(self._outcome(edits)) is None
        if cures and (self.narrowest is None or len(edits) < len(self.narrowest)):
            self.narrowest = edits
        return cures

    def _outcome(self, edits: list[Edit]) -> Outcome:
        if (key := frozenset(edits)) not in self._tried:
            failure = self._baseline.failure
            refused_at = failure.place if failure and failure.kind == "RuntimeError" else None
            asked = Asked(casts=True, refused_at=refused_at)
            trial = Trial(files=edited_files(edits, self._sources), survey=asked)
            self._tried[key] = self._runs.run(_label(edits), trial)
            self.places.add(self._tried[key].survey)
        return self._tried[key]


def _label(edits: list[Edit]) -> str:
    if isinstance(edits[0], NoWeightCache):
        return "cache_enabled=False"
    if any(isinstance(edit, Cast) or getattr(edit, "cast_back", None) for edit in edits):
        return "the same, with casts"
    if len(edits) > 1:
        lines = all(isinstance(edit, Block) for edit in edits)
        return f"{len(edits)} {'lines' if lines else 'places'} in fp32"
    if isinstance(edits[0], Block):
        return f"{line_name(*edits[0].place[:2])} in fp32"
    name = getattr(edits[0], "name", "")
    return f"module {name} in fp32" if name else "the model in fp32"
