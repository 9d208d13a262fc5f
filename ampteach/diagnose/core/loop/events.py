"""The facts that a watch hands to its checks.

A loop event reaches `at_once` handlers while it happens, and `when_read` handlers once its readings
are on the host. Unless the watch is tracing, that is later, and the fields marked `_LIVE` are empty
by then, so that no tensor or model is kept.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field, fields, replace
from functools import cache
from itertools import islice
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.amp import GradScaler

from ampteach.diagnose.core import tensors
from ampteach.diagnose.core.calls import Call
from ampteach.diagnose.core.faults import Fault, Moment
from ampteach.diagnose.core.loop.optimizers import OptimizerRecord
from ampteach.diagnose.core.loop.readings import Readings
from ampteach.diagnose.core.operators import Operator
from ampteach.diagnose.core.sites import Site

_LIVE = {"live": True}
_GONE: Any = None


@dataclass(frozen=True, kw_only=True)
class Event:
    when: Moment = field(default_factory=Moment)
    site: Site = field(default_factory=Site)
    sampled: bool = False  # whether this step gets the slower checks
    readings: Readings = field(default_factory=Readings)

    def for_later(self) -> Self:
        kind: type = type(self)
        emptied = _emptied_fields(kind)
        return replace(self, **emptied) if emptied else self

    def fault(self, kind: str, cause: str = "", phase: str = "loop", **more: Any) -> Fault:
        """A fault of this moment and this line of the loop, outside any module."""
        return Fault(kind, self.when, phase, self.site._replace(module=None), cause, **more)


@cache
def _emptied_fields(kind: type) -> dict[str, Any]:
    return {f.name: f.default for f in fields(kind) if f.metadata.get("live")}


@dataclass(frozen=True, kw_only=True)
class ModelFound(Event):
    """A model was given to the watch, or is about to run for the first time."""

    model: nn.Module = field(default=_GONE, metadata=_LIVE)


@dataclass(frozen=True, kw_only=True)
class Forward(Event):
    """The loop calls a model. The random state is still the one that the call will use.

    Reading "model weights", on a model's first call: the norms of `run.named_weights()`, whose
    names are in `about`.
    """

    model: nn.Module = field(default=_GONE, metadata=_LIVE)
    args: tuple[Any, ...] = field(default=(), metadata=_LIVE)
    kwargs: Mapping[str, Any] = field(default=_GONE, metadata=_LIVE)
    autocast: Mapping[str, torch.dtype] = field(default_factory=dict)  # by device type, if on
    grad_enabled: bool = True
    training: bool = True
    validation: bool = False  # without gradients, or in eval mode in a loop that trains otherwise


@dataclass(frozen=True, kw_only=True)
class LossCall(Event):
    """The loop calls a loss module that is no part of a model, such as `nn.CrossEntropyLoss`."""

    args: tuple[Any, ...] = field(default=(), metadata=_LIVE)


@dataclass(frozen=True, kw_only=True)
class LayerCall(Event):
    """A module with trainable weights of its own runs for the first time in a training pass."""

    module: nn.Module = field(default=_GONE, metadata=_LIVE)
    grad_enabled: bool = True


@dataclass(frozen=True, kw_only=True)
class Output(Event):
    """A model has returned. Reading "outputs": each tensor's largest entry, with its sign."""

    tensors: tuple[Tensor, ...] = field(default=(), metadata=_LIVE)
    grad_enabled: bool = True
    training: bool = True
    validation: bool = False  # without gradients, or in eval mode in a loop that trains otherwise


@dataclass(frozen=True, kw_only=True)
class AutocastEntered(Event):
    """An autocast block has been opened that is inside no other. Only while tracing."""


@dataclass(frozen=True, kw_only=True)
class Backward(Event):
    """`backward()` is about to run.

    Readings: "losses", as scaled: the value of a single one, or else their norms;
    "scale", if a scaler has scaled them; and
    the first time "model weights", as for `Forward`.
    """

    losses: tuple[Tensor, ...] = field(default=(), metadata=_LIVE)
    seeded: bool = False  # whether the loop gives the losses' own gradients
    seeds: tuple[Tensor, ...] = field(default=(), metadata=_LIVE)  # those gradients
    probing: bool = False  # a scaled gradient was taken in this step, and may be part of the loss
    single: bool = True  # one loss with one entry
    trial: bool = False  # a closure's second or later evaluation, which a line search may reject

    @property
    def loss(self) -> float:
        """Without the scaler's factor. Of several losses, their norm. NaN at a scale of 0."""
        losses, (scale,) = self.readings["losses"], self.readings["scale"] or [1.0]
        return (losses[0] if self.single else math.hypot(*losses)) / scale if scale else math.nan


@dataclass(frozen=True, kw_only=True)
class BackwardDone(Event):
    """On a sampled or a traced step with a scaler, `gradients` are those that it has written.

    Reading "raw gradients", on a sampled step and after a suspicious one: all gradients' norms.
    """

    gradients: tuple[Tensor, ...] = field(default=(), metadata=_LIVE)


@dataclass(frozen=True, kw_only=True)
class Scaled(Event):
    """`scaler.scale` has turned `given` into `results`. Only while tracing."""

    scaler: GradScaler
    given: tuple[Tensor, ...] = field(default=(), metadata=_LIVE)
    results: tuple[Tensor, ...] = field(default=(), metadata=_LIVE)


@dataclass(frozen=True, kw_only=True)
class Differentiated(Event):
    """`torch.autograd.grad` has returned the gradients of `given`. Only while tracing."""

    seeds: tuple[Tensor, ...] = field(default=(), metadata=_LIVE)  # its `grad_outputs`
    given: tuple[Tensor, ...] = field(default=(), metadata=_LIVE)
    results: tuple[Tensor, ...] = field(default=(), metadata=_LIVE)


