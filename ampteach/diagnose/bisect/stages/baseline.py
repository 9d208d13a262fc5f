"""The program as it is: its symptom, and whether that repeats."""

import torch

from ampteach.diagnose.bisect.reporting import verdicts
from ampteach.diagnose.bisect.reporting.result import FP32
from ampteach.diagnose.bisect.running.survey import Asked
from ampteach.diagnose.bisect.running.trial import Outcome, Trial
from ampteach.diagnose.bisect.runs import Stopped
from ampteach.diagnose.bisect.searching.search import run_budget
from ampteach.diagnose.bisect.stages import cost
from ampteach.diagnose.bisect.stages.evidence import AS_IT_IS, Evidence
from ampteach.diagnose.bisect.symptoms import FinalLoss, Metric, Watched
from ampteach.diagnose.experiment.changes import Change


def find_symptom(evidence: Evidence) -> Outcome:
    runs = evidence.runs
    runs.expect(run_budget(16))
    first = runs.run(AS_IT_IS, Trial(survey=Asked()))
    if obstacle := verdicts.obstacle(evidence.noun, first, runs.limits):
        raise Stopped(obstacle)
    second = runs.run(f"{AS_IT_IS}, under watch", Trial(watch=True))
    evidence.findings = evidence.findings_of(second)
    has_symptom = first.failure or second.failure or isinstance(runs.symptom, Metric)
    if evidence.findings and not has_symptom:
        runs.symptom = Watched()
        evidence.set_failure(second)
        return first
    evidence.set_failure(first)
    evidence.expect_as_before(second)
    return first


def find_cost(evidence: Evidence, baseline: Outcome) -> bool:
    """For a program that passes. Returns whether its final loss is a failure to look into."""
    runs, passes = evidence.runs, f"The {evidence.noun} passes."
    runs.expect(1 + cost.FP32_RUNS)
    again = runs.run(AS_IT_IS, Trial())
    evidence.expect_as_before(again)
    if repr(again.history.losses) != repr(baseline.history.losses):
        evidence.result.notes.append(verdicts.NOT_REPEATABLE)
        evidence.confirm(None)
    reason = verdicts.no_16_bits(baseline) or cost.why_losses_cannot_tell(baseline.history)
    if isinstance(runs.symptom, Metric):
        reason = f"As it is, {runs.symptom.detail(baseline)}."
    if reason:
        evidence.say("passes", f"{passes} {reason}")
        return False
    trials = (Trial(Change(torch.float32), nudge=n or None) for n in range(cost.FP32_RUNS))
    wide = [runs.run(FP32, trial) for trial in trials]
    if failure := next(filter(None, map(runs.failure, wide)), None):
        evidence.confirm(None)
        evidence.say("passes", f"{passes} It cannot be compared with fp32: {failure.text}.")
        return False
    found = cost.cost_of_16_bits(baseline.history, [outcome.history for outcome in wide])
    if found.limit is None:
        evidence.say("passes" if found.is_clear else "unclear", f"{passes} {found.sentence}")
        return False
    runs.symptom, evidence.controls[FP32] = FinalLoss(found.limit), wide[0]
    evidence.result.notes.append(f"The {evidence.noun} raises no error. {found.sentence}")
    evidence.set_failure(baseline)
    return True
