"""An operator that keeps its own sums in 16 bits, as a sum by index does."""

from collections.abc import Iterator

from torch import Tensor

from ampteach.diagnose.causes.rounding.swallowed_sum import SWALLOWED_SUM
from ampteach.diagnose.core.faults import Fault
from ampteach.diagnose.core.loop.check import Check, at_once
from ampteach.diagnose.core.loop.events import Computed, Overwrite
from ampteach.diagnose.core.loop.run import Run
from ampteach.diagnose.core.operators import Operator
from ampteach.diagnose.core.tensors import HALF, NAMES, holds_numbers, readable, tensors_in
from ampteach.diagnose.experiment.distance import percent, relative_error
from ampteach.diagnose.experiment.rerun.causes import SUMS
from ampteach.diagnose.experiment.rerun.shadows import call_in_fp32

SHORTFALL = 0.1
MOST_ENTRIES = 2**25  # of a result that is computed again


def _sums(operator: Operator) -> bool:
    return operator.name in SUMS


def _is_judged(tensor: object) -> bool:
    return readable(tensor) and tensor.dtype in HALF and tensor.numel() <= MOST_ENTRIES


class SumByIndex(Check):
    def __init__(self, run: Run) -> None:
        super().__init__(run)
        self._before: Tensor | None = None

    @at_once(Overwrite, operators=lambda operator: _sums(operator) and operator.in_place)
    def before(self, event: Overwrite) -> None:
        adds = _adds(event.operator, event.args, event.kwargs)
        self._before = event.args[0].float() if adds and _is_judged(event.args[0]) else None

    @at_once(Computed, operators=_sums)
    def judge(self, computed: Computed) -> Iterator[Fault]:
        call, before, self._before = computed.call, self._before, None
        if not (call.results and _is_judged(result := call.results[0])):
            return
        if call.operator.mutable and before is None:
            return
        plain = all(map(holds_numbers, tensors_in(call.args)))
        if not plain or not _adds(call.operator, call.args, call.kwargs):
            return
        args = call.args if before is None else (before.clone(), *call.args[1:])
        wide = call_in_fp32(call.operator, args, call.kwargs)
        landed, due = (result.float(), wide) if before is None else (result - before, wide - before)
        error = relative_error(landed, due)
        if SHORTFALL < error < float("inf") and landed.norm() < (1 - SHORTFALL / 2) * due.norm():
            cause = (
                f"{call.name} accumulates in {NAMES[result.dtype]}. Once a sum is large, further "
                f"additions are rounded away. The largest sum is {due.abs().max().item():.4g} in "
                f"fp32, but {landed.abs().max().item():.4g} here. The relative error is "
                f"{percent(error)}."
            )
            fix = "total = total.float()  # sum in fp32: both the target and the values added"
            if call.phase == "backward":
                cause = f"In this line's backward pass, {cause}"
                fix = "table = table.float()  # look up from fp32, so that backward sums in fp32"
            phase = "backward" if call.phase == "backward" else "forward"
            yield call.fault(SWALLOWED_SUM.name, cause, fix=fix, phase=phase)


def _adds(operator: Operator, args: tuple[object, ...], kwargs: dict[str, object]) -> bool:
    return "index_put" not in operator.name or operator.named(args, kwargs).get("accumulate", False)
