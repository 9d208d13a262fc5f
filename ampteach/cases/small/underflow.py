"""Without a loss scale, small gradients round to zero in fp16 and training stalls in silence."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ampteach.cases import parameters
from ampteach.cases.declaration import Case, Claim, Runs, Settings, Steps, Variant
from ampteach.cases.measures import loss_left
from ampteach.cases.parameters import Number
from ampteach.cases.probes import scaler_habits
from ampteach.precision.device import autocast
from ampteach.training.measurements.gradients import collect_gradients, histogram
from ampteach.training.networks.models import ColourCorrector, seeded
from ampteach.training.record import Run
from ampteach.training.tasks.data import Device, tinted_batches


def new_model(seed: int = 0, device: Device = "cpu") -> ColourCorrector:
    """An untrained network that adds a correction to each pixel's colour."""
    with seeded(seed):
        return ColourCorrector().to(device)


def first_gradients(seed: int = 0, device: Device = "cpu") -> dict[str, Tensor]:
    """Every gradient of the first step, unscaled and in fp32."""
    model, (tinted, true) = new_model(seed, device), next(tinted_batches(1, seed, device))
    return collect_gradients({"": model}, lambda: F.mse_loss(model(tinted), true))


@torch.no_grad()
def held_out_loss(model: nn.Module) -> float:
    """The mean squared error, in fp32, on a photograph that training never sees."""
    tinted, true = next(tinted_batches(1, 0, next(model.parameters()).device, held_out=True))
    return F.mse_loss(model(tinted), true).item()


def train(s: Settings, seed: int, device: torch.device) -> Steps:
    model = new_model(seed, device)
    optimizer = torch.optim.Adam(model.parameters(), lr=3e-4)
    enabled = s.precision == "fp16" and s.scale != 1
    scaler = torch.amp.GradScaler(device.type, s.scale, enabled=enabled)
    run, untrained = Run(model, optimizer), held_out_loss(model)
    for tinted, true in tinted_batches(s.steps, seed, device):
        optimizer.zero_grad()
        with autocast(device, s.precision):
            loss = F.mse_loss(model(tinted), true)
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
        run.record(loss, scaler)
        yield run
    run.metrics = {"eval_loss": held_out_loss(model), "untrained_eval_loss": untrained}
    run.histogram = histogram(first_gradients(seed, device).values(), run.history["scale"][0])


def outcome(run: Run) -> str:
    left = run.metrics["eval_loss"] / run.metrics["untrained_eval_loss"]
    verdict = "It hardly learns" if left > 0.8 else "It learns"
    skips = f"{run.skips} of {run.steps} steps were skipped"
    return f"{verdict}: the held-out loss ends at {left:.0%} of its first value, and {skips}."


_SCALES = tuple(2.0**e for e in (-4, -2, 0, 1, 2, 4, 8, 12, 16, 20, 24, 28, 32, 36, 40))


def _share_lost(runs: Runs) -> float:
    entries = torch.cat([g.flatten() for g in first_gradients(runs.seed, runs.device).values()])
    return (entries[entries != 0].half() == 0).float().mean().item()


CASE = Case(
    name="underflow",
    parameters=(
        Number(
            "scale",
            "the initial loss scale; 1 means no scaler",
            1.0,
            2.0**-20,
            2.0**60,
            _SCALES,
        ),
        parameters.precision(),
        parameters.steps(40),
    ),
    controls=("scale",),
    panels=("loss", "first_gradients"),
    variants={
        "broken": Variant("fp16, no scaler", {}),
        "fixed": Variant("fp16, GradScaler", {"scale": 2.0**16}),
        "fp32": Variant("fp32", {"precision": "fp32"}),
        "bf16": Variant("bf16, no scaler", {"precision": "bf16"}),
    },
    train=train,
    outcome=outcome,
    claims=(
        loss_left("broken", "in fp16 without a scaler, training stalls", low=0.8),
        loss_left("fixed", "with a GradScaler it learns", high=0.5),
        loss_left("fp32", "it learns in fp32", high=0.5),
        loss_left("bf16", "it learns in bf16, without a scaler", high=0.5),
        Claim(
            "gradients_round_to_zero",
            "unscaled, most gradient entries round to 0 in fp16",
            "share of the non-zero entries",
            _share_lost,
            low=0.9,
        ),
        *scaler_habits.CLAIMS,
    ),
)
