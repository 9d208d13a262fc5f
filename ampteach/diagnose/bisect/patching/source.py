"""A source file as it was saved, and the statements and expressions in it."""

import ast
import io
import linecache
import os
import re
import tokenize
from collections.abc import Iterator
from functools import cached_property
from itertools import accumulate
from typing import NamedTuple

from ampteach.diagnose.core.files import cell_number, name_of_line

_SCOPES = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef)
_SUSPENDS = (ast.Yield, ast.YieldFrom, ast.Await)  # the caller would go on inside the block


class Span(NamedTuple):
    """The expression that a frame is executing. As in `ast`, columns count UTF-8 bytes."""

    file: str
    line: int
    end_line: int
    column: int
    end_column: int


class Statement(NamedTuple):
    """Whole lines that a `with` block can enclose."""

    file: str
    first: int
    last: int

    def holds(self, file: str | None, line: int | None) -> bool:
        return file == self.file and self.first <= (line or 0) <= self.last


def line_name(file: str, line: int) -> str:
    return name_of_line(file, line, cell_number(file))


class Source:
    """Without a file or a notebook cell of this name, it is empty, and has no statements."""

    def __init__(self, file: str) -> None:
        self.file, self.encoding = file, "utf-8"
        if os.path.isfile(file) and file.endswith(".py"):
            with open(file, "rb") as stream:
                saved = stream.read()
            self.encoding = tokenize.detect_encoding(io.BytesIO(saved).readline)[0]
            self.text = saved.decode(self.encoding)
        else:
            self.text = "".join(linecache.getlines(file))
        self.lines = io.StringIO(self.text, newline="").readlines()
        self.newline = "\r\n" if "\r\n" in self.text else "\n"
        self._starts = [0, *accumulate(map(len, self.lines))]

    @cached_property
    def tree(self) -> ast.Module:
        try:
            return ast.parse(self.text)
        except (SyntaxError, ValueError):  # it has been edited since it was imported
            return ast.Module([], [])

    @cached_property
    def words(self) -> set[str]:
        return set(re.findall(r"\w+", self.text))

    @cached_property
    def inside_strings(self) -> set[int]:
        """Lines that continue a string, which indenting them would change."""
        tokens = tokenize.generate_tokens(iter(self.lines).__next__)
        return {line for token in tokens for line in range(token.start[0] + 1, token.end[0] + 1)}

    def line(self, number: int) -> str:
        return self.lines[number - 1]

    def indentation(self, number: int) -> str:
        line = self.line(number)
        return line[: len(line) - len(line.lstrip(" \t"))]

    def offset(self, line: int, column: int = 0) -> int:
        """The index in `text`."""
        before = self.line(line).encode()[:column].decode() if column else ""
        return self._starts[line - 1] + len(before)

    def extent(self, node: ast.expr) -> tuple[int, int]:
        end = self.offset(end_line(node), node.end_col_offset or 0)
        return self.offset(node.lineno, node.col_offset), end

    def code_of(self, node: ast.expr) -> str:
        """On one line."""
        start, end = self.extent(node)
        return self.text[start:end] if node.lineno == node.end_lineno else ast.unparse(node)

    def enclosing(self, line: int) -> list[ast.stmt]:
        """The statements around a line that begin a line of their own, the outermost first."""
        found: list[ast.stmt] = []
        parent: ast.AST = self.tree
        while inner := [s for s in _statements_in(parent) if first_line(s) <= line <= end_line(s)]:
            parent = inner[0]
            begins_line = parent.col_offset == len(self.indentation(parent.lineno))
            if begins_line and not re.match(r"\s*elif\b", self.line(parent.lineno)):
                found.append(parent)
        return found

    def statement_at(self, line: int) -> Statement | None:
        """None where a `with` block cannot hold the line."""
        around = self.enclosing(line)
        if not around or isinstance(node := around[-1], _SCOPES):
            return None
        value = value_to_extract(node)
        if value and line <= end_line(value) and not _suspends(value):
            return Statement(self.file, node.lineno, end_line(value))
        return None if _suspends(node) else Statement(self.file, node.lineno, end_line(node))

    def expression_at(self, span: Span) -> ast.Call | ast.BinOp | None:
        """For a method on a later line of a chain, Python's span starts at the method's name."""
        for statement in self.enclosing(span.line)[-1:]:
            ends_there = [
                node
                for node in ast.walk(statement)
                if isinstance(node, ast.Call | ast.BinOp)
                and (node.end_lineno, node.end_col_offset) == (span.end_line, span.end_column)
                and (node.lineno, node.col_offset) <= (span.line, span.column)
            ]
            return max(ends_there, key=lambda node: (node.lineno, node.col_offset), default=None)
        return None

    def span_of(self, node: ast.expr) -> Span:
        end_column = node.end_col_offset or 0
        return Span(self.file, node.lineno, end_line(node), node.col_offset, end_column)


class Sources(dict[str, Source]):
    """Each file is read once, so an edit that the reader makes meanwhile cannot shift a line."""

    def __missing__(self, file: str) -> Source:
        return self.setdefault(file, Source(file))


def value_to_extract(node: ast.stmt) -> ast.expr | None:
    """What is computed in the block if the statement itself is to stay outside it."""
    match node:
        case ast.If(test=value, body=[first, *_]) | ast.For(iter=value, body=[first, *_]):
            return value if first.lineno > end_line(value) else None
        case ast.Expr(value=ast.Yield(value=yielded)):
            return yielded
    return None


def arguments_of(call: ast.Call) -> dict[int | str, ast.expr]:
    """By position or keyword. Empty if `*` or `**` hides them."""
    keywords = {keyword.arg: keyword.value for keyword in call.keywords if keyword.arg}
    if len(keywords) < len(call.keywords) or any(isinstance(a, ast.Starred) for a in call.args):
        return {}
    return dict([*enumerate(call.args), *keywords.items()])


def operands_of(node: ast.Call | ast.BinOp) -> dict[int | str, ast.expr]:
    """What a method is called on has position -1."""
    if isinstance(node, ast.BinOp):
        return {0: node.left, 1: node.right}
    if isinstance(node.func, ast.Attribute):
        return {-1: node.func.value, **arguments_of(node)}
    return arguments_of(node)


def has_one_result(statement: Statement, source: Source) -> bool:
    match source.enclosing(statement.first)[-1]:
        case ast.Assign(targets=[ast.Name() | ast.Attribute()]):
            return True
        case ast.Return(value=value):
            return not isinstance(value, ast.Tuple | None)
    return False


def _suspends(node: ast.AST) -> bool:
    return any(isinstance(part, _SUSPENDS) for part in ast.walk(node))


def first_line(node: ast.stmt) -> int:
    return min(part.lineno for part in [node, *getattr(node, "decorator_list", [])])


def end_line(node: ast.stmt | ast.expr) -> int:
    return node.end_lineno or node.lineno


def _statements_in(parent: ast.AST) -> Iterator[ast.stmt]:
    for child in ast.iter_child_nodes(parent):
        if isinstance(child, ast.stmt):
            yield child
        elif isinstance(child, ast.ExceptHandler | ast.match_case):
            yield from _statements_in(child)
