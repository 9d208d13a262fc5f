"""Mutants of a function or class: copies of its source with one small mechanical change each."""

import ast
import copy
from collections import Counter

_OPERATORS = {
    ast.Add: (ast.Sub,),
    ast.Sub: (ast.Add,),
    ast.Mult: (ast.Div, ast.Add),
    ast.Div: (ast.Mult, ast.FloorDiv),
    ast.Pow: (ast.Mult,),
    ast.MatMult: (ast.Mult,),
    ast.BitOr: (ast.BitAnd,),
    ast.Eq: (ast.NotEq, ast.Gt),
    ast.NotEq: (ast.Eq, ast.GtE),
    ast.Lt: (ast.LtE, ast.Gt, ast.NotEq),
}
_NAMES = {
    "all": ("any",),
    "any": ("all",),
    "max": ("min", "mean", "sum", "norm"),
    "amax": ("amin", "mean", "sum"),
    "min": ("max",),
    "sum": ("mean", "max"),
    "mean": ("sum", "amax"),
    "norm": ("sum", "max"),
    "floor": ("ceil", "trunc"),
    "sqrt": ("rsqrt", "square"),
    "rsqrt": ("sqrt", "reciprocal"),
    "square": ("abs",),
    "abs": ("relu", "square"),
    "relu": ("abs",),
    "cos": ("sin",),
    "log2": ("log",),
    "softmax": ("log_softmax",),
    "log_softmax": ("softmax",),
    "isinf": ("isnan",),
    "clone": ("detach",),
    "div_": ("mul_", "div"),
    "copy_": ("add_",),
    "train": ("eval",),
    "eval": ("train",),
    "modules": ("children",),
    "buffers": ("parameters",),
    "reset_running_stats": ("reset_parameters",),
    "clip_grad_norm_": ("clip_grad_value_",),
    "float": ("half", "bfloat16"),
    "float16": ("bfloat16",),
    "bfloat16": ("float16",),
    "float8_e4m3fn": ("float8_e5m2",),
}
_STRINGS = {"sum": "mean"}
# What an ignored argument becomes, by its annotation. A number keeps its value of the first call.
_FIRST = "{0} = globals().setdefault('first_{0}', {0})"
_IGNORED = dict.fromkeys(("int", "float", "torch.dtype"), _FIRST) | dict.fromkeys(
    ("Tensor", "torch.Tensor"), "{0} = torch.ones_like({0})"
)


def _changed(node, **fields):
    node = copy.copy(node)
    vars(node).update(fields)
    return node


def _expression(text, node):
    return ast.parse(text.format(f"({ast.unparse(node)})"), mode="eval").body


def _is_negative_number(node):
    return isinstance(node, ast.UnaryOp) and isinstance(node.operand, ast.Constant)


def _constants(value):
    if isinstance(value, bool):
        return [not value]
    if isinstance(value, int):
        # One more or less means little in a large number, such as a format's limit.
        return [value + 1, value - 1] if abs(value) <= 100 else [2 * value, value // 2]
    if isinstance(value, float):
        return [2 * value, value / 2, 0.0]
    if value is None:
        return [0.1, 1]
    return [_STRINGS[value]] if value in _STRINGS else []


def _calls(node):
    if isinstance(node.func, ast.Attribute):
        yield node.func.value
        if node.func.attr == "isfinite":
            for test in ("isnan", "isinf"):
                yield _expression(f"~{{}}.{test}()", node.func.value)
    yield from node.args[:1]
    if node.args:
        yield _changed(node, args=node.args[:-1])
    for keyword in node.keywords:
        yield _changed(node, keywords=[k for k in node.keywords if k is not keyword])


def _replacements(node):
    match node:
        case ast.Constant():
            yield from map(ast.Constant, _constants(node.value))
        case ast.UnaryOp() if _is_negative_number(node):
            yield from map(ast.Constant, _constants(ast.literal_eval(node)))
        case ast.UnaryOp():
            yield node.operand
        case ast.BinOp():
            yield from (node.left, node.right)
            yield from (_changed(node, op=op()) for op in _OPERATORS.get(type(node.op), ()))
        case ast.Compare():
            yield from (_changed(node, ops=[op()]) for op in _OPERATORS[type(node.ops[0])])
        case ast.IfExp():
            yield from (node.body, node.orelse)
        case ast.Call():
            yield from _calls(node)
        case ast.Subscript():
            yield node.value
        case ast.Attribute():
            yield from (_changed(node, attr=name) for name in _NAMES.get(node.attr, ()))
        case ast.Name():
            yield from (_changed(node, id=name) for name in _NAMES.get(node.id, ()))
        case ast.If():
            yield from (_changed(node, test=ast.Constant(value)) for value in (True, False))
        case ast.With():
            yield ast.If(ast.Constant(True), node.body, [])
        case ast.For() | ast.comprehension():
            for part in ("list({})[1:]", "list({})[:-1]"):
                yield _changed(node, iter=_expression(part, node.iter))
        case ast.AugAssign():
            yield from (_changed(node, op=op()) for op in _OPERATORS[type(node.op)])
    if isinstance(node, ast.Expr | ast.Assign | ast.AugAssign | ast.Return):
        yield ast.Pass()


def _places(node):
    """Each node below this one, with its parent and a function that puts another in its place."""
    for name, value in ast.iter_fields(node):
        if name in ("annotation", "returns"):
            continue
        holder = value if isinstance(value, list) else vars(node)
        for key, child in enumerate(value) if isinstance(value, list) else [(name, value)]:
            if isinstance(child, ast.AST):
                yield node, child, lambda new, h=holder, k=key: h.__setitem__(k, new)
                if not _is_negative_number(child):
                    yield from _places(child)


def _head(node):
    return ast.unparse(node).strip().partition("\n")[0]


def _mutations(tree):
    """Changes `tree`, yields a name for the change, and undoes it."""
    for parent, node, put in list(_places(tree)):
        shown_in_parent = isinstance(node, ast.Constant) or _is_negative_number(node)
        old = _head(parent if shown_in_parent else node)
        for new in list(_replacements(node)):
            put(new)
            yield f"{old} -> {_head(parent if shown_in_parent else new)}"
            put(node)
    for function in [node for node in ast.walk(tree) if isinstance(node, ast.FunctionDef)]:
        for argument in function.args.args:
            if line := _IGNORED.get(argument.annotation and ast.unparse(argument.annotation)):
                function.body.insert(0, ast.parse(line.format(argument.arg)).body[0])
                yield f"ignore {argument.arg}"
                del function.body[0]


def mutants(source):
    """The mutants' sources, by names such as `x.abs() -> x`. A name that recurs gets a number."""
    tree, found, counts = ast.parse(source), {}, Counter()
    original = ast.unparse(tree)
    for name in _mutations(tree):
        mutant = ast.unparse(tree)
        if mutant != original and mutant not in found.values():
            counts[name] += 1
            found[name if counts[name] == 1 else f"{name} #{counts[name]}"] = mutant
    # Annotations may name what the lesson does not import.
    return {name: f"from __future__ import annotations\n{text}" for name, text in found.items()}
