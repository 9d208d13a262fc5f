"""`save_to=`: keep what the first damaged step began with, so that it can be run again.

Damage may be known only a step or two later, so each step is copied on its device as it begins,
and the copy is dropped once the step is known to have been healthy.
"""

import functools
from collections import OrderedDict
from collections.abc import Mapping
from dataclasses import dataclass, field
from itertools import count
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from ampteach.diagnose.core import _torch_private as private
from ampteach.diagnose.core.faults import Damage
from ampteach.diagnose.core.loop.check import Check, at_once, when_read
from ampteach.diagnose.core.loop.events import Event, Forward, LossCall, Output, StepEnd
from ampteach.diagnose.core.loop.run import Run
from ampteach.diagnose.core.loop.summary import Summary
from ampteach.diagnose.core.randomness import random_state
from ampteach.diagnose.core.tensors import DEEPEST_NESTING, is_plain, map_nested

STEP_BYTES = 256 * 2**20
MOST_STEPS = 3  # the one that is running, and those whose readings are on their way
FORMAT_VERSION = 1
_CONTAINERS = (dict, OrderedDict, list, tuple, torch.Size)
_SIMPLE = (bool, int, float, str, type(None), torch.dtype, torch.device)


@dataclass
class _Step:
    random_state: dict[str, Tensor]
    calls: list[dict[str, Any]] = field(default_factory=list)
    targets: list[Any] = field(default_factory=list)
    weights: dict[int, dict[str, Tensor]] = field(default_factory=dict)  # by the model's id
    models: dict[int, int] = field(default_factory=dict)  # a number for each, by its id
    left_out: dict[str, None] = field(default_factory=dict)
    room: int = field(default_factory=lambda: STEP_BYTES)

    def copy(self, value: Any, depth: int = DEEPEST_NESTING) -> Any:
        """In the types that `torch.load(weights_only=True)` accepts. Anything else is None."""
        if type(value) in _SIMPLE:
            return value
        if is_plain(value):
            if value.nbytes > self.room:
                self.left_out[f"inputs beyond {STEP_BYTES // 2**20} MB"] = None
                return None
            self.room -= value.nbytes
            return value.as_subclass(Tensor).detach().clone()
        if isinstance(value, Mapping | list | tuple) and type(value) not in _CONTAINERS:
            name = type(value).__name__
            self.left_out[f"the class of an input, so make a {name} of its parts again"] = None
        if depth and isinstance(value, Mapping) and all(type(key) in _SIMPLE for key in value):
            return {key: self.copy(part, depth - 1) for key, part in value.items()}
        if depth and isinstance(value, list | tuple):
            parts = [self.copy(part, depth - 1) for part in value]
            return parts if isinstance(value, list) else tuple(parts)
        self.left_out[f"an input of type {type(value).__name__}"] = None
        return None

    def copy_weights(self, model: nn.Module) -> dict[str, Tensor]:
        """Those that training changes, with the buffers: all of them, or none."""
        if id(model) not in self.weights:
            named = {name: p for name, p in model.named_parameters() if p.requires_grad}
            changing: dict[str, Tensor] = {**named, **dict(model.named_buffers())}
            whole = all(map(is_plain, changing.values()))
            if not whole or sum(tensor.nbytes for tensor in changing.values()) > self.room:
                changing = {}
                self.left_out["the weights, so load your last checkpoint"] = None
            self.weights[id(model)] = self.copy(changing)
        return self.weights[id(model)]


