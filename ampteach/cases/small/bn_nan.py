"""One bad image poisons BatchNorm's running statistics: training recovers, evaluation is NaN."""

import math
from collections.abc import Iterator

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ampteach import fixes
from ampteach.cases import parameters
from ampteach.cases.declaration import Case, Claim, Settings, Steps, Task, Variant
from ampteach.cases.measures import learns, learns_nothing
from ampteach.cases.parameters import Ceiling, Choice, Number
from ampteach.errors import UsageError
from ampteach.precision.device import autocast
from ampteach.training.networks.models import batchnorms, seeded, small_bn_net
from ampteach.training.record import Run, all_finite
from ampteach.training.tasks.data import Batch, Device, fashion_batches, fashion_stream, on_device
from ampteach.training.tasks.evaluate import evaluate

_LEARNED = 0.5  # accuracy in training mode
_CLEARLY_WORSE = 0.1  # accuracy lost in eval mode


def new_model(seed: int = 0, device: Device = "cpu") -> nn.Sequential:
    """Three untrained conv-BN-ReLU blocks and a linear classifier."""
    with seeded(seed):
        return small_bn_net().to(device)


def batches_with_outlier(
    steps: int = 120,
    outlier_step: int = 60,
    outlier: float = 65000.0,
    seed: int = 0,
    device: Device = "cpu",
) -> list[Batch]:
    """Batches with pixels from 0 to 1, but for one image whose brightest pixel is `outlier`."""
    return list(on_device(_stream(steps, outlier_step, outlier, seed), device))


def _stream(steps: int, outlier_step: int, outlier: float, seed: int) -> Iterator[Batch]:
    if not 0 <= outlier_step < steps:
        raise UsageError(
            f"outlier_step must be below steps ({steps}), got {outlier_step}; "
            "for a run with no bad image, set outlier=1 as well"
        )
    for step, (images, labels) in enumerate(fashion_stream(steps, seed)):
        if step == outlier_step:
            images[0] *= outlier / images[0].max()
        yield images, labels


def running_variances(model: nn.Module) -> Tensor:
    """The running variance of every BatchNorm channel, from input to output."""
    return torch.cat([layer.get_buffer("running_var") for layer in batchnorms(model)])


class _SideStatistics:
    """The thread's suggestion: momentum 1 exposes each batch's statistics; average the finite."""

    def __init__(self, model: nn.Module, momentum: float) -> None:
        self.momentum = momentum
        self.buffers = [b for name, b in model.named_buffers() if "running" in name]
        self.averages = [buffer.clone() for buffer in self.buffers]

    def update(self) -> None:
        usable = all_finite(self.buffers)
        for average, buffer in zip(self.averages, self.buffers, strict=True):
            if usable:
                average.lerp_(buffer, self.momentum)
            buffer.copy_(average)  # momentum 1 alone would keep a NaN: 0 x NaN is NaN


def _cast_to_weights(block: nn.Module, inputs: tuple[Tensor]) -> Tensor:
    return inputs[0].to(next(block.parameters()).dtype)


def _both_modes(s: Settings, model: nn.Module) -> dict[str, float]:
    in_training = evaluate(model, training_mode=True)["accuracy"]
    return evaluate(model) | {"training_mode_accuracy": in_training}


SMALL = Task(
    model=lambda s, seed: new_model(seed),
    batches=lambda s, seed: _stream(s.steps, s.outlier_step, s.outlier, seed),
    evaluate=_both_modes,
)


def train(s: Settings, seed: int, device: torch.device, task: Task = SMALL) -> Steps:
    dtype = torch.float16 if s.precision == "half" else torch.float32
    model = task.model(s, seed).to(device, dtype)
    first, second, *_ = model.children()
    for layer in batchnorms(model):
        layer.momentum = 1.0 if s.remedy == "side_statistics" else s.momentum
    if s.remedy in ("island", "island+guard"):
        fixes.fp32_island(first.float())
        if s.precision == "half":  # no autocast to cast the island's output back
            second.register_forward_pre_hook(_cast_to_weights)
    if s.remedy in ("guard", "island+guard", "nan_guard"):
        fixes.BatchNormGuard(model, max_jump=math.inf if s.remedy == "nan_guard" else 100)
    side = _SideStatistics(model, s.momentum) if s.remedy == "side_statistics" else None

    optimizer = torch.optim.SGD(model.parameters(), lr=0.02, momentum=0.9)
    # GradScaler refuses fp16 weights, so a .half() model has none.
    scaler = torch.amp.GradScaler(device.type, enabled=s.precision == "fp16")
    run = Run(model, optimizer)
    for images, labels in on_device(task.batches(s, seed), device):
        optimizer.zero_grad()
        with autocast(device, s.precision):
            loss = F.cross_entropy(model(images.to(dtype)), labels)
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
        if side:
            side.update()
        run.record(loss, scaler, running_var=running_variances(model))
        yield run
    if s.remedy == "recalibrate" and all_finite(model.parameters()):
        clean = fashion_batches(20, seed + 1, device)
        fixes.recalibrate_batchnorm(model, (images.to(dtype) for images, _ in clean))
    run.metrics = task.evaluate(s, model)


