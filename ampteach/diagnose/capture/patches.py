"""Wrap functions of torch for the length of a watch, unseen by torch.compile."""

import functools
from collections.abc import Callable
from typing import Any

from torch.compiler import is_compiling

from ampteach.diagnose.capture.threads import Threads
from ampteach.diagnose.core import _torch_private as private
from ampteach.diagnose.core.loop.listener import Listener

FAILED = object()  # in place of the result of a call that raised
After = Callable[[Any], None]  # is given the result
_TRAINING = ("scale", "backward", "step")  # a thread that calls one of these trains


class Patches:
    """A reference that the loop takes to a wrapper, as by `from ... import`, may outlive it."""

    def __init__(self, session: Listener) -> None:
        self.session: Listener | None = session
        self._threads: Threads | None = Threads(session.run)
        self._undo: list[Callable[[], object]] = []

    def wrap(self, owner: Any, name: str, before: Callable[..., After | None]) -> None:
        """Call `before` with each call's arguments, and what it returns after the call."""
        stock, observe, trains = getattr(owner, name), self._observe, name in _TRAINING

        @functools.wraps(stock)
        @private.transparent_to_compile
        def wrapper(*args: Any, **kwargs: Any) -> Any:
            if is_compiling():
                return stock(*args, **kwargs)
            after = observe(private.compile_callback(), before, args, kwargs, trains)
            if after is None:
                return stock(*args, **kwargs)
            result = FAILED
            try:
                result = stock(*args, **kwargs)
                return result
            finally:
                observe(private.compile_callback(), after, (result,), {})

        self.replace(owner, name, wrapper)

    def replace(self, owner: Any, name: str, value: Any) -> None:
        self._undo.append(functools.partial(setattr, owner, name, getattr(owner, name)))
        setattr(owner, name, value)

    def hook(self, register: Callable[[Any], Any], observer: Callable[..., Any]) -> None:
        self._undo.append(register(self.uncompiled(observer)).remove)

    def uncompiled(self, observer: Callable[..., Any]) -> Callable[..., Any]:
        """`observer` as a function that compiled code may call, and that it leaves out."""
        observe = self._observe

        @private.transparent_to_compile
        def call(*args: Any) -> Any:
            if is_compiling():
                return None
            return observe(private.compile_callback(), observer, args, {}, True)

        return call

    @private.never_compiled
    def _observe(
        self, callback: object, observer: Any, args: Any, kwargs: Any, trains: bool | None = None
    ) -> Any:
        """`trains` is None at the end of a call whose beginning was observed."""
        session, threads = self.session, self._threads
        if session is None or threads is None or session.is_busy():
            return None
        if trains is not None and not threads.admit(trains):
            return None
        with threads.looking:
            session.between_graphs = bool(callback)
            return observer(*args, **kwargs)

    def close(self) -> None:
        """It can be repeated after an interrupt."""
        self.session = self._threads = None
        while self._undo:
            self._undo[-1]()
            self._undo.pop()
