"""Which entries of a result count: not those at padded positions, nor a mask's large constant.

Padding is read from the masks that the modules are called with, and matched to a tensor by its
shape. A constant such as -1e4 would dominate a norm, so that any other error looks small.
"""

from typing import Any

import torch
from torch import Tensor, nn

from ampteach.diagnose.experiment.distance import relative_error

_LEAST_CONSTANT = 50  # in magnitude; exp(-50) hides an entry from a softmax
_SPREAD = 0.02  # of a constant, once a logit is added to it and the sum is rounded
_APART = 4  # a constant is at least this many times as large as every other entry
_MOST_CONSTANTS = 3  # masks can be added to each other
_LARGEST_IN_FP16 = 65504.0  # from here on a constant differs by dtype, as finfo.min does


class Masks:
    def __init__(self) -> None:
        self._padding: dict[tuple[int, ...], Tensor] = {}  # True where hidden, by its shape

    @property
    def padded(self) -> bool:
        return any(mask.any() for mask in self._padding.values())

    def see_call(self, module: nn.Module, given: dict[str, Any]) -> None:
        """`given` holds the arguments by name, as Transformers and torch.nn call them."""
        tensors = {name: value for name, value in given.items() if isinstance(value, Tensor)}
        for name in ("attention_mask", "decoder_attention_mask"):
            mask = tensors.get(name)
            if mask is not None and mask.ndim == 2 and ((mask == 0) | (mask == 1)).all():
                # With an empty sequence and no full one, it may well be 1 at the padding instead.
                doubtful = (mask == 0).all(1).any() & ~(mask == 1).all(1).any()
                self._note((mask == 0) & ~doubtful)
        is_self_attention = tensors.get("query") is tensors.get("key")
        mask = tensors.get("key_padding_mask")
        if mask is not None and is_self_attention and not mask.all():
            self._note(mask != 0 if getattr(module, "batch_first", True) else mask.t() != 0)
        if "encoder_hidden_states" in tensors or not is_self_attention:
            # A decoder may have as many positions as its encoder, whose mask is not meant for it.
            for queries in list(tensors.values())[:1]:
                self._note(queries.new_zeros(queries.shape[:2], dtype=torch.bool))

    def _note(self, hidden: Tensor) -> None:
        """Of several masks with one shape, only what all of them hide is left out."""
        for mask in (hidden, hidden.flatten()):
            self._padding[mask.shape] = mask & self._padding.get(mask.shape, mask).to(mask.device)

    def hidden(self, tensor: Tensor) -> Tensor:
        """True at the padded positions of `tensor`."""
        shape, known = tensor.shape, self._padding
        if len(shape) == 4 and shape[::2] in known:  # batch, heads, positions
            found = known[shape[::2]][:, None]
        elif shape[:2] in known:
            found = known[shape[:2]]
        elif len(shape) > 1 and (longer := known.get((shape[0], shape[1] + 1))) is not None:
            found = longer[:, 1:] | longer[:, :-1]  # next-token logits lack one position
        elif len(shape) == 2 and shape[:1] in known:
            found = known[shape[:1]]
        else:
            found = torch.zeros((), dtype=torch.bool)
        found = found.reshape([*found.shape, *[1] * (len(shape) - found.ndim)])
        return found.to(tensor.device).expand(shape)

    def counted(self, value: Tensor, reference: Tensor) -> Tensor:
        counted = reference.isfinite() & ~self.hidden(reference)
        if least := _least_constant(reference[counted].abs()):
            wanted = reference.clamp(-_LARGEST_IN_FP16, _LARGEST_IN_FP16)
            found = value.float().clamp(-_LARGEST_IN_FP16, _LARGEST_IN_FP16)
            agrees = ((found / wanted - 1).abs() < _SPREAD) & ~value.isposinf()
            counted &= ~(agrees & (reference.abs() >= least))
        return counted

    def error(self, value: Tensor, reference: Tensor) -> float:
        """The relative error of the entries that count."""
        if self._padding or not reference.abs().max() < _LEAST_CONSTANT:
            counted = self.counted(value, reference)
            value, reference = value[counted], reference[counted]
        return relative_error(value, reference)


def _least_constant(sizes: Tensor) -> float | None:
    """From this size up, the entries are constants: repeated or whole, and far from the rest."""
    for _ in range(_MOST_CONSTANTS):
        if not sizes.numel() or (peak := sizes.max().item()) < _LEAST_CONSTANT:
            break
        rest = sizes[sizes < (least := (1 - _SPREAD) * peak)]
        if not rest.numel() or (len(rest) == len(sizes) - 1 and peak % 1):
            break
        if _APART * rest.max().item() < peak:
            return least
        sizes = rest
    return None
