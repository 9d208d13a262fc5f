"""The course of a bisection, from the first run to the verdict.

1. The program runs twice as it is. That gives the symptom, and shows whether it repeats.
2. The controls change one thing everywhere. They tell precision from the scaler, and from the rest.
3. The search finds the lines, and the patch is run as the reader would run it.
4. The program runs as it is again, so that a failure that comes and goes gets no verdict.
"""

from collections.abc import Callable

from ampteach.diagnose.bisect.isolation.guard import out_of_reach
from ampteach.diagnose.bisect.patching.edits import Island, Kept, NoWeightCache
from ampteach.diagnose.bisect.patching.source import line_name
from ampteach.diagnose.bisect.reporting.answer import statement_of
from ampteach.diagnose.bisect.reporting.result import Bisection
from ampteach.diagnose.bisect.running._torch_private import import_what_every_run_needs
from ampteach.diagnose.bisect.running.subjects import Subject
from ampteach.diagnose.bisect.runs import Limits, Runs, Stopped
from ampteach.diagnose.bisect.stages.baseline import find_cost, find_symptom
from ampteach.diagnose.bisect.stages.controls import rules_out_a_cure, run_controls
from ampteach.diagnose.bisect.stages.cure import find_cure
from ampteach.diagnose.bisect.stages.evidence import ComesAndGoes, Evidence
from ampteach.diagnose.bisect.stages.scaler import blames_scaler
from ampteach.diagnose.bisect.symptoms import Symptom

SHOWN_PLACES = 8


def inquire(
    subject: Subject, symptom: Symptom, limits: Limits, show: Callable[[str], object]
) -> tuple[Bisection, bool]:
    """The result, and whether the reader has interrupted it."""
    reach = out_of_reach(subject.in_own_process)
    show(f"Each run works in a scratch copy of this folder. {reach}")
    import_what_every_run_needs()
    runs, was_interrupted = Runs(subject, symptom, limits, show), False
    evidence = Evidence(runs)
    try:
        find_symptom(evidence)
        if evidence.failure or find_cost(evidence):
            run_controls(evidence)
            if not (blames_scaler(evidence) or rules_out_a_cure(evidence)):
                find_cure(evidence)
    except KeyboardInterrupt:
        was_interrupted = True
        _cut_short(evidence, "It was interrupted.")
    except ComesAndGoes as reason:
        evidence.say("unclear", str(reason))
    except Stopped as reason:
        _cut_short(evidence, str(reason))
    result = evidence.result
    result.runs, result.seconds = runs.count, round(runs.seconds, 1)
    result.candidates = evidence.search.candidates if evidence.search else 0
    return result, was_interrupted


def _cut_short(evidence: Evidence, reason: str) -> None:
    result = evidence.result
    result.summary = f"{result.summary} {reason}".strip()
    if evidence.search and (edits := evidence.search.narrowest):
        names = []
        for edit in edits[:SHOWN_PLACES]:
            file, line, _ = statement_of(edit, evidence.sources)
            names.append(edit.name if isinstance(edit, Island | Kept) else line_name(file, line))
        names += [f"and {len(edits) - SHOWN_PLACES} more"] if edits[SHOWN_PLACES:] else []
        how = "without the weight cache" if isinstance(edits[0], NoWeightCache) else "in fp32"
        result.notes.append(f"So far, the fewest places that passed {how} are: {'; '.join(names)}.")
