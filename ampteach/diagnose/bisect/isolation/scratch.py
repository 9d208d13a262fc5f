"""A copy of the working folder that is quick to make, and that a run may change freely.

The copy stands at its own full path below `mirror`, and every folder above it is filled with
links, so that `../data` can be read. Source and small files are copied. Large files and large
folders are links to the originals. Before a run writes through a link, `claim` puts a real file
in its place, or a real folder of links, so the original is never reached.
"""

import contextlib
import ctypes
import math
import os
import shutil
import sys
import tempfile
import threading
from collections import deque
from collections.abc import Iterator, Sequence
from itertools import islice
from os.path import isdir, islink, join, realpath
from pathlib import Path
from typing import Any, Self

from ampteach.errors import UsageError

SMALL_FILE = 2**20  # bytes; a larger file is linked
COPIED_BYTES = 2**26  # in all, apart from source files
LARGE_FOLDER = 500  # entries; a folder with more is linked whole, unless it holds source
COPIED_ENTRIES = 3_000  # in all
NEIGHBOURS = 10_000  # the most links in a folder above the working folder
LARGEST_COPY = 2**31  # bytes; a larger linked file is not copied for a run to change in place
LONGEST_PATH = 45  # characters of the system's temporary folder; a socket's path may have 103

Entries = list[os.DirEntry[str]]


