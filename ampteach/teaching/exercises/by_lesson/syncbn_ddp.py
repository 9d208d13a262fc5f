"""Lesson 06: a mean over all ranks' labels, and statistics pooled over ranks."""

import math
from functools import cache, partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from ampteach.teaching.exercises.exercise import Exercise, as_on_a_gpu
from ampteach.teaching.exercises.judging import (
    Mistake,
    matching_fault,
    need,
    need_close,
    number,
    pair,
)
from ampteach.training.distributed.ranks import RankError, on_ranks

_PATIENCE, _LOADING_LIMIT = 10, 180  # seconds
_TOLERANCE, _FP32_TOLERANCE = 1e-3, 1e-6

Counts = tuple[int, int]  # of labelled pixels, on each rank
_BOTH_LABELLED = ((100, 100), (256, 5), (30, 90))
_SOME_EMPTY = ((256, 0), (0, 1), (0, 0))


def masked_mean(losses: torch.Tensor, mask: torch.Tensor) -> torch.Tensor:
    count = mask.sum()
    dist.all_reduce(count)  # in place: now the count of all ranks
    return losses[mask].sum() * dist.get_world_size() / count.clamp(min=1)


def _on_a_rank(
    rank: int, device: torch.device, answer: Any, losses: Tensor, masks: Tensor
) -> tuple[Any, Tensor | None]:
    own = losses[rank].to(device).requires_grad_()
    with as_on_a_gpu(device):
        result = answer(own.clone(), masks[rank].to(device))
    if isinstance(result, Tensor) and result.requires_grad and result.numel() == 1:
        result.backward()
    return result.detach() if isinstance(result, Tensor) else result, own.grad


def _load(rank: int, device: torch.device, answer: Any) -> None:
    """Receiving `answer` and running the solution import all that a trial needs."""
    _on_a_rank(rank, device, masked_mean, torch.ones(2, 16, 16), _masks((1, 1)))


def _masks(counts: Counts) -> Tensor:
    return (torch.arange(256) < torch.tensor(counts)[:, None]).view(2, 16, 16)


def _case(counts: Counts) -> str:
    return f"When rank 0 has {counts[0]} labelled pixels and rank 1 has {counts[1]}"


def _joined_gradient(counts: Counts) -> Tensor:
    return _masks(counts) / max(sum(counts), 1)


_MEAN_FAULTS = {
    "each rank takes the mean of its own pixels. Divide by the count of all ranks.": lambda c: (
        _masks(c) / torch.tensor(c).view(2, 1, 1) / 2
    ),
    "you do not multiply by the number of ranks. DDP divides the gradients by it.": lambda c: (
        _joined_gradient(c) / 2
    ),
}


def _examine_mean(answer: Any, device: torch.device) -> str:
    losses = 1 + torch.rand(2, 16, 16)
    # On a busy machine the imports alone can outlast our patience, and would look like a hang.
    on_ranks(_load, answer, device=device, timeout=_LOADING_LIMIT)

    @cache
    def averaged_gradient(counts: Counts) -> Tensor:
        case, masks = _case(counts), _masks(counts)
        try:
            found = on_ranks(_on_a_rank, answer, losses, masks, device=device, timeout=_PATIENCE)
        except RankError as raised:
            if str(raised).startswith("no answer"):
                raise Mistake(f"{case}, it hangs: {str(raised).partition('. ')[0]}.") from None
            raise Mistake(f"{case}, {raised}") from None
        for rank, (result, gradient) in enumerate(found):
            loss = number(result)
            need(math.isfinite(loss), f"{case}, the loss of rank {rank} is {loss}.")
            need(any(counts) or loss == 0, f"{case}, the loss should be 0, and is {loss:g}.")
            need(
                gradient is not None,
                f"{case}, the loss of rank {rank} has no gradient. Under DDP, every rank must "
                "run its backward pass.",
            )
        return torch.stack([gradient for _, gradient in found]) / 2  # as DDP does

    def results(function: Any) -> list[Tensor]:
        return [function(counts) for counts in _BOTH_LABELLED]

    cause = partial(matching_fault, results, averaged_gradient, _MEAN_FAULTS)
    for counts in _BOTH_LABELLED + _SOME_EMPTY:
        what = f"{_case(counts)}, the gradient after DDP's average"
        need_close(averaged_gradient(counts), _joined_gradient(counts), _TOLERANCE, what, cause)
    return "On two real ranks it gives the gradient of the joined batch, even with empty crops."


