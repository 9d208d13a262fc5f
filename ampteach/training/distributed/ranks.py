"""Two real ranks of `torch.distributed`, started on first use and then kept, as a start is slow.

They are stopped by any error or interrupt during a job, by `stop_ranks`, and by the end of this
process, even a violent one. They meet in a private folder and listen on loopback only.
"""

import atexit
import math
import os
import pickle
import queue
import shutil
import subprocess
import sys
import tempfile
import threading
import time
from collections import deque
from collections.abc import Callable, Generator, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO, Any

import torch
import torch.distributed as dist

from ampteach.errors import UnsupportedError, UsageError
from ampteach.training.distributed.rank_worker import messages, pack, send, unpack

_START_LIMIT = 180
_LOOPBACK = {"darwin": "lo0", "win32": "Loopback Pseudo-Interface 1"}.get(sys.platform, "lo")


class RankError(RuntimeError):
    """A rank raised, died or hung. Both have been stopped, and the next job starts new ones."""


def placement(device: torch.device) -> tuple[str, tuple[str, str]]:
    """The backend, and each rank's device. NCCL refuses two ranks on one GPU; gloo does not."""
    if device.type != "cuda":
        return "gloo", ("cpu", "cpu")
    first, count = device.index or 0, torch.cuda.device_count()
    if count > 1 and dist.is_nccl_available():
        return "nccl", (f"cuda:{first}", f"cuda:{(first + 1) % count}")
    return "gloo", (f"cuda:{first}", f"cuda:{first}")


class _Job:
    """A job's answers, which can be read ahead of whoever asked for them."""

    def __init__(self, answers: Generator[Any, None, list[Any]]) -> None:
        self.answers, self.ended = answers, False
        self.ahead: deque[Any] = deque()
        self.results: list[Any] = []
        self.error: RankError | None = None

    def pull(self) -> None:
        if self.ended:
            return
        try:
            self.ahead.append(next(self.answers))
        except StopIteration as stop:
            self.results, self.ended = stop.value, True
        except RankError as error:
            self.error, self.ended = error, True
            stop_ranks()

    def finish(self) -> None:
        while not self.ended:
            self.pull()


class _Ranks:
    def __init__(self, device: torch.device) -> None:
        self.placement = placement(device)
        self.folder = Path(tempfile.mkdtemp(prefix="ampteach-ranks-"))
        self.processes: list[subprocess.Popen[bytes]] = []
        self.inbox: queue.Queue[tuple[int, str, bytes]] = queue.Queue()
        self.job: _Job | None = None

    def start(self) -> None:
        backend, places = self.placement
        environment = os.environ | {
            "GLOO_SOCKET_IFNAME": _LOOPBACK,
            "NCCL_SOCKET_IFNAME": _LOOPBACK,
            "NCCL_IB_DISABLE": "1",
            "OMP_NUM_THREADS": "1",
            "PYTHONPATH": os.pathsep.join(os.path.abspath(path) for path in sys.path),
        }
        for rank, place in enumerate(places):
            worker = [sys.executable, "-m", "ampteach.training.distributed.rank_worker"]
            with (self.folder / f"{rank}.log").open("wb") as log:
                process = subprocess.Popen(
                    [*worker, str(rank), backend, place, str(self.folder)],
                    stdin=subprocess.PIPE,
                    stdout=subprocess.PIPE,
                    stderr=log,
                    env=environment,
                    start_new_session=True,  # an interrupt is this process's to handle
                )
            self.processes.append(process)
            threading.Thread(target=self._read, args=(rank, process.stdout), daemon=True).start()
        for _ in self.answers(_START_LIMIT):
            pass

    def _read(self, rank: int, pipe: IO[bytes]) -> None:
        with pipe:
            for kind, payload in messages(pipe):
                self.inbox.put((rank, kind, payload))
        self.inbox.put((rank, "died", b""))

    def send(self, kind: str, payload: bytes = b"") -> None:
        for process in self.processes:
            assert process.stdin is not None
            with suppress(OSError):  # a dead rank is reported by `answers`
                send(process.stdin, kind, payload)

    def answers(self, limit: float) -> Generator[Any, None, list[Any]]:
        """Yield what rank 0 yields, and return what each rank returns."""
        results: dict[int, Any] = {}
        while len(results) < 2:
            try:
                rank, kind, payload = self.inbox.get(timeout=limit)
            except queue.Empty:
                silent = " and ".join(f"rank {rank}" for rank in (0, 1) if rank not in results)
                raise RankError(
                    f"no answer from {silent} for {limit:g} s. Every rank must make the same "
                    "collective calls in the same order; if the job is only slow, raise timeout"
                ) from None
            if kind == "done":
                results[rank], printed = unpack(payload)
                for line in printed.splitlines():
                    print(f"rank {rank}: {line}")
            elif kind != "step":
                raise self._failure(rank, payload)
            elif rank == 0:
                yield pickle.loads(payload)
        return [results[0], results[1]]

    def _failure(self, rank: int, report: bytes) -> RankError:
        time.sleep(0.3)  # a death reaches the other rank, as a lost connection, before it does us
        dead = [n for n, process in enumerate(self.processes) if process.poll() is not None]
        if report and not dead:
            summary, details = pickle.loads(report)
            error = RankError(f"rank {rank} raised {summary}")
        else:
            rank = dead[0] if dead else rank
            error = RankError(f"rank {rank} died with exit code {self.processes[rank].poll()}")
            details = (self.folder / f"{rank}.log").read_text(errors="replace")[-2000:]
        if details:
            error.add_note(details)
        return error

    def stop(self) -> None:
        if self.job and not self.job.ended:
            self.job.error, self.job.ended = RankError("the ranks were stopped"), True
        for process in self.processes:
            process.kill()
        for process in self.processes:
            process.wait()
            assert process.stdin is not None
            with suppress(OSError):
                process.stdin.close()
        shutil.rmtree(self.folder, ignore_errors=True)