class Scratch:
    """Owns one temporary area. A run may write anywhere in `area`, and to the paths `allowed`."""

    def __init__(self, folder: Path, allowed: Sequence[Path] = ()) -> None:
        self.folder = Path(realpath(folder))
        if not self.folder.is_dir():
            raise UsageError(f"the working folder {folder} does not exist")
        self.allowed = [Path(realpath(Path(path).expanduser())) for path in allowed]
        self.earlier_threads = threading.enumerate()
        long = len(realpath(tempfile.gettempdir())) > LONGEST_PATH and os.access("/tmp", os.W_OK)
        self.area = Path(realpath(tempfile.mkdtemp("", "ampteach-", "/tmp" if long else None)))
        self.mirror = self.area / "files"
        self.temporary = self.area / "tmp"
        self.refusals = self.area / "refusals"  # a file, so that every process of a run can add one
        self.copy = self.mirrored(self.folder)
        self._owner = os.getpid()

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"earlier_threads": []}

    def __enter__(self) -> Self:
        try:
            for path in self.allowed:  # the kernel can open only what exists
                with contextlib.suppress(OSError):
                    (path.parent if path.suffix else path).mkdir(parents=True, exist_ok=True)
            self.renew()
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *error: object) -> None:
        if os.getpid() == self._owner:
            try:
                _remove(self.area)
            except KeyboardInterrupt:
                _remove(self.area)
                raise

    def mirrored(self, path: Path) -> Path:
        """Where a run finds the reader's absolute `path`."""
        return self.mirror.joinpath(*path.parts[1:])

    def original(self, path: str) -> str:
        """The reader's path for a path in the copy. Any other is returned unchanged."""
        if not Path(path).is_relative_to(self.mirror):
            return path
        return os.path.normpath(Path(self.folder.anchor, Path(path).relative_to(self.mirror)))

    @property
    def refusal(self) -> str | None:
        """The first write that was stopped since `renew`."""
        with contextlib.suppress(FileNotFoundError):
            return self.refusals.read_text("utf-8").partition("\0")[0] or None
        return None

    def write(self, path: Path, content: bytes) -> None:
        """Change the copy of the reader's file `path`, even where that copy is a link."""
        target = Path(self.claim(str(self.mirrored(self.folder / path)), keep=False, always=True))
        target.unlink(missing_ok=True)  # it may be read-only
        target.write_bytes(content)

    def renew(self) -> None:
        """Undo whatever a run did to the copy and to its temporary folder."""
        _remove(self.refusals)
        _remove(self.temporary)
        self.temporary.mkdir()
        below = self.folder.parts[1:]
        for folder, name in zip(reversed(self.folder.parents), below, strict=True):
            self._reset(folder, _list(folder, NEIGHBOURS), keep=name)
        self._reset(self.folder, [])
        room, folders = COPIED_BYTES, self._survey()
        for folder, entries in folders.items():
            target = self.mirrored(folder)
            if folder != self.folder:
                target.unlink(missing_ok=True)
                target.mkdir()
            for index, entry in enumerate(entries):
                source = entry.name.endswith(".py")
                largest = min(room, SMALL_FILE) if index < COPIED_ENTRIES else -1
                if (size := _copy(entry, target, math.inf if source else largest)) is None:
                    self._link(entry, str(target))
                elif not source:
                    room -= size
        for folder in folders:  # by these times a program may pick its latest checkpoint
            with contextlib.suppress(OSError):
                times = folder.stat()
                os.utime(self.mirrored(folder), ns=(times.st_atime_ns, times.st_mtime_ns))

    def _reset(self, folder: Path, linked: Entries, keep: str | None = None) -> None:
        """Empty the copy of `folder`. Links that are still right stay, as there may be many."""
        target = self.mirrored(folder)
        if islink(target) or not isdir(target):
            _remove(target)
            target.mkdir()
        target.chmod(0o700)
        for entry in _list(target):
            source = join(folder, entry.name)
            right = entry.is_symlink() and os.readlink(entry) == source and os.path.lexists(source)
            if entry.name != keep and not right:
                _remove(entry.path)
        with contextlib.suppress(UsageError):  # few programs need their neighbours
            for entry in linked:
                self._link(entry, str(target))

    def _survey(self) -> dict[Path, Entries]:
        """The folders to copy, parents first. Data is linked at its top, where walks start."""
        found: dict[Path, Entries] = {}
        with_source, with_data = {self.folder}, set[Path]()
        queue, room = deque([self.folder]), COPIED_ENTRIES
        while queue:
            folder = queue.popleft()
            top = folder == self.folder
            entries = _list(folder, None if top else LARGE_FOLDER + 1) if room > 0 else []
            source = any(entry.name.endswith(".py") for entry in entries)
            if room <= 0 or (len(entries) > LARGE_FOLDER and not top):
                if source:
                    entries = _list(folder, COPIED_ENTRIES + 1)
                if not source or len(entries) > COPIED_ENTRIES:
                    room -= LARGE_FOLDER // 10  # listing is much quicker than copying
                    with_data.update(folder.parents)
                    continue
            room -= min(len(entries), LARGE_FOLDER)
            found[folder] = entries = [entry for entry in entries if entry.path != str(self.area)]
            inner = [Path(entry.path) for entry in entries if _is_plain_folder(entry)]
            if source:
                with_source.update([folder, *folder.parents])
                queue.extendleft(inner)
            else:
                queue.extend(inner)
        copied: dict[Path, Entries] = {}
        for folder, entries in found.items():
            wanted = folder in with_source or folder not in with_data
            if folder == self.folder or (wanted and folder.parent in copied):
                copied[folder] = entries
        return copied

    def _link(self, entry: os.DirEntry[str], folder: str, in_place: bool = True) -> None:
        """The reader's own links are made again, so that they point into the copy as well."""
        target = entry.path
        if target == str(self.area):
            return
        if in_place and entry.is_symlink():
            target = os.readlink(entry)
            if os.path.isabs(target) and Path(realpath(target)).is_relative_to(self.folder):
                target = str(self.mirrored(Path(realpath(target))))
        try:
            os.symlink(target, join(folder, entry.name), os.name == "nt" and entry.is_dir())
        except FileExistsError:
            pass
        except OSError as error:
            way_out = "; switch on Developer Mode" if os.name == "nt" else ""
            raise UsageError(f"cannot link {entry.path} into the copy: {error}{way_out}") from None

    def claim(self, path: str, follow: bool = True, keep: bool = True, always: bool = False) -> str:
        """Replace the links that would lead a write out of the area, and return where it lands.

        With `follow` false the write is to the last name itself, even if that is a link. With
        `keep` false a file's content is not needed. Links to allowed paths stay, unless `always`.
        """
        here, *names = Path(path).parts
        follow = follow or path.endswith(os.sep)
        for left, name in zip(reversed(range(len(names))), names, strict=True):
            here = os.path.normpath(join(here, name))
            if not (left or follow) or not islink(here):
                continue
            end = realpath(here)
            if Path(here).is_relative_to(self.area) and not Path(end).is_relative_to(self.area):
                step = join(os.path.dirname(here), os.readlink(here))
                if Path(os.path.normpath(step)).is_relative_to(self.area) and not islink(end):
                    end = self.claim(step, True, keep, always)
                elif always or not self._is_shared(Path(end)):
                    self._replace_link(here, end, keep or left > 0)
                    end = realpath(here)
            here = end
        return here

    @contextlib.contextmanager
    def locked(self) -> Iterator[None]:
        """Let one thread or process of a run at a time call `claim` or `open_up`."""
        with contextlib.ExitStack() as undo:
            with contextlib.suppress(ImportError, OSError):  # Windows, or a network file system
                import fcntl

                undo.callback(os.close, handle := os.open(self.area, os.O_RDONLY))
                fcntl.flock(handle, fcntl.LOCK_EX)
                undo.callback(fcntl.flock, handle, fcntl.LOCK_UN)  # a fork may share the handle
            yield

    def is_stand_in(self, link: str) -> bool:
        """Whether `link` stands for a file or folder, and is not one of the reader's own links."""
        place = join(realpath(os.path.dirname(link)), os.path.basename(link))
        if not Path(place).is_relative_to(self.mirror):
            return False
        try:
            return os.readlink(link) == self.original(place)
        except OSError:  # another worker has just replaced it
            return True

    def open_up(self, top: str) -> None:
        """Make real folders of the linked ones below `top`, since a walk does not enter links."""
        for entry in _list(top):
            if entry.is_symlink() and entry.is_dir():
                if not self.is_stand_in(entry.path) or _is_tooling(entry.path):
                    continue
                self._replace_link(entry.path, os.readlink(entry), keep=True)
            if isdir(entry.path):
                self.open_up(entry.path)

    def _is_shared(self, path: Path) -> bool:
        """Allowing the whole working folder opens it to absolute paths, and not to the copy's."""
        inside = path.is_relative_to(self.folder)
        allowed = (one for one in self.allowed if not (inside and self.folder.is_relative_to(one)))
        return any(map(path.is_relative_to, allowed))

    def _replace_link(self, link: str, source: str, keep: bool) -> None:
        """The new entry is finished elsewhere, since other workers may be reading the old one."""
        new = str(self.area / "new")
        _remove(new)
        try:
            if isdir(source):
                os.mkdir(new)
                in_place = source == self.original(link)
                for entry in _list(source) if keep else []:
                    self._link(entry, new, in_place)
            elif os.path.isfile(source):
                if not keep:
                    Path(new).touch()
                elif os.path.getsize(source) <= LARGEST_COPY:
                    shutil.copy2(source, new)
                else:
                    return
            elif os.path.exists(source):  # a device or a pipe
                return
            if not _exchange(new, link):
                os.unlink(link)
                if os.path.exists(new):
                    os.rename(new, link)
        finally:
            _remove(new)


