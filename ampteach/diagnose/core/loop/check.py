"""The base of a check, and the decorators with which its methods ask for events."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, ClassVar, Literal, TypeVar

from ampteach.diagnose.core.calls import Call
from ampteach.diagnose.core.loop.run import Run
from ampteach.diagnose.core.loop.summary import Summary
from ampteach.diagnose.core.operators import Operator
from ampteach.diagnose.core.precedence import ASKED

F = TypeVar("F", bound=Callable[..., Any])


@dataclass(frozen=True)
class Subscription:
    role: Literal["at_once", "when_read", "explains"]
    subject: type
    order: int = 0
    operators: Callable[[Operator], bool] | None = None
    calls: Callable[[Call], bool] | None = None
    every_step: bool = False

    def __call__(self, method: F) -> F:
        method.subscriptions = [*getattr(method, "subscriptions", []), self]  # type: ignore[attr-defined]
        return method


def at_once(subject: type, operators: Callable[[Operator], bool] | None = None) -> Subscription:
    """Call the method while the event happens. It may yield verdicts, and add readings.

    It must not wait for the device on a healthy step, unless the watch is tracing. With `Call` as
    the subject, it gets each call of `operators` outside backward, on every traced step.
    """
    return Subscription("at_once", subject, operators=operators)


def when_read(
    subject: type,
    operators: Callable[[Operator], bool] | None = None,
    calls: Callable[[Call], bool] | None = None,
    every_step: bool = False,
) -> Subscription:
    """Call the method once the event's readings are on the host. It may yield verdicts.

    With `Operation` as the subject, it gets the `calls` of `operators` on sampled steps, or on
    `every_step`; and all calls for as long as its check is in `run.following`.
    """
    return Subscription("when_read", subject, 0, operators, calls, every_step)


def explains(subject: type) -> Callable[[F], F]:
    """The method returns a Fault or None. `precedence.ASKED` says when its turn comes."""

    def subscribe(method: F) -> F:
        asked = ASKED[subject.__name__]
        if method.__qualname__ not in asked:
            raise ValueError(f"{method.__qualname__} needs a row in core/precedence.py")
        return Subscription("explains", subject, asked.index(method.__qualname__))(method)

    return subscribe


class Check:
    """Subclassing registers a check. Each watch makes one of each, which keeps its own state."""

    registry: ClassVar[list[type["Check"]]] = []

    def __init_subclass__(cls) -> None:
        Check.registry.append(cls)

    def __init__(self, run: Run) -> None:
        self.run = run

    def wants_sampled_step(self) -> bool:
        """Whether the next step should get the slower checks, to confirm a suspicion."""
        return False

    def sum_up(self, summary: Summary) -> None:
        """Add to a report. This may be asked at any time and more than once, and may wait."""

    def handlers(self) -> Iterator[tuple[Subscription, Callable[..., Any]]]:
        for name, member in vars(type(self)).items():
            for subscription in getattr(member, "subscriptions", ()):
                yield subscription, getattr(self, name)
