import dataclasses
import json
import os

import pytest
import torch

from ampteach import bundled, cases, lab
from ampteach.cases.declaration import Claim
from ampteach.cli import main


@pytest.mark.parametrize(("most", "code"), [(2, 0), (1, 1)])
def test_verify_prints_records_and_exits(monkeypatch, tmp_path, capsys, most, code):
    claim = Claim("few", "few skips", "skips", lambda r: r("broken", steps=2).skips, high=most)
    case = dataclasses.replace(cases.find("init_scale"), claims=(claim,))
    monkeypatch.setattr(cases, "find", lambda name: case)
    path = tmp_path / "my record é.json"
    words = ["verify", "init_scale", "--device", "cpu", "--seeds", "2", "--json", str(path)]
    assert main(words) == code
    assert "skips: 2 2" in capsys.readouterr().out
    record = json.loads(path.read_text())
    assert (record["format_version"], record["seeds"], record["passed"]) == (1, [0, 1], not code)
    assert record["device"]["name"] and record["device"]["emulated"]
    assert record["versions"]["torch"] == torch.__version__
    assert record["claims"][0]["figures"] == [2, 2]


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("", "required"),
        ("verfy", "invalid choice"),
        ("verify frozenbn", 'did you mean "frozen_bn"'),
        ("verify --seeds 0", "--seeds must be from 1"),
        ("verify --seeds 1000000", "--seeds must be from 1"),
        ("verify --seeds nan", "invalid int"),
        ("verify --device cuda", "needs a GPU"),
        ("verify --json .", "it is a folder"),
        ("verify --json no/such/file.json", "there is no folder"),
    ],
)
def test_bad_arguments_get_one_line(monkeypatch, capsys, words, message):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    assert main(words.split()) == 2
    out, err = capsys.readouterr()
    assert out == "" and message in err and err.count("\n") == 1


def test_lab_never_overwrites(tmp_path):
    edited, deleted, *_ = lab.copy_lessons(tmp_path / "my lessons é")
    edited.write_text("mine")
    deleted.unlink()
    lab.copy_lessons(edited.parent)
    assert edited.read_text() == "mine"
    assert deleted.read_bytes() == (bundled.folder("notebooks") / deleted.name).read_bytes()


def test_lab_refuses_a_file(tmp_path, capsys):
    (tmp_path / "file").touch()
    assert main(["lab", str(tmp_path / "file")]) == 2
    assert "not a folder" in capsys.readouterr().err


@pytest.mark.skipif(os.name == "nt", reason="Windows has no exec")
def test_lab_starts_jupyter_in_the_copy(monkeypatch, tmp_path):
    started = []
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(os, "execv", lambda _, command: started.append((os.getcwd(), command)))
    main(["lab", "--port", "9000"])
    ((folder, command),) = started
    assert folder.endswith("ampteach-lessons")
    assert command[1:3] == ["-m", "jupyterlab"] and command[-2:] == ["--port", "9000"]
