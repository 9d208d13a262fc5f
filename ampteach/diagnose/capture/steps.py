"""Events of backward, the scaler and the optimizer."""

import sys
import weakref
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch.amp import GradScaler
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

from ampteach.diagnose.capture import frameworks
from ampteach.diagnose.capture.gradients import GradientHistory
from ampteach.diagnose.capture.models import read_model_weights
from ampteach.diagnose.capture.patches import FAILED, After, Patches
from ampteach.diagnose.core import _torch_private as private
from ampteach.diagnose.core.loop import events
from ampteach.diagnose.core.loop.events import Event
from ampteach.diagnose.core.loop.listener import Listener, new_event
from ampteach.diagnose.core.loop.optimizers import OptimizerRecord
from ampteach.diagnose.core.loop.run import Stage
from ampteach.diagnose.core.tensors import all_local, tensors_in


def unwrap(optimizer: Any) -> list[Optimizer]:
    """The optimizers that do the work for a wrapper, such as Accelerate's or Lightning's."""
    if not isinstance(optimizer, Optimizer):
        return []
    if private.runs_step_hooks(optimizer):
        return [optimizer]
    members = [m for v in vars(optimizer).values() for m in (v if isinstance(v, list) else [v])]
    return [inner for member in members if member is not optimizer for inner in unwrap(member)]


def _family(base: type[GradScaler]) -> list[type[GradScaler]]:
    return [base, *(member for child in base.__subclasses__() for member in _family(child))]


def _if_outermost(
    owner: type, name: str, before: Any, instance: Any, /, *args: Any, **kw: Any
) -> Any:
    """An override that calls `super()` is still one call."""
    first = next((kind for kind in type(instance).__mro__ if name in vars(kind)), None)
    return before(instance, *args, **kw) if first is owner else None


@dataclass
class _Step:
    """A call of `optimizer.step` that is under way: the outermost, if optimizers are nested."""

    optimizer: Optimizer
    evaluations: int = 0  # of its closure
    in_closure: bool = False
    announced: bool = False


