"""The ways in which a cure changes the reader's code. Each edit writes its text at its `place`."""

import ast
import json
from collections.abc import Iterable
from dataclasses import dataclass, field

from ampteach.diagnose.bisect.patching.editor import INDENT, Editor
from ampteach.diagnose.bisect.patching.handles import Handle, before_first_use
from ampteach.diagnose.bisect.patching.source import (
    Span,
    Statement,
    arguments_of,
    end_line,
    operands_of,
    value_to_extract,
)

MOST_ISLANDS_WITHOUT_A_LOOP = 3


@dataclass(frozen=True)
class Block:
    """`with in_fp32():` around a statement. The `hoisted` calls move before it, and stay 16-bit."""

    place: Statement
    hoisted: tuple[Span, ...] = ()
    cast_back: str | None = None  # the dtype, such as "float16", that its result then gets

    def write(self, editor: Editor) -> None:
        _, first, last = self.place
        value = value_to_extract(editor.source.enclosing(first)[-1])
        if value and end_line(value) == last:
            name, head = editor.new_name("value"), f"with {editor.fixes()}.in_fp32():"
            code = editor.source.code_of(value)
            code = f"({code})" if isinstance(value, ast.NamedExpr) else code
            editor.insert(first, [head, f"{INDENT}{name} = {code}"], like=first)
            editor.replace(value, name)
            return
        lines = []
        for call in filter(None, map(editor.source.expression_at, self.hoisted)):
            name = editor.new_name("output")
            lines.append(f"{name} = {editor.source.code_of(call)}")
            editor.replace(call, name)
        if self.cast_back:
            self._cast_result(editor)
        editor.indent(first, last)
        editor.insert(first, [*lines, f"with {editor.fixes()}.in_fp32():"], like=first)

    def _cast_result(self, editor: Editor) -> None:
        node = editor.source.enclosing(self.place.first)[-1]
        cast = f".to({editor.torch()}.{self.cast_back})"
        if isinstance(node, ast.Assign):
            name = editor.source.code_of(node.targets[0])
            editor.append(node, [f"{name} = {name}{cast}"])
        else:
            name = editor.new_name("result")
            editor.replace_keyword(node, "return", f"{name} =")
            editor.append(node, [f"return {name}{cast}"])


@dataclass(frozen=True)
class Island:
    """`fp32_island` on the module `name` of a model."""

    place: Handle
    name: str
    namesakes: int = field(default=0, compare=False)  # modules with the same last name, in all
    position: int = field(default=0, compare=False)  # in `named_modules()`

    @staticmethod
    def write_all(islands: list["Island"], editor: Editor) -> None:
        model, names = islands[0].place, names_of(islands)
        make, last_names = f"{editor.fixes()}.fp32_island", {n.rpartition(".")[2] for n in names}
        if len(names) <= MOST_ISLANDS_WITHOUT_A_LOOP:
            lines = [f"{make}({_submodule(model.code, name)})" for name in names]
        elif len(last_names) == 1 and len(names) == islands[0].namesakes:
            name, module = editor.new_name("name"), editor.new_name("module")
            lines = [
                f"for {name}, {module} in {model.code}.named_modules():",
                f'{INDENT}if {name}.split(".")[-1] == {_quoted(*last_names)}:',
                f"{INDENT * 2}{make}({module})",
            ]
        else:
            name = editor.new_name("name")
            lines = [f"for {name} in [", *(f"{INDENT}{_quoted(n)}," for n in names), "]:"]
            lines.append(f"{INDENT}{make}({model.code}.get_submodule({name}))")
        before_first_use(model, lines, editor)


@dataclass(frozen=True)
class Kept:
    """A model's cast, as `model.half()`, becomes `cast_except` and leaves out `name`."""

    place: Span  # of the cast
    name: str
    dtype: str  # such as "bfloat16"
    argument: int | str | None  # the dtype's position or keyword in `.to`
    position: int = field(default=0, compare=False)

    @staticmethod
    def write_all(kept: list["Kept"], editor: Editor) -> None:
        source, argument = editor.source, kept[0].argument
        call = source.expression_at(kept[0].place)
        assert isinstance(call, ast.Call) and isinstance(call.func, ast.Attribute)
        given = {key: source.code_of(node) for key, node in arguments_of(call).items()}
        dtype = f"{editor.torch()}.{kept[0].dtype}" if argument is None else given.pop(argument)
        model = source.code_of(call.func.value)
        if given:
            rest = (code if isinstance(k, int) else f"{k}={code}" for k, code in given.items())
            model = f"{model}.to({', '.join(rest)})"
        names = ", ".join(map(_quoted, names_of(kept)))
        editor.replace(call, f"{editor.fixes()}.cast_except({model}, {dtype}, keep=[{names}])")


@dataclass(frozen=True)
class Fp32Weights:
    """`model.float()`, for a model that a library has made 16-bit."""

    place: Handle

    def write(self, editor: Editor) -> None:
        before_first_use(self.place, [f"{self.place.code}.float()"], editor)


@dataclass(frozen=True)
class Fp32Argument:
    """`torch.float32` in the place of the dtype that a model is built or loaded with."""

    place: Span

    def write(self, editor: Editor) -> None:
        nodes = ast.walk(editor.source.enclosing(self.place.line)[-1])
        values = (node for node in nodes if isinstance(node, ast.expr))
        value = next(value for value in values if editor.source.span_of(value) == self.place)
        editor.replace(value, f"{editor.torch()}.float32")


@dataclass(frozen=True)
class NoWeightCache:
    place: Span  # of the call of autocast

    def write(self, editor: Editor) -> None:
        call = editor.source.expression_at(self.place)
        assert isinstance(call, ast.Call)
        kept = [keyword for keyword in call.keywords if keyword.arg != "cache_enabled"]
        given = [*map(editor.source.code_of, call.args), *map(ast.unparse, kept)]
        arguments = ", ".join([*given, "cache_enabled=False"])
        editor.replace(call, f"{editor.source.code_of(call.func)}({arguments})")


@dataclass(frozen=True)
class Cast:
    """An operand is cast where an fp32 value meets a 16-bit one."""

    place: Span  # of the call
    operand: int | str  # a key of `operands_of`
    dtype: str

    @staticmethod
    def write_all(casts: list["Cast"], editor: Editor) -> None:
        call = editor.source.expression_at(casts[0].place)
        assert call is not None
        for cast in casts:
            operand = operands_of(call)[cast.operand]
            simple = isinstance(operand, ast.Name | ast.Attribute | ast.Call | ast.Subscript)
            method = "float()" if cast.dtype == "float32" else f"to({editor.torch()}.{cast.dtype})"
            editor.surround(operand, *(("", f".{method}") if simple else ("(", f").{method}")))


Edit = Block | Island | Kept | Fp32Weights | Fp32Argument | NoWeightCache | Cast


def names_of(edits: Iterable[Edit]) -> list[str]:
    """Of the parts of a model that the edits keep in fp32, in the model's own order."""
    parts = [edit for edit in edits if isinstance(edit, Island | Kept)]
    return [part.name for part in sorted(parts, key=lambda part: part.position)]


def _quoted(name: str) -> str:
    return json.dumps(name)


def _submodule(model: str, name: str) -> str:
    if not name:
        return model
    plain = all(part.isidentifier() for part in name.split("."))
    return f"{model}.{name}" if plain else f"{model}.get_submodule({_quoted(name)})"
