"""Whether the fault lies in how the loop uses its GradScaler. fp32 can hide such a fault."""

import math

import torch

from ampteach.diagnose.bisect.reporting.result import (
    FP32,
    FP32_WITHOUT_SCALER,
    NO_SCALER,
    OTHER_SCALE,
)
from ampteach.diagnose.bisect.running.history import History
from ampteach.diagnose.bisect.running.trial import Trial
from ampteach.diagnose.bisect.stages.evidence import Evidence
from ampteach.diagnose.core.precedence import SCALER_MISUSES
from ampteach.diagnose.experiment.changes import Change

LESSON = "01_floats_and_scaling"
SCALE_FACTOR = 2.0**8
SAME_GRADIENT = 0.005  # a power of two changes no digit; this allows for a GPU's order of sums


def blames_scaler(evidence: Evidence) -> bool:
    runs, history, passed = evidence.runs, evidence.baseline.history, evidence.result.controls
    if not history.scales:
        return False
    scale = other_scale(history)
    misuse = next((f for f in evidence.findings[:1] if f.kind in SCALER_MISUSES), None)
    if not (passed[FP32] or passed[NO_SCALER]):
        outcome = runs.run(FP32_WITHOUT_SCALER, Trial(Change(torch.float32, scaler=False)))
        evidence.note_control(FP32_WITHOUT_SCALER, outcome)
    without = passed[NO_SCALER] or passed.get(FP32_WITHOUT_SCALER, False)
    ratio = None
    if without or (misuse and passed[FP32]):
        other = runs.run(f"fp32 at {OTHER_SCALE}", Trial(Change(torch.float32, first_scale=scale)))
        ratio = ratio_of_gradients(evidence.fp32.history, other.history)
    # Each of these signs can have another cause, so it takes two.
    signs = [without, passed[OTHER_SCALE], misuse is not None]
    if not (ratio or (without and not passed[FP32]) or sum(signs) >= 2):
        return False
    evidence.confirm(None)
    shown = _what_was_shown(evidence, scale, ratio)
    lead = f"watch finds {misuse.kind}, a fault in" if misuse else "The cause is in"
    evidence.say("scaler", f"{lead} how the loop uses its GradScaler. {shown}")
    evidence.explain_by(misuse, LESSON)
    return True


def _what_was_shown(evidence: Evidence, scale: float, ratio: float | None) -> str:
    noun, history, passed = evidence.noun, evidence.baseline.history, evidence.result.controls
    ways = {
        "without the scaler": passed[NO_SCALER],
        f"from a loss scale of {scale:g}": passed[OTHER_SCALE],
    }
    sentences = []
    if cures := " and ".join(way for way, passes in ways.items() if passes):
        sentences.append(f"The {noun} passes in 16 bits {cures}.")
    if not passed[FP32]:
        alone = "" if cures else ", and passes there without the scaler"
        sentences.append(f"With the scaler it fails in fp32 too{alone}.")
    if ratio:
        sentences.append(
            f"In fp32, loss scales of {history.scales[0]:g} and {scale:g} must give the same "
            f"gradient, but the optimizer gets two whose norms differ by a factor of {ratio:.3g}."
        )
    elif history.skipped and passed[FP32]:
        sentences.append(
            f"As it is, the scaler skips {history.skipped} of {history.scaler_steps} steps, and "
            "fp32 only hides the fault by skipping none. Check what the loop does on such a step."
        )
    return " ".join(sentences)


def other_scale(history: History) -> float:
    """Low enough that no step is skipped at the start, but not below 1. Higher, if it is low."""
    first, lowest = history.scales[0], min(history.scales)
    if first <= 1 or (first <= SCALE_FACTOR and not history.skipped):
        return first * SCALE_FACTOR
    return max(min(first / SCALE_FACTOR, lowest / 2), 1)


def ratio_of_gradients(one: History, other: History) -> float | None:
    """For fp32 runs at two scales: the norms' ratio, where applied gradients differ the most."""
    if one.losses[:1] != other.losses[:1] or one.skipped != other.skipped:
        return None  # they differ for another reason
    for first, second in zip(one.gradients, other.gradients, strict=False):
        pairs = zip(first, second, strict=False)
        ratios = [max(pair) / min(pair) for pair in pairs if 0 < min(pair) <= max(pair) < math.inf]
        if (ratio := max(ratios, default=1)) > 1 + SAME_GRADIENT:
            return ratio
    return None
