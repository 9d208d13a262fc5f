"""Optimizer state that has been through 16 bits, as when it was saved or offloaded in them.

When the state is fp16, or holds only 16-bit values after it was loaded or changed between two
updates, a sample of it is kept through the next update. It is blamed on one of two proofs, neither
of which needs to know what its tensors mean:

- The entries where a tensor has underflowed to 0 take a huge step, and the other entries do not.
- The update is non-finite, and `optimizer_step` makes it finite by moving the state within its
  rounding.
"""

import math
from collections.abc import Iterator
from dataclasses import replace
from itertools import islice, product
from typing import Any
from weakref import WeakKeyDictionary, ref

import torch
from torch import Tensor

from ampteach.diagnose.core import _torch_private as private
from ampteach.diagnose.core.faults import Damage, Fault, Kind
from ampteach.diagnose.core.loop.check import Check, at_once, explains, when_read
from ampteach.diagnose.core.loop.events import StepEnd, Update
from ampteach.diagnose.core.loop.optimizers import OptimizerRecord, state_tensors
from ampteach.diagnose.core.loop.run import Run
from ampteach.diagnose.core.loop.summary import Summary
from ampteach.diagnose.core.tensors import HALF, NAMES, sample_of
from ampteach.diagnose.experiment.optimizer_step import Sample, is_finite_nearby, samples_of

ROUNDED_STATE = Kind(
    "rounded_state",
    heading="The optimizer's state was rounded to 16 bits",
    found_when="A tensor of the optimizer's state holds only fp16 values, and the weights move by "
    "more than 30 times the learning rate just where it is 0. Also when an update from state that "
    "holds only 16-bit values is non-finite, but is finite when it is repeated with that state "
    "moved within its rounding.",
    fix="torch.save(optimizer.state_dict(), path)  # in fp32, wherever it is saved or moved\n"
    "# If only a 16-bit copy is left, build a new optimizer instead of loading it.",
    lesson="01_floats_and_scaling",
    only_once=True,
)
PROBED_TENSORS, PROBED_ENTRIES = 6, 256
FEWEST_ENTRIES = 8  # so that fitting 16 bits is no chance
OVERSIZED = 30  # times the learning rate; Adam's own steps stay below about 7
APART = 4  # times the largest step of the other entries