class SavedStep(Check):
    def __init__(self, run: Run) -> None:
        super().__init__(run)
        self._folder = run.save_to  # None once a step has been saved
        self._steps: dict[int, _Step] = {}  # by tick
        self._healthy_before = 0  # a tick
        self._start = random_state() if self._folder else {}
        self._saved: tuple[str, str] | None = None  # the file, and the code that runs it again

    def _step(self, tick: int) -> _Step:
        if tick not in self._steps:
            oldest = max(self._healthy_before, tick - MOST_STEPS + 1)
            self._steps = {t: step for t, step in self._steps.items() if t >= oldest}
            self._steps[tick] = _Step(self._start)
        return self._steps[tick]

    @at_once(Forward)
    def keep_call(self, event: Forward) -> None:
        if self._folder is None:
            return
        step, model = self._step(event.when.tick), _unwrapped(event.model)
        call = {
            "model": type(model).__name__,
            "instance": step.models.setdefault(id(model), len(step.models)),
            "grad_enabled": event.grad_enabled,
            "args": step.copy(event.args),
            "kwargs": step.copy(event.kwargs),
            "random_state": random_state(),
            "autocast": dict(event.autocast),
            "training": event.training,
        }
        # Where nothing is trained, the weights are still the reader's own.
        trains = event.grad_enabled or self.run.now.backward_passes
        step.calls.append(call | {"weights": step.copy_weights(model) if trains else {}})

    @at_once(LossCall)
    def keep_targets(self, event: LossCall) -> None:
        if self._folder is not None:
            step = self._step(event.when.tick)
            step.targets.append(step.copy(event.args[1:]))

    @at_once(StepEnd)
    @at_once(Output)
    def keep_random_state(self, event: Event) -> None:
        """The next step may draw its data before it calls the model."""
        if self._folder is not None:
            self._start = random_state()

    @when_read(StepEnd)
    def was_healthy(self, event: StepEnd) -> None:
        self._healthy_before = event.when.tick + (not event.ruined)

    @when_read(Damage)
    def save(self, damage: Damage) -> None:
        if (folder := self._folder) is None:
            return
        step = self._steps.get(damage.when.tick)
        if step is None:
            step = _Step(self._start if damage.when.tick == self.run.now.tick else {})
            step.left_out["the inputs, as no call of a model was kept for this step"] = None
        self._folder, self._steps = None, {}
        number = self.run.step_number(damage.when)
        content = {
            "format_version": FORMAT_VERSION,
            "step": number,
            "random_state": step.random_state,
            "calls": step.calls,
            "targets": step.targets,
            "left_out": list(step.left_out),
        }
        rank = "" if self.run.rank is None else f".rank{self.run.rank}"
        try:
            path = _write_new(folder, f"step_{number}{rank}", _on_cpu(content))
        except (OSError, RuntimeError) as error:
            self.run.note(f"The damaged step could not be saved in {folder}: {error}.")
        else:
            self._saved = str(path), _replay(path, step)

    def sum_up(self, summary: Summary) -> None:
        if self._saved:
            summary.saved, summary.replay = self._saved


def _unwrapped(model: nn.Module) -> nn.Module:
    model = private.uncompiled_module(model)
    return _unwrapped(model.module) if isinstance(model, DistributedDataParallel) else model


def _on_cpu(content: Any) -> Any:
    """A tensor that stands in several places is copied once."""
    to_cpu = functools.cache(Tensor.cpu)
    return map_nested(content, lambda value: to_cpu(value) if isinstance(value, Tensor) else value)


def _write_new(folder: Path, stem: str, content: object) -> Path:
    """An earlier file of the same name stays."""
    folder.mkdir(parents=True, exist_ok=True)
    names = (f"{stem}.pt" if n == 1 else f"{stem}_{n}.pt" for n in count(1))
    path = next(folder / name for name in names if not (folder / name).exists())
    file = path.open("xb")
    try:
        with file:
            torch.save(content, file)
    except BaseException:  # half a file would only mislead
        path.unlink()
        raise
    return path


def _replay(path: Path, step: _Step) -> str:
    lines = [f"# Not kept: {what}." for what in step.left_out]
    load = f"saved = torch.load({str(path)!r}, weights_only=True"
    if not step.calls:
        lines += [f"{load})", "# Then run the step inside ampteach.watch(level='full')."]
        return "\n".join(lines)
    last = next((call for call in reversed(step.calls) if call["grad_enabled"]), step.calls[-1])
    number, several = last["instance"], len(step.models) > 1
    which = f", number {number + 1} of the {len(step.models)} that the step calls" * several
    lines.append(f"# model: your {last['model']}{which}")
    if any(call["model"] == last["model"] and call["instance"] != number for call in step.calls):
        lines += [
            "import copy",
            "model = copy.deepcopy(model)  # so that no other model gets these weights",
        ]
    lines += [
        "device = next(model.parameters()).device",
        f"{load}, map_location=device)",
        'with ampteach.watch(model, level="full") as watcher:',
        '    for call in saved["calls"]:',
    ]
    body = [f'if call["instance"] != {number}:', "    continue"] * several
    body += [
        'model.train(call["training"]).load_state_dict(call["weights"], strict=False)',
        'torch.set_rng_state(call["random_state"]["cpu"].cpu())',
    ]
    if "cuda" in last["random_state"]:
        body.append('torch.cuda.set_rng_state(call["random_state"]["cuda"].cpu())')
    forward = 'output = model(*call["args"], **call["kwargs"])'
    if blocks := [f"torch.autocast({name!r}, {dtype})" for name, dtype in last["autocast"].items()]:
        body += [f"with {', '.join(blocks)}:", f"    {forward}"]
    else:
        body.append(forward)
    body.append("# If the output is finite, go on with your own loss, backward() and update.")
    return "\n".join([*lines, *(f"        {line}" for line in body), "print(watcher.report())"])
