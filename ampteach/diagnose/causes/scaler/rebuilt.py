"""A GradScaler that is constructed inside the loop, and forgets what the last one had learned.

A new scaler for a new phase or fold is sound, and so is one that loads a checkpoint. It is a fault
where the search for the scale costs a large share of the steps, or where no scaler lives to see a
second step.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from weakref import WeakKeyDictionary, ref

from torch import UntypedStorage
from torch.amp import GradScaler

from ampteach.diagnose.core.faults import Fault, Kind, Moment
from ampteach.diagnose.core.loop.check import Check, at_once, when_read
from ampteach.diagnose.core.loop.events import ScalerBuilt, ScalerStep, StepEnd
from ampteach.diagnose.core.loop.optimizers import OptimizerRecord
from ampteach.diagnose.core.loop.run import Run
from ampteach.diagnose.core.loop.summary import Summary
from ampteach.diagnose.core.sites import Site

SCALER_REBUILT = Kind(
    "scaler_rebuilt",
    heading="The GradScaler is built again and again",
    found_when="The GradScaler is replaced at least twice by a new one that loads no state. Either "
    "that happens on every step, or the new scalers skip a quarter of their steps (half, if the "
    "optimizer is new too) to find the scale again. Fewer such skips are an observation.",
    fix="scaler = torch.amp.GradScaler(device.type)  # once, before the loop",
    lesson="03_init_scale",
)
REPLACEMENTS = 2
LOST_SHARE, LOST_SHARE_WITH_NEW_OPTIMIZERS = 0.25, 0.5


@dataclass
class _History:
    """Of the scalers that have stepped one set of weights, through whichever optimizer."""

    began: Moment
    scaler: GradScaler | None = None
    optimizer: ref[OptimizerRecord] | None = None
    passes: int = 0  # backward passes before its latest step
    overflowed_at: float = float("inf")  # the lowest scale
    searching: bool = False  # the scaler is a replacement, and has applied no update yet
    replaced: int = 0
    steps: int = 0  # of the replacements
    lost: int = 0  # of those, at a scale that an earlier scaler had seen overflow
    fault: Fault | None = None


class ScalerRebuilt(Check):
    def __init__(self, run: Run) -> None:
        super().__init__(run)
        self._built: WeakKeyDictionary[GradScaler, tuple[Site, int]] = WeakKeyDictionary()
        self._by_weight: WeakKeyDictionary[UntypedStorage, _History] = WeakKeyDictionary()
        self._histories: WeakKeyDictionary[OptimizerRecord, _History] = WeakKeyDictionary()

    @at_once(ScalerBuilt)
    def built(self, event: ScalerBuilt) -> None:
        self._built[event.scaler] = event.site._replace(module=None), event.when.backward_passes
        if event.loaded:
            del self._built[event.scaler]

    @at_once(ScalerStep)
    def find_history(self, event: ScalerStep) -> None:
        if event.optimizer not in self._histories and (storage := event.optimizer.first_storage()):
            history = self._by_weight.setdefault(storage, _History(event.when))
            self._histories[event.optimizer] = history

    @when_read(StepEnd)
    def judge(self, event: StepEnd) -> Iterator[Fault]:
        history, scaler = self._histories.get(event.optimizer), event.scaler
        if history is None or scaler is None:
            return
        (scale,) = event.readings["scale"]
        if scaler is not history.scaler:
            site, built = self._built.get(scaler, (event.site, -1))
            history.searching = history.scaler is not None and built >= history.passes
            history.replaced += history.searching
            if history.searching and history.replaced >= REPLACEMENTS:
                history.fault = _fault(history, site, scale)
                same = history.optimizer is not None and history.optimizer() is event.optimizer
                share = LOST_SHARE if same else LOST_SHARE_WITH_NEW_OPTIMIZERS
                every_step = same and history.steps < history.replaced
                if every_step or history.lost >= share * history.steps:
                    yield history.fault
        history.scaler, history.optimizer = scaler, ref(event.optimizer)
        history.passes = event.when.backward_passes
        history.steps += bool(history.replaced)
        history.searching &= event.skipped
        if history.searching and scale >= history.overflowed_at:
            history.lost += 1
        elif event.skipped:
            history.overflowed_at = min(history.overflowed_at, scale)

    def sum_up(self, summary: Summary) -> None:
        faults = [h.fault for h in self._by_weight.values() if h.fault and h.lost]
        summary.observations += faults[:1]


def _fault(history: _History, site: Site, scale: float) -> Fault:
    cause = (
        "A new GradScaler is constructed inside the loop, so it forgets every reduction of the "
        f"loss scale and starts from {scale:g} again. Whenever that scale overflows, the step is "
        "skipped."
    )
    return Fault(SCALER_REBUILT.name, history.began, "loop", site, cause, fix=SCALER_REBUILT.fix)