def outcome(run: Run) -> str:
    accuracy, in_training = run.metrics["accuracy"], run.metrics["training_mode_accuracy"]
    both = f"accuracy is {accuracy:.0%} in eval mode and {in_training:.0%} in training mode"
    if not all_finite(run.model.parameters()):
        return "The weights themselves are non-finite: there was no scaler to skip the bad step."
    if not all_finite(run.model.buffers()):
        return f"The running statistics are non-finite: {both}."
    if in_training < _LEARNED:
        return f"The running statistics are finite, but the model has learned little: {both}."
    state = "finite but wrong" if accuracy < in_training - _CLEARLY_WORSE else "usable"
    if run.settings["remedy"] != "recalibrate":
        return f"The running statistics are {state}: {both}."
    # Recalibration comes after the last step, so the curve shows the statistics before it.
    if all(map(math.isfinite, run.history["running_var"][-1])):
        before = "The curve shows the statistics before recalibration."
    else:
        before = "Training left the statistics non-finite, as the curve shows."
    return f"{before} After recalibration they are {state}: {both}."


def poisoned_channels(run: Run) -> int | None:
    """Channels with a non-finite running variance; None if the weights are non-finite too."""
    if not all_finite(run.model.parameters()):
        return None
    return int((~running_variances(run.model).isfinite()).sum())


POISONED = "channels with non-finite variance, the weights being finite"
_OUTLIERS = (1, 16, 64, 255, 1023, 4095, 16383, 32767, 65000)
_REMEDIES = (
    "none",
    "island",
    "nan_guard",
    "guard",
    "island+guard",
    "side_statistics",
    "recalibrate",
)

CASE = Case(
    name="bn_nan",
    parameters=(
        Number("outlier", "brightest pixel of the bad image", 65000.0, 1, 65504, _OUTLIERS),
        Number(
            "outlier_step",
            "step at which the bad image arrives",
            60,
            0,
            4999,
            (*range(0, 120, 10), 119),
            ceiling=Ceiling(lambda s: s.steps - 1, "the bad image must arrive before the run ends"),
        ),
        Number("momentum", "BatchNorm's momentum", 0.1, 0.001, 1, (0.01, 0.03, 0.1, 0.3, 0.9, 1)),
        parameters.precision("half"),
        Choice("remedy", "how the running statistics are protected or repaired", _REMEDIES),
        parameters.steps(120),
    ),
    controls=("outlier", "outlier_step", "momentum", "precision", "remedy"),
    panels=("loss", "running_var"),
    variants={
        "broken": Variant("fp16", {}),
        "fixed": Variant("fp16, guard", {"remedy": "guard"}),
        "fp32": Variant("fp32", {"precision": "fp32"}),
        "bf16": Variant("bf16", {"precision": "bf16"}),
        "clean": Variant("fp16, no bad image", {"outlier": 1}),
        "half": Variant(".half(), 14-bit image", {"precision": "half", "outlier": 16383}),
        "island": Variant("fp32 island", {"remedy": "island"}),
        "island_guard": Variant("fp32 island, guard", {"remedy": "island+guard"}),
        "side_statistics": Variant("filtered statistics", {"remedy": "side_statistics"}),
        "repaired": Variant("recalibrated afterwards", {"remedy": "recalibrate"}),
    },
    train=train,
    outcome=outcome,
    claims=(
        Claim(
            "broken_poisons_buffers",
            "one bad image leaves the statistics non-finite",
            POISONED,
            lambda runs: poisoned_channels(runs("broken")),
            low=1,
        ),
        learns("fixed", "with the guard, the model works in eval mode", 0.7),
        Claim(
            "training_recovers",
            "the poisoned model still works in training mode",
            "held-out accuracy in training mode",
            lambda runs: runs("broken").metrics["training_mode_accuracy"],
            low=0.7,
        ),
        learns("clean", "without the bad image all is well", 0.7),
        learns_nothing("fp32", "in fp32 the statistics are ruined too"),
        learns_nothing("bf16", "in bf16 the statistics are ruined too"),
        Claim(
            "island_hides_the_nan",
            "an fp32 island removes the NaN",
            POISONED,
            lambda runs: poisoned_channels(runs("island")),
            high=0,
        ),
        learns_nothing("island", "but leaves the model useless in eval mode"),
        learns("island_guard", "the guard catches that finite jump too", 0.7),
        learns("side_statistics", "filtered statistics on the side work", 0.7),
        learns("repaired", "recalibration repairs the poisoned model", 0.7),
        Claim(
            "half_overflows_statistics",
            "with .half(), a 14-bit image overflows the statistics themselves",
            POISONED,
            lambda runs: poisoned_channels(runs("half")),
            low=1,
        ),
        Claim(
            "autocast_keeps_statistics",
            "under autocast the same image leaves them finite",
            POISONED,
            lambda runs: poisoned_channels(runs("broken", outlier=16383)),
            high=0,
        ),
    ),
)
