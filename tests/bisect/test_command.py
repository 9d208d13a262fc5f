"""`ampteach bisect`, from a failing script to a patched one that passes."""

import json
import os
import signal
import subprocess
import sys
import textwrap
from functools import partial

import pytest

from ampteach.cli import main
from ampteach.diagnose.bisect.isolation import processes
from ampteach.diagnose.bisect.isolation.scratch import Scratch
from ampteach.diagnose.bisect.patching.edits import Block
from ampteach.diagnose.bisect.patching.patch import edited_files
from ampteach.diagnose.bisect.patching.source import Sources, Statement
from ampteach.diagnose.bisect.running.subjects import Script
from ampteach.diagnose.bisect.running.survey import Asked
from ampteach.diagnose.bisect.running.trial import Allowance, Trial
from ampteach.outputs import check_output

pytestmark = pytest.mark.slow

MODEL = """
    import torch
    from torch import nn

    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.first, self.last = nn.Linear(4, 8), nn.Linear(8, 1)

        def forward(self, x):
            h = self.first(x) * 1000
            h = h / (h * h).mean(-1, keepdim=True).sqrt()  # here
            return self.last(h)
"""
TRAIN = """
    import os, sys, torch
    from {model} import Net

    assert sys.argv[1:] == ["--json", "theirs"]
    if os.path.exists("new.pt"):
        sys.exit("resumed from an earlier run")
    model = Net().cuda()
    optimizer = torch.optim.Adam(model.parameters(), 0.05)
    scaler = torch.amp.GradScaler(init_scale=8)
    for step in range(20):
        x = torch.randn(32, 4, device="cuda")
        with torch.autocast("cuda"):
            loss = torch.nn.functional.mse_loss(model(x), x[:, :1].sign())
        optimizer.zero_grad()
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
    for name in ("last.pt", "new.pt"):
        torch.save(model.state_dict(), name)
    print("loss", loss.item())
    sys.exit(int(loss > 0.6))
"""
THEIRS = ("--json", "theirs")


