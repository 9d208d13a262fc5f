"""What a loop does about a non-finite loss, as read from its source.

A loop that skips its last batch calls the same operators as one that gives up on that batch. So the
two differ only in the source: in where the first test for NaN after the model's call jumps to.
"""

import ast
import linecache
import re
from collections.abc import Iterable

_TEST_FOR_NAN = re.compile(r"is_?(?:nan|finite|inf)")
_SCOPES = (ast.Module, ast.FunctionDef, ast.For, ast.While)
_JUMPS = (ast.Break, ast.Return, ast.Continue)


def _scope_around(file: str, line: int) -> ast.AST | None:
    """The innermost loop or function, or else the whole file."""
    try:
        tree = ast.parse("".join(linecache.getlines(file)))
    except SyntaxError:  # the file has been edited since
        return None
    scopes = [node for node in ast.walk(tree) if isinstance(node, _SCOPES)]
    return [
        scope
        for scope in scopes
        if isinstance(scope, ast.Module) or scope.lineno <= line <= (scope.end_lineno or 0)
    ][-1]


def gives_up(lines: Iterable[tuple[str, int]]) -> bool | None:
    """None if it is not clear. `lines` are the stack of the model's call, the innermost first."""
    for file, line in lines:
        if (scope := _scope_around(file, line)) is None:
            return None
        tests = [node for node in ast.walk(scope) if isinstance(node, ast.If)]
        guards = [t for t in tests if t.lineno > line and _TEST_FOR_NAN.search(ast.unparse(t.test))]
        is_loop = isinstance(scope, ast.For | ast.While)
        if guards:
            guard = min(guards, key=lambda test: test.lineno)
            jumps = [node for node in ast.walk(guard) if isinstance(node, _JUMPS)]
            leaves = {not isinstance(jump, ast.Continue) for jump in jumps}
            return leaves.pop() if is_loop and len(leaves) == 1 else None
    return None
