"""A GradScaler built inside the step never backs off, so no update is ever applied."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ampteach import fixes
from ampteach.cases import parameters
from ampteach.cases.declaration import Case, Claim, Runs, Settings, Steps, Variant
from ampteach.cases.measures import loss_left, skipped
from ampteach.cases.parameters import Choice, Number, show
from ampteach.precision.conditions import conditions
from ampteach.precision.device import autocast
from ampteach.training.measurements.gradients import collect_gradients
from ampteach.training.networks.models import SmallVGG, seeded, upscaler
from ampteach.training.record import Run
from ampteach.training.tasks.data import (
    Batch,
    Device,
    on_device,
    photo_batches,
    photo_held_out,
    photo_stream,
)

DISTANCES: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    "mse": F.mse_loss,
    "l1": F.l1_loss,
    "frobenius": lambda a, b: torch.linalg.vector_norm(a - b),
}


class PerceptualLoss(nn.Module):
    """The distance between two images, summed over the pixels and three depths of a frozen net."""

    def __init__(self, kind: str = "mse") -> None:
        super().__init__()
        self.kind = str(_LOSS.check(kind))
        # One network for every run, as a pre-trained one would be. Random networks differ a
        # hundredfold in gain; this one's gradients overflow at 2^16 and fit at 2^11, as reported.
        with seeded(5):
            self.vgg = SmallVGG()

    def forward(self, output: Tensor, target: Tensor) -> Tensor:
        pairs = zip(self.vgg(output), self.vgg(target), strict=True)
        return torch.stack([DISTANCES[self.kind](a, b) for a, b in pairs]).sum()


def new_generator(seed: int = 0, device: Device = "cpu") -> nn.Sequential:
    """An untrained network that doubles an image's width and height."""
    with seeded(seed):
        return upscaler().to(device)


@torch.no_grad()
def held_out_loss(generator: nn.Module, kind: str = "mse") -> float:
    """The perceptual loss, in fp32, on crops of a photograph that training never sees."""
    device = next(generator.parameters()).device
    low, high = photo_held_out(device)
    return PerceptualLoss(kind).to(device)(generator(low), high).item()


def first_gradients(
    precision: str = "fp32",
    scale: float = 1.0,
    kind: str = "mse",
    seed: int = 0,
    device: Device = "cpu",
) -> dict[str, Tensor]:
    """Every gradient of the first step, still scaled, in the order of the backward pass."""
    device = torch.device(device)
    generator, perceptual = new_generator(seed, device), PerceptualLoss(kind).to(device)
    ((low, high),) = photo_batches(1, seed, device)

    def scaled_loss() -> Tensor:
        with autocast(device, precision):
            return perceptual(generator(low), high) * scale

    with conditions(device):
        return collect_gradients({"generator": generator, "vgg": perceptual.vgg}, scaled_loss)


def first_overflow(
    kind: str = "mse", seed: int = 0, device: Device = "cpu"
) -> tuple[int, list[str]]:
    """The lowest n at which scale 2^n overflows in fp16, and the gradients that overflow there."""
    for exponent in range(40):
        gradients = first_gradients("fp16", 2.0**exponent, kind, seed, device)
        if names := [name for name, g in gradients.items() if not g.isfinite().all()]:
            return exponent, names
    raise RuntimeError("no gradient overflows at any scale up to 2^39")


@dataclass(frozen=True)
class SetUp:
    """What the two sizes differ in. The loss and the optimizer are part of it, unlike in `Task`."""

    generator: nn.Module
    perceptual: nn.Module
    optimizer: Callable[[Iterable[Tensor]], torch.optim.Optimizer]
    batches: Iterable[Batch]
    held_out: Batch


def _small(s: Settings, seed: int) -> SetUp:
    return SetUp(
        new_generator(seed),
        PerceptualLoss(s.loss),
        lambda weights: torch.optim.Adam(weights, lr=2e-3),
        photo_stream(s.steps, seed),
        photo_held_out(),
    )


