"""The autograd graph behind a loss, and the source of a custom backward in it."""

import dis
import inspect
from collections.abc import Iterable, Iterator
from typing import Any

from torch import Tensor

from ampteach.diagnose.core.sites import Site


def nodes_behind(losses: Iterable[Tensor]) -> Iterator[Any]:
    waiting = [loss.grad_fn for loss in losses if loss.grad_fn is not None]
    seen = set(waiting)
    while waiting:
        yield (node := waiting.pop())
        following = {after for after, _ in node.next_functions if after is not None} - seen
        seen |= following
        waiting += following


def return_of(backward: Any) -> Site:
    """The last `return` of a custom backward."""
    code = inspect.unwrap(backward).__code__
    returns = (i.positions for i in dis.get_instructions(code) if i.opname.startswith("RETURN_"))
    lines = [position.lineno for position in returns if position and position.lineno]
    return Site(code.co_filename, max(lines, default=code.co_firstlineno))
