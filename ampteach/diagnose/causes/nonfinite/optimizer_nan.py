"""Finite gradients went into the optimizer, and something non-finite came out."""

import math
from collections.abc import Iterator
from dataclasses import replace
from weakref import WeakKeyDictionary, WeakSet

from torch import Tensor
from torch.optim import LBFGS

from ampteach.diagnose.core.faults import Damage, Fault, Kind, Moment
from ampteach.diagnose.core.loop.check import Check, at_once, when_read
from ampteach.diagnose.core.loop.events import Backward, StepEnd, Update
from ampteach.diagnose.core.loop.optimizers import OptimizerRecord
from ampteach.diagnose.core.loop.run import Run, Stage
from ampteach.diagnose.core.tensors import HALF, NAMES, all_finite, describe

OPTIMIZER_NAN = Kind(
    "optimizer_nan",
    heading="The optimizer step makes non-finite values",
    found_when="The gradients are finite, but the optimizer step makes the weights or the "
    "optimizer's state non-finite.",
    fix="torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)  # and check the lr",
    lesson="01_floats_and_scaling",
    fix_under={
        "trainer": "TrainingArguments(..., learning_rate=lower, max_grad_norm=1.0)",
        "lightning": "# Check the lr, and clip:\n"
        "def on_before_optimizer_step(self, optimizer):"
        "  # in the LightningModule\n    self.clip_gradients(optimizer, 1.0, 'norm')",
        "accelerate": "accelerator.clip_grad_norm_(model.parameters(), 1.0)  # and check the lr",
    },
)


