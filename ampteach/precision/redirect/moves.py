"""Calls that name a device. As on a GPU, a move copies, and a move to where a tensor is does not.

Both halves matter: `data[i].cuda().div_(255)` must leave the data alone, and
`average.to(x.device).lerp_(x, 0.1)` must reach the average.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ampteach.precision.redirect import _torch_private as private
from ampteach.precision.redirect import places
from ampteach.precision.redirect.places import Gpu, gpu_named, gpu_of

Args = tuple[Any, ...]
Kwargs = dict[str, Any]
Handler = Callable[[Any, Args, Kwargs], Any]

_SPARSE_FROM_PARTS = {
    getattr(torch, f"sparse_{layout}_tensor")
    for layout in ("coo", "compressed", "csr", "csc", "bsr", "bsc")
}


def _arrive(result: Tensor, source: Tensor, gpu: Gpu | None) -> Tensor:
    """`result` is what the CPU made of a call that sends `source` to `gpu`, or to the host."""
    if result is source:
        if gpu_of(source) is gpu:
            return source
        result = source.to(source.dtype, copy=True)
    places.mark(result, gpu)
    return result


def _to(func: Any, args: Args, kwargs: Kwargs) -> Tensor:
    tensor, *rest = args
    target = rest[0] if rest else kwargs.get("device", kwargs.get("tensor"))
    if isinstance(target, Tensor):
        gpu = gpu_of(target)
    elif target is None or isinstance(target, torch.dtype | type):
        gpu = gpu_of(tensor)
    elif (gpu := gpu_named(target)) and rest:
        rest[0] = "cpu"
    elif gpu:
        kwargs = kwargs | {"device": "cpu"}
    return _arrive(func(tensor, *rest, **kwargs), tensor, gpu)


def _cuda(func: Any, args: Args, kwargs: Kwargs) -> Tensor:
    device = args[1] if args[1:] else kwargs.get("device")
    gpu = places.current_gpu() if device is None else gpu_named(device)
    if gpu is None:
        raise RuntimeError(f"Invalid device {device}, must be cuda device")
    layout = kwargs.get("memory_format", torch.preserve_format)
    return _arrive(args[0].to("cpu", memory_format=layout), args[0], gpu)


def _cpu(func: Any, args: Args, kwargs: Kwargs) -> Tensor:
    return _arrive(func(*args, **kwargs), args[0], None)


def _pin_memory(func: Any, args: Args, kwargs: Kwargs) -> Tensor:
    return args[0].to("cpu", copy=True)


def _type_as(func: Any, args: Args, kwargs: Kwargs) -> Tensor:
    other = args[1] if args[1:] else kwargs["other"]
    return _arrive(func(*args, **kwargs), args[0], gpu_of(other))


def convert_type(func: Any, tensor: Tensor, kind: Any, *args: Any, **kwargs: Any) -> Tensor:
    """`tensor.type(kind)`, where `kind` is a dtype, or a type such as `torch.cuda.HalfTensor`."""
    gpu = gpu_of(tensor)
    if isinstance(kind, str | type):
        name = kind if isinstance(kind, str) else f"{kind.__module__}.{kind.__name__}"
        if ".cuda." in name:
            kind, gpu = name.replace(".cuda.", "."), gpu or places.current_gpu()
        else:
            gpu = None
    return _arrive(func(tensor, kind, *args, **kwargs), tensor, gpu)


def _parse_to(func: Any, args: Args, kwargs: Kwargs) -> Any:
    """`Module.to` reads its arguments with this, and so does Lightning for a module's `device`."""
    target = args[0] if args else kwargs.get("device", kwargs.get("tensor"))
    gpu = gpu_of(target) if isinstance(target, Tensor) else gpu_named(target)
    if gpu is None:
        return func(*args, **kwargs)
    if not isinstance(target, Tensor):
        args, kwargs = (("cpu", *args[1:]), kwargs) if args else (args, kwargs | {"device": "cpu"})
    return gpu.device, *func(*args, **kwargs)[1:]


