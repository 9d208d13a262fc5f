"""What has happened to the gradients between backward and the update."""

import weakref
from typing import Any, NamedTuple

from torch import Tensor

from ampteach.diagnose.core import _torch_private as private
from ampteach.diagnose.core.graph import nodes_behind
from ampteach.diagnose.core.loop.optimizers import OptimizerRecord
from ampteach.diagnose.core.loop.readings import Numbers, Readings
from ampteach.diagnose.core.loop.run import Run, Stage
from ampteach.diagnose.core.tensors import local, tensors_in

MOST_PASSES = 64  # a gradient that is not unscaled again within so many is forgotten


class _Seen(NamedTuple):
    gradient: weakref.ref[Tensor]  # tells it from a new one with the same id
    norms: list[tuple[Numbers, int]]  # each with its position there


def _gradients_by_id(weights: list[Tensor]) -> dict[int, Tensor]:
    return {id(weight): g for weight in weights if (g := local(weight.grad)) is not None}


class GradientHistory:
    def __init__(self, run: Run) -> None:
        self.run = run
        self._unscaled: dict[int, _Seen] = {}  # by id, with the norm at each backward() since
        self._scaled: dict[int, tuple[Numbers, int]] = {}  # by weight: the norm after the last
        self._weights: list[tuple[Tensor, weakref.ref[Tensor] | None, int]] = []  # with their .grad

    def note_gradients(self, losses: Any) -> None:
        """So that `written` can tell. The graph gives the weights of an optimizer yet unseen."""
        nodes = nodes_behind(tensors_in(losses))
        leaves = [node.variable for node in nodes if hasattr(node, "variable")]
        self._weights = [
            (p, None, 0) if (g := p.grad) is None else (p, weakref.ref(g), private.version(g))
            for p in {id(p): p for p in leaves + self.run.optimized() if p.is_leaf}.values()
        ]

    def written(self) -> list[Tensor]:
        """The weights whose gradients are new or changed since `note_gradients`."""
        weights, self._weights = self._weights, []
        return [
            weight
            for weight, old, version in weights
            if (g := weight.grad) is not None
            and not (old and old() is g and private.version(g) == version)
        ]

    def before_backward(self) -> None:
        recent = (seen for seen in self._unscaled.values() if len(seen.norms) < MOST_PASSES)
        alive = [(g, seen) for seen in recent if (g := seen.gradient()) is not None]
        if alive:  # DDP keeps a gradient alive that has been set to None, and hands it out again
            held = {id(private.local_shard(weight.grad)) for weight in self.run.optimized()}
            alive = [(g, seen) for g, seen in alive if id(g) in held]
        norms = self.run.meter.norms([gradient for gradient, _ in alive])
        for position, (_, seen) in enumerate(alive):
            seen.norms.append((norms, position))
        self._unscaled, self._scaled = {id(g): seen for g, seen in alive}, {}
        self.run.writers.follow("gradients", [])

    def after_scaled_backward(self, weights: list[Tensor]) -> None:
        gradients = _gradients_by_id(weights)
        norms = self.run.meter.norms(list(gradients.values()))
        self._scaled = {key: (norms, position) for position, key in enumerate(gradients)}
        if self.run.stage is Stage.TRACING:
            self.run.writers.follow("gradients", gradients.values())

    def read_shrinkage(self, record: OptimizerRecord, readings: Readings) -> None:
        known = []
        for key, gradient in _gradients_by_id(record.parameters()).items() if self._scaled else ():
            if key in self._scaled:
                known.append(gradient)
                norms, position = self._scaled.pop(key)
                readings.add("after backward", norms, [position])
        if known:
            readings.add("now", self.run.meter.norms(known))

    def read_leftovers(self, record: OptimizerRecord, readings: Readings) -> None:
        """Its gradients are about to be unscaled."""
        passes = readings.about["leftovers"] = []
        which = readings.about["leftover gradients"] = []
        for gradient in record.gradients():
            seen = self._unscaled.get(id(gradient))
            if seen and seen.gradient() is gradient:
                passes.append(len(seen.norms))
                which.append(seen.gradient)
                for norms, position in seen.norms:
                    readings.add("leftovers", norms, [position])
            self._unscaled[id(gradient)] = _Seen(weakref.ref(gradient), [])
