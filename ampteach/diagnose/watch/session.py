"""Routes events to the checks and their verdicts to the ledger, and alone changes the stage."""

import math
import threading
from collections import defaultdict, deque
from collections.abc import Callable, Collection, Iterable
from dataclasses import replace
from functools import partial
from pathlib import Path
from types import GeneratorType
from typing import Any

import torch

from ampteach.diagnose.core import _torch_private as private
from ampteach.diagnose.core import devices
from ampteach.diagnose.core.faults import Damage, Fault, Moment, Retraction, Verdict
from ampteach.diagnose.core.loop import events
from ampteach.diagnose.core.loop.check import Check
from ampteach.diagnose.core.loop.events import Event
from ampteach.diagnose.core.loop.listener import Handler, new_event
from ampteach.diagnose.core.loop.optimizers import OptimizerRecord
from ampteach.diagnose.core.loop.readings import Shipment
from ampteach.diagnose.core.loop.run import Run, Stage
from ampteach.diagnose.core.loop.summary import Summary
from ampteach.diagnose.core.tensors import all_finite, all_local
from ampteach.diagnose.experiment.rerun.blank import beats_blank_model
from ampteach.diagnose.report.data import Finding
from ampteach.diagnose.report.ledger import Ledger
from ampteach.diagnose.trace.switch import Switch
from ampteach.diagnose.trace.tracer import Tracer
from ampteach.diagnose.watch.escalation import Escalation
from ampteach.precision.redirect import is_redirected
from ampteach.precision.redirect.places import gpu_of

FIRST_SAMPLED_STEPS, SAMPLE_EVERY = 4, 25
STEPS_IN_FLIGHT = 2  # the host waits for readings only if it has run further ahead than this
MOST_WAITING_EVENTS = 256
# These come too often, or from too deep inside a pass, to be worth a wait for the device.
_PASSING: tuple[type[Event], ...]
_PASSING = (events.LayerCall, events.LossCall, events.AutocastEntered, events.ScalerBuilt)
_PASSING += (events.Scaled, events.Differentiated, events.ScaleRead, events.ScheduleStep)


class FaultFound(RuntimeError):
    """`watch` raises it at the first finding with `stop=True`, and at its end with `fail=True`."""


