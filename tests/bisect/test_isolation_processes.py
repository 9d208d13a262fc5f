"""A run ends as Python would, and nothing that it started is left behind."""

import atexit
import contextlib
import functools
import math
import os
import signal
import subprocess
import sys
import tempfile
import threading
import time

import pytest
from support.isolated import execute

from ampteach.diagnose.bisect.isolation import processes
from ampteach.diagnose.bisect.isolation.processes import Ended, TimedOut, in_child, time_limit

psutil = pytest.importorskip("psutil")
pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="tests the keeper process")

# Two sleepers in sessions of their own; the shell that starts the second one exits at once.
SLEEPERS = """
import os, signal, subprocess, time
child = subprocess.Popen(["sleep", "600"], start_new_session=True)
orphan = subprocess.check_output("setsid sleep 600 >/dev/null & echo $!", shell=True)
print(os.getpid(), child.pid, int(orphan))
"""


@pytest.fixture(autouse=True)
def _heed_interrupts():
    """A shell starts a background job with SIGINT ignored."""
    earlier = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, earlier)


@pytest.fixture
def run(tmp_path):
    def run(source, seconds=300, **names):
        ended = in_child(functools.partial(execute, source, **names), tmp_path / "output", seconds)
        return ended, (tmp_path / "output").read_text()

    return run


@pytest.fixture(params=["fork", pytest.param("fresh", marks=pytest.mark.slow)])
def either_way(request, monkeypatch):
    if request.param == "fresh":
        monkeypatch.setattr(processes, "can_fork", lambda: False)


def alive(pids):
    found = []
    for pid in map(int, pids):
        with contextlib.suppress(psutil.NoSuchProcess):
            if psutil.Process(pid).status() != psutil.STATUS_ZOMBIE:
                found.append(pid)
    return found


def test_a_run_ends_as_python_would(run, either_way, tmp_path):
    source = """
        import atexit, multiprocessing, os, sys, threading
        multiprocessing.set_start_method("spawn")
        assert sys.stdin.read() == "" and os.getsid(0) == os.getpid()
        os.write(2, b"descriptor\\n")
        atexit.register(print, "exit handler", end="")
        threading.Timer(0.2, print, ["thread"]).start()
        sys.unclosed = open(path, "w")
        sys.unclosed.write("flushed")
        sys.exit(7)
    """
    ended, output = run(source, path=tmp_path / "log")
    assert (ended, output) == (Ended(7, False), "descriptor\nthread\nexit handler")
    assert (tmp_path / "log").read_text() == "flushed"


def test_the_exit_code_tells_how_it_ended(run, tmp_path):
    assert in_child(functools.partial(int, 5), tmp_path / "output", 300) == Ended(5, False)
    ended, output = run("1 / 0")
    assert ended.code == 1 and "ZeroDivisionError" in output
    assert run("raise SystemExit('no data')") == (Ended(1, False), "no data\n")
    for number in signal.SIGKILL, signal.SIGTERM:
        assert run(f"import os; os.kill(os.getpid(), {number})")[0] == Ended(-number, False)


def test_the_parents_clean_up_does_not_run(run, tmp_path):
    handler = atexit.register((tmp_path / "cleaned").touch)
    with tempfile.TemporaryDirectory(dir=tmp_path) as folder:
        ended, own = run(
            "import sys, tempfile as t; sys.a = t.TemporaryDirectory(); print(sys.a.name)"
        )
        atexit.unregister(handler)
        assert os.path.isdir(folder)
    assert ended.code == 0 and not os.path.exists(own.strip())
    assert not (tmp_path / "cleaned").exists()


def test_nothing_outlives_a_run(run, either_way):
    ended, output = run(SLEEPERS)
    assert ended == Ended(0, False)
    assert len(output.split()) == 3 and alive(output.split()) == []


def test_a_hang_is_ended(run):
    ended, output = run(SLEEPERS + "signal.signal(15, signal.SIG_IGN); time.sleep(600)", seconds=3)
    assert ended.timed_out
    assert len(output.split()) == 3 and alive(output.split()) == []
    assert run("import time; time.sleep(600)", seconds=0)[0].timed_out


@pytest.mark.parametrize(
    ("number", "error"), [(signal.SIGINT, KeyboardInterrupt), (signal.SIGTERM, SystemExit)]
)
def test_a_signal_to_the_caller_ends_the_run(run, tmp_path, number, error):
    with pytest.raises(error):
        run(SLEEPERS + f"time.sleep(0.2); os.kill({os.getpid()}, {number}); time.sleep(600)")
    assert alive((tmp_path / "output").read_text().split()) == []
    assert signal.getsignal(signal.SIGTERM) is signal.SIG_DFL


