"""Cast a model's weights to 16 bits, except those of the modules that cannot bear it."""

from collections.abc import Iterable
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from . import _torch_private as private
from .island import OutputDtype, called_parts, cast_floats, make_island
from .nested import HALF

M = TypeVar("M", bound=nn.Module)


def cast_except(model: M, dtype: torch.dtype, keep: Iterable[str], narrow: bool = True) -> M:
    """`model.to(dtype)`, except that the modules named in `keep` stay in fp32. Returns `model`.

    Those modules become fp32 islands, whose outputs are cast back to `dtype`. Where an output would
    not survive that, pass `narrow=False`: it then stays in fp32 until it meets the weights of the
    next linear layer or convolution. A weight that is tied to a kept one stays tied, and so fp32.
    `keep` may also name a buffer, which then stays fp32 by itself. Complex tensors are left alone.
    Call this on the fp32 model, as a cast cannot be undone.
    """
    if dtype not in (*HALF, torch.float32):
        raise ValueError(f"dtype must be torch.float16, bfloat16 or float32, got {dtype!r}")
    if any(hasattr(weight, "placements") for weight in model.parameters()):
        raise ValueError("the model is sharded already; call cast_except before fully_shard")
    names = [keep] if isinstance(keep, str) else list(keep)
    buffers = dict(model.named_buffers(remove_duplicate=False))
    named = [model.get_submodule(name) for name in names if name not in buffers]
    kept = [part for module in named for part in called_parts(module)]
    unrounded = {id(tensor) for module in kept for tensor in _tensors(module, recurse=True)}
    islands = _outermost(model, kept)
    sharing = [
        module
        for module in _outside(model, kept)
        if any(id(tensor) in unrounded for tensor in _tensors(module, recurse=False))
    ]
    sharing = [part for module in sharing for part in called_parts(module)]
    unrounded |= {id(buffers[name]) for name in names if name in buffers}
    unrounded |= {id(weight.grad) for weight in model.parameters() if id(weight) in unrounded}

    def convert(tensor: Tensor) -> Tensor:
        wanted = torch.float32 if id(tensor) in unrounded else dtype
        return tensor.to(wanted) if tensor.is_floating_point() else tensor

    private.convert_tensors(model, convert)
    leaves = (part for part in _outside(model, kept) if not list(part.children()))
    was_cast = (part for part in leaves if {w.dtype for w in part.parameters()} == {dtype})
    output = OutputDtype(dtype, next(was_cast, None))
    for module in sharing:
        make_island(module, output)
    for module in islands:
        make_island(module, output if narrow else None, stay=not narrow)
    if not narrow:
        for layer in _outside(model, kept):
            if isinstance(layer, nn.RNNBase):  # which checks its input's dtype before it uses it
                layer.register_forward_pre_hook(_cast_inputs)
    return model


def _tensors(module: nn.Module, recurse: bool) -> list[Tensor]:
    tensors = (*module.parameters(recurse), *module.buffers(recurse))
    return [tensor for tensor in tensors if tensor.is_floating_point()]


def _outside(module: nn.Module, kept: list[nn.Module]) -> list[nn.Module]:
    """The modules that can be reached without passing through a kept one."""
    if module in kept:
        return []
    return [module, *(part for child in module.children() for part in _outside(child, kept))]


def _outermost(module: nn.Module, kept: list[nn.Module]) -> list[nn.Module]:
    if module in kept:
        return [module]
    return [part for child in module.children() for part in _outermost(child, kept)]


def _cast_inputs(layer: nn.Module, args: Any) -> Any:
    return cast_floats(args, next(layer.parameters()).dtype)
