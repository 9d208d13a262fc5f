"""What lower precision gains in speed: as recorded on an H100, and as measured on this device."""

import json
import statistics
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ampteach import bundled
from ampteach.precision import _torch_private as private
from ampteach.precision.conditions import conditions
from ampteach.precision.device import DTYPES, autocast, device_name, has_bf16, turn_off_tf32
from ampteach.precision.fp8 import BLOCK, E4M3, has_fp8
from ampteach.training.networks.models import seeded

LIVE_BATCHES, LIVE_SIDES = (4, 32), (4096, 4097)
_WARM_UP, _PRODUCTS_AT_ONCE = 4, 10
_LOW_SCALE = 16  # so that no step is skipped
_CAST = "_to_copy"


@dataclass
class Gains:
    """By set-up and then by precision: a step's `ms` and `peak_gb`, and products' `tflops`."""

    source: str
    ms: dict[str, dict[str, float]] = field(default_factory=dict)
    peak_gb: dict[str, dict[str, float]] = field(default_factory=dict)
    tflops: dict[int, dict[str, float]] = field(default_factory=dict)


def recorded_gains() -> Gains:
    """One run on an H100. data/README.md says how it was made."""
    path = bundled.folder("data") / "h100_gains.json"
    try:
        content = json.loads(path.read_bytes())
        gains = Gains(f"Recorded on an {content['device']}, torch {content['torch']}")
        for row in content["rows"]:
            if "matmul" in row:
                gains.tflops.setdefault(row["matmul"], {})[row["precision"]] = row["tflops"]
            else:
                gains.ms.setdefault(row["model"], {})[row["precision"]] = row["ms"]
                gains.peak_gb.setdefault(row["model"], {})[row["precision"]] = row["peak_gb"]
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise bundled.unusable(path) from error
    return gains


def step_name(batch: int) -> str:
    return f"ResNet-50, batch {batch}"


def resnet50() -> nn.Module:
    from torchvision import models

    with seeded(0):
        return models.resnet50()


def measure_gains(
    device: torch.device,
    batches: Sequence[int] = LIVE_BATCHES,
    sides: Sequence[int] = LIVE_SIDES,
    resolution: int = 224,
    repeats: int = 9,
) -> Gains:
    """Time ResNet-50's step and square matrix products, by the method of the recorded run.

    What the device has no hardware or no memory for is left out.
    """
    gains = Gains(f"Measured now on {device_name(device)}")
    precisions = ["fp32", "tf32", "fp16", "bf16"] if has_bf16(device) else ["fp32", "fp16"]
    timed = partial(_median_seconds, device=device, repeats=repeats)
    with conditions(device):
        model = resnet50().to(device)
        optimizer = torch.optim.AdamW(model.parameters(), 1e-5)
        for size in batches:
            times = gains.ms[step_name(size)] = {}
            for precision in precisions:
                with _tf32(precision == "tf32"), suppress(torch.OutOfMemoryError):
                    images = _random((size, 3, resolution, resolution), device)
                    times[precision] = 1e3 * timed(_step(model, optimizer, images, precision))
        for side in sides:
            rates = gains.tflops[side] = {}
            fp8 = ["fp8"] if has_fp8(device) and side % BLOCK == 0 else []
            for precision in (*precisions, *fp8):
                with _tf32(precision == "tf32"), suppress(torch.OutOfMemoryError):
                    seconds = timed(_products(_random((side, side), device), precision))
                    rates[precision] = _PRODUCTS_AT_ONCE * 2 * side**3 / seconds / 1e12
    return gains


def _random(shape: tuple[int, ...], device: torch.device) -> Tensor:
    return torch.randn(shape, device=device, generator=torch.Generator(device).manual_seed(0))


@contextmanager
def _tf32(allowed: bool) -> Iterator[None]:
    with turn_off_tf32():  # which restores every switch
        if allowed:
            torch.set_float32_matmul_precision("high")
            torch.backends.cudnn.allow_tf32 = True
        yield


def _step(
    model: nn.Module, optimizer: torch.optim.Optimizer, images: Tensor, precision: str
) -> Callable[[], None]:
    scaler = torch.amp.GradScaler(images.device.type, _LOW_SCALE, enabled=precision == "fp16")
    labels = torch.arange(len(images), device=images.device)

    def step() -> None:
        optimizer.zero_grad()
        with autocast(images.device, precision):
            loss = F.cross_entropy(model(images), labels)
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()

    return step


def _products(matrix: Tensor, precision: str) -> Callable[[], None]:
    a = matrix.to(E4M3 if precision == "fp8" else DTYPES.get(precision, torch.float32))
    one = matrix.new_ones(())

    def products() -> None:
        for _ in range(_PRODUCTS_AT_ONCE):
            if precision == "fp8":
                private.fp8_product(a, a, torch.bfloat16, one)
            else:
                a.mm(a.T)

    return products


def _median_seconds(action: Callable[[], None], device: torch.device, repeats: int) -> float:
    times = []
    for _ in range(_WARM_UP + repeats):
        began = time.perf_counter()
        action()
        if device.type == "cuda":
            torch.cuda.synchronize(device)
        times.append(time.perf_counter() - began)
    return statistics.median(times[_WARM_UP:])


def count_calls(precision: str, batch: int, device: torch.device) -> tuple[int, int]:
    """The operators that ResNet-50's forward and backward pass call, and how many are casts.

    The images are small, since their size changes no count.
    """
    model = resnet50().to(device)
    images, labels = _random((batch, 3, 32, 32), device), torch.arange(batch, device=device)
    with conditions(device), private.CallCounter() as counter:
        with autocast(device, precision):
            loss = F.cross_entropy(model(images), labels)
        loss.backward()
    return counter.calls.total(), counter.calls[_CAST]
