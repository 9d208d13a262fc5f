"""What every notebook does: pick the device, and run the controls."""

import torch

from ampteach.cases.runner import run
from ampteach.errors import UnsupportedError
from ampteach.precision.device import choose_device, describe, turn_off_tf32
from ampteach.training.record import Run


def start(device: str | None = None) -> torch.device:
    """Say where this lesson runs, and return that device. On a GPU, fp32 then means no TF32."""
    chosen = choose_device(device)
    if chosen.type == "cuda":
        turn_off_tf32()
    print(describe(chosen))
    return chosen


def controls(case: str, *variants: str, device: torch.device, seed: int = 0) -> dict[str, Run]:
    """`ampteach.run` for each variant. One that the device cannot run is left out, with a note."""
    runs = {}
    for variant in variants:
        try:
            runs[variant] = run(case, variant, seed, device)
        except UnsupportedError as error:
            print(f"Skipping the {variant} control: {error}.")
    return runs
