"""`ampteach lab`: give the reader a copy of the lessons, and open it in JupyterLab."""

import importlib.util
import os
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path

from ampteach import bundled
from ampteach.errors import UsageError


def copy_lessons(folder: Path) -> list[Path]:
    """Copy the lessons that `folder` lacks, never over a file. Returns every lesson's path."""
    lessons = sorted(bundled.folder("notebooks").glob("*.ipynb"))
    if not lessons:
        raise UsageError(f"no lessons in {bundled.folder('notebooks')}; install ampteach again")
    try:
        folder.mkdir(parents=True, exist_ok=True)
        for lesson in lessons:
            _copy_new(lesson, folder / lesson.name)
    except OSError as error:
        cause = "it is not a folder" if folder.is_file() else error.strerror
        raise UsageError(f"cannot put the lessons in {folder}: {cause}; name another") from error
    return [folder / lesson.name for lesson in lessons]


def _copy_new(source: Path, target: Path) -> None:
    try:
        file = target.open("xb")
    except FileExistsError:
        return
    try:
        with file:
            file.write(source.read_bytes())
    except BaseException:
        target.unlink()  # half a lesson would pass for the reader's own work ever after
        raise


def open_lab(folder: Path, options: Sequence[str]) -> int:
    if importlib.util.find_spec("jupyterlab") is None:
        raise UsageError("JupyterLab is not installed; run: python -m pip install jupyterlab")
    first = copy_lessons(folder)[0]
    print(f"Your copy of the lessons is in {folder.resolve()}", flush=True)
    landing = f"--LabApp.default_url=/lab/tree/{first.name}"
    if any("default_url" in option for option in options):
        command = [sys.executable, "-m", "jupyterlab", *options]
    else:
        command = [sys.executable, "-m", "jupyterlab", landing, *options]
    if os.name == "nt":  # no exec there
        return subprocess.call(command, cwd=folder)
    os.chdir(folder)
    os.execv(sys.executable, command)  # so that Ctrl-C and kill reach Jupyter itself
