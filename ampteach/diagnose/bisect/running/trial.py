"""One run: the seeds are fixed, the change is made, and the observers are put in place."""

import os
import random
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field

import torch

from ampteach.diagnose.bisect.isolation import TimedOut, time_limit
from ampteach.diagnose.bisect.patching.loading import Files, in_new_modules
from ampteach.diagnose.bisect.running.failure import CUDA_ERROR, Failure, Misuse, of_error, of_hang
from ampteach.diagnose.bisect.running.history import History, Recorder
from ampteach.diagnose.bisect.running.stack import StackReader, launch
from ampteach.diagnose.bisect.running.survey import Asked, Survey, Surveyor
from ampteach.diagnose.core.randomness import restore_on_exit
from ampteach.diagnose.experiment.changes import Change
from ampteach.diagnose.report import Report
from ampteach.diagnose.watch.watcher import Options, Watcher

SEED = 0


@dataclass(frozen=True)
class Trial:
    """By default the program runs as it is, and only its losses and its scaler are recorded."""

    change: Change = field(default_factory=Change)
    files: Files = field(default_factory=dict)
    survey: Asked | None = None
    watch: bool = False
    nudge: int | None = None


@dataclass
class Outcome:
    failure: Failure | None
    history: History = field(default_factory=History)
    survey: Survey = field(default_factory=Survey)
    report: Report | None = None
    output: str = ""
    refusal: str | None = None  # why a write was stopped


@dataclass
class Allowance:
    """A run gets `seconds`, and as many again whenever it has trained in them, up to `most`."""

    seconds: float
    most: float
    on_extension: Callable[[], object] = bool
    _passes: int = 0
    _began: float = field(default_factory=time.time)

    def extension(self, backward_passes: int) -> float:
        has_trained, self._passes = backward_passes > self._passes, backward_passes
        if has_trained:
            self.on_extension()
        return min(self.seconds, self.most - self.used()) if has_trained else 0

    def used(self) -> float:
        return time.time() - self._began


def run_trial(
    program: Callable[[], Failure | None],
    reader: StackReader,
    trial: Trial,
    allowance: Allowance,
    emulate_cuda: bool = False,
) -> Outcome:
    recorder, watcher = Recorder(trial.nudge), Watcher([], [], Options())
    watcher.gives_way = True
    surveyor, process = Surveyor(reader, trial.survey or Asked()), os.getpid()
    try:
        with ExitStack() as stack:
            stack.enter_context(in_new_modules(trial.files, reader.original))
            stack.enter_context(_seeded())
            stack.enter_context(Options(emulate_cuda=emulate_cuda).emulation())
            stack.enter_context(recorder.hooks())
            if trial.survey or trial.change.dtype:  # a compiled graph would hide its lines
                stack.enter_context(torch.compiler.set_stance("force_eager"))
            stack.enter_context(trial.change.applied([surveyor] if trial.survey else []))
            if trial.survey:
                stack.enter_context(surveyor.hooks())
            if trial.watch:
                stack.enter_context(watcher)
            with time_limit(allowance.seconds, lambda: allowance.extension(recorder.passes)):
                failure = launch(program)
    except TimedOut:
        failure = of_hang(allowance.used())
    except (Exception, SystemExit) as error:
        if isinstance(error, Misuse) or os.getpid() != process:  # a fork ends as it would anyway
            raise
        if isinstance(error.__context__, KeyboardInterrupt):  # Lightning turns it into an exit
            raise error.__context__ from None
        failure = of_error(error, reader)
    report = watcher.report() if trial.watch else None
    can_read = not (failure and failure.kind == CUDA_ERROR)  # what is on the device
    return Outcome(failure, recorder.result(can_read), surveyor.result(can_read), report)


@contextmanager
def _seeded() -> Iterator[None]:
    """Afterwards the random state, and the settings that programs often change, are as before."""
    with ExitStack() as undo:
        restore_on_exit(undo)
        if torch.cuda.is_initialized():
            undo.callback(torch.cuda.set_rng_state_all, torch.cuda.get_rng_state_all())
        undo.callback(torch.set_default_dtype, torch.get_default_dtype())
        undo.callback(torch.set_grad_enabled, torch.is_grad_enabled())
        if numpy := sys.modules.get("numpy"):
            numpy.random.seed(SEED)
        random.seed(SEED)
        torch.manual_seed(SEED)
        yield