def _list(folder: Path | str, most: int | None = None) -> Entries:
    with contextlib.suppress(OSError), os.scandir(folder) as entries:
        return sorted(islice(entries, most), key=lambda entry: entry.name)
    return []


def _copy(entry: os.DirEntry[str], folder: Path, largest: float) -> int | None:
    """Returns the size, or None if this is too large, no plain file, or cannot be copied."""
    try:
        if largest < 0 or not entry.is_file(follow_symlinks=False):
            return None
        if (size := entry.stat().st_size) > largest:
            return None
        (folder / entry.name).unlink(missing_ok=True)
        shutil.copy2(entry.path, folder / entry.name)
    except OSError:
        (folder / entry.name).unlink(missing_ok=True)
        return None
    return size


def _exchange(one: str, other: str) -> bool:
    """Swap two names in one step, where the system can."""
    swap = getattr(ctypes.CDLL(None), "renameat2", None) if sys.platform == "linux" else None
    here, exchange = -100, 2  # AT_FDCWD and RENAME_EXCHANGE
    return bool(swap and not swap(here, os.fsencode(one), here, os.fsencode(other), exchange))


def _is_plain_folder(entry: os.DirEntry[str]) -> bool:
    if not entry.is_dir(follow_symlinks=False) or _is_tooling(entry.path):
        return False
    return not os.path.ismount(entry.path) and os.access(entry.path, os.R_OK | os.X_OK)


def _is_tooling(folder: str) -> bool:
    """Such as .git, or a virtual environment."""
    name = os.path.basename(folder)
    if name.startswith(".") or name in ("__pycache__", "node_modules", "site-packages"):
        return True
    return any(os.path.exists(join(folder, sign)) for sign in ("pyvenv.cfg", "conda-meta"))


def _remove(path: Path | str) -> None:
    """Links are never followed. A run may have made its folders read-only."""

    def unlock(function: Any, failed: str, error: Any) -> None:
        if isinstance(error[1], PermissionError):
            os.chmod(os.path.dirname(failed), 0o700)
            if not islink(failed):
                os.chmod(failed, 0o700)
            _remove(failed)

    if isdir(path) and not islink(path):
        shutil.rmtree(path, onerror=unlock)
    elif os.path.lexists(path):
        if os.name == "nt" and not islink(path):
            os.chmod(path, 0o700)
        os.unlink(path)
