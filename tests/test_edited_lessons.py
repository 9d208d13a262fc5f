"""A reader makes the edits that a lesson invites and chooses Run All, which must reach the end."""

import ast
import re

import nbclient
import nbformat
import pytest

from ampteach import bundled
from ampteach.teaching.notebook.statements import EDITED_TITLE

LESSONS = sorted(bundled.folder("notebooks").glob("[0-9]*.ipynb"))
SCALER = "scaler = torch.amp.GradScaler(device.type)\n"
OWN_SYMPTOM = "\n    assert loss < 0\nampteach.bisect(my_training)"


def read(name):
    return nbformat.read(bundled.folder("notebooks") / f"{name}.ipynb", as_version=4)


def edit(book, old, new):
    cell = next(c for c in book.cells if c.cell_type == "code" and old in c.source)
    cell.source = cell.source.replace(old, new)


def run_all(book):
    nbclient.NotebookClient(book, timeout=300).execute()
    outputs = (output for cell in book.cells for output in cell.get("outputs", ()))
    return "\n".join(output.get("data", {}).get("text/plain", "") for output in outputs)


@pytest.mark.parametrize("path", LESSONS, ids=lambda path: path.stem)
def test_a_lesson_asserts_nothing_and_ends_with_its_sources(path):
    cells = read(path.stem).cells
    code = ast.parse("\n".join(cell.source for cell in cells if cell.cell_type == "code"))
    assert not any(isinstance(node, ast.Assert) for node in ast.walk(code))
    assert "](https://" in cells[-1].source.partition("## Sources and further reading")[2]


@pytest.mark.slow
def test_moving_the_scaler_out_of_the_loop():
    book = read("03_init_scale")
    edit(book, f"        {SCALER}", "")
    edit(book, "broken = lesson.Run(", f"{SCALER}broken = lesson.Run(")
    shown = run_all(book)
    assert "no longer holds: “No update gets through.”" in shown and EDITED_TITLE in shown
    assert "Every step is skipped" not in shown and "near-black" not in shown


@pytest.mark.slow
def test_solving_some_mysteries_gives_no_answer_away():
    book = read("07_your_own_model")
    answers = re.findall(r"Replace `(.+?)` by `(.+?)`", "".join(c.source for c in book.cells))
    for old, new in answers[:3]:
        edit(book, old, new)
    shown = run_all(book)
    assert re.findall(r"(\d) +✓ Solved", shown) == ["1", "2", "3"] and "solved 3 of 9" in shown
    assert "no longer holds" not in shown
    assert "every update is skipped" not in shown and "optimizer_nan" not in shown


@pytest.mark.slow
def test_a_pasted_script_leaves_the_names_of_the_lesson_alone():
    book = read("07_your_own_model")
    code = [cell for cell in book.cells if cell.cell_type == "code"]
    (own,) = [cell for cell in code if "redirect=True" in cell.source]
    assert 'device = torch.device("cuda" if torch.cuda.is_available() else "cpu")' in own.source
    edit(
        book,
        "        optimizer = torch.optim.SGD(",
        "        train = randn = optimizer = torch.optim.SGD(",
    )
    mystery = next(cell for cell in code if "run, report_3 =" in cell.source)
    exercise = next(cell for cell in code if "lesson.check(" in cell.source)
    book.cells = [*code[:3], own, mystery, exercise]
    shown = run_all(book)
    assert "20 of 20 updates" in shown and "from step 15" in shown and "Not yet" in shown


@pytest.mark.slow
def test_pasting_the_patch_of_bisect_and_bisecting_ones_own_loop():
    book = read("07_your_own_model")
    line = "tokens = (digits @ PLACES).long()"
    edit(book, line, f"with fixes.in_fp32():\n        {line}")
    edit(book, "\n\n\nmy_training()\nwatcher.report()", OWN_SYMPTOM)
    code = [cell for cell in book.cells if cell.cell_type == "code"]
    first = next(i for i, cell in enumerate(code) if "def tokenize(" in cell.source)
    book.cells = [*code[:3], *code[first:]]
    shown, _, own = run_all(book).rpartition("Not yet")
    assert "no longer holds: “About half of the ids are never used.”" in shown
    assert "(verdict: passes)" in shown and EDITED_TITLE in shown and "skips most" not in shown
    assert "(verdict: not_precision)" in own
