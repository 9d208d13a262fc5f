"""The course of a bisection, from the first run to the verdict.

1. The program runs twice as it is. That gives the symptom, and shows whether it repeats.
2. The controls change one thing everywhere. They tell precision from the scaler, and from the rest.
3. The search finds the lines, and the patch is run as the reader would run it.
4. The program runs as it is again, so that a failure that comes and goes gets no verdict.
"""

from ampteach.diagnose.bisect.reporting import verdicts
from ampteach.diagnose.bisect.reporting.result import FP32, Bisection
from ampteach.diagnose.bisect.runs import Runs, Stopped
from ampteach.diagnose.bisect.stages.baseline import find_cost, find_symptom
from ampteach.diagnose.bisect.stages.controls import finding_in_fp32, run_controls
from ampteach.diagnose.bisect.stages.cure import find_cure
from ampteach.diagnose.bisect.stages.evidence import ComesAndGoes, Evidence
from ampteach.diagnose.bisect.stages.scaler import blames_scaler


def conduct(runs: Runs) -> tuple[Bisection, bool]:
    """The result, and whether the reader has interrupted it."""
    evidence, was_interrupted = Evidence(runs), False
    try:
        _go_through_stages(evidence)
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


def _go_through_stages(evidence: Evidence) -> None:
    baseline = find_symptom(evidence)
    if evidence.failure is None and not find_cost(evidence, baseline):
        return
    run_controls(evidence, baseline)
    if blames_scaler(evidence, baseline):
        return
    in_fp32, failure = evidence.controls[FP32], evidence.failure
    other = evidence.runs.failure(in_fp32)
    if failure and other and other.is_like(failure):
        finding = finding_in_fp32(evidence)
        evidence.confirm(None)
        is_same = other.is_same(failure)
        evidence.say(*verdicts.fails_in_fp32(evidence.noun, baseline, in_fp32, is_same))
        evidence.explain_by(finding)
    elif failure and other is None and failure.is_typo:
        evidence.say("unclear", verdicts.only_16_bits_reach(evidence.noun, failure))
    else:
        find_cure(evidence, baseline)


def _cut_short(evidence: Evidence, reason: str) -> None:
    result = evidence.result
    result.summary = f"{result.summary} {reason}".strip()
    if evidence.search and evidence.search.narrowest:
        result.notes.append(verdicts.so_far(evidence.search.narrowest, evidence.sources))
