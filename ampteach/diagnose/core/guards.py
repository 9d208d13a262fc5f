"""What a loop does about a non-finite loss or gradient, as read from its source.

A loop that skips its last batch calls the same operators as one that gives up on that batch. So the
two differ only in the source: in where the next test for NaN jumps to.
"""

import ast
import re
from collections.abc import Iterable

from ampteach.diagnose.core.files import parsed

_TEST_FOR_NAN = re.compile(r"is_?(?:nan|finite|inf)|\b(\w+) != \1$")
_EXIT = re.compile(r"(sys\.)?exit\(.*")
_TRAINING = re.compile(r"\.(backward|step)\(")
_SCOPES = (ast.Module, ast.FunctionDef, ast.For, ast.While)


def _scope_around(file: str, line: int) -> ast.AST | None:
    """The innermost loop or function, or else the whole file."""
    if (tree := parsed(file)) is None:
        return None
    scopes = [node for node in ast.walk(tree) if isinstance(node, _SCOPES)]
    return [
        scope
        for scope in scopes
        if isinstance(scope, ast.Module) or scope.lineno <= line <= (scope.end_lineno or 0)
    ][-1]


def _leaves(node: ast.AST) -> bool:
    exits = isinstance(node, ast.Expr) and _EXIT.fullmatch(ast.unparse(node))
    return bool(exits) or isinstance(node, ast.Break | ast.Return)


def _ends_the_loop(guard: ast.If) -> bool | None:
    parts = list(ast.walk(guard))
    continues = any(isinstance(part, ast.Continue) for part in parts)
    if any(map(_leaves, parts)):
        always = any(map(_leaves, [*guard.body, *guard.orelse]))
        return True if always and not continues else None
    if continues or (_TRAINING.search(ast.unparse(guard)) and not guard.orelse):
        return False
    return None


def gives_up(lines: Iterable[tuple[str, int]]) -> bool | None:
    """None if it is not clear. `lines` are the stack of the last pass, the innermost first."""
    for file, line in lines:
        if (scope := _scope_around(file, line)) is None:
            return None
        tests = [node for node in ast.walk(scope) if isinstance(node, ast.If)]
        guards = [t for t in tests if t.lineno > line and _TEST_FOR_NAN.search(ast.unparse(t.test))]
        if guards:
            guard = min(guards, key=lambda test: test.lineno)
            return _ends_the_loop(guard) if isinstance(scope, ast.For | ast.While) else None
    return None