class Session:
    def __init__(
        self, full: bool, stop: bool, save_to: Path | None = None, ignore: Collection[str] = ()
    ) -> None:
        self.run = run = Run(full, save_to)
        self.ledger = Ledger(run, ignore)
        self.between_graphs = False
        self.on_finding: Callable[[Finding], object] = lambda finding: None
        self.on_step: Callable[[], object] = lambda: None
        self.checks: list[Check] = [make(run) for make in Check.registry]
        self.handlers = [
            Handler(subscription, check, partial(self._ask if asks else self._tell, method))
            for check in self.checks
            for subscription, method in check.handlers()
            for asks in [subscription.role == "explains"]
        ]
        self._by_role: dict[tuple[str, type], list[Callable[[Any], Any]]] = defaultdict(list)
        for subscription, _, handle in sorted(self.handlers, key=lambda h: h.subscription.order):
            self._by_role[subscription.role, subscription.subject].append(handle)

        self.tracer = Tracer(self)
        self.switch = Switch(self.tracer)
        run.origin, run.gradient_origin = self.tracer.taint.origin, self.tracer.gradient_origin
        run.has_learnt = beats_blank_model
        run.device_type_of = lambda tensor: "cuda" if gpu_of(tensor) else tensor.device.type
        self._stop, self._escalation = stop, Escalation()
        self._untraced: Fault | None = None  # the damage that the light level is looking into
        self._lock = threading.RLock()
        self._busy_thread: int | None = None
        self._paused = self._step_is_over = False
        self._waiting: list[Event] = []
        self._in_flight: deque[tuple[Shipment, list[Event]]] = deque()
        self._passes_in_a_row = 0  # of a model without gradients

    # What hooks call

    def is_busy(self) -> bool:
        return self._busy_thread is not None and self._busy_thread == threading.get_ident()

    def observe(self, describe: Callable[[], Event | None]) -> None:
        if private.inside_functorch() or torch.jit.is_tracing() or self.run.coverage.gave_up:
            return
        if devices.capturing():
            self.run.note("CUDA graphs: what was captured in one, and its replays.")
            return
        with self._lock:
            try:
                self._busy_thread = threading.get_ident()
                self._guarded(partial(self._describe_and_handle, describe))
                self._set_switch()
                self._announce()
            finally:
                self._busy_thread = None
        if self._stop and self.ledger:
            raise FaultFound(str(self.ledger.findings()[0]))

    def _describe_and_handle(self, describe: Callable[[], Event | None]) -> None:
        if (event := describe()) is not None:
            self.run.coverage.emulated |= is_redirected()
            self.handle(event)

    def pause(self, paused: bool) -> None:
        self._paused = paused
        self._set_switch()

    def handle(self, event: Event) -> None:
        run, kind = self.run, type(event)
        if kind not in _PASSING:
            self.tracer.flush()
        if run.stage is Stage.DAMAGED and kind in (events.Forward, events.StepEnd):
            weights = all_local([*run.optimized(), *(p for _, p in run.named_parameters())])
            event.readings.add("recovery", run.meter.norms(weights))
        for handle in self._by_role["at_once", kind]:
            handle(event)
        if kind in _PASSING:
            return
        if self._stop or run.full or run.stage is Stage.TRACING:
            self._waiting.append(event)
            self._send()
            self._receive(keep=0)
            over = self._advance(event)
        else:
            self._waiting.append(event.for_later())
            over = self._advance(event)
            if over or len(self._waiting) >= MOST_WAITING_EVENTS:
                self._send()
            self._receive(keep=STEPS_IN_FLIGHT)
        if over:
            run.now = run.now._replace(tick=run.now.tick + 1)
            self._plan_next_step(updated=kind is events.StepEnd)

    def explain(self, question: object) -> Fault | None:
        answers = (ask(question) for ask in self._by_role["explains", type(question)])
        return next(filter(None, answers), None)

    # What the watcher calls

    def end(self, error: BaseException | None) -> Summary:
        with self._lock:
            self._guarded(lambda: self.handle(new_event(self.run, events.End, error=error)))
            self._guarded(self._catch_up)
            summary = self.summary()
            self._announce()
        return summary

    def summary(self) -> Summary:
        """Bring the ledger up to date, and ask each check for the rest of a report."""
        summary = Summary()
        with self._lock:
            if not devices.capturing():
                self._guarded(self._catch_up)
                for check in self.checks:
                    self._guarded(partial(check.sum_up, summary))
            for fault in summary.faults:
                self.ledger.add(fault, fault.when)
        return summary

    # Readings

    def _send(self) -> None:
        waiting, self._waiting = self._waiting, []
        self._in_flight.append((self.run.meter.send(), waiting))

    def _receive(self, keep: int) -> None:
        """Deliver what has arrived. Wait, if more than `keep` shipments would be left."""
        while self._in_flight and (len(self._in_flight) > keep or self._in_flight[0][0].arrived()):
            shipment, waited = self._in_flight.popleft()
            shipment.read()
            for event in waited:
                self._deliver(event)

    def _catch_up(self) -> None:
        self.tracer.flush()
        self._send()
        self._receive(keep=0)

    def _deliver(self, event: Event) -> None:
        run, readings = self.run, event.readings
        if isinstance(event, events.Backward) and not all_finite(readings["losses"]):
            self.tracer.see_bad_losses(event.losses)
        elif isinstance(event, events.Update) and not event.optimizer.applied:
            norms = enumerate(readings["weights"])
            event.optimizer.never_finite = {i for i, norm in norms if not math.isfinite(norm)}
        elif isinstance(event, events.StepEnd) and event.rate is not None:
            event.optimizer.rates.see(event.rate, event.optimizer.groups())
        for handle in self._by_role["when_read", type(event)]:
            handle(event)
        if isinstance(event, events.StepEnd):
            if not event.skipped:
                event.optimizer.applied += 1
                run.applied += 1
                self.ledger.count_applied(event.optimizer)
            if event.ruined:
                self._enter(Stage.DAMAGED)
                return
        if (
            run.stage is Stage.DAMAGED
            and "recovery" in readings
            and all_finite(readings["recovery"])
        ):
            self._escalation.restart()
            self._untraced = None
            self._enter(Stage.TRACING if run.full else Stage.MONITORING)
            for handle in self._by_role["when_read", events.Recovered]:
                handle(events.Recovered(when=event.when, site=event.site))

    # Time and the stage

    def _advance(self, event: Event) -> bool:
        """Move the clock past `event`. Returns whether a step is over."""
        run, now = self.run, self.run.now
        if isinstance(event, events.Output):
            run.now = now._replace(forward_passes=now.forward_passes + 1)
            self.ledger.see_rank()
            # A single pass without gradients may be a teacher's, in the middle of a step.
            self._passes_in_a_row += not (event.grad_enabled and run.trains)
            inference = not (run.trains or (event.grad_enabled and event.training))
            return inference or (self._passes_in_a_row > 1 and not event.grad_enabled)
        if isinstance(event, events.Backward) and now.micro_batch and not event.trial:
            self.ledger.accumulates = True
        elif isinstance(event, events.BackwardDone):
            passes = now.backward_passes + 1
            run.now = now._replace(micro_batch=now.micro_batch + 1, backward_passes=passes)
            self._passes_in_a_row = 0
            return not run.attempted and passes > 1  # the update may be by hand, or compiled
        return isinstance(event, events.StepEnd) and self._end_attempt(event.optimizer)

    def _end_attempt(self, optimizer: OptimizerRecord) -> bool:
        run = self.run
        optimizer.attempted += 1
        run.attempted += 1
        self.ledger.count_attempt(optimizer)
        self.tracer.end_attempt()
        attempts = [record.attempted for record in run.optimizers.values()]
        # A step is over when every optimizer has had its turn, or one has had a second.
        step = max(min(attempts), max(attempts) - 1)
        over = step > run.now.step or len(attempts) == 1
        run.now = run.now._replace(step=step if over else run.now.step, micro_batch=0)
        if over:
            self.tracer.end_step()
        return over

    def _plan_next_step(self, updated: bool) -> None:
        run = self.run
        if not run.full and run.stage is not Stage.DAMAGED:
            traces = self._escalation.traces(run.now.tick)
            if traces and run.stage is Stage.MONITORING:
                self._catch_up()
            if run.stage is not Stage.DAMAGED:
                self._enter(Stage.TRACING if traces else Stage.MONITORING)
        if updated or not run.optimizers:
            applied = (record.applied for record in run.optimizers.values())
            done = max(applied, default=run.now.tick)
            wanted = any(check.wants_sampled_step() for check in self.checks)
            run.sampled = wanted or done < FIRST_SAMPLED_STEPS or done % SAMPLE_EVERY == 0
        self._step_is_over = True

    def _enter(self, stage: Stage) -> None:
        if stage is not self.run.stage:
            self.run.stage, self.run.traced_again_at = stage, self.run.now.tick
            self.tracer.taint.forget()

    def _set_switch(self) -> None:
        run, switch = self.run, self.switch
        tracing = run.stage is Stage.TRACING and not run.coverage.gave_up
        if tracing and not switch.is_mine():
            run.note(
                "Individual operators of a loop in another thread; enter the watch in that one."
            )
            run.coverage.missed_operators = True
        elif self.between_graphs and (tracing or run.full) != switch.eager:
            run.note(
                "Individual operators of a step that is compiled as a whole; use the full level."
            )
        else:
            switch.set(eager=run.full or tracing, tracing=tracing and not self._paused)

    # Verdicts

    def _guarded(self, action: Callable[[], object]) -> None:
        """The watcher's work is unseen by the tracer, and its failure is not the loop's."""
        try:
            private.unobserved(action)
        except Exception as error:
            self._note_failure(error)

    def _note_failure(self, error: Exception) -> None:
        self.run.note(f"A check failed with {type(error).__name__}.")

    def _ask(self, method: Callable[[Any], Any], subject: object) -> Any:
        was_busy = self._busy_thread
        try:
            self._busy_thread = threading.get_ident()
            answer = method(subject)
            return list(answer) if type(answer) is GeneratorType else answer
        except Exception as error:
            self._note_failure(error)
            return None
        finally:
            self._busy_thread = was_busy

    def _tell(self, method: Callable[[Any], Iterable[Verdict] | None], event: object) -> None:
        for verdict in self._ask(method, event) or ():
            self._take(verdict, event)

    def _take(self, verdict: Verdict, event: Any) -> None:
        if isinstance(verdict, Fault):
            self._record(verdict, getattr(event, "call", event).when)
        elif isinstance(verdict, Damage):
            self._take_damage(verdict)
        elif isinstance(verdict, Retraction):
            self.ledger.retract(verdict.fault)
        else:
            self._escalation.suspect()

    def _record(self, fault: Fault, seen: Moment) -> None:
        self.ledger.add(fault, seen)
        if fault.ruins_weights:
            self._enter(Stage.DAMAGED)

    def _take_damage(self, damage: Damage) -> None:
        if self.run.stage is Stage.DAMAGED:
            return
        for handle in self._by_role["when_read", Damage]:
            handle(damage)
        if (fault := self.explain(damage) or damage.origin) is None:
            return
        if not self.run.full:
            traced = fault.is_traced
            new = self._escalation.see_damage(damage.when.tick, traced)
            tracing = self.run.stage is Stage.TRACING
            if traced and tracing and self._untraced:
                self.ledger.supersede(self._untraced)
                self._untraced = None
            elif not traced and self._escalation.explained:
                return  # the same trouble goes on
            elif not traced:
                fault = self._untraced = fault if new or not self._untraced else self._untraced
        self._record(replace(fault, reached=damage.reached), damage.when)

    def _announce(self) -> None:
        """Call back. What that runs is neither traced nor taken for the loop's."""
        for finding in self.ledger.take_new():
            try:
                self.switch.without_tracer(partial(self.on_finding, finding))
            except Exception as error:
                # Its text stays out of the report: a logger's error may hold a URL with a token.
                self.run.note(f"on_finding failed with {type(error).__name__}.")
        if self._step_is_over:
            self._step_is_over = False
            self._guarded(self.on_step)
