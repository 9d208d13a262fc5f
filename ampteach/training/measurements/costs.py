"""What a training step costs in each precision: time and memory."""

import statistics
import time
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ampteach.errors import unknown
from ampteach.precision.conditions import conditions
from ampteach.precision.device import DTYPES, autocast, device_name, has_bf16
from ampteach.training.networks.models import seeded, small_resnet
from ampteach.training.tasks.data import Batch

_WARM_UP = 2


@dataclass(frozen=True)
class Cost:
    """A step's median `seconds`, the bytes `kept` for backward and, on a GPU, the `peak`."""

    seconds: float
    kept: int
    peak: int | None


@dataclass(frozen=True)
class Costs:
    """`by_precision` has a `Cost` for each precision that the device has."""

    set_up: str
    by_precision: dict[str, Cost]


def measure_costs(size: str, device: torch.device) -> Costs:
    """Time the lessons' "small" ResNet, or a "full" ResNet-50, in fp32 (no TF32), fp16 and bf16."""
    if size not in ("small", "full"):
        raise unknown("size", size, ("small", "full"))
    gpu = device.type == "cuda"
    with conditions(device, one_thread=size == "small"), seeded(0):
        if size == "full":
            from torchvision.models import resnet50

            name, model = "ResNet-50", resnet50(num_classes=10)
            images = torch.randn(32 if gpu else 4, 3, 224, 224)
        else:
            name, model, images = "the small ResNet", small_resnet(10), torch.randn(32, 1, 14, 14)
        batch = images.to(device), torch.randint(10, (len(images),)).to(device)
        steps = 20 if gpu or size == "small" else 3
        costs = _measure(model.to(device), batch, steps)
    where = device_name(device) if gpu else "the CPU, emulated"
    return Costs(f"{name} at {'×'.join(map(str, images.shape))} on {where}", costs)


def _loss(model: nn.Module, batch: Batch, precision: str) -> Tensor:
    with autocast(batch[0].device, precision):
        return F.cross_entropy(model(batch[0]), batch[1])


def kept_for_backward(model: nn.Module, batch: Batch, precision: str) -> int:
    """The bytes that a forward pass saves, apart from the weights themselves."""
    sizes: dict[int, int] = {}

    def note(saved: Tensor) -> Tensor:
        sizes[saved.untyped_storage().data_ptr()] = saved.untyped_storage().nbytes()
        return saved.detach()

    with torch.autograd.graph.saved_tensors_hooks(note, lambda saved: saved):
        _loss(model, batch, precision)
    weights = {p.untyped_storage().data_ptr() for p in model.parameters()}
    return sum(size for address, size in sizes.items() if address not in weights)


def _measure(model: nn.Module, batch: Batch, steps: int) -> dict[str, Cost]:
    device = batch[0].device
    precisions = [name for name in DTYPES if name != "bf16" or has_bf16(device)]
    optimizer = torch.optim.SGD(model.parameters(), 1e-4, momentum=0.9)
    # The scale is low, so that no step is skipped.
    scalers = {p: torch.amp.GradScaler(device.type, 16, enabled=p == "fp16") for p in precisions}
    times: dict[str, list[float]] = {precision: [] for precision in precisions}
    peaks: dict[str, int] = {}
    for _ in range(_WARM_UP + steps):
        for precision, scaler in scalers.items():  # in turns, so that a busy moment slows all alike
            optimizer.zero_grad()
            if device.type == "cuda":
                torch.cuda.reset_peak_memory_stats(device)
            began = time.perf_counter()
            scaler.scale(_loss(model, batch, precision)).backward()
            scaler.step(optimizer)
            scaler.update()
            if device.type == "cuda":
                torch.cuda.synchronize(device)
                peaks[precision] = torch.cuda.max_memory_allocated(device)
            times[precision].append(time.perf_counter() - began)
    return {
        p: Cost(
            statistics.median(times[p][_WARM_UP:]), kept_for_backward(model, batch, p), peaks.get(p)
        )
        for p in precisions
    }
