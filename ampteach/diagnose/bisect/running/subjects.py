"""What is run again: a script, in a process of its own, or a function, in this one."""

import os
import pickle
import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from functools import cached_property, partial
from pathlib import Path
from types import FunctionType
from typing import Any, ClassVar

from ampteach.diagnose.bisect.isolation import Guard, Scratch, guarded, in_child
from ampteach.diagnose.bisect.patching import loading
from ampteach.diagnose.bisect.running.failure import Failure, Misuse, of_exit_code, of_hang
from ampteach.diagnose.bisect.running.output import captured
from ampteach.diagnose.bisect.running.trial import Allowance, Outcome, Program, Trial, run_trial
from ampteach.diagnose.core.files import is_cell, is_installed
from ampteach.diagnose.program import run_program
from ampteach.diagnose.watch.watcher import Options

SECONDS_TO_END = 10  # for a run that is past its limit to say how far it came, before it is killed
KEPT_OUTPUT = 2**22  # bytes, from the end


@dataclass(frozen=True)
class Script:
    target: str
    arguments: list[str]
    is_module: bool
    emulate_cuda: bool
    scratch: Scratch
    in_own_process: ClassVar[bool] = True
    noun: ClassVar[str] = "script"

    def is_own(self, file: str) -> bool:
        folder, real = self.scratch.folder, Path(os.path.realpath(file))
        home = folder if self.is_module else (folder / self.target).resolve().parent
        is_near = real.is_relative_to(folder) or real.is_relative_to(home)
        return is_near and real.is_file() and not is_installed(file)

    def run(self, trial: Trial, allowance: Allowance) -> Outcome:
        scratch = self.scratch
        scratch.renew()
        if not trial.survey:  # the patch itself, which child programs are to see too
            for file, edited in trial.files.items():
                scratch.write(Path(file), edited.text.encode(edited.encoding))
        answer, output, alive = (scratch.area / name for name in ("outcome", "output", "alive"))
        answer.unlink(missing_ok=True)
        alive.unlink(missing_ok=True)

        def extension() -> float:
            """The child ends itself in time. This is for one that is stuck where it cannot."""
            granted = alive.stat().st_mtime + allowance.seconds if alive.exists() else 0
            return granted + SECONDS_TO_END - time.time()

        work = partial(self._in_child, trial, replace(allowance, on_extension=alive.touch), answer)
        ended = in_child(work, output, allowance.seconds + SECONDS_TO_END, extension)
        if answer.exists():
            outcome = pickle.loads(answer.read_bytes())
        else:
            hang = of_hang(allowance.used())
            outcome = Outcome(hang if ended.timed_out else of_exit_code(ended.code))
        with open(output, "rb") as stream:
            stream.seek(max(output.stat().st_size - KEPT_OUTPUT, 0))
            outcome.output = stream.read().decode(errors="replace")
        outcome.refusal = scratch.refusal
        if outcome.failure:
            said = outcome.output + outcome.failure.traceback
            outcome.refusal = Guard(scratch, whole_process=True).explain(said)
        return outcome

    def _in_child(self, trial: Trial, allowance: Allowance, answer: Path) -> int:
        original, process = self.scratch.original, os.getpid()
        target = self.target
        if not self.is_module and os.path.isabs(target):  # so that it writes beside its copy
            copy = self.scratch.mirrored(Path(target).resolve())
            target = str(copy) if copy.exists() else target
        edit = partial(loading.edited_code, files=trial.files, original=original)
        call = partial(run_program, target, self.arguments, self.is_module, edit)
        program = Program(call, original, self.is_own, Options(emulate_cuda=self.emulate_cuda))
        with guarded(self.scratch, whole_process=True):
            with loading.in_new_modules(trial.files, original):
                outcome = run_trial(program, trial, allowance)
            if os.getpid() == process:  # and not one that the script has forked
                answer.write_bytes(pickle.dumps(outcome))
        return int(outcome.failure is not None)


@dataclass(frozen=True)
class Function:
    function: Callable[[], Any]
    scratch: Scratch
    in_own_process: ClassVar[bool] = False
    noun: ClassVar[str] = "function"

    def is_own(self, file: str) -> bool:
        return is_cell(file) or (os.path.isfile(file) and not is_installed(file))

    def run(self, trial: Trial, allowance: Allowance) -> Outcome:
        self.scratch.renew()
        original = self.scratch.original
        with (
            guarded(self.scratch, whole_process=False) as guard,
            loading.in_existing_functions(trial.files, self._functions if trial.files else ()),
            loading.in_new_modules(trial.files, original),
            captured() as output,
        ):
            outcome = run_trial(Program(self._call, original, self.is_own), trial, allowance)
        outcome.output, outcome.refusal = output.getvalue(), guard.refusal
        return outcome

    @cached_property
    def _functions(self) -> Iterable[FunctionType]:
        """Read once, after the first runs have imported all that the program needs."""
        return loading.all_functions()

    def _call(self) -> Failure | None:
        result = self.function()
        if str(getattr(result, "dtype", "")).endswith("bool"):  # of torch or NumPy
            result = bool(result.all())
        if isinstance(result, tuple | list) and any(part is False for part in result):
            raise Misuse(
                f"run returned a {type(result).__name__} with False in it; return one bool"
            )
        return Failure("returned False", "False", is_check=True) if result is False else None


Subject = Script | Function
