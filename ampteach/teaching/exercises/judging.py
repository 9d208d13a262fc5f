"""What the checkers share: reading an answer's result, comparing it, and testing for a cause.

A checker's message has two parts. The first says what was measured, on which input. The second is
a cause, and is there only if the checker has tested for it, in one of two ways: the answer gives
the same results as a known fault does on several inputs (`matching_fault`), or the answer becomes
right when one thing about its input is changed. Advice that no test supports belongs in the hints.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

DTYPE_NAMES = {torch.float32: "fp32", torch.float16: "fp16", torch.bfloat16: "bf16"}

Cause = Callable[[], str]  # called only for a wrong answer; "" if it finds nothing


class Mistake(Exception):
    """What is still wrong with an answer, in words for the reader."""

    def __init__(self, measured: str, cause: str = "") -> None:
        super().__init__(f"{measured} {cause}".strip())
        self.cause = cause


def need(condition: object, measured: str, cause: Cause = str) -> None:
    if not condition:
        raise Mistake(measured, cause())


def need_close(
    found: Tensor, right: Tensor, tolerance: float, what: str, cause: Cause = str
) -> None:
    """`what` begins a sentence, and names `found`."""
    need(found.isfinite().all(), f"{what} contains inf or NaN.", cause)
    if right.any():
        off = error(found, right)
        need(off <= tolerance, f"{what} is off by {_percent(off)}.", cause)
    else:
        need(not found.any(), f"{what} should be 0, and is not.", cause)


def _percent(fraction: float) -> str:
    return f"{fraction:,.0%}" if fraction >= 0.1 else f"{100 * fraction:.2g}%"


def need_dtype(result: Tensor, dtype: torch.dtype) -> None:
    wanted, found = (DTYPE_NAMES.get(d, str(d)) for d in (dtype, result.dtype))
    need(result.dtype == dtype, f"The result should be {wanted}, and it is {found}.")


def need_fp16(dtypes: set[torch.dtype]) -> None:
    """`dtypes` are those that a layer under the answer's autocast returned."""
    need(dtypes, "The model was never called.")
    others = " and ".join(sorted(DTYPE_NAMES.get(d, str(d)) for d in dtypes - {torch.float16}))
    need(not others, f"The model ran in {others}. It should run under fp16 autocast.")


def tensor(result: object, shape: Sequence[int]) -> Tensor:
    """What an answer returned, once it is known to be a tensor of the right shape."""
    if not isinstance(result, Tensor):
        raise Mistake(f"It should return a tensor, and it returned {type(result).__name__}.")
    wanted, found = tuple(shape), tuple(result.shape)
    need(found == wanted, f"The result should have shape {wanted}, not {found}.")
    return result


def number(result: Any) -> float:
    """What an answer returned, once it is known to be one number."""
    shape = tuple(getattr(result, "shape", ()))
    kind = f"{type(result).__name__} of shape {shape}" if shape else type(result).__name__
    need(
        hasattr(result, "__float__") and math.prod(shape) == 1,
        f"It should return one number, and it returned {kind}.",
    )
    return float(result.item() if hasattr(result, "item") else result)


def pair(result: object, of: str) -> Sequence[Any]:
    """What an answer returned, once it is known to be two things."""
    if not isinstance(result, tuple | list) or len(result) != 2:
        raise Mistake(f"It should return two things: {of}.")
    return result


def gradients_of(result: Any, inputs: Sequence[Tensor]) -> list[Tensor]:
    """The gradients of a weighted sum of `result`. In a plain sum, some errors would cancel."""
    need(getattr(result, "requires_grad", False), "The result has no gradient.")
    weights = torch.linspace(1, 0.25, result.numel(), device=result.device).view(result.shape)
    total = (result * weights).sum()
    return list(torch.autograd.grad(total, inputs, allow_unused=True, materialize_grads=True))


def _exact(values: Any) -> Tensor:
    return torch.as_tensor(values, dtype=torch.float64).detach().cpu()


def error(found: Tensor, right: Tensor) -> float:
    """The relative difference. It is NaN if `found` has a NaN, so that no comparison holds."""
    return ((_exact(found) - _exact(right)).norm() / _exact(right).norm()).item()


def same(found: Any, other: Any, tolerance: float) -> bool:
    """Whether two tensors or numbers are non-finite in the same places, and close elsewhere."""
    found, other = _exact(found), _exact(other)
    finite = other.isfinite()
    if not torch.equal(found.isfinite(), finite):
        return False
    return bool((found - other)[finite].norm() <= tolerance * other[finite].norm())


def matching_fault(
    results: Callable[[Any], Sequence[Any]],
    answer: Any,
    faults: Mapping[str, Any],
    tolerance: float = 1e-3,
) -> str:
    """The cause, if one of `faults`, and only one, gives the answer's results on every input.

    `results` runs a function on several inputs. `faults` are functions that are wrong in a known
    way, each under words that complete "That is what you get if".
    """
    try:
        found = results(answer)
    except Exception:  # then it is none of these faults, which all run
        return ""
    matches = [
        words
        for words, fault in faults.items()
        if all(same(a, b, tolerance) for a, b in zip(found, results(fault), strict=True))
    ]
    return f"That is what you get if {matches[0]}" if len(matches) == 1 else ""
