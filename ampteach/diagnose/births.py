"""Why an operator made a non-finite value from finite ones."""

import math
from dataclasses import replace

import torch
from torch import Tensor

from ampteach.diagnose.calls import Call
from ampteach.diagnose.ledger import Fault
from ampteach.diagnose.tensors import HALF, NAMES, finite

_GROWING = {"exp", "exp2", "expm1", "cosh", "sinh", "prod", "cumprod", "mul", "add", "sub", "sum"}
_UNDEFINED = {
    "div": "a division by zero",
    "reciprocal": "a division by zero",
    "addcdiv": "a division by zero",
    "sqrt": "the square root of a negative number",
    "rsqrt": "one over the square root of zero or of a negative number",
    "pow": "a negative power of zero, or a fractional power of a negative number",
    **dict.fromkeys(("log", "log2", "log10", "log1p", "xlogy"), "the logarithm of zero or less"),
    **dict.fromkeys(("acos", "asin", "atanh", "acosh", "logit"), "a value outside its domain"),
    **dict.fromkeys(("std", "var", "std_mean", "var_mean"), "the spread of fewer than two values"),
}


def written(call: Call, nan: bool, earlier: bool = False) -> Fault:
    """A non-finite value that was not computed: it is a constant, or came in with the data."""
    where = "is already in a tensor that this line uses" if earlier else "enters the data here"
    cause = (
        f"{'NaN' if nan else 'An infinity'} {where}. No arithmetic that was watched made it, and "
        "no precision would help. Multiplying by a mask does not remove it: 0 times it is NaN."
    )
    fault = call.fault("bad_input", cause, phase="input", on_purpose=not nan)
    return replace(fault, site=fault.site._replace(module=None)) if earlier else fault


def from_infinity(call: Call) -> Fault:
    """NaN out of an infinity that was put there on purpose."""
    if "softmax" in call.name or "attention" in call.name or call.name == "logsumexp":
        cause = "Every entry of a row is -inf, so softmax divides 0 by 0. The mask hides all of it."
        return call.fault("masked_row", cause)
    cause = (
        "An infinity that was put there on purpose, such as a mask's, meets a zero or another "
        "infinity: 0 x inf and inf - inf are NaN in any precision."
    )
    fix = "x = x.masked_fill(hidden, 0)  # take the infinities out before this line"
    return call.fault("singularity", cause, fix=fix)


def overflow(call: Call, result: Tensor, wide: Tensor | None) -> Fault:
    name, limit = NAMES[result.dtype], torch.finfo(result.dtype).max
    if call.phase != "backward" and (constant := _oversized_constant(call, result, limit)):
        cause = (
            f"The constant {constant:g} is beyond the range of {name}, which ends at {limit:.5g}, "
            "so it becomes infinite. A mask of -inf gives NaN in softmax once it hides a whole row."
        )
        return call.fault("lost_constant", cause, phase="forward")
    what = "gradient" if call.phase == "backward" else "result"
    cause = f"The {what} overflows {name}, whose largest number is {limit:.5g}."
    peak = 0.0
    if wide is not None and (good := wide[wide.isfinite() & ~result.isfinite()]).numel():
        peak = good.abs().max().item()
        cause += (
            f" The same operator in {NAMES[wide.dtype]} is finite and reaches "
            f"{peak:.3g}, so the trouble is range, not a singularity."
        )
    fix = None
    if call.name in ("exp", "expm1"):
        fix = "x = x - x.amax(-1, keepdim=True)  # or use logsumexp, softmax or softplus"
    return call.fault(
        "overflow", cause, fix=fix, excess=peak / limit, scale_may_cure=call.phase == "backward"
    )


def _oversized_constant(call: Call, result: Tensor, limit: float) -> float | None:
    if call.name in ("_to_copy", "copy"):
        source = call.args[0 if call.name == "_to_copy" else 1]
        if isinstance(source, Tensor) and source.dtype != result.dtype:
            values = source[source.abs() > limit].unique()
            # One value throughout is a constant; so is a mask's, with small scores added to it.
            if len(values) and values[-1] < 0 and values[0] >= 1.001 * values[-1]:
                return float(values[0])
        return None
    numbers = call.numbers() if call.name in ("mul", "add", "sub", "rsub", "where") else []
    return next((number for number in numbers if limit < abs(number) < math.inf), None)


def explain(call: Call, index: int) -> Fault:
    """Tell range from singularity by running the same operator again in a wider dtype."""
    result = call.results[index]
    if call.phase != "backward" and _is_empty_mean(call):
        cause = (
            "This is a mean over no elements, 0 / 0: every label is ignored or masked, or the "
            "selection is empty. It is NaN in any precision."
        )
        return call.fault("empty_mean", cause)
    wide = call.replay(index)
    if wide is not None and finite(wide):
        return overflow(call, result, wide)
    no_zero = call.name == "pow" and all(t.ne(0).all() for t in call.inputs())
    grew = call.name in _GROWING or no_zero or (wide is None and call.name not in _UNDEFINED)
    if grew and not result.isnan().any():
        return overflow(call, result, wide)

    tested = "" if wide is None else f" The same operator in {NAMES[wide.dtype]} fails too."
    if call.phase == "backward":
        incoming = call.args[0] if call.args else None
        if call.name == "div" and isinstance(incoming, Tensor) and not result.isinf().any():
            cause = (
                "The derivative of this line is infinite at an input of 0, and the gradient that "
                "arrives there is 0, as it is behind a mask or torch.where. 0 x inf is NaN."
            )
            return call.fault("masked_singularity", cause + tested)
        cause = (
            "The forward result may be finite, but the derivative is not: this line is at a "
            "singular point, such as the square root of exactly 0 or acos of 1."
        )
        return call.fault("singularity", f"{cause}{tested} No loss scale can help.")
    what = _UNDEFINED.get(call.name, "an input at which it is undefined")
    cause = f"From finite operands, {call.name} meets {what}.{tested}"
    if result.dtype in HALF or torch.is_autocast_enabled(result.device.type):
        cause += (
            " If the operand should not be 0, it may have underflowed or been rounded in 16 bits."
        )
    return call.fault("singularity", cause)


def _is_empty_mean(call: Call) -> bool:
    if call.name in ("nll_loss_forward", "nll_loss2d_forward"):
        return bool(call.results[0].isnan().all())
    if any(isinstance(v, Tensor) and v.numel() == 0 for v in call.operands()):
        return True
    if call.name != "div" or call.operator.mutable or not call.results[0].isnan().any():
        return False
    total, count = (torch.as_tensor(value) for value in call.args[:2])
    if total.ndim == 0 or not count.is_floating_point():
        return bool((count == 0).any())
    return bool((count == count.round()).all() and (count > 0).any() and (count == 0).any())
