"""Changes to the text of one file, which leave every other character as it was."""

import ast
import re
import sys
from bisect import bisect_right
from itertools import chain, count
from typing import NamedTuple

from ampteach.diagnose.bisect.patching.source import Source, end_line, first_line
from ampteach.diagnose.core.files import is_cell

INDENT = "    "


class EditedFile(NamedTuple):
    text: str
    encoding: str
    origins: tuple[int, ...]  # for each line, its number before the edit


class _Splice(NamedTuple):
    start: int
    end: int
    order: int  # at one place: what ends the line above, imports, new lines, indentation
    text: str


class Editor:
    def __init__(self, source: Source) -> None:
        self.source = source
        self._splices: list[_Splice] = []
        self._imports: set[str] = set()
        self._new_names: set[str] = set()

    def fixes(self) -> str:
        """How this file refers to `ampteach.fixes`. The import is added."""
        if self._imports_at_top("from ampteach import fixes") or self._notebook_has("fixes"):
            return "fixes"
        nodes, fields = ast.walk(self.source.tree), ("id", "name", "asname", "arg")
        if any(getattr(node, field, None) == "fixes" for node in nodes for field in fields):
            self._imports.add("import ampteach")
            return "ampteach.fixes"
        self._imports.add("from ampteach import fixes")
        return "fixes"

    def torch(self) -> str:
        if not (self._imports_at_top("import torch") or self._notebook_has("torch")):
            self._imports.add("import torch")
        return "torch"

    def new_name(self, wish: str) -> str:
        names = chain([wish], (f"{wish}_{number}" for number in count(2)))
        taken = self.source.words | self._new_names
        name = next(name for name in names if name not in taken)
        self._new_names.add(name)
        return name

    def insert(self, before: int, lines: list[str], like: int, order: int = 1) -> None:
        """New lines before line `before`, indented like line `like`."""
        source, own = self.source, self.source.indentation(like)
        text = "".join(own + self._in_style(line, like) + source.newline for line in lines)
        at = source.offset(before)
        if at == len(source.text) and not source.text.endswith("\n"):
            text = source.newline + text
        self._splices.append(_Splice(at, at, order, text))

    def append(self, statement: ast.stmt, lines: list[str]) -> None:
        self.insert(end_line(statement) + 1, lines, like=statement.lineno, order=-2)

    def indent(self, first: int, last: int) -> None:
        for number in range(first, last + 1):
            if self.source.line(number).strip() and number not in self.source.inside_strings:
                at = self.source.offset(number)
                self._splices.append(_Splice(at, at, 2, self._in_style(INDENT, first)))

    def replace(self, node: ast.expr, code: str) -> None:
        self._splices.append(_Splice(*self.source.extent(node), 3, code))

    def replace_keyword(self, statement: ast.stmt, keyword: str, code: str) -> None:
        start = self.source.offset(statement.lineno, statement.col_offset)
        self._splices.append(_Splice(start, start + len(keyword), 3, code))

    def surround(self, node: ast.expr, before: str, after: str) -> None:
        start, end = self.source.extent(node)
        self._splices += [_Splice(start, start, 3, before), _Splice(end, end, 3, after)]

    def finish(self) -> EditedFile:
        self._add_imports()
        source, pieces, at = self.source, [], 0
        for splice in sorted(self._splices, key=lambda s: (s.start, s.order)):
            if splice.start >= at:  # or it lies in a text that has been replaced
                pieces += [(at, source.text[at : splice.start], True)]
                pieces += [(splice.start, splice.text, False)]
                at = splice.end
        pieces.append((at, source.text[at:], True))

        starts = [source.offset(number) for number in range(1, len(source.lines) + 1)]
        origins = []
        for start, text, is_old in pieces:  # a line comes from where its line break does
            breaks = (match.start() for match in re.finditer("\n", text))
            origins += [bisect_right(starts, start + (at if is_old else 0)) for at in breaks]
        text = "".join(piece[1] for piece in pieces)
        return EditedFile(text, source.encoding, (*origins, len(starts)))

    def _in_style(self, line: str, like: int) -> str:
        uses_tabs = "\t" in self.source.indentation(like)
        return line.replace(INDENT, "\t") if uses_tabs else line

    def _notebook_has(self, name: str) -> bool:
        module = getattr(sys.modules["__main__"], name, None) if is_cell(self.source.file) else None
        return getattr(module, "__name__", "") in (name, f"ampteach.{name}")

    def _imports_at_top(self, statement: str) -> bool:
        first_edit = min((splice.start for splice in self._splices), default=len(self.source.text))
        return any(
            isinstance(node, ast.Import | ast.ImportFrom)
            and self.source.offset(node.lineno) < first_edit
            and re.match(rf"{statement}($|,|\.[\w.]+$)", ast.unparse(node))
            for node in self.source.tree.body
        )

    def _add_imports(self) -> None:
        """After the file's own imports, which may follow settings that torch reads on import."""
        if not self._imports:
            return
        source, first_edit = self.source, min(splice.start for splice in self._splices)
        earlier = [s for s in source.tree.body if source.offset(end_line(s) + 1) <= first_edit]
        anchors: list[ast.stmt] = [s for s in earlier if isinstance(s, ast.Import | ast.ImportFrom)]
        if not anchors and ast.get_docstring(source.tree) is not None:
            anchors = earlier[:1]
        first = first_line(source.tree.body[0])
        before = end_line(anchors[-1]) + 1 if anchors else first
        self.insert(before, sorted(self._imports, reverse=True), like=first, order=-1)
