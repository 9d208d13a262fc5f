"""Whether the gradient that is applied depends on the loss scale, as it never should.

A gradient must carry the scale exactly once when the scaler unscales it, and not at all when the
optimizer applies it. `following` finds out what it carries: on sampled steps, and on any step on
which the loop scales or differentiates on a new line. The light level sees no operators. It asks
for them once, if the gradients' norm has changed between backward and unscaling.
"""

import math
from collections.abc import Iterator
from weakref import WeakKeyDictionary

from ampteach.diagnose.causes.scaler.floats import SCALE_READERS
from ampteach.diagnose.causes.scaler.following import Follower
from ampteach.diagnose.causes.scaler.powers import Power, Turn
from ampteach.diagnose.core.faults import Damage, Fault, Kind, Suspicion, Verdict
from ampteach.diagnose.core.loop import events
from ampteach.diagnose.core.loop.check import Check, at_once, explains, when_read
from ampteach.diagnose.core.loop.events import Event, Unscale, Update
from ampteach.diagnose.core.loop.optimizers import OptimizerRecord
from ampteach.diagnose.core.loop.readings import Readings
from ampteach.diagnose.core.loop.run import Run, Stage
from ampteach.diagnose.core.sites import Site
from ampteach.diagnose.core.tensors import finite

