"""`torch.cuda.FloatTensor` and its kin, which older scripts call, test for and make the default."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ampteach.precision.redirect import places
from ampteach.precision.redirect.patches import Patches

_KINDS = ("Float", "Half", "BFloat16", "Double", "Long", "Int", "Short", "Byte", "Char", "Bool")


class _GpuTensorType(type):
    is_cuda = True

    def __getattr__(cls, name: str) -> Any:  # `dtype`, `layout` and `is_sparse`
        return getattr(_on_the_host(cls), name)

    def __instancecheck__(cls, instance: Any) -> bool:
        return isinstance(instance, _on_the_host(cls)) and places.gpu_of(instance) is not None

    def __call__(cls, *args: Any, device: Any = None, **kwargs: Any) -> Tensor:
        return _on_the_host(cls)(*args, **kwargs).cuda(device)


def _on_the_host(kind: type) -> Any:
    return getattr(torch, kind.__name__)


_TYPES = {
    f"torch.cuda.{kind}Tensor": _GpuTensorType(f"{kind}Tensor", (), {"__module__": "torch.cuda"})
    for kind in _KINDS
}


def install(patches: Patches) -> None:
    for kind in _TYPES.values():
        patches.replace(torch.cuda, kind.__name__, kind)

    def set_default(stock: Callable[[Any], None], kind: Any) -> None:
        """A type sets the default device as well as the default dtype."""
        name = kind if isinstance(kind, str) else f"{kind.__module__}.{kind.__name__}"
        stock(_on_the_host(_TYPES[name]) if name in _TYPES else kind)
        if name in _TYPES or places.gpu_named(torch.get_default_device()):
            torch.set_default_device("cuda" if name in _TYPES else None)

    patches.wrap(torch, "set_default_tensor_type", set_default)
