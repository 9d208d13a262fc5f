"""Keep one run's writes inside the scratch area.

The run works in the copy. Each write that Python or a known library announces is traced to where
it would land. If that is outside, the write raises PermissionError, and the reason is noted in a
file, where neither an `except` nor a worker's exit can lose it. A run that has a process to itself
is also bound by the kernel, where the system offers that.
"""

import contextlib
import errno
import multiprocessing.util
import os
import re
import shlex
import sys
import tempfile
import threading
import time
from collections.abc import Iterator
from os.path import islink, realpath
from pathlib import Path
from typing import Any
from unittest import mock

from ampteach.diagnose.bisect.isolation import landlock
from ampteach.diagnose.bisect.isolation.exemptions import SHARED_MEMORY, Exemptions
from ampteach.diagnose.bisect.isolation.scratch import Scratch
from ampteach.diagnose.bisect.isolation.writes import Write, announced_to
from ampteach.diagnose.core._torch_private import never_compiled
from ampteach.diagnose.core.sites import Locator

THREAD_SECONDS, DAEMON_SECONDS = 10.0, 0.2  # for a run's last writes in the background
_DENIED = re.compile(r"(?im)^.*(permission denied|\bEACCES\b|readonly database).*$")
_until_exit: list[contextlib.ExitStack] = []


class Guard:
    def __init__(self, scratch: Scratch, whole_process: bool) -> None:
        self.scratch, self.whole_process = scratch, whole_process
        self.exemptions = Exemptions(scratch)
        self._busy: set[threading.Thread] = set()
        self._spared = {  # a notebook's own threads; a pool does whatever the run hands to it
            thread
            for thread in ([] if whole_process else scratch.earlier_threads)
            if thread is not threading.current_thread() and not _in_a_pool(thread)
        }

    def before_write(self, write: Write) -> None:
        if (path := _absolute(write.path, write.relative_to)) is None:
            return
        with self._looking() as looking:
            if not looking or _fails_anyway(write, path):
                return
            end = Path(self.scratch.claim(path, write.follow, write.keep))
            if self.exemptions.permit(end, write.checkpoint):
                return
            refusal = self._describe(write, Path(path), end)
            with open(self.scratch.refusals, "ab") as notes:
                notes.write(refusal.encode(errors="backslashreplace") + b"\0")
        raise PermissionError(errno.EACCES, refusal)

    def before_walk(self, top: Any) -> None:
        with self._looking() as looking:
            path = Path(realpath(top)) if looking and _absolute(top) else None
            if path and path.is_relative_to(self.scratch.mirror):
                self.scratch.open_up(str(path))

    @never_compiled
    def resolve(self, path: Any, **options: Any) -> Any:
        """`os.path.realpath`, which must not lead a run from the copy to the original."""
        real, mirror = realpath(path, **options), self.scratch.mirror
        if isinstance(real, str) and Path(os.path.abspath(path)).is_relative_to(mirror):
            inside = self.scratch.mirrored(Path(real))
            if not Path(real).is_relative_to(self.scratch.area) and realpath(inside) == real:
                return str(inside)
        return real

    @never_compiled
    def is_link(self, path: Any) -> bool:
        """`os.path.islink`, or `os.walk` would not enter a folder that is linked into the copy."""
        return islink(path) and not self.scratch.is_stand_in(os.fsdecode(path))

    @contextlib.contextmanager
    def _looking(self) -> Iterator[bool]:
        """False for a thread that is not the run's, and for the guard's own writes."""
        thread = threading.current_thread()
        if thread in self._spared or thread in self._busy:
            yield False
            return
        self._busy.add(thread)
        try:
            with self.scratch.locked():
                yield True
        finally:
            self._busy.discard(thread)

    def _describe(self, write: Write, path: Path, end: Path) -> str:
        site = Locator().here()
        line = f" at {self.scratch.original(site.file)}:{site.line}" if site.file else ""
        large = path.is_relative_to(self.scratch.area) and end.is_file()  # so the link was left
        why = "too large to copy" if large else "outside the scratch copy of the working folder"
        advice = "Open it read-only" if large else "Use a relative path"
        holds_more = self.scratch.folder.is_relative_to(end.parent)
        place = end if large or holds_more or write.by == "os.mkdir" or end.is_dir() else end.parent
        option = f"allow_write=[{str(place)!r}]"
        if self.whole_process:
            option = f"--allow-write {shlex.quote(str(place))}"
        return (
            f"The run was stopped because {write.by}(){line} tried to {write.verb} {end}, which is "
            f"{why}. {advice}, or pass {option} to let every run change it."
        )


