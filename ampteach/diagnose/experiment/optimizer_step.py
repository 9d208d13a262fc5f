"""One step of an optimizer as the subject: a sample of its entries, on which it can be repeated.

Most optimizers treat each entry by itself, so a sample is a small problem of the same kind. Only
torch's own are run again. Another one's step may have effects, such as a call to other ranks.
"""

import inspect
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ampteach.diagnose.core.loop.optimizers import OptimizerRecord
from ampteach.diagnose.core.tensors import local, sample_of

MOST_ENTRIES = 2**22  # of all the weights together


@dataclass(eq=False)
class Sample:
    """Copies of the same entries of a weight, its gradient and its state, just before a step."""

    source: Tensor  # the weight itself
    weight: Tensor
    gradient: Tensor
    parts: dict[str, Tensor]  # of the state: those that have the weight's shape
    counters: dict[str, Tensor]  # and those that are one number, such as the step
    group: dict[str, Any]
    size: int  # that was asked for

    def step(self) -> Tensor:
        """How far each entry has moved since."""
        return (sample_of(self.source, self.size).float() - self.weight).abs()


def samples_of(optimizer: OptimizerRecord) -> list[Sample]:
    states = getattr(optimizer.live(), "state", {})
    size, samples = MOST_ENTRIES // max(1, len(states)), []
    for group in optimizer.groups():
        for parameter in group["params"]:
            weight, gradient = local(parameter), local(parameter.grad)
            state = states.get(parameter)
            if weight is None or gradient is None or not isinstance(state, dict):
                continue
            if gradient.shape != weight.shape:  # it is sparse
                gradient = torch.zeros_like(weight)
            tensors = {key: t for key, value in state.items() if (t := local(value)) is not None}
            counters = {key: t.clone() for key, t in tensors.items() if t.ndim == 0}
            parts = {
                key: sample_of(t, size).to(weight.device, copy=True)
                for key, t in tensors.items()
                if t.ndim and t.shape == weight.shape
            }
            before, pull = (sample_of(t, size).clone() for t in (weight, gradient))
            samples.append(Sample(weight, before, pull, parts, counters, dict(group), size))
    return samples


def is_finite_nearby(
    optimizer: OptimizerRecord, sample: Sample, rounded: list[str], dtype: torch.dtype
) -> bool:
    """Whether the step fails as it was, but not with the `rounded` parts moved within `dtype`'s.

    Each of them is raised in turn, and the others are lowered.
    """
    if not optimizer.is_stock or _is_finite(optimizer, sample, {}) is not False:
        return False
    trials = (
        {k: _moved(sample.parts[k], dtype, k == raised) for k in rounded} for raised in rounded
    )
    return any(_is_finite(optimizer, sample, moved) for moved in trials)


def _moved(values: Tensor, dtype: torch.dtype, up: bool) -> Tensor:
    """Nearly half of the way to the next number of `dtype` that is larger or smaller in size."""
    bits = values.to(dtype).view(torch.int16)
    neighbours = (bits + 1 if up else bits.where(values == 0, bits - 1)).view(dtype)
    return values.lerp(neighbours.float(), 0.499)


def _is_finite(optimizer: OptimizerRecord, sample: Sample, moved: dict[str, Tensor]) -> bool | None:
    """Whether a step on copies leaves the weight finite. None if it cannot be taken."""
    if (live := optimizer.live()) is None:
        return None
    weight = sample.weight.clone()
    state = {key: t.clone() for key, t in (sample.counters | sample.parts | moved).items()}
    twin = object.__new__(type(live))
    groups = [sample.group | {"params": [weight]}]
    vars(twin).update(vars(live), param_groups=groups, state={weight: state})
    try:
        weight.grad = sample.gradient.clone()
        inspect.unwrap(type(live).step)(twin)  # without the hooks
    except (RuntimeError, ValueError, KeyError, TypeError):  # it needs whole matrices, or a closure
        return None
    return bool(weight.isfinite().all())
