"""A false statement is a note for a reader and a failure for a test, wherever the notebook lies."""

import os
import subprocess
import sys

import nbclient
import nbformat
import pytest

from ampteach.lessons import init_scale as lesson
from ampteach.teaching.notebook import statements

IMPORT = "from ampteach.lessons import init_scale as lesson\n"
CELLS = [IMPORT + "lesson.expect(False, 'It <fails>.')", "lesson.title('It fails', False)", "1 + 1"]


def notebook():
    return nbformat.v4.new_notebook(cells=[nbformat.v4.new_code_cell(cell) for cell in CELLS])


def test_a_true_statement_says_nothing(capsys):
    lesson.expect(True, "It holds.")
    assert lesson.title("It holds", True) == "It holds" and capsys.readouterr().out == ""


@pytest.mark.slow
def test_a_reader_gets_a_note_and_run_all_goes_on():
    cells = nbclient.NotebookClient(notebook()).execute().cells
    note, title, last = (cell.outputs[0].data for cell in cells)
    assert "no longer holds" in note["text/plain"] and "&lt;fails&gt;" in note["text/html"]
    assert statements.EDITED_TITLE in title["text/plain"] and last["text/plain"] == "2"


@pytest.mark.slow
def test_nbval_fails_it_with_no_conftest_or_option(tmp_path):
    nbformat.write(notebook(), tmp_path / "copy.ipynb")
    command = [sys.executable, "-m", "pytest", "--nbval-lax", "--nbval-current-env", "copy.ipynb"]
    clean = {name: value for name, value in os.environ.items() if not name.startswith("PYTEST")}
    done = subprocess.run(command, cwd=tmp_path, env=clean, capture_output=True, text=True)
    assert "2 failed, 1 passed" in done.stdout


def test_refreshing_the_notebooks_fails_it(monkeypatch):
    monkeypatch.setenv(statements.STRICT, "1")
    with pytest.raises(AssertionError, match="is false: It fails"):
        lesson.expect(False, "It fails.")
