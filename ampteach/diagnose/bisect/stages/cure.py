"""The search for the lines, and the test of their patch."""

import re

from ampteach.diagnose.bisect.patching.edits import Block, Fp32Argument, Fp32Weights, NoWeightCache
from ampteach.diagnose.bisect.patching.patch import edited_files, patch_folder, patch_of
from ampteach.diagnose.bisect.reporting import answer
from ampteach.diagnose.bisect.reporting.result import FP32, NO_CACHE, Bisection, Line
from ampteach.diagnose.bisect.running.trial import Trial
from ampteach.diagnose.bisect.searching.search import MOST_LINES, Cure, Search
from ampteach.diagnose.bisect.stages.evidence import Evidence

LESSON = "07_your_own_model"
_CAST = re.compile(r"\.(half|bfloat16)\(\)|\.to\([^()]*float16")


def find_cure(evidence: Evidence) -> None:
    runs, result, sources = evidence.runs, evidence.result, evidence.sources
    if result.controls[FP32]:
        evidence.say("precision", f"The {evidence.noun} fails in 16 bits, and passes in fp32.")
    evidence.search = search = Search(runs, sources, evidence.baseline, evidence.fp32)
    cache = search.without_weight_cache() if result.controls.get(NO_CACHE) else None
    if (found := cache or search.lines()) is None:
        return _without_lines(evidence)
    cure = found if search.move_to_own_files(found) else search.lines(only_own=True)
    if cure is None:
        return _without_patch(evidence, search, found)
    search.narrow(cure)
    search.cast_back(cure)
    search.add_casts(cure)
    patch = Trial(files=edited_files(cure.all(), sources))
    if failure := runs.failure(runs.run("the patch", patch)):
        _without_patch(evidence, search, cure)
        result.notes.append(f"A patch for them was tried, and failed: {failure.text}")
        return None
    evidence.confirm(patch)
    _name_lines(evidence, search, cure)
    result.share_in_16_bits = search.share(cure)
    working_folder = runs.subject.scratch.folder
    folder = patch_folder(patch.files, working_folder)
    result.patch = patch_of(patch.files, sources, folder)
    result.notes += _remarks(result, search.stopped_early)
    result.notes += [] if folder == working_folder else [f"Run `git apply` in {folder}."]


def _without_lines(evidence: Evidence) -> None:
    evidence.confirm(None)
    if evidence.result.controls[FP32]:
        evidence.say(
            "precision",
            f"The {evidence.noun} fails in 16 bits and passes in fp32, but no set of up to "
            f"{MOST_LINES} lines was found that cures it.",
        )
        evidence.explain_by(next(iter(evidence.findings), None))
    else:
        evidence.say(
            "unclear",
            f"In fp32 the {evidence.noun} fails in another way, and no set of lines was found that "
            "cures it. Make it able to run in fp32, and try again.",
        )


def _without_patch(evidence: Evidence, search: Search, cure: Cure) -> None:
    evidence.confirm(None)
    _name_lines(evidence, search, cure)
    evidence.result.summary += " No patch to your files was found for that."


def _name_lines(evidence: Evidence, search: Search, cure: Cure) -> None:
    weights = any(
        isinstance(edit, Fp32Weights | Fp32Argument)
        or (isinstance(edit, Block) and search.places.stores_weights(edit.place))
        for edit in cure.edits
    )
    evidence.result.lines = answer.lines_of(cure, evidence.sources)
    finding = answer.mechanism(cure, evidence.sources, evidence.findings, weights)
    evidence.explain_by(finding or evidence.ended_by_patch, LESSON)
    how = f"with {_counted(evidence.result.lines)} in fp32"
    if isinstance(cure.all()[0], NoWeightCache):
        how = "when autocast does not cache its 16-bit copies of the weights"
    evidence.say("precision", f"The {evidence.noun} passes {how}.")


def _remarks(result: Bisection, stopped_early: bool) -> list[str]:
    """On a patch."""
    notes = []
    if any(line.modules for line in result.lines):
        notes.append("Those parts were enough for this run's data. Other data may need more.")
    if stopped_early and sum(len(line.modules) or 1 for line in result.lines) > 1:
        notes.append("To save runs, the search did not test whether each of them is needed.")
    casts = any(_CAST.search(line.source) and not line.modules for line in result.lines)
    if casts and "in_fp32" in (result.patch or ""):
        notes.append(
            "In the block a cast to 16 bits gives fp32, so you could also remove the cast."
        )
    if result.controls.get("bf16"):
        notes.append("It also passes in bf16, which is the simpler fix if your GPU has that.")
    return notes


def _counted(lines: list[Line]) -> str:
    modules = sum(len(line.modules) for line in lines)
    if any("" in line.modules for line in lines):
        return "its whole model"
    if all(line.modules for line in lines):
        return f"{modules} part{'s' if modules > 1 else ''} of its model"
    unit = "statement" if any("\n" in line.source for line in lines) else "line"
    return f"{len(lines)} {unit}{'s' if len(lines) > 1 else ''}"
