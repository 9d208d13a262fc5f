"""Gradients that are clipped while they still carry the loss scale."""

import math
from collections.abc import Iterator
from dataclasses import replace

import torch
from torch import Tensor
from torch.amp import GradScaler
from torch.autograd.function import BackwardCFunction

from ampteach.diagnose.core.check import Check, at_once, when_read
from ampteach.diagnose.core.events import Backward, Computed, Scaled, StepEnd, Unscale
from ampteach.diagnose.core.faults import Fault, Kind
from ampteach.diagnose.core.run import Run
from ampteach.diagnose.core.sites import Site
from ampteach.diagnose.rerun.powers import digits, includes_scale

CLIPPED_BEFORE_UNSCALE = Kind(
    "clipped_before_unscale",
    order=30,
    heading="Gradients are clipped while still scaled",
    found_when="Gradients that still contain the loss scale are clipped to a round threshold such "
    "as 1.0, in the loop or in a hook. Also when they shrink more than 20 times, by a factor that "
    "is not an integer.",
    fix="scaler.unscale_(optimizer)  # first, and then clip as before",
    lesson="01_floats_and_scaling",
    fix_under={
        "trainer": "TrainingArguments(..., max_grad_norm=max_norm)  # instead of your own clipping",
        "lightning": "Trainer(..., gradient_clip_val=max_norm)  # instead of your own clipping",
        "accelerate": "accelerator.clip_grad_norm_(model.parameters(), max_norm)  # it unscales",
    },
)
LEAST_SHRINKAGE = 20
LARGEST_COUNT = 5000  # dividing by a count, of accumulated batches or of ranks, is no clipping
ROUND = 2  # significant digits of a bound that someone has typed
NOTICEABLE = 1.01
MANY_CLAMPED, MOST_TENSORS = 0.1, 8


class ClippedBeforeUnscale(Check):
    def __init__(self, run: Run) -> None:
        super().__init__(run)
        self._rounded: tuple[float, Fault] | None = None  # a round norm may be chance, once
        self._scaler: GradScaler | None = None  # of the backward pass whose gradients are scaled
        self._backward = Site()

    @when_read(Unscale)
    def judge(self, event: Unscale) -> Iterator[Fault]:
        factor = event.shrinkage
        if not factor or factor < NOTICEABLE or event.has_leftovers or event.divided_by_scale:
            return
        (scale,), norm = event.readings["scale"], math.hypot(*event.readings["now"])
        by_count = factor < LARGEST_COUNT and math.isclose(factor, round(factor), rel_tol=1e-6)
        meant = digits(norm / scale) <= ROUND and includes_scale(norm, scale)
        if scale <= 1 or by_count or meant:
            return
        cause = (
            f"{_cause(scale)} Clipping makes them {factor:.3g} times smaller, so the gradient "
            f"norm after unscaling is only {norm / scale:.2g}."
        )
        site = (event.writer or event.site)._replace(module=None)
        fault = Fault(CLIPPED_BEFORE_UNSCALE.name, event.when, "loop", site, cause)
        if factor > LEAST_SHRINKAGE:
            yield fault
        elif self._rounded and math.isclose(norm, self._rounded[0], rel_tol=1e-4):
            yield self._rounded[1]
        elif digits(norm) <= ROUND:
            self._rounded = norm, fault

    @at_once(Scaled)
    def scaled(self, event: Scaled) -> None:
        self._scaler = event.scaler

    @at_once(Backward)
    def backward(self, event: Backward) -> None:
        self._backward = event.site

    @at_once(Unscale)
    @at_once(StepEnd)
    def unscaled(self, event: object) -> None:
        self._scaler = None

    @at_once(Computed, operators=lambda operator: operator.name.startswith("clamp"))
    def clamped(self, computed: Computed) -> Iterator[Fault]:
        """By value: in a hook, or on `.grad`."""
        call = computed.call
        if self._scaler is None or not call.results:
            return
        site = self.run.locator.here()._replace(module=None)
        if call.phase == "backward":
            hooked = site.file and site[:2] != self._backward[:2]  # a line of the reader's runs
            if not hooked or isinstance(call.node, BackwardCFunction):
                return
        else:
            gradients = [g for record in self.run.optimizers.values() for g in record.gradients()]
            if call.results[0].data_ptr() not in map(Tensor.data_ptr, gradients):
                return
        bound = max((abs(v) for v in call.args[1:] if isinstance(v, int | float)), default=0)
        scale = self._scaler.get_scale()
        if not bound or scale <= 1 or includes_scale(bound, scale):
            return
        entries = torch.cat([tensor.flatten().float() for tensor in call.results[:MOST_TENSORS]])
        share = ((entries.abs() >= 0.99 * bound).sum() / entries.count_nonzero()).item()
        if share > MANY_CLAMPED:
            cause = (
                f"{_cause(scale)} So the clipping threshold of {bound:g} acts like "
                f"{bound / scale:.2g}, and {share:.0%} of the non-zero gradient elements are "
                "clipped to it."
            )
            fault = Fault(CLIPPED_BEFORE_UNSCALE.name, call.when, "loop", site, cause)
            if call.phase == "backward":
                fix = "bound = bound * scaler.get_scale()  # a hook sees scaled gradients"
                fault = replace(fault, phase="backward", fix=fix)
            yield fault


def _cause(scale: float) -> str:
    return (
        "The gradients are clipped before scaler.unscale_, while they are still multiplied by the "
        f"loss scale of {scale:g}."
    )
