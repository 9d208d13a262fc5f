"""No output option replaces a file of the user's."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from ampteach.cli import main
from ampteach.errors import UsageError
from ampteach.outputs import write_output

RECORDS = Path(__file__).parent.parent / "docs/records"
posix = pytest.mark.skipif(os.name != "posix", reason="needs /dev and named pipes")


@pytest.mark.parametrize("command", ["watch --json {} other.py", "verify lbfgs --json {}"])
@pytest.mark.parametrize(
    "content",
    [b"print('mine')", b'{"format_version": 1}', b"[]", b"\xff\x00", b"[" * 2000],
    ids=len,
)
def test_a_file_of_the_users_is_refused(command, content, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    Path("mine").write_bytes(content)
    Path("other.py").touch()
    assert main(command.format("mine").split()) == 2
    assert "will not overwrite mine" in capsys.readouterr().err
    assert Path("mine").read_bytes() == content


@pytest.mark.parametrize("old", [b"", (RECORDS / "h100-lbfgs.json").read_bytes()], ids=len)
def test_an_empty_file_or_a_record_is_replaced(old, tmp_path):
    (tmp_path / "out").write_bytes(old)
    write_output(tmp_path / "out", "new")
    assert [path.read_text() for path in tmp_path.iterdir()] == ["new"]


@posix
@pytest.mark.parametrize("mode", [0o600, 0o664])
def test_a_replaced_file_keeps_its_permissions(mode, tmp_path):
    (out := tmp_path / "out").touch()
    out.chmod(mode)
    write_output(out, "new")
    assert (out.read_text(), out.stat().st_mode & 0o777) == ("new", mode)


def test_a_file_that_cannot_be_replaced_is_refused_before_the_run(tmp_path, monkeypatch, capsys):
    (out := tmp_path / "out").touch()
    (script := tmp_path / "train.py").write_text("print('the job ran')")
    monkeypatch.setattr(os, "access", lambda path, mode: not os.path.isdir(path))  # also for root
    assert main(["watch", "--json", str(out), str(script)]) == 2
    printed = capsys.readouterr()
    assert "permission denied for the folder" in printed.err and not printed.out


@posix
def test_a_link_does_not_get_round_it(tmp_path):
    (tmp_path / "train.py").write_text("mine")
    (tmp_path / "report.json").symlink_to("train.py")
    with pytest.raises(UsageError, match="will not overwrite"):
        write_output(tmp_path / "report.json", "new")


@posix
def test_a_named_pipe_is_written_and_stays_a_pipe(tmp_path):
    os.mkfifo(pipe := tmp_path / "pipe")
    with open(os.open(pipe, os.O_RDONLY | os.O_NONBLOCK)) as reader:
        write_output(pipe, "new")
        assert reader.read() == "new" and pipe.is_fifo()


@posix
@pytest.mark.slow
def test_a_report_can_go_into_a_pipe(tmp_path):
    (tmp_path / "train.py").touch()
    command = [sys.executable, "-m", "ampteach", "watch", "--json", "/dev/stdout"]
    out = subprocess.check_output([*command, tmp_path / "train.py"], text=True)
    assert json.JSONDecoder().raw_decode(out[out.index("{") :])[0]["findings"] == []


def test_a_notebook_is_no_script(tmp_path, capsys):
    (tmp_path / "lesson.ipynb").write_text('{"cells": []}')
    assert main(["watch", str(tmp_path / "lesson.ipynb")]) == 2
    assert "is a notebook" in capsys.readouterr().err
