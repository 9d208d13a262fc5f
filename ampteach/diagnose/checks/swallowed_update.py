"""16-bit weights that stay where they are although their gradients are not zero."""

from collections.abc import Iterator
from dataclasses import dataclass
from weakref import WeakKeyDictionary, ref

import torch
from torch import Tensor

from ampteach.diagnose.core.check import Check, at_once, when_read
from ampteach.diagnose.core.events import StepEnd, Update
from ampteach.diagnose.core.faults import Fault, Kind, Moment, Suspicion, Verdict
from ampteach.diagnose.core.optimizers import OptimizerRecord
from ampteach.diagnose.core.run import Run
from ampteach.diagnose.core.tensors import HALF, describe, local
from ampteach.diagnose.rerun import causes

SWALLOWED_UPDATE = Kind(
    "swallowed_update",
    order=210,
    heading="Updates are too small for 16-bit weights",
    found_when="90% of the elements of a 16-bit weight do not change on 8 updates in a row, "
    "although they have gradients. With an optimizer from outside torch, it is found when a third "
    "of the update is lost on 6 steps in a row and nothing compensates for that.",
    fix="model.float()  # keep the weights in fp32, and compute under torch.autocast",
    lesson="08_bf16",
)
SAMPLE = 2048  # entries of each weight
FEWEST_ENTRIES = 8
STUCK_SHARE, STUCK_UPDATES = 0.9, 8


@dataclass
class _Stuck:
    since: Moment
    updates: int = 0


class SwallowedUpdate(Check):
    def __init__(self, run: Run) -> None:
        super().__init__(run)
        self._before: list[tuple[Tensor, Tensor, Tensor]] = []  # weight, sample, has a gradient
        self._stuck: WeakKeyDictionary[OptimizerRecord, _Stuck] = WeakKeyDictionary()

    def wants_close_step(self) -> bool:
        return bool(self._stuck)

    @at_once(Update)
    def sample(self, event: Update) -> None:
        self._before = []
        judged = event.close and (event.optimizer.is_stock or not self.run.full)
        for group in event.optimizer.groups() if judged else ():
            lr = group.get("lr")
            moving = lr > 0 if isinstance(lr, Tensor) else bool(lr is None or lr > 0)
            for p in group["params"] if moving is not False else ():
                if p.dtype in HALF and p.grad is not None and not p.grad.is_sparse:
                    weight, gradient = local(p), local(p.grad)
                    if weight is not None and gradient is not None:
                        pushed = (_sample(gradient) != 0) & moving
                        self._before.append((weight, _sample(weight).clone(), pushed))

    @at_once(StepEnd)
    def count(self, event: StepEnd) -> None:
        before, self._before = self._before, []
        for weight, old, pushed in before:
            counts = torch.stack([pushed & (_sample(weight) == old), pushed]).sum(1)
            event.readings.add("unmoved and pushed", self.run.meter.values(counts))
        event.readings.about["unmoved and pushed"] = [ref(weight) for weight, *_ in before]

    @when_read(StepEnd)
    def judge(self, event: StepEnd) -> Iterator[Verdict]:
        if not event.close or event.skipped or event.ruined:
            return
        counts = event.readings["unmoved and pushed"]
        rows = zip(
            counts[::2], counts[1::2], event.readings.about["unmoved and pushed"], strict=True
        )
        shares = [
            (unmoved / pushed, w()) for unmoved, pushed, w in rows if pushed >= FEWEST_ENTRIES
        ]
        share, weight = max(shares, key=lambda pair: pair[0], default=(0, None))
        if weight is None or share < STUCK_SHARE:
            self._stuck.pop(event.optimizer, None)
            return
        stuck = self._stuck.setdefault(event.optimizer, _Stuck(event.when))
        stuck.updates += 1
        if stuck.updates < STUCK_UPDATES:
            return
        del self._stuck[event.optimizer]
        if not event.optimizer.is_stock:
            # It may carry over what does not land. Only its operators can tell.
            yield Suspicion()
            return
        cause = (
            f"On {STUCK_UPDATES} updates in a row, {share:.0%} of the entries of "
            f"{self.run.name_of(weight) or 'a weight'} that had a gradient did not change. "
            f"{causes.smallest_change(weight.dtype, 'weight')}"
        )
        yield Fault(
            SWALLOWED_UPDATE.name,
            stuck.since,
            "optimizer",
            self.run.at_weight(event.site, weight),
            cause,
            operands=[describe(weight)],
            fix=self.run.upcast_fix(),
            reached="the weights",
        )


def _sample(tensor: Tensor) -> Tensor:
    return tensor.reshape(-1)[:: max(1, tensor.numel() // SAMPLE)]
