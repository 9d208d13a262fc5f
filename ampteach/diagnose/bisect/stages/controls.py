"""The controls: runs with one thing changed everywhere."""

from collections.abc import Iterator

import torch

from ampteach.diagnose.bisect.reporting.result import (
    FP32,
    NO_CACHE,
    NO_SCALER,
    OTHER_SCALE,
)
from ampteach.diagnose.bisect.running.survey import Asked
from ampteach.diagnose.bisect.running.trial import Outcome, Trial
from ampteach.diagnose.bisect.stages.evidence import Evidence
from ampteach.diagnose.bisect.stages.scaler import other_scale
from ampteach.diagnose.bisect.symptoms import NO_NUMBER, Watched
from ampteach.diagnose.experiment.changes import Change
from ampteach.diagnose.report import Finding
from ampteach.errors import UsageError


def run_controls(evidence: Evidence, baseline: Outcome) -> None:
    for name, change in _controls(baseline):
        asked = Asked(peaks=bool(baseline.survey.formats[torch.float16]), leftovers=True)
        outcome = evidence.control(name, Trial(change, survey=asked if name == FP32 else None))
        if name == FP32:
            _check_symptom(evidence, outcome)
            evidence.note_control(name)


def finding_in_fp32(evidence: Evidence) -> Finding | None:
    """What `watch` found in 16 bits may be an effect that fp32 does not have."""
    outcome = evidence.controls[FP32]
    if evidence.findings and outcome.report is None:
        outcome = evidence.runs.run("fp32, under watch", Trial(Change(torch.float32), watch=True))
    return next(iter(evidence.findings_of(outcome)), None)


def _controls(baseline: Outcome) -> Iterator[tuple[str, Change]]:
    """Those that would change anything in this program."""
    survey, history = baseline.survey, baseline.history
    yield FP32, Change(torch.float32)
    if survey.formats:
        uses_fp16 = survey.formats[torch.float16] >= survey.formats[torch.bfloat16]
        yield ("bf16", Change(torch.bfloat16)) if uses_fp16 else ("fp16", Change(torch.float16))
    if history.scales:
        yield NO_SCALER, Change(scaler=False)
        yield OTHER_SCALE, Change(first_scale=other_scale(history))
    if survey.uses_autocast:
        yield NO_CACHE, Change(weight_cache=False)


def _check_symptom(evidence: Evidence, fp32: Outcome) -> None:
    failure = evidence.runs.failure(fp32)
    if failure and evidence.failure and failure.kind == evidence.failure.kind == NO_NUMBER:
        raise UsageError(f"the {evidence.noun} {failure.text}, in fp32 either; check the pattern")
    if isinstance(evidence.runs.symptom, Watched):
        first, *later = (finding.kind for finding in evidence.findings)
        remaining = {finding.kind for finding in evidence.findings_of(fp32)}
        if first not in remaining:
            evidence.runs.symptom = Watched(frozenset(remaining.intersection(later)))
