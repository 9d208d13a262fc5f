"""Number formats: reading a typed number, and what each format makes of it."""

import math
import re
import unicodedata
from dataclasses import dataclass
from fractions import Fraction

import torch

from ampteach.errors import UsageError

FORMATS = {
    "fp32": torch.float32,
    "bf16": torch.bfloat16,
    "fp16": torch.float16,
    "fp8 e5m2": torch.float8_e5m2,
    "fp8 e4m3": torch.float8_e4m3fn,
}
_EXAMPLES = "try 0.1, 1e-8, 1/3 or 2**-24"
_PLAIN = r"(?:\d+\.?\d*|\.\d+)(?:e[+-]?\d+)?"
_THOUSANDS = r"(?<![\d.,])[1-9]\d{0,2}(?:,\d{3})+(?![\d,])"
_COMMAS = "use a point for decimals, as in 1.5, and a comma only between thousands, as in 4,095"
_SUPERSCRIPTS = "⁺⁻⁰¹²³⁴⁵⁶⁷⁸⁹"


def parse_number(text: str) -> float:
    """Read a decimal, a fraction or a power, as people type them. Nothing is ever evaluated."""
    if len(text) > 60:
        raise UsageError(f"that is too long for a number; {_EXAMPLES}")
    word = re.sub(f"[{_SUPERSCRIPTS}]+", r"^\g<0>", text)
    word = unicodedata.normalize("NFKC", word).strip().lower().replace("−", "-").replace("**", "^")
    word = re.sub(r"(?<=\d)[ _'’](?=\d{3}(?!\d))", "", word)  # 65 504, 65_504, 65'504
    word = re.sub(r"\s*([-+^/()])\s*", r"\1", word)
    if re.fullmatch(r"[+-]?(inf|infinity|nan)", word):
        return float(word)
    word = re.sub(_THOUSANDS, lambda digits: digits[0].replace(",", ""), word)
    if re.search(r"\d,\d", word):
        raise UsageError(f'"{text.strip()}" is ambiguous; {_COMMAS}')
    pattern = rf"([+-]?)({_PLAIN})(?:/({_PLAIN})|\^([+-]?{_PLAIN}|\([+-]?{_PLAIN}\)))?"
    if not (match := re.fullmatch(pattern, word)):
        raise UsageError(f'"{text.strip()}" is not a number; {_EXAMPLES}')
    sign, first, divisor, exponent = match.groups()
    try:
        value = float(first) ** float((exponent or "1").strip("()")) / float(divisor or 1)
    except ZeroDivisionError:
        raise UsageError(f'"{word}" divides by zero; type inf or nan to see those') from None
    except OverflowError:
        value = math.inf
    is_zero = not re.search("[1-9]", first.partition("e")[0])
    if not math.isfinite(value) or (value == 0 and not is_zero):
        raise UsageError(f'"{word}" is beyond even fp64; stay between 1e-300 and 1e300')
    return -value if sign == "-" else value


@dataclass(frozen=True)
class Stored:
    """One number in one format. A neighbour is None where there is no finite one."""

    value: float
    bits: str  # sign, exponent and mantissa, with spaces between
    error: float | None  # relative; None unless both numbers are finite
    below: float | None
    above: float | None
    fate: str


def smallest(dtype: torch.dtype) -> float:
    """The smallest positive number of a format, which is subnormal."""
    return torch.finfo(dtype).smallest_normal * torch.finfo(dtype).eps


def store(number: float, dtype: torch.dtype) -> Stored:
    """Cast `number` as torch does, and say what became of it."""
    info = torch.finfo(dtype)
    integer = {8: torch.uint8, 16: torch.uint16, 32: torch.uint32}[info.bits]
    cast = torch.tensor([number], dtype=torch.float64).to(dtype)
    value, pattern = cast.double().item(), int(cast.view(integer).item())
    digits, mantissa = f"{pattern:0{info.bits}b}", -round(math.log2(info.eps))
    bits = f"{digits[0]} {digits[1:-mantissa]} {digits[-mantissa:]}"
    if not math.isfinite(value):
        return Stored(
            value, bits, None, None, None, "overflows" if math.isfinite(number) else "special"
        )

    def neighbour(direction: int) -> float | None:
        if value == 0:
            return direction * smallest(dtype)
        if value == direction * info.max:
            return None
        step = direction if value > 0 else -direction
        return torch.tensor([pattern + step], dtype=integer).view(dtype).double().item()

    error = (
        float(abs(Fraction(value) / Fraction(number) - 1)) if 0 < abs(number) < math.inf else None
    )
    return Stored(value, bits, error, neighbour(-1), neighbour(1), _fate(number, value, dtype))


def _fate(number: float, value: float, dtype: torch.dtype) -> str:
    """What happened to `number`, which `dtype` stores as the finite `value`."""
    info = torch.finfo(dtype)
    if abs(number) > info.max:
        # Rounding reaches half a spacing beyond the largest value. torch goes by way of fp32.
        spacing = info.eps * 2.0 ** math.floor(math.log2(info.max))
        in_fp32 = torch.tensor(abs(number), dtype=torch.float64).float().item()
        rounds = in_fp32 <= info.max + spacing / 2
        return "rounded to the largest" if rounds else "clamped to the largest"
    if 0 < abs(number) < smallest(dtype):
        return "underflows" if value == 0 else "rounded to the smallest"
    fate = "exact" if value == number else "rounded"
    return f"{fate}, subnormal" if 0 < abs(value) < info.smallest_normal else fate