_kept: _Ranks | None = None
_lock = threading.RLock()


@atexit.register
def stop_ranks() -> None:
    """Stop the ranks, if any are running, and free their memory."""
    global _kept
    if _kept is not None:
        _kept.stop()
        _kept = None


@contextmanager
def _exclusively() -> Iterator[None]:
    with _lock:
        try:
            yield
        except BaseException:
            stop_ranks()
            raise


def stream_from_ranks(
    function: Callable[..., Any], *args: Any, device: torch.device, timeout: float = 30
) -> Generator[Any, None, list[Any]]:
    """As `on_ranks`, and passes on what rank 0 yields if `function` is a generator.

    Both ranks must yield equally often. Closing the stream ends the job, and keeps the ranks.
    """
    global _kept
    if not 0 < timeout < math.inf:
        raise UsageError(f"timeout must be finite and above 0, got {timeout}")
    if not dist.is_available():
        raise UnsupportedError("this build of torch has no torch.distributed")
    packed = pack((function, args))
    with _exclusively():
        if _kept and _kept.job:  # a paused stream, such as a widget's, keeps its answers for later
            _kept.job.finish()
        if _kept and (
            _kept.placement != placement(device)
            or any(process.poll() is not None for process in _kept.processes)
        ):
            stop_ranks()
        if _kept is None:
            _kept = _Ranks(device)
            _kept.start()
        ranks, job = _kept, _Job(_kept.answers(timeout))
        ranks.job = job
        ranks.send("job", packed)
    try:
        while job.ahead or not job.ended:
            if job.ahead:
                yield job.ahead.popleft()
            else:
                with _exclusively():
                    job.pull()
    except GeneratorExit:
        with _exclusively():
            if not job.ended:
                ranks.send("cancel")
                job.finish()
        raise
    except BaseException:
        stop_ranks()
        raise
    if job.error is not None:
        raise job.error
    return job.results


def on_ranks(
    function: Callable[..., Any], *args: Any, device: torch.device, timeout: float = 30
) -> list[Any]:
    """Call `function(rank, device, *args)` on both ranks, and return their two results.

    The process group is ready, and on the CPU `emulate_cuda()` is on. Tensors travel in both
    directions on the CPU. Raises RankError if a rank raises, dies, or is silent for `timeout` s.
    """
    stream = stream_from_ranks(function, *args, device=device, timeout=timeout)
    try:
        while True:
            next(stream)
    except StopIteration as stop:
        return list(stop.value)
    finally:
        stream.close()
