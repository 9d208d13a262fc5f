"""Which power of the loss scale an operator's result carries, given those of its operands.

This is dimensional analysis. A scaled gradient has the exponent 1, its square 2, and a weight 0.
Products add exponents. A sum of terms with different exponents has none: it is `mixed`. Where an
operator chooses between values, as a clamp does, the values decide. Whatever these rules do not
cover is UNKNOWN, and nothing is concluded from that.
"""

from collections.abc import Callable, Sequence
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor

from ampteach.diagnose.core.operators import aten, names_in, names_of
from ampteach.diagnose.core.sites import Site
from ampteach.diagnose.core.tensors import local

NEGLIGIBLE = 0.01  # an epsilon or a clamp that changes a tensor by less does not count
How = Literal["clamped", "normalised", "divided", "added", "scaled", "kept", "unscaled", "ignored"]


class Turn(NamedTuple):
    """The operator that has last changed a value's exponent, or left it without one."""

    how: How
    site: Site
    place: Literal["loss", "hook", "function", "gradient"] = "gradient"
    function: str | None = None  # the custom autograd.Function


class Power(NamedTuple):
    exponent: float | None = 0
    sure: bool = True  # False for a value that was made unseen, and only presumably has no scale
    mixed: bool = False  # `exponent` is then that of the term that carries the scale
    gradient: Site | None = None  # the line that took the gradient that it is made of
    turn: Turn | None = None
    bounded: bool = False  # it has passed a threshold that has another exponent
    odd_in: int = 0  # the backward pass in which it has stopped being proportional to the loss


PLAIN, UNSEEN, UNKNOWN = Power(), Power(sure=False), Power(None, sure=False)


class Term(NamedTuple):
    value: Any  # a tensor or a number
    power: Power


# The result is proportional to this power of the first operand.
DEGREES: dict[str, float] = {"sqrt": 0.5, "rsqrt": -0.5, "reciprocal": -1, "var": 2, "sign": 0}
_LINEAR = """sum mean linalg_vector_norm norm std abs neg relu amax amin max min median clone
    _to_copy index index_select gather nan_to_num repeat flip"""
DEGREES |= dict.fromkeys(names_in(_LINEAR), 1)
PRODUCTS = names_of(aten.mul, aten.mm, aten.bmm, aten.mv, aten.dot)
SUMS = names_of(aten.add, aten.sub, aten.rsub)
JOINS = names_of(aten.cat, aten.stack, aten.index_put, aten.masked_fill)
CLAMPS = {"clamp": (1, 2), "clamp_min": (1, None), "clamp_max": (None, 1)}  # where the bounds are
CLAMPS |= {"hardtanh": (1, 2), "maximum": (1, None), "minimum": (None, 1)}


def after(
    name: str, args: Any, kwargs: Any, term: Callable[[Any], Term], here: Turn
) -> Power | None:
    """None if there is no rule. The operands must not have been overwritten yet."""
    if name in PRODUCTS:
        return product(term(args[0]).power, term(args[1]).power, here)
    if name == "div" and not kwargs.get("rounding_mode"):
        return product(term(args[0]).power, raised(term(args[1]).power, -1), here)
    if name in SUMS:
        second = term(args[1])
        if "alpha" in kwargs:
            second = Term(second.value, product(second.power, term(kwargs["alpha"]).power, here))
        return added(term(args[0]), second, here) if kwargs.get("alpha", 1) else term(args[0]).power
    if name in DEGREES or (name == "pow" and isinstance(args[1], int | float)):
        power = term(args[0]).power
        if name == "sign" and power.exponent:
            power = power._replace(turn=here._replace(how="normalised"))
        return raised(power, DEGREES[name] if name in DEGREES else args[1])
    if name in ("copy", "fill"):
        return term(args[1]).power
    if name in CLAMPS:
        result = term(args[0])
        for position, beyond in zip(CLAMPS[name], (torch.lt, torch.gt), strict=True):
            if position and position < len(args) and args[position] is not None:
                result = Term(args[0], _clamped(result, term(args[position]), beyond, here))
        return result.power
    if name == "where":
        return _chosen(args[0], term(args[1]), term(args[2]))
    if name in JOINS:
        parts = args[0] if name in ("cat", "stack") else (args[0], args[2])
        return _joined([term(part) for part in parts])
    return None


def raised(power: Power, degree: float) -> Power:
    if power.exponent is None or power.mixed:
        return power
    return power._replace(exponent=power.exponent * degree)


