"""Faults of single operators that never make a non-finite value."""

from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, UntypedStorage, nn

from ampteach.diagnose import _torch_private as private
from ampteach.diagnose.calls import Call
from ampteach.diagnose.ledger import Fault, Ledger
from ampteach.diagnose.sites import Site
from ampteach.diagnose.tensors import NAMES, readable

_NEARLY_LOST = 2.0**-19  # fp16 has at most five bits left


def merged_integers(call: Call, peak: float) -> Fault | None:
    """Whole numbers, such as positions, that a 16-bit result no longer tells apart."""
    result = call.results[0]
    exact_up_to = 2 / torch.finfo(result.dtype).eps
    tensors = [v for v in call.operands() if isinstance(v, Tensor)]
    whole = [t for t in tensors if t.dtype in (torch.int64, torch.int32)]
    if call.name in ("mul", "add", "sub", "div") and whole:  # type promotion casts them unseen
        source = whole[0]
    elif peak < exact_up_to:
        return None
    elif call.name == "arange":
        source = call.replay()  # type: ignore[assignment]
    elif call.name == "_to_copy":
        source = tensors[0]
    else:
        return None
    # In an image, whole numbers are intensities, and rounding them does no such harm.
    if source is None or source.ndim > 3 or source.dtype == result.dtype or source.numel() < 2:
        return None
    if source.is_floating_point() and not (source == source.round()).all():
        return None
    values = source.unique()
    rounded = values.to(result.dtype)
    if not rounded.isfinite().all():
        return None
    kept, changed = len(rounded.unique()), int((rounded.double() != values.double()).sum())
    if kept > 0.95 * len(values) and (source.is_floating_point() or changed < 0.25 * len(values)):
        return None
    cause = (
        f"{NAMES[result.dtype]} holds whole numbers exactly only up to {exact_up_to:.0f}. "
        "This cast "
        f"rounds {changed} of {len(values)} distinct integers onto a neighbour, and leaves {kept} "
        "distinct. As positions, time steps or ids they can no longer be told apart."
    )
    return call.fault("merged_integers", cause, phase="forward")


class Underflow:
    """Gradients that fp16 rounds to zero, where that costs weights their gradient."""

    def __init__(self, ledger: Ledger) -> None:
        self.ledger = ledger
        self.first: Fault | None = None  # from an earlier step, and waiting to be seen again
        self._forget()

    def _forget(self) -> None:
        self._suspect: Fault | None = None
        self._lost = self._largest = self._largest_cast = 0.0

    def see(self, call: Call, peak: float) -> None:
        """`call` is in backward, and gave fp16."""
        self._largest = max(self._largest, peak)
        if call.name == "_to_copy":  # where a gradient enters fp16
            self._largest_cast = max(self._largest_cast, peak)
        if peak >= _NEARLY_LOST or (wide := call.replay()) is None:
            return
        exact = wide.double()
        error, lost = (
            ((call.results[0] - exact).norm() / exact.norm()).item(),
            exact.abs().max().item(),
        )
        if error > 0.25 and lost > 1000 * self._lost:
            cause = (
                f"The gradient here is at most {lost:.1e} in fp32, and fp16 underflows below "
                f"6e-08: {error:.0%} of it is lost. The loss scale is missing or too low."
            )
            self._suspect, self._lost = call.fault("gradient_underflow", cause), lost

    def judge(self, weights: list[Tensor]) -> None:
        """At the end of an audited step. A saturated or side branch may underflow without harm."""
        suspect, everywhere = self._suspect, self._lost > 0 and self._largest_cast < _NEARLY_LOST
        room = 65504 / (self._largest or 1e-30)
        curable = room > 256 and self._lost * room > 2.0**-14  # by a higher loss scale
        self._forget()
        gradients = [w.grad for w in weights if w.ndim > 1 and readable(w.grad)]
        if not (suspect and curable and (everywhere or any(not g.any() for g in gradients))):
            self.first = None
        elif self.first is None:
            self.first = suspect
        else:
            self.ledger.add(self.first, "the weights' gradients")
            self.first = None


class WeightCache:
    """Autocast's 16-bit copies of the weights, and whether one is used after it has gone stale."""

    def __init__(self, ledger: Ledger) -> None:
        self.ledger = ledger
        self.block: Site | None = None  # the outermost open `with torch.autocast`
        self.stale: WeakKeyDictionary[UntypedStorage, bool] = WeakKeyDictionary()
        self._copies: WeakKeyDictionary[UntypedStorage, int] = WeakKeyDictionary()

    def cast(self, weight: nn.Parameter, copy: Tensor) -> None:
        if weight.requires_grad and private.autocast_depth():
            self._copies[copy.untyped_storage()] = id(weight)
            if not torch.is_grad_enabled():
                self.stale[copy.untyped_storage()] = False

    def updated(self, weights: list[Tensor]) -> None:
        if self._copies:
            changed = set(map(id, weights))
            self.stale.update({s: True for s, weight in self._copies.items() if weight in changed})

    def used(self, args: tuple[Any, ...], site: Site) -> None:
        for tensor in filter(readable, args):
            outdated = self.stale.get(tensor.untyped_storage())
            if outdated:
                what = (
                    "from before the last update, so the forward pass never sees what was learned"
                )
            elif outdated is False and torch.is_grad_enabled() and not tensor.requires_grad:
                what = "that was made under no_grad, so the weight gets no gradient"
            else:
                continue
            cause = (
                "Autocast caches its 16-bit copies of the weights until the outermost autocast "
                f"block ends. Line {site.line} uses a stale cached copy {what}."
            )
            place = (self.block or site)._replace(module=None)
            self.ledger.add(Fault("stale_weight_cache", self.ledger.step, "loop", place, cause))
