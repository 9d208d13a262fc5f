"""Fine-tuning explodes when BatchNorm is frozen, at a learning rate that is fine when it trains."""

from itertools import islice

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ampteach import fixes
from ampteach.cases import parameters
from ampteach.cases.declaration import Case, Claim, Runs, Settings, Steps, Task, Variant
from ampteach.cases.measures import explodes, learns, learns_nothing
from ampteach.cases.parameters import Ceiling, Choice, Number
from ampteach.precision.device import autocast
from ampteach.training.measurements.sharpness import sharpness, stability_bound
from ampteach.training.networks.models import batchnorms, kaiming, seeded, small_resnet
from ampteach.training.record import Run
from ampteach.training.tasks.data import Device, fashion_batches, fashion_stream, load, on_device
from ampteach.training.tasks.evaluate import evaluate
from ampteach.training.tasks.scenes import IGNORE

MOMENTUM = 0.9
_PRETRAINED_LAYERS = 10  # of BatchNorm
_DEEP_BLOCKS = 12
_DEEP_LAYERS = 2 + 2 * _DEEP_BLOCKS
_CALIBRATION_BATCHES = 8


def pretrained_model(seed: int = 0, device: Device = "cpu") -> nn.Sequential:
    """The bundled backbone, pre-trained on five classes, with a new head for all ten."""
    with seeded(seed):
        model = small_resnet(classes=10)
    model.load_state_dict(model.state_dict() | load("small_resnet"))
    return model.to(device)


def untrained_model(seed: int = 0, device: Device = "cpu") -> nn.Sequential:
    """A deeper ResNet with Kaiming's initialisation. Its statistics are still 0 and 1."""
    with seeded(seed):
        return kaiming(small_resnet(classes=10, blocks=_DEEP_BLOCKS)).to(device)


def gains(model: nn.Module) -> list[Tensor]:
    """For each BatchNorm layer, what it multiplies each channel by when frozen: gamma / sigma."""
    states = [(layer.state_dict(), layer.eps) for layer in batchnorms(model)]
    return [(s["weight"] / (s["running_var"] + eps).sqrt()).abs().cpu() for s, eps in states]


@torch.no_grad()
def block_sizes(model: nn.Module, images: Tensor) -> list[float]:
    """The root mean square of each residual block's output."""
    x, sizes = model.get_submodule("stem")(images), []
    for block in model.get_submodule("blocks").children():
        x = block(x)
        sizes.append(x.square().mean().sqrt().item())
    return sizes


_SMALL = Task(
    model=lambda s, seed: (untrained_model if s.untrained else pretrained_model)(seed),
    batches=lambda s, seed: fashion_stream(s.steps, seed),
    evaluate=lambda s, model: evaluate(model),
)


def _prepare(s: Settings, seed: int, device: torch.device, task: Task) -> nn.Module:
    model = task.model(s, seed)
    if s.recalibrate:
        fixes.recalibrate_batchnorm(model, islice(task.batches(s, seed), _CALIBRATION_BATCHES))
    if s.rescale:
        fixes.rescale_filters(model, next(iter(task.batches(s, seed)))[0])
    for layer in batchnorms(model)[: s.frozen]:
        fixes.freeze_batchnorm(layer)
    return model.to(device)


def train(s: Settings, seed: int, device: torch.device, task: Task = _SMALL) -> Steps:
    model = _prepare(s, seed, device, task)
    optimizer = torch.optim.SGD(
        model.parameters(), s.lr, MOMENTUM, weight_decay=5e-4, nesterov=True
    )
    scaler = torch.amp.GradScaler(device.type, enabled=s.precision in ("fp16", "fp32+scaler"))
    run = Run(model, optimizer)
    for step, (images, labels) in enumerate(on_device(task.batches(s, seed), device)):
        optimizer.param_groups[0]["lr"] = s.lr * min(1, (step + 1) / max(s.warmup, 1))
        optimizer.zero_grad()
        with autocast(device, s.precision):
            loss = F.cross_entropy(model(images), labels, ignore_index=IGNORE)
        scaler.scale(loss).backward()
        if s.clip:
            scaler.unscale_(optimizer)
            nn.utils.clip_grad_norm_(model.parameters(), s.clip)
        scaler.step(optimizer)
        scaler.update()
        run.record(loss, scaler)
        yield run
    run.metrics = task.evaluate(s, model)


def outcome(run: Run) -> str:
    accuracy = f"held-out accuracy is {run.metrics['accuracy']:.0%}"
    if run.first_nonfinite is not None:
        return (
            f"The loss exploded: it was non-finite at step {run.first_nonfinite}, and {accuracy}."
        )
    if run.exploded_at is not None:
        return f"The loss was over ten times its first value at step {run.exploded_at}; {accuracy}."
    if run.metrics["accuracy"] < 0.25:
        return f"No explosion, but little was learned: {accuracy}, and guessing gives 10%."
    return f"It learns: {accuracy}."


