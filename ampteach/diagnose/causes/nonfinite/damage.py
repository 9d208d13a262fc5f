"""A non-finite loss, and non-finite gradients that are applied. Other checks name the cause."""

from collections.abc import Iterator

from ampteach.diagnose.core.faults import Damage
from ampteach.diagnose.core.loop.check import Check, when_read
from ampteach.diagnose.core.loop.events import Backward, Update
from ampteach.diagnose.core.tensors import all_finite


class TrainingDamage(Check):
    @when_read(Backward)
    def loss(self, event: Backward) -> Iterator[Damage]:
        if not event.trial and not all_finite(event.readings["losses"]):
            origin = self.run.origin(event.losses)
            if event.probing and (origin is None or origin.scale_may_cure):
                return  # a penalty overflows with its gradient, and the scaler will back off
            yield Damage(origin, "the loss", event.when, "forward", event.site)

    @when_read(Update)
    def gradients(self, event: Update) -> Iterator[Damage]:
        if not all_finite(event.readings["gradients"]):
            origin = self.run.gradient_origin(event.optimizer)
            yield Damage(origin, "an applied update", event.when, "backward", event.site)
