"""Linux's Landlock, by which a process gives up the right to write, for good.

It binds the calling thread, and all threads and programs that this starts later. A forbidden write
fails with EACCES. Reading is left alone. Landlock has no say over a file's mode, owner or times.
"""

import contextlib
import ctypes
import functools
import os
import struct
import sys
from collections.abc import Iterable
from pathlib import Path

_CREATE_RULESET, _ADD_RULE, _RESTRICT_SELF = 444, 445, 446  # system calls
_ASK_VERSION = _PATH_BENEATH = 1
_NO_NEW_PRIVILEGES = 38
_WRITE_FILE = 1 << 1
_CHANGE_FOLDER = sum(1 << bit for bit in range(4, 14))  # remove, make and move entries
_TRUNCATE = 1 << 14  # from version 3


def _call(number: int, *arguments: int | bytes | None) -> int:
    values = [ctypes.c_long(one) if isinstance(one, int) else one for one in (number, *arguments)]
    result = ctypes.CDLL(None, use_errno=True).syscall(*values)
    if result < 0:
        raise OSError(ctypes.get_errno(), f"Landlock: {os.strerror(ctypes.get_errno())}")
    return result


@functools.cache
def version() -> int:
    """0 if it cannot be used. Version 1 forbids every move between folders, so it counts as 0."""
    try:
        found = _call(_CREATE_RULESET, None, 0, _ASK_VERSION) if sys.platform == "linux" else 0
    except OSError:
        return 0
    return found if found > 1 else 0


def restrict(writable: Iterable[Path]) -> None:
    """Forbid all writes but those to these files, and below these folders."""
    on_files = _WRITE_FILE | (_TRUNCATE if version() >= 3 else 0)
    on_folders = on_files | _CHANGE_FOLDER
    rules = _call(_CREATE_RULESET, struct.pack("=Q", on_folders), 8, 0)
    try:
        for path in writable:
            with contextlib.suppress(OSError), contextlib.ExitStack() as undo:  # it stays closed
                undo.callback(os.close, handle := os.open(path, os.O_PATH))
                rights = on_folders if path.is_dir() else on_files
                _call(_ADD_RULE, rules, _PATH_BENEATH, struct.pack("=Qi", rights, handle), 0)
        ctypes.CDLL(None).prctl(_NO_NEW_PRIVILEGES, *map(ctypes.c_ulong, (1, 0, 0, 0)))
        _call(_RESTRICT_SELF, rules, 0)
    finally:
        os.close(rules)
