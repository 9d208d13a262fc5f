"""AdamW for weights that are kept in bf16, without losing the steps that are too small to land.

A step works through *buckets* of weights. It copies a bucket's tensors into a few flat fp32
buffers, does AdamW's arithmetic there, and rounds the results back. So a small parameter costs no
kernels of its own, and the fp32 copies never add up to a model's worth.
"""

import functools
import math
import random
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch import Tensor

ROUNDINGS = ("kahan", "stochastic")
_DROPPED = 2**16  # a bf16 number is an fp32 number without its last 16 bits
_LARGEST_NAN = 0x7FFF0000  # that bf16 holds
_BUCKET_ON_CPU, _BUCKET_ON_GPU = 2**18, 2**23  # numbers: to fit the cache, and to fill the GPU

Pieces = list[Tensor]  # matching parts of a weight, its gradient and its state, in this order:
_WEIGHT, _GRADIENT, _MEAN, _SQUARE, _CARRY = range(5)


def stochastic_round(x: Tensor, generator: torch.Generator | None = None) -> Tensor:
    """Round fp32 to bf16, up or down at random, with odds that make the mean equal `x`."""
    if x.dtype != torch.float32:
        raise ValueError(f"x must be torch.float32, got {x.dtype}")
    x = x.detach()
    noise = torch.randint(
        _DROPPED, x.shape, generator=generator, dtype=torch.int32, device=x.device
    )
    return torch.where(x.isnan(), x, _round_in_place(x.clone(), noise)).bfloat16()


def _round_in_place(x: Tensor, noise: Tensor) -> Tensor:
    x.view(torch.int32).add_(noise).bitwise_and_(-_DROPPED)
    return x


def _with_safe_nans(x: Tensor) -> Tensor:
    """A GPU's NaN has all its bits set, and noise would carry them over to -0."""
    x.view(torch.int32).clamp_(max=_LARGEST_NAN)
    return x


class BF16AdamW(torch.optim.Optimizer):
    """AdamW whose weights and state are bf16. Parameters in fp32 get the ordinary update.

    With `rounding="kahan"`, what a weight could not absorb is carried to its next step, at 2 more
    bytes for each. With "stochastic", the new weight is rounded at random. Adam's two moments and
    the carry are always rounded at random, since bf16 would lose their small changes too.

    The random bits depend only on `seed`, the step and the parameter's place. So replicas under DDP
    stay equal, a resumed run continues exactly, and the global generator is left alone. It works
    under FSDP2, and continues from a checkpoint of `torch.optim.AdamW`.
    """

    def __init__(
        self,
        params: Iterable[Tensor] | Iterable[dict[str, Any]],
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0.01,
        *,
        rounding: str = "kahan",
        seed: int = 0,
    ) -> None:
        settings = {"lr": lr, "betas": betas, "eps": eps, "weight_decay": weight_decay}
        super().__init__(params, settings | {"rounding": rounding, "seed": seed})

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        super().add_param_group(param_group)
        try:
            _check(self.param_groups[-1])
        except ValueError:
            self.param_groups.pop()
            raise

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        for saved in state_dict["param_groups"]:
            _check_is_adamw(saved)
        own_groups = self.param_groups
        super().load_state_dict(state_dict)
        for group, own in zip(self.param_groups, own_groups, strict=True):
            group.setdefault("rounding", own["rounding"])
            group.setdefault("seed", own["seed"])

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        with torch.enable_grad():
            loss = None if closure is None else closure()
        for group in self.param_groups:  # before anything has changed
            _check_tensors(group["params"])
        for number, group in enumerate(self.param_groups):
            self._update_group(group, number)
        return loss

    @torch.no_grad()
    def _update_group(self, group: dict[str, Any], number: int) -> None:
        alike: dict[tuple[torch.device, torch.dtype, int], list[Pieces]] = defaultdict(list)
        for weight in group["params"]:
            if weight.grad is not None:
                step, state = self._advance(weight, group)
                tensors = [_local(tensor) for tensor in (weight, weight.grad, *state)]
                alike[weight.device, weight.dtype, step].append(tensors)
        for kind, ((device, _, step), weights) in enumerate(alike.items()):
            chance = random.Random(f"{group['seed']} {step} {number} {kind}")
            size = min(_bucket_size(device), sum(tensors[0].numel() for tensors in weights))
            room = torch.empty(len(weights[0]), size, dtype=torch.float32, device=device)
            count = torch.full((), step, dtype=torch.float32, device=device)
            for bucket in _buckets(weights, size):
                _update_bucket(bucket, room, group, count, chance)

    def _advance(self, weight: Tensor, group: dict[str, Any]) -> tuple[int, list[Tensor]]:
        """The number of this weight's step, and the tensors of its state."""
        state, names = self.state[weight], ["exp_avg", "exp_avg_sq"]
        if weight.dtype == torch.bfloat16 and group["rounding"] == "kahan":
            names.append("carry")
        for name in names:
            if name not in state:
                state[name] = torch.zeros_like(weight)
        state["step"] = int(state.get("step", 0)) + 1
        return state["step"], [state[name] for name in names]


def _local(tensor: Any) -> Tensor:
    """Under FSDP2, this rank's shard."""
    return tensor.to_local() if hasattr(tensor, "to_local") else tensor


def _bucket_size(device: torch.device) -> int:
    return _BUCKET_ON_CPU if device.type == "cpu" else _BUCKET_ON_GPU


