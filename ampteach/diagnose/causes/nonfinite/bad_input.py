"""Non-finite values that were there before any arithmetic: in the data, or in the first weights."""

import math
from dataclasses import replace

from ampteach.diagnose.core.faults import OUTPUT, Damage, Fault, Kind
from ampteach.diagnose.core.loop.check import Check, explains, when_read
from ampteach.diagnose.core.loop.events import Backward, Event, Forward, Recovered
from ampteach.diagnose.core.loop.questions import Arrival
from ampteach.diagnose.core.loop.run import Run

BAD_INPUT = Kind(
    "bad_input",
    heading="The data is not finite",
    found_when="The inputs, the targets or the initial weights contain NaN or inf.",
    fix="known = data.isfinite()\n"
    "data = torch.where(known, data, 0)  # before any arithmetic; then mask the loss by known",
    lesson="07_your_own_model",
)
_RELOAD = "model.load_state_dict(torch.load(earlier_checkpoint))  # in fp32"
_FROM_THE_START = (
    "{} was non-finite before any update: it came from loading, casting or initialising the model."
)


class BadInput(Check):
    def __init__(self, run: Run) -> None:
        super().__init__(run)
        self._bad_weight: str | None = None

    @explains(Arrival)
    def written(self, arrival: Arrival) -> Fault:
        call, details = arrival.call, {"phase": "input", "on_purpose": not arrival.nan}
        if arrival.is_weight:
            cause = _FROM_THE_START.format("A weight that this line uses")
            return call.fault(BAD_INPUT.name, cause, fix=_RELOAD, **details)
        earlier = arrival.tensor is not None
        if arrival.nan and not earlier and call.operator.arithmetic and not call.operator.moves:
            cause = "A Python number that this line uses is NaN. No watched operator produced it."
            fix = "assert math.isfinite(number)  # where it is computed"
            return call.fault(BAD_INPUT.name, cause, fix=fix, **details)
        where = "is already in a tensor that this line uses" if earlier else "enters the data here"
        cause = (
            f"{'NaN' if arrival.nan else 'An infinity'} {where}. No watched operator computed it: "
            "it comes from the data, or from code that ran before the watch, in a loader's worker "
            "or in another thread. Multiplying by a mask does not remove it, because 0 * NaN and "
            "0 * inf are both NaN."
        )
        fault = call.fault(BAD_INPUT.name, cause, only_moved=arrival.nan, **details)
        return replace(fault, site=fault.site._replace(module=None)) if earlier else fault

    @when_read(Forward)
    @when_read(Backward)
    def first_weights(self, event: Event) -> None:
        if "model weights" in event.readings:
            named = zip(
                event.readings.about["model weights"], event.readings["model weights"], strict=True
            )
            bad = (name for name, norm in named if not math.isfinite(norm))
            self._bad_weight = next(bad, self._bad_weight)

    @when_read(Recovered)
    def forget(self, event: Recovered) -> None:
        self._bad_weight = None

    @explains(Damage)
    def from_the_start(self, damage: Damage) -> Fault | None:
        name, origin = self._bad_weight, damage.origin
        if name is None or self.run.applied or damage.reached not in ("the loss", OUTPUT):
            return None
        if origin and not BAD_INPUT.may_replace(origin):
            return None  # it was seen being made, or it is a mask and the trouble is elsewhere
        place = damage.site._replace(module=name.rpartition(".")[0])
        cause = _FROM_THE_START.format(name)
        return Fault(
            BAD_INPUT.name, damage.when, "input", place, cause, fix=_RELOAD, ruins_weights=True
        )
