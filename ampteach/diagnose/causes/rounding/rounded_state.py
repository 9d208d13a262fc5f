"""Optimizer state that has been through 16 bits, as when it was saved or offloaded in them."""

from collections.abc import Iterator
from itertools import compress, product
from typing import Any
from weakref import WeakKeyDictionary, ref

import torch
from torch import Tensor

from ampteach.diagnose.core import _torch_private as private
from ampteach.diagnose.core.check import Check, at_once, explains, when_read
from ampteach.diagnose.core.events import StepEnd, Update
from ampteach.diagnose.core.faults import Damage, Fault, Kind
from ampteach.diagnose.core.optimizers import OptimizerRecord
from ampteach.diagnose.core.run import Run
from ampteach.diagnose.core.tensors import HALF, NAMES, local

ROUNDED_STATE = Kind(
    "rounded_state",
    heading="The optimizer's state was rounded to 16 bits",
    found_when="Adam's second moment holds only fp16 values, and is 0 where the first moment is "
    "not. Also when fp32 optimizer state holds only 16-bit values and the next update is "
    "non-finite.",
    fix="torch.save(optimizer.state_dict(), path)  # in fp32, wherever it is saved or moved\n"
    "# If only a 16-bit copy is left, build a new optimizer instead of loading it.",
    lesson="01_floats_and_scaling",
    only_once=True,
)
SAMPLE = 2**16  # entries of each moment
FEWEST_ENTRIES = 8  # so that fitting 16 bits is no chance
OVERSIZED = 30  # times the learning rate; Adam's own steps stay below about 7
_FIRST = ("exp_avg", "m", "m1", "mu", "first_moment", "momentum", "grad_avg")
_SECOND = ("exp_avg_sq", "v", "m2", "nu", "second_moment", "variance", "square_avg")


def _moments(state: Any) -> tuple[Tensor, Tensor] | None:
    if not isinstance(state, dict):
        return None
    first, second = (
        local(next((state[key] for key in keys if key in state), None))
        for keys in (_FIRST, _SECOND)
    )
    return (
        None if first is None or second is None or first.shape != second.shape else (first, second)
    )


class RoundedState(Check):
    """Looks when the state has been loaded or changed between two updates, and when it is fp16."""

    def __init__(self, run: Run) -> None:
        super().__init__(run)
        self._left: WeakKeyDictionary[OptimizerRecord, tuple[Any, int]] = WeakKeyDictionary()

    def _probe(self, record: OptimizerRecord) -> Tensor | None:
        """One second moment stands for all."""
        states = getattr(record.live(), "state", {}).values()
        return next((pair[1] for pair in map(_moments, states) if pair), None)

    @at_once(StepEnd)
    def remember(self, event: StepEnd) -> None:
        if (probe := self._probe(event.optimizer)) is not None:
            self._left[event.optimizer] = ref(probe.untyped_storage()), private.version(probe)

    @at_once(Update)
    def measure(self, event: Update) -> None:
        record = event.optimizer
        if (probe := self._probe(record)) is None:
            return
        storage, version = self._left.get(record, (lambda: None, 0))
        untouched = storage() is probe.untyped_storage() and version == private.version(probe)
        if untouched and not (event.close and probe.dtype == torch.float16):
            return
        found = event.readings.about["moments"] = []
        for group in record.groups():
            for weight in group["params"]:
                if pair := _moments(record.live().state.get(weight)):  # type: ignore[union-attr]
                    eps = group.get("eps")
                    numbers = _read(*pair, eps if isinstance(eps, float) and eps else 1e-8)
                    event.readings.add("moments", self.run.meter.values(numbers))
                    found.append((ref(weight), self.run.casts.of_one_like(pair[1], torch.float16)))

    @when_read(Update)
    def judge(self, event: Update) -> Iterator[Fault]:
        numbers = event.readings["moments"]
        rows = zip(
            *(numbers[n::3] for n in range(3)),
            event.readings.about.get("moments", ()),
            strict=False,
        )
        hit = [row for row in rows if row[0] and row[2] > OVERSIZED]
        if not hit:
            return
        _, lost, ratio, (weight, cast) = max(hit, key=lambda row: row[2])
        name = (weight() is not None and self.run.name_of(weight())) or "a weight"
        cause = (
            f"The second moment of {name} holds only fp16 values, and fp16 rounds anything below "
            f"3e-08 to 0. In {lost:.0f} entries it is 0 while the first moment is not. "
            f"{event.optimizer.name} divides the first moment by the square root of the second, "
            f"so a step there can be up to {ratio:.2g} times the learning rate."
        )
        site, fix = cast or event.site, None
        if (live := weight()) is not None and live.dtype == torch.float16:
            cause += " The state is fp16 because the weights are."
            site = self.run.casts.of(live) or self.run.at_weight(event.site, live)
            fix = self.run.upcast_fix()
        elif not cast:
            cause += " The cast itself was not seen: look at how the state is stored."
        op = f"{event.optimizer.name}.step"
        yield Fault(
            ROUNDED_STATE.name,
            event.when,
            "optimizer",
            site,
            cause,
            op,
            fix=fix,
            reached="the optimizer's state",
        )