def _cut(tensors: Pieces, size: int) -> Iterator[Pieces]:
    """Views of at most `size` numbers each, whatever the tensors' memory layout."""
    if tensors[0].numel() <= size:
        yield tensors
    elif (row := tensors[0].numel() // len(tensors[0])) <= size:
        yield from map(list, zip(*(t.split(size // row) for t in tensors), strict=True))
    else:
        for rows in zip(*tensors, strict=True):
            yield from _cut(list(rows), size)


def _buckets(weights: list[Pieces], size: int) -> Iterator[list[Pieces]]:
    bucket: list[Pieces] = []
    filled = 0
    for pieces in (pieces for tensors in weights for pieces in _cut(tensors, size)):
        if filled + pieces[0].numel() > size:
            yield bucket
            bucket, filled = [], 0
        bucket.append(pieces)
        filled += pieces[0].numel()
    yield bucket


def _update_bucket(
    bucket: list[Pieces], room: Tensor, group: dict[str, Any], step: Tensor, chance: random.Random
) -> None:
    stored = [list(tensors) for tensors in zip(*bucket, strict=True)]
    sizes = [piece.numel() for piece in stored[_WEIGHT]]
    flat = room[:, : sum(sizes)]
    parts = zip(flat.split(sizes, dim=1), stored[_WEIGHT], strict=True)
    by_piece = [part.view(len(flat), *piece.shape).unbind() for part, piece in parts]
    wide = [list(views) for views in zip(*by_piece, strict=True)]
    for views, tensors in zip(wide, stored, strict=True):
        torch._foreach_copy_(views, tensors)

    weight, grad, mean, square, *carry = flat.unbind()
    if carry:
        weight.add_(carry[0])
    _step_in_fp32(weight, grad, mean, square, group, step)
    is_bf16 = stored[_WEIGHT][0].dtype == torch.bfloat16
    if is_bf16 and not carry:
        _round_in_place(_with_safe_nans(weight), _noise(weight, chance))
    torch._foreach_copy_(stored[_WEIGHT], wide[_WEIGHT])
    if carry:  # the weight in fp32, less the weight as it was stored
        torch._foreach_copy_(wide[_CARRY], stored[_WEIGHT])
        torch.sub(weight, carry[0], out=carry[0])
    if is_bf16:
        _round_in_place(flat[_MEAN:], _noise(mean, chance))
    for place in range(_MEAN, len(stored)):
        torch._foreach_copy_(stored[place], wide[place])


def _step_in_fp32(
    weight: Tensor, grad: Tensor, mean: Tensor, square: Tensor, group: dict[str, Any], step: Tensor
) -> None:
    """The kernel of `torch.optim.AdamW(fused=True)`."""
    torch._fused_adamw_(
        *([weight], [grad], [mean], [square], [], [step]),
        lr=float(group["lr"]),
        beta1=float(group["betas"][0]),
        beta2=float(group["betas"][1]),
        weight_decay=group["weight_decay"],
        eps=group["eps"],
        amsgrad=False,
        maximize=False,
    )


def _noise(values: Tensor, chance: random.Random) -> Tensor:
    """Random bits, read from a table at a random start: drawing them takes longer than the step."""
    start = chance.randrange(_DROPPED)
    return _noise_table(values.device)[start : start + len(values)]


@functools.cache
def _noise_table(device: torch.device) -> Tensor:
    """Each period holds each 16-bit value once, so every number is rounded without bias."""
    period = torch.randperm(_DROPPED, generator=torch.Generator().manual_seed(0), device="cpu")
    return period.to(device, torch.int32).repeat(1 + _bucket_size(device) // _DROPPED)


def _check(group: dict[str, Any]) -> None:
    for name in ("lr", "eps", "weight_decay"):
        if not 0 <= group[name] < math.inf:
            raise ValueError(f"{name} must be finite and at least 0, got {group[name]}")
    if len(group["betas"]) != 2 or not all(0 <= beta < 1 for beta in group["betas"]):
        raise ValueError(f"betas must be two numbers from 0 to below 1, got {group['betas']}")
    if group["rounding"] not in ROUNDINGS:
        raise ValueError(f'rounding must be "kahan" or "stochastic", got {group["rounding"]!r}')
    if not isinstance(group["seed"], int):
        raise ValueError(f"seed must be a whole number, got {group['seed']!r}")
    _check_is_adamw(group)
    _check_tensors(group["params"])


def _check_tensors(weights: list[Tensor]) -> None:
    for weight in weights:
        if weight.dtype not in (torch.bfloat16, torch.float32):
            raise ValueError(
                f"a parameter is {weight.dtype}; BF16AdamW takes torch.bfloat16 and torch.float32"
            )
        if weight.grad is not None and weight.grad.is_sparse:
            raise ValueError("BF16AdamW takes no sparse gradients; build the layer without sparse")


def _check_is_adamw(group: dict[str, Any]) -> None:
    """For the settings of a checkpoint, which another optimizer may have written."""
    if missing := [name for name in ("betas", "eps", "weight_decay") if name not in group]:
        raise ValueError(f"these are not AdamW's settings: they have no {missing[0]}")
    for option in ("amsgrad", "maximize"):
        if group.get(option):
            raise ValueError(f"BF16AdamW cannot continue with {option}=True")
    if group["weight_decay"] and not group.get("decoupled_weight_decay", True):
        raise ValueError("these settings are Adam's, whose weight decay differs from AdamW's")
