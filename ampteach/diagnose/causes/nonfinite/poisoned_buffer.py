"""Buffers that turn non-finite, or jump. An inf that was there from the start is a mask.

So is one that the loop writes later. If that was not seen, it is a finding only in running
statistics, or in fp16, where a buffer can overflow.

A loop may set a buffer to any value, and its data may come in several sizes, so a jump is an
observation. It is a finding only if the run ends with a running variance that one step has made.
That is exact: each batch shrinks what is left of an earlier one by the momentum, so whatever the
variance holds beyond that has come from the batches since.
"""

import math
import weakref
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace

import torch
from torch import Tensor, nn

from ampteach.diagnose.core import _torch_private as private
from ampteach.diagnose.core.faults import Fault, Kind
from ampteach.diagnose.core.loop.check import Check, at_once, explains, when_read
from ampteach.diagnose.core.loop.events import End, Event, ModelFound, StepEnd
from ampteach.diagnose.core.loop.questions import Arrival
from ampteach.diagnose.core.loop.readings import read_norms
from ampteach.diagnose.core.loop.run import Run, Stage
from ampteach.diagnose.core.loop.summary import USABLE, Summary
from ampteach.diagnose.core.tensors import describe, local

POISONED_BUFFER = Kind(
    "poisoned_buffer",
    heading="A buffer is poisoned",
    observed_heading="A buffer has jumped",
    found_when="A buffer becomes non-finite, other than by a mask that the loop writes. Also when "
    "one step raises BatchNorm's running variance 100 times, no later batch comes near it, and the "
    "run ends with that variance still 3 times too large. Any other such jump of a buffer is an "
    "observation.",
    fix="ampteach.fixes.recalibrate_batchnorm(model, clean_batches)  # repairs BatchNorm\n"
    "guard = ampteach.fixes.BatchNormGuard(model)  # prevents it",
    lesson="04_batchnorm_nan",
    only_once=True,
)
JUMP = 100
STILL_SPOILED = 3  # times the size that a buffer had before it jumped
SETTLING_STEPS = 4
SLACK = 1.02  # for the rounding of a 16-bit buffer
FADING = 0.9  # the memory of the largest size fades, as the buffer's own memory of a batch does
_IF_NOT_MEANT = "# If the loop does not set this buffer on purpose, look at the batch of this step."
_UNPROTECTED = (
    "Buffers are written in the forward pass, so a skipped step does not protect them. Training "
    "can look healthy while eval mode, which uses the buffers, gives bad results."
)


@dataclass
class _Outlier:
    """A jump of a running variance, for as long as that one step accounts for the variance."""

    fault: Fault
    left: float  # of the variance just after it, at most
    later_steps: int = 0


@dataclass(eq=False)
class History:
    """Of one buffer's norm."""

    key: str  # its name in its module
    entries: int = 1
    momentum: float | None = None  # of a running variance
    largest: float = 0.0
    last: float = 0.0
    seen: int = 0
    usual: float = math.inf  # before it jumped
    is_mask: bool = False
    outlier: _Outlier | None = None

    def follow_outlier(self, size: float) -> None:
        if self.outlier and self.momentum and size != self.last:
            self.outlier.left *= 1 - self.momentum
            self.outlier.later_steps += 1
            ordinary = STILL_SPOILED * self.usual
            if not ordinary < size <= SLACK * self.outlier.left + ordinary:
                self.outlier = None  # it is forgotten, or such batches recur

    def see(self, size: float, training: bool) -> str | None:
        """What has happened to the buffer, if anything has."""
        statistic, first = self.key.startswith("running_"), not self.seen
        if not statistic and (first or self.is_mask):
            self.is_mask = not math.isfinite(size)
        if self.is_mask:
            return None
        largest = size if first else self.largest
        fades = not first and math.isfinite(largest)
        self.largest = max(size, FADING * largest) if fades else size
        settled = self.seen >= SETTLING_STEPS and not statistic
        if self.key == "running_var":  # settled once it is no longer all ones
            settled = not math.isclose(largest * largest, self.entries, rel_tol=1e-4)
        self.seen += 1
        if not math.isfinite(size):
            if first:
                return "is non-finite from the start"
            return "is non-finite" if math.isfinite(largest) else None
        if settled and training and size > JUMP * largest > 0:
            self.usual = largest
            return f"grew {size / largest:.2g} times in one step"
        return None


@dataclass(eq=False)
class _Buffer:
    module: weakref.ref[nn.Module]
    module_name: str
    history: History

    @property
    def label(self) -> str:
        return f"{self.module_name}.{self.history.key}".lstrip(".")

    def tensor(self) -> Tensor | None:
        module = self.module()
        return None if module is None else local(private.own_buffers(module).get(self.history.key))


