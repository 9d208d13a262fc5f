"""Checks of what an optimizer's step does to the weights and to its own state."""

import math
from collections.abc import Iterable

import torch
from torch import Tensor
from torch.optim import LBFGS, Optimizer

from ampteach.diagnose.ledger import Fault
from ampteach.diagnose.sites import Site
from ampteach.diagnose.tensors import HALF, NAMES, describe, readable, sizes

_SAMPLE = 2048


def weights_of(optimizer: Optimizer) -> list[Tensor]:
    return [p for group in optimizer.param_groups for p in group["params"] if readable(p)]


def state_of(optimizer: Optimizer) -> list[Tensor]:
    states = (state for state in optimizer.state.values() if isinstance(state, dict))
    return [v for state in states for k, v in state.items() if k != "step" and readable(v)]


def all_finite(tensors: Iterable[Tensor]) -> bool:
    return all(map(math.isfinite, sizes(list(tensors))))


def optimizer_fault(optimizer: Optimizer, step: int, site: Site) -> Fault:
    """Finite gradients went in, and something non-finite came out."""
    weights, name = weights_of(optimizer), type(optimizer).__name__
    bad = next((t for t in (*weights, *state_of(optimizer)) if not all_finite([t])), weights[0])
    eps = optimizer.param_groups[0].get("eps")
    cause = (
        f"The gradients were finite, and {name}'s step made the weights or its state non-finite."
    )
    fix = lesson = None
    if isinstance(optimizer, LBFGS):
        cause += " It jumped to where the loss is not finite; a line search would check first."
        fix = 'torch.optim.LBFGS(model.parameters(), line_search_fn="strong_wolfe")'
        lesson = "06_syncbn_ddp"
    elif isinstance(eps, float | int) and bad.new_tensor(eps) == 0:
        cause += (
            f" In {NAMES[bad.dtype]} its eps of {eps:g} is 0, as is the square of a small "
            "gradient, so the update divides by zero."
        )
        fix = None if eps else f"torch.optim.{name}(model.parameters(), eps=1e-8)"
    elif bad.dtype in HALF:
        cause += (
            f" They are {NAMES[bad.dtype]}, in which a squared gradient or an update overflows."
        )
    else:
        cause += " Look at the learning rate, its schedule and the size of the gradients."
        fix = "torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)  # and check the lr"
    return Fault(
        "optimizer_nan",
        step,
        "optimizer",
        site,
        cause,
        f"{name}.step",
        [describe(bad)],
        fix,
        lesson,
    )


class Swallowing:
    """Whether 16-bit weights stay where they are although their gradients are not zero."""

    def __init__(self) -> None:
        self._before: list[tuple[Tensor, Tensor, Tensor]] = []
        self._stuck_since: int | None = None
        self.audits = 0

    def before_step(self, optimizer: Optimizer) -> None:
        groups = (group for group in optimizer.param_groups if group.get("lr", 1) > 0)
        self._before = [
            (p, _sample(p).clone(), _sample(p.grad) != 0)
            for group in groups
            for p in group["params"]
            if p.dtype in HALF and readable(p) and readable(p.grad)
        ]

    def after_step(self, step: int, site: Site, names: dict[int, str]) -> Fault | None:
        before, self._before = self._before, []
        counts = [
            (int((pushed & (_sample(p) == old)).sum()), int(pushed.sum()), p)
            for p, old, pushed in before
        ]
        shares = [(stuck / pushed, p) for stuck, pushed, p in counts if pushed >= 8]
        share, weight = max(shares, key=lambda pair: pair[0], default=(0, None))
        if weight is None or share < 0.9:
            self.audits = 0
            return None
        self.audits += 1
        if self.audits == 1:
            self._stuck_since = step
        if self.audits < 8:
            return None
        self.audits, dtype, name = 0, weight.dtype, names.get(id(weight), "a weight")
        cause = (
            f"On 8 updates in a row, {share:.0%} of the entries of {name} "
            f"that had a gradient did not move. They are {NAMES[dtype]}, which rounds away "
            "any update "
            f"below about {torch.finfo(dtype).eps / 2:.1e} times the weight."
        )
        return Fault(
            "swallowed_update",
            self._stuck_since or 0,
            "optimizer",
            site,
            cause,
            operands=[describe(weight)],
        )


def _sample(tensor: Tensor) -> Tensor:
    return tensor.reshape(-1)[:: max(1, tensor.numel() // _SAMPLE)]
