"""Run a long job in slices on the kernel's event loop, so that a newer job can cancel it.

A thread would not do: `emulate_cuda` and torch's thread count hold for the whole process, and
would leak into whichever cell the reader runs meanwhile.
"""

import asyncio
import threading
from collections.abc import Generator
from contextlib import suppress

Job = Generator[None, None, None]
_PAUSE = 0.002  # seconds, in which the kernel takes in messages


class Slices:
    """Runs one job at a time. A job yields wherever it may be paused or cancelled."""

    def __init__(self) -> None:
        self._job: Job | None = None
        self._thread = threading.get_ident()
        self._loop: asyncio.AbstractEventLoop | None = None
        with suppress(RuntimeError):  # outside a kernel there is none
            self._loop = asyncio.get_running_loop()

    def start(self, job: Job, wait: bool) -> None:
        """Cancel the job under way, and begin this one. Without a loop, it is always waited for."""
        # ipykernel 7 can deliver widget messages on a thread of their own.
        elsewhere = threading.get_ident() != self._thread
        if self._loop and self._loop.is_running() and (elsewhere or not wait):
            self._loop.call_soon_threadsafe(self._begin, job)
        else:
            self._replace(job)
            for _ in job:
                pass

    def _replace(self, job: Job) -> None:
        old, self._job = self._job, job
        if old is not None:
            old.close()

    def _begin(self, job: Job) -> None:
        assert self._loop is not None
        self._replace(job)
        self._loop.call_soon(self._advance, job)  # behind any newer job that is already waiting

    def _advance(self, job: Job) -> None:
        assert self._loop is not None
        with suppress(StopIteration):  # finished, or cancelled
            next(job)
            self._loop.call_later(_PAUSE, self._advance, job)
