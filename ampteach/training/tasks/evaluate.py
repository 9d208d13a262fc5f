"""Held-out results for the classifiers."""

import copy

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ampteach.training.tasks.data import fashion_held_out


@torch.no_grad()
def held_out_logits(model: nn.Module, training_mode: bool = False) -> Tensor:
    """Logits for the held-out images, from an fp32 copy, so that the model stays as it is."""
    probe = copy.deepcopy(model).float().train(training_mode)
    images, _ = fashion_held_out(next(probe.parameters()).device)
    output = probe(images)
    return (output[0] if isinstance(output, tuple) else output).cpu()


def evaluate(model: nn.Module, training_mode: bool = False) -> dict[str, float]:
    """Cross-entropy and accuracy on the held-out images. A non-finite prediction is a wrong one."""
    logits, (_, labels) = held_out_logits(model, training_mode), fashion_held_out()
    right = (logits.argmax(1) == labels) & logits.isfinite().all(1)
    return {
        "eval_loss": F.cross_entropy(logits, labels).item(),
        "accuracy": right.sum().item() / len(labels),
    }
