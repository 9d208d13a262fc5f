"""Start a run, and end it together with every process that it started.

On Linux a keeper process stands between the caller and the run. It adopts the run's orphans, so
that even a daemon in a session of its own is found, and it kills them all when the run ends, when
it is told to, or when the caller dies. Elsewhere the caller kills the descendants that it can see.
"""

import atexit
import contextlib
import ctypes
import gc
import glob
import io
import logging
import multiprocessing
import multiprocessing.util
import os
import pickle
import signal
import subprocess
import sys
import tempfile
import threading
import time
import traceback
import warnings
import weakref
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple, NoReturn

import torch

HAS_KEEPER = sys.platform == "linux"
POLL_SECONDS = 0.01
GRACE_SECONDS = 1.0  # for a process to obey SIGTERM, and for a run to obey TimedOut
_SIGNAL_ON_PARENTS_DEATH, _ADOPT_ORPHANS = 1, 36  # options of prctl
_BUFFERED = (io.TextIOWrapper, io.BufferedWriter, io.BufferedRandom)
_START = f"""import pickle, sys
sys.path[:] = pickle.load(sys.stdin.buffer)
from {__name__} import _serve
_serve()"""

Extend = Callable[[], float]  # is asked when the time is up, and grants so many more seconds


class Ended(NamedTuple):
    code: int  # -N after signal N
    timed_out: bool


class TimedOut(BaseException):
    """A run inside this process took too long."""


def in_child(
    work: Callable[[], int], output: Path, seconds: float, extend: Extend = lambda: 0
) -> Ended:
    """Run `work` in a process of its own, which prints to `output`."""
    with contextlib.ExitStack() as undo:
        if _in_main_thread() and signal.getsignal(signal.SIGTERM) is signal.SIG_DFL:
            signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
            undo.callback(signal.signal, signal.SIGTERM, signal.SIG_DFL)
        with open(output, "wb") as file:
            child = _Forked(work, file.fileno()) if can_fork() else _spawn(work, file.fileno())
        deadline = time.monotonic() + seconds
        try:
            while child.poll() is None:
                if time.monotonic() >= deadline:
                    if (more := extend()) <= 0:
                        break
                    deadline = time.monotonic() + more
                time.sleep(POLL_SECONDS)
        finally:
            running = child.poll() is None
            _end(child.pid, running)
            while (code := child.poll()) is None:
                _end(child.pid, running)  # a process that has only just started can miss a signal
                time.sleep(POLL_SECONDS)
        return Ended(code, timed_out=running)


def can_fork() -> bool:
    """Even `torch.cuda.is_available()` starts the driver, which then holds its device open."""
    if not HAS_KEEPER or torch.cuda.is_initialized():
        return False
    files = map(os.path.realpath, glob.glob("/proc/self/fd/*"))
    return not any(file.startswith(("/dev/nvidia", "/dev/kfd", "/dev/dxg")) for file in files)


class _Forked:
    def __init__(self, work: Callable[[], int], output: int) -> None:
        _flush()
        self.code: int | None = None
        caller, code = os.getpid(), 1
        try:
            self.pid = _fork()
            if self.pid:
                return
            os.setsid()
            os.dup2(output, 1)
            os.dup2(output, 2)
            _leave_a_keeper(caller)
            _forget_the_parent()
            code = _run(work)
            vars(threading)["_shutdown"]()
            atexit._run_exitfuncs()
            _flush(*(one for one in gc.get_objects() if type(one) in _BUFFERED))
        except BaseException:
            if os.getpid() == caller:
                raise
            traceback.print_exc()
        finally:
            if os.getpid() != caller:
                os._exit(code & 0xFF)

    def poll(self) -> int | None:
        if self.code is None and (ended := os.waitpid(self.pid, os.WNOHANG))[0]:
            self.code = os.waitstatus_to_exitcode(ended[1])
        return self.code


