"""The controls: runs with one thing changed everywhere, and the verdicts that need no search."""

import torch

from ampteach.diagnose.bisect.patching.source import line_name
from ampteach.diagnose.bisect.reporting.result import FP32, NO_CACHE, NO_SCALER, OTHER_SCALE
from ampteach.diagnose.bisect.running.survey import Asked
from ampteach.diagnose.bisect.running.trial import Trial
from ampteach.diagnose.bisect.stages.baseline import no_16_bits
from ampteach.diagnose.bisect.stages.evidence import Evidence
from ampteach.diagnose.bisect.stages.scaler import other_scale
from ampteach.diagnose.bisect.symptoms import NO_NUMBER, Watched
from ampteach.diagnose.experiment.changes import Change
from ampteach.errors import UsageError


def run_controls(evidence: Evidence) -> None:
    """Those that would change anything in this program."""
    runs, survey, history = evidence.runs, evidence.baseline.survey, evidence.baseline.history
    if FP32 not in evidence.result.controls:
        asked = Asked(peaks=bool(survey.formats[torch.float16]), leftovers=True)
        evidence.fp32 = runs.run(FP32, Trial(Change(torch.float32), survey=asked))
        _check_symptom(evidence)
        evidence.note_control(FP32, evidence.fp32)
    changes = {}
    if survey.formats:
        uses_fp16 = survey.formats[torch.float16] >= survey.formats[torch.bfloat16]
        name, dtype = ("bf16", torch.bfloat16) if uses_fp16 else ("fp16", torch.float16)
        changes[name] = Change(dtype)
    if history.scales:
        changes[NO_SCALER] = Change(scaler=False)
        changes[OTHER_SCALE] = Change(first_scale=other_scale(history))
    if survey.uses_autocast:
        changes[NO_CACHE] = Change(weight_cache=False)
    for name, change in changes.items():
        evidence.note_control(name, runs.run(name, Trial(change)))


def _check_symptom(evidence: Evidence) -> None:
    failure = evidence.runs.failure(evidence.fp32)
    if failure and evidence.failure and failure.kind == evidence.failure.kind == NO_NUMBER:
        raise UsageError(f"the {evidence.noun} {failure.text}, in fp32 either; check the pattern")
    if isinstance(evidence.runs.symptom, Watched):
        first, *later = (finding.kind for finding in evidence.findings)
        remaining = {finding.kind for finding in evidence.findings_of(evidence.fp32)}
        if first not in remaining:
            evidence.runs.symptom = Watched(frozenset(remaining.intersection(later)))


def rules_out_a_cure(evidence: Evidence) -> bool:
    """Whether the fp32 control shows that no line in fp32 would be the answer."""
    runs, failure, fp32 = evidence.runs, evidence.failure, evidence.fp32
    other = runs.failure(fp32)
    if failure and other and other.is_like(failure):
        if evidence.findings and fp32.report is None:  # they may be effects that fp32 does not have
            fp32 = runs.run("fp32, under watch", Trial(Change(torch.float32), watch=True))
        evidence.confirm(None)
        evidence.say(*_fails_in_fp32(evidence, other.is_same(failure)))
        evidence.explain_by(next(iter(evidence.findings_of(fp32)), None))
        return True
    if failure and other is None and failure.is_typo:
        place = line_name(*failure.place or ("", 0))
        evidence.say(
            "unclear",
            f"The {evidence.noun} passes in fp32, but {failure.kind} is not a numerical error. It "
            f"comes from code that only a 16-bit run reaches: {place}.",
        )
        return True
    return False


def _fails_in_fp32(evidence: Evidence, is_same: bool) -> tuple[str, str]:
    noun, fp32 = evidence.noun, evidence.fp32
    crashes = fp32.failure is not None and not fp32.failure.is_check
    if (span := fp32.survey.leftover) and not crashes:
        place = line_name(span.file, span.line)
        return "unclear", (
            f"The {noun} fails in fp32 too, but that run still met a 16-bit tensor, at {place}. It "
            "was made where bisect cannot reach, such as in a file, in NumPy, in TorchScript or "
            "before the run. Make it fp32 at its source, and try again."
        )
    if not is_same:
        return "not_precision", (
            f"The {noun} fails in fp32 too, although at another check. So it has a fault that 16 "
            "bits do not cause. Fix that first, and run bisect again: there may be a second one."
        )
    sentence = f"The {noun} fails in fp32 too, so 16-bit arithmetic is not the cause."
    if span:
        sentence += " It also reads 16-bit data, whose rounding fp32 cannot undo."
    return "not_precision", " ".join(filter(None, [sentence, no_16_bits(evidence.baseline.survey)]))
