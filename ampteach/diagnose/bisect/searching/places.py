"""From the stacks that the surveys saw to the edits that are worth trying, the cheapest first.

A statement's cost is the 16-bit matmul work of all that it calls. Among equals the later one comes
first: an fp32 value stays fp32 as it flows on, so widening an earlier line often cures too, but
moves more work and points away from the fault. Statements that store weights come last.
"""

import ast
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cache

from ampteach.diagnose.bisect.patching.edits import (
    Block,
    Cast,
    Edit,
    Fp32Argument,
    Fp32Weights,
    Island,
    Kept,
)
from ampteach.diagnose.bisect.patching.source import (
    Sources,
    Span,
    Statement,
    has_one_result,
    operands_of,
    value_to_extract,
)
from ampteach.diagnose.bisect.running.meetings import Meeting
from ampteach.diagnose.bisect.running.stack import Frame, Stack
from ampteach.diagnose.bisect.running.survey import Survey

# A call under one of these may run never or many times, so it cannot move before its statement.
_CONDITIONAL = (ast.IfExp, ast.BoolOp, ast.Lambda, ast.GeneratorExp, ast.NamedExpr)
_LOOPS = (ast.ListComp, ast.SetComp, ast.DictComp)


@dataclass(frozen=True)
class Use:
    """16-bit work under a statement."""

    stack: Stack
    work: float
    span: Span  # the expression that the statement is executing
    inner: list[Statement]  # those that lie between it and the work
    outer: list[Statement]  # those that have called it, the nearest first

    @property
    def is_direct(self) -> bool:
        return not self.inner


