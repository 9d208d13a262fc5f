"""Keep one module of a model in fp32, under autocast or among 16-bit weights.

An island is the module's own `forward`, called inside `in_fp32`. It is a wrapper and not a pair of
hooks, since hooks are skipped by a direct call of `forward`, are not undone after Ctrl-C, and go
unnoticed by a graph that torch.compile has cached.
"""

from collections.abc import Callable
from types import MethodType
from typing import Any, TypeVar

import torch
from torch import nn

from . import _torch_private as private
from .block import autocast_devices, fp32_block
from .inputs import WideInputs
from .nested import HALF, half_dtype_in, map_tensors, tensors_in
from .result import mark

M = TypeVar("M", bound=nn.Module)
_BATCHNORM = nn.modules.batchnorm._BatchNorm


class OutputDtype:
    """The dtype of the model around an island. It follows a later `.float()` or `.bfloat16()`."""

    def __init__(self, dtype: torch.dtype, neighbour: nn.Module | None) -> None:
        self.dtype, self.neighbour = dtype, neighbour

    def now(self) -> torch.dtype:
        weights = [] if self.neighbour is None else list(self.neighbour.parameters())
        return weights[0].dtype if weights and weights[0].is_floating_point() else self.dtype


def fp32_island(module: M) -> M:
    """Make `module` compute in fp32, with autocast off and its 16-bit inputs cast, and return it.

    The module is changed in place, and `state_dict` keeps its keys. For a ModuleList or ModuleDict,
    each member becomes an island. An island cannot restore a value that overflowed before it:
    include the layer that overflows. It is code, not state, so apply it again after loading weights
    into a new model.

    In a model with 16-bit weights, those of the island are widened as they are used, and its
    buffers for good. Its result may not fit 16 bits, so it stays fp32 through sums and layer norms,
    and is cast only where it meets the weights of the next linear layer or convolution.
    """
    for part in called_parts(module):
        if not isinstance(vars(part).get("forward"), Island):
            make_island(part)
    return module


def called_parts(module: nn.Module) -> list[nn.Module]:
    """`module`, or its members if it is only a container. Refuses one that is never called."""
    kind = type(module).__name__
    if not isinstance(module, nn.Module):
        raise TypeError(f"an fp32 island is an nn.Module, got {kind}; for a function use in_fp32()")
    if isinstance(module, torch.jit.ScriptModule):
        raise ValueError("a scripted module runs no Python, so it cannot be kept in fp32")
    if isinstance(module, nn.modules.linear.NonDynamicallyQuantizableLinear):
        raise ValueError(
            "nn.MultiheadAttention uses the weights of its out_proj without calling it; "
            "keep the whole attention module in fp32"
        )
    if getattr(module.forward, "__func__", None) is not nn.Module.forward:
        return [module]
    members = list(module.children())
    if not members or list(module.parameters(recurse=False)):
        raise ValueError(
            f"a {kind} has no forward and computes nothing; keep the module that uses it in fp32"
        )
    return [part for member in members for part in called_parts(member)]


def make_island(module: nn.Module, output: OutputDtype | None = None, stay: bool = False) -> None:
    """Results are cast to `output`. With `stay`, they stay fp32 as among 16-bit weights."""
    earlier = vars(module).get("forward")
    if isinstance(earlier, Island):
        earlier = earlier.earlier
    else:
        module.register_forward_pre_hook(_check_call)
    module.forward = Island(module, earlier, output, stay)
    _widen_buffers(module)
    private.let_graphs_take_subclasses()


class Island:
    """Stands in for a module's `forward`, with the same signature."""

    def __init__(
        self, module: nn.Module, earlier: Any, output: OutputDtype | None, stay: bool
    ) -> None:
        self.module, self.earlier, self.output, self.stay = module, earlier, output, stay

    @property
    def __wrapped__(self) -> Callable[..., Any]:
        """The forward that it replaces. Libraries read its signature to decide what to pass."""
        return self.earlier or MethodType(type(self.module).forward, self.module)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        among_16_bits = self._is_among_16_bits((args, kwargs))
        if any(t.is_nested and t.layout == torch.strided for t in tensors_in(args)):
            return self._call_with_nested_tensors(among_16_bits, args, kwargs)
        if torch.compiler.is_compiling():  # every operator is in the graph, so none needs a copy
            with fp32_block():
                result = self._forward(args, kwargs)
        else:
            _widen_buffers(self.module)
            inputs = WideInputs((args, kwargs))
            with fp32_block():
                result = self._forward(*inputs.value)
            inputs.write_back()
        if self.output is not None:
            return cast_floats(result, self.output.now())
        result = cast_floats(result, torch.float32)  # as for a view of a 16-bit weight
        return mark(result) if among_16_bits else result

    def _forward(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if self.earlier is not None:
            return self.earlier(*args, **kwargs)
        return type(self.module).forward(self.module, *args, **kwargs)

    def _is_among_16_bits(self, inputs: Any) -> bool:
        if self.stay or any(weight.dtype in HALF for weight in self.module.parameters()):
            return True
        return not autocast_devices() and half_dtype_in(inputs) is not None

    def _call_with_nested_tensors(self, among_16_bits: bool, args: Any, kwargs: Any) -> Any:
        """Only torch's fused attention takes them, and it steps aside inside `in_fp32`."""
        if among_16_bits or self.output is not None or autocast_devices():
            raise ValueError(
                "an fp32 island cannot take the nested tensors that nn.TransformerEncoder makes in "
                "inference; build the encoder with enable_nested_tensor=False"
            )
        return self._forward(args, kwargs)


def cast_floats(value: Any, dtype: torch.dtype) -> Any:
    """float64 and complex tensors are left as they are."""
    castable = (*HALF, torch.float32)
    return map_tensors(lambda t: t.to(dtype) if t.dtype in castable else t, value)


def _check_call(module: nn.Module, args: Any) -> None:
    """Any hook also turns off nn.TransformerEncoderLayer's fused path, which calls no module."""
    island = module.forward
    if isinstance(island, Island) and island.module is not module:
        raise ValueError(
            "an fp32 island cannot be replicated, as by nn.DataParallel or copy.copy; "
            "use DistributedDataParallel or copy.deepcopy"
        )


def _widen_buffers(module: nn.Module) -> None:
    """A running statistic of values that need fp32 needs fp32 too."""
    for part in module.modules():
        for name, buffer in list(part.named_buffers(recurse=False)):
            if buffer.dtype in HALF:
                with torch.inference_mode(False):
                    setattr(part, name, buffer.float())


def _follow_conversion(parent: nn.Module, name: str, new: nn.Module | None) -> None:
    """`convert_sync_batchnorm` replaces a layer by a new one that has the same statistics."""
    old = private.child(parent, name)
    if isinstance(old, _BATCHNORM) and isinstance(new, _BATCHNORM) and new is not old:
        island = vars(old).get("forward")
        if isinstance(island, Island) and new.running_var is old.running_var:
            make_island(new, island.output, island.stay)


nn.modules.module.register_module_module_registration_hook(_follow_conversion)
