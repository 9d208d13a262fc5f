"""For a program that does not fail: do 16 bits cost it anything?

Its final loss is set against those of fp32 runs whose first weights are moved by a rounding. A gap
counts if it is large enough to matter, and too large for the spread of those runs.
"""

import math
import statistics
from typing import NamedTuple

from ampteach.diagnose.bisect.running.history import History
from ampteach.diagnose.bisect.symptoms import LAST_SHARE, final_loss

FP32_RUNS = 4
SPREADS = 5.1  # a fifth run is this many standard deviations above four others once in 100 times
# A gap matters if it is above both these shares: of the fall of fp32's loss, and of its last value.
SHARE_OF_FALL, SHARE_OF_LOSS = 0.05, 0.02
FEWEST_LOSSES = 2 * LAST_SHARE


class Cost(NamedTuple):
    sentence: str
    is_clear: bool = True
    limit: float | None = None  # if 16 bits are worse: a final loss below this is a cure


def why_losses_cannot_tell(history: History) -> str | None:
    if history.optimizers > 1:
        return "It has several optimizers, so no one loss says how well it trained."
    if not history.losses:
        return "It has no backward pass, so there is no loss to compare with fp32's."
    if len(history.losses) < FEWEST_LOSSES:
        return f"It has fewer than {FEWEST_LOSSES} backward passes, too few to compare its loss."
    return None


def cost_of_16_bits(low: History, wide: list[History]) -> Cost:
    loss = final_loss(low.losses)
    finals = [_with_as_many_updates(history, low) for history in wide]
    if not all(map(math.isfinite, [loss, *finals])):
        return Cost("Its final loss is not finite, so it cannot be compared.", is_clear=False)
    mean = statistics.fmean(finals)
    first = next(filter(math.isfinite, wide[0].losses))
    fall = first - mean
    matters = max(SHARE_OF_FALL * fall, SHARE_OF_LOSS * abs(mean))
    noise, gap = SPREADS * statistics.stdev(finals), loss - mean
    span = " to ".join(dict.fromkeys(f"{value:.4g}" for value in (min(finals), max(finals))))
    allowed = ", once the steps that the scaler skipped are allowed for" if low.skipped else ""
    figures = (
        f"Its final loss is {loss:.4g} in 16 bits, and {span} in {len(wide)} fp32 runs{allowed}."
    )
    if gap > max(matters, noise):
        limit = mean + min(max(matters, noise), gap / 2)
        return Cost(f"{figures} So 16 bits make it train worse.", limit=limit)
    if gap > matters and loss > max(finals):
        few = "That is too few runs to tell a cost of 16 bits from chance."
        return Cost(f"{figures} {few}", is_clear=False)
    if noise > matters:
        return Cost(f"{figures} That is too few runs to rule out a cost of up to {noise:.2g}.")
    if loss <= max(finals):
        return Cost(f"{figures} So 16 bits cost it nothing that these runs can show.")
    small = f"{SHARE_OF_FALL:.0%} of the loss's fall from {first:.3g}"
    small = small if gap <= SHARE_OF_FALL * fall else f"{SHARE_OF_LOSS:.0%} of the loss"
    return Cost(f"{figures} The gap is under {small}. If that matters to you, give a metric.")


def _with_as_many_updates(wide: History, low: History) -> float:
    """The steps that a scaler skips as it starts would look like a cost in a short run."""
    applied = 1 - low.skipped / low.scaler_steps if low.scaler_steps else 1
    as_many = wide.losses[: max(round(len(wide.losses) * applied), 1)]
    return max(final_loss(wide.losses), final_loss(as_many))
