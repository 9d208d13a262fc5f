"""How long a reader waits: for an emulated step, for a widget and for a whole lesson."""

import statistics
import time
from collections.abc import Callable
from contextlib import nullcontext
from functools import partial

import nbformat
import torch
import torchvision
from nbclient import NotebookClient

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
    emulation()
    widgets()
    lessons()
