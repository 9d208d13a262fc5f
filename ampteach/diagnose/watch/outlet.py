"""Where a report goes while the loop still runs: the terminal, a JSON file, and the other ranks.

Ranks on one machine meet in a folder, never in a collective, so none can keep another waiting.
"""

import os
import shutil
import sys
import tempfile
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import TextIO

from filelock import FileLock

from ampteach.diagnose.report import Report
from ampteach.outputs import is_stream, write_output


@dataclass
class Outlet:
    """It is pickled for the workers of `mp.spawn`."""

    echo: bool = False  # print each finding as it happens
    json: Path | None = None
    folder: Path | None = None  # holds the latest report of each process
    first_rank: int = 0  # of this machine; its JSON file is the merged one

    def publish(self, report: Report) -> list[Report]:
        """Bring the files up to date. Returns the latest report of every process."""
        keeps_file = self.json is not None and not is_stream(self.json)
        if self.folder is None:
            if keeps_file:
                self._write(report, report.rank)
            return [report]
        with FileLock(self.folder / "lock"):
            write_output(self.folder / f"{os.getpid()}.json", report.to_json())
            reports = [report, *self.others()]
            if keeps_file:
                self._write(Report.merge(reports), self.first_rank)
                if report.rank not in (None, self.first_rank):
                    self._write(report, report.rank)
        return reports

    def finish(self, report: Report) -> None:
        """A pipe or a device gets only the last report."""
        if self.json is not None and is_stream(self.json):
            write_output(self.json, report.to_json() + "\n")

    def others(self) -> list[Report]:
        files = sorted(self.folder.glob("[0-9]*.json")) if self.folder else []
        theirs = (file for file in files if file.stem != str(os.getpid()))
        return [Report.from_json(file.read_text("utf-8")) for file in theirs]

    def open_folder(self) -> None:
        self.folder = Path(tempfile.mkdtemp(prefix="ampteach-"))

    def remove_folder(self) -> None:
        if self.folder is not None:
            shutil.rmtree(self.folder, ignore_errors=True)
            self.folder = None

    def _write(self, report: Report, rank: int | None) -> None:
        if (path := self.json) is not None:
            own = path.with_stem(f"{path.stem}.rank{rank}") if rank else path
            write_output(own, report.to_json() + "\n")


def say(text: str, stream: TextIO) -> None:
    """Print, also if the script has closed the stream or its encoding lacks a character."""
    for other in (sys.stdout, sys.stderr):  # what the script has printed comes first
        with suppress(AttributeError, OSError, ValueError):
            other.flush()
    encoding = getattr(stream, "encoding", None) or "utf-8"
    line = f"{text}\n".encode(encoding, "backslashreplace")
    with suppress(OSError):  # nobody is reading
        try:
            stream.write(line.decode(encoding))
            stream.flush()
        except ValueError:
            os.write(1, line)
