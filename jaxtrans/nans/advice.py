"""Suggests the change to the user's own line that would mend a fault."""

import ast
import copy
import itertools
import linecache
from collections.abc import Iterator

from jaxtrans.ir import Span
from jaxtrans.ir.excerpts import expression_at

# Capitals match any expression, and a function matches under any module's name.
_STABLE_FORMS = {
    "log(1 + exp(X))": "jax.nn.softplus(X)",
    "log1p(exp(X))": "jax.nn.softplus(X)",
    "log(1 / (1 + exp(-X)))": "jax.nn.log_sigmoid(X)",
    "log(sigmoid(X))": "jax.nn.log_sigmoid(X)",
    "log(1 - sigmoid(X))": "jax.nn.log_sigmoid(-X)",
    "log(softmax(X))": "jax.nn.log_softmax(X)",
    "log(sum(exp(X)))": "jax.nn.logsumexp(X)",
    "log(sum(W * exp(X)))": "jax.nn.logsumexp(X, b=W)",
    "log(exp(X) @ W)": "jax.nn.logsumexp(X, axis=-1, b=W)",
    "log(exp(X) + exp(Y))": "jnp.logaddexp(X, Y)",
    "log(V * exp(X) + W * exp(Y))": "jnp.logaddexp(jnp.log(V) + X, jnp.log(W) + Y)",
    "log(cosh(X))": "jnp.logaddexp(X, -X) - jnp.log(2)",
    "Y / (1 + exp(-X))": "Y * jax.nn.sigmoid(X)",
    "exp(X) / (1 + exp(X))": "jax.nn.sigmoid(X)",
    "exp(X) / sum(exp(X))": "jax.nn.softmax(X, axis=None)",
    "(exp(X) - exp(-X)) / (exp(X) + exp(-X))": "jnp.tanh(X)",
    "norm(X) ** 2": "jnp.sum(X**2)",
    "sqrt(X) ** 2": "X",
}
_GENERAL = {
    "masked": "give the function a harmless operand wherever its value is discarded, with a second jnp.where",
    "overflow": "work with logarithms, as jax.nn.logsumexp, softplus and log_softmax do, or use a wider dtype",
    "singular": "keep the operand away from this point, for example by adding a small number",
    "domain": "keep the operand inside the domain, for example with jnp.clip",
    "input": "pass finite values, or replace the others first with jnp.nan_to_num",
}
# Operands at which a function and its slope are finite, if 1 is not one.
_HARMLESS = {**dict.fromkeys("arcsin arccos arctanh asin acos atanh".split(), 0.0), "arccosh": 2.0, "acosh": 2.0}


def advice(kind: str, fault: Span | None, mask: Span | None = None) -> str:
    """`mask` is the expression that discards the value of `fault`, if one does."""
    around = list(_expressions_around(fault)) if fault else []
    if around and kind == "masked" and mask and (text := _double_where(around, mask)):
        return text
    for node in around if kind in ("overflow", "singular") else ():
        for pattern, stable in _STABLE_FORMS.items():
            if (parts := _match(_parse(pattern), node, {})) is not None:
                return _instead_of(node, _Substitute(parts).visit(_parse(stable)))
    return f"In the source, {_GENERAL[kind]}"


def _instead_of(old: ast.expr, new: ast.expr) -> str:
    return f"In the source, replace {ast.unparse(old)} with\n    {ast.unparse(new)}"


def _parse(text: str) -> ast.expr:
    return ast.parse(text, mode="eval").body


def _expressions_around(span: Span) -> Iterator[ast.expr]:
    """The expression of `span`, and then each that holds it."""
    try:
        tree = ast.parse("".join(linecache.getlines(span.file)))
    except (SyntaxError, ValueError):
        return
    yield from reversed([node for node in ast.walk(tree) if isinstance(node, ast.expr) and _holds(node, span)])


def _holds(node: ast.expr, span: Span) -> bool:
    starts_before = (node.lineno, node.col_offset) <= (span.line, span.column or 0)
    return starts_before and (node.end_lineno or 0, node.end_col_offset or 0) >= (
        span.end_line or 0,
        span.end_column or 0,
    )


def _called(node: ast.expr) -> str | None:
    return getattr(node.func, "attr", getattr(node.func, "id", None)) if isinstance(node, ast.Call) else None


def _double_where(around: list[ast.expr], mask: Span) -> str | None:
    fault = around[0]
    harmless = _HARMLESS.get(_called(fault) or "", 1.0)
    form, condition = "jnp.where(unused, H, X)", None
    for inner, outer in itertools.pairwise(around):
        if isinstance(outer, ast.Call) and _called(outer) == "where" and inner in outer.args[1:]:
            form = "jnp.where(C, X, H)" if inner is outer.args[1] else "jnp.where(C, H, X)"
            condition = outer.args[0]
            break

    def guarded(operand: ast.expr) -> ast.expr:
        parts = {"C": condition or operand, "X": operand, "H": ast.Constant(harmless)}
        result: ast.expr = _Substitute(parts).visit(_parse(form))
        return result

    match mended := copy.deepcopy(fault):
        case ast.Call(args=[first, *rest]):
            mended.args = [guarded(first), *rest]
        case ast.BinOp(op=ast.Div()):
            mended.right = guarded(mended.right)
        case ast.BinOp(op=ast.Pow()):
            mended.left = guarded(mended.left)
        case _:
            return None
    note = f"\nwith `unused` true for the operands that {expression_at(mask)} leaves out"
    return _instead_of(fault, mended) + (note if condition is None else "")


def _match(pattern: ast.expr, node: ast.expr, parts: dict[str, ast.expr]) -> dict[str, ast.expr] | None:
    """`parts` and what the pattern's other capitals stand for."""
    options: list[list[tuple[ast.expr, ast.expr]]] = []
    match pattern, node:
        case ast.Name(name), _:
            return {name: node, **parts} if ast.dump(parts.get(name, node)) == ast.dump(node) else None
        case ast.Constant(number), ast.Constant(other):
            return parts if number == other else None
        case ast.UnaryOp(_, operand), ast.UnaryOp(ast.USub(), other_operand):
            options = [[(operand, other_operand)]]
        case ast.BinOp(left, op, right), ast.BinOp(first, other_op, second) if type(op) is type(other_op):
            swapped = [[(left, second), (right, first)]] if isinstance(op, ast.Add | ast.Mult) else []
            options = [[(left, first), (right, second)], *swapped]
        case ast.Call(_, [operand]), ast.Call(function, given, []) if _called(pattern) == _called(node):
            operands = given or [getattr(function, "value", function)]
            options = [[(operand, operands[0])]] if len(operands) == 1 else []
    for pairs in options:
        found: dict[str, ast.expr] | None = parts
        for pair in pairs:
            found = None if found is None else _match(*pair, found)
        if found is not None:
            return found
    return None


class _Substitute(ast.NodeTransformer):
    def __init__(self, parts: dict[str, ast.expr]) -> None:
        self._parts = parts

    def visit_Name(self, node: ast.Name) -> ast.expr:
        return self._parts.get(node.id, node)
