import ipaddress
import os
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path

import psutil
import pytest
import torch
import torch.distributed as dist

from ampteach.training.distributed import ranks
from ampteach.training.distributed.ranks import RankError, on_ranks, stream_from_ranks

CPU = torch.device("cpu")


def pids():
    return on_ranks(lambda rank, device: os.getpid(), device=CPU)


def alive(pid):
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def test_two_real_ranks_that_are_kept(capsys):
    def job(rank, device, start):
        dist.all_reduce(total := torch.tensor(start + rank))
        print("hello")
        return total.item(), dist.get_backend()

    before = pids()
    assert on_ranks(job, 10, device=CPU) == [(21, "gloo")] * 2
    assert "rank 1: hello" in capsys.readouterr().out
    assert pids() == before and len({*before, os.getpid()}) == 3


def test_nothing_listens_beyond_loopback():
    sockets = [s for pid in pids() for s in psutil.Process(pid).net_connections("inet")]
    assert sockets and all(ipaddress.ip_address(s.laddr.ip).is_loopback for s in sockets)


@pytest.mark.parametrize(
    ("trouble", "message"),
    [
        (lambda: 1 / 0, "rank 1 raised ZeroDivisionError"),
        (lambda: os._exit(7), "rank 1 died with exit code 7"),
        (lambda: time.sleep(600), "no answer from rank 0 and rank 1 for 3 s"),
    ],
    ids=["raises", "dies", "hangs"],
)
@pytest.mark.slow
def test_trouble_gives_one_error_and_leaves_nothing(trouble, message):
    started, folder = pids(), ranks._kept.folder
    with pytest.raises(RankError, match=message):
        on_ranks(lambda rank, _: trouble() if rank else dist.barrier(), device=CPU, timeout=3)
    assert not any(map(alive, started)) and not folder.exists()


@pytest.mark.skipif(os.name == "nt", reason="needs POSIX signals")
@pytest.mark.slow
def test_an_interrupt_stops_ranks_that_are_in_a_collective():
    started = pids()
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    threading.Timer(1, signal.pthread_kill, (threading.get_ident(), signal.SIGINT)).start()
    with pytest.raises(KeyboardInterrupt):
        on_ranks(lambda rank, _: time.sleep(600) if rank else dist.barrier(), device=CPU)
    signal.signal(signal.SIGINT, before)
    assert not any(map(alive, started))


def test_a_cancelled_stream_ends_the_job_and_keeps_the_ranks():
    def count(rank, device):
        yield from range(10**12)

    started, stream = pids(), stream_from_ranks(count, device=CPU)
    assert [next(stream), next(stream)] == [0, 1]
    stream.close()
    assert pids() == started
    assert list(stream_from_ranks(lambda *_: (n for n in range(3)), device=CPU)) == [0, 1, 2]


def test_a_job_that_arrives_during_a_paused_stream_disturbs_neither():
    stream = stream_from_ranks(lambda *_: (n for n in range(50)), device=CPU)
    assert next(stream) == 0
    assert on_ranks(lambda rank, _: rank, device=CPU) == [0, 1]
    assert list(stream) == list(range(1, 50))


def test_a_paused_stream_whose_ranks_are_stopped_says_so():
    stream = stream_from_ranks(lambda *_: (n for n in range(10**12)), device=CPU)
    next(stream)
    ranks.stop_ranks()
    with pytest.raises(RankError, match="were stopped"):
        next(stream)


@pytest.mark.slow
def test_a_second_reader_does_not_collide_and_its_ranks_end_with_it():
    code = """
import os, time, torch
from ampteach.training.distributed import ranks
cpu = torch.device("cpu")
print(*ranks.on_ranks(lambda *_: os.getpid(), device=cpu), ranks._kept.folder, flush=True)
ranks.on_ranks(lambda rank, _: time.sleep(600) if rank else torch.distributed.barrier(), device=cpu)
"""
    with subprocess.Popen([sys.executable, "-c", code], stdout=subprocess.PIPE, text=True) as other:
        try:
            ours = pids()
            *theirs, folder = other.stdout.readline().strip().split(maxsplit=2)
        finally:
            other.kill()
    processes = [int(pid) for pid in theirs]
    deadline = time.monotonic() + 60
    while any(map(alive, processes)) and time.monotonic() < deadline:
        time.sleep(0.1)
    assert len(processes) == 2 and not any(map(alive, processes))
    assert not Path(folder).exists() and pids() == ours


@pytest.mark.parametrize(
    ("gpus", "expected"), [(1, ("gloo", ("cuda:0", "cuda:0"))), (4, ("nccl", ("cuda:0", "cuda:1")))]
)
def test_placement_on_gpus(monkeypatch, gpus, expected):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: gpus)
    monkeypatch.setattr(dist, "is_nccl_available", lambda: True)
    assert ranks.placement(torch.device("cuda")) == expected
