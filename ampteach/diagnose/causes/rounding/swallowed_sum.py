"""A 16-bit accumulator that rounds away what is added: an average, a gradient or a counter."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from ampteach.diagnose.causes.rounding.swallowed_update import SWALLOWED_UPDATE, with_advice
from ampteach.diagnose.core import _torch_private as private
from ampteach.diagnose.core.calls import Call
from ampteach.diagnose.core.faults import Fault, Kind, Moment
from ampteach.diagnose.core.loop.check import Check, at_once
from ampteach.diagnose.core.loop.events import Computed, Overwrite, StepEnd
from ampteach.diagnose.core.loop.run import Run
from ampteach.diagnose.core.loop.summary import Summary
from ampteach.diagnose.core.operators import Operator, aten, names_of
from ampteach.diagnose.core.tape import storage_id
from ampteach.diagnose.core.tensors import HALF, all_local, describe, tensors_in
from ampteach.diagnose.experiment.rerun import causes
from ampteach.diagnose.experiment.rerun.lanes import ELEMENTWISE, Key, Lanes, Member, Track

SWALLOWED_SUM = Kind(
    "swallowed_sum",
    heading="Additions to a 16-bit sum are rounded away",
    found_when="A 16-bit average, gradient or sum loses a third of what is added to it, on 6 "
    "passes in a row, and nothing compensates for that. Also when a sum by index, such as "
    "`index_add`, ends 10% too small.",
    fix="total = total.float()  # keep the sum or average in fp32, and cast a copy for use",
    lesson="08_bf16",
)
PASSES = 6
DEAD_ZONE = 0.1  # an average that can stall this far from its target is harmed
NEARLY_ALL, LASTING = (
    0.9,
    0.5,
)  # a faster one is observed if it loses so much, and remembers so much
BURST, CYCLE = 12, 64  # of each CYCLE calls on one line in a step, BURST are followed
FEWEST_REPEATS = 8  # within a graph, or a model's pass, only a line that repeats can accumulate
LONGEST_LOOK, REST = 100, 500  # steps
_ADDING = names_of(aten.add, aten.sub, aten.lerp, aten.addcmul, aten.addcdiv)
_NOISE = names_of(
    aten.rand,
    aten.rand_like,
    aten.randn,
    aten.randn_like,
    aten.uniform,
    aten.normal,
    aten.bernoulli,
)
_GRADIENTS_IN_FP32 = (
    "{}\n# or add each micro-batch's gradient to an fp32 copy, and zero .grad in between"
)


def _members(operator: Operator, args: tuple[Any, ...]) -> list[list[Any]]:
    if not operator.on_lists:
        return [list(args)]
    count = min(len(args[0]), BURST)
    return [[a[n] if isinstance(a, list | tuple) else a for a in args] for n in range(count)]


class SwallowedSum(Check):
    def __init__(self, run: Run) -> None:
        super().__init__(run)
        self._lanes = Lanes()
        self._calls: Counter[object] = Counter()  # in this step
        self._before: list[Member | None] = []  # of the call that is writing in place
        self._open: dict[Key, Moment] = {}  # operators that have swallowed, yet to be judged
        self._settled: dict[Key, int] = {}  # with the step on which they were
        self._added = self._was_sampled = self._once_more = False
        self._observed: Fault | None = None

    def wants_sampled_step(self) -> bool:
        return bool(self._open) or self._once_more

    @at_once(StepEnd)
    def end_step(self, event: StepEnd) -> None:
        step = event.when.step
        self._calls.clear()
        # A sum shows only from one pass to the next, so a lone sampled step is not enough.
        self._once_more = self._added and not self._was_sampled
        self._was_sampled, self._added = event.sampled, False
        for key in [key for key, since in self._open.items() if step > since.step + LONGEST_LOOK]:
            self._settle(key)
        if not event.sampled and self._lanes.lineages:
            self._lanes = Lanes()
            self._settled = {key: at for key, at in self._settled.items() if step < at + REST}

    def _settle(self, key: Key) -> None:
        self._open.pop(key, None)
        self._settled[key] = self.run.now.step

    def _read(self, operator: Operator, args: Any, kwargs: Any, site: Any) -> list[Member | None]:
        members = _members(operator, args)
        tensors = list(tensors_in(members))
        lineages = list(filter(None, map(self._lanes.find, tensors)))
        if "out" in kwargs or not (lineages or any(t.dtype in HALF for t in tensors)):
            return []
        node = private.current_node()
        site = site or self.run.locator.here()
        key = site, operator.name, node and node.name()
        count = self._calls[key] = self._calls[key] + 1
        if node is None:
            recorded = torch.is_grad_enabled() and any(t.requires_grad for t in tensors)
            passing = recorded or (
                site.module and not torch.is_grad_enabled() and not operator.mutable
            )
        else:
            passing = "AccumulateGrad" not in node.name()
        due = count % CYCLE < BURST and not (passing and count < FEWEST_REPEATS)
        if passing and operator.name not in _ADDING and not lineages:
            due = False
        if due or any(key in self._open for lineage in lineages for key in lineage.tracks):
            return [self._lanes.read(member) for member in members]
        return []

    @at_once(Overwrite, operators=lambda operator: operator.mutable and not operator.opaque)
    def before(self, event: Overwrite) -> None:
        operator = event.operator
        self._before = []
        if operator.name in ELEMENTWISE:
            self._before = self._read(operator, event.args, event.kwargs, None)
        if not self._before and self._lanes.lineages:
            for tensor in operator.targets(event.args, event.kwargs):
                self._lanes.forget(tensor)

    @at_once(Computed, operators=lambda operator: operator.name in _NOISE)
    def noise(self, computed: Computed) -> None:
        if self._lanes.lineages and computed.call.results:
            self._lanes.mark_random(computed.call.results[0])

    @at_once(Computed, operators=lambda operator: operator.name in ELEMENTWISE)
    def after(self, computed: Computed) -> Iterator[Fault]:
        call = computed.call
        members, self._before = self._before, []
        if not call.results or (call.phase == "backward" and call.name != "add"):
            return
        if not call.operator.mutable:
            members = self._read(call.operator, call.args, call.kwargs, call.site)
        self._added |= bool(members) and call.name in _ADDING and call.phase != "backward"
        for member, result in zip(members, call.results, strict=False):
            track = member and self._lanes.follow(
                call.operator, member, call.kwargs, result, call.site
            )
            if track and track.key not in self._settled:
                yield from self._judge(call, track, result)

    def _judge(self, call: Call, track: Track, result: Tensor) -> Iterator[Fault]:
        since = self._open.setdefault(track.key, call.when)
        if track.memory is None:
            return
        spacing = torch.finfo(result.dtype).eps / 2
        if self._is_state_of_half_weights(result):
            self._settle(track.key)
        elif spacing < DEAD_ZONE * (1 - track.memory):  # its target may never get so far away
            self._settle(track.key)
            if track.streak > 1 and track.lost > NEARLY_ALL and track.memory > LASTING:
                fault = self._fault(call, track, result)
                self._observed = replace(fault, when=since, fix=fault.fix or SWALLOWED_SUM.fix)
        elif track.streak >= PASSES:
            self._settle(track.key)
            yield replace(self._fault(call, track, result), when=since)

    def sum_up(self, summary: Summary) -> None:
        summary.observations += filter(None, [self._observed])

    def _is_state_of_half_weights(self, tensor: Tensor) -> bool:
        """Those are judged by what lands in them."""
        for record in self.run.optimizers.values():
            if storage_id(tensor) in map(storage_id, record.state()):
                return any(weight.dtype in HALF for weight in record.weights())
        return False

    def _fault(self, call: Call, track: Track, result: Tensor) -> Fault:
        dtype, run, passes = result.dtype, self.run, min(track.streak, PASSES)
        run.coverage.saw_half = True  # also if a cast is all that there was
        trained = all_local(run.optimized())
        weight = next((w for w in trained if storage_id(w) == storage_id(result)), None)
        fix, what = None, "this sum"
        phase = "forward" if call.site.module is not None or result.requires_grad else "loop"
        if call.phase == "backward":
            what, phase = "a gradient", "backward"
            fix = _GRADIENTS_IN_FP32.format(run.upcast_fix())
        elif weight is not None:
            what, phase = run.name_of(weight) or "a weight", "optimizer"
        elif (track.memory or 0) < 1 - 1e-7:
            what = "this average"
        cause = (
            f"Additions to {what} are rounded away. On {passes} passes in a row, it did not "
            f"change where fp32 would have, and most recently {track.lost:.0%} of the change was "
            f"lost. {causes.smallest_change(dtype, 'value')} Nothing carries the lost part over "
            "to the next pass."
        )
        if call.name == "_to_copy":
            limits = torch.finfo(dtype)
            cause = (
                "A sum, an average or an optimizer's state is cast here repeatedly, so additions "
                f"to it are rounded away. On {passes} passes in a row, it did not change where "
                f"fp32 would have. {causes.smallest_change(dtype, 'value')} Values below "
                f"{limits.tiny * limits.eps / 2:.0e} become 0."
            )
            fix = fix or "# Leave out this cast: keep it in fp32, also where it is stored or moved."
        fault = call.fault(SWALLOWED_SUM.name, cause, phase=phase, operands=[describe(result)])
        if weight is not None and call.phase != "backward":
            return with_advice(replace(fault, kind=SWALLOWED_UPDATE.name), run, weight)
        return replace(fault, fix=fix)
