"""Events of the forward pass. No hook is put on a model, which would change what torch runs."""

import threading
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary, WeakSet

import torch
from torch import Tensor, nn

from ampteach.diagnose.capture import frameworks
from ampteach.diagnose.capture.patches import FAILED, After, Patches
from ampteach.diagnose.core import _torch_private as private
from ampteach.diagnose.core.loop import events
from ampteach.diagnose.core.loop.events import Event
from ampteach.diagnose.core.loop.listener import Listener, new_event
from ampteach.diagnose.core.loop.run import Run, Stage
from ampteach.diagnose.core.tensors import HALF, all_local, tensors_in

DEVICE_TYPES = ("cpu", "cuda", "mps", "xpu")
MOST_OUTPUTS = 1024  # of one call
_Versions = list[tuple[Tensor, int]]


def read_model_weights(run: Run, event: Event, model: nn.Module | None = None) -> None:
    """Those of one model, or of all that are known."""
    named = run.named_weights(model)
    event.readings.add("model weights", run.meter.norms([weight for _, weight in named]))
    event.readings.about["model weights"] = [name for name, _ in named]


class _Pass(threading.local):
    inside = training = False  # a model's call; and one with gradients


class _Modes:
    """Tells validation that leaves gradients on from a loop that trains in eval mode."""

    backward_passes = 0
    now = before = False  # a model ran in training mode: since the last of those, and just before

    def is_validation(self, model: nn.Module, run: Run) -> bool:
        if run.now.backward_passes > self.backward_passes:
            self.backward_passes, self.before, self.now = run.now.backward_passes, self.now, False
        self.now |= model.training
        return self.before and not self.now


class ModelHooks:
    def __init__(self, session: Listener, patches: Patches, models: list[nn.Module]) -> None:
        self.session, self.run = session, session.run
        self._finding = not models
        self._is_model: WeakKeyDictionary[nn.Module, bool] = WeakKeyDictionary()
        self._called: WeakSet[nn.Module] = WeakSet()  # models
        self._layers: WeakSet[nn.Module] = WeakSet()  # that have run in a training pass
        self._pass, self._modes = _Pass(), _Modes()
        for model in models:
            session.observe(partial(self._adopt, model))
        patches.wrap(nn.Module, "__call__", self._before_call)
        patches.wrap(torch.autocast, "__enter__", self._before_autocast)

    def _adopt(self, model: nn.Module) -> Event:
        self.run.locator.adopt(model)
        return new_event(self.run, events.ModelFound, model=model)

    def _before_call(self, module: nn.Module, /, *args: Any, **kwargs: Any) -> After | None:
        if module.__hash__ is None:  # a dataclass, which torch itself can hardly use
            return None
        if self._pass.inside:
            if self._pass.training and module not in self._layers:
                self._see_layer(module)
            return None
        if private.current_node() is not None:  # a checkpoint runs its part again
            return None
        self.run.coverage.saw_work = True
        if module not in self._is_model:
            self.session.observe(partial(self._classify, module))
        if not self._is_model.get(module):
            if type(module).__name__.endswith("Loss"):
                self.session.observe(partial(new_event, self.run, events.LossCall, args=args))
            return None

        mode = {"grad_enabled": torch.is_grad_enabled(), "training": module.training}
        mode["validation"] = not mode["grad_enabled"] or self._modes.is_validation(module, self.run)
        autocast = self._see_autocast()  # a compiled block is not seen entered
        facts = {"model": module, "args": args, "kwargs": kwargs, "autocast": autocast}
        self.session.observe(partial(self._forward, module, facts | mode))
        self._pass.training = mode["grad_enabled"]
        if self._pass.training and module not in self._layers:
            self._see_layer(module)
        self._pass.inside = True
        given = [(tensor, private.version(tensor)) for tensor in tensors_in((args, kwargs))]
        return partial(self._after_call, mode, given)

    def _after_call(self, mode: dict[str, bool], given: _Versions, result: Any) -> None:
        self._pass.inside = False
        if result is not FAILED:
            self.session.observe(partial(self._output, mode, given, result))

    def _classify(self, module: nn.Module) -> Event | None:
        """A model has weights, or is, or wraps, one that the watch was given."""
        names = self.run.locator.names
        self._is_model[module] = False
        if not self._finding:
            self._is_model[module] = any(part in names for part in module.modules())
        elif any(True for _ in module.parameters()):
            self._is_model[module] = True
        if not self._is_model[module]:
            return None
        whole = frameworks.whole_model(module)
        self.run.coverage.missed_outputs |= whole is not module and frameworks.is_in_forward(whole)
        return self._adopt(whole) if self._finding and module not in names else None

    def _forward(self, model: nn.Module, facts: dict[str, Any]) -> Event:
        event = new_event(self.run, events.Forward, **facts)
        if model not in self._called:
            self._called.add(model)
            self.run.framework = self.run.framework or frameworks.framework()
            read_model_weights(self.run, event, model)
        return event

    def _output(self, mode: dict[str, bool], given: _Versions, result: Any) -> Event:
        # An object that has no tensors as a container may have them as attributes.
        found = list(tensors_in(result)) or list(tensors_in(getattr(result, "__dict__", None)))
        # What a model only hands back, such as labels with gaps, is not its result.
        unchanged = {id(tensor) for tensor, version in given if private.version(tensor) == version}
        outputs = all_local([tensor for tensor in found if id(tensor) not in unchanged] or found)
        seen = found if self.run.full else outputs  # the floats behind an argmax need operators
        if len(outputs) > MOST_OUTPUTS or (result is not None and not seen):
            self.run.coverage.missed_outputs = True
        del outputs[MOST_OUTPUTS:]
        event = new_event(self.run, events.Output, tensors=tuple(outputs), **mode)
        for output in outputs:
            event.readings.add("outputs", self.run.meter.values(output.amax()))
        return event

    def _see_layer(self, module: nn.Module) -> None:
        self._layers.add(module)
        if any(p is not None and p.requires_grad for p in private.own_parameters(module).values()):
            facts = {"module": module, "grad_enabled": torch.is_grad_enabled()}
            self.session.observe(partial(new_event, self.run, events.LayerCall, **facts))

    def _before_autocast(self, block: torch.autocast) -> After:
        if self.run.stage is Stage.TRACING and not private.autocast_depth():
            self.session.observe(partial(new_event, self.run, events.AutocastEntered))
        self.run.coverage.autocast_devices.add(block.device)
        return self._after_autocast

    def _after_autocast(self, result: Any) -> None:
        self._see_autocast()

    def _see_autocast(self) -> dict[str, torch.dtype]:
        """The dtype for each device type on which it is on."""
        on = {d: torch.get_autocast_dtype(d) for d in DEVICE_TYPES if torch.is_autocast_enabled(d)}
        self.run.coverage.half_autocast_devices.update(d for d in on if on[d] in HALF)
        return on
