"""How a GradScaler behaves in a healthy run, and what breaks when the loop around it is wrong."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ampteach.cases.declaration import Claim, Runs
from ampteach.precision.device import autocast
from ampteach.training.networks.models import seeded
from ampteach.training.record import Run
from ampteach.training.tasks.data import Batch, Device, fashion_batches
from ampteach.training.tasks.evaluate import evaluate


def new_classifier(seed: int = 0, device: Device = "cpu") -> nn.Sequential:
    """Two untrained linear layers for Fashion-MNIST."""
    with seeded(seed):
        return nn.Sequential(nn.Flatten(), nn.Linear(196, 64), nn.ReLU(), nn.Linear(64, 10)).to(
            device
        )


def _loss(model: nn.Module, batch: Batch) -> Tensor:
    with autocast(batch[0].device, "fp16"):
        return F.cross_entropy(model(batch[0]), batch[1])


def _train(runs: Runs, clip: str = "", rebuild_at: int | None = None) -> Run:
    model = new_classifier(runs.seed, runs.device)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.9)
    run = Run(model, optimizer)
    for step, batch in enumerate(fashion_batches(200, runs.seed, runs.device)):
        if step in (0, rebuild_at):
            scaler = torch.amp.GradScaler(runs.device.type, 2.0**22, growth_interval=25)
        optimizer.zero_grad()
        scaler.scale(loss := _loss(model, batch)).backward()
        if clip == "unscaled":
            scaler.unscale_(optimizer)
        if clip:
            nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        scaler.step(optimizer)
        scaler.update()
        run.record(loss, scaler)
    return run


def _accumulation_error(runs: Runs) -> float:
    model = new_classifier(runs.seed, runs.device)
    ((images, labels),) = fashion_batches(1, runs.seed, runs.device)

    def gradient(size: int) -> Tensor:
        model.zero_grad()
        for part in zip(images.split(size), labels.split(size), strict=True):
            (1024 * _loss(model, part) * size / len(images)).backward()
        return torch.cat([p.grad.flatten() for p in model.parameters() if p.grad is not None])

    whole = gradient(32)
    return ((gradient(8) - whole).norm() / whole.norm()).item()


def _swallowed(runs: Runs) -> float:
    weight = torch.ones((), dtype=torch.float16, device=runs.device)
    for _ in range(1000):
        weight += 1e-4
    return weight.item() - 1


CLAIMS = (
    Claim(
        "healthy_run_skips",
        "a healthy run skips now and then, as the scaler probes",
        "steps skipped after the first 25, of 175",
        lambda runs: sum(_train(runs).history["skipped"][25:]),
        low=1,
        high=20,
    ),
    Claim(
        "healthy_run_learns",
        "and learns all the same",
        "held-out accuracy",
        lambda runs: evaluate(_train(runs).model)["accuracy"],
        low=0.6,
    ),
    Claim(
        "clipping_scaled_stalls",
        "clipping before unscale_ stops it learning",
        "held-out accuracy",
        lambda runs: evaluate(_train(runs, clip="scaled").model)["accuracy"],
        high=0.3,
    ),
    Claim(
        "clipping_unscaled_learns",
        "clipping after unscale_ does not",
        "held-out accuracy",
        lambda runs: evaluate(_train(runs, clip="unscaled").model)["accuracy"],
        low=0.6,
    ),
    Claim(
        "resume_without_scaler_skips",
        "resuming with a new scaler repeats the start-up skips",
        "steps skipped in the next 5",
        lambda runs: sum(_train(runs, rebuild_at=100).history["skipped"][100:105]),
        low=2,
    ),
    Claim(
        "accumulation_at_one_scale",
        "gradients accumulated at one scale equal the whole batch's",
        "relative difference",
        _accumulation_error,
        high=0.01,
    ),
    Claim(
        "update_is_swallowed",
        "a thousand updates of 0.0001 do not move an fp16 weight of 1",
        "change in the weight",
        _swallowed,
        high=0,
    ),
)
