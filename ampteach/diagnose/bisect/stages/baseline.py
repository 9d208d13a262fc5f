"""The program as it is: its symptom, and whether that repeats."""

import re

import torch

from ampteach.diagnose.bisect.reporting.result import FP32
from ampteach.diagnose.bisect.running.failure import HANG
from ampteach.diagnose.bisect.running.survey import Asked, Survey
from ampteach.diagnose.bisect.running.trial import Trial
from ampteach.diagnose.bisect.runs import Stopped
from ampteach.diagnose.bisect.searching.search import run_budget
from ampteach.diagnose.bisect.stages import cost
from ampteach.diagnose.bisect.stages.evidence import AS_IT_IS, Evidence
from ampteach.diagnose.bisect.symptoms import FinalLoss, Metric, Watched
from ampteach.diagnose.experiment.changes import Change

ONE_RANK = (
    "bisect runs one process. Run the script as a single rank: RANK=0 LOCAL_RANK=0 WORLD_SIZE=1 "
    "MASTER_ADDR=localhost MASTER_PORT=29500 ampteach bisect SCRIPT"
)
NOT_REPEATABLE = "Its losses differ from run to run, so a rare failure may not have shown."
_NEEDS_RANK = re.compile(r"KeyError: '(LOCAL_RANK|RANK|WORLD_SIZE)'|variable \w+ expected, but not")
_NEEDS_CUDA = re.compile(r"not compiled with CUDA|no NVIDIA driver|No CUDA GPUs|No supported gpu")


def find_symptom(evidence: Evidence) -> None:
    runs = evidence.runs
    runs.expect(run_budget(16))
    first = evidence.baseline = runs.run(AS_IT_IS, Trial(survey=Asked()))
    if obstacle := _obstacle(evidence):
        raise Stopped(obstacle)
    second = runs.run(f"{AS_IT_IS}, under watch", Trial(watch=True))
    evidence.findings = evidence.findings_of(second)
    has_symptom = first.failure or second.failure or isinstance(runs.symptom, Metric)
    if evidence.findings and not has_symptom:
        runs.symptom = Watched()
        evidence.set_failure(second)
    else:
        evidence.set_failure(first)
        evidence.expect_as_before(second)


def _obstacle(evidence: Evidence) -> str | None:
    """Why the first run shows that no experiment can be made."""
    noun, first, failure = evidence.noun, evidence.baseline, evidence.baseline.failure
    if first.history.starts_ranks:
        return f"The {noun} trains in other processes, which bisect cannot reach. Run it in one."
    if failure is None:
        return None
    if _NEEDS_RANK.search(failure.text):
        return f"The {noun} expects torchrun. {ONE_RANK}"
    if _NEEDS_CUDA.search(failure.text):
        how = "pass --emulate-cuda" if noun == "script" else "use emulate_cuda(redirect=True)"
        return f"The {noun} needs a GPU, and there is none. To run it on the CPU, {how}."
    if failure.kind == HANG and evidence.runs.limits.each_run is None:
        return f"The {noun} was {failure.text}. If that is its failure, give each run a limit."
    if not (first.survey.calls or first.survey.multiply_adds or first.history.losses):
        said = first.output.strip().splitlines()[-1:] if failure.kind == "exit" else []
        if failure.kind == "exit" or not failure.is_check:
            how = ": ".join([failure.text, *said])
            return f"The {noun} ended before it did any work in torch, with {how}"
    return None


def no_16_bits(survey: Survey) -> str | None:
    if survey.calls:
        return None
    if survey.asks_for_cuda:
        return 'It did no 16-bit arithmetic: without a GPU, autocast("cuda") needs the emulation.'
    return "It did no 16-bit arithmetic."


def find_cost(evidence: Evidence) -> bool:
    """For a program that passes. Returns whether its final loss is a failure to look into."""
    runs, baseline, passes = evidence.runs, evidence.baseline, f"The {evidence.noun} passes."
    runs.expect(1 + cost.FP32_RUNS)
    again = runs.run(AS_IT_IS, Trial())
    evidence.expect_as_before(again)
    if repr(again.history.losses) != repr(baseline.history.losses):
        evidence.result.notes.append(NOT_REPEATABLE)
        evidence.confirm(None)
    reason = no_16_bits(baseline.survey) or cost.why_losses_cannot_tell(baseline.history)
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
    runs.symptom, evidence.fp32 = FinalLoss(found.limit), wide[0]
    evidence.note_control(FP32, evidence.fp32)
    evidence.result.notes.append(f"The {evidence.noun} raises no error. {found.sentence}")
    evidence.set_failure(baseline)
    return True