def write(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text(textwrap.dedent(text).lstrip())


def command(*words):
    return [sys.executable, "-m", "ampteach", *words]


def bisect(folder, *words, **environment):
    ours = ("bisect", "--emulate-cuda", "--json", "result.json", "--patch", "fp32.patch")
    options = {"cwd": folder, "env": os.environ | environment, "capture_output": True, "text": True}
    done = subprocess.run(command(*ours, *words), **options)
    assert (folder / "result.json").exists(), done.stderr
    return json.loads((folder / "result.json").read_text()), done


def passes_when_patched(folder, *words, **environment):
    subprocess.run(["git", "apply", "fp32.patch"], cwd=folder, check=True)
    watch = command("watch", "--level", "light", "--emulate-cuda", *words)
    return subprocess.run(watch, cwd=folder, env=os.environ | environment).returncode == 0


def test_a_project_of_two_files(tmp_path):
    write(tmp_path, {"net.py": MODEL, "train.py": TRAIN.format(model="net"), "last.pt": "mine"})
    before = {file: file.read_bytes() for file in tmp_path.iterdir()}
    result, done = bisect(tmp_path, "train.py", *THEIRS)
    assert done.returncode == 0 and result["verdict"] == "precision"
    assert [(line["file"], line["line"]) for line in result["lines"]] == [
        (f"{tmp_path}/net.py", 11)
    ]
    assert result["patch"] in done.stdout and f"run {result['runs']}:" in done.stderr
    assert done.stderr.index("Not protected") < done.stderr.index("run 1:")
    assert {file: file.read_bytes() for file in before} == before
    assert {f.name for f in set(tmp_path.iterdir()) - set(before)} == {"result.json", "fp32.patch"}
    assert (tmp_path / "fp32.patch").read_text() == result["patch"]
    check_output(tmp_path / "fp32.patch")  # a second bisection may replace it
    assert passes_when_patched(tmp_path, "train.py", *THEIRS)


def test_a_module_with_a_metric_and_a_line_in_a_library(tmp_path):
    train = TRAIN.format(model="net").replace("sys.exit(int(loss > 0.6))", "")
    write(tmp_path, {"site-packages/net.py": MODEL, "project/__main__.py": train})
    path = {"PYTHONPATH": str(tmp_path / "site-packages")}
    words = ("-m", "project", *THEIRS)
    result, _ = bisect(tmp_path, "--metric", "loss", "--below", "0.6", *words, **path)
    assert result["lines"][0]["file"].endswith("site-packages/net.py")
    assert "net.py" not in result["patch"] and "+fixes.fp32_island(model)" in result["patch"]
    assert passes_when_patched(tmp_path, *words, **path)


TRAINER = """
    import torch
    from transformers import AutoModelForCausalLM, GPT2Config, Trainer, TrainingArguments

    config = GPT2Config(vocab_size=32, n_embd=16, n_layer=1, n_head=2, n_positions=8)
    AutoModelForCausalLM.from_config(config).save_pretrained("base")
    model = AutoModelForCausalLM.from_pretrained("base", dtype=torch.bfloat16)  # here
    before = model.transformer.ln_f.weight.detach().clone()
    data = [{"input_ids": torch.arange(8) + i, "labels": torch.arange(8) + i} for i in range(8)]
    settings = TrainingArguments("out", max_steps=3, learning_rate=1e-4, bf16=True, save_steps=2)
    Trainer(model, settings, train_dataset=data).train()
    assert (model.transformer.ln_f.weight.cpu() != before).all()
"""
LIGHTNING = """
    import lightning, torch

    class Net(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.net = torch.nn.Linear(4, 1)

        def training_step(self, x, index):
            p = (40 * self.net(x)).sigmoid()
            return -(1 - p.clamp(max=1 - 1e-6)).log().mean()  # here

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 1e-3)

    model, data = Net(), torch.utils.data.DataLoader(torch.randn(64, 4), batch_size=32)
    lightning.Trainer(precision="bf16-mixed", max_epochs=1).fit(model, data)
    assert model.net.weight.isfinite().all()
"""


@pytest.mark.parametrize(
    ("library", "script"),
    [("transformers", TRAINER), ("lightning", LIGHTNING)],
    ids=["trainer", "lightning"],
)
def test_a_framework(library, script, tmp_path):
    pytest.importorskip(library)
    write(tmp_path, {"train.py": script})
    result, _ = bisect(tmp_path, "train.py")
    assert [line["source"].endswith("# here") for line in result["lines"]] == [True]
    assert result["share_in_16_bits"] == 1
    assert {f.name for f in tmp_path.iterdir()} == {"train.py", "result.json", "fp32.patch"}
    assert passes_when_patched(tmp_path, "train.py")


def test_where_it_cannot_fork(tmp_path, monkeypatch):
    """As on macOS and Windows, or once CUDA has started."""
    monkeypatch.setattr(processes, "can_fork", lambda: False)
    write(tmp_path, {"train.py": "import torch\nx = torch.tensor(1e5).half()\nassert x.isfinite()"})
    with Scratch(tmp_path) as scratch:
        script, file = Script("train.py", [], False, False, scratch), str(tmp_path / "train.py")
        failed = script.run(Trial(survey=Asked()), Allowance(300, 300))
        files = edited_files([Block(Statement(file, 2, 2))], Sources())
        assert failed.failure.place == (file, 3) and failed.survey.calls
        assert script.run(Trial(files=files), Allowance(300, 300)).failure is None


FORK = """
    import os, sys
    if not (child := os.fork()):
        sys.exit(3)
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 3
"""


@pytest.mark.skipif(os.name == "nt", reason="needs fork")
def test_a_forked_child_keeps_its_exit_code(tmp_path):
    write(tmp_path, {"train.py": FORK})
    with Scratch(tmp_path) as scratch:
        script = Script("train.py", [], False, False, scratch)
        assert script.run(Trial(), Allowance(300, 300)).failure is None


@pytest.mark.cuda
def test_on_a_gpu(tmp_path):
    write(tmp_path, {"net.py": MODEL, "train.py": TRAIN.format(model="net")})
    result, _ = bisect(tmp_path, "train.py", *THEIRS)
    assert result["lines"][0]["source"].endswith("# here") and not result["emulated"]


SPAWN = """
    import torch
    if __name__ == "__main__":
        torch.multiprocessing.start_processes(abs, start_method="fork")
"""


@pytest.mark.parametrize(
    ("script", "said"),
    [
        ("import os; os.environ['LOCAL_RANK']", "expects torchrun"),
        (SPAWN, "other processes"),
        ("import not_installed", "No module named 'not_installed'"),
        ("import torch; torch.save({}, '{folder}/last.pt')", "--allow-write"),
    ],
)
def test_where_no_experiment_can_be_made(script, said, tmp_path):
    write(tmp_path, {"train.py": script.replace("{folder}", str(tmp_path)), "last.pt": "mine"})
    result, done = bisect(tmp_path, "train.py")
    assert (done.returncode, result["verdict"], result["runs"]) == (1, "unclear", 1)
    assert said in result["summary"] and (tmp_path / "last.pt").read_text() == "mine"
    assert not (tmp_path / "fp32.patch").exists()


@pytest.mark.skipif(os.name == "nt", reason="sends SIGINT")
def test_ctrl_c_gives_what_is_known(tmp_path):
    script = """
        import time, torch
        x = torch.full((2,), 300.0).half()
        time.sleep(600 * (x.dtype == torch.bfloat16))
        assert (x * x).isfinite().all()
    """
    write(tmp_path, {"train.py": script})
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    heed = partial(signal.signal, signal.SIGINT, signal.SIG_DFL)  # a background job ignores it
    words = command("bisect", "train.py")
    with subprocess.Popen(words, cwd=tmp_path, preexec_fn=heed, **pipes) as process:
        assert any("fp32: passes" in line for line in process.stderr)
        process.send_signal(signal.SIGINT)
        assert "interrupted" in process.stdout.read() and process.wait() == 130


@pytest.mark.parametrize(
    ("words", "said"),
    [
        (["missing.py"], "no script missing.py"),
        (["torchrun", "train.py"], "leave out torchrun"),
        (["-m", "torch.distributed.run", "train.py"], "single rank"),
        (["--patch", "train.py", "train.py"], "will not overwrite train.py"),
        (["--patch", "a", "--json", "a", "train.py"], "its own file"),
        (["--metric", "loss", "train.py"], "one limit"),
    ],
)
def test_bad_arguments(words, said, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    write(tmp_path, {"train.py": "pass"})
    assert main(["bisect", *words]) == 2
    assert said in capsys.readouterr().err
