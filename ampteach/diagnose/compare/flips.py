"""A choice, such as an argmax, that comes out differently from its fp32 shadow's."""

import math
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ampteach.diagnose.compare.masks import Masks
from ampteach.diagnose.experiment.distance import GROSS, relative_error

CHOICES = ("argmax", "argmin", "topk", "max", "min", "sort")  # the most telling first
_NEAR_TIE = 0.25  # a margin below this share of the scores' standard deviation


@dataclass(frozen=True)
class Flip:
    op: str
    call: int  # which call of that operator it was, from 1
    position: list[int]  # in the operator's result
    chosen: int
    wanted: int  # by fp32
    margin: float  # between the fp32 scores of the two
    spread: float  # the standard deviation of the scores
    error: float  # of the scores, relative to that spread

    def __str__(self) -> str:
        is_near = self.margin < _NEAR_TIE * self.spread and self.error <= GROSS
        near = ", so this is a near-tie" if is_near else ""
        return (
            f"The first {self.op} to flip is its call {self.call}, at position {self.position}: "
            f"16 bits choose index {self.chosen} and fp32 chooses {self.wanted}. Their fp32 scores "
            f"differ by a margin of {self.margin:.2g}. The standard deviation of the scores is "
            f"{self.spread:.2g}{near}."
        )


def find_flip(
    op: str, call: int, given: dict[str, Any], exact: Tensor, results: list[Any], masks: Masks
) -> Flip | None:
    """`exact` is the shadow of the scores. `results` are the operator's own, and its shadow's."""
    chosen, wanted = (r[1] if isinstance(r, tuple) else r for r in results)
    if chosen.is_floating_point() or torch.equal(chosen, wanted):  # a max() may give no index
        return None
    scores, dim = given["self"], given.get("dim", None if op.startswith("arg") else -1)
    counted, shape = masks.counted(scores, exact), chosen.shape
    if dim is None:
        scores, exact, counted, dim = scores.flatten(), exact.flatten(), counted.flatten(), 0
    kept = list(scores.shape)
    kept[dim] = -1
    chosen, wanted = chosen.reshape(kept), wanted.reshape(kept)
    margins = (exact.gather(dim, wanted) - exact.gather(dim, chosen)).abs()
    flipped = ((margins > 0) & counted.gather(dim, wanted)).reshape(shape).nonzero()
    if not len(flipped):
        return None
    # A choice ignores what all of its scores have in common.
    rows = (t.float().masked_fill(~counted, math.nan) for t in (scores, exact))
    low, wide = ((t - t.nanmean(dim, keepdim=True))[counted] for t in rows)
    position = flipped[0].tolist()
    first: list[Any] = [t.reshape(shape)[*position].item() for t in (chosen, wanted, margins)]
    spread, error = wide.square().mean().sqrt().item(), relative_error(low, wide)
    return Flip(op, call, position, first[0], first[1], first[2], spread, error)
