"""Watch autocast at work in the running torch."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

from ampteach.precision import _torch_private as private
from ampteach.precision.device import DTYPES, missing_kernels
from ampteach.precision.emulation import emulate_cuda

_NAMES = {dtype: name for name, dtype in DTYPES.items()}
_CALLS: dict[str, Callable[[Tensor], Tensor]] = {
    "linear": lambda x: F.linear(x, x),
    "conv2d": lambda x: F.conv2d(x[None], x[None, None]),
    "relu": F.relu,
    "exp": torch.exp,
    "pow": lambda x: x**2,
    "sum": torch.sum,
    "softmax": lambda x: x.softmax(-1),
    "layer_norm": lambda x: F.layer_norm(x, [4]),
    "mse_loss": lambda x: F.mse_loss(x, x),
    "reflection padding": lambda x: F.pad(x, (1, 1), "reflect"),
    "binary_cross_entropy": lambda x: F.binary_cross_entropy(x, x),
}


class DtypeTrace(TorchFunctionMode):
    """Inside `with`, notes the name and the dtypes of each torch call that returns floats."""

    def __init__(self) -> None:
        super().__init__()
        self.rows: list[tuple[str, str, str]] = []

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        first = result[0] if isinstance(result, tuple) and result else result
        if isinstance(first, Tensor) and first.dtype in _NAMES:
            given = (*args, *(kwargs or {}).values())
            inputs = [_NAMES[a.dtype] for a in given if isinstance(a, Tensor) and a.dtype in _NAMES]
            self.rows.append((func.__name__, ", ".join(dict.fromkeys(inputs)), _NAMES[first.dtype]))
        return result


def _rules(device: str, autocast: AbstractContextManager[Any]) -> list[str]:
    rules = []
    with autocast:
        for call in _CALLS.values():
            inputs = [
                torch.zeros(4, 4, dtype=t, device=device) for t in (torch.float16, torch.float32)
            ]
            try:
                results = {_NAMES[call(x).dtype] for x in inputs}
            except RuntimeError:
                results = {"refused"}
            rules.append(results.pop() if len(results) == 1 else "as its input")
    return rules


def rules_side_by_side() -> tuple[list[str], list[tuple[str, str, str]]]:
    """A header, and what fp16 autocast makes some operators return on CUDA and on the CPU."""
    if torch.cuda.is_available() and not missing_kernels():
        source, cuda = "this GPU", _rules("cuda", torch.autocast("cuda", torch.float16))
    elif torch.version.cuda and not torch.cuda.is_available():
        source, cuda = "from torch's own rules", _rules("cuda", private.fake_cuda_autocast())
    else:
        with emulate_cuda():
            source, cuda = "emulated", _rules("cpu", torch.autocast("cpu", torch.float16))
    cpu = _rules("cpu", torch.autocast("cpu", torch.float16))
    return ["operator", f"CUDA ({source})", "stock CPU"], list(zip(_CALLS, cuda, cpu, strict=True))


def count_rules() -> dict[str, int]:
    """How many of torch's operators have an autocast rule on one device only, and on both."""
    cuda, cpu = (
        {name for name in private.operators_with_kernel(key) if name.startswith("aten::")}
        for key in ("AutocastCUDA", "AutocastCPU")
    )
    return {"CUDA only": len(cuda - cpu), "CPU only": len(cpu - cuda), "both": len(cuda & cpu)}
