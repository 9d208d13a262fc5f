"""`ampteach.bisect`, for a function."""

import inspect
import os
import sys
from collections.abc import Callable, Iterable
from functools import partial
from pathlib import Path
from typing import Any

from ampteach.diagnose.bisect.inquiry import inquire
from ampteach.diagnose.bisect.isolation.scratch import Scratch
from ampteach.diagnose.bisect.reporting.result import Bisection
from ampteach.diagnose.bisect.running.subjects import Function
from ampteach.diagnose.bisect.runs import TIME_LIMIT, Limits
from ampteach.diagnose.bisect.symptoms import symptom_of
from ampteach.diagnose.watch.outlet import say
from ampteach.errors import UsageError
from ampteach.precision.redirect import is_redirected


def bisect(
    run: Callable[[], Any],
    *,
    metric: str | None = None,
    below: float | None = None,
    above: float | None = None,
    time_limit: float = TIME_LIMIT,
    run_limit: float | None = None,
    allow_write: Iterable[str | os.PathLike[str]] = (),
    progress: bool = True,
) -> Bisection:
    """Call `run` again and again with one thing changed, to find what its failure needs.

    `run()` builds and trains from scratch. It fails by raising or by returning False, or if the
    last number that it prints for the pattern `metric` is not `below` or `above` a limit. Each run
    works in a scratch copy of the working folder, and may write elsewhere only to `allow_write`.
    After `time_limit` seconds, or an interrupt, the result holds what is known so far. A run that
    takes more than `run_limit` seconds fails.
    """
    _check_function(run)
    symptom, limits = symptom_of(metric, below, above), Limits(time_limit, run_limit)
    allowed = [allow_write] if isinstance(allow_write, str | os.PathLike) else allow_write
    with Scratch(Path.cwd(), [Path(path) for path in allowed]) as scratch:
        show = partial(say, stream=sys.stdout) if progress else lambda text: None
        result = inquire(Function(run, scratch), symptom, limits, show)[0]
    result.emulated = is_redirected()
    return result


def _check_function(run: Any) -> None:
    how = "a function without arguments that builds and trains from scratch"
    if isinstance(run, str | os.PathLike):
        raise UsageError(f"run must be {how}; for a script, use the command `ampteach bisect`")
    if not callable(run):
        raise UsageError(f"run must be {how}, got {type(run).__name__}")
    if inspect.isgeneratorfunction(run) or inspect.iscoroutinefunction(run):
        raise UsageError(f"run must be {how}; calling a generator or a coroutine runs nothing")
    try:
        inspect.signature(run).bind()
    except TypeError as error:
        raise UsageError(f"run must be {how} ({error}); wrap it in a lambda") from None
