"""Every private torch interface that this subpackage uses."""

import functools
import operator
import sys
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor, nn
from torch.amp import GradScaler
from torch.optim import Optimizer
from torch.utils import _python_dispatch

T = TypeVar("T")
F = TypeVar("F", bound=Callable[..., Any])

Operator = torch._ops.OpOverload
MODULE_CALL = nn.Module._call_impl.__code__
ENGINE_CALL = torch.autograd.graph._engine_run_backward.__code__
_C: Any = torch._C
_FRAMES = _C._dynamo.eval_frame
_AUTOCAST_KEYS = [getattr(_C.DispatchKey, f"Autocast{d}") for d in ("CPU", "CUDA", "MPS", "XPU")]
_AUTOCAST = functools.reduce(operator.or_, map(_C.DispatchKeySet, _AUTOCAST_KEYS))

# Autograd

current_node = _C._current_autograd_node  # the autograd node whose backward is running, if any
next_node_number = _C._autograd._get_sequence_nr
inside_functorch = _C._are_functorch_transforms_active  # vmap, grad, jvp and their relatives


def node_number(node: Any) -> int:
    return int(node._sequence_nr())


def function_of(node: Any) -> Any:
    """The `autograd.Function` whose backward this node runs."""
    return node._forward_cls


def autocast_depth() -> int:
    """How many `torch.autocast` blocks are open. The weight cache lasts until none is."""
    torch.autocast_increment_nesting()
    return torch.autocast_decrement_nesting()


def unobserved(function: Callable[..., T], *args: Any) -> T:
    """Call `function` for the watcher's own arithmetic: no modes, no autocast and no autograd."""
    grad_enabled = torch.is_grad_enabled()
    try:
        with (
            _C._DisableTorchDispatch(),
            _C.DisableTorchFunction(),
            _C._ExcludeDispatchKeyGuard(_AUTOCAST),
        ):
            _C._set_grad_enabled(False)
            return function(*args)
    finally:
        _C._set_grad_enabled(grad_enabled)


# Dispatch modes


class DispatchMode(_python_dispatch.TorchDispatchMode):
    """Sees every operator, below autograd and autocast, in forward and in backward."""

    supports_higher_order_operators = True

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # saves a wrapper around every call; compilation is off while one is active


def modes() -> list[Any]:
    """This thread's dispatch modes, the outermost first."""
    return [_C._get_dispatch_stack_at(i) for i in range(_C._len_torch_dispatch_stack())]


def push_mode(mode: DispatchMode) -> None:
    """Unlike entering the mode, this is one call, which an interrupt cannot leave half done."""
    _C._push_on_torch_dispatch_stack(mode)


def pop_mode() -> Any:
    return _C._pop_torch_dispatch_stack(None)


# Operators


def fastest_call(op: Any) -> Any:
    """The operator without its Python wrapper, where that does nothing but pass the call on."""
    return op._op if type(op) is Operator else op


def _has_kernel(op: Operator, key: str) -> bool:
    return bool(_C._dispatch_has_kernel_for_dispatch_key(op.name(), key))


def decomposes(op: Operator) -> bool:
    """Whether `op` is written in terms of others. Only inference mode shows such to an observer."""
    return _C._dispatch_has_kernel(op.name()) and _has_kernel(op, "CompositeImplicitAutograd")


def is_composite(op: Operator) -> bool:
    """Whether, for dense tensors, it only calls other operators, and is not itself a view."""
    if not decomposes(op):
        return False
    return not any(_has_kernel(op, key) for key in ("CPU", "CUDA", "MPS", "XPU", "ADInplaceOrView"))


def decompose(op: Operator, /, *args: Any, **kwargs: Any) -> Any:
    """Run a composite's own C++ kernel, never one of the compiler's Python decompositions."""
    return op._op_dk(_C.DispatchKey.CompositeImplicitAutograd, *args, **kwargs)


def _autocast_rules(op: Operator) -> Any:
    """The autocast keys that have a rule for `op`. Such a rule switches autocast off inside it."""
    ruled = _C.DispatchKeySet(_C.DispatchKey.Undefined)
    for key in _AUTOCAST_KEYS if _C._is_any_autocast_enabled() else ():
        falls_through = _C._dispatch_kernel_for_dispatch_key_is_fallthrough
        if _has_kernel(op, key.name) and not falls_through(op.name(), key):
            ruled = ruled.add(key)
    return ruled


