"""The torch function mode, what it says of a tensor's device, and how it reaches other threads."""

import functools
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from ampteach.precision.redirect import _torch_private as private
from ampteach.precision.redirect import attention, autocast, generators, moves, places
from ampteach.precision.redirect.moves import Args, Handler, Kwargs
from ampteach.precision.redirect.patches import Patches, always, is_redirected, sees_a_gpu
from ampteach.precision.redirect.places import Gpu, gpu_of
from ampteach.precision.redirect.unsupported import explain_missing_kernel

# Autograd makes gradients out of the mode's sight. They are taken to be where the loss is.
_gpu_of_loss: ContextVar[Gpu | None] = ContextVar("gpu_of_loss", default=None)


def _getter(name: str) -> Any:
    """What a mode is given as the function when that attribute of a tensor is read."""
    return getattr(Tensor, name).__get__


def _device(func: Any, args: Args, kwargs: Kwargs) -> torch.device:
    device = func(*args)
    if (gpu := gpu_of(args[0])) is None or device != gpu.twin:
        return device
    return gpu.device if sees_a_gpu() else gpu.twin


def _question(answer: Callable[[Gpu, Any], Any]) -> Handler:
    """`answer` is given the tensor's GPU and the truth, if a script asks about a marked tensor."""

    def handler(func: Any, args: Args, kwargs: Kwargs) -> Any:
        truth, gpu = func(*args), gpu_of(args[0])
        return answer(gpu, truth) if gpu and sees_a_gpu() else truth

    return handler


def _type(func: Any, args: Args, kwargs: Kwargs) -> Any:
    kwargs = dict(kwargs)
    if (kind := args[1] if args[1:] else kwargs.pop("dtype", None)) is not None:
        return moves.convert_type(func, args[0], kind, *args[2:], **kwargs)
    name = func(args[0])
    return name.replace("torch.", "torch.cuda.") if gpu_of(args[0]) and sees_a_gpu() else name


def _register_hook(func: Any, args: Args, kwargs: Kwargs) -> Any:
    tensor, hook = args

    @functools.wraps(hook)
    def marking(gradient: Tensor) -> Any:
        places.mark(gradient, _gpu_of_loss.get())
        return hook(gradient)

    return func(tensor, marking)


_HANDLERS: dict[Any, Handler] = {
    **moves.HANDLERS,
    **attention.HANDLERS,
    **generators.HANDLERS,
    _getter("device"): _device,
    _getter("is_cuda"): _question(always(True)),
    _getter("is_cpu"): _question(always(False)),
    Tensor.get_device: _question(lambda gpu, _: gpu.device.index),
    Tensor.type: _type,
    Tensor.register_hook: _register_hook,
}
# These give no tensor. They are frequent, so they are passed on first.
_PLAIN = {
    *map(_getter, ("shape", "dtype", "ndim", "layout", "requires_grad", "is_sparse", "is_leaf")),
    *(Tensor.size, Tensor.dim, Tensor.numel, Tensor.stride, Tensor.item, Tensor.tolist),
    *(Tensor.is_complex, torch.is_complex, Tensor.is_floating_point, torch.is_floating_point),
}


class _OnTheCpu(TorchFunctionMode):
    def __torch_function__(
        self, func: Any, types: Any, args: Args = (), kwargs: Kwargs | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if func in _PLAIN or not is_redirected():
            return func(*args, **kwargs)
        if setting := autocast.setting_for(args, kwargs):
            with autocast.switched_to(setting):
                return self.__torch_function__(func, types, args, kwargs)
        try:
            if handler := _HANDLERS.get(func):
                return handler(func, args, kwargs)
            if "device" in kwargs or "pin_memory" in kwargs or private.default_device_for(func):
                return moves.with_device(func, args, kwargs)
            result = func(*args, **kwargs)
        except NotImplementedError as error:
            if places.first_gpu_in(args):
                explain_missing_kernel(error)
            raise
        places.follow(result, args, kwargs)
        return result


@contextmanager
def in_this_thread() -> Iterator[None]:
    """Modes and autocast belong to a thread."""
    with autocast.in_this_thread(), _OnTheCpu():
        yield


def install(patches: Patches) -> None:
    patches.wrap(*private.BACKWARD_PASS, _backward)
    for owner, name in private.CUSTOM_BACKWARDS:
        patches.wrap(owner, name, _custom_backward)
    for scripted in (torch.jit.ScriptFunction, torch.ScriptMethod):
        patches.wrap(scripted, "__call__", _scripted)
    patches.wrap(threading.Thread, "start", _start)
    patches.wrap(*private.DEFAULT_DEVICE, _set_default_device)
    default_device = torch.get_default_device
    patches.callback(_leave_the_gpu)
    patches.pretend(torch, "get_default_device", lambda: _for_the_script(default_device()))


def _leave_the_gpu() -> None:
    places.Current.in_use = False
    if places.gpu_named(private.default_device_for(torch.empty)):
        torch.set_default_device(None)


def _backward(run: Callable[..., Any], outputs: Any, *args: Any, **kwargs: Any) -> Any:
    """torch leaves a mode on the way here, but hooks and recomputed forward passes need it."""
    token = _gpu_of_loss.set(places.first_gpu_in(outputs))
    try:
        with _OnTheCpu():
            return run(outputs, *args, **kwargs)
    finally:
        _gpu_of_loss.reset(token)


def _custom_backward(apply: Callable[..., Any], node: Any, *gradients: Any) -> Any:
    places.mark(gradients, _gpu_of_loss.get())
    return apply(node, *gradients)


def _scripted(call: Callable[..., Any], function: Any, *args: Any, **kwargs: Any) -> Any:
    """No mode sees the calls that TorchScript makes."""
    result = call(function, *args, **kwargs)
    places.follow(result, args, kwargs)
    return result


def _start(start: Callable[..., None], thread: Any) -> None:
    thread.run = in_this_thread()(thread.run)
    start(thread)


def _set_default_device(init: Callable[..., None], mode: Any, device: Any) -> None:
    gpu = places.gpu_named(device)
    init(mode, "cpu" if gpu else device)
    if gpu:
        mode.device = gpu.twin


def _for_the_script(device: torch.device) -> torch.device:
    gpu = places.gpu_named(device)
    return gpu.device if gpu else device
