"""fp32 copies of a call's inputs. What the call writes to the copies reaches the originals."""

from collections.abc import MutableMapping
from typing import Any

import torch
from torch import Tensor

from . import _torch_private as private
from .nested import HALF, fill, map_tensors, parts_of


class WideInputs:
    """`value` is the inputs in fp32. Call `write_back` after the call that used it."""

    def __init__(self, inputs: Any) -> None:
        self._copies: dict[int, Tensor] = {}
        self.value = map_tensors(self._widen, inputs)
        self._pairs = _copied_parts(inputs, self.value)
        self._versions = {id(wide): private.version(wide) for wide in self._copies.values()}

    def _widen(self, tensor: Tensor) -> Tensor:
        """One copy for each tensor: attention takes another path if its query *is* its key."""
        if tensor.dtype not in HALF:
            return tensor
        if id(tensor) not in self._copies:
            needs_gradient = torch.is_grad_enabled()
            # Only outside inference mode does torch count the writes to a new tensor.
            with torch.inference_mode(False), torch.set_grad_enabled(needs_gradient):
                self._copies[id(tensor)] = tensor.float()
        return self._copies[id(tensor)]

    def write_back(self) -> None:
        """For a cache or a list of results that the caller passed in to be filled."""
        originals = {id(wide): original for original, wide in self._pairs}
        for original, wide in self._pairs:
            if isinstance(wide, Tensor):
                if private.version(wide) != self._versions[id(wide)]:
                    original.copy_(wide)
                continue
            parts = {key: originals.get(id(part), part) for key, part in parts_of(wide).items()}
            if isinstance(original, list):
                original[:] = parts.values()
            elif not isinstance(original, tuple):
                if isinstance(original, MutableMapping):
                    for removed in original.keys() - parts.keys():
                        del original[removed]
                fill(original, parts)


def _copied_parts(original: Any, wide: Any) -> list[tuple[Any, Any]]:
    """Each tensor and container that was copied, with its copy."""
    if original is wide:
        return []
    parts = zip(parts_of(original).values(), parts_of(wide).values(), strict=True)
    return [(original, wide), *(pair for part in parts for pair in _copied_parts(*part))]
