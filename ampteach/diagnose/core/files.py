"""Whose code a file holds, and how the file is named to the reader.

Lines of torch, of Python and of our own tools are hidden: no report points at one. A notebook's
cell has a temporary file, whose name tells the reader nothing, so it is named by its number.
"""

import ast
import linecache
import os
import re
import sys
import sysconfig
from contextlib import suppress
from pathlib import Path

import torch

PACKAGE = os.path.dirname(os.path.dirname(os.path.dirname(__file__))) + os.sep
TORCH = os.path.dirname(torch.__file__) + os.sep
_MACHINERY = (
    TORCH,
    *(PACKAGE + name + os.sep for name in ("diagnose", "precision", "fixes")),
    *(PACKAGE + name for name in ("cli.py", "__main__.py")),
    os.path.join(sysconfig.get_path("scripts"), "ampteach"),
    "<frozen",
)
_STANDARD = sysconfig.get_path("stdlib") + os.sep


def is_installed(file: str) -> bool:
    return "site-packages" in file or "dist-packages" in file or file.startswith(PACKAGE)


def is_machinery(file: str) -> bool:
    return file.startswith(_MACHINERY) or (file.startswith(_STANDARD) and not is_installed(file))


def is_cell(file: str) -> bool:
    return file.startswith("<ipython-input") or "ipykernel_" in os.path.dirname(file)


def cell_number(file: str | None) -> int | None:
    """The number that Jupyter shows beside the cell whose code has this file name."""
    ipython = sys.modules.get("IPython")
    shell = ipython and ipython.get_ipython()
    label = shell.compile.format_code_name(file) if shell and file else None
    number = label and re.search(r"\[(\d+)\]", label[1])
    return int(number[1]) if number else None


def short_path(file: str | None) -> str:
    """A path from its package or from the working folder on, where that is possible."""
    if file is None:
        return ""
    if "-packages" in file:
        return file.rpartition("-packages")[2].lstrip("/\\")
    with suppress(OSError, ValueError):  # the working folder may have been deleted
        return str(Path(file).relative_to(os.getcwd()))
    return file


def name_of_line(file: str, line: int | None, cell: int | None) -> str:
    if cell is not None:
        return f"cell [{cell}], line {line}"
    return f"{'a notebook cell' if is_cell(file) else short_path(file)}, line {line}"


def parsed(file: str | None) -> ast.Module | None:
    """Empty without a source. None if it does not parse, as after an edit."""
    try:
        return ast.parse("".join(linecache.getlines(file or "")))
    except (SyntaxError, ValueError):
        return None