NEVER_UNSCALED = Kind(
    "never_unscaled",
    heading="Scaled gradients are applied",
    found_when="The optimizer applies gradients that are still multiplied by the loss scale.",
    fix="scaler.step(optimizer)  # not optimizer.step()\nscaler.update()",
    lesson="01_floats_and_scaling",
    fix_under={"accelerate": "optimizer = accelerator.prepare(optimizer)  # and step this one"},
)
CLIPPED_BEFORE_UNSCALE = Kind(
    "clipped_before_unscale",
    heading="Gradients are clipped while still scaled",
    found_when="Gradients that still contain the loss scale are clipped to a threshold that does "
    "not contain it, or are divided by their own norm, in the loop or in a hook.",
    fix="scaler.unscale_(optimizer)  # first, and then clip as before",
    lesson="01_floats_and_scaling",
    fix_under={
        "trainer": "TrainingArguments(..., max_grad_norm=max_norm)  # instead of your own clipping",
        "lightning": "# Instead of your own clipping, with automatic or with manual optimization:\n"
        "def on_before_optimizer_step(self, optimizer):  # Lightning has unscaled by then\n"
        '    self.clip_gradients(optimizer, max_norm, "norm")',
        "accelerate": "accelerator.clip_grad_norm_(model.parameters(), max_norm)  # it unscales",
    },
)
UNSCALED_TWICE = Kind(
    "unscaled_twice",
    heading="Gradients are unscaled twice",
    found_when="Gradients are divided by the loss scale twice: by the loop and by the scaler, or "
    "by two calls of the scaler with no `zero_grad()` in between.",
    fix="# Give each weight to one optimizer. Once for each update, after the last backward():\n"
    "scaler.step(optimizer)  # this unscales\nscaler.update()\noptimizer.zero_grad()",
    lesson="05_multi_loss",
)
LOST_SCALE = Kind(
    "lost_scale",
    heading="Part of the gradient is missing the loss scale",
    found_when="A loss term, the result of a custom backward, or a value added to `.grad` is not "
    "multiplied by the loss scale, but the scaler still divides it by that scale.",
    fix="scaler.scale(main + side).backward()  # scale the whole loss, or each part of it",
    lesson="01_floats_and_scaling",
)
KEPT_SCALE = Kind(
    "kept_scale",
    heading="Part of the loss is scaled twice",
    found_when="A value that already contains the loss scale goes into the loss: a scaled "
    "gradient (as in a gradient penalty) or a scaled loss term.",
    fix="scaler.scale(main + side).backward()  # scale once, after the terms are added",
    lesson="01_floats_and_scaling",
)
PINNED_STEPS = 3  # on which the norm must come out the same, to prove clipping by itself
_PENALTY = (
    "slopes = torch.autograd.grad(scaler.scale(output), inputs, create_graph=True)\n"
    "slopes = [slope / scaler.get_scale() for slope in slopes]  # before the penalty is formed"
)
_TOO_SMALL = "The scaler still divides by {scale:g}, so this part is {scale:g} times too small."
_CLIPPED = (
    "The gradients are clipped before scaler.unscale_, while they are still multiplied by the loss "
    "scale of {scale:g}. So the threshold acts as if it were {scale:g} times smaller."
)
# By what an operator did and where, or anywhere: the kind, the cause, and a fix of its own.
_FAULTS: dict[tuple[str, str | None], tuple[Kind, str, str | None]] = {
    ("clamped", None): (CLIPPED_BEFORE_UNSCALE, _CLIPPED, None),
    ("clamped", "hook"): (
        CLIPPED_BEFORE_UNSCALE,
        _CLIPPED,
        "bound = bound * scaler.get_scale()  # a hook sees scaled gradients",
    ),
    ("normalised", None): (
        CLIPPED_BEFORE_UNSCALE,
        "The gradients are divided by their own size before scaler.unscale_. That cancels the loss "
        "scale, and the scaler still divides them by {scale:g}.",
        None,
    ),
    ("normalised", "hook"): (
        CLIPPED_BEFORE_UNSCALE,
        "This hook divides a scaled gradient by its own size. That cancels the loss scale, and the "
        "scaler still divides it by {scale:g}.",
        "gradient = gradient / scaler.get_scale()  # first in the hook; multiply its result back",
    ),
    ("divided", None): (
        UNSCALED_TWICE,
        "The gradients are divided by the loss scale of {scale:g} here, and also by the scaler.",
        "# Delete this division: scaler.unscale_ or scaler.step does it.",
    ),
    ("divided", "loss"): (
        LOST_SCALE,
        "This line divides by the loss scale of {scale:g} once too often: the value was never "
        "scaled, or it has been divided already. Its part of the loss is lost.",
        _PENALTY,
    ),
    ("added", None): (
        LOST_SCALE,
        f"This line adds an unscaled term to gradients that are still scaled. {_TOO_SMALL}",
        "scaler.unscale_(optimizer)  # first, and only then change .grad",
    ),
    ("added", "hook"): (
        LOST_SCALE,
        f"This hook adds an unscaled term to a scaled gradient. {_TOO_SMALL}",
        "term = term * scaler.get_scale()  # a hook sees scaled gradients",
    ),
    ("added", "loss"): (
        LOST_SCALE,
        f"This line adds an unscaled term to a scaled one. {_TOO_SMALL}",
        None,
    ),
    ("unscaled", None): (
        LOST_SCALE,
        f"The loss that this line differentiates is not scaled. {_TOO_SMALL}",
        "scaler.scale(loss).backward()  # every loss; also in torch.autograd.grad",
    ),
    ("scaled", None): (
        KEPT_SCALE,
        "A value that contains the loss scale is scaled a second time here, so it is {scale:g} "
        "times too large.",
        None,
    ),
    ("kept", None): (
        KEPT_SCALE,
        "This gradient is taken from a scaled output, so it still carries the loss scale of "
        "{scale:g}. It goes into the loss without being divided by that first.",
        _PENALTY,
    ),
    ("ignored", None): (
        LOST_SCALE,
        "{function}.backward ignores its incoming gradient, and therefore the loss scale: no "
        f"operator computes its result from that gradient. {_TOO_SMALL}",
        "return gradient * incoming, ...  # incoming is the argument of backward",
    ),
    ("any", "function"): (
        LOST_SCALE,
        "The result of {function}.backward is not proportional to its incoming gradient, which "
        "contains the loss scale of {scale:g}. So the update changes with that scale.",
        "# The incoming gradient contains the loss scale, so multiply every added term and\n"
        "# every threshold by that scale too. Or put the extra term into the loss instead.",
    ),
}


