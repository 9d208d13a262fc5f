"""Two real processes over gloo: one merged report, which names the rank where a fault was born."""

import gc
import subprocess
import sys
import weakref

import pytest
import torch
import torch.distributed as dist

import ampteach
from ampteach.diagnose.report import Report

pytestmark = pytest.mark.slow

SCRIPT = """\
import os, sys, torch
import torch.distributed as dist
from torch import nn

def train(rank, wrapper, address=None):
    dist.init_process_group("gloo", address, rank=rank, world_size=2)
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(8, 16), nn.GELU(), nn.Linear(16, 1))
    if wrapper == "fsdp2":
        from torch.distributed.fsdp import fully_shard
        mesh = dist.init_device_mesh("cpu", (2,))
        for part in (model[0], model[2], model):
            fully_shard(part, mesh=mesh)
    else:
        model = nn.parallel.DistributedDataParallel(model)
    optimizer = torch.optim.AdamW(model.parameters())
    for step in range(8):
        mask = torch.full((4, 1), step != 5 or rank == 0)
        with torch.autocast("cpu", torch.bfloat16):
            losses = model(torch.randn(4, 8)).float().square()
        loss = (losses * mask).sum() / mask.sum()  # here
        if wrapper == "gather":
            theirs = [torch.zeros(()), torch.zeros(())]
            dist.all_gather(theirs, loss.detach())
            loss = loss + sum(theirs)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    dist.barrier()
    dist.destroy_process_group()

if __name__ == "__main__":
    if "RANK" in os.environ:
        train(int(os.environ["RANK"]), sys.argv[1])
    else:
        torch.multiprocessing.spawn(train, (sys.argv[1], f"file://{os.getcwd()}/store"), nprocs=2)
"""
TORCHRUN = ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
LAUNCHERS = {"torchrun": [*TORCHRUN, "--nproc-per-node=2"], "spawn": []}


@pytest.mark.parametrize(
    ("launcher", "wrapper"), [("torchrun", "ddp"), ("torchrun", "fsdp2"), ("spawn", "gather")]
)
def test_one_report_names_the_rank(launcher, wrapper, tmp_path):
    (tmp_path / "train.py").write_text(SCRIPT)
    words = ["-m", "ampteach", "watch", "--json", "out.json", "train.py", wrapper]
    done = subprocess.run(
        [sys.executable, *LAUNCHERS[launcher], *words],
        cwd=tmp_path,
        capture_output=True,
        text=True,
        timeout=300,
    )
    assert done.returncode == 0, done.stderr
    assert done.stdout.count("merged report") == 1
    report = Report.from_json((tmp_path / "out.json").read_text())
    (finding,) = report.findings
    assert (finding.kind, finding.rank, finding.step) == ("empty_mean", 1, 5)
    assert finding.source.endswith("# here") and report.ranks == [0, 1] and not report.running
    assert report.state["weights"] == report.state["optimizer state"] == "roll back: non-finite"


def test_a_gloo_group_outlives_its_model_but_not_the_watch(tmp_path):
    """If the model's reducer frees the group, it can deadlock with gloo's thread."""
    with ampteach.watch():
        dist.init_process_group("gloo", f"file://{tmp_path}/store", rank=0, world_size=1)
        group = weakref.ref(dist.group.WORLD)
        model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(2, 1))
        model(torch.ones(2)).sum().backward()
        dist.destroy_process_group()
        del model
        gc.collect()
        assert group() is not None
    assert group() is None
