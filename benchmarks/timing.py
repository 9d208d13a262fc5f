"""Clocks, gauges and the way that figures are printed."""

import statistics
import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress

import torch

Clock = Callable[[], float]


def seconds(action: Callable[[], object], clock: Clock = time.perf_counter) -> float:
    began = clock()
    action()
    if torch.cuda.is_available():
        torch.cuda.synchronize()
    return clock() - began


def interleaved(
    actions: Mapping[str, Callable[[], object]], rounds: int, clock: Clock = time.perf_counter
) -> dict[str, list[float]]:
    """Time each action once a round, so that a drift of the machine touches all alike."""
    times: dict[str, list[float]] = {name: [] for name in actions}
    for turn in range(rounds):
        for name in list(actions)[:: -1 if turn % 2 else 1]:
            times[name].append(seconds(actions[name], clock))
    return times


def ratios(times: Sequence[float], base: Sequence[float]) -> list[float]:
    return [a / b for a, b in zip(times, base, strict=True)]


def summary(values: Sequence[float], unit: str) -> str:
    low, median, high = statistics.quantiles(values, method="inclusive")
    return f"{median:.2f}{unit} ({min(values):.2f}, {high - low:.2f})"


def against(values: Sequence[float], unit: str, target: float) -> str:
    verdict = "met" if statistics.median(values) <= target else "MISSED"
    return f"{summary(values, unit)}, target {target:g} {verdict}"


@contextmanager
def peak_memory(children: bool = False) -> Iterator[list[float]]:
    """Samples resident MB: of this process or, with `children`, of its largest descendant."""
    import psutil

    done, process = threading.Event(), psutil.Process()
    samples = [0.0 if children else process.memory_info().rss / 1e6]  # the block may be very short

    def sample() -> None:
        while not done.wait(0.2 if children else 0.05):
            with suppress(psutil.Error):
                for one in process.children(recursive=True) if children else [process]:
                    samples.append(one.memory_info().rss / 1e6)

    thread = threading.Thread(target=sample)
    thread.start()
    try:
        yield samples
    finally:
        done.set()
        thread.join()
