"""Checks of how the loop uses its GradScaler."""

import math
import weakref
from dataclasses import dataclass

from torch import Tensor
from torch.amp import GradScaler
from torch.optim import Optimizer

from ampteach.diagnose.ledger import Fault, Ledger
from ampteach.diagnose.sites import Site
from ampteach.diagnose.state import weights_of
from ampteach.diagnose.tensors import readable, sizes
from ampteach.diagnose.tracer import Tracer

COLLAPSED, _LONGEST_SEARCH = 2.0**-10, 30


def gradients_of(optimizer: Optimizer) -> list[Tensor]:
    return [p.grad for p in weights_of(optimizer) if readable(p.grad)]


@dataclass
class _History:
    """Of the scalers that have stepped one optimizer."""

    scaler: GradScaler
    steps: int = 0
    replaced: int = 0
    first_replaced: int = 0
    skips_in_a_row: int = 0
    scale_before_skips: float = 0.0


class Scaling:
    def __init__(self, ledger: Ledger, tracer: Tracer) -> None:
        self.ledger, self.tracer = ledger, tracer
        self.built_at: weakref.WeakKeyDictionary[GradScaler, Site] = weakref.WeakKeyDictionary()
        self._histories: weakref.WeakKeyDictionary[Optimizer, _History] = (
            weakref.WeakKeyDictionary()
        )
        # By the id of a gradient. Weak references tell it from a new one at the same address.
        self._unscaled: dict[int, weakref.ref[Tensor]] = {}
        self._scaled: dict[int, tuple[weakref.ref[Tensor], float]] = {}  # and its norm

    def _add(self, kind: str, site: Site, cause: str, step: int | None = None) -> None:
        step = self.ledger.step if step is None else step
        self.ledger.add(Fault(kind, step, "loop", site._replace(module=None), cause))

    def before_backward(self) -> None:
        """Forget the unscaled gradients that have been dropped or zeroed since."""
        alive = [g for ref in self._unscaled.values() if (g := ref()) is not None]
        kept = (g for g, size in zip(alive, sizes(alive), strict=True) if size)
        self._unscaled, self._scaled = {id(g): weakref.ref(g) for g in kept}, {}

    def after_scaled_backward(self, gradients: list[Tensor]) -> None:
        for g, size in zip(gradients, sizes(gradients), strict=True):
            self._scaled[id(g)] = weakref.ref(g), size
        self.tracer.followed.update(g.data_ptr() for g in gradients)

    def _shrinkage(self, gradients: list[Tensor]) -> float | None:
        """By what factor these have shrunk since a scaled backward pass, if that was measured."""
        known = [(g, s) for g in gradients if (s := self._scaled.pop(id(g), None)) and s[0]() is g]
        before = math.hypot(*(s[1] for _, s in known))
        after = math.hypot(*sizes([g for g, _ in known]))
        return before / after if 0 < after < math.inf and math.isfinite(before) else None

    def before_unscale(self, scaler: GradScaler, optimizer: Optimizer, site: Site) -> None:
        gradients = gradients_of(optimizer)
        if any(id(g) in self._unscaled and self._unscaled[id(g)]() is g for g in gradients):
            cause = (
                "These gradients are divided by the loss scale a second time. Either two "
                "optimizers share them, or they were unscaled and then not zeroed."
            )
            self._add("unscaled_twice", site, cause)
        elif (factor := self._shrinkage(gradients)) and factor > 20:
            writers = (self.tracer.writers.get(g.data_ptr()) for g in gradients)
            site, scale = next(filter(None, writers), site), scaler.get_scale()
            if math.isclose(factor, scale, rel_tol=1e-4):
                cause = "The gradients are divided by the loss scale here, and again by the scaler."
                self._add("unscaled_twice", site, cause)
            # Dividing by a count, of accumulated batches or of ranks, is no clipping.
            elif scale > 20 and not (
                factor < 5000 and math.isclose(factor, round(factor), rel_tol=1e-6)
            ):
                cause = (
                    f"The gradients are clipped before scaler.unscale_, while they are still "
                    f"{scale:g} times too large. That shrinks them {factor:.3g}-fold, and "
                    "learning stalls."
                )
                self._add("clipped_before_unscale", site, cause)
        self._unscaled.update({id(g): weakref.ref(g) for g in gradients})

    def before_plain_step(self, optimizer: Optimizer, site: Site) -> None:
        if (factor := self._shrinkage(gradients_of(optimizer))) and math.isclose(factor, 1):
            cause = (
                "The loss was scaled, but optimizer.step() applies the gradients without unscaling."
            )
            self._add("never_unscaled", site, cause)

    def before_step(self, scaler: GradScaler, optimizer: Optimizer, site: Site) -> None:
        history = self._histories.setdefault(optimizer, _History(scaler))
        if history.scaler is not scaler:
            old, new = history.scaler.get_scale(), scaler.get_scale()
            # A new scaler that carries on from the old one's state, as on resuming, is no fault.
            if scaler in self.built_at and (
                old != new
                or (history.steps == 1 and scaler.state_dict() != history.scaler.state_dict())
            ):
                history.first_replaced = (
                    history.first_replaced if history.replaced else self.ledger.step - history.steps
                )
                history.replaced += 1
            if history.replaced >= 2:
                cause = (
                    f"A new GradScaler is constructed inside the loop, so it forgets "
                    f"every back-off and starts from {new:g} again. "
                    "Whenever that scale overflows, the step is skipped."
                )
                self._add(
                    "scaler_rebuilt", self.built_at.get(scaler, site), cause, history.first_replaced
                )
            history.scaler, history.steps = scaler, 0
        history.steps += 1

    def after_step(self, optimizer: Optimizer, skipped: bool, site: Site) -> bool:
        """Returns whether a lower scale has been shown not to help."""
        history = self._histories[optimizer]
        history.skips_in_a_row = history.skips_in_a_row + 1 if skipped else 0
        if not skipped or history.replaced:
            return False
        scale = history.scaler.get_scale()
        if history.skips_in_a_row == 1:
            history.scale_before_skips = scale
        stuck = history.skips_in_a_row >= _LONGEST_SEARCH and scale > history.scale_before_skips / 2
        if collapsed := scale < COLLAPSED:
            cause = (
                f"The loss scale has collapsed to {scale:.2g}, and steps are still skipped: the "
                "gradients are non-finite at any scale, so the scale is not the cause."
            )
            self._add("scale_collapse", site, cause)
        elif stuck:
            cause = (
                f"{history.skips_in_a_row} steps in a row were skipped, and the scale is still "
                f"{scale:g}: something keeps the scaler from backing off."
            )
            fix = "scaler.update()  # with no argument, and the default backoff_factor"
            self.ledger.add(Fault("scale_collapse", self.ledger.step, "loop", site, cause, fix=fix))
        return collapsed