def pool(
    counts: torch.Tensor, means: torch.Tensor, variances: torch.Tensor
) -> tuple[torch.Tensor, torch.Tensor]:
    shares = counts / counts.sum()
    mean = (shares * means).sum()
    return mean, (shares * (variances + (means - mean) ** 2)).sum()


# Each rank's count, mean and variance.
_EQUAL_COUNTS = ([[64, 64], [0, 3], [1, 2]], [[4, 4, 4], [-1, 2, 3.5], [0.5, 3, 1]])
_UNEQUAL_COUNTS = ([[256, 5], [1, 4], [2, 0.5]], [[3, 40, 7, 1], [-2, 1, 5, 9], [4, 1, 2, 0]])
_LARGE_MEAN = 20_000

_MEAN_POOLING_FAULTS = {
    "every rank counts the same. Weight each rank by its count.": lambda n, m, v: (m.mean(), None)
}
_VARIANCE_POOLING_FAULTS = {
    "you only average the ranks' variances. The spread of their means adds variance too.": (
        lambda n, m, v: (None, v.mean())
    ),
    "you divide by n - 1. The variance that is asked for divides by n.": lambda n, m, v: (
        None,
        pool(n, m, v)[1] * n.sum() / (n.sum() - 1),
    ),
}


def _examine_pool(answer: Any, device: torch.device) -> str:
    def pooled(function: Any, rows: Any, which: int, shift: float = 0) -> float:
        counts, means, variances = torch.tensor(rows, dtype=torch.float32, device=device)
        result = function(counts.clone(), means + shift, variances.clone())
        return number(pair(result, "the mean and the variance")[which])

    def cause(which: int, trials: Any, faults: dict[str, Any]) -> str:
        return matching_fault(lambda f: [pooled(f, rows, which) for rows in trials], answer, faults)

    causes = {
        "mean": partial(cause, 0, _UNEQUAL_COUNTS, _MEAN_POOLING_FAULTS),
        "variance": partial(cause, 1, _EQUAL_COUNTS, _VARIANCE_POOLING_FAULTS),
    }
    for rows in _EQUAL_COUNTS + _UNEQUAL_COUNTS:
        for which, name in enumerate(causes):
            found, right = (pooled(f, rows, which) for f in (answer, pool))
            need(
                math.isclose(found, right, rel_tol=_TOLERANCE),
                f"With counts {rows[0]}, means {rows[1]} and variances {rows[2]}, the {name} "
                f"should be {right:.4g}. Yours is {found:.4g}.",
                causes[name],
            )
    for rows in _UNEQUAL_COUNTS:
        found, right = pooled(answer, rows, 1, _LARGE_MEAN), pooled(pool, rows, 1)
        need(
            math.isclose(found, right, rel_tol=10 * _TOLERANCE),
            f"It is right for small means. But when {_LARGE_MEAN:,} is added to every mean, the "
            f"variance should stay {right:.4g}, and yours becomes {found:.4g}.",
            partial(_lost_in_fp32, answer, rows, right, device),
        )
        found, right = (pooled(f, rows, 0, _LARGE_MEAN) for f in (answer, pool))
        need(
            math.isclose(found, right, rel_tol=_FP32_TOLERANCE),
            f"With large means, the mean should be {right:,.2f}. Yours is {found:,.2f}.",
        )
    return f"Those are the statistics of the joined batch, even around a mean of {_LARGE_MEAN:,}."


def _lost_in_fp32(answer: Any, rows: Any, right: float, device: torch.device) -> str:
    counts, means, variances = torch.tensor(rows, dtype=torch.float64, device=device)
    try:
        found = number(answer(counts, means + _LARGE_MEAN, variances)[1])
    except RuntimeError:  # it mixes the arguments with fp32 tensors of its own
        return ""
    if not math.isclose(found, right, rel_tol=_TOLERANCE):
        return ""
    return "With fp64 arguments it is right, so the error comes from rounding in fp32."


EXERCISES = {
    "masked_mean": Exercise(
        _examine_mean,
        masked_mean,
        (
            "dist.all_reduce(count) replaces a tensor with its sum over the ranks. Every rank must "
            "call it, even one with no labels, or the others wait for ever.",
            "Reduce only the count, since DDP reduces the gradients. DDP also divides them by "
            "dist.get_world_size(), so multiply by that. The total count can be 0.",
        ),
    ),
    "pool": Exercise(
        _examine_pool,
        pool,
        (
            "The mean is the average of the ranks' means, weighted by their counts.",
            "Each rank contributes its own variance, plus the squared distance from its mean to "
            "the overall mean. Subtract the means before you square, or fp32 loses the result.",
        ),
    ),
}