def decompose_under(mode: DispatchMode, op: Operator, args: Any, kwargs: Any) -> Any:
    """From inside `mode`: run a composite as torch would, and let `mode` see its parts."""
    with _C._RestorePythonTLSSnapshot(), _C._ExcludeDispatchKeyGuard(_autocast_rules(op)):
        push_mode(mode)
        try:
            return decompose(op, *args, **kwargs)
        finally:
            pop_mode()


def call_as_unwatched(op: Operator, /, *args: Any, **kwargs: Any) -> Any:
    """From inside a mode, which has switched off all that lies above it, such as autocast."""
    with _C._RestorePythonTLSSnapshot():
        excluded = _C._dispatch_tls_local_exclude_set() | _autocast_rules(op)
    included = _C._dispatch_tls_local_include_set()
    with _C._ForceDispatchKeyGuard(included, excluded), _C._AutoDispatchBelowADInplaceOrView():
        return op(*args, **kwargs)


class Parameter(NamedTuple):
    """One entry of an operator's signature."""

    name: str
    written: bool
    is_list: bool


def signature(op: Operator) -> list[Parameter]:
    return [
        Parameter(
            argument.name,
            bool(argument.alias_info and argument.alias_info.is_write),
            isinstance(argument.type, torch.ListType),
        )
        for argument in op._schema.arguments
    ]


def norms(tensors: list[Tensor], order: float) -> list[Tensor]:
    """Each tensor's norm in fp32 or wider, with few kernel launches on a GPU."""
    wide = torch.promote_types(tensors[0].dtype, torch.float32)
    return torch._foreach_norm(tensors, order, wide)  # type: ignore[call-arg, return-value]


# Tensors


def dispatches_itself(kind: type[Tensor]) -> bool:
    return kind.__torch_dispatch__ is not Tensor.__torch_dispatch__


is_zero_tensor = Tensor._is_zerotensor  # type: ignore[attr-defined]  # all zeros, with no memory


def version(tensor: Tensor) -> int:
    """A count that rises with every in-place change."""
    return 0 if tensor.is_inference() else tensor._version


def base(tensor: Tensor) -> Tensor:
    """The tensor that this one is a view of, or itself."""
    return tensor if tensor._base is None else tensor._base


def local_shard(tensor: Any) -> Any:
    """This rank's part of a DTensor. Anything else is returned as it is."""
    return getattr(tensor, "_local_tensor", tensor)


def raw_stream(device_index: int) -> int:
    """The address of the current CUDA stream, which is 0 for the default one."""
    return _C._cuda_getCurrentRawStream(device_index)


# Modules, optimizers and scalers


def own_buffers(module: nn.Module) -> dict[str, Tensor | None]:
    return module._buffers


def own_parameters(module: nn.Module) -> dict[str, nn.Parameter | None]:
    return module._parameters


def runs_step_hooks(optimizer: Optimizer) -> bool:
    """False for a wrapper that never called `Optimizer.__init__`."""
    return "_optimizer_step_pre_hooks" in vars(optimizer)


def scale_of(scaler: GradScaler) -> Tensor | None:
    """The scale where it lives, as `get_scale` waits for the device. None before its first use."""
    return scaler._scale


def found_infs(scaler: GradScaler, optimizer: Optimizer) -> list[Tensor]:
    """After `scaler.step`, a flag for each device. Any that is not 0 has skipped the update."""
    return list(scaler._per_optimizer_states[id(optimizer)]["found_inf_per_device"].values())


# torch.compile


def uncompiled_module(module: nn.Module) -> Any:
    return module._modules.get("_orig_mod", module)


def never_compiled(function: F) -> F:
    """Keep torch.compile off this function's frame, and off all that it calls."""
    skip = _FRAMES._FrameAction.SKIP
    _FRAMES.set_code_exec_strategy(function.__code__, _FRAMES._FrameExecStrategy(skip, skip))
    return function


def transparent_to_compile(function: F) -> F:
    """Keep torch.compile off this function's own frame. What it calls is compiled as usual."""
    strategy = _FRAMES._FrameExecStrategy(_FRAMES._FrameAction.SKIP, _FRAMES._FrameAction.DEFAULT)
    _FRAMES.set_code_exec_strategy(function.__code__, strategy)
    return function


compile_callback = _FRAMES.get_eval_frame_callback  # set between the graphs of a compiled function


def stance() -> Any:
    import torch._dynamo

    return torch._dynamo.eval_frame._stance


def restore_stance(earlier: Any) -> None:
    sys.modules["torch._dynamo.eval_frame"]._stance = earlier  # type: ignore[attr-defined]


def remove_kernels(library: torch.library.Library) -> None:
    library._destroy()
