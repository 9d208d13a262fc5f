"""Checks, once a step, of what training keeps: weights, optimizer state and buffers."""

import math
from collections import deque
from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import LBFGS, Optimizer

from ampteach.diagnose.ledger import Fault, Ledger
from ampteach.diagnose.sites import Site
from ampteach.diagnose.tensors import HALF, NAMES, describe, readable, sizes
from ampteach.diagnose.tracer import Tracer

_JUMP = 100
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


class Divergence:
    """Whether updates that were themselves finite have blown the loss or the weights up."""

    def __init__(self) -> None:
        self._starts: dict[Site, list[float]] = {}  # the first losses of each backward() line
        self._losses = (0.0, 0.0)  # at the start, and now
        self._steps_high = 0
        self._norms: deque[list[float]] = deque(maxlen=6)
        self._began_at_zero: set[int] = set()
        self._update: Fault | None = None  # the last one before the loss rose

    def see_loss(self, site: Site, loss: float) -> None:
        start = self._starts.setdefault(site, [])
        if not start or (len(start) < 5 and abs(loss) < 10 * max(start)):
            start.append(abs(loss))
        self._losses = max(*start, 0.1), abs(loss)
        self._steps_high = self._steps_high + 1 if self._rise > 1000 < abs(loss) else 0

    @property
    def _rise(self) -> float:
        return self._losses[1] / (self._losses[0] or 1)

    def see_weights(self, norms: list[float], step: int, site: Site, name: str) -> None:
        if not self._norms or len(norms) != len(self._norms[0]):
            self._norms.clear()
            self._began_at_zero = {i for i, norm in enumerate(norms) if norm < 1e-3}
        self._norms.append(norms)
        if self._update is None or self._rise < 10:
            self._update = Fault("divergence", step, "optimizer", site, "", f"{name}.step")

    def _growth(self) -> float:
        if len(self._norms) < 2:
            return 1
        pairs = enumerate(zip(self._norms[0], self._norms[-1], strict=True))
        return max((b / a for i, (a, b) in pairs if a and i not in self._began_at_zero), default=1)

    def verdict(self, overflowed: bool) -> Fault | None:
        """Less evidence is needed once something has overflowed."""
        rose = self._rise > 10
        if self._update is None or not (rose or overflowed):
            return None
        grew = (growth := self._growth()) > 3
        if not ((rose or grew) if overflowed else (grew or self._steps_high >= 3)):
            return None
        evidence = [
            f"the loss rose from {self._losses[0]:.3g} to {self._losses[1]:.3g} in size"
        ] * rose
        evidence += [f"a weight matrix grew {growth:.3g} times within five updates"] * grew
        cause = (
            f"The updates overshoot: {', and '.join(evidence)}. Their gradients were finite, so "
            "expect the same in fp32. The learning rate is too high for this loss, or a term of "
            "the loss has no bound."
        )
        return replace(self._update, cause=cause)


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
        self.audits, dtype = 0, weight.dtype
        cause = (
            f"On 8 updates in a row, {share:.0%} of the entries of {names.get(id(weight), 'a weight')} "
            f"that had a gradient did not move. They are {NAMES[dtype]}, which rounds away any update "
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


class Buffers:
    """Buffers that turn non-finite, or jump. An inf that was there from the start is a mask."""

    def __init__(self, ledger: Ledger, tracer: Tracer) -> None:
        self.ledger, self.tracer = ledger, tracer
        self.spoiled: set[str] = set()
        self._largest: dict[tuple[int, str], tuple[float, int]] = {}  # and on how many steps seen
        self._usual: dict[tuple[int, str], float] = {}  # of those that have jumped

    def _all(self) -> Iterator[tuple[nn.Module, str, str, Tensor]]:
        for module, name in list(self.tracer.locator.names.items()):
            for key, buffer in vars(module)["_buffers"].items():
                if readable(buffer):
                    yield module, name, key, buffer

    def check(self) -> list[int]:
        """Returns the buffers' addresses."""
        found, self.spoiled = list(self._all()), set()
        for (module, name, key, buffer), size in zip(
            found, sizes([f[3] for f in found]), strict=True
        ):
            identity: Any = id(module), key
            largest, seen = self._largest.get(identity, (size, 0))
            statistic = key.startswith("running_")
            if not statistic and not math.isfinite(largest):
                self._largest[identity] = size, 0
                continue
            placeholder = math.isclose(largest**2, buffer.numel(), rel_tol=1e-4)  # all ones
            settled = not placeholder if key == "running_var" else seen > 3 and not statistic
            label = f"{name}.{key}".lstrip(".")
            if not math.isfinite(size):
                self.spoiled.add(label)
                if math.isfinite(largest) or not seen:
                    self._report(
                        name, buffer, f"{label} is non-finite" + " from the start" * (not seen)
                    )
            elif settled and module.training and size > _JUMP * largest > 0:
                self._usual[identity] = largest
                self._report(
                    name,
                    buffer,
                    f"{label} jumped {size / largest:.2g}-fold in one step, on an outlier",
                )
            if size > 3 * self._usual.get(identity, math.inf):
                self.spoiled.add(label)
            # The memory of the largest size fades, as the buffer's own memory of a batch does.
            self._largest[identity] = (
                max(size, 0.9 * largest) if seen and math.isfinite(largest) else size,
                seen + 1,
            )
        return [buffer.data_ptr() for *_, buffer in found]

    def _report(self, module: str, buffer: Tensor, what: str) -> None:
        if self.ledger.wrecked:
            return
        if origin := self.tracer.taint.origin([buffer]):
            self.ledger.add(origin, "a buffer")
        site = self.tracer.writers.get(buffer.data_ptr()) or self.tracer.last_in_module.get(module)
        cause = (
            f"{what}. Buffers are written in the forward pass, so a skipped step does not protect "
            "them. Training may look well, while eval mode, which reads them, does not."
        )
        if buffer.dtype == torch.float16:
            cause += (
                " This one is fp16, where a variance overflows easily: use autocast, not .half()."
            )
        place = (site or self.tracer.locator.here())._replace(module=module)
        self.ledger.add(
            Fault(
                "poisoned_buffer",
                self.ledger.step,
                "forward",
                place,
                cause,
                operands=[describe(buffer)],
            )
        )
