"""The segmentation task: its model, its losses and its held-out results."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from ampteach import fixes
from ampteach.training.data import Device
from ampteach.training.models import seeded, small_segmenter
from ampteach.training.scenes import IGNORE, scenes_held_out
from ampteach.training.sync_bn import synchronise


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
def held_out_logits(model: nn.Module) -> Tensor:
    training, device = model.training, next(model.parameters()).device
    logits: Tensor = model.eval()(scenes_held_out()[0].to(device))
    model.train(training)
    return logits.cpu()


def evaluate(model: nn.Module) -> dict[str, float]:
    """Cross-entropy and accuracy over the labelled pixels of the held-out crops, in eval mode."""
    logits, labels = held_out_logits(model), scenes_held_out()[1]
    right = (logits.argmax(1) == labels) & logits.isfinite().all(1)
    return {
        "eval_loss": segmentation_loss(logits, labels, "stock").item(),
        "accuracy": right[labels != IGNORE].float().mean().item(),
    }