class PoisonedBuffer(Check):
    def __init__(self, run: Run) -> None:
        super().__init__(run)
        self._buffers: dict[tuple[int, str], _Buffer] = {}
        self._spoiled: list[_Buffer] = []
        self._fault: Fault | None = None
        self._seen_model = False
        self._jump: Fault | None = None  # the first
        self._outliers: list[_Buffer] = []  # that the run has ended with

    def _find(self, modules: Iterable[nn.Module]) -> list[_Buffer]:
        """Returns the new ones."""
        new = {}
        for module in modules:
            self._seen_model = True
            for key, tensor in private.own_buffers(module).items():
                known = self._buffers.get((id(module), key))
                if (not known or known.module() is None) and (own := local(tensor)) is not None:
                    momentum = getattr(module, "momentum", None) if key == "running_var" else None
                    name = self.run.locator.names.get(module, "")
                    history = History(key, own.numel(), momentum)
                    new[id(module), key] = _Buffer(weakref.ref(module), name, history)
        self._buffers |= new
        return list(new.values())

    def _alive(self, buffers: Iterable[_Buffer]) -> tuple[list[_Buffer], list[Tensor]]:
        wanted = (b for b in buffers if not b.history.is_mask)
        pairs = [(buffer, t) for buffer in wanted if (t := buffer.tensor()) is not None]
        return [buffer for buffer, _ in pairs], [tensor for _, tensor in pairs]

    @at_once(ModelFound)
    @at_once(StepEnd)
    @at_once(End)
    def measure(self, event: Event) -> None:
        if isinstance(event, ModelFound):
            buffers, tensors = self._alive(self._find(event.model.modules()))
        else:
            if event.sampled:
                self._buffers = {k: b for k, b in self._buffers.items() if b.module() is not None}
                self._find(list(self.run.locator.names))
            buffers, tensors = self._alive(self._buffers.values())
        if buffers:
            event.readings.add("buffers", self.run.meter.norms(tensors))
            event.readings.about["buffers"] = [
                (b, getattr(b.module(), "training", False)) for b in buffers
            ]
            if self.run.stage is Stage.TRACING:
                self.run.writers.follow("buffers", tensors)

    @when_read(ModelFound)
    @when_read(StepEnd)
    @when_read(End)
    def judge(self, event: Event) -> Iterator[Fault]:
        if "buffers" not in event.readings:
            return
        if not isinstance(event, ModelFound):
            self._spoiled = []
        readings = event.readings
        for (buffer, training), size in zip(
            readings.about["buffers"], readings["buffers"], strict=True
        ):
            history = buffer.history
            what = history.see(size, training)
            if what and size == math.inf and not history.key.startswith("running_"):
                history.is_mask = self._may_be_mask(buffer, what, event)
            if history.is_mask:
                continue
            if what and not math.isfinite(size):
                yield from self._non_finite(buffer, what, event)
            elif what:
                jump = self._describe(buffer, what, event)
                self._jump, history.outlier = self._jump or jump, _Outlier(jump, size)
            else:
                history.follow_outlier(size)
            history.last = size
            if not math.isfinite(size):
                self._spoiled.append(buffer)

    @when_read(End)
    def judge_outliers(self, event: End) -> Iterator[Fault]:
        """Until the end, such a batch may come again, or the average may forget it."""
        for buffer in self._buffers.values():
            history = buffer.history
            if (outlier := history.outlier) and outlier.later_steps:
                self._outliers.append(buffer)
                cause = (
                    f"{outlier.fault.cause} No batch in the {outlier.later_steps} steps after that "
                    f"came near it, and at the end it is still {history.last / history.usual:.2g} "
                    f"times its earlier size. {_UNPROTECTED}"
                )
                yield replace(outlier.fault, cause=cause)

    def _may_be_mask(self, buffer: _Buffer, what: str, event: Event) -> bool:
        if (tensor := buffer.tensor()) is None:
            return True
        if origin := self.run.origin([tensor]):
            return origin.on_purpose
        if tensor.dtype != torch.float16:
            self._jump = self._jump or self._describe(buffer, what, event)
        return tensor.dtype != torch.float16

    def _describe(self, buffer: _Buffer, what: str, event: Event) -> Fault:
        run, tensors = self.run, [t for t in [buffer.tensor()] if t is not None]
        site = run.writers.first(tensors) or run.last_site.get(buffer.module_name) or event.site
        place, operands = site._replace(module=buffer.module_name), list(map(describe, tensors))
        cause = f"{buffer.label} {what}."
        return Fault(POISONED_BUFFER.name, event.when, "forward", place, cause, None, operands)

    def _non_finite(self, buffer: _Buffer, what: str, event: Event) -> Iterator[Fault]:
        tensors = [t for t in [buffer.tensor()] if t is not None]
        if origin := self.run.origin(tensors):
            yield replace(origin, reached="a buffer")
        fault = self._describe(buffer, what, event)
        cause = f"{fault.cause} {_UNPROTECTED}"
        if any(tensor.dtype == torch.float16 for tensor in tensors):
            cause += (
                " This buffer is fp16, where a variance overflows easily: use autocast, not "
                ".half()."
            )
            fault = replace(fault, fix=f"{self.run.upcast_fix()}\n{POISONED_BUFFER.fix}")
        self._fault = replace(fault, cause=cause)
        yield self._fault

    @explains(Arrival)
    def out_of_a_buffer(self, arrival: Arrival) -> Fault | None:
        if arrival.tensor is None:
            return None
        storage, tensors = arrival.tensor.untyped_storage(), (b.tensor() for b in self._spoiled)
        known = any(t is not None and t.untyped_storage() is storage for t in tensors)
        return self._fault if known else None

    def sum_up(self, summary: Summary) -> None:
        if self._jump:
            summary.observations.append(replace(self._jump, fix=_IF_NOT_MEANT))
        buffers, tensors = self._alive(self._buffers.values())
        sizes = zip(buffers, read_norms(tensors), strict=True)
        spoiled = [b for b, size in sizes if not math.isfinite(size)] if buffers else self._spoiled
        if labels := sorted({buffer.label for buffer in spoiled + self._outliers}):
            more = f" and {len(labels) - 1} more" if len(labels) > 1 else ""
            summary.judge("buffers", f"roll back or recalibrate: {labels[0]}{more}")
        elif self._seen_model:
            summary.judge("buffers", USABLE)
