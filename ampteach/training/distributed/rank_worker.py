"""One rank's process. It runs the jobs that arrive on its standard input, until that closes."""

import importlib
import inspect
import io
import os
import pickle
import queue
import shutil
import sys
import threading
import traceback
import warnings
from collections.abc import Callable, Iterator
from contextlib import redirect_stdout, suppress
from pathlib import Path
from typing import IO, Any

_cancelled = threading.Event()


def send(pipe: IO[bytes], kind: str, payload: bytes = b"") -> None:
    pipe.write(pickle.dumps((kind, payload)))
    pipe.flush()


def messages(pipe: IO[bytes]) -> Iterator[tuple[str, bytes]]:
    """Whatever the other end sends, until it closes or dies."""
    with suppress(EOFError, OSError, ValueError, pickle.UnpicklingError):
        while True:
            yield pickle.load(pipe)


def pack(value: Any) -> bytes:
    import torch

    module: Any = pickle
    with suppress(ImportError):  # only functions defined in a notebook need it
        module = importlib.import_module("cloudpickle")
    torch.save(value, buffer := io.BytesIO(), pickle_module=module)
    return buffer.getvalue()


def unpack(payload: bytes) -> Any:
    import torch

    # Both ends of the pipe are this user's own processes.
    return torch.load(io.BytesIO(payload), map_location="cpu", weights_only=False)


def _listen(jobs: "queue.Queue[bytes]", pipe: IO[bytes], folder: Path) -> None:
    for kind, payload in messages(pipe):
        if kind == "cancel":
            _cancelled.set()
        else:
            _cancelled.clear()
            jobs.put(payload)
    # The parent is gone, however it went. Leave even from the middle of a collective.
    shutil.rmtree(folder, ignore_errors=True)
    os._exit(0)


def _serve(rank: int, backend: str, place: str, folder: Path, jobs: Any, out: IO[bytes]) -> None:
    import torch
    import torch.distributed as dist

    from ampteach.precision.conditions import conditions

    device = torch.device(place)
    if device.type == "cuda":
        torch.cuda.set_device(device)
    store = dist.FileStore(str(folder / "store"), 2)
    dist.init_process_group(backend, store=store, rank=rank, world_size=2)
    send(out, "done", pack((None, "")))
    while True:
        function: Callable[..., Any]
        function, args = unpack(jobs.get())
        with conditions(device), redirect_stdout(io.StringIO()) as printed:
            result = function(rank, device, *args)
            while inspect.isgenerator(result):
                try:
                    send(out, "step", pickle.dumps(next(result)))
                except StopIteration as stop:
                    result = stop.value
                else:  # the ranks must leave at the same step
                    dist.all_reduce(votes := torch.tensor(int(_cancelled.is_set()), device=device))
                    result = None if votes else result
        send(out, "done", pack((result, printed.getvalue())))


def main() -> None:
    rank, backend, place, folder = int(sys.argv[1]), sys.argv[2], sys.argv[3], Path(sys.argv[4])
    # The pipes become private, so that nothing a job prints or reads can disturb them.
    pipe_in, out = os.fdopen(os.dup(0), "rb"), os.fdopen(os.dup(1), "wb")
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)
    warnings.simplefilter("ignore")
    jobs: queue.Queue[bytes] = queue.Queue()
    listener = threading.Thread(target=_listen, args=(jobs, pipe_in, folder))
    listener.start()
    try:
        _serve(rank, backend, place, folder, jobs, out)
    except BaseException as error:
        summary = " ".join(f"{type(error).__name__}: {error}".split())
        with suppress(OSError):
            send(out, "error", pickle.dumps((summary, traceback.format_exc())))
    listener.join()  # stay, or the other rank would report a lost connection as a second error


if __name__ == "__main__":
    main()
