"""The README's transcript is what its command prints, and the patch in it fixes the script."""

import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
(TRANSCRIPT,) = re.findall(r"(?s)```console\n\$ (.*?)```", (ROOT / "README.md").read_text("utf-8"))


def ampteach(*arguments, folder):
    command = [sys.executable, "-m", "ampteach", *arguments]
    return subprocess.run(command, cwd=folder, capture_output=True, text=True)


def comparable(text):
    """Without the count of runs and their time, and without spaces at the ends of lines."""
    text = re.sub(r"\d+ runs in \d+ s", "some runs in some time", text)
    return [line.rstrip() for line in text.splitlines()]


@pytest.mark.slow
def test_the_transcript_is_real_and_its_patch_works(tmp_path):
    command, _, shown = TRANSCRIPT.partition("\n")
    program, *arguments = shlex.split(command)
    assert program == "ampteach"
    shutil.copytree(ROOT / "examples", tmp_path / "examples")
    printed = ampteach(*arguments, folder=tmp_path).stdout
    assert comparable(printed) == comparable(shown), f"the command now prints:\n{printed}"

    subprocess.run(["git", "apply", "fp32.patch"], cwd=tmp_path, check=True)
    patched = ampteach("watch", "--emulate-cuda", arguments[-1], folder=tmp_path)
    assert patched.returncode == 0, patched.stderr