class Dependence(Check):
    def __init__(self, run: Run) -> None:
        super().__init__(run)
        self._follower = Follower(run)
        self._lines: set[Site] = set()  # that have been followed
        self._tick = self._chosen_tick = -1
        self._missed = False  # something was scaled unseen, and is not yet differentiated
        self._probing = False
        self._looks: int | None = None  # steps that the light level has still to follow
        self._unscaled: set[int] = set()  # the ids of this step's optimizers
        self._norms: WeakKeyDictionary[OptimizerRecord, list[Readings]] = WeakKeyDictionary()
        self._applied_scaled: Fault | None = None

    def wants_sampled_step(self) -> bool:
        return bool(self._looks) and self.run.stage is Stage.TRACING

    def _switch(self, event: Event, line: Site | None = None) -> bool:
        run, follower, tick = self.run, self._follower, event.when.tick
        if tick != self._tick:
            self._tick, follower.scaled_gradients = tick, False
            follower.floats.next_step()
        possible = run.stage is Stage.TRACING and bool(follower.scalers) and not self._missed
        if possible and line and line not in self._lines:
            self._lines.add(line)
            self._chosen_tick = tick
        follower.switch(possible and (event.sampled or self._chosen_tick == tick))
        return follower.is_on

    @at_once(events.Forward)
    @at_once(events.Update)
    def keep_up(self, event: Event) -> None:
        self._switch(event)

    @at_once(events.ScaleRead)
    def scale_read(self, event: events.ScaleRead) -> None:
        self._follower.scalers.add(event.scaler)
        self._follower.floats.see_scale_read(event.site, SCALE_READERS)
        self._switch(event)

    @at_once(events.Scaled)
    def scaled(self, event: events.Scaled) -> None:
        self._follower.scalers.add(event.scaler)
        self._missed = not self._switch(event, event.site)
        self._follower.scaled(event)

    @at_once(events.Differentiated)
    def differentiated(self, event: events.Differentiated) -> None:
        if self._switch(event, event.site):
            self._follower.differentiated(event)

    @at_once(events.Backward)
    def backward(self, event: events.Backward) -> None:
        self._probing = event.probing
        if self._switch(event, event.site):
            self._follower.start_backward(event)

    @at_once(events.BackwardDone)
    def backward_done(self, event: events.BackwardDone) -> None:
        self._missed = False
        if self._follower.is_on:
            self._follower.end_backward(event.gradients)

    @at_once(events.StepEnd)
    def step_end(self, event: events.StepEnd) -> None:
        self._missed = False
        self._unscaled.discard(id(event.optimizer))
        self._mark(event.optimizer, None)

    def _mark(self, optimizer: OptimizerRecord, power: Power | None) -> None:
        for gradient in optimizer.gradients() if self._follower.is_on else ():
            self._follower.marks.set(gradient, power)

    def _wrong(self, optimizer: OptimizerRecord, wanted: int) -> Power | None:
        """The power of the first gradient that is known to have another exponent."""
        for gradient in optimizer.gradients():
            power = self._follower.marks.get(gradient)
            known = power is not None and power.sure and power.gradient is not None
            if power and known and (power.mixed or power.exponent != wanted) and gradient.any():
                return power
        return None

    @when_read(Unscale)
    def judge_unscaling(self, event: Unscale) -> Iterator[Verdict]:
        scale, factor = max(event.readings["scale"], default=1), event.shrinkage
        if not self._follower.is_on:
            # A division by a count is too common to be worth a look.
            count = factor and math.isclose(factor, round(factor), rel_tol=1e-6) and factor != scale
            yield from self._look_closer() if factor and not count and scale > 1 else ()
            return
        if scale > 1 and id(event.optimizer) not in self._unscaled:  # the scaler refuses a second
            if (power := self._wrong(event.optimizer, wanted=1)) and power.turn:
                # An overflow reaches any threshold, and the scaler skips that step.
                clips = power.turn.how in ("clamped", "normalised")
                if not clips or all(map(finite, event.optimizer.gradients())):
                    yield _fault(event, power, scale)
            elif pinned := self._pinned(event, scale):
                yield pinned
        self._looks = self._looks and self._looks - 1
        self._unscaled.add(id(event.optimizer))
        self._mark(event.optimizer, Power(gradient=event.site))

    def _look_closer(self) -> Iterator[Suspicion]:
        if not self.run.full and self._looks != 0:
            self._looks = self._looks or PINNED_STEPS + 1
            yield Suspicion()

    def _pinned(self, event: Unscale, scale: float) -> Fault | None:
        """Clipping by way of `.item()` cannot be followed, but its result is always the same."""
        seen = self._norms.setdefault(event.optimizer, [])
        marks = map(self._follower.marks.get, event.optimizer.gradients())
        if (event.shrinkage or 0) <= 1 or all(mark and mark.sure for mark in marks):
            return None
        seen[:] = [*seen[1 - PINNED_STEPS :], event.readings]
        before, now = ([math.hypot(*e[n]) for e in seen] for n in ("after backward", "now"))
        pinned = len(seen) == PINNED_STEPS and math.isclose(min(now), max(now), rel_tol=1e-4)
        varies = not math.isclose(min(before), max(before), rel_tol=1e-2)
        one_scale = all(e["scale"] == [scale] for e in seen)
        may_hold_scale = self._follower.floats.scale_is_out or math.isclose(
            now[0], scale, rel_tol=1e-4
        )
        if not (pinned and varies) or (one_scale and may_hold_scale):
            return None
        return _fault(event, Power(turn=Turn("clamped", event.writer or event.site)), scale)

    @when_read(Update)
    def judge_update(self, event: Update) -> Iterator[Verdict]:
        scale, follower = max(event.readings["scale"], default=1), self._follower
        unscaled = id(event.optimizer) in self._unscaled
        if scale <= 1 or (event.scaler and not unscaled):
            return
        power = self._wrong(event.optimizer, wanted=0) if follower.is_on else None
        if unscaled and power and power.turn and power.turn.how == "divided":
            yield _fault(event, power, scale)
        elif unscaled and power and (power.exponent or 0) > 0 and power.gradient:
            cause = (
                "This backward pass comes after scaler.unscale_, so its gradients are applied with "
                f"the loss scale of {scale:g} still in them."
            )
            fix = "scaler.unscale_(optimizer)  # once, after the last backward() of the update"
            yield self._never_unscaled(event, power.gradient, cause, fix)
        elif not unscaled and "now" in event.readings:
            if self._is_still_scaled(event, power, scale):
                cause = (
                    f"The loss was multiplied by the loss scale of {scale:g}, but optimizer.step() "
                    "applies the gradients without dividing them by it."
                )
                yield self._never_unscaled(event, event.site, cause)
            elif not follower.is_on and (event.shrinkage or 1) < scale / 2:
                yield from self._look_closer()
            self._looks = self._looks and self._looks - follower.is_on

    def _is_still_scaled(self, event: Update, power: Power | None, scale: float) -> bool:
        follower = self._follower
        told = getattr(event.optimizer.live(), "grad_scale", None) is not None
        if told or (follower.floats.scale_is_out and not event.optimizer.is_stock):
            return False  # the optimizer may unscale by itself
        if follower.is_on and power:  # unless a constant has undone the scale, or unseen code
            return (power.exponent or 0) > 0 and (event.shrinkage or 1) < scale / 2
        marks = [follower.marks.get(g) for g in event.optimizer.gradients() if follower.is_on]
        if any(mark and mark.sure for mark in marks):  # clipping has taken the scale out, for now
            return any(mark and mark.bounded for mark in marks)
        return event.unchanged and not (follower.floats.scale_is_out or self._probing)

    def _never_unscaled(
        self, event: Update, site: Site, cause: str, fix: str | None = None
    ) -> Fault:
        site = site._replace(module=None)
        self._applied_scaled = Fault(NEVER_UNSCALED.name, event.when, "loop", site, cause, fix=fix)
        return self._applied_scaled

    @explains(Damage)
    def wrecked(self, damage: Damage) -> Fault | None:
        """What overflows after such updates has them as its cause."""
        origin = damage.origin
        out_of_range = origin is None or NEVER_UNSCALED.may_replace(origin) or origin.excess
        return self._applied_scaled if out_of_range else None


def _fault(event: Unscale | Update, power: Power, scale: float) -> Fault:
    turn = power.turn
    assert turn is not None
    how = "clamped" if turn.how == "normalised" and power.bounded else turn.how
    key = ("any" if turn.place == "function" and how != "ignored" else how), turn.place
    kind, cause, fix = _FAULTS.get(key) or _FAULTS[how, None]
    cause = cause.format(scale=scale, function=turn.function)
    if kind is CLIPPED_BEFORE_UNSCALE and (factor := event.shrinkage or 1) > 1:
        norm = math.hypot(*event.readings["now"]) / scale
        cause += (
            f" They shrink {factor:.3g} times, and their norm after unscaling is only {norm:.2g}."
        )
    return Fault(
        kind.name,
        event.when,
        "backward" if turn.place in ("hook", "function") else "loop",
        turn.site._replace(module=None),
        cause,
        op=turn.function and f"{turn.function}Backward",
        fix=fix,
        reached={LOST_SCALE.name: "the weights' gradients", KEPT_SCALE.name: "the loss"}.get(
            kind.name
        ),
    )
