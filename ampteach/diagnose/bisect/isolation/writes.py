"""See each write before it happens.

Python announces its own writes to an audit hook. Libraries that write from C do not, so their
functions are wrapped, now or when they are imported. Where possible the wrapper sits below the
public function, so that it also serves `from torch import save`. An audit hook cannot be removed:
with no listener, it and any wrapper that somebody kept do nothing.
"""

import contextlib
import functools
import os
import sys
from collections.abc import Callable, Iterator
from importlib.machinery import ModuleSpec, PathFinder
from types import ModuleType
from typing import Any, NamedTuple, Protocol
from unittest import mock
from urllib.parse import unquote, urlsplit

from ampteach.diagnose.bisect.isolation import _torch_private as private
from ampteach.diagnose.core._torch_private import never_compiled


class Write(NamedTuple):
    by: str
    verb: str
    path: Any  # whatever was passed, which may be an open file
    relative_to: int | None = None  # an open folder
    follow: bool = True  # whether it changes what a link points to, and not the link
    keep: bool = True  # whether the old content is still needed
    checkpoint: bool = False


class Listener(Protocol):
    def before_write(self, write: Write) -> None: ...
    def before_walk(self, top: Any) -> None: ...


_listeners: list[Listener] = []
_WRITING = os.O_WRONLY | os.O_RDWR | os.O_CREAT | os.O_TRUNC


def _database(name: Any) -> list[Write]:
    name = os.fsdecode(name)
    if name.startswith("file:"):
        address = urlsplit(name)
        if {"mode=ro", "mode=memory", "immutable=1"} & set(address.query.split("&")):
            return []
        name = unquote(address.path)
    return [] if name in ("", ":memory:") else [Write("sqlite3.connect", "write to", name)]


def _change(event: str, folder_at: int | None = None) -> Callable[..., list[Write]]:
    return lambda *a: [Write(event, "change", a[0], a[folder_at] if folder_at else None)]


_EVENTS: dict[str, Callable[..., list[Write]]] = {
    "open": lambda path, _, flags: [Write("open", "write to", path, keep=not flags & os.O_TRUNC)],
    "os.mkdir": lambda path, _, at: [Write("os.mkdir", "create", path, at, follow=False)],
    "os.remove": lambda path, at: [Write("os.remove", "delete", path, at, follow=False)],
    "os.rmdir": lambda path, at: [Write("os.rmdir", "delete", path, at)],
    "shutil.rmtree": lambda path, at=None: [Write("shutil.rmtree", "delete", path, at, keep=False)],
    "os.rename": lambda old, new, old_at, new_at: [
        Write("os.rename", "move", old, old_at, follow=False),
        Write("os.rename", "write to", new, new_at, follow=False),
    ],
    "os.link": lambda old, new, old_at, new_at: [
        Write("os.link", "make a hard link to", old, old_at),  # a later write would go through it
        Write("os.link", "create", new, new_at, follow=False),
    ],
    "os.symlink": lambda _, new, at: [Write("os.symlink", "create", new, at, follow=False)],
    "_winapi.CopyFile2": lambda _, new, flags: [Write("shutil.copy2", "write to", new, keep=False)],
    "os.chmod": _change("os.chmod", 2),
    "os.chown": _change("os.chown", 3),
    "os.utime": _change("os.utime", 3),
    **{f"os.{n}": _change(f"os.{n}") for n in ("truncate", "chflags", "setxattr", "removexattr")},
    "sqlite3.connect": _database,
}
_WALKS = {"os.walk", "os.fwalk", "pathlib.Path.walk", "pathlib.Path.rglob", "pathlib.Path.glob"}


@never_compiled
def _hear(event: str, arguments: tuple[Any, ...]) -> None:
    if event in _EVENTS:
        if _listeners and (event != "open" or arguments[2] & _WRITING):
            for write in _EVENTS[event](*arguments):
                _listeners[-1].before_write(write)
    elif event in _WALKS and _listeners:
        top = arguments[0]
        if event == "os.walk" and arguments[1]:  # from the top down it asks `os.path.islink`
            return
        if event == "pathlib.Path.glob":
            start, recursive, _ = str(arguments[1]).partition("**")
            if not recursive:
                return
            top = top / os.path.dirname(start.partition("*")[0])
        _listeners[-1].before_walk(top)


