"""Gradients that are divided by the loss scale twice."""

from collections.abc import Iterator

from ampteach.diagnose.core.check import Check, when_read
from ampteach.diagnose.core.events import Unscale
from ampteach.diagnose.core.faults import Fault, Kind

UNSCALED_TWICE = Kind(
    "unscaled_twice",
    order=40,
    heading="Gradients are unscaled twice",
    found_when="Gradients are divided by the loss scale twice.",
    fix="# Give each weight to one optimizer. Once for each update, after the last backward():\n"
    "scaler.step(optimizer)  # this unscales\nscaler.update()\noptimizer.zero_grad()",
    lesson="05_multi_loss",
    effect_of=("stale_gradient", "scaler_misuse"),
)
LEAST_SCALE = 20  # below this, a division by the scale may be one by a count of batches


class UnscaledTwice(Check):
    @when_read(Unscale)
    def judge(self, event: Unscale) -> Iterator[Fault]:
        if event.has_leftovers:
            site = event.site
            why = "they were unscaled and then not zeroed"
            if len(self.run.optimizers) > 1:
                why = f"either two optimizers share them, or {why}"
            cause = f"Some gradients are divided by the loss scale a second time: {why}."
        elif event.divided_by_scale and event.readings["scale"][0] > LEAST_SCALE:
            site = event.writer or event.site
            cause = "The gradients are divided by the loss scale here, and again by the scaler."
        else:
            return
        yield Fault(UNSCALED_TWICE.name, event.when, "loop", site._replace(module=None), cause)
