"""What must be known of an operator in order to run it again in fp32."""

from typing import Any, TypeGuard

import torch
from torch import Tensor, nn

from ampteach.diagnose.core._torch_private import is_zero_tensor
from ampteach.diagnose.core.tensors import has_memory, tensors_in
from ampteach.diagnose.experiment.rerun import _torch_private as private

_PLAIN = (Tensor, nn.Parameter)
# These only make room, or tell of a tensor without computing with it.
_IDLE = ("empty", "new_empty", "resize", "set_", "record_stream", "_unsafe_view", "_local_scalar")
# These pass on a workspace whose layout depends on the dtype, or belong to the loss scaler.
_OPAQUE = ("cudnn_rnn", "miopen_rnn", "rnn_layer_backward", "_amp_")


def is_plain(value: object) -> TypeGuard[Tensor]:
    """Whether this is an ordinary dense tensor that holds at least one real number."""
    tensor: Any = value
    return (
        type(tensor) in _PLAIN
        and tensor.layout is torch.strided
        and not (tensor.is_nested or tensor.is_meta or tensor.is_complex())
        and tensor.numel() > 0
        and not is_zero_tensor(tensor)
        and has_memory(tensor)
    )


class Facts:
    """Of one operator, worked out once."""

    def __init__(self, op: Any) -> None:
        packet = op.overloadpacket.__name__
        self.op = op
        self.name = packet.removeprefix("_foreach_").removesuffix("_")
        self.parameters = private.signature(op)
        self.on_lists = packet.startswith("_foreach_")
        self.lists = [parameter.is_list for parameter in self.parameters]
        self.names = [parameter.name for parameter in self.parameters]
        self.mutable = any(parameter.written for parameter in self.parameters)
        self.decomposes = private.decomposes(op)
        reshapes = torch.Tag.inplace_view in op.tags  # type: ignore[attr-defined]
        self.idle = packet.startswith(_IDLE) or reshapes or (op.is_view and not self.decomposes)
        self.opaque = op.namespace != "aten" or any(part in packet for part in _OPAQUE)
        self.pointwise = torch.Tag.pointwise in op.tags or self.name in ("_to_copy", "stack", "cat")
        self._seeded = torch.Tag.nondeterministic_seeded in op.tags  # type: ignore[attr-defined]

    def named(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
        return dict(zip(self.names, args, strict=False)) | kwargs

    def written(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Tensor]:
        """The tensors that a call changes in place."""
        if not self.mutable:
            return []
        given = self.named(args, kwargs)
        return [t for p in self.parameters if p.written for t in tensors_in(given.get(p.name))]

    def is_random(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
        if self._seeded and "dropout_p" in self.names:  # attention
            return bool(self.named(args, kwargs).get("dropout_p"))
        return self._seeded


_KNOWN: dict[int, Facts] = {}  # by id, as an operator's own hash is slow Python


def facts(op: Any) -> Facts:
    return _KNOWN.get(id(op)) or _KNOWN.setdefault(id(op), Facts(op))
