"""Which threads a watch follows: only one at a time may train.

The hooks are global, but their state is that of one loop. And reading a gradient while another
thread frees it can crash the process. So the first thread that trains has the watch to itself for
as long as it lives. If another one trains meanwhile, it is left alone. If the watch may know that
thread's model or optimizer, it stops looking altogether, and that thread waits until the look that
is under way has ended. The report's headline says so in both cases.
"""

import threading
from weakref import WeakSet

from ampteach.diagnose.core import _torch_private as private
from ampteach.diagnose.core.loop.run import Run


class Threads:
    def __init__(self, run: Run) -> None:
        self._run, self._entering = run, threading.current_thread()
        self._trainer: threading.Thread | None = None
        self._left_alone: WeakSet[threading.Thread] = WeakSet()
        self._lock = threading.Lock()
        self.looking = threading.RLock()  # held while a call is observed

    def admit(self, trains: bool) -> bool:
        """Whether to observe the current thread's call. `trains`: it is part of an update."""
        thread, coverage = threading.current_thread(), self._run.coverage
        if thread is self._trainer or coverage.gave_up:
            return not coverage.gave_up
        if thread in self._left_alone:
            return False
        if private.current_node() is not None:  # on a GPU, backward has threads of its own
            return True
        with self._lock:
            if self._trainer is None or not self._trainer.is_alive():
                self._trainer = thread if trains else None
                return True
        if trains:
            self._leave_alone(thread)
        return False

    def _leave_alone(self, thread: threading.Thread) -> None:
        run = self._run
        with self.looking:
            self._left_alone.add(thread)
            run.coverage.other_trainers = True
            only_one = len(run.optimizers) < 2 and len(run.models()) < 2
            run.coverage.gave_up |= not (self._trainer is self._entering and only_one)
