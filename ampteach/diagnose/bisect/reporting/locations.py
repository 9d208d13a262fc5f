"""How a file or a notebook's cell is named in a patch."""

import os
from pathlib import Path

from ampteach.diagnose.core.files import cell_number, is_cell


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
