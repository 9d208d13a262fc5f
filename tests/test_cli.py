import dataclasses
import json

import pytest
import torch

from ampteach import cases
from ampteach.cases.declaration import Claim
from ampteach.cli import main


@pytest.mark.parametrize(("most", "code"), [(2, 0), (1, 1)])
def test_verify_prints_records_and_exits(monkeypatch, tmp_path, capsys, most, code):
    claim = Claim("few", "few skips", "skips", lambda r: r("broken", steps=2).skips, high=most)
    case = dataclasses.replace(cases.find("init_scale"), claims=(claim,))
    monkeypatch.setattr(cases, "find", lambda name, size: case)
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
        ("verify --size huge", "invalid choice"),
        ("verify lbfgs --size full", "has no full size"),
        ("verify --weights torchvision", "need --size full"),
        ("verify bn_nan --size full --resolution 100000", "resolution must be from"),
        ("verify bn_nan --size full --weights nowhere.pt", "no file nowhere.pt"),
        ("verify bn_nan --size full --weights frozen_bn=a.pt", "not among the cases"),
        ("verify a.json b.json", "--compare A.json B.json"),
        ("verify --compare a.json b.json", "cannot read a.json"),
        ("verify --compare README.md", "not a whole record"),
        ("verify --compare a.json --json a.json", "would overwrite"),
    ],
)
def test_bad_arguments_get_one_line(monkeypatch, capsys, words, message):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    assert main(words.split()) == 2
    out, err = capsys.readouterr()
    assert out == "" and message in err and err.count("\n") == 1
