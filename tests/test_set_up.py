"""Environments other than the one that `make` builds: conda's, a bare server's, an old torch."""

import json
import os
import re
import subprocess
import sys
import tomllib
from importlib import metadata
from pathlib import Path

import pytest
import torch

import ampteach
from ampteach import requirements
from ampteach.cli import main

ROOT = Path(__file__).parent.parent
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text("utf-8"))
CONDA_NAMES = {"torch": "pytorch", "matplotlib": "matplotlib-base"}
NOT_IN_CONDA = {"playwright"}  # its tests skip


def python(*words, **environment):
    command = [sys.executable, *map(str, words)]
    return subprocess.run(command, env=os.environ | environment, capture_output=True, text=True)


def test_conda_installs_what_pip_does_and_lint_excuses_the_rest():
    conda = re.findall(r"(?m)^ +- (\S+)", (ROOT / "environment.yml").read_text("utf-8"))
    extras = PROJECT["project"]["optional-dependencies"].values()
    for wanted in PROJECT["project"]["dependencies"] + [name for e in extras for name in e]:
        name, bound = re.fullmatch(r"([\w-]+)(.*)", wanted).groups()
        assert name in {"ampteach", *NOT_IN_CONDA} or CONDA_NAMES.get(name, name) + bound in conda
    overrides = PROJECT["tool"]["mypy"]["overrides"]
    excused = {m for o in overrides if o.get("ignore_missing_imports") for m in o["module"]}
    assert {f"{name}.*" for name in NOT_IN_CONDA} <= excused


WITH_TORCH_ALONE = """
import sys
for absent in "numpy matplotlib torchvision ipywidgets IPython PIL cloudpickle psutil".split():
    sys.modules[absent] = None
import torch
from torch import nn
import ampteach
from ampteach import Comparison, FaultFound, Finding, Report, fixes

model, x = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4)), torch.full((2, 4), 1e3)
nn.init.constant_(model[0].weight, 100)
with ampteach.emulate_cuda():
    comparison = ampteach.compare(model, lambda model: model(x), dtype=torch.float16)
    assert isinstance(comparison, Comparison) and isinstance(comparison.findings[0], Finding)
    assert "overflow" in str(comparison)
    try:
        comparison.plot()
    except ImportError as error:
        print(error)

    optimizer, scaler = fixes.BF16AdamW(model.parameters()), torch.amp.GradScaler("cpu")
    try:
        with ampteach.watch(model, optimizer, stop=True) as watcher:
            for _ in range(20):
                optimizer.zero_grad()
                with torch.autocast("cpu", torch.float16):
                    loss = model(x).float().square().mean()
                scaler.scale(loss).backward()
                scaler.step(optimizer)
                scaler.update()
    except FaultFound:
        watcher.report().to_json(sys.argv[1])
print(Report.from_json(open(sys.argv[1], encoding="utf-8").read()).findings[0].kind)
"""


@pytest.mark.slow
def test_the_tools_work_with_torch_alone(tmp_path):
    done = python("-c", WITH_TORCH_ALONE, tmp_path / "report.json")
    assert done.returncode == 0, done.stderr
    assert "pip install matplotlib" in done.stdout and "overflow" in done.stdout.splitlines()[-1]


def test_the_oldest_torch_is_the_one_that_pip_asks_for():
    assert "torch>={}.{}".format(*requirements.OLDEST_TORCH) in PROJECT["project"]["dependencies"]


@pytest.mark.parametrize("version", ["2.10.0", "2.10.0a0+b558c98.nv25.11", "2.14.1+cu130", "3.0"])
def test_a_new_torch_is_accepted(monkeypatch, version):
    monkeypatch.setattr(torch, "__version__", version)
    assert callable(ampteach.watch)


@pytest.mark.parametrize("name", sorted(set(ampteach.__all__) - {"fixes"}))
def test_each_public_name_refuses_an_old_torch(monkeypatch, name):
    monkeypatch.setattr(torch, "__version__", "2.9.1+cpu")
    with pytest.raises(ImportError, match=r"torch 2\.10 or newer, and this is torch 2\.9\.1"):
        getattr(ampteach, name)


@pytest.fixture
def old_torch(tmp_path):
    """A folder for PYTHONPATH. Any use of its torch, but for the version, is an AttributeError."""
    (tmp_path / "torch.py").write_text("__version__ = '2.8.0'\n")
    return str(tmp_path)


@pytest.mark.parametrize(
    "code",
    [
        "from ampteach import fixes",
        "from ampteach.fixes import StepGuard",
        "from ampteach.lessons import start_here",
    ],
)
def test_an_import_refuses_an_old_torch(old_torch, code):
    last_line = python("-c", code, PYTHONPATH=old_torch).stderr.splitlines()[-1]
    assert "needs torch 2.10 or newer, and this is torch 2.8.0" in last_line


@pytest.mark.parametrize("words", ["verify", "verify lbfgs --device cpu", "watch -m json"])
def test_a_command_refuses_an_old_torch_in_one_line(old_torch, words):
    done = python("-m", "ampteach", *words.split(), PYTHONPATH=old_torch)
    assert done.returncode == 2 and done.stderr.count("\n") == 1 and "torch 2.10" in done.stderr


def test_lab_refuses_an_old_torch_but_still_copies(monkeypatch, tmp_path, capsys):
    monkeypatch.setattr(metadata, "version", lambda name: "2.8.0")
    monkeypatch.setattr("ampteach.lab.open_lab", lambda *args, **kwargs: 0)
    assert main(["lab", str(tmp_path)]) == 2 and "torch 2.10" in capsys.readouterr().err
    assert main(["lab", "--copy-only", str(tmp_path)]) == 0 and any(tmp_path.glob("*.ipynb"))


def test_help_works_with_an_old_torch(old_torch):
    assert "usage: ampteach" in python("-m", "ampteach", "--help", PYTHONPATH=old_torch).stdout


def test_a_missing_torch_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "torch", None)
    with pytest.raises(ImportError, match=r"2\.10 or newer, and this Python has no torch"):
        requirements.require_torch()


@pytest.mark.parametrize("command", ["lab", "verify"])
def test_a_name_that_stdout_cannot_encode_is_escaped(command, tmp_path):
    record = json.loads((ROOT / "docs/records/h100-lbfgs.json").read_text("utf-8"))
    record["device"]["name"] = "课"
    (path := tmp_path / "record.json").write_text(json.dumps(record))
    words = ["--copy-only", tmp_path / "课"] if command == "lab" else ["--compare", path, path]
    done = python("-m", "ampteach", command, *words, PYTHONIOENCODING="cp1252")
    assert (done.returncode, done.stderr) == (0, "") and "\\u8bfe" in done.stdout
