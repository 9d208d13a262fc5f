"""Every private torch interface that this subpackage uses."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils import _python_dispatch

Operator = torch._ops.OpOverload
MODULE_CALL = nn.Module._call_impl.__code__
ENGINE_CALL = torch.autograd.graph._engine_run_backward.__code__
_C: Any = torch._C
_AUTOCAST = _C.DispatchKeySet(_C.DispatchKey.AutocastCPU) | _C.DispatchKeySet(
    _C.DispatchKey.AutocastCUDA
)

current_node = _C._current_autograd_node  # the autograd node whose backward is running, if any
next_node_number = _C._autograd._get_sequence_nr


class DispatchMode(_python_dispatch.TorchDispatchMode):
    """Sees every operator, below autograd and autocast, in forward and in backward."""

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # saves a wrapper around every call; compilation is off while one is active

    def is_innermost(self) -> bool:
        return _python_dispatch._get_current_dispatch_mode() is self


def node_number(node: Any) -> int:
    return int(node._sequence_nr())


def fastest_call(op: Operator) -> Any:
    """The operator without its Python wrapper, where that does nothing but pass the call on."""
    return op._op if type(op) is Operator else op


def writes_first_argument(op: Operator) -> bool:
    arguments = op._schema.arguments
    return bool(arguments and arguments[0].alias_info and arguments[0].alias_info.is_write)


def is_mutable(op: Operator) -> bool:
    return bool(op._schema.is_mutable)


def version(tensor: Tensor) -> int:
    """A count that rises with every in-place change."""
    return 0 if tensor.is_inference() else tensor._version


def norms(tensors: list[Tensor]) -> list[Tensor]:
    """Each tensor's norm in fp32 or wider, with few kernel launches on a GPU."""
    wide = torch.promote_types(tensors[0].dtype, torch.float32)
    return list(torch._foreach_norm(tensors, 2, wide))  # type: ignore[call-arg]


def autocast_depth() -> int:
    """How many `torch.autocast` blocks are open. The weight cache lasts until none is."""
    torch.autocast_increment_nesting()
    return torch.autocast_decrement_nesting()


@contextmanager
def unobserved() -> Iterator[None]:
    """For the watcher's own arithmetic: no dispatch mode, no autocast and no autograd."""
    with _C._DisableTorchDispatch(), _C._ExcludeDispatchKeyGuard(_AUTOCAST), torch.no_grad():
        yield
