"""`autocast`, `GradScaler` and `custom_fwd` for "cuda". The older spellings all call these."""

from collections.abc import Callable
from typing import Any

import torch

from ampteach.precision.redirect import _torch_private as private
from ampteach.precision.redirect.patches import Patches, to_cpu


def install(patches: Patches) -> None:
    patches.wrap(torch.autocast, "__init__", _autocast)
    patches.wrap(torch.amp.GradScaler, "__init__", _scaler)
    for name in ("is_autocast_enabled", "get_autocast_dtype"):
        patches.wrap(torch, name, lambda ask, device_type="cuda": ask(to_cpu(device_type)))
    for name in ("set_autocast_enabled", "set_autocast_dtype"):
        patches.pretend(torch, name, _setter(getattr(torch, name)))
    patches.pretend(torch, "set_autocast_gpu_dtype", _setter(torch.set_autocast_dtype))
    patches.wrap(torch, "get_autocast_gpu_dtype", lambda _: torch.get_autocast_dtype("cpu"))
    patches.wrap(
        *private.CUSTOM_FWD_CAST, lambda cast, value, on, dtype: cast(value, to_cpu(on), dtype)
    )


def _setter(set_for: Callable[..., None]) -> Callable[..., None]:
    def setter(*args: Any) -> None:
        *device_type, value = args  # without a device, they mean CUDA
        set_for(to_cpu(*device_type) if device_type else "cpu", value)

    return setter


def _autocast(
    init: Callable[..., None], self: Any, device_type: str, dtype: Any = None, *args: Any, **kw: Any
) -> None:
    """CUDA's autocast takes any dtype, and with fp32 it widens. The CPU's would switch itself off.

    This holds for "cpu" too, since a checkpoint's second forward pass asks for that.
    """
    device_type = to_cpu(device_type)
    if device_type != "cpu":
        init(self, device_type, dtype, *args, **kw)
        return
    init(self, "cpu", torch.float16, *args, **kw)
    private.set_format(self, torch.get_autocast_dtype("cpu") if dtype is None else dtype)


def _scaler(
    init: Callable[..., None], self: Any, device: Any = "cuda", *args: Any, **kw: Any
) -> None:
    init(self, to_cpu(device), *args, **kw)