def refusal_by_kernel(output: str) -> str | None:
    """The kernel notes no reason, so it is looked for in what a failed process has printed."""
    for match in reversed(list(_DENIED.finditer(output))) if landlock.version() else ():
        line = match[0].strip()
        named = filter(os.path.exists, re.findall(r"""(?<![\w.])/[^\s'"`:,]+""", line))
        if all(os.access(path, os.R_OK) for path in named):  # or it is denied in any run
            return (
                f'The run failed with "{line}". The likely cause is that a child program or a C '
                "library wrote outside the scratch copy, or to a file that is only linked into it, "
                "which bisect forbids. To permit that, pass --allow-write PATH."
            )
    return None


def _fails_anyway(write: Write, path: str) -> bool:
    """Such as `makedirs` of a folder that exists, or the removal of a file that does not."""
    if write.verb == "create":
        return os.path.lexists(path)
    return write.verb != "write to" and not os.path.lexists(path)


def _absolute(path: Any, relative_to: int | None = None) -> str | None:
    """None for a file that is open already. `..` stays, since it may follow a link."""
    if not isinstance(path, str | bytes | os.PathLike):
        return None
    if os.path.isabs(path := os.fsdecode(path)):
        return path
    if relative_to is None or relative_to < 0:
        return os.path.abspath(path) if os.name == "nt" else os.path.join(os.getcwd(), path)
    if sys.platform == "darwin":
        import fcntl

        folder = fcntl.fcntl(relative_to, fcntl.F_GETPATH, bytes(1024)).rstrip(b"\0")
        return os.path.join(os.fsdecode(folder), path)
    return os.path.join(realpath(f"/dev/fd/{relative_to}"), path)


@contextlib.contextmanager
def guarded(scratch: Scratch, whole_process: bool) -> Iterator[None]:
    """Guard one run. With `whole_process` nothing is undone, so exit handlers are guarded too."""
    guard = Guard(scratch, whole_process)
    with contextlib.ExitStack() as undo:
        if whole_process:  # multiprocessing keeps one folder for its sockets
            vars(multiprocessing.current_process())["_config"].pop("tempdir", None)
        else:
            guard.exemptions.exempt.append(Path(realpath(multiprocessing.util.get_temp_dir())))
        undo.callback(_forget_modules, scratch)
        undo.callback(_set_environment, dict(os.environ))
        os.environ.update(guard.exemptions.environment, PWD=str(scratch.copy))
        for owner, name, value in [
            (tempfile, "tempdir", str(scratch.temporary)),
            (sys, "dont_write_bytecode", True),
            (os.path, "realpath", guard.resolve),
            (os.path, "islink", guard.is_link),
        ]:
            undo.enter_context(mock.patch.object(owner, name, value))
        undo.enter_context(contextlib.chdir(scratch.copy))
        undo.enter_context(announced_to(guard))
        if whole_process:
            if landlock.version():
                landlock.restrict(guard.exemptions.for_the_kernel())
            _until_exit.append(undo.pop_all())
        else:
            undo.callback(_await_threads, threading.enumerate())
        yield


def _await_threads(earlier: list[threading.Thread]) -> None:
    """A save in the background must end before relative paths lead to the reader's files again."""
    start = time.monotonic()
    for thread in threading.enumerate():
        if thread not in earlier:
            patience = DAEMON_SECONDS if thread.daemon or _in_a_pool(thread) else THREAD_SECONDS
            with contextlib.suppress(RuntimeError, AssertionError):  # C code started it
                thread.join(start + patience - time.monotonic())


def _in_a_pool(thread: threading.Thread) -> bool:
    return "ThreadPool" in thread.name


def _set_environment(values: dict[str, str]) -> None:
    """`mock.patch.dict` would empty it first, and Ctrl-C could leave it so."""
    for name in os.environ.keys() - values.keys():
        del os.environ[name]
    os.environ.update(values)


def _forget_modules(scratch: Scratch) -> None:
    """A module that was imported from the copy would outlive its files."""
    for name, module in list(sys.modules.items()):
        if type(module) is type(sys):  # a lazy module would load at a touch
            spec = vars(module).get("__spec__")
            file = getattr(spec, "origin", None)
            if isinstance(file, str) and file.startswith(str(scratch.mirror)):
                del sys.modules[name]


def out_of_reach(whole_process: bool) -> str:
    """What the guard cannot stop on this system."""
    remote = "anything sent over the network, such as an upload or a write to a database server"
    if whole_process and landlock.version() and not Path.cwd().is_relative_to(SHARED_MEMORY):
        changes = (
            "permissions or times" if landlock.version() >= 3 else "permissions, times or size"
        )
        return f"Not protected: {remote}, and a child program's changes to a file's {changes}."
    here = "" if whole_process else "writes to files that are open already or by leftover threads; "
    return (
        f"Not protected: {here}writes by child programs, and by C libraries other than the usual "
        f"savers (torch.save and safetensors are guarded); {remote}."
    )
