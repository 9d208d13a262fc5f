"""The controls: runs with one thing changed everywhere, and what they say about the scaler."""

import math
from collections.abc import Iterator

import torch

from ampteach.diagnose.bisect.running.history import History
from ampteach.diagnose.bisect.running.trial import Outcome
from ampteach.diagnose.experiment.changes import Change

FP32, NO_SCALER, OTHER_SCALE, NO_CACHE = (
    "fp32",
    "no scaler",
    "another loss scale",
    "no weight cache",
)
FP32_WITHOUT_SCALER = "fp32 and no scaler"
SCALE_FACTOR = 2.0**8
SAME_GRADIENT = 0.005  # a power of two changes no digit; this allows for a GPU's order of sums


def controls(baseline: Outcome) -> Iterator[tuple[str, Change]]:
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
