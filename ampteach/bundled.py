"""Where the data and the notebooks are: inside an installed package, or beside it in a checkout."""

from pathlib import Path
from typing import Literal


def folder(name: Literal["data", "notebooks"]) -> Path:
    package = Path(__file__).resolve().parent
    installed = package / "_bundled"
    return (installed if installed.is_dir() else package.parent) / name
