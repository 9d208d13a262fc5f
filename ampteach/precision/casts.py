"""CUDA's autocast rules, laid over the CPU's."""

from collections.abc import Callable
from typing import Any

import torch

from ampteach.precision import _torch_private as private
from ampteach.precision import fft
from ampteach.precision.cuda_rules import CUDA_RULES, Rule

# Where both devices have a rule, the CPU's stays (it owns autocast's weight cache), except here.
_DIFFERENT_ON_CPU = ("aten::binary_cross_entropy", "aten::grid_sampler", "aten::prod")

# These have no rule, but on CUDA they call an operator that has: `sum`, or `_cudnn_rnn`.
_BY_WAY_OF = {"aten::trace": Rule.FP32} | {
    f"aten::{name}.{overload}": Rule.FP16
    for name in ("lstm", "gru", "rnn_tanh", "rnn_relu")
    for overload in ("input", "data")
}

_BAN = (
    "binary_cross_entropy and BCELoss are unsafe to autocast, and CUDA refuses them. "
    "Pass the logits to binary_cross_entropy_with_logits or BCEWithLogitsLoss instead."
)


def install(overrides: private.Overrides) -> None:
    on_cuda = private.operators_with_kernel("AutocastCUDA")
    on_cpu = private.operators_with_kernel("AutocastCPU")
    for name in on_cpu - on_cuda - fft.NAMES - _BY_WAY_OF.keys():
        if name.startswith("aten::"):
            overrides.add(name, "AutocastCPU", torch.library.fallthrough_kernel)
    for name in on_cuda & CUDA_RULES.keys():
        if name not in on_cpu or name.partition(".")[0] in _DIFFERENT_ON_CPU:
            overrides.add(name, "AutocastCPU", _kernel(name, CUDA_RULES[name]))
    for name, rule in _BY_WAY_OF.items():
        overrides.add(name, "AutocastCPU", _kernel(name, rule))


def _eligible(value: object) -> bool:
    """Whether autocast may cast this argument. It leaves integers and fp64 alone."""
    return (
        isinstance(value, torch.Tensor)
        and value.is_cpu
        and value.is_floating_point()
        and value.dtype != torch.float64
    )


def _cast(value: Any, dtype: torch.dtype) -> Any:
    if isinstance(value, list | tuple):
        return type(value)(_cast(item, dtype) for item in value)
    return value.to(dtype) if _eligible(value) else value


def _widest(args: tuple[Any, ...]) -> torch.dtype:
    """torch's promotion: fp32 once any input is fp32. The other 16-bit format alone is an error."""
    lower = torch.get_autocast_dtype("cpu")
    if lower == torch.float32:
        return lower
    for value in filter(_eligible, args):
        if value.dtype == torch.float32:
            return torch.float32
        if value.dtype != lower:
            raise RuntimeError(f"autocast to {lower} cannot promote a {value.dtype} input")
    return lower


def _needs_an_svd(name: str, given: dict[str, Any]) -> bool:
    """Such norms refuse a 16-bit input before they look at the dtype that autocast asks for."""
    return name.startswith("aten::linalg_matrix_norm") and given.get("ord") in ("nuc", 2, -2)


def _kernel(name: str, rule: Rule) -> Callable[..., Any]:
    op = private.operator(name)

    def call_in(dtype: torch.dtype, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        return op(*_cast(args, dtype), **{k: _cast(v, dtype) for k, v in kwargs.items()})

    def kernel(*args: Any, **kwargs: Any) -> Any:
        with private.below_cpu_autocast():
            match rule:
                case Rule.LOWER:
                    return call_in(torch.get_autocast_dtype("cpu"), args, kwargs)
                case Rule.FP16:
                    return call_in(torch.float16, args, kwargs)
                case Rule.FP32:
                    return call_in(torch.float32, args, kwargs)
                case Rule.FP32_RESULT:
                    given = dict(zip(private.argument_names(op), args, strict=False)) | kwargs
                    if given.get("dtype") is not None or _needs_an_svd(name, given):
                        return op(*args, **kwargs)
                    return call_in(torch.float32, args, kwargs)
                case Rule.FP32_INSIDE:
                    result = call_in(torch.float32, args, kwargs)
                    if isinstance(result, tuple):
                        return tuple(part.to(args[0].dtype) for part in result)
                    return result.to(args[0].dtype)
                case Rule.PROMOTE:
                    return call_in(_widest(args), args, kwargs)
                case Rule.BANNED:
                    raise RuntimeError(_BAN)

    return kernel
