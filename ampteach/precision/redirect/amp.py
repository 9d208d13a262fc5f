"""`GradScaler` and `custom_fwd` for "cuda". The older spellings call these."""

from collections.abc import Callable
from typing import Any

import torch

from ampteach.precision.redirect import _torch_private as private
from ampteach.precision.redirect.patches import Patches, to_cpu


def install(patches: Patches) -> None:
    patches.wrap(torch.amp.GradScaler, "__init__", _scaler)
    patches.wrap(
        *private.CUSTOM_FWD_CAST, lambda cast, value, on, dtype: cast(value, to_cpu(on), dtype)
    )


def _scaler(
    init: Callable[..., None], self: Any, device: Any = "cuda", *args: Any, **kw: Any
) -> None:
    init(self, to_cpu(device), *args, **kw)
