"""Internal: the failures, and the code that declares, runs and verifies them.

Each failure is one file in `small`, and some have a larger version in `full`. `probes` holds the
side experiments of their claims, and `verification` is `ampteach verify`.
"""

import importlib
from typing import TYPE_CHECKING

from ampteach.errors import UsageError, unknown

if TYPE_CHECKING:
    from ampteach.cases.declaration import Case

NAMES = (
    "underflow",
    "frozen_bn",
    "init_scale",
    "bn_nan",
    "multi_loss",
    "syncbn_ddp",
    "lbfgs",
    "pure_bf16",
    "rope_bf16",
    "logit_growth",
    "fp8",
)
SIZES = {"small": NAMES, "full": ("frozen_bn", "init_scale", "bn_nan", "multi_loss", "syncbn_ddp")}


def check_name(name: str, size: str = "small") -> str:
    """Needs no torch, so that a misspelt name is refused at once."""
    if name not in NAMES:
        raise unknown("case", name, NAMES)
    if not isinstance(size, str) or size not in SIZES:
        raise unknown("size", size, SIZES)
    if name not in SIZES[size]:
        raise UsageError(f"{name} has no full size; those that do are {', '.join(SIZES[size])}")
    return name


def find(name: str, size: str = "small") -> "Case":
    check_name(name, size)
    case: Case = importlib.import_module(f"ampteach.cases.{size}.{name}").CASE
    return case
