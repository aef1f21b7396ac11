"""Changes to the user's own line that might mend a fault. `advice` tries them."""

import ast
import copy
import itertools
import linecache
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from jaxtrans.ir import Span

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
    "log(1 + X)": "jnp.log1p(X)",
    "log(1 - X)": "jnp.log1p(-X)",
    "exp(X) - 1": "jnp.expm1(X)",
    "1 - exp(X)": "-jnp.expm1(X)",
    "1 - cos(X)": "2 * jnp.sin(X / 2) ** 2",
    "mean(X ** 2) - mean(X) ** 2": "jnp.var(X)",
}
# Operands at which a function and its slope are finite, if 1 is not one.
_HARMLESS = {**dict.fromkeys("arcsin arccos arctanh asin acos atanh".split(), 0.0), "arccosh": 2.0, "acosh": 2.0}


@dataclass(frozen=True)
class Edit:
    file: str
    old: ast.expr
    new: ast.expr

    def __str__(self) -> str:
        return f"In the source, replace {ast.unparse(self.old)} with\n    {ast.unparse(self.new)}"


def stable_forms(fault: Span) -> Iterator[Edit]:
    """For the expression and for each around it, the largest first."""
    for node in reversed(list(_expressions_around(fault))):
        for pattern, stable in _STABLE_FORMS.items():
            if (parts := _match(_parse(pattern), node, {})) is not None:
                yield Edit(fault.file, node, _Substitute(parts).visit(_parse(stable)))


def without_overlaps(edits: Sequence[Edit]) -> list[Edit]:
    """Of two that are inside each other, the earlier stays."""
    kept: list[Edit] = []
    for edit in edits:
        if not any(edit.file == other.file and _overlap(edit.old, other.old) for other in kept):
            kept.append(edit)
    return kept


def _overlap(first: ast.expr, second: ast.expr) -> bool:
    starts = [(node.lineno, node.col_offset) for node in (first, second)]
    return max(starts) < min((node.end_lineno or 0, node.end_col_offset or 0) for node in (first, second))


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


def double_where(span: Span) -> Edit | None:
    """Gives the expression a harmless operand wherever a `where` around it discards its value."""
    around = list(_expressions_around(span))
    for inner, outer in itertools.pairwise(around):
        if isinstance(outer, ast.Call) and _called(outer) == "where" and inner in outer.args[1:]:
            form = "jnp.where(C, X, H)" if inner is outer.args[1] else "jnp.where(C, H, X)"
            fault, condition = around[0], outer.args[0]
            break
    else:
        return None
    harmless = _HARMLESS.get(_called(fault) or "", 1.0)

    def guarded(operand: ast.expr) -> ast.expr:
        parts = {"C": condition, "X": operand, "H": ast.Constant(harmless)}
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
    return Edit(span.file, fault, mended)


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