def train(
    s: Settings, seed: int, device: torch.device, build: Callable[[Settings, int], SetUp] = _small
) -> Steps:
    set_up = build(s, seed)
    generator, perceptual = set_up.generator.to(device), set_up.perceptual.to(device)
    if s.vgg_fp32:
        fixes.fp32_island(perceptual)

    @torch.no_grad()
    def evaluate() -> float:
        low, high = (images.to(device) for images in set_up.held_out)
        return perceptual(generator(low), high).item()

    optimizer, untrained = set_up.optimizer(generator.parameters()), evaluate()
    run = Run(generator, optimizer)
    for step, (low, high) in enumerate(on_device(set_up.batches, device)):
        if step == 0 or s.scaler == "rebuilt":
            scaler = torch.amp.GradScaler(
                device.type, s.init_scale, backoff_factor=s.backoff, enabled=s.precision == "fp16"
            )
        optimizer.zero_grad()
        with autocast(device, s.precision):
            loss = perceptual(generator(low), high)
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
        run.record(loss, scaler)
        yield run
    run.metrics = {"eval_loss": evaluate(), "untrained_eval_loss": untrained}


def outcome(run: Run) -> str:
    before, after = run.metrics["untrained_eval_loss"], run.metrics["eval_loss"]
    if run.skips == run.steps:
        return f"All {run.steps} steps were skipped, so the held-out loss is still {after:.3g}."
    return (
        f"{run.skips} of {run.steps} steps were skipped, the last scale was "
        f"{show(run.history['scale'][-1])}, and the held-out loss went from {before:.3g} to "
        f"{after:.3g}."
    )


def _vgg_overflows(runs: Runs) -> int:
    gradients = first_gradients("fp16", 2.0**16, seed=runs.seed, device=runs.device)
    return sum(not g.isfinite().all() for name, g in gradients.items() if name.startswith("vgg"))


_LOSS = Choice("loss", "distance between features", tuple(DISTANCES))
_SCALES = tuple(2.0**e for e in (-24, -20, -16, -12, -8, -4, 0, 4, *range(6, 19), 20, 24))

CASE = Case(
    name="init_scale",
    parameters=(
        Number("init_scale", "the initial loss scale", 2.0**16, 2.0**-40, 2.0**40, _SCALES),
        Number(
            "backoff",
            "multiplies the scale after a skipped step",
            0.5,
            0.001,
            0.999,
            (0.1, 0.25, 0.5, 0.75, 0.9, 0.99),
        ),
        _LOSS,
        Choice("scaler", "a new GradScaler on every step, or one for the run", ("rebuilt", "kept")),
        Choice("vgg_fp32", "compute the perceptual loss in fp32", (False, True)),
        parameters.precision(),
        parameters.steps(60),
    ),
    controls=("init_scale", "backoff", "loss", "scaler"),
    panels=("loss", "scale"),
    variants={
        "broken": Variant("as posted", {}),
        "fixed": Variant("one scaler", {"scaler": "kept"}),
        "fp32": Variant("fp32", {"precision": "fp32"}),
        "bf16": Variant("bf16", {"precision": "bf16"}),
        "vgg_fp32": Variant("VGG in fp32", {"vgg_fp32": True}),
        "low_scale": Variant("init_scale 2^11", {"init_scale": 2.0**11}),
        "tiny_scale": Variant("init_scale 2^-20", {"init_scale": 2.0**-20}),
    },
    train=train,
    outcome=outcome,
    claims=(
        skipped("broken", "with a new scaler on every step, every step is skipped", low=60),
        loss_left("fixed", "with one scaler it learns", high=0.3),
        skipped("fixed", "one scaler finds its level in a few steps", low=1, high=12),
        skipped("vgg_fp32", "an fp32 VGG does not help", low=60),
        loss_left("low_scale", "init_scale 2^11 hides the bug", high=0.3),
        loss_left("fp32", "it learns in fp32", high=0.3),
        loss_left("bf16", "it learns in bf16", high=0.3),
        loss_left("tiny_scale", "far too low a scale learns next to nothing", low=0.7),
        Claim(
            "low_scale_is_luck",
            "2^11 fails again when the loss is a Frobenius norm",
            "steps skipped, of 60",
            lambda runs: runs("low_scale", loss="frobenius").skips,
            low=60,
        ),
        Claim(
            "vgg_is_innocent",
            "at 2^16 no gradient inside the VGG overflows",
            "VGG gradients that overflow",
            _vgg_overflows,
            high=0,
        ),
        Claim(
            "last_bias_overflows_first",
            "the generator's last bias is among the first gradients to overflow",
            "1 if it is",
            lambda runs: "generator.conv3 bias" in first_overflow("mse", runs.seed, runs.device)[1],
            low=1,
        ),
    ),
)
