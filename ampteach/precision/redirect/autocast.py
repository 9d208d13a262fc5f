"""One autocast for the GPU and one for the host, where torch has only the CPU's to offer.

Every block sets the CPU's autocast, so torch's own code and ours always find it there. A block that
is meant for one of the two places also notes the setting that the other place keeps. A call on
that other place then runs with the noted setting.

torch and ampteach see every tensor on the CPU, so their blocks for "cpu" are meant for both.
"""

import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ampteach.precision.redirect import _torch_private as private
from ampteach.precision.redirect import places
from ampteach.precision.redirect.patches import (
    Patches,
    is_cuda,
    is_told_the_truth,
    sees_a_gpu,
    to_cpu,
)

_is_enabled, _get_dtype = torch.is_autocast_enabled, torch.get_autocast_dtype
_set_enabled, _set_dtype = torch.set_autocast_enabled, torch.set_autocast_dtype
_MEANT_FOR, _SPARES = "ampteach_meant_for", "ampteach_spares"  # attributes of a block


class Setting(NamedTuple):
    place: str  # "cuda" or "cpu"
    enabled: bool
    dtype: torch.dtype


class _Blocks(threading.local):
    def __init__(self) -> None:
        self.spared: list[Setting | None] = [None]  # what each open block leaves as it was


_blocks = _Blocks()


def install(patches: Patches) -> None:
    patches.wrap(torch.autocast, "__init__", _init)
    patches.wrap(torch.autocast, "__enter__", _enter)
    patches.wrap(torch.autocast, "__exit__", _exit)
    patches.wrap(*private.CHECKPOINT_AUTOCAST, _for_the_second_pass)
    for name, field in (("is_autocast_enabled", "enabled"), ("get_autocast_dtype", "dtype")):
        patches.wrap(torch, name, _getter(field))
    patches.wrap(torch, "get_autocast_gpu_dtype", lambda _: _setting_of("cuda").dtype)
    for name in ("set_autocast_enabled", "set_autocast_dtype"):
        patches.wrap(torch, name, _set)
    patches.wrap(torch, "set_autocast_gpu_dtype", lambda _, dtype: _set_dtype("cpu", dtype))


@contextmanager
def in_this_thread() -> Iterator[None]:
    """The default dtype is fp16. A block that a script never leaves ends with the redirection."""
    before, depth = _current("cpu"), len(_blocks.spared)
    _set_dtype("cpu", torch.float16)
    try:
        yield
    finally:
        _apply(before)
        del _blocks.spared[depth:]


def setting_for(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Setting | None:
    """The setting that a call needs, if the innermost block is not meant for its operands.

    A host tensor that needs a gradient counts as in both places: `.cuda()` may be forgotten.
    """
    if (spared := _blocks.spared[-1]) is None:
        return None
    if spared.place == "cpu" and args and isinstance(args[0], Tensor) and places.gpu_of(args[0]):
        return None  # nearly every call, so it has a short way
    tensors = list(places.tensors_in((*args, *kwargs.values())))
    on_the_host = [tensor for tensor in tensors if not places.gpu_of(tensor)]
    place = "cpu" if len(on_the_host) == len(tensors) else "cuda"
    with private.modes_off():
        in_both = any(tensor.requires_grad for tensor in on_the_host)
    return spared if tensors and not in_both and _setting_of(place) is spared else None


@contextmanager
def switched_to(setting: Setting) -> Iterator[None]:
    before = _current(_other(setting.place))
    _blocks.spared.append(before)
    _apply(setting)
    try:
        yield
    finally:
        _apply(before)
        _blocks.spared.pop()


def _other(place: str) -> str:
    return "cpu" if place == "cuda" else "cuda"


def _current(place: str) -> Setting:
    return Setting(place, _is_enabled("cpu"), _get_dtype("cpu"))


def _apply(setting: Setting) -> None:
    _set_enabled("cpu", setting.enabled)
    _set_dtype("cpu", setting.dtype)


def _setting_of(place: str | None) -> Setting:
    spared = _blocks.spared[-1]
    if spared and spared.place == place and (place == "cuda" or places.Current.in_use):
        return spared
    return _current("cpu")


def _getter(field: str) -> Callable[..., Any]:
    def get(stock: Callable[[str], Any], device_type: str = "cuda") -> Any:
        if is_cuda(device_type):
            return getattr(_setting_of("cuda"), field)
        if device_type == "cpu" and sees_a_gpu(depth=2):
            return getattr(_setting_of("cpu"), field)
        return stock(device_type)

    return get


def _set(stock: Callable[..., None], *args: Any) -> None:
    *device_type, value = args  # without a device, they mean CUDA
    stock(to_cpu(*device_type) if device_type else "cpu", value)


def _init(
    init: Callable[..., None], self: Any, device_type: str, dtype: Any = None, *args: Any, **kw: Any
) -> None:
    """CUDA's autocast takes any dtype, and with fp32 it widens. The CPU's would switch itself off.

    This holds for "cpu" too, since a checkpoint's second forward pass asks for that.
    """
    if to_cpu(device_type) != "cpu":
        init(self, device_type, dtype, *args, **kw)
        return
    place = "cuda" if is_cuda(device_type) else "cpu" if _is_made_by_a_script(self) else None
    vars(self).update({_MEANT_FOR: place, _SPARES: kw.pop(_SPARES, None)})
    init(self, "cpu", torch.float16, *args, **kw)
    private.set_format(self, _setting_of(place).dtype if dtype is None else dtype)


def _is_made_by_a_script(block: torch.autocast) -> bool:
    """The maker is the first caller that was not handed the block, as our wrappers are."""
    frame = sys._getframe(1)
    while is_told_the_truth(frame) and frame.f_back:
        given = [v[0] if type(v) is tuple and v else v for v in frame.f_locals.values()]
        if not any(value is block for value in given):
            return False
        frame = frame.f_back
    return True


def _enter(enter: Callable[..., Any], block: torch.autocast) -> Any:
    if to_cpu(block.device) != "cpu":
        spared = _blocks.spared[-1]
    elif place := getattr(block, _MEANT_FOR, None):
        spared = _setting_of(_other(place))._replace(place=_other(place))
    else:
        spared = getattr(block, _SPARES, None)
    result = enter(block)
    # Code that switches CUDA's autocast off wants fp32, also after a forgotten `.cuda()`.
    is_off_for_both = spared and spared.place == "cpu" and not _is_enabled("cpu")
    _blocks.spared.append(None if is_off_for_both else spared)
    return result


def _exit(leave: Callable[..., Any], block: torch.autocast, *error: Any) -> Any:
    if len(_blocks.spared) > 1:  # or the block was entered before the redirection
        _blocks.spared.pop()
    return leave(block, *error)


def _for_the_second_pass(stock: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """A checkpoint notes the arguments of the blocks in which it will run its function again."""
    for_the_device, for_the_cpu = stock(*args, **kwargs)
    return for_the_device, for_the_cpu | {_SPARES: _blocks.spared[-1]}
