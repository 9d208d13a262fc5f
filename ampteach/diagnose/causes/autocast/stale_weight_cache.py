"""Autocast's 16-bit copies of the weights, and whether one is used after it has gone stale."""

from collections.abc import Iterator
from weakref import WeakKeyDictionary, ref

import torch
from torch import UntypedStorage, nn

from ampteach.diagnose.core import _torch_private as private
from ampteach.diagnose.core.calls import Call
from ampteach.diagnose.core.faults import Fault, Kind
from ampteach.diagnose.core.loop.check import Check, at_once, when_read
from ampteach.diagnose.core.loop.events import AutocastEntered, StepEnd
from ampteach.diagnose.core.loop.run import Run
from ampteach.diagnose.core.sites import Site
from ampteach.diagnose.core.tensors import HALF, readable

STALE_WEIGHT_CACHE = Kind(
    "stale_weight_cache",
    heading="Autocast reuses an out-of-date copy of the weights",
    found_when="Autocast reuses a cached 16-bit copy of a weight that was made before the last "
    "update, or under `no_grad`.",
    fix="with torch.autocast(device.type, dtype):  # a new block for each forward pass\n"
    "    loss = loss_fn(model(inputs), targets)",
    lesson="07_your_own_model",
)
_OUTDATED = "from before the last update, so the forward pass never sees what was learned"
_DETACHED = "that was made under no_grad, so the weight gets no gradient"


class StaleWeightCache(Check):
    def __init__(self, run: Run) -> None:
        super().__init__(run)
        self._block: Site | None = None  # the outermost open `with torch.autocast`
        self._copies: dict[int, ref[UntypedStorage]] = {}  # by the id of their weight
        self._stale: WeakKeyDictionary[UntypedStorage, str] = WeakKeyDictionary()

    @at_once(AutocastEntered)
    def new_block(self, event: AutocastEntered) -> None:
        self._block, self._copies = event.site, {}

    @at_once(Call, operators=lambda operator: operator.name == "_to_copy")
    def cast(self, call: Call) -> None:
        weight, copy = call.args[0], call.results[0]
        trainable = type(weight) is nn.Parameter and weight.requires_grad
        if trainable and copy.dtype in HALF and private.autocast_depth():
            self._copies[id(weight)] = ref(copy.untyped_storage())
            if not torch.is_grad_enabled():
                self._stale[copy.untyped_storage()] = _DETACHED

    @at_once(StepEnd)
    def updated(self, event: StepEnd) -> None:
        if self._copies and private.autocast_depth():
            event.readings.about["cached"] = [
                self._copies[id(p)] for p in event.optimizer.parameters() if id(p) in self._copies
            ]

    @when_read(StepEnd)
    def outdate(self, event: StepEnd) -> None:
        for copy in () if event.skipped else event.readings.about.get("cached", ()):
            if (storage := copy()) is not None:
                self._stale[storage] = _OUTDATED

    @at_once(Call, operators=lambda operator: operator.product)
    def used(self, call: Call) -> Iterator[Fault]:
        for tensor in filter(readable, call.args) if self._stale else ():
            why = self._stale.get(tensor.untyped_storage())
            wanted = torch.is_grad_enabled() and not tensor.requires_grad
            if why == _OUTDATED or (why == _DETACHED and wanted):
                cause = (
                    "Autocast caches its 16-bit copies of the weights until the outermost autocast "
                    f"block ends. Line {call.site.line} uses a stale cached copy {why}."
                )
                place = (self._block or call.site)._replace(module=None)
                yield Fault(STALE_WEIGHT_CACHE.name, call.when, "loop", place, cause)