class OptimizerNan(Check):
    def __init__(self, run: Run) -> None:
        super().__init__(run)
        self._bad_gradients = self._spoiled_late = self._trial_failed = False  # in this step
        self._suspect_state = False  # since the weights were last ruined
        self._bad_state: WeakSet[OptimizerRecord] = WeakSet()
        # The step after the latest one that left the state finite. Only sampled steps read it.
        self._unread_from: WeakKeyDictionary[OptimizerRecord, Moment] = WeakKeyDictionary()

    @when_read(Backward)
    def see_trial(self, event: Backward) -> None:
        self._trial_failed = event.trial and not all_finite(event.readings["losses"])

    @when_read(Update)
    def see_gradients(self, event: Update) -> None:
        self._bad_gradients = not all_finite(event.readings["gradients"])
        self._spoiled_late = not all_finite(event.readings["final gradients"])
        if not all_finite(event.readings["old state"]):
            self._bad_state.add(event.optimizer)
        elif "old state" in event.readings:
            self._bad_state.discard(event.optimizer)

    @at_once(Update)
    def read_old_state(self, event: Update) -> None:
        """After a rollback, the state may or may not have been restored too."""
        if self._suspect_state:
            event.readings.add("old state", self.run.meter.norms(event.optimizer.state()))

    @when_read(StepEnd)
    def judge(self, event: StepEnd) -> Iterator[Damage]:
        record, readings = event.optimizer, event.readings
        was_bad = record in self._bad_state
        self._suspect_state = bool(event.ruined) or (self._suspect_state and event.skipped)
        if not all_finite(readings["state"]):
            self._bad_state.add(record)
        elif "state" in readings:
            self._bad_state.discard(record)
            self._unread_from.pop(record, None)
        else:
            self._unread_from.setdefault(record, event.when)
        if event.skipped or self._bad_gradients or self.run.stage is Stage.DAMAGED:
            return
        in_weights = event.ruined or self._trial_failed
        if not in_weights and (was_bad or record not in self._bad_state):
            return
        if not self._trial_failed and (damage := self._before_the_step(event)):
            yield damage
            return
        since = None if in_weights else self._unread_from.get(record)
        cause = (
            f"The gradients were finite, and {record.name}'s step made the weights or its state "
            "non-finite."
        )
        if self.run.stage is not Stage.TRACING:
            cause = (
                f"The gradients were finite{' when the scaler checked them' * bool(event.scaler)}. "
                f"After {record.name}'s step, the weights or its state were non-finite."
            )
        if since:
            cause = (
                f"{record.name}'s state became non-finite on one of the steps from {since.step} to "
                f"{event.when.step}. It is read only on sampled steps."
            )
        fault = replace(self._fault(event, cause, was_bad), when=since or event.when)
        reached = "the weights" if in_weights else "the optimizer's state"
        yield Damage(fault, reached, event.when, "optimizer", event.site)

    def _before_the_step(self, event: StepEnd) -> Damage | None:
        """The loop may have written to the weights, or to gradients that a scaler had checked."""
        weights = event.optimizer.weights()
        ruined = [weights[position] for position in event.ruined] if weights else []
        if origin := self.run.origin(ruined):
            return Damage(origin, "the weights", event.when, "loop", event.site)
        if (origin := self.run.gradient_origin(event.optimizer)) or self._spoiled_late:
            return Damage(origin, "an applied update", event.when, "loop", event.site)
        return None

    def _fault(self, event: StepEnd, cause: str, state_was_bad: bool) -> Fault:
        record = event.optimizer
        op = f"{record.name}.step"
        fault = Fault(OPTIMIZER_NAN.name, event.when, "optimizer", event.site, cause, op)
        if (bad := _culprit(event)) is None:  # the optimizer is gone
            return fault
        more, fix, lesson = self._reason(record, bad, state_was_bad)
        site = self.run.at_weight(event.site, bad)
        if bad.dtype in HALF and fix == self.run.upcast_fix() and (cast := self.run.casts.of(bad)):
            more += f" The weights are cast to {NAMES[bad.dtype]} on this line."
            site = cast._replace(module=site.module)
        changes = {"site": site, "operands": [describe(bad)], "fix": fix, "lesson": lesson}
        return replace(fault, cause=f"{cause} {more}", **changes)  # type: ignore[arg-type]

    def _reason(
        self, record: OptimizerRecord, bad: Tensor, state_was_bad: bool
    ) -> tuple[str, str | None, str | None]:
        """A sentence, a fix and a lesson."""
        eps, dtype = record.groups()[0].get("eps"), NAMES[bad.dtype]
        if isinstance(record.live(), LBFGS):
            return (
                "It stepped to a point where the loss is not finite. A line search would test the "
                "point first.",
                'torch.optim.LBFGS(model.parameters(), line_search_fn="strong_wolfe")',
                "06_syncbn_ddp",
            )
        if not math.isfinite(record.rates.latest):
            return f"Its learning rate is {record.rates.latest}.", "# Fix the schedule.", None
        if state_was_bad:
            fix = 'optimizer.load_state_dict(checkpoint["optimizer"])  # or build a new optimizer'
            return "Its state was already non-finite, so a rollback must restore it too.", fix, None
        if isinstance(eps, float | int) and bad.new_tensor(eps, device="cpu") == 0:
            with_eps = f"torch.optim.{record.name}(model.parameters(), eps=1e-8)"
            lost = f"In {dtype} its eps of {eps:g}" if eps else "Its eps"
            return (
                f"{lost} is 0, and the square of a small gradient is 0 too, so the update divides "
                "by zero.",
                self.run.upcast_fix() if eps else with_eps,
                None,
            )
        if bad.dtype in HALF:
            sentence = f"They are stored in {dtype}, where a squared gradient or update overflows."
            return sentence, self.run.upcast_fix(), None
        advice = "Check the learning rate, its schedule and the gradient norm."
        if self.run.stage is not Stage.TRACING:
            advice += " Only the full level would see the loop itself write to those tensors."
        return advice, None, None


def _culprit(event: StepEnd) -> Tensor | None:
    """The first non-finite weight or, failing that, tensor of the state."""
    weights, state = event.optimizer.weights(), event.optimizer.state()
    if weights and event.ruined:
        return weights[event.ruined[0]]
    norms = zip(state, event.readings["state"], strict=False)
    return next(
        (t for t, norm in norms if not math.isfinite(norm)), weights[0] if weights else None
    )
