"""Measure what each loss asks of the weights, and hold one loss to a share of another."""

import itertools
import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

import torch
import torch.distributed as dist
from torch import Tensor

# Scales are tried from the top, as by GradScaler. These are exponents of 2.
_FIRST_SCALE, _BACK_OFF = 16, 8
_SMALL_LOSS, _HIGHEST_SCALE = 10, 24  # a small loss starts higher, scaled to about 2**10
_LOWEST_LOSS = -32  # a gradient that overflows with the loss scaled down to this is not finite
_PIECE = 2**22
_UNDER_FSDP = (
    "FSDP reduces and frees gradients itself, so one loss's cannot be taken alone; measure on a "
    "copy of the model that is not sharded, or use DDP"
)
_HIDING_NODES = {
    "CheckpointFunctionBackward": "reentrant checkpointing hides weights from "
    "torch.autograd.grad; pass use_reentrant=False to checkpoint",
    "RegisterPostBackwardFunctionBackward": _UNDER_FSDP,
}


@dataclass(frozen=True)
class LossGradients:
    """Unscaled gradient norms by loss, and the cosine for each pair of losses, in either order.

    A gradient that is non-finite at every scale has the norm NaN, never 0.
    """

    norms: dict[str, float]
    cosines: dict[tuple[str, str], float]


def measure_loss_gradients(
    losses: Mapping[str, Tensor],
    parameters: Iterable[Tensor],
    group: "dist.ProcessGroup | None" = None,
) -> LossGradients:
    """Back-propagate each loss alone. Call it with unscaled losses, before `backward()`.

    It touches neither the parameters' `.grad` nor your scaler, and keeps the graph. Each loss gets
    a scale of its own, lowered until its fp16 gradients fit, because the scaler's suits only their
    sum. Costs one backward pass a loss, and more after an overflow.

    It measures this rank's losses. With a `group`, such as `dist.group.WORLD`, it measures the mean
    over those ranks, which is what DDP applies; every one of them must then make the call.
    """
    trained = [parameter for parameter in parameters if parameter.requires_grad]
    if not trained:
        raise ValueError("parameters holds no tensor that requires a gradient")
    for name, loss in losses.items():
        if loss.numel() != 1:
            raise ValueError(f"loss {name!r} must be one number, got shape {tuple(loss.shape)}")
    _check_measurable(list(losses.values()), trained, alone=group is None)
    gradients = {name: _gradient(loss, trained, group) for name, loss in losses.items()}
    norms = {name: _dot(gradient, gradient).sqrt() for name, gradient in gradients.items()}
    cosines = {}
    for a, b in itertools.combinations(gradients, 2):
        cosine = _dot(gradients[a], gradients[b]) / (norms[a] * norms[b])
        cosines[a, b] = cosines[b, a] = cosine.item()
    return LossGradients({name: norm.item() for name, norm in norms.items()}, cosines)


def balance_losses(
    main: Tensor,
    extra: Tensor,
    parameters: Iterable[Tensor],
    ratio: float = 0.1,
    group: "dist.ProcessGroup | None" = None,
) -> Tensor:
    """`main + w * extra`, with w at most 1 and such that extra's gradient norm is at most `ratio`
    times main's. Pass the result to `scaler.scale` as usual.

    If either gradient is non-finite the result is NaN, and GradScaler skips the step: dropping
    the extra loss in silence would look like a cure.

    On several ranks, `w` is the same on all, and comes from their mean gradients. So every rank of
    `group`, by default all, must make the call.
    """
    if not 0 < ratio < math.inf:
        raise ValueError(f"ratio must be finite and above 0, got {ratio}")
    if group is None and dist.is_available() and dist.is_initialized():
        group = dist.group.WORLD
    norms = measure_loss_gradients({"main": main, "extra": extra}, parameters, group).norms
    allowed = ratio * norms["main"]
    weight = 1.0 if norms["extra"] <= allowed else allowed / (norms["extra"] or math.nan)
    return main.float() + weight * extra.float()


def _check_measurable(losses: list[Tensor], parameters: list[Tensor], alone: bool) -> None:
    """Refuse the graphs for which `torch.autograd.grad` would say 0 in error."""
    if not torch.is_grad_enabled() or (alone and not any(loss.requires_grad for loss in losses)):
        raise ValueError(
            "the losses have no gradient to measure; call this outside no_grad and inference mode, "
            "on losses that are not detached"
        )
    if any(hasattr(parameter, "placements") for parameter in parameters):
        raise ValueError(_UNDER_FSDP)
    nodes = {loss.grad_fn for loss in losses if loss.grad_fn is not None}
    waiting = list(nodes)
    while waiting:
        node = waiting.pop()
        if node.name() in _HIDING_NODES:
            raise ValueError(_HIDING_NODES[node.name()])
        for earlier, _ in node.next_functions:
            if earlier is not None and earlier not in nodes:
                nodes.add(earlier)
                waiting.append(earlier)
    leaves = {id(getattr(node, "variable", None)) for node in nodes} | set(map(id, losses))
    reached = any(id(tensor) in leaves or tensor.grad_fn in nodes for tensor in parameters)
    if alone and nodes and not reached:  # among ranks, the others may reach them
        raise ValueError("no loss depends on these parameters; are they another model's?")


def _gradient(loss: Tensor, parameters: list[Tensor], group: "dist.ProcessGroup | None") -> Tensor:
    """The loss's gradient as one fp32 vector. All ranks try the same scales, and stop together."""
    size = sum(p.numel() * (2 if p.is_complex() else 1) for p in parameters)
    flat = torch.zeros(size, dtype=torch.float32, device=parameters[0].device)
    value = _mean_over_ranks(loss.detach().abs().to(flat, copy=True), group).item()
    magnitude = math.frexp(value)[1]
    first = min(max(_SMALL_LOSS - magnitude, _FIRST_SCALE), _HIGHEST_SCALE)
    last = _LOWEST_LOSS - min(max(magnitude, 0), 90)  # 2**last must not be 0 in fp32
    for exponent in range(first, last, -_BACK_OFF) if math.isfinite(value) else ():
        scale = 2.0**exponent
        flat.zero_()
        if loss.requires_grad:
            parts = torch.autograd.grad(
                loss.float() * scale, parameters, retain_graph=True, materialize_grads=True
            )
            torch.cat([_as_real(part).flatten().to(flat) for part in parts], out=flat)
        if _mean_over_ranks(flat, group).isfinite().all():
            return flat.div_(scale)
    return flat.fill_(math.nan)


def _mean_over_ranks(values: Tensor, group: "dist.ProcessGroup | None") -> Tensor:
    if group is not None:
        dist.all_reduce(values.div_(dist.get_world_size(group)), group=group)
    return values


def _dot(a: Tensor, b: Tensor) -> Tensor:
    """In fp64, which no norm can overflow, and piece by piece, to need little memory."""
    pieces = zip(a.split(_PIECE), b.split(_PIECE), strict=True)
    return torch.stack([x.double().dot(y.double()) for x, y in pieces]).sum()


def _as_real(gradient: Tensor) -> Tensor:
    dense = gradient.to_dense()
    return torch.view_as_real(dense.resolve_conj()) if dense.is_complex() else dense
