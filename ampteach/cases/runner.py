"""`ampteach.run`: train one variant of one case."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch

from ampteach import cases
from ampteach.cases.declaration import Case, Settings
from ampteach.cases.parameters import SEED
from ampteach.precision.device import choose_device, turn_off_tf32
from ampteach.precision.emulation import emulate_cuda
from ampteach.training.record import Run


def run(
    case: str,
    variant: str = "broken",
    seed: int = 0,
    device: str | torch.device | None = None,
    **parameters: Any,
) -> Run:
    """Train a variant of a case, and return its `history`, `metrics` and `model`.

    `device` defaults to CUDA if there is one, else the CPU with CUDA's rules emulated.
    `parameters` override the variant's. An unknown name or a value out of range raises ValueError
    before anything is trained. The global random state is left alone.
    """
    return train(cases.find(case), variant, parameters, seed, choose_device(device))


def train(
    case: Case,
    variant: str,
    parameters: dict[str, Any],
    seed: int,
    device: torch.device,
    after_step: Callable[[Run], None] | None = None,
) -> Run:
    """As `run`, and calls `after_step` as training goes. Raising from it cancels the run."""
    settings, seed = case.settings(variant, parameters), int(SEED.check(seed))
    with conditions(device):
        for record in case.train(Settings(**settings), seed, device):
            record.variant, record.seed, record.settings = variant, seed, settings
            record.label = case.variants[variant].label
            if after_step is not None:
                after_step(record)
    return record


@contextmanager
def conditions(device: torch.device) -> Iterator[None]:
    """What every run and measurement relies on, whatever the caller has switched on or off."""
    with ExitStack() as stack:
        stack.enter_context(turn_off_tf32() if device.type == "cuda" else emulate_cuda())
        # The models are too small to gain from more threads, and with one the figures do not
        # depend on the number of cores.
        stack.callback(torch.set_num_threads, torch.get_num_threads())
        torch.set_num_threads(1)
        stack.enter_context(torch.inference_mode(False))
        stack.enter_context(torch.enable_grad())
        if torch.is_autocast_enabled(device.type):
            # No weight cache: inside the caller's autocast it would outlive every update.
            stack.enter_context(torch.autocast(device.type, enabled=False, cache_enabled=False))
        stack.callback(torch.set_default_dtype, torch.get_default_dtype())
        torch.set_default_dtype(torch.float32)
        yield
