"""Look at the result of every operator: at once on the CPU, and through a backlog on a GPU."""

import math
import sys
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from types import FrameType
from typing import Any

import torch
from torch import Tensor

from ampteach.diagnose.core import _torch_private as private
from ampteach.diagnose.core import devices, tensors
from ampteach.diagnose.core.calls import NO_NODE, Call
from ampteach.diagnose.core.faults import Fault
from ampteach.diagnose.core.loop.events import (
    Computed,
    NonFiniteRead,
    Operation,
    OperatorFailed,
    Overwrite,
)
from ampteach.diagnose.core.loop.listener import Handler, Listener, new_event
from ampteach.diagnose.core.loop.optimizers import OptimizerRecord
from ampteach.diagnose.core.loop.readings import read_norms
from ampteach.diagnose.core.operators import Operator, operator_of
from ampteach.diagnose.core.sites import Site
from ampteach.diagnose.core.tensors import HALF
from ampteach.diagnose.trace.backlog import Backlog, Entry
from ampteach.diagnose.trace.routes import RUN_WHOLE
from ampteach.diagnose.trace.taint import Taint

REMEMBERED_SITES = 100_000
LONGEST_RUN_OF_VIEWS = 8
LATE = 5  # times as many recent calls are kept while some wait to be read, as the backlog has them
# In backward, the result of one of these may become a weight's gradient as it is.
_GIVE_GRADIENTS = {"_to_copy", "convolution_backward", "embedding_dense_backward"}


class _Route:
    """An operator, and the handlers that have asked for its calls."""

    def __init__(self, op: Any, handlers: list[Handler]) -> None:
        self.operator = operator = operator_of(op)
        self.call, self.ignored = operator.call, operator.ignored
        self.allocates = op is torch.ops.aten.empty.memory_format
        # Under inference_mode, linear, matmul and .to arrive whole.
        self.composite = not operator.opaque and private.is_composite(op)
        if operator.name in RUN_WHOLE:
            self.call, self.composite = partial(private.call_as_unwatched, op), False
        # relu_ cannot change whether a result that waits to be measured is harmful.
        self.writes = (operator.mutable or operator.collective) and operator.name != "relu"
        asked = [h for h in handlers if (h.subscription.operators or bool)(operator)]
        self.at_once = [h.handle for h in asked if h.subscription.subject is Call]
        self.before = [h.handle for h in asked if h.subscription.subject is Overwrite]
        self.after = [h.handle for h in asked if h.subscription.subject is Computed]
        self.on_sampled_steps = [h for h in asked if h.subscription.subject is Operation]
        self.on_every_step = [h for h in self.on_sampled_steps if h.subscription.every_step]


def _all_plain(args: Any) -> bool:
    """Sparse and nested tensors have kernels of their own."""
    return all(tensors.is_plain(v) for v in tensors.flatten(args) if isinstance(v, Tensor))


def _aliases(result: Any, results: list[Tensor]) -> tuple[Any, list[Tensor]]:
    """Both again, with new tensors on the same memory.

    Autograd makes a result the weight's gradient only if nobody else holds it, and else copies it.
    """
    aliases = [tensor.detach() for tensor in results]
    if isinstance(result, Tensor):
        return aliases[0], aliases
    by_id = dict(zip(map(id, results), aliases, strict=True))
    return [by_id.get(id(part), part) for part in result], aliases


