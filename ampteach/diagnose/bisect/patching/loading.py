"""Make a program execute edited code, although its files stay as they are.

A module that is imported during the run is compiled from its edited text. A function that exists
already has its code replaced for the length of the run. Either way every line keeps its old number,
so that errors and measurements refer to the file as the reader has it.
"""

import ast
import builtins
import gc
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager
from importlib.machinery import SourceFileLoader
from types import CodeType, FunctionType
from typing import Any
from unittest import mock
from weakref import WeakSet

import torch

import ampteach
from ampteach import fixes
from ampteach.diagnose.bisect.patching.editor import EditedFile
from ampteach.diagnose.experiment.reach import wrapped

Files = Mapping[str, EditedFile]


def compiled(edited: EditedFile, file: str) -> CodeType:
    tree = ast.parse(edited.text)
    for node in ast.walk(tree):
        if hasattr(node, "lineno") and hasattr(node, "end_lineno"):
            node.lineno = edited.origins[node.lineno - 1]
            node.end_lineno = max(edited.origins[node.end_lineno - 1], node.lineno)
            if node.lineno == node.end_lineno:  # Python refuses a span that ends before it starts
                node.end_col_offset = max(node.end_col_offset, node.col_offset)  # type: ignore[attr-defined]
    flags = ast.PyCF_ALLOW_TOP_LEVEL_AWAIT  # as in a notebook's cell
    return compile(tree, file, "exec", flags, dont_inherit=True)


def edited_code(code: CodeType, files: Files, original: Callable[[str], str]) -> CodeType:
    edited = files.get(original(code.co_filename)) if files else None
    return code if edited is None else compiled(edited, code.co_filename)


def in_new_modules(files: Files, original: Callable[[str], str]) -> AbstractContextManager[Any]:
    def get_code(stock: Callable[..., CodeType], loader: Any, name: str) -> CodeType:
        return edited_code(stock(loader, name), files, original)

    return wrapped(SourceFileLoader, "get_code", get_code)


def all_functions() -> WeakSet[FunctionType]:
    return WeakSet(found for found in gc.get_objects() if type(found) is FunctionType)


@contextmanager
def in_existing_functions(files: Files, functions: Iterable[FunctionType]) -> Iterator[None]:
    new = {
        (file, code.co_qualname, code.co_firstlineno): code
        for file, edited in files.items()
        for code in _nested_in(compiled(edited, file))
        if not code.co_name.startswith("<")  # two lambdas can share a line
    }
    with ExitStack() as undo:
        for function in [f for f in functions if f.__code__.co_filename in files]:
            old = function.__code__
            code = new.get((old.co_filename, old.co_qualname, old.co_firstlineno))
            if code is not None and code.co_freevars == old.co_freevars:
                undo.callback(setattr, function, "__code__", old)
                function.__code__ = code
        # The imports that the edits have added do not run, so their names are provided here.
        for name, module in {"ampteach": ampteach, "fixes": fixes, "torch": torch}.items():
            if new:
                undo.enter_context(mock.patch.object(builtins, name, module, create=True))
        yield


def _nested_in(code: CodeType) -> Iterator[CodeType]:
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield constant
            yield from _nested_in(constant)
