"""`ampteach.run`: train one variant of one case."""

from collections.abc import Callable
from contextlib import closing
from typing import Any

import torch

from ampteach import cases
from ampteach.cases.declaration import Case, Settings
from ampteach.cases.parameters import SEED
from ampteach.precision.conditions import conditions
from ampteach.precision.device import choose_device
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
    with conditions(device), closing(case.train(Settings(**settings), seed, device)) as steps:
        for record in steps:
            record.variant, record.seed, record.settings = variant, seed, settings
            record.label = case.variants[variant].label
            if after_step is not None:
                after_step(record)
    return record