def _spawn(work: Callable[[], int], output: int) -> subprocess.Popen[bytes]:
    seed = os.environ.get("PYTHONHASHSEED", "")
    with tempfile.TemporaryFile() as order:
        for part in sys.path, os.getpid(), work:
            pickle.dump(part, order)
        order.seek(0)
        return subprocess.Popen(
            [sys.executable, "-P", "-c", _START],
            stdin=order,
            stdout=output,
            stderr=output,
            env=os.environ | {"PYTHONHASHSEED": seed if seed.isdigit() else "0"},
            start_new_session=True,
        )


def _serve() -> NoReturn:
    caller = pickle.load(sys.stdin.buffer)
    if HAS_KEEPER:
        _leave_a_keeper(caller)
    sys.exit(_run(pickle.load(sys.stdin.buffer)))


def _run(work: Callable[[], int]) -> int:
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    for number, name in enumerate(["stdin", "stdout", "stderr"]):  # by lines: a kill loses nothing
        mode = "w" if number else "r"
        stream = os.fdopen(number, mode, 1, "utf-8", "backslashreplace", closefd=False)
        setattr(sys, name, stream)
        setattr(sys, f"__{name}__", stream)
    try:
        return work() or 0
    except SystemExit as error:
        if isinstance(error.code, int | None):
            return error.code or 0
        print(error.code, file=sys.stderr)
    except BaseException:
        traceback.print_exc()
    return 1


def _forget_the_parent() -> None:
    """Drop the parent's clean-up and helpers, and keep what a fresh Python does at exit."""
    signal.signal(signal.SIGINT, signal.default_int_handler)
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    gc.freeze()  # from here on the collector sees only the run's objects
    atexit._clear()
    finalize: Any = weakref.finalize
    finalize._registry.clear()
    finalize._registered_with_atexit = False
    vars(multiprocessing.process)["_children"].clear()
    vars(multiprocessing.util)["_run_after_forkers"]()
    if server := sys.modules.get("multiprocessing.forkserver"):
        server._forkserver.__init__()
    multiprocessing.set_start_method(None, force=True)
    atexit.register(logging.shutdown)
    atexit.register(vars(multiprocessing.util)["_exit_function"])


def _leave_a_keeper(caller: int) -> None:
    """Returns in a new process. This one stays behind, and ends as the new one did."""
    awaited = {signal.SIGTERM, signal.SIGCHLD}
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, awaited)
    for option, value in (_ADOPT_ORPHANS, 1), (_SIGNAL_ON_PARENTS_DEATH, signal.SIGTERM):
        ctypes.CDLL(None).prctl(option, *map(ctypes.c_ulong, (value, 0, 0, 0)))
    if not (run := _fork()):
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)
        os.setsid()
        return
    told: list[int] = []  # a library's thread may receive the signal in place of this one
    signal.signal(signal.SIGTERM, lambda number, _: told.append(number))
    code = -signal.SIGKILL.value
    while not told and os.getppid() == caller:
        pid, status = os.waitpid(-1, os.WNOHANG)
        if pid == run:
            code = os.waitstatus_to_exitcode(status)
            break
        if not pid and (got := signal.sigtimedwait(awaited, 0.1)) and got[0] == signal.SIGTERM:
            break
    while _send(signal.SIGKILL, _descendants(os.getpid())):
        time.sleep(POLL_SECONDS)
    with contextlib.suppress(ChildProcessError):
        while os.waitpid(-1, os.WNOHANG)[0]:
            pass
    if code < 0:
        import resource

        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        with contextlib.suppress(OSError):  # SIGKILL has no handler
            signal.signal(-code, signal.SIG_DFL)
        signal.pthread_sigmask(signal.SIG_SETMASK, [])
        signal.raise_signal(-code)
    os._exit(code & 0xFF)


def _end(child: int, running: bool) -> None:
    if HAS_KEEPER:
        _send(signal.SIGTERM, {child} if running else set())
    elif os.name == "posix":
        _send(signal.SIGKILL, {-child, *(_descendants(child) if running else ())})
    elif running:
        subprocess.run(["taskkill", "/F", "/T", "/PID", str(child)], capture_output=True)