def product(a: Power, b: Power, here: Turn) -> Power:
    if a.mixed or b.mixed:
        return a if a.mixed else b
    if a.exponent is None or b.exponent is None:
        return UNKNOWN
    if not (a.exponent or b.exponent or a.gradient or b.gradient):
        return a if a.sure == b.sure else UNSEEN
    lead, other = sorted((a, b), key=_leads, reverse=True)
    turn = lead.turn
    if other.exponent and other.exponent < 0 and not (other.gradient and _was_divided(other)):
        turn = here._replace(how="normalised" if other.gradient else "divided")
    elif other.exponent and not other.gradient:
        turn = here._replace(how="scaled")
    return lead._replace(exponent=a.exponent + b.exponent, turn=turn, bounded=a.bounded | b.bounded)


def _leads(power: Power) -> tuple[bool, bool, float]:
    """Of two factors, the one that the other merely rescales is the larger."""
    return power.gradient is not None, bool(power.exponent), power.exponent or 0


def _was_divided(power: Power) -> bool:
    return power.turn is not None and power.turn.how == "divided"


def added(a: Term, b: Term, here: Turn) -> Power:
    terms = [a, b]
    if torch.is_grad_enabled():  # only what is differentiated reaches a gradient
        terms = [t for t in terms if getattr(t.value, "requires_grad", False)] or terms
    if _agree(terms) or not any(t.power.exponent or t.power.mixed for t in terms):
        return _common(terms)
    lead, other = sorted(terms, key=lambda t: (t.power.mixed, bool(t.power.exponent)), reverse=True)
    if (size := _size(other.value)) == 0 or _size(lead.value) == 0:
        return other.power if size else lead.power
    if lead.power.mixed:
        return lead.power
    if _is_constant(other.value) and not other.power.gradient and here.place != "function":
        epsilon = size * _numel(lead.value) ** 0.5 <= NEGLIGIBLE * _size(lead.value)
        if epsilon or not isinstance(other.value, Tensor) or _numel(lead.value) == 1:
            return lead.power if epsilon else UNKNOWN
    if not (lead.power.sure and other.power.sure):
        return UNKNOWN
    # Where one of them is a gradient that has lost the scale already, that is the fault.
    earlier = (t.power.turn for t in terms if t.power.gradient and (t.power.exponent or 0) < 1)
    return lead.power._replace(mixed=True, turn=next(filter(None, earlier), here))


def _clamped(given: Term, bound: Term, beyond: Callable[..., Tensor], here: Turn) -> Power:
    power, values = given.power, local(given.value)
    limit = local(bound.value) if isinstance(bound.value, Tensor) else bound.value
    fits_any_scale = isinstance(limit, int | float) and abs(limit) in (0, torch.inf)
    if _agree([given, bound]) or power.mixed or fits_any_scale:
        return power
    if values is None or limit is None or not (power.exponent or bound.power.exponent):
        return UNKNOWN
    values = values.float()
    hit, turn = beyond(values, limit), here._replace(how="clamped")
    if power.exponent is None or not values.isfinite().all():
        return UNKNOWN
    if hit.all():
        return bound.power._replace(gradient=power.gradient, turn=turn)
    if _size((values - limit) * hit) <= NEGLIGIBLE * _size(values):
        return power._replace(bounded=True)
    return power._replace(mixed=True, turn=turn) if bound.power.sure else UNKNOWN


def _chosen(condition: Any, a: Term, b: Term) -> Power:
    if _agree([a, b]) or not (a.power.exponent or b.power.exponent):
        return _common([a, b])
    if type(condition) is Tensor and (condition.all() or not condition.any()):
        return a.power if condition.any() else b.power
    return _joined([a, b])


def _joined(terms: list[Term]) -> Power:
    if not _agree(terms) and any(t.power.exponent for t in terms):
        terms = [t for t in terms if _size(t.value) != 0] or terms[:1]  # zeros fit any exponent
    return _common(terms)


def _agree(terms: Sequence[Term]) -> bool:
    return len({(t.power.exponent, t.power.mixed) for t in terms}) == 1


def _common(terms: Sequence[Term]) -> Power:
    if not _agree(terms):
        return UNKNOWN
    power = max((t.power for t in terms), key=lambda p: (bool(p.gradient), bool(p.turn)))
    return power if all(t.power.sure for t in terms) else power._replace(sure=False)


def _numel(value: Any) -> int:
    return value.numel() if isinstance(value, Tensor) else 1


def _is_constant(value: Any) -> bool:
    return _numel(value) == 1 and not getattr(value, "requires_grad", False)


def _size(value: Any) -> float:
    """The norm, or NaN if it cannot be read. This waits for the device."""
    if not isinstance(value, Tensor):
        return float(abs(value))
    values = local(value)
    return torch.nan if values is None else torch.linalg.vector_norm(values.float()).item()
