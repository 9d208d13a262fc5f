"""Lesson 08's claims on one batch whose gradients are NaN, with and without a scaler."""

from collections.abc import Iterator

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ampteach import fixes
from ampteach.cases.declaration import Claim, Runs
from ampteach.precision.device import autocast
from ampteach.training.tasks.cipher import NO_TARGET, cipher_batches, evaluate_decoder, new_decoder
from ampteach.training.tasks.data import Device

STEPS, EMPTY_STEP = 80, 20


def masked_batches(
    seed: int = 0, device: Device = "cpu"
) -> Iterator[tuple[Tensor, Tensor, Tensor]]:
    """Tokens, targets and a mask of the positions that count. At step 20 none does."""
    for step, (tokens, targets) in enumerate(cipher_batches(STEPS, seed, device, size=16)):
        yield tokens, targets.clamp(min=0), (targets != NO_TARGET) & (step != EMPTY_STEP)


def _train(runs: Runs, precision: str, remedy: str) -> nn.Module:
    model = new_decoder(runs.seed, runs.device)
    optimizer = torch.optim.AdamW(model.parameters(), 5e-3)
    scaler = torch.amp.GradScaler(runs.device.type, enabled=remedy == "scaler")
    guard = fixes.StepGuard(optimizer, max_norm=1.0)
    for tokens, targets, mask in masked_batches(runs.seed, runs.device):
        optimizer.zero_grad()
        with autocast(runs.device, precision):
            losses = F.cross_entropy(model(tokens).mT, targets, reduction="none")
        scaler.scale((losses * mask).sum() / mask.sum()).backward()
        if remedy == "guard":
            guard.step()
            continue
        if remedy != "none":
            scaler.unscale_(optimizer)
            nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        scaler.step(optimizer)
        scaler.update()
    return model


def _nan_fraction(runs: Runs, remedy: str) -> float:
    weights = nn.utils.parameters_to_vector(_train(runs, "bf16", remedy).parameters())
    return weights.isnan().float().mean().item()


CLAIMS = (
    Claim(
        "nan_step_is_applied",
        "in bf16 one batch with an empty mask makes every weight NaN, in spite of clipping",
        "fraction of the weights that are NaN",
        lambda runs: _nan_fraction(runs, "clipping"),
        low=1,
    ),
    Claim(
        "nan_step_needs_no_clipping",
        "in bf16 one batch with an empty mask makes every weight NaN without clipping too",
        "fraction of the weights that are NaN",
        lambda runs: _nan_fraction(runs, "none"),
        low=1,
    ),
    Claim(
        "scaler_skips_nan_step",
        "in fp16 the scaler skips the batch with an empty mask, and the run learns",
        "held-out accuracy",
        lambda runs: evaluate_decoder(_train(runs, "fp16", "scaler"), "fp16")["accuracy"],
        low=0.8,
    ),
    Claim(
        "guard_skips_nan_step",
        "in bf16 a StepGuard skips the batch with an empty mask, and the run learns",
        "held-out accuracy",
        lambda runs: evaluate_decoder(_train(runs, "bf16", "guard"), "bf16")["accuracy"],
        low=0.8,
    ),
)
