"""Attention, whichever of CUDA's backends the script has allowed.

CUDA has three fused kernels. The CPU has one, which torch ties to the switch for flash attention,
and which takes no dropout. So if any fused backend is on, the call may use both CPU kernels.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel

from ampteach.precision.redirect import places
from ampteach.precision.redirect.moves import Args, Handler, Kwargs
from ampteach.precision.redirect.patches import Patches, always

_HALF = (torch.float16, torch.bfloat16)
_backends = torch.backends.cuda


def _attend(func: Any, args: Args, kwargs: Kwargs) -> Any:
    flash = _backends.flash_sdp_enabled()
    fused = flash or _backends.mem_efficient_sdp_enabled() or _backends.cudnn_sdp_enabled()
    if fused and not (flash and _backends.math_sdp_enabled()):
        with sdpa_kernel([SDPBackend.FLASH_ATTENTION, SDPBackend.MATH]):
            result = func(*args, **kwargs)
    else:
        result = func(*args, **kwargs)
    places.follow(result, args, kwargs)
    return result


# No mode sees the calls that the second makes, of which one is the first.
HANDLERS: dict[Any, Handler] = dict.fromkeys(
    (F.scaled_dot_product_attention, F.multi_head_attention_forward), _attend
)


def _can_use_flash(params: Any, debug: bool = False) -> bool:
    fits = params.query.dtype in _HALF and params.attn_mask is None
    return fits and _backends.flash_sdp_enabled()


def _can_use_efficient(params: Any, debug: bool = False) -> bool:
    return params.query.dtype != torch.float64 and _backends.mem_efficient_sdp_enabled()


def _can_use_cudnn(params: Any, debug: bool = False) -> bool:
    return params.query.dtype in _HALF and _backends.cudnn_sdp_enabled()


def install(patches: Patches) -> None:
    patches.pretend(_backends, "is_flash_attention_available", always(True))
    patches.pretend(_backends, "can_use_flash_attention", _can_use_flash)
    patches.pretend(_backends, "can_use_efficient_attention", _can_use_efficient)
    patches.pretend(_backends, "can_use_cudnn_attention", _can_use_cudnn)
