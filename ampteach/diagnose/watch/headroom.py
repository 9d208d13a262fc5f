"""How close each layer's matrix products and convolutions come to their dtype's limit."""

import math
from dataclasses import replace

import torch

from ampteach.diagnose.core.loop.check import Check, when_read
from ampteach.diagnose.core.loop.events import Operation
from ampteach.diagnose.core.loop.run import Run
from ampteach.diagnose.core.loop.summary import Headroom, Summary
from ampteach.diagnose.core.tensors import NAMES


class LayerHeadroom(Check):
    def __init__(self, run: Run) -> None:
        super().__init__(run)
        self._layers: dict[str, Headroom] = {}

    @when_read(
        Operation,
        operators=lambda operator: operator.product,
        calls=lambda call: call.results[0].dtype == torch.float16,
        every_step=True,
    )
    @when_read(
        Operation,
        operators=lambda operator: operator.product,
        calls=lambda call: call.results[0].dtype != torch.float16,
    )
    def see(self, operation: Operation) -> None:
        call, peak = operation.call, operation.peak
        if call.phase == "backward":
            if math.isfinite(peak):
                layer = self._layer(operation)
                layer.backward = max(layer.backward, peak)
        elif call.name == "baddbmm":  # which may add a mask
            return
        elif math.isfinite(peak):
            layer, dtype = self._layer(operation), NAMES[call.results[0].dtype]
            if dtype == layer.dtype:
                layer.forward = max(layer.forward, peak)
            elif not layer.overflowed and Headroom("", peak, dtype=dtype).share > layer.share:
                layer.forward, layer.dtype = peak, dtype
        elif origin := self.run.origin(call.results):
            born_here = (origin.site, origin.node, origin.op) == (call.site, call.number, call.name)
            if born_here and origin.is_overflow:
                layer = self._layer(operation)
                layer.overflowed, layer.dtype = True, NAMES[call.results[0].dtype]

    def _layer(self, operation: Operation) -> Headroom:
        call = operation.call
        name = call.site.module or f"line {call.site.line}"
        if name not in self._layers:
            self._layers[name] = Headroom(name, dtype=NAMES[call.results[0].dtype])
        return self._layers[name]

    def sum_up(self, summary: Summary) -> None:
        layers = sorted(self._layers.values(), key=lambda one: (not one.overflowed, -one.share))
        summary.headroom += map(replace, layers)