def _device(func: Any, args: Args, kwargs: Kwargs) -> torch.device:
    if len(args) == 1 and (gpu := gpu_named(args[0])):
        if args[0] is gpu.twin:
            return gpu.twin
        if isinstance(args[0], int):  # a build without CUDA does not know what an index means
            return gpu.device
    return func(*args, **kwargs)


def with_device(func: Any, args: Args, kwargs: Kwargs) -> Any:
    """Any other call that may have `device=` or `pin_memory=`, or get the default device."""
    if kwargs.get("pin_memory"):
        kwargs = kwargs | {"pin_memory": False}
    device = kwargs.get("device")
    if device is None and (device := private.default_device_for(func)) is None:
        result = func(*args, **kwargs)
        places.follow(result, args, kwargs)
        return result
    if (gpu := gpu_named(device)) is None:
        return func(*args, **kwargs)
    if func in _SPARSE_FROM_PARTS:  # they keep the memory of their parts
        args = tuple(_arrive(a, a, gpu) if isinstance(a, Tensor) else a for a in args)
    result = func(*args, **kwargs | {"device": gpu.twin})
    places.mark(result, gpu, unless_in=(*args, *kwargs.values()))
    return result


def _from_data(func: Any, args: Args, kwargs: Kwargs) -> Tensor:
    """`tensor`, `as_tensor` and `asarray`. The last two share the data's memory if they can."""
    data = args[0] if args else kwargs.get("data", kwargs.get("obj"))
    source = gpu_of(data) if isinstance(data, Tensor) else None
    device = kwargs.get("device")
    if device is None:
        device = private.default_device_for(func)
    gpu = source if device is None else gpu_named(device)
    if kwargs.get("pin_memory"):
        kwargs = kwargs | {"pin_memory": False}
    result = func(*args, **(kwargs | {"device": gpu.twin} if gpu else kwargs))
    if gpu is not source and func is not torch.tensor and not isinstance(data, list | tuple):
        if kwargs.get("requires_grad"):  # it is to be a leaf
            result = result.detach().to(result.dtype, copy=True).requires_grad_()
        else:
            result = result.to(result.dtype, copy=True)
    places.mark(result, gpu)
    return result


def _new_tensor(func: Any, args: Args, kwargs: Kwargs) -> Tensor:
    """The result is beside `self`, wherever the data is."""
    if kwargs.get("device") is None:
        kwargs = kwargs | {"device": gpu.twin if (gpu := gpu_of(args[0])) else args[0].device}
    return with_device(func, args, kwargs)


def _numpy(func: Any, args: Args, kwargs: Kwargs) -> Any:
    array = func(*args, **kwargs)
    return array.copy(order="K") if kwargs.get("force") and gpu_of(args[0]) else array


def _grad(func: Any, args: Args, kwargs: Kwargs) -> Any:
    """Each gradient is where its input is."""
    gradients = func(*args, **kwargs)
    for gradient, source in zip(gradients, args[1], strict=True):
        places.mark(gradient, places.first_gpu_in([source]), unless_in=kwargs.values())
    return gradients


def _lengths_stay_on_the_host(func: Any, args: Args, kwargs: Kwargs) -> Any:
    result = func(*args, **kwargs)
    places.follow(result[0], args, kwargs)
    return result


HANDLERS: dict[Any, Handler] = {
    Tensor.to: _to,
    Tensor.cuda: _cuda,
    Tensor.cpu: _cpu,
    Tensor.pin_memory: _pin_memory,
    Tensor.type_as: _type_as,
    Tensor.new_tensor: _new_tensor,
    Tensor.numpy: _numpy,
    torch.autograd.grad: _grad,
    private.PARSE_TO: _parse_to,
    torch.device: _device,
    **dict.fromkeys((torch.tensor, torch.as_tensor, torch.asarray), _from_data),
    **dict.fromkeys((private.PACK_SEQUENCE, private.PAD_SEQUENCE), _lengths_stay_on_the_host),
}