class StepHooks:
    def __init__(self, session: Listener, patches: Patches, optimizers: list[Optimizer]) -> None:
        self.session, self.run, self._patches = session, session.run, patches
        self._finding = not optimizers
        self._gradients = GradientHistory(self.run)
        self._scaling: GradScaler | None = None  # has scaled the loss of the next backward()
        self._scaled_by: GradScaler | None = None  # and that of the last
        self._probing = False  # a gradient has been taken of something scaled
        self._step: _Step | None = None
        self._stepping_scaler: GradScaler | None = None
        self._has_scaler = False
        self._stepped: weakref.WeakSet[OptimizerRecord] = weakref.WeakSet()  # since backward()
        self._narrow: tuple[weakref.ref[torch.Tensor], torch.Tensor] | None = None
        self._wrapped: set[type] = set()
        for given in optimizers:
            if not unwrap(given):
                self.run.note(f"The steps of {type(given).__name__}, which runs no step hooks.")
            for optimizer in unwrap(given):
                self.run.optimizers[optimizer] = OptimizerRecord(optimizer)
        patches.wrap(torch.autograd, "backward", self._before_backward)
        patches.wrap(torch.autograd, "grad", self._before_grad)
        patches.wrap(GradScaler, "__init__", self._before_new_scaler)
        patches.wrap(GradScaler, "get_scale", self._before_get_scale)
        patches.wrap(GradScaler, "load_state_dict", partial(self._before_new_scaler, loaded=True))
        patches.wrap(LRScheduler, "step", self._before_schedule)
        self._wrap_scalers()
        patches.hook(register_optimizer_step_pre_hook, self._before_step)
        patches.hook(register_optimizer_step_post_hook, self._after_step)

    def _wrap_scalers(self) -> None:
        """A subclass, such as FSDP's ShardedGradScaler, may have methods of its own."""
        hooks = {
            "scale": self._before_scale,
            "unscale_": self._before_unscale,
            "step": self._before_scaler_step,
        }
        for kind in set(_family(GradScaler)) - self._wrapped:
            self._wrapped.add(kind)
            for name in hooks.keys() & vars(kind):
                self._patches.wrap(kind, name, partial(_if_outermost, kind, name, hooks[name]))

    def _records(self, given: Any) -> list[OptimizerRecord]:
        known = self.run.optimizers
        optimizers = unwrap(given)
        for optimizer in optimizers if self._finding and self._step is None else ():
            if optimizer not in known:
                known[optimizer] = OptimizerRecord(optimizer)
        return [known[optimizer] for optimizer in optimizers if optimizer in known]

    def _read_scale(self, scaler: GradScaler | None, event: Event) -> None:
        if scaler is not None and (scale := private.scale_of(scaler)) is not None:
            event.readings.add("scale", self.run.meter.values(scale))

    def _read_weights(self, record: OptimizerRecord, event: Event) -> None:
        weights = record.weights()
        event.readings.add("weights", self.run.meter.norms(weights))
        event.readings.about["weights"] = [weight.ndim for weight in weights]

    # Backward

    def _before_backward(self, tensors: Any = (), *args: Any, **kwargs: Any) -> After | None:
        if private.current_node() is not None:  # a checkpoint's, inside the loop's own
            return None
        if self._step and not self._step.in_closure:  # the step raised, and the loop went on
            self._step = None
            self.session.pause(False)
        self._scaled_by, self._scaling = self._scaling, None
        self._stepped.clear()
        self.run.coverage.saw_work = True
        seeds = args[0] if args else kwargs.get("grad_tensors")
        self.session.observe(partial(self._backward, tensors, tuple(tensors_in(seeds))))
        if self._has_scaler and (self.run.sampled or self.run.onlooker):
            self.session.observe(partial(self._gradients.note_gradients, tensors))
        return self._after_backward

    def _backward(self, given: Any, seeds: tuple[torch.Tensor, ...]) -> Event:
        run, losses = self.run, all_local(tensors_in(given))
        single = len(losses) == 1 and losses[0].numel() == 1
        trial = self._step is not None and self._step.evaluations > 1
        facts = {"seeded": bool(seeds), "single": single, "trial": trial, "probing": self._probing}
        event = new_event(run, events.Backward, losses=tuple(losses), seeds=seeds, **facts)
        narrow, self._narrow = self._narrow, None
        scale = private.scale_of(self._scaled_by) if self._scaled_by else None
        if single and narrow and narrow[0]() is given and scale is not None:
            sizes = run.meter.values(narrow[1].float() * scale.to(losses[0].device))
        else:
            sizes = run.meter.values(losses[0]) if single else run.meter.norms(losses)
        event.readings.add("losses", sizes)
        self._read_scale(self._scaled_by, event)
        if not run.now.backward_passes:
            run.framework = run.framework or frameworks.framework()
            read_model_weights(run, event)
        self._gradients.before_backward()
        return event

    def _after_backward(self, result: Any) -> None:
        if result is not FAILED:
            self.session.observe(self._backward_done)

    def _backward_done(self) -> Event:
        weights = self._gradients.written()
        if self._scaled_by and self.run.sampled:
            self._gradients.after_scaled_backward(weights)
        gradients = tuple(all_local(weight.grad for weight in weights))
        return new_event(self.run, events.BackwardDone, gradients=gradients)

    def _before_grad(self, outputs: Any = (), *args: Any, **kwargs: Any) -> After | None:
        self._probing |= self._scaling is not None
        self.run.gradient_calls += 1
        self._stepped.clear()
        seeds = tuple(tensors_in(args[1] if len(args) > 1 else kwargs.get("grad_outputs")))
        return partial(self._returned, events.Differentiated, outputs, {"seeds": seeds})

    def _returned(self, kind: type[Event], given: Any, facts: dict[str, Any], result: Any) -> None:
        if result is not FAILED and self.run.stage is Stage.TRACING:
            tensors = {"given": tuple(tensors_in(given)), "results": tuple(tensors_in(result))}
            self.session.observe(partial(new_event, self.run, kind, **tensors, **facts))

    # The scaler

    def _see_refusal(self, result: Any) -> None:
        if result is FAILED and isinstance(error := sys.exception(), Exception):
            facts = {"name": "GradScaler", "error": error}
            self.session.observe(partial(new_event, self.run, events.OperatorFailed, **facts))

    def _before_new_scaler(self, scaler: GradScaler, /, *_: Any, **kwargs: Any) -> None:
        self._wrap_scalers()  # its class may have been imported only now
        facts = {"scaler": scaler, "loaded": "loaded" in kwargs}
        self.session.observe(partial(new_event, self.run, events.ScalerBuilt, **facts))

    def _before_get_scale(self, scaler: GradScaler, /) -> None:
        """A gradient's hook may call it on autograd's thread, where no switch must be touched."""
        if scaler.is_enabled():
            event = new_event(self.run, events.ScaleRead, scaler=scaler)
            private.unobserved(self.session.handle, event)

    def _before_schedule(self, scheduler: Any, /, *_: Any, **__: Any) -> None:
        for optimizer in unwrap(getattr(scheduler, "optimizer", None)):
            if record := self.run.optimizers.get(optimizer):
                if record.attempted == 1:
                    record.rates.resumed |= getattr(scheduler, "last_epoch", 0) > 1
                if self._has_scaler:
                    self.session.handle(new_event(self.run, events.ScheduleStep, optimizer=record))

    def _before_scale(self, scaler: GradScaler, /, outputs: Any = None, **_: Any) -> After | None:
        if not scaler.is_enabled():
            return None
        self._scaling, self._has_scaler = scaler, True
        return partial(self._after_scale, scaler, outputs)

    def _after_scale(self, scaler: GradScaler, given: Any, result: Any) -> None:
        if isinstance(result, torch.Tensor) and result.dtype == torch.float16:
            # Its value may overflow, which does its gradients no harm.
            self._narrow = weakref.ref(result), private.unobserved(given.detach)
        self._returned(events.Scaled, given, {"scaler": scaler}, result)

    def _before_unscale(
        self, scaler: GradScaler, optimizer: Any = None, *_: Any, **__: Any
    ) -> After:
        for record in self._records(optimizer) if scaler.is_enabled() else ():
            self.session.observe(partial(self._unscale, scaler, record))
        return self._see_refusal

    def _unscale(self, scaler: GradScaler, record: OptimizerRecord) -> Event:
        writer = self.run.writers.first(record.gradients()) if self.run.onlooker else None
        event = new_event(self.run, events.Unscale, optimizer=record, scaler=scaler, writer=writer)
        self._read_scale(scaler, event)
        self._gradients.read_shrinkage(record, event.readings)
        self._gradients.read_leftovers(record, event.readings)
        return event

    def _before_scaler_step(
        self, scaler: GradScaler, optimizer: Any = None, /, *args: Any, **kwargs: Any
    ) -> After | None:
        optimizer = optimizer or kwargs.get("optimizer")
        if not scaler.is_enabled() or not (records := self._records(optimizer)):
            return None
        for record in records:
            facts = {"optimizer": record, "scaler": scaler}
            self.session.observe(partial(new_event, self.run, events.ScalerStep, **facts))
        self._stepping_scaler = scaler
        return partial(self._after_scaler_step, scaler, optimizer, records)

    def _after_scaler_step(
        self, scaler: GradScaler, optimizer: Optimizer, records: list[OptimizerRecord], result: Any
    ) -> None:
        self._stepping_scaler = self._step = None
        self._probing = False
        self.session.pause(False)
        self._see_refusal(result)
        for record in records if result is not FAILED else ():
            self._stepped.add(record)
            self.session.observe(partial(self._scaled_step_end, record, scaler, optimizer))

    def _scaled_step_end(
        self, record: OptimizerRecord, scaler: GradScaler, optimizer: Optimizer
    ) -> Event:
        event = self._step_end(record, scaler)
        for flag in all_local(private.found_infs(scaler, optimizer)):
            event.readings.add("skipped", self.run.meter.values(flag))
        return event

    # The optimizer

    def _before_step(self, optimizer: Optimizer, args: Any, kwargs: Any) -> Any:
        if not self._records(optimizer) or (self._step and self._step.optimizer is not optimizer):
            return None
        self._step = step = _Step(optimizer)
        if callable(kwargs.get("closure")):
            return args, kwargs | {"closure": self._wrap_closure(step, kwargs["closure"])}
        if len(args) > 1 and callable(args[1]):
            return (args[0], self._wrap_closure(step, args[1]), *args[2:]), kwargs
        self._has_gradients(step)
        return None

    def _wrap_closure(self, step: _Step, closure: Callable[..., Any]) -> Callable[..., Any]:
        """The gradients exist only once it has been called. Lightning always passes one."""
        before = self._patches.uncompiled(self._before_closure)
        after = self._patches.uncompiled(self._has_gradients)

        @private.transparent_to_compile
        def watched(*args: Any, **kwargs: Any) -> Any:
            before(step)
            try:
                loss = closure(*args, **kwargs)
            finally:
                step.in_closure = False
            after(step)
            return loss

        return watched

    def _before_closure(self, step: _Step) -> None:
        step.evaluations += 1
        step.in_closure = True
        self.session.pause(False)

    def _has_gradients(self, step: _Step) -> None:
        if step is not self._step:  # an optimizer has passed the closure on to its base class
            return
        if not step.announced:
            step.announced = True
            record = self.run.optimizers[step.optimizer]
            scaler = self._stepping_scaler
            if scaler and getattr(step.optimizer, "grad_scale", None) is not None:  # it is fused
                self.session.observe(partial(self._unscale, scaler, record))
            self.session.observe(partial(self._update, record, scaler))
        # An optimizer from outside torch may round in its own way, so sampled steps look inside.
        self.session.pause(self.run.optimizers[step.optimizer].is_stock or not self.run.sampled)

    def _update(self, record: OptimizerRecord, scaler: GradScaler | None) -> Event:
        meter = self.run.meter
        facts = {"scaler": scaler, "after_scaler": record in self._stepped}
        event = new_event(self.run, events.Update, optimizer=record, **facts)
        if not record.attempted:
            record.rates.resumed |= bool(record.state())
        if not record.applied:
            self._read_weights(record, event)
        if scaler is None:  # a scaler has seen to non-finite gradients
            gradients = record.gradients()
            event.readings.add("gradients", meter.norms(gradients))
            self._gradients.read_shrinkage(record, event.readings)
            self._read_scale(self._scaled_by, event)
        elif self.run.onlooker:
            self._read_scale(scaler, event)
        return event

    def _after_step(self, optimizer: Optimizer, args: Any, kwargs: Any) -> None:
        if self._step is None or self._step.optimizer is not optimizer:
            return
        self._step = None
        if self._stepping_scaler is None:
            self.session.pause(False)
            self.session.observe(partial(self._step_end, self.run.optimizers[optimizer], None))

    def _step_end(self, record: OptimizerRecord, scaler: GradScaler | None) -> Event:
        meter = self.run.meter
        event = new_event(self.run, events.StepEnd, optimizer=record, scaler=scaler)
        self._read_scale(scaler, event)
        self._read_weights(record, event)
        for group in record.groups():
            if isinstance(rate := group.get("lr"), torch.Tensor):
                event.readings.add("rates", meter.values(rate))
            elif isinstance(rate, int | float):
                event.readings.add("rates", [rate])
        if event.sampled:
            event.readings.add("state", meter.norms(record.state()))
        return event