@dataclass(frozen=True, kw_only=True)
class ScalerBuilt(Event):
    scaler: GradScaler
    loaded: bool = False  # it was built earlier, and is now given a saved state


@dataclass(frozen=True, kw_only=True)
class ScaleRead(Event):
    """The loop calls `scaler.get_scale()`."""

    scaler: GradScaler


@dataclass(frozen=True, kw_only=True)
class ScheduleStep(Event):
    """A learning rate scheduler is stepped, in a loop that has a scaler."""

    optimizer: OptimizerRecord


@dataclass(frozen=True, kw_only=True)
class _WithGradients(Event):
    optimizer: OptimizerRecord

    @property
    def shrinkage(self) -> float | None:
        """By what factor the gradients have shrunk since a scaled backward pass, if measured."""
        before, after = (math.hypot(*self.readings[name]) for name in ("after backward", "now"))
        return before / after if 0 < after < math.inf and math.isfinite(before) else None

    @property
    def unchanged(self) -> bool:
        """Whether each one's norm is as that pass has left it, and at least one is finite."""
        pairs = zip(self.readings["after backward"], self.readings["now"], strict=True)
        finite = [(a, b) for a, b in pairs if math.isfinite(a) or math.isfinite(b)]
        return any(a for a, _ in finite) and all(
            math.isclose(a, b, rel_tol=1e-5) for a, b in finite
        )


@dataclass(frozen=True, kw_only=True)
class Unscale(_WithGradients):
    """The gradients are about to be divided by the loss scale, by a scaler or a fused optimizer.

    Readings: "scale"; "leftovers", for each gradient that has been unscaled before, its norm at
    the start of each backward pass since, with the number of those passes in `about`; and on a
    sampled step "after backward" and "now", the norms of the same gradients at both times.
    """

    scaler: GradScaler
    writer: Site | None = None  # the first line that has changed a gradient since backward

    @property
    def leftovers(self) -> list[tuple[Tensor | None, list[float]]]:
        """The gradients that have been unscaled before, and never been zero since.

        Each comes, unless it has been freed, with its norms before the backward passes since.
        """
        norms, about = iter(self.readings["leftovers"]), self.readings.about
        rows = zip(about.get("leftover gradients", ()), about.get("leftovers", ()), strict=True)
        histories = [(gradient(), list(islice(norms, count))) for gradient, count in rows]
        return [(gradient, history) for gradient, history in histories if 0 not in history]


@dataclass(frozen=True, kw_only=True)
class ScalerStep(Event):
    """`scaler.step(optimizer)` is called."""

    optimizer: OptimizerRecord
    scaler: GradScaler


@dataclass(frozen=True, kw_only=True)
class Update(_WithGradients):
    """The optimizer has its gradients, and is about to change the weights.

    Readings: "weights", their norms, before its first update. Without a scaler: "gradients", their
    norms; and on a sampled step after a scaled backward pass "scale", "after backward" and "now".
    With a scaler, while the scale is being followed: "scale".
    """

    scaler: GradScaler | None = None
    after_scaler: bool = False  # a scaler has stepped it already since the last backward pass


@dataclass(frozen=True, kw_only=True)
class StepEnd(Event):
    """An update has been applied or skipped.

    Readings: "weights", their norms; "rates", each group's learning rate; with a scaler "scale" and
    "skipped", not all 0 if so; and on a sampled step "state", the norms of the optimizer's tensors.
    """

    optimizer: OptimizerRecord
    scaler: GradScaler | None = None

    @property
    def skipped(self) -> bool:
        return any(self.readings["skipped"])

    @property
    def rate(self) -> float | None:
        """The highest learning rate, if the optimizer has any."""
        return max(self.readings["rates"], default=None)

    @property
    def ruined(self) -> list[int]:
        """The positions, in `optimizer.weights()`, of those that have become non-finite."""
        norms = self.readings["weights"]
        if tensors.all_finite(norms):
            return []
        bad = (position for position, norm in enumerate(norms) if not math.isfinite(norm))
        return [position for position in bad if position not in self.optimizer.never_finite]


@dataclass(frozen=True, kw_only=True)
class Recovered(Event):
    """Ruined weights are finite again, as after a rollback."""


@dataclass(frozen=True, kw_only=True)
class NonFiniteRead(Event):
    """The loop has taken a NaN or an inf out of a tensor with `.item()`. Only while tracing."""

    tensor: Tensor = field(default=_GONE, metadata=_LIVE)


@dataclass(frozen=True, kw_only=True)
class OperatorFailed(Event):
    """An operator has raised while tracing, or a scaler has at any time."""

    name: str
    error: Exception = field(default=_GONE, metadata=_LIVE)
    args: tuple[Any, ...] = field(default=(), metadata=_LIVE)


@dataclass(frozen=True, kw_only=True)
class End(Event):
    """The watched block is left."""

    error: BaseException | None = field(default=_GONE, metadata=_LIVE)


@dataclass(frozen=True, slots=True)
class Operation:
    """One operator's call, with the largest magnitude of its first result, which may be NaN.

    On a GPU it comes late. Ask `call.gone(tensor)` before reading an operand or a result.
    """

    call: Call
    peak: float


@dataclass(frozen=True, slots=True)
class Overwrite:
    """On a sampled step, for `at_once`: an operator is about to write to one of its operands."""

    operator: Operator
    args: tuple[Any, ...]
    kwargs: dict[str, Any]


@dataclass(frozen=True, slots=True)
class Computed:
    """On a sampled step, for `at_once`: an operator has just run, in forward or in backward.

    Outside backward its result may also be of whole numbers or booleans; then `results` is empty.
    """

    call: Call
