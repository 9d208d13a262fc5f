"""Every private torch interface that this subpackage uses, beyond those of `diagnose`."""

from typing import Any, NamedTuple

import torch
from torch import Tensor


class Parameter(NamedTuple):
    """One entry of an operator's signature."""

    name: str
    written: bool
    is_list: bool


def signature(op: Any) -> list[Parameter]:
    return [
        Parameter(
            argument.name,
            bool(argument.alias_info and argument.alias_info.is_write),
            isinstance(argument.type, torch.ListType),
        )
        for argument in op._schema.arguments
    ]


def decomposes(op: Any) -> bool:
    """Whether `op` is written in terms of others. Only inference mode shows such to an observer."""
    key = torch._C.DispatchKey.CompositeImplicitAutograd  # type: ignore[attr-defined]
    return bool(torch._C._dispatch_has_kernel_for_dispatch_key(op.name(), key))


def whole(tensor: Tensor) -> Tensor:
    """All of a tensor's storage as one row. Autograd does not notice a write to it."""
    row = torch.empty(0, dtype=tensor.dtype, device=tensor.device)
    return row.set_(tensor.untyped_storage())  # type: ignore[call-overload]


def call_decomposed(op: Any, args: Any, kwargs: Any) -> Any:
    key = torch._C.DispatchKey.CompositeImplicitAutograd  # type: ignore[attr-defined]
    return op._op_dk(key, *args, **kwargs)