class RoundedBeforeFailure(Check):
    """For any optimizer: looks at state that has been replaced, in case the next update fails."""

    def __init__(self, run: Run) -> None:
        super().__init__(run)
        self._left: WeakKeyDictionary[OptimizerRecord, list[Any]] = WeakKeyDictionary()
        self._rounded: Fault | None = None  # if that is true of the latest update

    def _probes(self, record: OptimizerRecord) -> dict[str, Tensor]:
        """One weight's state stands for all."""
        state = next(iter(getattr(record.live(), "state", {}).values()), None)
        parts = {key: local(part) for key, part in state.items()} if type(state) is dict else {}
        return {
            key: part
            for key, part in parts.items()
            if part is not None and part.dtype == torch.float32 and part.numel() >= FEWEST_ENTRIES
        }

    def _marks(self, record: OptimizerRecord) -> list[Any]:
        probes = self._probes(record).values()
        return [(ref(part.untyped_storage()), private.version(part)) for part in probes]

    @at_once(StepEnd)
    def remember(self, event: StepEnd) -> None:
        self._left[event.optimizer] = self._marks(event.optimizer)

    @at_once(Update)
    def measure(self, event: Update) -> None:
        if self._left.get(event.optimizer) == self._marks(event.optimizer):
            return
        tried = event.readings.about["fits 16 bits"] = []
        for (key, part), dtype in product(self._probes(event.optimizer).items(), HALF):
            fits = (part.to(dtype) == part).all() & (part != part.round()).any()
            event.readings.add("fits 16 bits", self.run.meter.values(fits))
            tried.append((key, dtype, self.run.casts.of_one_like(part, dtype)))

    @when_read(Update)
    def see(self, event: Update) -> None:
        tried = event.readings.about.get("fits 16 bits", ())
        fitting = list(compress(tried, event.readings["fits 16 bits"]))
        self._rounded = None
        if fitting:
            # What fits bf16 often fits fp16 too.
            key, dtype, cast = max(fitting, key=lambda row: row[1] == torch.bfloat16)
            cause = (
                f"Just before this update, {event.optimizer.name}'s {key} held only "
                f"{NAMES[dtype]} values, so it was rounded to that dtype earlier. The gradients "
                "were finite, but the update is not. The update was not repeated with unrounded "
                "state."
            )
            site, op = cast or event.site, f"{event.optimizer.name}.step"
            self._rounded = Fault(ROUNDED_STATE.name, event.when, "optimizer", site, cause, op)

    @explains(Damage)
    def explain(self, damage: Damage) -> Fault | None:
        origin = damage.origin
        unexplained = origin and ROUNDED_STATE.may_replace(origin) and origin.fix is None
        return self._rounded if unexplained else None


def _read(first: Tensor, second: Tensor, eps: float) -> Tensor:
    """Whether `second` fits fp16 exactly, how many entries are lost, and the largest step there."""
    stride = max(1, first.numel() // SAMPLE)
    first, second = (t.reshape(-1)[::stride].float() for t in (first, second))
    lost = (second == 0) & (first != 0)
    exact = (second.half() == second).all()
    return torch.stack([exact.float(), lost.sum().float(), (first.abs() * lost).max() / eps])
