"""The segmentation task: its model, its losses and its held-out results."""

from collections.abc import Iterable

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from ampteach import fixes
from ampteach.training.distributed.sync_bn import synchronise
from ampteach.training.networks.models import seeded, small_segmenter
from ampteach.training.tasks.data import Device
from ampteach.training.tasks.scenes import IGNORE, LargeScenes, scenes_held_out


def new_model(seed: int = 0, device: Device = "cpu") -> nn.Sequential:
    """Two untrained conv-BN-ReLU blocks, and a convolution that gives each pixel's logits."""
    with seeded(seed):
        return small_segmenter().to(device)


def wrap(model: nn.Module, batchnorm: str) -> nn.Module:
    if batchnorm != "per_rank":
        model = synchronise(model, sync_backward=batchnorm == "synced")
    return DistributedDataParallel(model)


def segmentation_loss(logits: Tensor, labels: Tensor, kind: str) -> Tensor:
    if kind == "stock":
        return F.cross_entropy(logits, labels, ignore_index=IGNORE)
    mask = labels != IGNORE
    losses = F.cross_entropy(logits, labels * mask, reduction="none")
    if kind == "by_hand":
        return (losses * mask).sum() / mask.sum()
    return fixes.global_masked_mean(losses, mask)


@torch.no_grad()
def _logits(model: nn.Module, batches: Iterable[Tensor]) -> Tensor:
    training, device = model.training, next(model.parameters()).device
    logits = torch.cat([model.eval()(images.to(device)).cpu() for images in batches])
    model.train(training)
    return logits


def held_out_logits(model: nn.Module) -> Tensor:
    """The logits of every pixel of the held-out crops, in eval mode."""
    return _logits(model, [scenes_held_out()[0]])


def evaluate(model: nn.Module) -> dict[str, float]:
    """Cross-entropy and accuracy over the labelled pixels of the held-out crops, in eval mode."""
    return _results(held_out_logits(model), scenes_held_out()[1])


def evaluate_large(model: nn.Module, size: int) -> dict[str, float]:
    """As `evaluate`, on 48 crops of another size."""
    images, labels = zip(*LargeScenes(6, 8, size, split="test"), strict=True)
    return _results(_logits(model, images), torch.cat(labels))


def _results(logits: Tensor, labels: Tensor) -> dict[str, float]:
    right = (logits.argmax(1) == labels) & logits.isfinite().all(1)
    return {
        "eval_loss": segmentation_loss(logits, labels, "stock").item(),
        "accuracy": right[labels != IGNORE].float().mean().item(),
    }
