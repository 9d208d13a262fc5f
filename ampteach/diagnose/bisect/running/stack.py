"""Who makes a call: the lines on the stack, the modules among them, and their names.

Frames of torch, of Python and of this package are left out. A stack is read for every 16-bit
operator, so it is recognised by its instruction offsets, and turned into lines only when it is new.
"""

import sys
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import islice, takewhile
from types import CodeType, FrameType
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

from torch import nn

from ampteach.diagnose.bisect.patching.edits import Island
from ampteach.diagnose.bisect.patching.handles import Handle
from ampteach.diagnose.bisect.patching.source import Span
from ampteach.diagnose.bisect.running import _torch_private as private
from ampteach.diagnose.core.files import is_cell, is_machinery
from ampteach.diagnose.core.sites import callers

HIDDEN, LINE, MODULE_CALL, LAUNCHER = range(4)
Position = tuple[int, int]  # the id of a code object, and an offset in it


def is_hidden(file: str) -> bool:
    """Generated code is hidden too, since no patch can reach it."""
    return is_machinery(file) or (file.startswith("<") and not is_cell(file))


def launch(program: Callable[[], Any]) -> Any:
    """A stack ends here: the frames above this one are not the program's."""
    return program()


class Frame(NamedTuple):
    span: Span
    is_own: bool  # the reader's, and not a library's
    is_statement: bool  # False in a lambda or a comprehension, which a block cannot enclose


@dataclass(frozen=True, eq=False)
class Stack:
    """A run has one object for each, so it is hashed quickly, by its identity."""

    frames: tuple[Frame, ...]  # the innermost first
    called: Island | None  # the module of torch that the innermost line has called
    enclosing: Island | None  # the module whose `forward` has led to that line

    @property
    def own_line(self) -> Span | None:
        """The innermost one of the reader's."""
        return next((frame.span for frame in self.frames if frame.is_own), None)

    @property
    def own_call(self) -> Span | None:
        """The reader's line, if it calls torch itself and not through a library."""
        return self.frames[0].span if self.frames and self.frames[0].is_own else None


class StackReader:
    """`original` gives the reader's name of a file that may be a copy."""

    def __init__(self, original: Callable[[str], str], is_own: Callable[[str], bool]) -> None:
        self.original, self.is_own = original, is_own
        self._roles = {id(private.MODULE_CALL): MODULE_CALL, id(launch.__code__): LAUNCHER}
        self._codes: dict[int, CodeType] = {}
        self._frames: dict[Position, Frame] = {}
        self._stacks: dict[tuple[Any, ...], Stack] = {}
        self._islands: WeakKeyDictionary[nn.Module, Island | None] = WeakKeyDictionary()
        self._names: WeakKeyDictionary[nn.Module, WeakKeyDictionary[nn.Module, str]]
        self._names = WeakKeyDictionary()

    def read(self) -> Stack:
        frame: FrameType | None = sys._getframe(1)
        positions: list[Position] = []
        called = enclosing = None
        roles = self._roles
        while frame is not None:
            key = id(frame.f_code)
            role = roles[key] if key in roles else self._role(frame.f_code)
            if role == LINE:
                positions.append((key, frame.f_lasti))
            elif role == MODULE_CALL:
                if not positions and called is None:
                    called = frame.f_locals["self"]
                elif positions and enclosing is None:
                    enclosing = frame.f_locals["self"]
            elif role == LAUNCHER:
                break
            frame = frame.f_back
        islands = self._island(called), self._island(enclosing)
        if (stack := self._stacks.get(raw := (*positions, *islands))) is None:
            stack = self._stacks[raw] = Stack(tuple(map(self._frame, positions)), *islands)
        return stack

    def frames_below_own_line(self) -> list[FrameType]:
        """What the reader's innermost line has called, the outermost first."""
        below: list[FrameType] = []
        for frame in self._callers():
            if self._is_own_frame(frame):
                break
            below.insert(0, frame)
        return below

    def is_called_by(self, code: CodeType) -> bool:
        """Whether that function of torch makes the call, with no line of the program between."""
        for frame in self._callers():
            if frame.f_code is code or not is_hidden(frame.f_code.co_filename):
                return frame.f_code is code
        return False

    def name_in(self, model: nn.Module, part: nn.Module) -> str:
        if part not in self._names.get(model, {}):
            self._names[model] = WeakKeyDictionary({m: name for name, m in model.named_modules()})
        return self._names[model].get(part, "")

    def _role(self, code: CodeType) -> int:
        self._codes[id(code)] = code  # which keeps its id from being reused
        return self._roles.setdefault(id(code), HIDDEN if is_hidden(code.co_filename) else LINE)

    def _frame(self, position: Position) -> Frame:
        if position not in self._frames:
            code, offset = self._codes[position[0]], position[1]
            numbers = next(islice(code.co_positions(), offset // 2, None))
            file = self.original(code.co_filename)
            is_statement = code.co_name == "<module>" or not code.co_name.startswith("<")
            span = Span(file, *(number or 0 for number in numbers))
            self._frames[position] = Frame(span, self.is_own(file), is_statement)
        return self._frames[position]

    def _callers(self) -> Iterator[FrameType]:
        return takewhile(lambda frame: frame.f_code is not launch.__code__, callers())

    def _is_own_frame(self, frame: FrameType) -> bool:
        file = frame.f_code.co_filename
        return not is_hidden(file) and self.is_own(self.original(file))

    def _island(self, module: nn.Module | None) -> Island | None:
        """How the reader's code can name a module, from the outermost line that can."""
        if module is None:
            return None
        if module not in self._islands:
            self._islands[module] = None
            for handle, model in self._models_in_reach():
                parts = dict(model.named_modules())
                if any(part is module for part in parts.values()):
                    self._name_parts(handle, parts)
                    break
        return self._islands[module]

    def _name_parts(self, handle: Handle, parts: dict[str, nn.Module]) -> None:
        last_names = [name.rpartition(".")[2] for name in parts]
        counts = Counter(last_names)
        for position, (name, part) in enumerate(parts.items()):
            if self._islands.get(part) is None:
                self._islands[part] = Island(handle, name, counts[last_names[position]], position)

    def _models_in_reach(self) -> Iterator[tuple[Handle, nn.Module]]:
        """In each frame the variables come before their attributes, and large models first."""
        for frame in reversed(list(filter(self._is_own_frame, self._callers()))):
            code = frame.f_code
            if code.co_name.startswith("<") and code.co_name != "<module>":
                continue
            used = {name: frame.f_globals.get(name) for name in code.co_names}
            variables = {**used, **frame.f_locals}
            attributes = {
                f"{name}.{attribute}": value
                for name, owner in variables.items()
                if not issubclass(type(owner), nn.Module | type)
                for attribute, value in list(_attributes(owner).items())
            }
            for names in (variables, attributes):
                models = {n: v for n, v in names.items() if issubclass(type(v), nn.Module)}
                for name in sorted(models, key=lambda n: -len(list(models[n].modules()))):
                    file = self.original(code.co_filename)
                    yield Handle(file, frame.f_lineno, name), models[name]


def _attributes(owner: object) -> dict[str, Any]:
    """Read without running any of the owner's code."""
    try:
        return dict(object.__getattribute__(owner, "__dict__"))
    except AttributeError:
        return {}
