"""How a change reaches all of a program: its threads, its backward passes, and torch's classes."""

import functools
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any
from unittest import mock

from torch.overrides import TorchFunctionMode

from ampteach.diagnose.experiment import _torch_private as private


class Mode(TorchFunctionMode):
    """A thread may outlive the experiment, so a mode must pass calls on once `is_on` is False."""

    is_on = True


def wrapped(owner: object, name: str, around: Callable[..., Any]) -> AbstractContextManager[Any]:
    """For the length of the block, `around` is called with the original, and then the arguments."""
    original = getattr(owner, name)

    @functools.wraps(original)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        return around(original, *args, **kwargs)

    return mock.patch.object(owner, name, wrapper)


@contextmanager
def everywhere(modes: Sequence[Mode]) -> Iterator[None]:
    """Enter `modes` here, in new threads, and in backward, on the way to which torch leaves them.

    The first mode sees what the later ones have made of a call.
    """

    @contextmanager
    def entered() -> Iterator[None]:
        with ExitStack() as stack:
            for mode in modes:
                stack.enter_context(mode)
            yield

    def backward(run: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        with entered():
            return run(*args, **kwargs)

    def start(stock: Callable[..., None], thread: Any) -> None:
        thread.run = entered()(thread.run)
        stock(thread)

    try:
        with (
            wrapped(*private.BACKWARD_PASS, backward),
            wrapped(threading.Thread, "start", start),
            entered(),
        ):
            yield
    finally:
        for mode in modes:
            mode.is_on = False
