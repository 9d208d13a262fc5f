"""Where the memory of ResNet-50's training step goes, worked out from one image and from two."""

import functools

import torch

from ampteach.errors import UsageError, unknown
from ampteach.precision.conditions import conditions
from ampteach.training.measurements.costs import kept_for_backward
from ampteach.training.measurements.gains import resnet50

RECIPES = ("fp32", "autocast", "pure bf16")
ACTIVATIONS = "activations"


@functools.cache
def _measure(recipe: str) -> tuple[int, int, int]:
    """Bytes: of the weights, of what is saved whatever the batch, and of what each image saves."""
    dtype = torch.bfloat16 if recipe == "pure bf16" else torch.float32
    precision = "bf16" if recipe == "autocast" else "fp32"
    with conditions(torch.device("cpu")):
        model = resnet50().to(dtype)
        one, two = (
            kept_for_backward(
                model, (torch.zeros(n, 3, 224, 224, dtype=dtype), torch.arange(n)), precision
            )
            for n in (1, 2)
        )
    return sum(weight.nbytes for weight in model.parameters()), 2 * one - two, two - one


def resnet_memory(recipe: str, batch: int) -> dict[str, float]:
    """GB for each part of an AdamW step on images of 224 × 224, without temporary tensors."""
    if recipe not in RECIPES:
        raise unknown("recipe", recipe, RECIPES)
    if not batch >= 1:
        raise UsageError(f"batch must be at least 1, got {batch}")
    weights, copies, per_image = _measure(recipe)
    parts = {
        "weights": weights + copies,  # autocast keeps its 16-bit copies for backward
        "gradients": weights,
        "Adam's state": 2 * weights,
        ACTIVATIONS: batch * per_image,
    }
    return {name: size / 1e9 for name, size in parts.items()}
