"""Files as people save them: the patch applies, changes nothing else, and keeps the meaning."""

import subprocess
import traceback

import pytest
import torch

from ampteach.diagnose.bisect.patching.edits import Block
from ampteach.diagnose.bisect.patching.loading import compiled
from ampteach.diagnose.bisect.patching.patch import edited_files, patch_of
from ampteach.diagnose.bisect.patching.source import Sources

START = "import torch\nx = torch.full((2,), 300.0).half()\n"
PROGRAMS = {
    "plain": "y = x * x  # here\n",
    "no last newline": "y = x * x  # here",
    "tabs": "if True:\n\tif True:\n\t\ty = x * x  # here\n",
    "two spaces": "if True:\n  y = x * x  # here\n  z = 1\n",
    "several lines": "y = (\n    x\n\n    * x  # here\n)\n",
    "backslash": "y = x \\\n  * x  # here\n",
    "semicolons": "z = 1; y = x * x; z = 2  # here\n",
    "one-line if": "if False: pass\nelse: y = x * x  # here\n",
    "elif": "if False:\n    pass\nelif (y := x * x).any():  # here\n    pass\n",
    "a condition": "if (y := x * x).any():  # here\n    assert (x * x).isinf().all()\n",
    "a long string": 'y, s = x * x, """a  # here\n"b\n  c"""\nassert s[9:] == "\\n\\"b\\n  c"\n',
    "adjacent strings": 'y, s = x * x, ("a"  # here\n  f"b{1}")\nassert s == "ab1"\n',
    "fixes is taken": "fixes = 3\ny = x * x  # here\nassert fixes == 3\n",
    "fixes is a function": "def fixes(): ...\nimport os\ny = x * x  # here\n",
    "in a handler": "try:\n    1 / 0\nexcept Exception:\n    y = x * x  # here\n",
    "a decorated function": "@torch.no_grad()\ndef f():\n    return x * x  # here\ny = f()\n",
    "a form feed": "\f\n# é\ny = x * x  # here é\n",
}
SAVED = {
    "utf-8": lambda text: text.encode(),
    "crlf": lambda text: text.replace("\n", "\r\n").encode(),
    "bom": lambda text: text.encode("utf-8-sig"),
    "latin-1": lambda text: f"# coding: latin-1\n{text}".encode("latin-1"),
}


def edit(file):
    sources = Sources()
    source = sources[str(file)]
    line = next(n for n, text in enumerate(source.lines, 1) if "# here" in text)
    return edited_files([Block(source.statement_at(line))], sources), sources


@pytest.mark.parametrize("saved", SAVED)
@pytest.mark.parametrize("name", PROGRAMS)
def test_git_applies_the_patch_and_the_line_runs_in_fp32(name, saved, tmp_path):
    file = tmp_path / "my train.py"
    file.write_bytes(SAVED[saved](START + PROGRAMS[name]))
    files, sources = edit(file)
    patch = patch_of(files, sources, tmp_path).encode(errors="surrogateescape")
    subprocess.run(["git", "apply", "--whitespace=nowarn"], input=patch, cwd=tmp_path, check=True)
    assert file.read_bytes() == files[str(file)].text.encode(sources[str(file)].encoding)
    assert saved != "crlf" or file.read_bytes().count(b"\n") == file.read_bytes().count(b"\r\n")
    exec(compile(file.read_bytes(), file, "exec"), variables := {})
    assert variables["y"].dtype == torch.float32 and variables["y"][0] == 90_000


@pytest.mark.parametrize(
    "top", ['"""A docstring."""\n', "from __future__ import annotations\n", ""]
)
def test_the_import_keeps_what_must_come_first(top, tmp_path):
    file = tmp_path / "model.py"
    file.write_text(f"#!/bin/python\n{top}@staticmethod\ndef f(x):\n    return x * x  # here\n")
    text = edit(file)[0][str(file)].text
    assert text.startswith(f"#!/bin/python\n{top}from ampteach import fixes\n@staticmethod")


def test_edited_code_keeps_its_line_numbers(tmp_path):
    file = tmp_path / "train.py"
    file.write_text(START + "y = (x *\n x)  # here\nraise KeyError\n")
    with pytest.raises(KeyError) as raised:
        exec(compiled(edit(file)[0][str(file)], str(file)), {})
    assert traceback.extract_tb(raised.tb)[-1].lineno == 5


@pytest.mark.parametrize("code", ["def f(x): return x * x", "def f(x):\n    y = yield x * x"])
def test_a_line_that_no_block_can_hold(code, tmp_path):
    (file := tmp_path / "train.py").write_text(code)
    assert Sources()[str(file)].statement_at(code.count("\n") + 1) is None
