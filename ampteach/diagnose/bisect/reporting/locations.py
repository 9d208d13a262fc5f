"""How a file or a notebook's cell is named to the reader."""

import os
from pathlib import Path

from ampteach.diagnose.bisect.patching.source import is_cell
from ampteach.diagnose.report.findings import _cell as cell_number
from ampteach.diagnose.report.text import _short as short_path

__all__ = ["cell_number", "name_of", "patch_folder", "path_in_patch"]


def name_of(file: str, line: int | None, cell: int | None) -> str:
    if cell is not None:
        return f"cell [{cell}], line {line}"
    return f"{'a notebook cell' if is_cell(file) else short_path(file)}, line {line}"


def patch_folder(files: list[str], working_folder: Path) -> Path:
    """Where `git apply` is to be run. It refuses a path that leaves that folder."""
    folders = [Path(file).resolve().parent for file in files if not is_cell(file)]
    if all(folder.is_relative_to(working_folder) for folder in folders):
        return working_folder
    return Path(os.path.commonpath(folders))


def path_in_patch(file: str, folder: Path) -> str:
    if is_cell(file):
        number = cell_number(file)
        return "cell" if number is None else f"cell[{number}]"
    return Path(file).resolve().relative_to(folder).as_posix()
