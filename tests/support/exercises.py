"""Running a source as a reader would: pasted into an exercise's cell of its notebook."""

import ast
import functools
import json

import torch

from ampteach import bundled
from ampteach.teaching.exercises.checker import check


@functools.cache
def in_notebooks():
    """For each exercise: its lesson, that lesson's imports, the stub and the stub's name."""
    found = {}
    for path in sorted(bundled.folder("notebooks").glob("[0-9]*.ipynb")):
        cells = [
            c for c in json.loads(path.read_text("utf-8"))["cells"] if c["cell_type"] == "code"
        ]
        for cell in cells:
            if "exercise" in cell["metadata"].get("tags", ()):
                imports = "".join(cells[0]["source"]).partition("device = ")[0]
                stub, _, call = "".join(cell["source"]).rpartition("\n")
                name, answer, _ = ast.parse(call).body[0].value.args
                found[name.value] = (path.name[:2], imports, stub, answer.id)
    return found


def verdict(name, source, device="cpu"):
    _, imports, _, answer = in_notebooks()[name]
    exec(imports, names := {"__name__": "__main__", "device": torch.device(device)})
    exec(source, names)
    return check(name, names[answer], device)


def solution(name):
    """As the reader sees it."""
    return check(name, None, "cpu").solution


def edited(name, changes):
    """`changes` are replacements to make in the solution, or a whole source."""
    if isinstance(changes, str):
        return changes
    source = solution(name)
    for old, new in changes.items():
        assert old in source, old
        source = source.replace(old, new)
    return source
