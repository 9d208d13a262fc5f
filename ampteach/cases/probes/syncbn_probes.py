"""Single steps that test the hypotheses about the two-GPU thread, one at a time."""

import warnings
from contextlib import nullcontext
from dataclasses import dataclass

import torch
from torch import Tensor

from ampteach.cases.declaration import Claim, Runs
from ampteach.precision.conditions import conditions
from ampteach.precision.device import autocast
from ampteach.training.distributed.ranks import RankError, on_ranks
from ampteach.training.tasks.data import Batch
from ampteach.training.tasks.scenes import IGNORE, scene_batches
from ampteach.training.tasks.segmentation import new_model, segmentation_loss, wrap


@dataclass(frozen=True)
class _SetUp:
    loss: str
    batchnorm: str
    scale: float | None
    anomaly: bool
    seed: int


def _step(rank: int | None, device: torch.device, batch: Batch, s: _SetUp) -> dict[str, Tensor]:
    model = new_model(s.seed, device)
    forward = model if rank is None else wrap(model, s.batchnorm)
    images, labels = (
        (part if rank is None else part[rank : rank + 1]).to(device) for part in batch
    )
    with torch.autograd.set_detect_anomaly(True) if s.anomaly else nullcontext():
        with autocast(device, "fp16" if s.scale else "fp32"):
            logits = forward(images)
            loss = segmentation_loss(logits, labels, s.loss)
        (loss * (s.scale or 1)).backward()
    gradients = [p.grad.flatten() for p in forward.parameters() if p.grad is not None]
    return {
        "logits": logits.detach().cpu(),
        "loss": loss.detach().cpu(),
        "gradients": torch.cat(gradients).cpu() / (s.scale or 1),
        "statistics": torch.cat([b for b in forward.buffers() if b.is_floating_point()]).cpu(),
    }


def one_step(
    layout: str,
    batch: Batch,
    device: torch.device,
    loss: str = "stock",
    batchnorm: str = "synced",
    scale: float | None = None,
    anomaly: bool = False,
    seed: int = 0,
) -> list[dict[str, Tensor]]:
    """Each rank's logits, loss, gradients and BatchNorm statistics after a new model's first step.

    `layout` is "2x1" or "1x2". The step is in fp32, or in fp16 if a loss `scale` is given.
    """
    set_up = _SetUp(loss, batchnorm, scale, anomaly, seed)
    if layout == "2x1":
        return on_ranks(_step, batch, set_up, device=device)
    with conditions(device), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Error detected in")  # a traceback through this package
        return [_step(None, device, batch, set_up)]


def differences(
    batch: Batch,
    device: torch.device,
    loss: str = "stock",
    batchnorm: str = "synced",
    seed: int = 0,
) -> dict[str, float]:
    """How far 2 x 1 is from 1 x 2 after one fp32 step, relative to the size of what is compared."""
    (single,) = one_step("1x2", batch, device, seed=seed)
    ranks = one_step("2x1", batch, device, loss, batchnorm, seed=seed)
    joined = ranks[0] | {"logits": torch.cat([rank["logits"] for rank in ranks])}
    return {
        key: ((joined[key] - single[key]).norm() / single[key].norm()).item()
        for key in ("logits", "gradients", "statistics")
    }


def pair(labelled: int = 256, seed: int = 0) -> Batch:
    """Two crops without padding. The second keeps the labels of only `labelled` of its pixels."""
    images, labels = (torch.cat(part) for part in zip(*scene_batches(60, 0, seed), strict=True))
    whole = (labels != IGNORE).flatten(1).all(1).nonzero()[:2, 0]
    images, labels = images[whole], labels[whole]
    labels[1].view(-1)[labelled:] = IGNORE
    return images, labels


def highest_safe_scale(batch: Batch, device: torch.device, seed: int = 0) -> float:
    """The scale at which a GradScaler would settle for this batch with 1 x 2."""
    for scale in (2.0**exponent for exponent in range(24, -24, -1)):
        if one_step("1x2", batch, device, scale=scale, seed=seed)[0]["gradients"].isfinite().all():
            return scale
    raise ValueError("this batch overflows at every scale")


