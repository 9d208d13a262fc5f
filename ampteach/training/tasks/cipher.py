"""The decoder's task: name the token three places back, put through a substitution cipher."""

from collections.abc import Iterator

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ampteach.precision.conditions import conditions
from ampteach.precision.device import autocast
from ampteach.training.networks.decoder import VOCABULARY, Decoder
from ampteach.training.networks.models import seeded
from ampteach.training.tasks.data import Batch, Device

LAG = 3
NO_TARGET = -100  # cross_entropy leaves these out
_HELD_OUT_SEED, _HELD_OUT_TOKENS = 3_141_592_653, 2048


def new_decoder(seed: int = 0, device: Device = "cpu", qk_norm: bool = False) -> Decoder:
    """An untrained decoder, in fp32."""
    with seeded(seed):
        return Decoder(qk_norm).to(device)


def cipher_batches(
    steps: int,
    seed: int = 0,
    device: Device = "cpu",
    *,
    size: int = 8,
    length: int = 16,
    cipher: int = 0,
) -> Iterator[Batch]:
    """Random tokens and their targets, `size` × `length`. Each `cipher` is another table."""
    table = torch.randperm(VOCABULARY, generator=torch.Generator().manual_seed(cipher))
    generator = torch.Generator().manual_seed(seed)
    for _ in range(steps):
        tokens = torch.randint(VOCABULARY, (size, length), generator=generator)
        targets = table[tokens.roll(LAG, 1)]
        targets[:, :LAG] = NO_TARGET
        yield tokens.to(device), targets.to(device)


def uneven_batches(step: int, seed: int = 0, device: Device = "cpu") -> list[Batch]:
    """One step's two micro-batches, as of long and short texts: 104 targets, and 24.

    They depend only on `step` and `seed`, so a resumed run gets the same ones.
    """
    long, short = cipher_batches(2, hash((seed, step)), device)
    short[1][:, 2 * LAG :] = NO_TARGET
    return [long, short]


def token_loss(scores: Tensor, targets: Tensor) -> Tensor:
    """The mean cross-entropy of the positions that have a target."""
    return F.cross_entropy(scores.flatten(0, 1), targets.flatten())


def held_out_batch(device: Device = "cpu", length: int = 16, cipher: int = 0) -> Batch:
    """About 2,000 tokens, drawn apart from the training batches."""
    size = max(1, _HELD_OUT_TOKENS // length)
    return next(cipher_batches(1, _HELD_OUT_SEED, device, size=size, length=length, cipher=cipher))


def are_right(scores: Tensor, targets: Tensor) -> Tensor:
    """Whether each prediction is right. One that is not finite is wrong."""
    return (scores.argmax(-1) == targets) & scores.isfinite().all(-1)


def grade(scores: Tensor, targets: Tensor) -> dict[str, float]:
    accuracy = are_right(scores, targets).sum() / (targets != NO_TARGET).sum()
    return {"eval_loss": token_loss(scores, targets).item(), "accuracy": accuracy.item()}


def evaluate_decoder(
    model: nn.Module, precision: str = "fp32", cipher: int = 0
) -> dict[str, float]:
    """Held-out loss and accuracy. "fp16" and "bf16" mean autocast; "fp32" means none."""
    device = next(model.parameters()).device
    tokens, targets = held_out_batch(device, cipher=cipher)
    with conditions(device), torch.no_grad(), autocast(device, precision):
        return grade(model(tokens), targets)