class RoundedState(Check):
    def __init__(self, run: Run) -> None:
        super().__init__(run)
        self._left: WeakKeyDictionary[OptimizerRecord, list[Any]] = WeakKeyDictionary()
        self._fits: WeakKeyDictionary[OptimizerRecord, bool] = WeakKeyDictionary()  # if changed
        self._samples: list[Sample] | None = None  # of the update that is under way
        self._judged: tuple[Update, list[Sample]] | None = None  # the one that is being read
        self._unproved: Fault | None = None

    @at_once(Update)
    def sample(self, event: Update) -> None:
        optimizer, probes = event.optimizer, _probes(event.optimizer)
        narrow = event.sampled and any(probe.dtype == torch.float16 for probe in probes)
        if self._left.get(optimizer, []) == _marks(probes):
            self._fits.pop(optimizer, None)
        elif event.sampled or optimizer not in self._fits:  # a loop may change it on every step
            self._fits[optimizer] = _fits_16_bits(optimizer.state())
        self._samples = samples_of(optimizer) if narrow or self._fits.get(optimizer) else []
        event.readings.about["samples"] = self._samples

    @at_once(StepEnd)
    def measure(self, event: StepEnd) -> None:
        samples, self._samples = self._samples, None
        if samples is None:  # the scaler has not let the optimizer run
            return
        self._left[event.optimizer] = _marks(_probes(event.optimizer))
        parts = event.readings.about["state parts"] = []
        for sample in samples:
            for key in sample.parts if len(sample.parts) > 1 else ():
                event.readings.add(
                    f"steps {len(parts)}", self.run.meter.values(_steps(sample, key))
                )
                parts.append((sample, key))

    @when_read(Update)
    def remember(self, event: Update) -> None:
        samples = event.readings.about.get("samples")
        self._judged = (event, samples) if samples else None

    @when_read(StepEnd)
    def judge(self, event: StepEnd) -> Iterator[Fault]:
        parts, self._judged = event.readings.about.get("state parts", ()), None
        if parts and event.skipped:  # a fused optimizer runs then too, so look at the next update
            self._left.pop(event.optimizer, None)
        if event.skipped or not parts or not event.rate:
            return
        rows = [event.readings[f"steps {number}"] for number in range(len(parts))]
        (at_zeros, elsewhere, zeros), (sample, key) = max(
            zip(rows, parts, strict=True), key=lambda pair: pair[0][0]
        )
        if at_zeros > max(OVERSIZED * event.rate, APART * elsewhere):
            size = f"up to {at_zeros / event.rate:.2g} times the learning rate"
            cause = (
                f"{self._subject(event, sample, key)} holds only fp16 values, and fp16 rounds "
                f"anything below 3e-08 to 0. It was 0 in {zeros:.0f} sampled entries, where the "
                f"rest of the state was not. This update moved those weights by "
                f"{size if math.isfinite(at_zeros) else 'a non-finite amount'}, and the others by "
                f"at most {elsewhere / event.rate:.2g} times the learning rate. That happens when "
                "an optimizer divides by a second moment of 0."
            )
            fault = self._fault(event, sample, torch.float16, cause)
            yield replace(fault, reached="the optimizer's state")

    @explains(Damage)
    def explain(self, damage: Damage) -> Fault | None:
        origin = damage.origin
        if not (self._judged and origin and ROUNDED_STATE.may_replace(origin)) or origin.fix:
            return None
        event, samples = self._judged
        for sample, dtype in product(samples, HALF[::-1]):  # what fits bf16 often fits fp16 too
            if keys := [key for key, part in sample.parts.items() if _was_rounded(part, dtype)]:
                held = f"{self._subject(event, sample, keys[0])} held only {NAMES[dtype]} values"
                fault = self._fault(
                    event, sample, dtype, f"Just before a non-finite update, {held}."
                )
                if is_finite_nearby(event.optimizer, sample, keys, dtype):
                    proof = "The update is finite for nearby values that round to the same numbers."
                    return replace(fault, cause=f"{fault.cause} {proof}")
                self._unproved = self._unproved or replace(fault, fix=ROUNDED_STATE.fix)
        return None

    def sum_up(self, summary: Summary) -> None:
        summary.observations += filter(None, [self._unproved])

    def _subject(self, event: Update | StepEnd, sample: Sample, key: str) -> str:
        name = self.run.name_of(sample.source) or "a weight"
        return f"{event.optimizer.name}'s {key} for {name}"

    def _fault(
        self, event: Update | StepEnd, sample: Sample, dtype: torch.dtype, cause: str
    ) -> Fault:
        run, weight, op = self.run, sample.source, f"{event.optimizer.name}.step"
        fault = Fault(ROUNDED_STATE.name, event.when, "optimizer", event.site, cause, op)
        if weight.dtype == dtype:
            cause += f" The state is {NAMES[dtype]} because the weights are."
            site = run.casts.of(weight) or run.at_weight(event.site, weight)
            return replace(fault, cause=cause, site=site, fix=run.upcast_fix())
        if cast := run.casts.of_shape(weight.shape, dtype):
            return replace(fault, site=cast)
        unseen = "The cast itself was not seen: look at how the state is stored."
        return replace(fault, cause=f"{cause} {unseen}")


def _probes(optimizer: OptimizerRecord) -> list[Tensor]:
    """The state of one weight, which stands for all."""
    return state_tensors(dict(islice(getattr(optimizer.live(), "state", {}).items(), 1)))


def _marks(probes: list[Tensor]) -> list[Any]:
    """They change when a tensor is replaced or written to."""
    return [(ref(probe.untyped_storage()), private.version(probe)) for probe in probes]


def _fits_16_bits(state: list[Tensor]) -> bool:
    """Whether any of its first and last tensors does. This waits for the device."""
    few = [*state[:PROBED_TENSORS], *state[PROBED_TENSORS:][-PROBED_TENSORS:]]
    samples = (sample_of(tensor, PROBED_ENTRIES) for tensor in few)
    return any(torch.equal(t.to(dtype).to(t.dtype), t) for t in samples for dtype in HALF)


def _was_rounded(part: Tensor, dtype: torch.dtype) -> bool:
    enough = part.numel() >= FEWEST_ENTRIES and part.dtype == torch.float32
    return enough and bool((part.to(dtype) == part).all() & (part != part.round()).any())


def _steps(sample: Sample, key: str) -> Tensor:
    """The largest step where `key` may have underflowed, the largest elsewhere, and those zeros.

    Plain SGD's step grows with the gradient and the momentum, so those are divided out if above 1.
    """
    part = sample.parts[key].float()
    others = torch.stack([t.float().abs() for k, t in sample.parts.items() if k != key]).amax(0)
    zeros = (part == 0) & (others != 0) & (part.half() == part).all()
    pull = torch.maximum(others, sample.gradient.float().abs()).clamp(min=1)
    steps = (sample.step() / pull).nan_to_num(math.inf, math.inf)
    return torch.stack([steps.where(zeros, 0).max(), steps.where(~zeros, 0).max(), zeros.sum()])