@contextlib.contextmanager
def time_limit(seconds: float, extend: Extend = lambda: 0) -> Iterator[None]:
    """Raise TimedOut in the block after `seconds`, and end the processes that it started.

    `extend` is called in another thread. A call into C that never returns cannot be interrupted.
    """
    thread, earlier = threading.get_ident(), _descendants(os.getpid())
    by_signal = _in_main_thread() and hasattr(signal, "pthread_kill")  # which also wakes a sleep
    done, expired = threading.Event(), threading.Event()

    def interrupt(*_: object) -> None:
        if not done.is_set():
            raise TimedOut

    def keep_time() -> None:
        left = seconds
        while not done.wait(min(left, threading.TIMEOUT_MAX)):
            if not expired.is_set() and (left := extend()) > 0:
                continue
            left = GRACE_SECONDS
            expired.set()
            started = _descendants(os.getpid(), earlier)
            if by_signal:
                signal.pthread_kill(thread, signal.SIGALRM)
            elif not done.is_set():
                raise_in = ctypes.pythonapi.PyThreadState_SetAsyncExc
                raise_in(ctypes.c_ulong(thread), ctypes.py_object(TimedOut))
            # SIGTERM comes first, since a DataLoader raises when its worker dies in another way.
            if _send(signal.SIGTERM, started):
                time.sleep(GRACE_SECONDS)
                _send(signal.SIGKILL, started | _descendants(os.getpid(), earlier))

    handler = signal.signal(signal.SIGALRM, interrupt) if by_signal else None
    clock = threading.Thread(target=keep_time, daemon=True)
    clock.start()
    try:
        try:
            yield
        finally:
            done.set()  # twice, since TimedOut may strike at either line
    except Exception:
        if not expired.is_set():  # otherwise it comes of the killed processes
            raise
    finally:
        done.set()
        clock.join()
        if by_signal:
            signal.signal(signal.SIGALRM, handler or signal.SIG_DFL)
    if expired.is_set():
        raise TimedOut


def _descendants(root: int, spared: set[int] | None = None) -> set[int]:
    """The living processes below `root`, without those that are `spared` or below one that is."""
    parents: dict[int, int] = {}
    if sys.platform == "linux":
        for pid in filter(str.isdigit, os.listdir("/proc")):
            with contextlib.suppress(OSError, ValueError), open(f"/proc/{pid}/stat", "rb") as file:
                state, parent, *rest = file.read().rpartition(b")")[2].split()
                if state != b"Z" or rest[15] != b"1":  # dead, once its last thread has ended
                    parents[int(pid)] = int(parent)
    elif os.name == "posix":
        with subprocess.Popen(["ps", "-Ao", "pid=,ppid="], stdout=subprocess.PIPE) as ps:
            rows = (map(int, row.split()) for row in ps.communicate()[0].splitlines())
        parents = {one: above for one, above in rows if one != ps.pid}
    found, last = set[int](), {root}
    while last := {one for one in parents if parents[one] in last} - found - (spared or set()):
        found |= last
    return found


def _send(number: int, processes: set[int]) -> bool:
    """Returns whether any of them was there to receive the signal."""
    received = False
    for pid in processes:
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.kill(pid, number)
            received = True
    return received


def _fork() -> int:
    with warnings.catch_warnings():  # of threads, which importing torch starts and leaves idle
        warnings.simplefilter("ignore", DeprecationWarning)
        return os.fork()


def _flush(*files: Any) -> None:
    for stream in sys.stdout, sys.stderr, sys.__stdout__, sys.__stderr__, *files:
        with contextlib.suppress(AttributeError, OSError, ValueError):
            stream.flush()  # type: ignore[union-attr]
    ctypes.CDLL(None).fflush(None)


def _in_main_thread() -> bool:
    return threading.current_thread() is threading.main_thread()
