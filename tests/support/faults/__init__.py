"""The test loops of `watch`, a file for each family. All model-labelled.

A faulty loop takes `fixed`, and returns its model, its optimizer and a function that takes a step.
A line that is to blame ends in `# here`. Where a docstring names a public report, the mechanism is
that report's and the code is our own.
"""

from support.faults import (
    accumulators,
    common,
    exceptions,
    loss_scale,
    preconditions,
    resolution,
    rounding,
    skips,
)
from support.faults.registry import FAULTY, HEALTHY

__all__ = ["FAULTY", "HEALTHY", "accumulators", "exceptions", "loss_scale", "preconditions"]
__all__ += ["common", "resolution", "rounding", "skips"]
