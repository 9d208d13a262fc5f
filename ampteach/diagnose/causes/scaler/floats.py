"""Whether a Python number that an operator is given may have been computed from the loss scale.

`get_scale()` and `.item()` return plain floats, which cannot be marked. So a number counts as free
of the scale only on evidence: it is written in the calling line; it is an integer; or the line
used the same number on the step before, either before any such float had left torch or under
another scale. A float that is only compared, printed or logged has not left.
"""

import ast
import dis
import functools
import linecache
import math
import re
from collections.abc import Collection
from types import CodeType

from ampteach.diagnose.core.files import parsed
from ampteach.diagnose.core.sites import Site, callers

SCALE_READERS = ("get_scale", "state_dict", "stop_if_scale_collapsed")
TENSOR_READERS = ("item", "float")
_CONVERTERS = {"float", "int", "round", "log2", "dict"}
_SINKS = {"print", "format", "log", "info", "debug", "warning", "add_scalar", "set_postfix", "save"}
_PASSES_ON = (ast.Dict, ast.List, ast.Tuple, ast.keyword, ast.IfExp, ast.Subscript)
_ENDS = (ast.Compare, ast.FormattedValue, ast.Expr)
_Scales = Collection[float]


class Floats:
    def __init__(self) -> None:
        self.scale_is_out = False  # the loop may compute with the scale as a float
        self.size_is_out = False  # or with a float that it has taken from a scaled gradient
        self._integers_too = False  # it rounds the scale to an integer
        self._free: dict[object, bool] = {}  # by line and number: whether it is known to be free
        self._first_scales: dict[object, _Scales] = {}
        self._before: tuple[dict[object, bool], dict[object, _Scales]] = {}, {}

    def see_scale_read(self, site: Site, readers: tuple[str, ...]) -> None:
        """`readers`: the names of the calls through which that line may have read it."""
        file, line = site.library or site[:2]
        if not _only_reports(file, line, readers):
            self.scale_is_out = True
            source = linecache.getline(file or "", line or 0)
            self._integers_too |= bool(re.search(r"\b(int|round)\(", source))

    def next_step(self) -> None:
        if self._free:
            self._before, self._free, self._first_scales = (self._free, self._first_scales), {}, {}

    def exponent(self, number: float, site: Site, scales: _Scales, strict: bool) -> int | None:
        """None if it cannot be told. Unless `strict`, only the scale itself is in doubt."""
        size = abs(number)
        equal = [
            e for s in scales for e in (1, -1) if s > 1 and math.isclose(size, s**e, rel_tol=1e-6)
        ]
        if not (equal or strict) or size in (0, math.inf):
            return 0
        whole = isinstance(number, int) and not self._integers_too
        free = whole or _is_written(size, site) or self._recurs(size, site, scales)
        if equal:  # where it does not come from the scaler, it is a count or a copy of the scale
            return equal[0] if self.scale_is_out and not free else None
        return 0 if free else None

    def _recurs(self, size: float, site: Site, scales: _Scales) -> bool:
        key, (was_free, first_scales) = (site.file, site.line, size), self._before
        first = self._first_scales[key] = first_scales.get(key, scales)
        proved = was_free.get(key, False) or set(first).isdisjoint(scales)
        self._free.setdefault(key, proved or not (self.scale_is_out or self.size_is_out))
        return proved


def _is_written(size: float, site: Site) -> bool:
    """Whether it stands in one of the running expressions, from the operator out to `site`."""
    for frame in callers():
        code = frame.f_code
        if not frame.f_globals.get("__name__", "").startswith("ampteach.diagnose."):
            if size in _literals(code, frame.f_lasti):
                return True
            if (code.co_filename, frame.f_lineno) == site[:2]:
                break
    return False


@functools.lru_cache(maxsize=1024)
def _literals(code: CodeType, offset: int) -> frozenset[float]:
    first, last, *_ = list(code.co_positions())[offset // 2]
    return frozenset(
        abs(step.argval)
        for step in dis.get_instructions(code)
        if step.opname in ("LOAD_CONST", "LOAD_SMALL_INT") and type(step.argval) in (int, float)
        if first and last and step.positions and first <= (step.positions.lineno or 0) <= last
    )


@functools.lru_cache(maxsize=256)
def _only_reports(file: str | None, line: int | None, readers: tuple[str, ...]) -> bool:
    """Whether what this line reads ends in comparisons and logs alone. False without its source."""
    if (tree := parsed(file)) is None:
        return False
    parents = {child: node for node in ast.walk(tree) for child in ast.iter_child_nodes(node)}
    followed: set[ast.AST] = set()

    def ends(node: ast.AST) -> bool:
        if node in followed:
            return True
        followed.add(node)
        parent = parents[node]
        if isinstance(parent, ast.Call):
            return _called(parent) in _SINKS or (_called(parent) in _CONVERTERS and ends(parent))
        if isinstance(parent, ast.Assign):
            scope: ast.AST = parent
            while not isinstance(scope, ast.FunctionDef | ast.Module):
                scope = parents[scope]
            names = [getattr(target, "id", None) for target in parent.targets]
            shared = any(isinstance(n, ast.Global | ast.Nonlocal) for n in ast.walk(scope))
            uses = [n for n in ast.walk(scope) if isinstance(n, ast.Name) and n.id in names]
            loads = [n for n in uses if isinstance(n.ctx, ast.Load)]
            return all(names) and bool(loads) and not shared and all(map(ends, loads))
        return isinstance(parent, _ENDS) or (isinstance(parent, _PASSES_ON) and ends(parent))

    calls = [n for n in parents if isinstance(n, ast.Call) and _called(n) in readers]
    here = [call for call in calls if call.lineno <= (line or 0) <= (call.end_lineno or 0)]
    return bool(here) and all(map(ends, here))


def _called(call: ast.Call) -> str:
    return getattr(call.func, "attr", None) or getattr(call.func, "id", "")
