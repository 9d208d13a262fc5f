"""How long a reader waits: for an emulated step, under `watch`, for a widget and for a lesson.

Usage: python benchmarks/speed.py [emulation] [watching] [widgets] [lessons]    (default: all)
"""

import statistics
import sys
import time
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from operator import truediv

import nbformat
import torch
import torchvision
from nbclient import NotebookClient
from torch import nn

import ampteach
from ampteach import bundled, cases
from ampteach.precision.device import autocast, choose_device, describe
from ampteach.teaching.explorer import Explorer


def seconds(action: Callable[[], object]) -> float:
    began = time.perf_counter()
    action()
    if torch.cuda.is_available():
        torch.cuda.synchronize()
    return time.perf_counter() - began


def emulation() -> None:
    model, images = torchvision.models.resnet18(), torch.randn(8, 3, 64, 64)

    def step(precision: str, emulate: bool) -> None:
        model.zero_grad()
        with ampteach.emulate_cuda() if emulate else nullcontext():
            with autocast(torch.device("cpu"), precision):
                loss = model(images).float().sum()
            loss.backward()

    kinds = {
        "fp32": partial(step, "fp32", False),
        "emulated fp16": partial(step, "fp16", True),
        "stock CPU fp16": partial(step, "fp16", False),
    }
    rounds = [[seconds(action) for action in kinds.values()] for _ in range(8)][1:]
    print("\nResNet-18 at 8x3x64x64 on the CPU, forward and backward, median of 7")
    for name, times in zip(kinds, zip(*rounds, strict=True), strict=True):
        print(f"  {name:16}{statistics.median(times) * 1000:8.0f} ms")


def training_steps() -> dict[str, tuple[nn.Module, torch.Tensor]]:
    layer = nn.TransformerEncoderLayer(128, 4, 512, batch_first=True)
    return {
        "ResNet-18, 8x3x64x64": (torchvision.models.resnet18(), torch.randn(8, 3, 64, 64)),
        "4-layer transformer, 8x64x128": (nn.TransformerEncoder(layer, 4), torch.randn(8, 64, 128)),
    }


def watching() -> None:
    print("\n25 AdamW steps over plain ones: median of 5 interleaved rounds (fastest over fastest)")
    device = choose_device()
    for name, (model, inputs) in training_steps().items():
        for precision in ("fp32", "fp16"):
            observers: dict[str, Callable[[], AbstractContextManager[object]]] = {
                "plain": nullcontext,
                "watch": partial(ampteach.watch, model),
                "light": partial(ampteach.watch, model, level="light"),
                "detect_anomaly": partial(torch.autograd.set_detect_anomaly, True),
            }
            train = partial(observed, model.to(device), inputs.to(device), precision)
            rounds = [[train(observer) for observer in observers.values()] for _ in range(5)]
            plain, *others = zip(*rounds, strict=True)
            ratios = [
                (statistics.median(map(truediv, t, plain)), min(t) / min(plain)) for t in others
            ]
            shown = ", ".join(
                f"{o} {r[0]:.2f}x ({r[1]:.2f}x)"
                for o, r in zip(list(observers)[1:], ratios, strict=True)
            )
            print(f"  {name}, {precision}: {shown}", flush=True)


def observed(
    model: nn.Module,
    inputs: torch.Tensor,
    precision: str,
    observer: Callable[[], AbstractContextManager[object]],
) -> float:
    optimizer = torch.optim.AdamW(model.parameters(), 1e-5)
    scaler = torch.amp.GradScaler(inputs.device.type, 256, enabled=precision == "fp16")

    def train() -> None:
        with observer():
            for _ in range(25):
                optimizer.zero_grad()
                with autocast(inputs.device, precision):
                    loss = model(inputs).float().square().mean()
                scaler.scale(loss).backward()
                scaler.step(optimizer)
                scaler.update()

    with ampteach.emulate_cuda() if precision == "fp16" else nullcontext():
        return seconds(train)


def widgets() -> None:
    print("\nFrom moving a control to the finished figure, over every stop of every control")
    for name in cases.NAMES:
        explorer, times = Explorer(cases.find(name), 0, choose_device()), {}
        for key, control in explorer.controls.items():
            for index, (label, value) in enumerate(control.options):
                if value != explorer.case.parameter(key).default:
                    times[f"{key} {label}"] = seconds(partial(setattr, control, "index", index))
            explorer.reset_button.click()
        slowest, median = max(times, key=times.__getitem__), statistics.median(times.values())
        print(f"  {name:12} median {median:.1f} s, slowest {times[slowest]:.1f} s ({slowest})")


def lessons() -> None:
    print("\nRun All, with the kernel's start")
    for path in sorted(bundled.folder("notebooks").glob("*.ipynb")):
        client = NotebookClient(nbformat.read(path, as_version=4))
        print(f"  {path.stem:24}{seconds(client.execute):4.0f} s")


if __name__ == "__main__":
    print(describe(choose_device()), f"Threads: {torch.get_num_threads()}.")
    for part in (emulation, watching, widgets, lessons):
        if part.__name__ in sys.argv[1:] or len(sys.argv) == 1:
            part()
