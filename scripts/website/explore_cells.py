"""The cells of the lessons that show a widget, and what the text before each suggests trying."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import nbformat

from ampteach import cases
from link_glossary import without_links
from website import ROOT

_CALL = re.compile(r'^(?:ampteach\.explore\("(\w+)"|lesson\.(explore_\w+)\(\))', re.MULTILINE)
_NAMESPACE = re.compile(r"from ampteach\.lessons import (\w+) as lesson")
_NUMBERED = re.compile(r"^\d+\. (.+)", re.MULTILINE)


@dataclass(frozen=True)
class ExploreCell:
    """`name` is a case, "numbers", or a function of the lesson's `namespace`."""

    index: int
    name: str
    namespace: str
    suggestions: tuple[str, ...]


def notebooks() -> list[Path]:
    return sorted(ROOT.glob("notebooks/[0-9]*.ipynb"))


def explore_cells(path: Path) -> Iterator[ExploreCell]:
    cells = nbformat.read(path, as_version=4).cells
    code = {index: cell.source for index, cell in enumerate(cells) if cell.cell_type == "code"}
    namespace = _NAMESPACE.findall("\n".join(code.values()))
    for index, source in code.items():
        if call := _CALL.search(source):
            suggestions = tuple(_NUMBERED.findall(without_links(cells[index - 1].source)))
            yield ExploreCell(index, call[1] or call[2], "".join(namespace[:1]), suggestions)


def explored_cases() -> dict[str, list[str]]:
    """Each case that a lesson shows in a widget, with all the suggestions made for it."""
    found: dict[str, list[str]] = {}
    for path in notebooks():
        for cell in explore_cells(path):
            if cell.name in cases.NAMES:
                found.setdefault(cell.name, []).extend(cell.suggestions)
    return found
