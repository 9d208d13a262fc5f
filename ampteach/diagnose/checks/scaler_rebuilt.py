"""A GradScaler that is constructed inside the loop."""

from collections.abc import Iterator
from dataclasses import dataclass
from weakref import WeakKeyDictionary

from torch.amp import GradScaler

from ampteach.diagnose.core.check import Check, at_once
from ampteach.diagnose.core.events import ScalerBuilt, ScalerStep
from ampteach.diagnose.core.faults import Fault, Kind, Moment
from ampteach.diagnose.core.optimizers import OptimizerRecord
from ampteach.diagnose.core.run import Run
from ampteach.diagnose.core.sites import Site

SCALER_REBUILT = Kind(
    "scaler_rebuilt",
    order=10,
    heading="The GradScaler is built again and again",
    found_when="The GradScaler is replaced by a new one at least twice, and its state is lost "
    "each time.",
    fix="scaler = torch.amp.GradScaler(device.type)  # once, before the loop",
    lesson="03_init_scale",
)
REPLACEMENTS = 2


@dataclass
class _History:
    """Of the scalers that have stepped one optimizer."""

    scaler: GradScaler
    since: Moment
    steps: int = 0
    replaced: int = 0
    began: Moment | None = None  # the first step of the first scaler that was thrown away


class ScalerRebuilt(Check):
    def __init__(self, run: Run) -> None:
        super().__init__(run)
        self._built_at: WeakKeyDictionary[GradScaler, Site] = WeakKeyDictionary()
        self._histories: WeakKeyDictionary[OptimizerRecord, _History] = WeakKeyDictionary()

    @at_once(ScalerBuilt)
    def built(self, event: ScalerBuilt) -> None:
        self._built_at[event.scaler] = event.site

    @at_once(ScalerStep)
    def step(self, event: ScalerStep) -> Iterator[Fault]:
        """This waits for the device, but only when the scaler is a new one."""
        scaler = event.scaler
        history = self._histories.setdefault(event.optimizer, _History(scaler, event.when))
        if history.scaler is not scaler:
            if scaler in self._built_at and _forgets(history, scaler):
                history.began = history.began or history.since
                history.replaced += 1
            if history.began and history.replaced >= REPLACEMENTS:
                cause = (
                    "A new GradScaler is constructed inside the loop, so it forgets every "
                    f"reduction of the loss scale and starts from {scaler.get_scale():g} again. "
                    "Whenever that scale overflows, the step is skipped."
                )
                site = self._built_at.get(scaler, event.site)._replace(module=None)
                yield Fault(SCALER_REBUILT.name, history.began, "loop", site, cause)
            history.scaler, history.since, history.steps = scaler, event.when, 0
        history.steps += 1


def _forgets(history: _History, new: GradScaler) -> bool:
    """A new scaler that carries on from the old one's state, as on resuming, is no fault."""
    old = history.scaler
    if old.get_scale() != new.get_scale():
        return True
    return history.steps == 1 and new.state_dict() != old.state_dict()
