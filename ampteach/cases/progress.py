"""A progress bar for full-size runs. It is our own, since `run` may need nothing but torch."""

import sys
import time

from ampteach.training.record import Run

_WIDTH = 20


class ProgressBar:
    """Call it after each step. It rewrites one line of standard error."""

    def __init__(self, title: str) -> None:
        self.title, self.began, self.shown = title, time.monotonic(), -1

    def __call__(self, run: Run) -> None:
        total = run.settings["steps"]
        filled = _WIDTH * run.steps // total
        if filled == self.shown and not sys.stderr.isatty():  # a log needs no more
            return
        self.shown, elapsed = filled, time.monotonic() - self.began
        bar = f"[{'#' * filled:{_WIDTH}}] {run.steps}/{total} steps, {elapsed:.0f} s"
        print(f"\r{self.title} {bar}", end="", file=sys.stderr, flush=True)

    def close(self) -> None:
        if self.shown >= 0:
            print(file=sys.stderr, flush=True)