class Tracer(private.DispatchMode):
    def __init__(self, session: Listener) -> None:
        super().__init__()
        self.session, self.run = session, session.run
        self.resting = False  # while it cannot be taken off the stack of modes
        self.taint, self.backlog = Taint(session.explain), Backlog(self._examine_late)
        self._handlers = [
            h
            for h in session.handlers
            if h.subscription.subject in (Call, Operation, Overwrite, Computed)
        ]
        self._routes: dict[int, _Route] = {}  # by id, as an operator's own hash is slow Python
        self._sites: dict[int, Site] = {}  # by autograd node, for this step and the last
        self._older_sites: dict[int, Site] = {}
        self._first_number = private.next_node_number()
        self._loss_origin: Fault | None = None
        self._caller: FrameType | None = None  # of the last call that was located
        self._instruction, self._site = 0, Site()

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        route = self._routes.get(id(func)) or self._new_route(func)
        kwargs = kwargs or {}
        if route.composite and not types and _all_plain(args):
            return private.decompose_under(self, func, args, kwargs)
        if route.writes and self.backlog.busy:
            self._guarded(route, self._before_write, args, kwargs)
        if route.ignored or self.resting:
            if route.operator.collective:
                self._guarded(route, self._see_exchange, args, kwargs)
            result = route.call(*args, **kwargs)
            if route.allocates and tensors.is_plain(result) and private.current_node() is None:
                self.run.unwritten.add(result.untyped_storage())
            return result
        if route.before and self.run.sampled and not devices.capturing():
            for handle in route.before:
                handle(Overwrite(route.operator, args, kwargs))
        onlooker = self.run.onlooker
        if onlooker and route.operator.mutable:
            self._guarded(route, self._show, args, kwargs, None, sys._getframe().f_back)
        try:
            result = route.call(*args, **kwargs)
        except Exception as error:
            self._guarded(route, self._see_failure, args, error)
            raise
        if onlooker and not route.operator.mutable:
            self._guarded(route, self._show, args, kwargs, result, sys._getframe().f_back)
        try:
            self._observe(route, args, kwargs, result, sys._getframe().f_back)
        except Exception as error:
            self._note_failure(route, error)
        return result

    def see_opaque(self, function: Callable[..., Any], args: Any, result: Any) -> None:
        """`function` has run while the tracer stood aside."""
        self._guarded(_Route(function, []), self._observe, args, {}, result, sys._getframe())

    def _new_route(self, op: Any) -> _Route:
        route = self._routes[id(op)] = _Route(op, self._handlers)
        return route

    def _guarded(self, route: _Route, action: Callable[..., None], *args: Any) -> None:
        try:
            action(route, *args)
        except Exception as error:
            self._note_failure(route, error)

    def _note_failure(self, route: _Route, error: Exception) -> None:
        """The reader's loop goes on, whatever happens here."""
        self.run.note(f"{route.operator.name} could not be read: {type(error).__name__}.")

    def _show(self, route: _Route, *call: Any) -> None:
        if self.run.onlooker and not devices.capturing():
            self.run.onlooker(route.operator, *call)

    def _before_write(self, route: _Route, args: Any, kwargs: Any) -> None:
        self.backlog.before_write(route.operator.targets(args, kwargs))

    def _see_exchange(self, route: _Route, args: Any, kwargs: Any) -> None:
        self.run.exchanged.update(t.untyped_storage() for t in route.operator.targets(args, kwargs))

    def _see_failure(self, route: _Route, args: Any, error: Exception) -> None:
        if not devices.capturing():
            facts = {"name": route.operator.name, "error": error, "args": args}
            self.session.handle(new_event(self.run, OperatorFailed, **facts))

    def _observe(
        self, route: _Route, args: Any, kwargs: Any, result: Any, caller: FrameType | None
    ) -> None:
        operator, run = route.operator, self.run
        results = operator.results(args, result)
        if not results:
            self._see_other(args, result)
            if type(result) is Tensor and private.current_node() is None:
                self._see_whole_numbers(route, args, kwargs, result, caller)
            return
        first, node = results[0], private.current_node()
        remote = devices.is_remote(first)
        stream_id = devices.stream_id(first) if remote else 0
        if stream_id and devices.capturing():  # which never happens on the default stream
            return

        # With gradients on inside backward, it is a checkpoint's forward, or create_graph=True.
        grad_enabled = torch.is_grad_enabled()
        in_node = node is not None and not grad_enabled
        if in_node or caller is None or caller.f_code is private.ENGINE_CALL:
            # DDP copies the averaged gradients back after the last node.
            phase, number = "backward", private.node_number(node) if node else NO_NODE
            site = self._sites.get(number) or self._site_near(number, caller)
            if grad_enabled:
                self._sites.setdefault(private.next_node_number() - 1, site)
            elif not operator.mutable and (
                operator.name in _GIVE_GRADIENTS or (remote and len(results) > 1)
            ):
                result, results = _aliases(result, results)
        else:
            number, site = private.next_node_number() - 1, self._site_of(caller)
            before_model = number < self._first_number and site.module is None
            phase = "input" if before_model and grad_enabled else "forward"
            self._note_forward(operator, results, site, number)
        call = Call(operator, args, kwargs, result, site, phase, node, results, number, run.now)
        late = remote or self.backlog.busy
        if phase == "backward":
            run.recent.link(call)
        else:
            run.recent.add(call, first.nbytes, LATE if late else 1)
        if route.after and run.sampled:
            for handle in route.after:
                handle(Computed(call))
        if route.at_once and phase != "backward":
            for handle in route.at_once:
                handle(call)

        listeners = route.on_sampled_steps if run.sampled else route.on_every_step
        if listeners:
            listeners = [h for h in listeners if (h.subscription.calls or bool)(call)]
        harmless = operator.harmless or (
            operator.name == "_to_copy" and args[0].dtype in HALF and first.dtype not in HALF
        )
        if late:
            self.backlog.add(call, listeners, bool(listeners) or not harmless, stream_id)
            return
        wanted = listeners or run.following or (self.taint.any and self.taint.touches(call))
        # A sum is the cheapest reduction. One that itself overflows only earns a closer look.
        if wanted or not (harmless or math.isfinite(sum([t.sum().item() for t in results]))):
            self._examine(call, listeners, [tensors.peak(tensor) for tensor in results])

    def _see_other(self, args: Any, result: Any) -> None:
        if isinstance(result, float):
            if not math.isfinite(result):
                self.session.handle(new_event(self.run, NonFiniteRead, tensor=args[0]))
        elif isinstance(result, Tensor) and private.dispatches_itself(type(result)):
            self.run.note(f"Operators on a {type(result).__name__}, whose values were not checked.")

    def _see_whole_numbers(
        self, route: _Route, args: Any, kwargs: Any, result: Tensor, caller: FrameType | None
    ) -> None:
        """Indices and masks matter only as links between the calls that the witness runs again."""
        run = self.run
        if run.sampled and not devices.capturing():
            site = run.locator.here(caller) if route.after else Site()
            call = Call(route.operator, args, kwargs, result, site, when=run.now)
            run.recent.add(call, 0, LATE if self.backlog.busy else 1)
            for handle in route.after:
                handle(Computed(call))

    def _note_forward(
        self, operator: Operator, results: list[Tensor], site: Site, number: int
    ) -> None:
        run, coverage = self.run, self.run.coverage
        self._sites.setdefault(number, site)
        if len(self._sites) > REMEMBERED_SITES:
            self._older_sites, self._sites = self._sites, {}
        run.last_site[site.module] = site
        if operator.mutable:
            for tensor in results:
                run.writers.see(tensor, site)
                run.unwritten.discard(tensor.untyped_storage())
        if not coverage.saw_half:
            coverage.saw_work |= operator.product or site.module is not None
            # Casting weights, to build a model or to save one, is no arithmetic.
            computes = operator.arithmetic or site.module is not None
            coverage.saw_half = computes and results[0].dtype in HALF

    def _site_of(self, caller: FrameType) -> Site:
        """One line often calls several operators, and walking the stack is the largest cost."""
        if caller is not self._caller or caller.f_lasti != self._instruction:
            self._caller, self._instruction = caller, caller.f_lasti
            self._site = self.run.locator.here(caller)
        return self._site

    def flush(self) -> None:
        """Catch up, and let go of the loop's variables."""
        self._caller = None
        self.backlog.flush()
        self.run.recent.trim()

    def _site_near(self, number: int, caller: FrameType | None) -> Site:
        """A view has no site of its own, but the call that it feeds has."""
        for nearby in range(number, number + LONGEST_RUN_OF_VIEWS):
            if site := self._sites.get(nearby) or self._older_sites.get(nearby):
                return site
        if caller is not None and caller.f_code is private.ENGINE_CALL:
            return self._site_of(caller)
        return self.run.locator.here()

    def _examine_late(self, entries: list[Entry], all_finite: bool) -> None:
        taint, following = self.taint, self.run.following
        for entry in entries:
            if all_finite and not (entry.listeners or following or taint.any):
                continue
            call, numbers = entry.call, entry.numbers
            peaks = numbers.values[entry.first : entry.first + len(call.results)] if numbers else []
            wanted = entry.listeners or following or not math.isfinite(sum(peaks))
            # An unmeasured result may inherit a mark, and one written in place may lose its own.
            may_change = taint.any and (not peaks or call.operator.mutable)
            if not wanted and not (may_change and taint.touches(call)):
                continue
            call.written_since = self.backlog.written_since(entry)
            if not peaks and any(map(call.gone, call.results)):
                if taint.touches(call):
                    taint.inherit(call, call.results[0])
                continue
            self._examine(call, entry.listeners, peaks or list(map(tensors.peak, call.results)))

    def _examine(self, call: Call, listeners: Sequence[Handler], peaks: list[float]) -> None:
        for index, peak in enumerate(peaks):
            if not math.isfinite(peak):
                self.taint.follow(call, index, peak)
            elif call.operator.mutable and self.taint.any:
                self.taint.clean(call.results[index])
        if following := self.run.following:
            listeners = [
                h
                for h in self._handlers
                if h.subscription.subject is Operation and (h.check in following or h in listeners)
            ]
        operation = Operation(call, peaks[0])
        for handler in listeners:
            handler.handle(operation)

    def see_bad_losses(self, losses: Sequence[Tensor]) -> None:
        self._loss_origin = self.taint.origin(losses)

    def gradient_origin(self, optimizer: OptimizerRecord) -> Fault | None:
        """The fault behind an optimizer's non-finite gradients."""
        if not self.taint.any and not self.taint.in_backward and not self._loss_origin:
            return None
        gradients = optimizer.gradients()
        norms = read_norms(gradients)
        bad = [g for g, norm in zip(gradients, norms, strict=True) if not math.isfinite(norm)]
        if bad and self._loss_origin:
            return self._loss_origin
        fault = self.taint.origin(bad)
        sharded = any(private.local_shard(p) is not p for p in optimizer.parameters())
        if bad and sharded and (fault is None or not fault.is_traced):
            return self.taint.in_backward or fault  # the marks were lost in the reduce-scatter
        after_backward = fault and fault.when.backward_passes == self.run.now.backward_passes
        if fault and fault.phase != "backward" and after_backward:
            earlier = self.taint.in_backward  # clipping makes NaN of gradients that have overflowed
            return earlier if earlier and earlier.scale_may_cure else replace(fault, phase="loop")
        return fault

    def end_attempt(self) -> None:
        self._loss_origin = None
        self.run.recent.rewind()  # the weights have changed unseen

    def end_step(self) -> None:
        self._older_sites, self._sites = self._sites, {}
        self._first_number = private.next_node_number()
        self.run.writers.end_step()
        self.taint.end_step()
