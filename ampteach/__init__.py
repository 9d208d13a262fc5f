"""Real mixed-precision failures, reproduced, explained by measurement and fixed.

Public: the names below, `ampteach.fixes` and `ampteach.lessons.<name>`. The other subpackages are
internal. Everything is imported on first use, so that training needs neither Jupyter nor
matplotlib and `--help` does not wait for torch. All but `run`, `explore` and the lessons need only
torch.
"""

import importlib
from typing import TYPE_CHECKING, Any

from ampteach import requirements

if TYPE_CHECKING:
    from ampteach import fixes
    from ampteach.cases.runner import run
    from ampteach.comparing import Comparison, compare
    from ampteach.diagnose.bisect.entry import bisect
    from ampteach.diagnose.bisect.reporting.result import Bisection
    from ampteach.diagnose.report import Finding, Report
    from ampteach.diagnose.watch.session import FaultFound
    from ampteach.diagnose.watch.watcher import watch
    from ampteach.precision.emulation import emulate_cuda
    from ampteach.teaching.widgets.explorer import explore

__version__ = "0.1.0"
__all__ = [
    "Bisection",
    "Comparison",
    "FaultFound",
    "Finding",
    "Report",
    "bisect",
    "compare",
    "emulate_cuda",
    "explore",
    "fixes",
    "run",
    "watch",
]

_HOMES = {
    "Bisection": "ampteach.diagnose.bisect.reporting.result",
    "Comparison": "ampteach.comparing",
    "FaultFound": "ampteach.diagnose.watch.session",
    "Finding": "ampteach.diagnose.report",
    "Report": "ampteach.diagnose.report",
    "bisect": "ampteach.diagnose.bisect.entry",
    "compare": "ampteach.comparing",
    "emulate_cuda": "ampteach.precision.emulation",
    "explore": "ampteach.teaching.widgets.explorer",
    "run": "ampteach.cases.runner",
    "watch": "ampteach.diagnose.watch.watcher",
}


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module 'ampteach' has no attribute {name!r}")
    requirements.require_torch()
    if name == "fixes":
        return importlib.import_module("ampteach.fixes")
    return getattr(importlib.import_module(_HOMES[name]), name)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