def test_a_run_does_not_outlive_a_killed_caller(run, tmp_path):
    caller = """
        import functools, os
        from ampteach.diagnose.bisect.isolation.processes import in_child
        from support.isolated import execute
        work = functools.partial(execute, inner, caller=os.getpid())
        in_child(work, path, 600)
    """
    inner = SLEEPERS + "os.kill(caller, 9); time.sleep(600)"
    # The caller is a run's child, so the outer keeper is still waiting when it is killed.
    outer = """
        import os, psutil, time
        from support.isolated import execute
        if not (pid := os.fork()):
            execute(caller, inner=inner, path=path)
        os.waitpid(pid, 0)
        pids = [int(pid) for pid in path.read_text().split()]
        while any(map(psutil.pid_exists, pids)):
            time.sleep(0.05)
        print(len(pids))
    """
    ended = run(outer, seconds=60, caller=caller, inner=inner, path=tmp_path / "inner")
    assert ended == (Ended(0, False), "3\n")


@pytest.mark.slow
def test_without_a_keeper_a_hang_is_ended_and_hashes_repeat(monkeypatch):
    monkeypatch.setattr(processes, "HAS_KEEPER", False)
    monkeypatch.delenv("PYTHONHASHSEED", raising=False)
    start = processes._START.replace(
        "_serve()", "sys.modules[_serve.__module__].HAS_KEEPER = False"
    )
    monkeypatch.setattr(processes, "_START", start + "\n_serve()")
    source = f"""
        import os, subprocess, time
        print(os.environ["PYTHONHASHSEED"], os.getppid(), os.getpid())
        print(subprocess.Popen(["sleep", "600"], start_new_session=True).pid)
        os.kill({os.getpid()}, 2)
        time.sleep(600)
    """
    with tempfile.NamedTemporaryFile("r") as output:
        with pytest.raises(KeyboardInterrupt):
            in_child(functools.partial(execute, source), output.name, 300)
        seed, parent, *pids = output.read().split()
    assert (seed, int(parent)) == ("0", os.getpid())
    deadline = time.monotonic() + 60  # a kill takes a moment
    while alive(pids) and time.monotonic() < deadline:
        time.sleep(0.05)
    assert len(pids) == 2 and alive(pids) == []


def test_there_is_no_fork_after_cuda_has_started(monkeypatch):
    monkeypatch.setattr("torch.cuda.is_initialized", lambda: True)
    assert not processes.can_fork()


@pytest.mark.parametrize(
    "hang",
    [
        "while True: pass",
        "import threading; threading.Event().wait()",
        "import os; os.system('sleep 600')",
        "import time\ntry: time.sleep(600)\nexcept BaseException: pass\ntime.sleep(600)",
        "import time\ntry: time.sleep(600)\nexcept BaseException: pass",
    ],
)
def test_the_time_limit_ends_a_hang_in_this_process(hang):
    handler = signal.getsignal(signal.SIGALRM)
    with pytest.raises(TimedOut), time_limit(0.3):
        execute(hang)
    assert signal.getsignal(signal.SIGALRM) == handler


def test_the_time_limit_ends_only_the_runs_children():
    with subprocess.Popen(["sleep", "600"]) as earlier:
        with pytest.raises(TimedOut), time_limit(1):
            started = subprocess.Popen(["sleep", "600"], start_new_session=True)
            time.sleep(600)
        running = earlier.poll() is None
        earlier.kill()
    assert running
    assert started.wait(60) == -signal.SIGTERM


def test_the_time_limit_works_in_another_thread():
    seen = []

    def spin():
        with pytest.raises(TimedOut) as caught, time_limit(0.1):
            execute("while True: pass")
        seen.append(caught.type)

    thread = threading.Thread(target=spin, daemon=True)
    thread.start()
    thread.join(60)
    assert seen == [TimedOut]


@pytest.mark.parametrize("seconds", [math.inf, 600])
def test_a_run_within_its_limit_keeps_its_own_error(seconds):
    with pytest.raises(ZeroDivisionError), time_limit(seconds):
        execute("1 / 0")


def test_a_limit_is_extended_until_nothing_is_granted(tmp_path):
    hang = functools.partial(time.sleep, 600)
    grants = [0, 0.05, 0.05]
    assert in_child(hang, tmp_path / "output", 0.05, grants.pop).timed_out
    assert grants == []
    grants = [0, 0.05, 0.05]
    with pytest.raises(TimedOut), time_limit(0.05, grants.pop):
        hang()
    assert grants == []


def test_an_extended_run_may_finish(tmp_path):
    nap = functools.partial(time.sleep, 0.2)
    assert in_child(nap, tmp_path / "output", 0.01, lambda: 600) == Ended(0, False)
    with time_limit(0.01, lambda: 600):
        nap()
