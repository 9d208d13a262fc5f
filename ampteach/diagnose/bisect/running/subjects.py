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

from ampteach.diagnose.bisect.isolation.guard import guarded, refusal_by_kernel
from ampteach.diagnose.bisect.isolation.processes import in_child
from ampteach.diagnose.bisect.isolation.scratch import Scratch
from ampteach.diagnose.bisect.patching import loading
from ampteach.diagnose.bisect.running.failure import Failure, Misuse, of_exit_code, of_hang
from ampteach.diagnose.bisect.running.output import captured
from ampteach.diagnose.bisect.running.stack import StackReader
from ampteach.diagnose.bisect.running.trial import Allowance, Outcome, Trial, run_trial
from ampteach.diagnose.core.files import is_cell, is_installed
from ampteach.diagnose.program import run_program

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
        if outcome.failure and not outcome.refusal:
            outcome.refusal = refusal_by_kernel(outcome.output + outcome.failure.traceback)
        return outcome

    def _in_child(self, trial: Trial, allowance: Allowance, answer: Path) -> int:
        original, process = self.scratch.original, os.getpid()
        target = self.target
        if not self.is_module and os.path.isabs(target):  # so that it writes beside its copy
            copy = self.scratch.mirrored(Path(target).resolve())
            target = str(copy) if copy.exists() else target
        edit = partial(loading.edited_code, files=trial.files, original=original)
        call = partial(run_program, target, self.arguments, self.is_module, edit)
        reader = StackReader(original, self.is_own)
        with guarded(self.scratch, whole_process=True):
            outcome = run_trial(call, reader, trial, allowance, self.emulate_cuda)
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
        reader = StackReader(self.scratch.original, self.is_own)
        with (
            guarded(self.scratch, whole_process=False),
            loading.in_existing_functions(trial.files, self._functions if trial.files else ()),
            captured() as output,
        ):
            outcome = run_trial(self._call, reader, trial, allowance)
        outcome.output, outcome.refusal = output.getvalue(), self.scratch.refusal
        return outcome

    @cached_property
    def _functions(self) -> Iterable[FunctionType]:
        """Read once, after the first runs have imported all that the program needs."""
        return loading.all_functions()

    def _call(self) -> Failure | None:
        result = self.function()
        parts = result if isinstance(result, tuple | list) else ()
        if any(_is_false(part) for part in parts if not getattr(part, "ndim", 0)):
            kind = type(result).__name__
            raise Misuse(f"run returned a {kind} with False in it; return one bool")
        return Failure("returned False", "False", is_check=True) if _is_false(result) else None


def _is_false(value: Any) -> bool:
    is_array = str(getattr(value, "dtype", "")).endswith("bool")  # of torch or NumPy
    return not value.all() if is_array else value is False


Subject = Script | Function
