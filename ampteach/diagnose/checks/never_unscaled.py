"""Gradients that are applied with the loss scale still in them."""

import math
from collections.abc import Iterator

from ampteach.diagnose.core.check import Check, when_read
from ampteach.diagnose.core.events import Update
from ampteach.diagnose.core.faults import Fault, Kind

NEVER_UNSCALED = Kind(
    "never_unscaled",
    order=20,
    heading="Scaled gradients are applied",
    found_when="The optimizer applies gradients that were never divided by the loss scale.",
    fix="scaler.step(optimizer)  # not optimizer.step()\nscaler.update()",
    lesson="01_floats_and_scaling",
    fix_under={"accelerate": "optimizer = accelerator.prepare(optimizer)  # and step this one"},
)


class NeverUnscaled(Check):
    @when_read(Update)
    def judge(self, event: Update) -> Iterator[Fault]:
        if math.isclose(event.shrinkage or 0, 1) and event.readings["scale"] != [1]:
            cause = (
                "The loss was scaled, but optimizer.step() applies the gradients without unscaling."
            )
            site = event.site._replace(module=None)
            yield Fault(NEVER_UNSCALED.name, event.when, "loop", site, cause)
