"""Fast fp16 and bf16 kernels for the CPU: widen to fp32, compute, round once.

Tensor cores do nearly the same. The operands and the result really are 16-bit, so overflow and
underflow are real.
"""

from collections.abc import Callable
from typing import Any

import torch

from ampteach.precision import _torch_private as private

_HALF = (torch.float16, torch.bfloat16)
_ATTENTION = "_scaled_dot_product_flash_attention_for_cpu"

_SLOW_IN_HALF = (
    *("convolution", "convolution_backward"),
    *("mm", "addmm", "bmm", "baddbmm", "addbmm", "mv", "addmv", "dot"),
    *(_ATTENTION, f"{_ATTENTION}_backward"),
)
# CUDA runs these in 16 bits. The CPU, in some supported version, has no kernel for that.
_MISSING_IN_HALF = ("avg_pool3d", "avg_pool3d_backward", "trace")
WIDENED = _SLOW_IN_HALF + _MISSING_IN_HALF


def install(overrides: private.Overrides) -> None:
    # Take every stock kernel before any is replaced.
    kernels = {name: _widened(name) for name in WIDENED}
    for name, kernel in kernels.items():
        overrides.add(f"aten::{name}", "CPU", kernel, keyset=True)


def _widen(value: Any) -> Any:
    return value.float() if isinstance(value, torch.Tensor) and value.dtype in _HALF else value


def _widened(name: str) -> Callable[..., Any]:
    stock = torch.library.get_kernel(f"aten::{name}", "CPU")
    # Attention's later arguments, the mask and the log-sum-exp, may be fp32 in a 16-bit call.
    operands = slice(3) if name.startswith(_ATTENTION) else slice(None)

    def kernel(keyset: Any, *args: Any, **kwargs: Any) -> Any:
        dtype = args[0].dtype
        if dtype not in _HALF or any(
            isinstance(a, torch.Tensor) and a.dtype != dtype for a in args[operands]
        ):  # mixed dtypes are the caller's bug, and the stock kernel says so
            return stock.call_boxed(keyset, *args, **kwargs)
        wide = {key: _widen(value) for key, value in kwargs.items()}
        result = stock.call_boxed(keyset, *map(_widen, args), **wide)
        if isinstance(result, torch.Tensor):
            return result.to(dtype)
        if name == _ATTENTION:
            return result[0].to(dtype), result[1]
        return tuple(None if part is None else part.to(dtype) for part in result)

    return kernel
