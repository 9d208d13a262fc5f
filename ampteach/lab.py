"""`ampteach lab`: give the reader a copy of the lessons, and open it in JupyterLab."""

import hashlib
import importlib.util
import itertools
import json
import os
import shlex
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from ampteach import bundled
from ampteach.errors import UsageError

# Says which editions of each lesson a folder was given, since an edited copy cannot show that.
_GIVEN = ".ampteach-lessons.json"
_AS_ROOT = (
    "You are root, as in Docker, and JupyterLab refuses root unless it is given --allow-root.\n"
    "If it stops, run: ampteach lab --allow-root    (with make: make lab ARGS=--allow-root)"
)


def copy_lessons(folder: Path, get_newer: bool = False) -> list[Path]:
    """Copy the lessons and the glossary, where `folder` lacks them, and never over a file.

    Returns their paths, lesson 00 first. Says which of the others are damaged or have a newer
    edition; with `get_newer`, puts a fresh copy beside each.
    """
    lessons = sorted(bundled.folder("notebooks").glob("*.ipynb"))
    if not lessons:
        raise UsageError(f"no lessons in {bundled.folder('notebooks')}; install ampteach again")
    editions = {lesson: _edition(lesson) for lesson in lessons}
    given = _read_given(folder)
    newer: list[str] = []
    damaged: list[str] = []
    try:
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()  # or Jupyter could not save the reader's work
        for lesson, edition in editions.items():
            if edition is None:
                raise bundled.unusable(lesson)
            copy, known = folder / lesson.name, given.setdefault(lesson.name, [])
            own = edition if _copy_new(lesson, copy) else _edition(copy)
            if own is None or edition not in (own, *known):
                if not get_newer:
                    (damaged if own is None else newer).append(lesson.name)
                    continue
                fresh = _copy_beside(lesson, folder).name
                print(f"The {'newer' if own else 'undamaged'} {lesson.name} is {fresh}")
            if edition not in known:
                known.append(edition)
        _write_given(folder, given)
    except OSError as error:
        cause = "it is not a folder" if os.path.isfile(folder) else error.strerror
        raise UsageError(f"cannot put the lessons in {folder}: {cause}; name another") from error
    if newer:
        print(f"There is a newer edition of {', '.join(newer)}. Your copies are untouched.")
    if damaged:
        print(f"Damaged, and left as found: {', '.join(damaged)}. JupyterLab cannot open that.")
    if newer or damaged:
        quoted = f'"{folder}"' if os.name == "nt" else shlex.quote(str(folder))
        print(f"To get a fresh copy beside yours, run: ampteach lab {quoted} --get-newer")
    return [folder / lesson.name for lesson in lessons]


def _edition(notebook: Path) -> str | None:
    """A digest of the cells' text, which running them does not change. None if it is unreadable."""
    with suppress(OSError, ValueError, KeyError, TypeError, RecursionError):
        sources = ["".join(cell["source"]) for cell in json.loads(notebook.read_bytes())["cells"]]
        return hashlib.sha256(json.dumps(sources).encode()).hexdigest()[:16]
    return None


def _read_given(folder: Path) -> dict[str, list[str]]:
    """Without a readable file, the worst outcome is one notice too many."""
    with suppress(OSError, ValueError, KeyError, TypeError, AttributeError):
        editions = json.loads((folder / _GIVEN).read_bytes())["editions"]
        return {name: list(known) for name, known in editions.items()}
    return {}


def _write_given(folder: Path, given: dict[str, list[str]]) -> None:
    partial = folder / f"{_GIVEN}.{os.getpid()}"
    try:
        partial.write_text(json.dumps({"format_version": 1, "editions": given}, indent=1), "utf-8")
        partial.replace(folder / _GIVEN)
    finally:
        partial.unlink(missing_ok=True)


def _copy_beside(source: Path, folder: Path) -> Path:
    names = (f"{source.stem}.new{n if n > 1 else ''}.ipynb" for n in itertools.count(1))
    paths = (folder / name for name in names)
    return next(p for p in paths if _copy_new(source, p) or _edition(p) == _edition(source))


def _copy_new(source: Path, target: Path) -> bool:
    try:
        file = target.open("xb")
    except FileExistsError:
        return False
    try:
        with file:
            file.write(source.read_bytes())
    except BaseException:
        target.unlink()  # half a lesson would pass for the reader's own work ever after
        raise
    return True


def split_folder(words: list[str]) -> tuple[Path, list[str]]:
    """The folder among a command's words, wherever it stands, and the rest, for JupyterLab."""
    for at, word in enumerate(words):
        if word.startswith("-"):
            continue
        if at == 0 or not (_takes_a_value(words[at - 1]) or word.endswith(".ipynb")):
            return Path(word).expanduser(), words[:at] + words[at + 1 :]
    return Path("ampteach-lessons"), words


def _takes_a_value(word: str) -> bool:
    """True of `--port`, whose 9000 is no folder, and false of `--no-browser`."""
    if not word.startswith("-") or "=" in word:
        return False
    _require_jupyterlab()
    from jupyter_server import serverapp
    from jupyterlab.labapp import LabApp

    return word.lstrip("-") not in {*LabApp.flags, *serverapp.flags}


def _require_jupyterlab() -> None:
    if importlib.util.find_spec("jupyterlab") is None:
        raise UsageError("JupyterLab is not installed; run: python -m pip install jupyterlab")


def give_lessons(folder: Path, get_newer: bool = False) -> list[Path]:
    bundled.check_data()
    lessons = copy_lessons(folder, get_newer)
    print(f"Your copy of the lessons is in {folder.resolve()}", flush=True)
    return lessons


def open_lab(folder: Path, options: Sequence[str], get_newer: bool = False) -> int:
    _require_jupyterlab()
    first = give_lessons(folder, get_newer)[0]
    is_root = os.name == "posix" and os.geteuid() == 0
    if is_root and not any("allow-root" in option.replace("_", "-") for option in options):
        print(_AS_ROOT, flush=True)  # no refusal: Jupyter's own configuration may allow it
    landing = f"--LabApp.default_url=/lab/tree/{first.name}"
    if any("default_url" in option for option in options):
        command = [sys.executable, "-m", "jupyterlab", *options]
    else:
        command = [sys.executable, "-m", "jupyterlab", landing, *options]
    if os.name == "nt":  # no exec there
        return subprocess.call(command, cwd=folder)
    os.chdir(folder)
    os.execv(sys.executable, command)  # so that Ctrl-C and kill reach Jupyter itself
