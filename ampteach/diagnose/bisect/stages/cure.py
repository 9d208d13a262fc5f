"""The search for the lines, and the test of their patch."""

from ampteach.diagnose.bisect.patching.edits import Block, Fp32Argument, Fp32Weights, edited_files
from ampteach.diagnose.bisect.reporting import answer, locations, verdicts
from ampteach.diagnose.bisect.reporting.result import FP32, NO_CACHE
from ampteach.diagnose.bisect.running.trial import Outcome, Trial
from ampteach.diagnose.bisect.searching.search import Cure, Search
from ampteach.diagnose.bisect.stages.evidence import Evidence

LESSON = "07_your_own_model"


def find_cure(evidence: Evidence, baseline: Outcome) -> None:
    result = evidence.result
    if result.controls[FP32]:
        evidence.say("precision", f"The {evidence.noun} fails in 16 bits, and passes in fp32.")
    evidence.search = search = Search(
        evidence.runs, evidence.sources, baseline, evidence.controls[FP32]
    )
    cache = search.without_weight_cache() if result.controls.get(NO_CACHE) else None
    cure = cache or search.lines()
    if cure is None or not search.move_to_own_files(cure):
        in_a_library, cure = cure, cure and search.lines(only_own=True)
        if cure is None:
            evidence.confirm(None)
            _without_patch(evidence, in_a_library)
            return
    search.narrow(cure)
    search.cast_back(cure)
    search.add_casts(cure)
    patch = Trial(files=edited_files(cure.all(), evidence.sources))
    if failure := evidence.runs.failure(evidence.runs.run("the patch", patch)):
        evidence.confirm(None)
        result.notes.append(f"A patch for them was tried, and failed: {failure.text}")
        _without_patch(evidence, cure)
        return
    evidence.confirm(patch)
    _name_lines(evidence, cure)
    evidence.say("precision", verdicts.cured(evidence.noun, result.lines, cache is not None))
    result.share_in_16_bits = search.share(cure)
    working_folder = evidence.runs.subject.scratch.folder
    folder = locations.patch_folder(list(patch.files), working_folder)
    result.patch = answer.patch_of(patch.files, evidence.sources, folder)
    result.notes += verdicts.remarks(result, search.stopped_early)
    result.notes += [] if folder == working_folder else [f"Run `git apply` in {folder}."]


def _without_patch(evidence: Evidence, cure: Cure | None) -> None:
    fp32 = evidence.runs.failure(evidence.controls[FP32])
    if cure is not None:
        _name_lines(evidence, cure)
    evidence.say(*verdicts.without_patch(evidence.noun, evidence.result.lines, fp32))
    if cure is None and fp32 is None:
        evidence.explain_by(next(iter(evidence.findings), None))


def _name_lines(evidence: Evidence, cure: Cure) -> None:
    assert evidence.search is not None
    stores = evidence.search.places.stores_weights
    weights = any(
        isinstance(edit, Fp32Weights | Fp32Argument)
        or (isinstance(edit, Block) and stores(edit.statement))
        for edit in cure.edits
    )
    evidence.result.lines = answer.lines_of(cure, evidence.sources)
    finding = answer.mechanism(cure, evidence.sources, evidence.findings, weights)
    evidence.explain_by(finding or evidence.ended_by_patch, LESSON)
