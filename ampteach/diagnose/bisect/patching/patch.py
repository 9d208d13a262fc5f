"""From edits to the edited files, and from those to a diff that `git apply` takes."""

import difflib
import os
import re
from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path

from ampteach.diagnose.bisect.patching.editor import EditedFile, Editor
from ampteach.diagnose.bisect.patching.edits import Block, Cast, Edit, Island, Kept
from ampteach.diagnose.bisect.patching.loading import Files
from ampteach.diagnose.bisect.patching.source import Source, Sources
from ampteach.diagnose.core.files import cell_number, is_cell
from ampteach.outputs import PATCH_SIGNATURE

_NO_NEWLINE = "\n\\ No newline at end of file\n"


def edited_files(edits: Iterable[Edit], sources: Sources) -> dict[str, EditedFile]:
    edits = list(dict.fromkeys(edits))
    blocks = [edit for edit in edits if isinstance(edit, Block)]
    groups = defaultdict(list)
    for edit in edits:
        if not (isinstance(edit, Block) and any(_covers(other, edit) for other in blocks)):
            groups[edit.place, type(edit)].append(edit)
    editors = {place.file: Editor(sources[place.file]) for place, _ in groups}
    for (place, _), group in sorted(groups.items(), key=lambda item: item[0][0][:2]):
        if isinstance(first := group[0], Island | Kept | Cast):
            first.write_all(group, editors[place.file])  # type: ignore[arg-type]
        else:
            first.write(editors[place.file])
    return {file: editor.finish() for file, editor in editors.items()}


def _covers(outer: Block, inner: Block) -> bool:
    if outer.place == inner.place:
        return bool(inner.hoisted) and not outer.hoisted
    return outer.place.holds(*inner.place[:2])


def patch_folder(files: Files, working_folder: Path) -> Path:
    """Where `git apply` is to be run. It refuses a path that leaves that folder."""
    folders = [Path(file).resolve().parent for file in files if not is_cell(file)]
    if all(folder.is_relative_to(working_folder) for folder in folders):
        return working_folder
    return Path(os.path.commonpath(folders))


def patch_of(files: Files, sources: Sources, folder: Path) -> str:
    diffs = (_unified_diff(sources[f], files[f], _path_in_patch(f, folder)) for f in sorted(files))
    return "".join(diffs).replace(" @@\n", f" {PATCH_SIGNATURE}\n", 1)


def _path_in_patch(file: str, folder: Path) -> str:
    if is_cell(file):
        number = cell_number(file)
        return "cell" if number is None else f"cell[{number}]"
    return Path(file).resolve().relative_to(folder).as_posix()


def _unified_diff(source: Source, edited: EditedFile, name: str) -> str:
    """Of the bytes on disk. Those that are not UTF-8 stand as surrogates, as in a file's name."""

    def lines(text: str) -> list[str]:
        saved = text.encode(source.encoding).decode("utf-8", "surrogateescape")
        return re.findall(r"[^\n]*\n|[^\n]+", saved)

    tab = "\t" if " " in name else ""  # which tells git where the name ends
    names = f"a/{name}{tab}", f"b/{name}{tab}"
    diff = difflib.unified_diff(lines(source.text), lines(edited.text), *names)
    return "".join(line if line.endswith("\n") else line + _NO_NEWLINE for line in diff)
