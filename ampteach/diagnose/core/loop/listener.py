"""What the hooks and the tracer may ask of the session."""

from collections.abc import Callable
from typing import Any, NamedTuple, Protocol, TypeVar

from ampteach.diagnose.core.faults import Fault
from ampteach.diagnose.core.loop.check import Check, Subscription
from ampteach.diagnose.core.loop.events import Event
from ampteach.diagnose.core.loop.run import Run

E = TypeVar("E", bound=Event)


class Handler(NamedTuple):
    subscription: Subscription
    check: Check
    handle: Callable[[Any], Any]  # takes care of the verdicts, and never raises


class Listener(Protocol):
    run: Run
    handlers: list[Handler]
    between_graphs: bool  # whether the hook that is running was called by compiled code

    def is_busy(self) -> bool:
        """Whether a check or a callback is running, and with it whatever torch is now doing."""

    def observe(self, describe: Callable[[], Event | None]) -> None:
        """From a hook: make an event unobserved, and handle it. It may stop the loop."""

    def handle(self, event: Event) -> None:
        """From the tracer, or from inside `observe`."""

    def explain(self, question: object) -> Fault | None: ...

    def pause(self, paused: bool) -> None:
        """An optimizer's own arithmetic is judged by its result, which is far cheaper."""


def new_event(run: Run, kind: type[E], **facts: Any) -> E:
    """An event of this moment, at the reader's line that is running."""
    return kind(when=run.now, site=run.locator.here(), sampled=run.sampled, **facts)