class Places:
    def __init__(self, sources: Sources, suspects: set[Island]) -> None:
        self.sources, self._suspects = sources, suspects
        self._statement_at = cache(lambda file, line: sources[file].statement_at(line))
        self._uses: dict[Statement, list[Use]] = defaultdict(list)
        self._own: set[Statement] = set()
        self._stores_weights: set[Statement] = set()
        self._cast_tensors: dict[Kept, None] = {}
        self._conversions: dict[Edit, None] = {}
        self._default_dtypes: dict[Span, None] = {}
        self._lines: set[tuple[str, int]] = set()

    def add(self, survey: Survey) -> None:
        """A run that gets further than the others has new lines."""
        known = set(self._lines)
        for stack, work in survey.calls.items():
            lines = {frame.span[:2] for frame in stack.frames}
            if lines <= known:
                continue
            self._lines |= lines
            chain = list(frames := self._statements_of(stack))
            for depth, (statement, frame) in enumerate(frames.items()):
                use = Use(stack, work, frame.span, chain[:depth], chain[depth + 1 :])
                self._uses[statement].append(use)
                if frame.is_own:
                    self._own.add(statement)
                if stack in survey.stores_weights:
                    self._stores_weights.add(statement)
        casts = (edit for one in survey.conversions for edit in self.casts_for(one))
        self._conversions |= dict.fromkeys(edit for edit in casts if isinstance(edit, Cast))
        self._default_dtypes |= dict.fromkeys(survey.default_dtypes)
        self._cast_tensors |= dict.fromkeys(survey.cast_tensors)

    @property
    def computing_lines(self) -> int:
        return sum(self._computes(s) and not self.stores_weights(s) for s in self._uses)

    def is_own(self, statement: Statement) -> bool:
        return statement in self._own

    def stores_weights(self, statement: Statement) -> bool:
        return statement in self._stores_weights

    def cost(self, statement: Statement) -> float:
        return sum(use.work for use in self._uses[statement])

    def candidates(self) -> list[Edit]:
        """Of a library, only the lines that compute. The reader's also stand for what they call."""
        statements = [
            statement
            for statement in reversed(self._uses)
            if self.is_own(statement)
            or (self._is_in_reach(statement) and not self.stores_weights(statement))
        ]
        statements.sort(key=lambda s: (self.stores_weights(s), self.cost(s), not self._computes(s)))
        weights = [*self._dtype_arguments(), *self._whole_models()]
        return [*self._conversions, *map(Block, statements), *weights]

    def callers(self, statement: Statement) -> list[Edit]:
        """The reader's statements that have led to this one, the nearest first."""
        found = (s for use in self._uses[statement] for s in use.outer if self.is_own(s))
        return [Block(caller) for caller in sorted(dict.fromkeys(found), key=self.cost)]

    def stand_ins(self, statement: Statement) -> Iterator[list[Edit]]:
        """For a library's line, the edits of the reader's files that cover it, narrowest first."""
        uses = [use for use in self._uses[statement] if use.is_direct]
        yield self._islands([(use.stack.called, use.work) for use in uses])
        yield self._islands([(use.stack.enclosing, use.work) for use in uses])
        yield self.callers(statement)

    def parts(self, statement: Statement) -> list[Edit]:
        """Smaller edits that together do what a block around the reader's statement does."""
        if self.stores_weights(statement):
            return self._parts_of_cast(statement)
        uses = self._uses[statement]
        inner = {s for use in uses for s in use.inner}
        blocks = [e for e in self.candidates() if isinstance(e, Block) and e.place in inner]
        islands = self._islands([(use.stack.called, use.work) for use in uses if use.is_direct])
        return [*self._own_arithmetic(statement), *blocks, *islands]

    def with_cast_back(self, edit: Edit, dtype: str) -> Edit:
        if not isinstance(edit, Block) or self.stores_weights(edit.place):
            return edit
        possible = has_one_result(edit.place, self.sources[edit.place.file])
        return replace(edit, cast_back=dtype) if possible else edit

    def casts_for(self, meeting: Meeting) -> list[Edit]:
        """At the reader's call, or else a block around it."""
        span = meeting.stack.own_line
        if span and (call := self.sources[span.file].expression_at(span)):
            operands = operands_of(call)
            shift = meeting.positional - sum(isinstance(k, int) and k >= 0 for k in operands)
            keys = [key - shift if isinstance(key, int) else key for key in meeting.operands]
            if shift in (0, 1) and keys and all(key in operands for key in keys):
                return [Cast(span, key, meeting.dtype) for key in keys]
        return self.block_for(meeting)

    def block_for(self, meeting: Meeting) -> list[Edit]:
        own = [s for s, frame in self._statements_of(meeting.stack).items() if frame.is_own]
        return [*map(Block, own[:1])]

    def _statements_of(self, stack: Stack) -> dict[Statement, Frame]:
        """The innermost first. In a recursion each counts once."""
        found: dict[Statement, Frame] = {}
        for frame in stack.frames:
            if frame.is_statement and (statement := self._statement_at(*frame.span[:2])):
                found.setdefault(statement, frame)
        return found

    def _computes(self, statement: Statement) -> bool:
        return any(use.is_direct for use in self._uses[statement])

    def _is_in_reach(self, statement: Statement) -> bool:
        """No edit of the reader's covers a line that only a library's own threads run."""
        stacks = (use.stack for use in self._uses[statement] if use.is_direct)
        return any(not self._own or stack.own_line for stack in stacks)

    def _islands(self, modules: list[tuple[Island | None, float]]) -> list[Edit]:
        costs: dict[Island, float] = defaultdict(float)
        for island, work in modules:
            if island is not None:
                costs[island] += work
        return [*sorted(costs, key=lambda i: (i not in self._suspects, costs[i], -i.position))]

    def _dtype_arguments(self) -> list[Edit]:
        """A block cannot reach a library that loads its weights in other threads."""
        values = [
            self.sources[file].span_of(node.value)
            for file, first, _ in sorted(self._stores_weights & self._own)
            for node in ast.walk(self.sources[file].enclosing(first)[-1])
            if isinstance(node, ast.keyword) and node.arg in ("dtype", "torch_dtype")
        ]
        for span in self._default_dtypes:
            source = self.sources[span.file]
            values += map(source.span_of, getattr(source.expression_at(span), "args", []))
        return [*map(Fp32Argument, values)]

    def _whole_models(self) -> list[Edit]:
        """Only where the reader has no cast to leave out."""
        if not self._stores_weights or any(map(self._parts_of_cast, self._stores_weights)):
            return []
        stacks = (use.stack for uses in self._uses.values() for use in uses)
        islands = (stack.called or stack.enclosing for stack in stacks)
        return [*dict.fromkeys(Fp32Weights(island.place) for island in islands if island)]

    def _parts_of_cast(self, statement: Statement) -> list[Edit]:
        def is_rewritable(cast: Span, argument: int | str | None) -> bool:
            call = self.sources[cast.file].expression_at(cast)
            if not (isinstance(call, ast.Call) and isinstance(call.func, ast.Attribute)):
                return False
            names_dtype = call.func.attr == "to" and argument in operands_of(call)
            return names_dtype or call.func.attr in ("half", "bfloat16")

        costs: dict[str, float] = defaultdict(float)
        for use in (use for uses in self._uses.values() for use in uses if use.is_direct):
            if island := use.stack.called or use.stack.enclosing:
                costs[island.name] += use.work
        here = (kept for kept in self._cast_tensors if statement.holds(*kept.place[:2]))
        parts = [kept for kept in here if is_rewritable(kept.place, kept.argument)]
        return [*sorted(parts, key=lambda kept: (costs[kept.name], -kept.position))]

    def _own_arithmetic(self, statement: Statement) -> list[Edit]:
        """The statement without the models that it calls, if those calls can be taken out."""
        source, uses = self.sources[statement.file], self._uses[statement]
        inside = [use for use in uses if use.stack.called or not use.is_direct]
        spans = {use.span for use in inside if use.work}
        calls = set(filter(None, map(source.expression_at, spans)))
        node = source.enclosing(statement.first)[-1]
        if hasattr(node, "body") or value_to_extract(node) or all(use.work for use in uses):
            return []
        outermost = list(_unconditional(node, calls))
        if not outermost or getattr(node, "value", None) in outermost:
            return []
        return [Block(statement, tuple(map(source.span_of, outermost)))]


def _unconditional(node: ast.AST, calls: set[ast.Call | ast.BinOp]) -> Iterator[ast.expr]:
    for child in ast.iter_child_nodes(node):
        if isinstance(child, ast.Call) and child in calls:
            yield child
        elif not isinstance(child, _CONDITIONAL + _LOOPS):
            yield from _unconditional(child, calls)
