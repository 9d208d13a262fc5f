"""What one pass gave, and how far that is from another pass.

Whatever `run` returns is taken apart into tensors, each named by its path, such as `.logits[0]`.
Floats have a relative error. Token ids, indices and text have a share of entries that differ.
"""

import dataclasses
import math
from collections.abc import Mapping
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ampteach.diagnose.compare.masks import Masks
from ampteach.diagnose.compare.state import attributes
from ampteach.diagnose.experiment.distance import gap_and_size, ratio

_DEPTH = 8  # of containers and objects within each other


class Outcome:
    def __init__(self, returned: Any, inner: list[Tensor], masks: Masks) -> None:
        self.inner, self.masks = inner, masks  # the first is what the model itself returned
        self.outputs: dict[str, Tensor] = {}
        self.left_out: list[str] = []  # what could not be measured
        self.converted = False  # whether some floats came as Python numbers or as an array
        self.gradients: dict[str, Tensor] = {}
        self._seen: dict[int, Any] = {}
        self._take("", returned, _DEPTH)
        del self._seen

    def _take(self, path: str, value: Any, depth: int, settings: bool = False) -> None:
        """With `settings`, we are inside an object, where only tensors are results."""
        is_list = isinstance(value, list | tuple)
        if isinstance(value, Tensor) and not (value.is_nested or value.is_meta):
            value = value.to_dense() if value.layout is not torch.strided else value
            if value.numel():
                self.outputs[path] = torch.view_as_real(value + 0) if value.is_complex() else value
        elif value is None or id(value) in self._seen:
            pass
        elif not settings and (numbers := _as_tensor(value)) is not None:
            self.converted |= numbers.is_floating_point()
            self._take(path, numbers, depth)
        elif depth and (is_list or isinstance(value, Mapping)):
            for key, part in enumerate(value) if is_list else value.items():
                self._take(f"{path}[{key!r}]", part, depth - 1, settings)
        else:
            self._seen[id(value)], count = value, len(self.outputs)
            parts = {} if isinstance(value, nn.Module) else attributes(value)
            if is_record := dataclasses.is_dataclass(type(value)):
                parts = {f.name: getattr(value, f.name, None) for f in dataclasses.fields(value)}
            for name, part in parts.items() if depth else ():
                self._take(f"{path}.{name}", part, depth - 1, settings or not is_record)
            if len(self.outputs) == count and not settings:
                self.left_out.append(f"output{path} ({type(value).__name__})")

    @property
    def floats(self) -> list[Tensor]:
        return [tensor for tensor in self.outputs.values() if tensor.is_floating_point()]

    @property
    def is_summary(self) -> bool:
        """A loss or an argmax hides much of the error of the outputs that it came from."""
        return self.converted or all(tensor.numel() == 1 for tensor in self.floats)

    @property
    def is_finite(self) -> bool:
        """-inf beside finite entries is taken for a mask."""
        counted = (t[~self.masks.hidden(t)] for t in self.floats or self.inner)
        return not any(
            t.isnan().any() or t.isposinf().any() or (t.numel() and t.isneginf().all())
            for t in counted
        )

    def errors(self, reference: "Outcome", floats: bool = True) -> dict[str, float]:
        """By path: the relative errors of the floats, or else the share of ids that differ."""
        errors = {}
        for path, tensor in (self.outputs | reference.outputs).items():
            value, wanted = self.outputs.get(path), reference.outputs.get(path)
            if tensor.is_floating_point() != floats:
                continue
            if value is None or wanted is None or value.ndim != wanted.ndim:
                errors[path] = 1.0
                continue
            value, wanted = _in_one_shape(value, wanted, 0 if floats else -1)
            if floats:
                errors[path] = self.masks.error(value, wanted)
            elif (differs := (value != wanted)[~self.masks.hidden(wanted)]).numel():
                errors[path] = differs.float().mean().item()
        return errors

    def output_error(self, reference: "Outcome") -> float:
        errors = self.errors(reference) or self.errors(reference, floats=False)
        return max(errors.values(), default=0.0)

    def forward_error(self, reference: "Outcome") -> float:
        """The worst among the floats, be they returned by `run` or only by the model."""
        inner = self.inner_error(reference) if self.is_summary else 0.0
        return max([inner, *self.errors(reference).values()])

    def inner_error(self, reference: "Outcome", count: int | None = None) -> float:
        pairs = zip(self.inner[:count], reference.inner, strict=False)
        return max((self.masks.error(a, b) for a, b in pairs if a.shape == b.shape), default=0.0)

    def gradient_norms(self, reference: "Outcome") -> dict[str, tuple[float, float]]:
        """For each weight, the norm of its gradient's error and that of its fp32 gradient."""
        return {
            name: gap_and_size(self.gradients.get(name, torch.zeros_like(wanted)), wanted)
            for name, wanted in reference.gradients.items()
        }

    def gradient_error(self, reference: "Outcome") -> float:
        return joint_error(list(self.gradient_norms(reference).values()))


def joint_error(norms: list[tuple[float, float]]) -> float:
    """The relative error of several tensors taken as one."""
    return ratio(*(math.hypot(*(pair[i] for pair in norms)) for i in (0, 1)))


def _as_tensor(value: Any) -> Tensor | None:
    """A number, a list of numbers, a numpy array, or the characters of a text."""
    if isinstance(value, str):
        return torch.tensor([*map(ord, value), 0])
    if isinstance(value, list | tuple) and not all(isinstance(v, int | float) for v in value):
        return None
    try:
        return torch.tensor(value)
    except (TypeError, ValueError, RuntimeError):
        return None


def _in_one_shape(value: Tensor, wanted: Tensor, fill: int) -> list[Tensor]:
    """A sequence that ends early differs in every entry that it lacks."""
    if value.shape == wanted.shape:
        return [value, wanted]
    shape = list(map(max, value.shape, wanted.shape))
    return [
        F.pad(
            t + 0, [n for i in range(t.ndim)[::-1] for n in (0, shape[i] - t.shape[i])], value=fill
        )
        for t in (value, wanted)
    ]
