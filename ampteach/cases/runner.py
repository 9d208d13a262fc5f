"""`ampteach.run`: train one variant of one case."""

import sys
from collections.abc import Callable
from contextlib import ExitStack, closing
from typing import Any

import torch

from ampteach import cases
from ampteach.cases.declaration import Case, Settings, Steps
from ampteach.cases.parameters import SEED
from ampteach.cases.progress import ProgressBar
from ampteach.errors import UsageError
from ampteach.precision.conditions import conditions
from ampteach.precision.device import choose_device
from ampteach.training.record import Run


def run(
    case: str,
    variant: str = "broken",
    seed: int = 0,
    device: str | torch.device | None = None,
    *,
    size: str = "small",
    **parameters: Any,
) -> Run:
    """Train a variant of a case, and return its `history`, `metrics` and `model`.

    `device` defaults to CUDA if there is one, else the CPU with CUDA's rules emulated.
    `size="full"` trains the thread's own architecture, with a progress bar; its weights are random
    unless `weights` is "torchvision", "hf:OWNER/NAME" or a file. `parameters` override the
    variant's. An unknown name or a value out of range raises ValueError before anything is trained.
    The global random state is left alone.
    """
    found = cases.find(case, size)
    if size == "small" and (misplaced := sorted({"weights", "resolution"} & parameters.keys())):
        raise UsageError(f'{misplaced[0]} is for the threads\' own models; add size="full"')
    return train(found, variant, parameters, seed, choose_device(device))


def set_up(settings: dict[str, Any]) -> str:
    """A full-size run's resolution and weights, in words; nothing for a small one."""
    if "weights" not in settings:
        return ""
    source = settings["weights"]
    weights = f"weights from {source}" if source else "random weights, not pre-trained"
    return f"{settings['resolution']} px, {weights}"


def steps_of(
    case: Case, variant: str, parameters: dict[str, Any], seed: int, device: torch.device
) -> Steps:
    """Yield the run after every step. Advance it only inside `conditions(device)`."""
    settings, seed = case.settings(variant, parameters, device), int(SEED.check(seed))
    with closing(case.train(Settings(**settings), seed, device)) as steps:
        for record in steps:
            record.variant, record.seed, record.settings = variant, seed, settings
            record.label = case.variants[variant].label
            yield record


def train(
    case: Case, variant: str, parameters: dict[str, Any], seed: int, device: torch.device
) -> Run:
    """As `run`, for a case and a device that have been looked up."""
    settings, seed = case.settings(variant, parameters, device), int(SEED.check(seed))
    after_step: Callable[[Run], None] | None = None
    with ExitStack() as stack:
        stack.enter_context(conditions(device, one_thread=case.size == "small"))
        if case.size == "full":
            gpus = [device] if device.type == "cuda" else []
            stack.enter_context(torch.random.fork_rng(gpus))  # these networks have dropout
            torch.default_generator.manual_seed(seed)
            for gpu in gpus:
                with torch.cuda.device(gpu):
                    torch.cuda.manual_seed(seed)
            title = f"{case.name} {variant}, seed {seed}"
            print(f"{title}: {set_up(settings)}", file=sys.stderr, flush=True)
            after_step = stack.enter_context(closing(ProgressBar(title)))
        steps = stack.enter_context(closing(steps_of(case, variant, parameters, seed, device)))
        for record in steps:
            if after_step is not None:
                after_step(record)
    return record
