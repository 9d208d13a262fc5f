"""What is known about each operator, worked out once from its name, its schema and its tags.

An operator's `name` is shared by its overloads and by its in-place and `_foreach_` forms. Write a
table of operators with `names_of(aten.add, ...)`, so that a typo fails on import.
"""

from typing import Any

import torch
from torch import Tensor

from ampteach.diagnose.core import _torch_private as private
from ampteach.diagnose.core.tensors import flatten, readable

aten = torch.ops.aten


def _name(packet: str) -> str:
    return packet.removeprefix("_foreach_").removesuffix("_")


def names_of(*packets: Any) -> frozenset[str]:
    return frozenset(_name(packet.__name__) for packet in packets)


def names_in(table: str) -> frozenset[str]:
    """The same for a long table, whose names stand apart by spaces."""
    return names_of(*(getattr(aten, name) for name in table.split()))


PRODUCTS = names_of(
    aten.mm, aten.addmm, aten.bmm, aten.baddbmm, aten.mv, aten.addmv, aten.convolution
)
# Their results are not yet values, or are still being written by another rank.
_UNREADABLE = ("empty", "new_empty", "resize", "set", "record_stream", "_unsafe_view", "_amp_")
_COLLECTIVE = ("c10d", "fsdp", "symm_mem")
# These only move or shrink values, so a non-finite result needs a non-finite input.
_HARMLESS = names_in("""relu threshold_backward clone cat stack embedding index index_select gather
    neg tanh sigmoid gelu silu hardtanh max_pool2d_with_indices zeros zeros_like ones ones_like
    new_zeros new_ones rand randn bernoulli uniform normal select_backward slice_backward repeat
    flip""")
# These put given values in place, and compute nothing.
_MOVES = names_in("""cat stack clone copy _to_copy constant_pad_nd where masked_fill index index_put
    index_select flip repeat fill full full_like new_full scalar_tensor lift_fresh""")
# These only make room, or tell of a tensor without computing with it.
_IDLE = ("empty", "new_empty", "resize", "set_", "record_stream", "_unsafe_view", "_local_scalar")
# These pass on a workspace whose layout depends on the dtype, or belong to the loss scaler.
_TIED_TO_A_DTYPE = ("cudnn_rnn", "miopen_rnn", "rnn_layer_backward", "_amp_")


class Operator:
    """Get one from `operator_of`."""

    def __init__(self, op: Any) -> None:
        self.op, self.call = op, private.fastest_call(op)
        packet = getattr(op, "overloadpacket", op).__name__
        self.name = _name(packet)
        ordinary = isinstance(op, private.Operator)
        self.opaque = not ordinary  # it runs other operators unseen, as flex_attention does
        self.collective = ordinary and any(word in op.namespace for word in _COLLECTIVE)
        parameters = private.signature(op) if ordinary else []
        self.names = [parameter.name for parameter in parameters]
        self.lists = [parameter.is_list for parameter in parameters]
        self.writes = [(i, p.name) for i, p in enumerate(parameters) if p.written]
        self.on_lists = packet.startswith("_foreach_")
        self.ignored = ordinary and (
            self.collective
            or packet.startswith(_UNREADABLE)
            or (op.is_view and packet != "lift_fresh")
            or torch.Tag.inplace_view in op.tags
        )
        self.product = self.name in PRODUCTS or self.name == "convolution_backward"
        self.harmless, self.moves = self.name in _HARMLESS, self.name in _MOVES
        self.mutable = bool(self.writes)
        self.arithmetic = not (self.harmless or self.mutable or self.name in ("_to_copy", "full"))
        self.in_place = self.mutable and self.writes[0][0] == 0
        # Further results of a forward operator are its notes for backward, and may hold anything.
        self.all_results = "backward" in packet or self.on_lists
        # For running it again in fp32
        tags = op.tags if ordinary else []
        self.decomposes = ordinary and private.decomposes(op)
        views = torch.Tag.inplace_view in tags or (ordinary and op.is_view and not self.decomposes)
        self.idle = views or packet.startswith(_IDLE)
        is_aten = ordinary and op.namespace == "aten"
        self.runs_in_fp32 = is_aten and not any(part in packet for part in _TIED_TO_A_DTYPE)
        self.pointwise = torch.Tag.pointwise in tags or self.name in ("_to_copy", "stack", "cat")
        self._seeded = torch.Tag.nondeterministic_seeded in tags

    def named(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
        return dict(zip(self.names, args, strict=False)) | kwargs

    def is_random(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
        if self._seeded and "dropout_p" in self.names:  # attention
            return bool(self.named(args, kwargs).get("dropout_p"))
        return self._seeded

    def results(self, args: tuple[Any, ...], result: Any) -> list[Tensor]:
        if type(result) is Tensor:
            return [result] if readable(result) else []
        if result is None and self.in_place:
            result = args[0]
        if not isinstance(result, (list, tuple)):
            return [result] if readable(result) else []
        return [t for t in (result if self.all_results else result[:1]) if readable(t)]

    def targets(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Tensor]:
        """The `readable` tensors that a call writes to."""
        if self.collective:  # their schemas do not say, and some take lists of lists
            return list(filter(readable, flatten(flatten([*args, *kwargs.values()]))))
        if self.in_place and len(self.writes) == 1 and type(args[0]) is Tensor:  # nearly all
            return [args[0]] if readable(args[0]) else []
        return list(filter(readable, self.written(args, kwargs)))

    def written(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Tensor]:
        """The tensors of any dtype that the schema says a call changes in place."""
        given = (args[i] if i < len(args) else kwargs.get(name) for i, name in self.writes)
        return [value for value in flatten(given) if isinstance(value, Tensor)]


_KNOWN: dict[int, Operator] = {}  # by id, as an operator's own hash is slow Python


def operator_of(op: Any) -> Operator:
    return _KNOWN.get(id(op)) or _KNOWN.setdefault(id(op), Operator(op))
