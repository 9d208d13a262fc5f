"""Threads that train at the same time. Barriers make them overlap on every step."""

import threading
from concurrent.futures import ThreadPoolExecutor, wait

import pytest
from support import faults, loops
from support.watching import complete, kinds

import ampteach

STEPS = 4


def train(built, together):
    for i in range(STEPS):
        built[2](i)
        together.wait(60)


@pytest.mark.parametrize("given", [False, True])
def test_sound_loops_get_no_finding_and_are_disclaimed(given, level):
    builts = [loops.amp(loops.mlp(), init_scale=4.0**n) for n in range(3)]
    models, optimizers, _ = zip(*builts, strict=True)
    watcher = ampteach.watch(*(models, optimizers) * given, level=level)
    with watcher, ThreadPoolExecutor(3) as pool:
        list(pool.map(train, builts, [threading.Barrier(3)] * 3))
    report = complete(watcher)
    assert report.findings == [] and "Several threads" in str(report).splitlines()[0]


def test_the_loop_in_the_with_block_is_still_watched():
    faulty, together = faults.FAULTY["every_label_ignored"].build(False), threading.Barrier(2)
    with ampteach.watch() as watcher, ThreadPoolExecutor(1) as pool:
        faulty[2](0)
        other = pool.submit(train, loops.amp(loops.mlp()), together)
        train(faulty, together)
        other.result()
    report = complete(watcher)
    assert kinds(report) == ["empty_mean"] and report.attempted == STEPS + 1
    assert "Other threads" in report.caveat


def test_a_second_trainer_waits_until_the_watch_has_stopped_reading_gradients():
    """Reading one while its own thread frees it can crash the process."""
    mine, other = faults.FAULTY["every_label_ignored"].build(False), loops.amp(loops.mlp())
    done_meanwhile = []
    with ThreadPoolExecutor(1) as pool:

        def while_the_watch_looks(finding):
            done_meanwhile.extend(wait([pool.submit(other[2], 0)], timeout=0.5).done)

        with ampteach.watch([mine[0], other[0]], on_finding=while_the_watch_looks) as watcher:
            train(mine, threading.Barrier(1))
            pool.shutdown()
    assert done_meanwhile == [] and "Several threads" in complete(watcher).caveat


def test_threads_that_take_turns_are_all_watched():
    with ampteach.watch(level="light") as watcher:
        for _ in range(2):
            built = loops.amp(loops.mlp(), init_scale=4.0)
            thread = threading.Thread(target=train, args=(built, threading.Barrier(1)))
            thread.start()
            thread.join()
    assert (complete(watcher).applied, watcher.report().caveat) == (2 * STEPS, None)
