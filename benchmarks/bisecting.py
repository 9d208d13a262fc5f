"""How many runs `bisect` needs for a cure of one line, and what each costs."""

import contextlib
import io
import math
import os
import re
import runpy
import statistics
import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path

import timing
import torch

import ampteach

ROUNDS, TARGET = 3, 1.5
SCRIPT = """
import os, torch, torchvision
from torch import nn

def run(half=os.environ.get("HALF", "1") == "1"):
    model = {model}.to("{device}")
    optimizer = torch.optim.AdamW(model.parameters())
    tokens = torch.zeros((), dtype=torch.bfloat16 if half else torch.float32)
    for _ in range({steps}):
        x = torch.randn({shape}, device="{device}")
        with torch.autocast("{device}", torch.bfloat16, enabled=half):
            y = model(x)
            loss = (y - y.detach().roll(1, 0)).float().square().mean()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        tokens += 257
    assert tokens.item() == 257 * {steps}

if __name__ == "__main__":
    run()
"""
MODELS = {
    "MLP of width 32": (
        "nn.Sequential(nn.Linear(8, 32), nn.ReLU(), nn.Linear(32, 1))",
        "32, 8",
        2500,
    ),
    "transformer, 4 layers": (
        "nn.TransformerEncoder(nn.TransformerEncoderLayer(128, 4, 512, batch_first=True), 4)",
        "8, 64, 128",
        30,
    ),
    "ResNet-18": ("torchvision.models.resnet18()", "8, 3, 64, 64", 12),
}
_EMULATED = """import ampteach, runpy
with ampteach.emulate_cuda(redirect=True):
    runpy.run_path("train.py", run_name="__main__")"""
_RUN = re.compile(r"(?m)^run \d+: (.*): \w+ \(([\d.]+) s")


def runs(device: torch.device) -> None:
    print("\nbisect: each run over an unobserved one in the same precision")
    for name, (model, shape, steps) in MODELS.items():
        with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
            text = SCRIPT.format(model=model, shape=shape, steps=steps, device=device.type)
            Path("train.py").write_text(text)
            print(f"  {name}, in Python: {_in_python(Path('train.py').absolute())}")
            print(f"  {name}, the command: {_as_command()}")


def _in_python(file: Path) -> str:
    run = runpy.run_path(str(file))["run"]

    def unobserved(half: bool) -> None:
        with contextlib.suppress(AssertionError):
            run(half)

    with ampteach.emulate_cuda(), contextlib.redirect_stdout(io.StringIO()) as progress:
        unobserved(True)
        actions = {"16 bits": partial(unobserved, True), "fp32": partial(unobserved, False)}
        times = timing.interleaved(actions, ROUNDS)
        result = ampteach.bisect(run)
    budget = 10 + 2 * math.log2(result.candidates)
    assert result.patch and len(result.lines) == 1
    return f"{result.runs} runs, target {budget:.0f}; {_ratios(progress.getvalue(), times)}"


def _as_command() -> str:
    def unobserved(half: str) -> None:
        environment = os.environ | {"HALF": half}
        subprocess.run([sys.executable, "-c", _EMULATED], env=environment, capture_output=True)

    actions = {"16 bits": partial(unobserved, "1"), "fp32": partial(unobserved, "0")}
    times = timing.interleaved(actions, ROUNDS)
    command = [sys.executable, "-m", "ampteach", "bisect", "--emulate-cuda", "train.py"]
    return _ratios(
        subprocess.run(command, capture_output=True, text=True, check=True).stderr, times
    )


def _ratios(progress: str, times: dict[str, list[float]]) -> str:
    ratios = [
        (float(seconds) / statistics.median(times["fp32" if label == "fp32" else "16 bits"]), label)
        for label, seconds in _RUN.findall(progress)
    ]
    over = sum(ratio > TARGET for ratio, _ in ratios)
    worst, label = max(ratios)
    typical = timing.against([ratio for ratio, _ in ratios], " times", TARGET)
    return f"{typical}; {over} of {len(ratios)} over it, the slowest {worst:.2f} ({label})"