def _sharpness_over_bound(runs: Runs, rescale: bool) -> float:
    settings = Settings(**CASE.settings("broken", {"rescale": rescale, "steps": 1}, runs.device))
    model = _prepare(settings, runs.seed, runs.device, _SMALL)
    batch = fashion_batches(1, runs.seed, runs.device)[0]
    return sharpness(model, batch) / stability_bound(0.01, MOMENTUM)


_UNMEASURED = {"untrained": True, "frozen": _DEEP_LAYERS, "lr": 0.003}

CASE = Case(
    name="frozen_bn",
    parameters=(
        Number(
            "lr",
            "learning rate",
            0.01,
            1e-6,
            1,
            (1e-5, 3e-5, 1e-4, 3e-4, 1e-3, 3e-3, 0.01, 0.03, 0.1),
        ),
        Number(
            "frozen",
            "BatchNorm layers frozen, counted from the input",
            _PRETRAINED_LAYERS,
            0,
            _DEEP_LAYERS,
            tuple(range(_PRETRAINED_LAYERS + 1)),
            ceiling=Ceiling(
                lambda s: _DEEP_LAYERS if s.untrained else _PRETRAINED_LAYERS,
                "the network has no more BatchNorm layers",
            ),
        ),
        Number(
            "clip", "limit on the gradient norm", 0.0, 0, 1e6, (0, 0.1, 0.3, 1, 3, 10, 100), "off"
        ),
        Number("warmup", "steps over which the lr rises", 0, 0, 5000, (0, 10, 30, 60, 150), "off"),
        Choice("rescale", "rescale the filters so that running_var is 1", (False, True)),
        Choice("untrained", "a deeper network whose statistics were never measured", (False, True)),
        Choice("recalibrate", "measure the statistics on this data before freezing", (False, True)),
        parameters.precision("fp32+scaler"),
        parameters.steps(100),
    ),
    controls=("lr", "frozen", "clip", "warmup", "precision", "rescale"),
    panels=("loss", "scale"),
    variants={
        "broken": Variant("frozen, fp16", {}),
        "fixed": Variant("frozen, filters rescaled", {"rescale": True}),
        "fp32": Variant("frozen, fp32", {"precision": "fp32"}),
        "bf16": Variant("frozen, bf16", {"precision": "bf16"}),
        "as_posted": Variant("frozen, scaler without autocast", {"precision": "fp32+scaler"}),
        "bn_training": Variant("BN training, fp16", {"frozen": 0}),
        "low_lr": Variant("frozen, lr 0.0001", {"lr": 1e-4}),
        "warmup": Variant("frozen, 30 steps of warm-up", {"warmup": 30}),
        "clipped": Variant("frozen, clipped to norm 1", {"clip": 1.0}),
        "unmeasured": Variant("unmeasured statistics, fp16", _UNMEASURED),
        "unmeasured_fp32": Variant(
            "unmeasured statistics, fp32", _UNMEASURED | {"precision": "fp32"}
        ),
        "unmeasured_rescaled": Variant(
            "unmeasured statistics, filters rescaled", _UNMEASURED | {"rescale": True}
        ),
        "recalibrated": Variant(
            "recalibrated statistics, fp16", _UNMEASURED | {"recalibrate": True}
        ),
    },
    train=train,
    outcome=outcome,
    claims=(
        explodes("broken", "with BatchNorm frozen, the loss explodes"),
        learns("fixed", "with rescaled filters it learns, frozen and at the same lr", 0.4),
        learns("bn_training", "with BatchNorm training it learns at the same lr", 0.4),
        explodes("fp32", "it explodes in fp32 too"),
        explodes("bf16", "it explodes in bf16 too"),
        explodes("as_posted", "it explodes with a GradScaler and no autocast, as posted"),
        learns_nothing("warmup", "warm-up does not save it"),
        learns("clipped", "clipping saves it", 0.25),
        learns("low_lr", "at a hundredth of the lr it learns", 0.25),
        Claim(
            "frozen_is_too_sharp",
            "frozen, the loss is far sharper than SGD can take at this lr",
            "sharpness / stability bound",
            lambda runs: _sharpness_over_bound(runs, rescale=False),
            low=10,
        ),
        Claim(
            "rescaled_is_stable",
            "rescaled, it is within the bound",
            "sharpness / stability bound",
            lambda runs: _sharpness_over_bound(runs, rescale=True),
            high=1,
        ),
        learns_nothing("unmeasured", "frozen at 0 and 1, with every gain at 1, a deep net is lost"),
        learns_nothing("unmeasured_fp32", "it is lost in fp32 too"),
        learns_nothing("unmeasured_rescaled", "rescaling its filters does not save it"),
        learns("recalibrated", "with statistics measured on the data it learns, frozen", 0.3),
    ),
)