def _largest_difference(runs: Runs, labelled: int, loss: str) -> float:
    return max(differences(pair(labelled, runs.seed), runs.device, loss, seed=runs.seed).values())


def _poisoned_ranks(runs: Runs, batchnorm: str, key: str) -> int:
    images, labels = pair(seed=runs.seed)
    images[1] *= 1e6
    ranks = one_step("2x1", (images, labels), runs.device, "stock", batchnorm, 1.0, seed=runs.seed)
    return sum(not rank[key].isfinite().all() for rank in ranks)


def _false_alarm(runs: Runs) -> bool:
    images, labels = pair(5, runs.seed)
    batch = images * 0.02, labels
    scale = highest_safe_scale(batch, runs.device, runs.seed)
    one_step("1x2", batch, runs.device, scale=scale, anomaly=True, seed=runs.seed)
    try:
        one_step("2x1", batch, runs.device, scale=scale, anomaly=True, seed=runs.seed)
    except RankError as error:
        return "ConvolutionBackward0" in str(error)
    return False


def _fewest_labels(runs: Runs) -> int:
    batches = scene_batches(500, 0, runs.seed)
    return min(int((labels != IGNORE).sum((1, 2)).min()) for _, labels in batches)


def _negative_variances(runs: Runs) -> int:
    noise = torch.randn(512, 64, generator=torch.Generator().manual_seed(runs.seed))
    x = (100 + noise).to(runs.device).half()
    return int(((x * x).mean(0) - x.mean(0) ** 2 < 0).sum())


_DIFFERENCE = "largest relative difference in logits, gradients and statistics"

CLAIMS = (
    Claim(
        "forward_only_is_wrong",
        "synchronising only the forward pass gives wrong gradients",
        "relative difference from 1 x 2",
        lambda runs: differences(
            pair(seed=runs.seed), runs.device, batchnorm="forward_only", seed=runs.seed
        )["gradients"],
        low=0.02,
    ),
    Claim(
        "naive_variance",
        "in fp16, E[x^2] - E[x]^2 gives negative variances at a mean of 100 standard deviations",
        "channels of 64 with a negative variance",
        _negative_variances,
        low=1,
    ),
    Claim(
        "layouts_are_equal",
        "on fully labelled crops, 2 x 1 equals 1 x 2",
        _DIFFERENCE,
        lambda runs: _largest_difference(runs, 256, "stock"),
        high=1e-4,
    ),
    Claim(
        "mean_of_means_differs",
        "on uneven crops, the mean of the ranks' means is another loss",
        _DIFFERENCE,
        lambda runs: _largest_difference(runs, 5, "stock"),
        low=0.2,
    ),
    Claim(
        "global_mean_is_equal",
        "the global mean is the same loss",
        _DIFFERENCE,
        lambda runs: _largest_difference(runs, 5, "global"),
        high=1e-4,
    ),
    Claim(
        "nan_spreads_in_gradients",
        "one rank's overflow reaches every rank's gradients",
        "ranks with non-finite gradients",
        lambda runs: _poisoned_ranks(runs, "per_rank", "gradients"),
        low=2,
    ),
    Claim(
        "nan_spreads_in_statistics",
        "with synchronised BatchNorm it reaches their statistics too",
        "ranks with non-finite statistics",
        lambda runs: _poisoned_ranks(runs, "synced", "statistics"),
        low=2,
    ),
    Claim(
        "anomaly_false_alarm",
        "at a scale that suits 1 x 2, anomaly mode usually blames a convolution with 2 x 1",
        "1 if it does",
        _false_alarm,
        low=1,
        usually=True,
    ),
    Claim(
        "crop_is_cleared",
        "the resize and crop never give a crop that is all padding",
        "fewest labelled pixels in 1,000 crops",
        _fewest_labels,
        low=1,
    ),
)
