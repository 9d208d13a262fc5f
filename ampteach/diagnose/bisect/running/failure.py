"""How a run ended, if it did not end well."""

import dis
import linecache
import re
import traceback
from typing import NamedTuple

from ampteach.diagnose.bisect.running.stack import StackReader, is_hidden
from ampteach.errors import UsageError

HANG, CUDA_ERROR = "hang", "CUDA error"
_ABOUT_DTYPES = re.compile(r"dtype|autocast", re.IGNORECASE)


class Misuse(UsageError):
    """The program cannot be judged as it is. This is no failure of the program's."""


class Failure(NamedTuple):
    text: str  # one line
    kind: str  # the name of an exception's class, or another word for what happened
    is_check: bool  # the program's own verdict on its result, and not a crash
    place: tuple[str, int] | None = None  # the innermost line outside torch
    traceback: str = ""

    def is_like(self, other: "Failure") -> bool:
        """Two checks of one run can be two symptoms of one fault."""
        return self.is_same(other) or (self.is_check and other.is_check)

    @property
    def is_typo(self) -> bool:
        """No rounding or overflow raises such an error."""
        return self.kind in ("AttributeError", "NameError", "ImportError", "ModuleNotFoundError")

    def is_same(self, other: "Failure") -> bool:
        return (self.kind, self.place) == (other.kind, other.place)


def of_exit_code(code: int) -> Failure | None:
    if code < 0:
        return Failure(f"killed by signal {-code}", "signal", is_check=False)
    return Failure(f"exit code {code}", "exit", is_check=True) if code else None


def of_hang(seconds: float) -> Failure:
    return Failure(f"still running after {seconds:.0f} s, and ended", HANG, is_check=False)


def of_error(error: BaseException, reader: StackReader) -> Failure | None:
    if isinstance(error, SystemExit):
        if isinstance(error.code, int | None):
            return of_exit_code(abs(error.code or 0))
        return Failure(f"exit: {_first_line(error.code)}", "exit", is_check=True)
    last, link = None, error.__traceback__
    while link is not None:
        last = last if is_hidden(link.tb_frame.f_code.co_filename) else link
        link = link.tb_next
    kind, message = type(error).__name__, _first_line(error)
    text, whole = f"{kind}: {message}".removesuffix(": "), traceback.format_exception(error)
    if message.startswith("CUDA error") and "out of memory" not in message:
        return Failure(text, CUDA_ERROR, False, None, "".join(whole))  # any later line may raise it
    if last is None:
        return Failure(text, kind, False, None, "".join(whole))
    code = last.tb_frame.f_code
    place = reader.original(code.co_filename), last.tb_lineno
    raises = dis.opname[code.co_code[last.tb_lasti]] == "RAISE_VARARGS"
    is_check = reader.is_own(place[0]) and (raises or isinstance(error, AssertionError))
    is_check &= "Memory" not in kind
    source = linecache.getline(*place).strip()
    is_check &= not _ABOUT_DTYPES.search(source.partition(",")[0])  # that is a demand for 16 bits
    text = text if message else f"{kind} at `{source}`"
    return Failure(text, kind, is_check, place, "".join(whole))


def _first_line(message: object) -> str:
    return next(iter(str(message).strip().splitlines()), "")
