"""What a function prints or logs during a run, which the reader need not see twenty times."""

import io
import logging
import sys
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stderr, redirect_stdout
from typing import Any, TextIO


class _Diverted:
    """A logger may keep it after the run. It then acts as the stream that it has replaced."""

    def __init__(self, stream: TextIO, kept: io.StringIO) -> None:
        self.stream, self.kept = stream, kept

    def write(self, text: str) -> int:
        return (sys.stdout.kept if isinstance(sys.stdout, _Diverted) else self.stream).write(text)

    def __getattr__(self, name: str) -> Any:
        return getattr(self.stream, name)


@contextmanager
def captured() -> Iterator[io.StringIO]:
    kept = io.StringIO()
    out, err = _Diverted(sys.stdout, kept), _Diverted(sys.stderr, kept)
    for handler in _stream_handlers():
        if handler.stream in (sys.stdout, sys.stderr, sys.__stdout__, sys.__stderr__):
            handler.setStream(_Diverted(handler.stream, kept))
    try:
        with redirect_stdout(out), redirect_stderr(err):
            yield kept
    finally:
        for handler in _stream_handlers():
            if isinstance(handler.stream, _Diverted):
                handler.setStream(handler.stream.stream)


def _stream_handlers() -> list["logging.StreamHandler[Any]"]:
    loggers = [logging.root, *logging.root.manager.loggerDict.values()]
    handlers = (handler for logger in loggers for handler in getattr(logger, "handlers", ()))
    return [h for h in handlers if isinstance(h, logging.StreamHandler) and "stream" in vars(h)]
