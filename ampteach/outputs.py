"""Write reports and records where an option says, but never over a file of the user's."""

import json
import os
import stat
import sys
from contextlib import suppress
from pathlib import Path
from typing import TextIO

from ampteach.errors import UsageError

LARGEST_OWN_FILE = 64 * 2**20  # bytes; anything larger is refused unread
_OWN_KEYS = (
    {"format_version", "findings", "not_checked"},  # a report of watch
    {"format_version", "claims", "device", "versions"},  # a record of verify
    {"format_version", "verdict", "controls", "patch"},  # a result of bisect
)
PATCH_SIGNATURE = "@@ ampteach bisect"  # ends a patch's first hunk header, where any text may stand


def check_output(path: Path) -> None:
    """Raise unless `path` is new, empty, a pipe, a device, or an earlier report or record."""
    if _own_stream(path) is not None:
        return
    if os.path.isdir(path):
        raise UsageError(f"cannot write {path}: it is a folder; name a file")
    if not os.path.isdir(path.parent):
        raise UsageError(f"cannot write {path}: there is no folder {path.parent}")
    if not os.access(path if os.path.exists(path) else path.parent, os.W_OK):
        raise UsageError(f"cannot write {path}: permission denied")
    if os.path.isfile(path) and not os.access(folder := path.resolve().parent, os.W_OK):
        raise UsageError(f"cannot replace {path}: permission denied for the folder {folder}")
    if os.path.isfile(path) and os.path.getsize(path) and not _is_ours(path):
        raise UsageError(
            f"will not overwrite {path}, which is not a report or a record of ampteach; "
            "name a new file"
        )


def check_folder(path: Path) -> None:
    """Raise unless `path` is a folder that can be written to, or can be made one."""
    existing = next(
        folder for folder in (path, *path.absolute().parents) if os.path.lexists(folder)
    )
    if not os.path.isdir(existing):
        raise UsageError(f"cannot save in {path}: {existing} is not a folder")
    if not os.access(existing, os.W_OK):
        raise UsageError(f"cannot save in {path}: permission denied")


def is_stream(path: Path) -> bool:
    """Whether what is written to `path` is appended, as to a pipe, a device or standard output."""
    return _own_stream(path) is not None or (path.exists() and not path.is_file())


def write_output(path: Path, text: str) -> None:
    """Write all of `text` or none of it, so that a failure cannot damage an older file."""
    check_output(path)  # again: the watched script may have made the file in the meantime
    try:
        if (stream := _own_stream(path)) is not None:
            print(text, end="", file=stream, flush=True)
        elif path.exists() and not path.is_file():  # a pipe or a device cannot be replaced
            path.write_text(text, encoding="utf-8")
        else:
            _replace(path.resolve(), text)
    except OSError as error:
        raise UsageError(f"cannot write {path}: {error.strerror}") from error


def _replace(path: Path, text: str) -> None:
    partial = path.with_name(f".{path.name}.{os.getpid()}")
    if path.exists():
        _make_like(path.stat(), partial)
    try:
        partial.write_text(text, encoding="utf-8", errors="surrogateescape", newline="")
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def _make_like(old: os.stat_result, path: Path) -> None:
    """An empty file that is never open to more people than the one that it will replace."""
    path.touch(0o600)
    with suppress(AttributeError, OSError):  # Windows has no chown, and only root may give away
        os.chown(path, -1, old.st_gid)
        os.chown(path, old.st_uid, -1)
    with suppress(OSError):  # some file systems have no modes
        path.chmod(stat.S_IMODE(old.st_mode))


def _own_stream(path: Path) -> TextIO | None:
    """The standard stream that `path` names, as /dev/stdout does even if it leads into a log."""
    for stream in (sys.__stdout__, sys.__stderr__):
        with suppress(OSError, ValueError):
            if stream is not None and os.path.samestat(path.stat(), os.fstat(stream.fileno())):
                return stream
    return None


def _is_ours(path: Path) -> bool:
    if os.path.getsize(path) > LARGEST_OWN_FILE:
        return False
    try:
        saved = path.read_bytes()
        if any(line.endswith(PATCH_SIGNATURE.encode()) for line in saved.split(b"\n", 3)[2:3]):
            return True
        content = json.loads(saved)
    except (OSError, ValueError, RecursionError):
        return False
    return isinstance(content, dict) and any(keys <= content.keys() for keys in _OWN_KEYS)
