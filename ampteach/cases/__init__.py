"""Internal: one file for each failure, and the code that runs and verifies them."""

import importlib
from typing import TYPE_CHECKING

from ampteach.errors import unknown

if TYPE_CHECKING:
    from ampteach.cases.declaration import Case

NAMES = ("underflow", "frozen_bn", "init_scale", "bn_nan", "multi_loss", "syncbn_ddp", "lbfgs")


def check_name(name: str) -> str:
    """Needs no torch, so that a misspelt name is refused at once."""
    if name not in NAMES:
        raise unknown("case", name, NAMES)
    return name


def find(name: str) -> "Case":
    case: Case = importlib.import_module(f"ampteach.cases.{check_name(name)}").CASE
    return case