def _saver(by: str, position: int, keyword: str, checkpoint: bool = True) -> Callable[..., Write]:
    def describe(*args: Any, **kwargs: Any) -> Write:
        path = args[position] if len(args) > position else kwargs.get(keyword)
        return Write(by, "write to", path, keep=False, checkpoint=checkpoint)

    return describe


def _hdf5(file: Any, name: Any = None, mode: str = "r", *args: Any, **kwargs: Any) -> Write:
    return Write("h5py.File", "write to", None if mode == "r" else name, keep=mode != "w")


def _mapped(filename: Any = None, shared: bool = False, *args: Any, **kwargs: Any) -> Write:
    return Write("torch.from_file", "write to", filename if shared else None)


def _open_in_folder(path: Any, flags: int, mode: int = 0, *, dir_fd: int | None = None) -> Write:
    """The audit event of `os.open` leaves out `dir_fd`."""
    unseen = dir_fd is not None and flags & _WRITING
    return Write("os.open", "write to", path if unseen else None, dir_fd)


_FROM_C: dict[str, dict[str, Callable[..., Write]]] = {  # by module, then by attribute
    private.WRITERS_MODULE: {at: _saver(by, 1, "filename") for at, by in private.WRITERS.items()},
    **{
        module: {"serialize_file": _saver("safetensors", 1, "filename")}
        for module in ("safetensors", "safetensors.torch", "safetensors.numpy")
    },
    "torch": {"from_file": _mapped, "UntypedStorage.from_file": _mapped},
    "torchvision.io.image": {"write_file": _saver("torchvision.io", 0, "filename", False)},
    "cv2": {"imwrite": _saver("cv2.imwrite", 0, "filename", False)},
    "pyarrow.parquet": {"ParquetWriter.__init__": _saver("pyarrow.parquet", 1, "where", False)},
    "os": {"open": _open_in_folder},
    "h5py": {"File.__init__": _hdf5},
}


class _Wrappers:
    """On `sys.meta_path` it wraps a library's writers as soon as the library is imported."""

    def __init__(self, undo: contextlib.ExitStack) -> None:
        self.undo = undo

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        spec: Any = PathFinder.find_spec(name, path) if name in _FROM_C else None
        if spec is None or spec.loader is None:
            return None
        execute = spec.loader.exec_module

        def execute_and_wrap(module: ModuleType) -> None:
            execute(module)
            if self in sys.meta_path:
                self.wrap_module(name)

        spec.loader.exec_module = execute_and_wrap
        return spec

    def wrap_module(self, module: str) -> None:
        for attribute, describe in _FROM_C[module].items():
            *parents, name = attribute.split(".")
            with contextlib.suppress(AttributeError, KeyError):  # not imported, or another version
                self.wrap(functools.reduce(getattr, parents, sys.modules[module]), name, describe)

    def wrap(self, owner: Any, name: str, describe: Callable[..., Write]) -> None:
        stock = getattr(owner, name)
        if hasattr(stock, "unguarded"):  # one module may import it from another
            setattr(owner, name, stock := stock.unguarded)

        @functools.wraps(stock)
        @never_compiled
        def wrapper(*args: Any, **kwargs: Any) -> Any:
            if _listeners:
                _listeners[-1].before_write(describe(*args, **kwargs))
            return stock(*args, **kwargs)

        wrapper.unguarded = stock  # type: ignore[attr-defined]
        self.undo.enter_context(mock.patch.object(owner, name, wrapper))


@functools.cache
def _add_hook() -> None:
    sys.addaudithook(_hear)


@contextlib.contextmanager
def announced_to(listener: Listener) -> Iterator[None]:
    _add_hook()
    with contextlib.ExitStack() as undo:
        wrappers = _Wrappers(undo)
        for module in _FROM_C:
            wrappers.wrap_module(module)
        sys.meta_path.insert(0, wrappers)
        undo.callback(sys.meta_path.remove, wrappers)
        _listeners.append(listener)
        undo.callback(_listeners.remove, listener)
        yield
