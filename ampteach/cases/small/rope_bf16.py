"""A matmul under autocast rounds a rotary embedding's positions to bf16. Past 256 they collide."""

import torch
from torch import Tensor, nn

from ampteach.cases import parameters
from ampteach.cases.declaration import Case, Claim, Runs, Settings, Steps, Variant
from ampteach.cases.measures import accuracy_below, learns
from ampteach.cases.parameters import Choice, Number
from ampteach.precision.conditions import conditions
from ampteach.precision.device import autocast
from ampteach.training.networks.decoder import frequencies
from ampteach.training.record import Run
from ampteach.training.tasks.cipher import (
    cipher_batches,
    grade,
    held_out_batch,
    new_decoder,
    token_loss,
)

LENGTH, HALF = 512, 256


class MatmulRotary(nn.Module):
    """The decoder's `Rotary`, written as a matmul, which autocast runs in 16 bits."""

    def forward(self, positions: Tensor) -> tuple[Tensor, Tensor]:
        angles = positions.float()[:, None] @ frequencies(positions.device)[None, :]
        return angles.cos(), angles.sin()


def long_predictions(model: nn.Module, precision: str, offset: int = 0) -> tuple[Tensor, Tensor]:
    """Logits and targets for held-out sequences of 512 tokens."""
    device = next(model.parameters()).device
    tokens, targets = held_out_batch(device, LENGTH)
    with conditions(device), torch.no_grad(), autocast(device, precision):
        return model(tokens, offset), targets


def evaluate_halves(model: nn.Module, precision: str, offset: int = 0) -> dict[str, float]:
    """`accuracy` and `eval_loss` from token 256 on, and `early_accuracy` before it."""
    scores, targets = long_predictions(model, precision, offset)
    early = grade(scores[:, :HALF], targets[:, :HALF])
    return grade(scores[:, HALF:], targets[:, HALF:]) | {"early_accuracy": early["accuracy"]}


def train(s: Settings, seed: int, device: torch.device) -> Steps:
    model = new_decoder(seed, device)  # its own Rotary multiplies elementwise, in fp32
    if not s.fp32_angles:
        model.rotary = MatmulRotary()
    optimizer = torch.optim.AdamW(model.parameters(), 5e-3)
    scaler = torch.amp.GradScaler(device.type, enabled=s.precision == "fp16")
    run = Run(model, optimizer)
    for tokens, targets in cipher_batches(s.steps, seed, device, size=1, length=LENGTH):
        optimizer.zero_grad()
        with autocast(device, s.precision):
            scores = model(tokens, s.offset)
            loss = token_loss(scores, targets)
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
        early = token_loss(scores.detach()[:, :HALF], targets[:, :HALF])
        late = token_loss(scores.detach()[:, HALF:], targets[:, HALF:])
        run.record(loss, scaler, early_loss=early, late_loss=late)
        yield run
    run.metrics = evaluate_halves(model, s.precision, s.offset)


def outcome(run: Run) -> str:
    first = run.settings["offset"]
    return (
        f"Held-out accuracy is {run.metrics['early_accuracy']:.0%} at positions {first:,} to "
        f"{first + HALF - 1:,}, and {run.metrics['accuracy']:.0%} at {first + HALF:,} to "
        f"{first + LENGTH - 1:,}."
    )


def _at_inference_only(runs: Runs) -> float:
    return evaluate_halves(runs("fp32").model, "bf16")["accuracy"]


CASE = Case(
    name="rope_bf16",
    parameters=(
        Number("offset", "the first token's position", 0, 0, 2**20, (0, 256, 1024, 1792, 4096)),
        Choice("fp32_angles", "compute the angles with * in place of a matmul", (False, True)),
        Choice("precision", parameters.precision().meaning, ("bf16", "fp16", "fp32")),
        parameters.steps(120),
    ),
    controls=("offset", "precision", "fp32_angles"),
    panels=("early_loss", "late_loss"),
    variants={
        "broken": Variant("bf16", {}),
        "fixed": Variant("bf16, fp32 angles", {"fp32_angles": True}),
        "fp32": Variant("fp32", {"precision": "fp32"}),
        "fp16": Variant("fp16", {"precision": "fp16"}),
    },
    train=train,
    outcome=outcome,
    claims=(
        accuracy_below("broken", "with bf16 angles it fails from position 256 on", 0.6),
        Claim(
            "early_positions_learn",
            "with bf16 angles it still learns the positions below 256",
            "held-out accuracy below position 256",
            lambda runs: runs("broken").metrics["early_accuracy"],
            low=0.8,
        ),
        learns("fixed", "with elementwise fp32 angles, bf16 learns positions 256 to 511", 0.8),
        learns("fp32", "fp32 learns positions 256 to 511", 0.8),
        learns("fp16", "fp16 learns positions 256 to 511", 0.8),
        Claim(
            "fp16_fails_later",
            "fp16 angles fail from position 2,048 on",
            "held-out accuracy at 2,048 to 2,303",
            lambda runs: runs("fp16", offset=1792).metrics["accuracy"],
            high=0.6,
        ),
        Claim(
            "inference_alone_breaks",
            "a model trained in fp32 fails from position 256 on when it is served with bf16 angles",
            "held-out accuracy",
            _at_inference_only,
            high=0.6,
        ),
    ),
)
