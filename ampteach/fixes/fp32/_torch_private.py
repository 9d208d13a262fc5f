"""Every private torch interface that this folder uses."""

import functools
import weakref
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.autograd.function import BackwardCFunction
from torch.overrides import _get_current_function_mode_stack
from torch.utils._contextlib import context_decorator
from torch.utils.checkpoint import _CheckpointFrame

F = TypeVar("F", bound=Callable[..., Any])
# torch.compile and FSDP wrap their own machinery in custom functions, whose dtypes are settled.
_TORCHS_MACHINERY = ("torch._", "torch.distributed.")
# A MixedPrecisionPolicy casts each unit's inputs here. It is an ordinary request for 16 bits.
FSDP_CAST_OF_ACTIVATIONS = "_cast_fp_tensor"


def name_of(func: Any) -> str:
    return getattr(func, "__name__", "")


# torch.compile cannot trace a built-in's name. This is `assume_constant_result`, less its import.
name_of._dynamo_marked_constant = True  # type: ignore[attr-defined]


def never_compiled_alone(function: F) -> F:
    """torch.compile may trace `function` as part of a graph, but not start a graph at it.

    It would after a graph break, and would then reuse what it traced for another operator.
    """
    frames: Any = torch._C._dynamo.eval_frame
    skip = frames._FrameAction.SKIP
    frames.set_code_exec_strategy(function.__code__, frames._FrameExecStrategy(skip, skip))
    return function


def let_graphs_take_subclasses() -> None:
    """torch.compile's check of custom operators raises if a graph's input is a Tensor subclass."""
    from torch._functorch import config

    if getattr(config, "check_custom_op_aliasing", False):
        config.check_custom_op_aliasing = False  # type: ignore[attr-defined]


def subclasses_off() -> AbstractContextManager[Any]:
    return torch._C.DisableTorchFunctionSubclass()


def version(tensor: Tensor) -> int:
    """A count of the writes to a tensor and to its views."""
    return tensor._version


def is_copy(result: Tensor, source: Tensor) -> bool:
    """Whether `result` surely has memory of its own."""
    if torch.compiler.is_compiling():
        return result is not source and result._base is None
    plain = type(source) in (Tensor, nn.Parameter)
    return plain and not torch._C._is_alias_of(result, source)  # type: ignore[attr-defined]


def decorate(block: Callable[[], AbstractContextManager[Any]], function: F) -> F:
    """As `torch.no_grad()` does: a generator is inside the block only while it runs."""
    return context_decorator(block, function)


def child(parent: nn.Module, name: str) -> nn.Module | None:
    return parent._modules.get(name)


def convert_tensors(model: nn.Module, convert: Callable[[Tensor], Tensor]) -> None:
    """What `model.to` does: `convert` each parameter, gradient and buffer, in place."""
    model._apply(convert)


def declared_writes(func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Any] | None:
    """The arguments that a function of `torch.ops` writes to; None for any other function."""
    if isinstance(func, torch._ops.OpOverloadPacket) and len(func.overloads()) == 1:
        func = getattr(func, func.overloads()[0])
    if not isinstance(func, torch._ops.OpOverload):
        return None
    arguments = func._schema.arguments
    given = dict(zip([argument.name for argument in arguments], args, strict=False)) | kwargs
    return [given.get(a.name) for a in arguments if a.alias_info and a.alias_info.is_write]


@functools.cache
def extend_to_backward(mode: type, block: Callable[[], AbstractContextManager[Any]]) -> None:
    """Python code that is set up under `mode` and runs in backward shall run inside `block()`.

    That is a checkpoint's second forward pass, and a custom function's backward. torch has no hook
    for either, so this extends their constructors, once. Outside the mode they are unchanged.
    """

    def is_active() -> bool:
        return any(isinstance(entered, mode) for entered in _get_current_function_mode_stack())

    def inside_block(function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        with block():
            return function(*args, **kwargs)

    build_frame = _CheckpointFrame.__init__

    def new_frame(frame: Any, *args: Any, **kwargs: Any) -> None:
        build_frame(frame, *args, **kwargs)
        if is_active():
            frame.recompute_fn = functools.partial(inside_block, frame.recompute_fn)

    def new_node(node: Any) -> None:
        if is_active() and not node._forward_cls.__module__.startswith(_TORCHS_MACHINERY):
            apply, this = type(node).apply, weakref.ref(node)  # a cycle would hold the graph
            node.apply = lambda *gradients: inside_block(apply, this(), *gradients)

    _CheckpointFrame.__init__ = new_frame  # type: ignore[method-assign, assignment]
    BackwardCFunction.__init__ = new_node  # type: ignore[method-assign, assignment]
