"""Which line of the reader's code, and which module, an operator belongs to."""

import functools
import sys
from collections.abc import Iterable, Iterator
from traceback import walk_tb
from types import FrameType
from typing import NamedTuple
from weakref import WeakKeyDictionary

from torch import Tensor, UntypedStorage, nn

from ampteach.diagnose.core import _torch_private as private
from ampteach.diagnose.core.files import PACKAGE, is_installed, is_machinery

_OWN, _LIBRARY, _HIDDEN = range(3)
MOST_SHAPES = 1024


class Site(NamedTuple):
    file: str | None = None
    line: int | None = None
    module: str | None = None
    library: tuple[str, int] | None = None  # the line in a library that the reader's line called


def callers() -> Iterator[FrameType]:
    """The frames of this thread's stack, the innermost first."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        yield frame
        frame = frame.f_back


@functools.lru_cache(maxsize=4096)
def _owner(file: str) -> int:
    if is_machinery(file):
        return _HIDDEN
    # The course's cases stand for a reader's code.
    return _LIBRARY if is_installed(file) and not file.startswith(PACKAGE) else _OWN


def own_lines() -> list[tuple[str, int]]:
    """The reader's lines on this thread's stack, the innermost first."""
    files = ((frame.f_code.co_filename, frame) for frame in callers())
    return [(file, frame.f_lineno) for file, frame in files if _owner(file) == _OWN]


class Locator:
    """Reads sites off the call stack, so that the model needs no hooks."""

    def __init__(self) -> None:
        self.names: WeakKeyDictionary[nn.Module, str] = WeakKeyDictionary()

    def adopt(self, model: nn.Module) -> None:
        self.names.update({module: name for name, module in model.named_modules()})

    def here(self, frame: FrameType | None = None) -> Site:
        frame = frame or sys._getframe(1)
        own = library = module = None
        while frame is not None and (own is None or module is None):
            code = frame.f_code
            if code is private.MODULE_CALL:
                if module is None:
                    module = self.names.get(frame.f_locals["self"])
            elif own is None:
                owner = _owner(code.co_filename)
                if owner == _OWN:
                    own = code.co_filename, frame.f_lineno
                elif owner == _LIBRARY and library is None:
                    library = code.co_filename, frame.f_lineno
            frame = frame.f_back
        if own is None:
            return Site(*library, module) if library else Site(module=module)
        return Site(*own, module, library)


def where_raised(error: BaseException) -> Site:
    """The innermost line of the reader's that an exception has passed."""
    lines = [(frame.f_code.co_filename, line) for frame, line in walk_tb(error.__traceback__)]
    own = [line for line in lines if _owner(line[0]) == _OWN]
    return Site(*own[-1]) if own else Site()


class Writers:
    """The first line of a step that writes to each followed tensor. The tracer fills it in."""

    def __init__(self) -> None:
        self._followed: dict[str, set[int]] = {}  # addresses, by who follows them
        self._sites: dict[int, Site] = {}

    def follow(self, follower: str, tensors: Iterable[Tensor]) -> None:
        self._followed[follower] = {tensor.data_ptr() for tensor in tensors}

    def see(self, tensor: Tensor, site: Site) -> None:
        address = tensor.data_ptr()
        if any(address in addresses for addresses in self._followed.values()):
            self._sites.setdefault(address, site)

    def first(self, tensors: Iterable[Tensor]) -> Site | None:
        sites = (self._sites.get(tensor.data_ptr()) for tensor in tensors if self._sites)
        return next(filter(None, sites), None)

    def end_step(self) -> None:
        self._sites.clear()


class Casts:
    """The lines outside any module that have cast a tensor from fp32 to 16 bits."""

    def __init__(self) -> None:
        self._by_storage: WeakKeyDictionary[UntypedStorage, Site] = WeakKeyDictionary()
        self._by_shape: dict[tuple[object, ...], Site] = {}

    def add(self, source: Tensor, result: Tensor, site: Site) -> None:
        self._by_storage[result.untyped_storage()] = site
        if not source.requires_grad and len(self._by_shape) < MOST_SHAPES:
            self._by_shape[result.shape, result.dtype] = site

    def of(self, tensor: Tensor) -> Site | None:
        return self._by_storage.get(tensor.untyped_storage())

    def of_shape(self, shape: object, dtype: object) -> Site | None:
        """For a tensor that has been cast back since, or been through a file."""
        return self._by_shape.get((shape, dtype))
