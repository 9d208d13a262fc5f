"""An operator, or its derivative, at a point where it is undefined."""

import math

from ampteach.diagnose.core.faults import Fault, Kind
from ampteach.diagnose.core.loop.check import Check, explains
from ampteach.diagnose.core.loop.questions import Birth, Worsening

SINGULARITY = Kind(
    "singularity",
    heading="An operator is undefined at its input",
    found_when="An operator or its derivative is undefined at its input, as for log(0), and no "
    "rerun in fp32 avoided that.",
    fix="x = x.float().clamp(min=1e-6)  # on the input of the root, logarithm or divisor\n"
    "# for acos and asin: x.clamp(-1 + 1e-6, 1 - 1e-6)",
    lesson="07_your_own_model",
)
_UNDEFINED = {
    **dict.fromkeys(("div", "reciprocal", "addcdiv"), "a division by zero"),
    "sqrt": "the square root of a negative number",
    "rsqrt": "one over the square root of zero or of a negative number",
    "pow": "a negative power of zero, or a fractional power of a negative number",
    **dict.fromkeys(("log", "log2", "log10", "log1p", "xlogy"), "the logarithm of zero or less"),
    **dict.fromkeys(("acos", "asin", "atanh", "acosh", "logit"), "a value outside its domain"),
    **dict.fromkeys(("lgamma", "digamma"), "a pole, at 0 or a negative whole number"),
    **dict.fromkeys(("remainder", "fmod"), "a division by zero"),
    "erfinv": "a value outside its domain",
}
_FIXES = {
    **dict.fromkeys(
        ("acos", "asin", "atanh", "erfinv"), "x = x.float().clamp(-1 + 1e-6, 1 - 1e-6)  # its input"
    ),
    **dict.fromkeys(("atan2", "angle"), "x = torch.where((x == 0) & (y == 0), 1e-6, x.float())"),
    **dict.fromkeys(
        ("lgamma", "digamma"), "x = torch.nn.functional.softplus(x.float()) + 1e-6  # its input"
    ),
    "acosh": "x = x.float().clamp(min=1 + 1e-6)  # its input",
    "logit": "torch.logit(p.float(), eps=1e-6)",
    "log1p": "x = x.float().clamp(min=-1 + 1e-6)  # its input",
    "pow": "x = x.float().clamp(min=1e-6)  # the base; to keep its sign: x.sign() * x.abs() ** p",
    "std": "(x.float().var(dim) + 1e-6).sqrt()  # in place of x.std(dim)",
}


class Singularity(Check):
    @explains(Birth)
    def explain(self, birth: Birth) -> Fault:
        """What is left when no other check knows better."""
        call = birth.call
        if call.phase == "backward":
            cause = (
                "The forward result may be finite, but the derivative is not: this line is at a "
                "point with no finite derivative, such as the square root of exactly 0 or acos of "
                "1. No loss scale can help."
            )
        else:
            what = _UNDEFINED.get(call.name, "a value outside its domain")
            cause = f"The operands are finite, but {call.name} is undefined for them: {what}."
        fix = _FIXES.get((call.label or "").lower().partition("backward")[0])
        return call.fault(SINGULARITY.name, " ".join([cause, *birth.remarks]), fix=fix)

    @explains(Worsening)
    def from_infinity(self, birth: Worsening) -> Fault | None:
        if not (birth.nan and birth.earlier.on_purpose):
            return None
        cause = (
            "A deliberate infinity, such as a mask value, is combined with a zero or with another "
            "infinity. 0 * inf and inf - inf are NaN in any precision."
        )
        fix = "x = x.masked_fill(masked, 0)  # take the infinities out before this line"
        if any(map(math.isinf, birth.call.numbers())):
            fix = "bias = torch.where(masked, -torch.inf, 0.0)  # and do not multiply by inf"
        return birth.call.fault(SINGULARITY.name, cause, fix=fix)
