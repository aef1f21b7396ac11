"""Linear algebra, and the layers and activations that PyTorch has as one call."""

import math
from collections.abc import Callable, Sequence
from typing import Any

from jaxtrans.dialect import Expr, Printer, Rule, call, method
from jaxtrans.ir import Builder, Constant, Op, Value
from jaxtrans.ir import attrs as a

# By JAX's name. torch.relu would keep -0.0. Above its threshold, softplus is x even in float64.
_CALLS = {
    "jax.nn.relu": "F.threshold({0}, 0, 0)",
    "jax.nn.silu": "F.silu({0})",
    "jax.nn.softplus": "F.softplus({0}, threshold=40)",
    "jax.nn.softmax": "torch.softmax({0}, dim={axis})",
    "jax.nn.log_softmax": "torch.log_softmax({0}, dim={axis})",
    "jax.numpy.logaddexp": "torch.logaddexp({0}, {1})",
    "jax.numpy.linalg.inv": "torch.linalg.inv_ex({0}).inverse",
    "jax.numpy.linalg.solve": "_solve({0}, {1})",
}
IDIOMS = frozenset(_CALLS)
_CALLS |= {"gelu": 'F.gelu({0}, approximate="tanh")', "layer_norm": "F.layer_norm({0}, {shape}, {1}, {2}, eps={eps})"}

# JAX writes these out. A word stands for one value wherever it recurs, and `last` is a reduction over the last axis.
_EXP = ("exp", ("sub", "x", ("last", "reduce_max", "x")))
_TANH = ("tanh", ("mul", math.sqrt(2 / math.pi), ("add", "x", ("mul", 0.044715, ("cube", "x")))))
_MEAN = ("div", ("last", "reduce_sum", "x"), "count")
_VARIANCE = ("max", 0.0, ("sub", ("div", ("last", "reduce_sum", ("square", "x")), "count"), ("square", _MEAN)))
_GAIN = ("mul", ("rsqrt", ("add", _VARIANCE, "eps")), "scale")
_PATTERNS = {
    "jax.nn.softmax": ("div", _EXP, ("last", "reduce_sum", _EXP)),
    "gelu": ("mul", "x", ("mul", 0.5, ("add", 1.0, _TANH))),
    "layer_norm": ("add", ("mul", ("sub", "x", _MEAN), _GAIN), "bias"),
}


def _matches(b: Builder, pattern: Any, value: Value, found: dict[str, Any]) -> bool:
    if isinstance(pattern, str):
        first = found.setdefault(pattern, value)
        return first is value or (isinstance(first, Constant) and _matches(b, first.array.tolist(), value, found))
    if not isinstance(pattern, tuple):
        return isinstance(value, Constant) and not value.shape and bool(value.array == value.dtype.numpy.type(pattern))
    name, *operands = pattern
    # A reduction gets its axis back, and a shift that cancels is not differentiated.
    while (op := b.match(value, "reshape", "stop_gradient")) and (
        value.shape == (*op.inputs[0].shape, 1) if op.name == "reshape" else operands[0] == "reduce_max"
    ):
        value = op.inputs[0]
    if name == "last":
        op = b.match(value, operands.pop(0))
        op = op if op and op.attrs.axes == (len(value.shape),) else None
    elif name == "cube":
        op = op if (op := b.match(value, "integer_pow")) and op.attrs.exponent == 3 else None
    else:
        op = b.match(value, name)
    return op is not None and all(_matches(b, part, x, found) for part, x in zip(operands, op.inputs))


def recognize(b: Builder, op: Op[Any]) -> Sequence[Value] | None:
    """The rule for `rewrite` that makes one `library` op of a pattern."""
    for path, (name, *operands) in _PATTERNS.items():
        found: dict[str, Any] = {}
        if op.name != name or op.output.dtype.name not in ("float32", "float64"):
            continue
        if (
            not all(_matches(b, part, x, found) for part, x in zip(operands, op.inputs))
            or found["x"].type != op.output.type
        ):
            continue
        inputs, keywords, shape = [found["x"]], dict[str, object](), op.output.shape[-1:]
        if path == "layer_norm":
            inputs += found["scale"], found["bias"]
            has_numbers = (
                _matches(b, shape[0], found["count"], {})
                and isinstance(found["eps"], Constant)
                and not found["eps"].shape
            )
            if not has_numbers or any(x.shape != shape for x in inputs[1:]):
                continue
            keywords = {"shape": shape, "eps": float(str(found["eps"].array))}
        return [b.op("library", inputs, op.output.type, a.Library(path, tuple(keywords.items())))]
    return None


def _library(p: Printer, op: Op[a.Library]) -> Expr:
    dtype = op.output.dtype
    inputs = [p.expr(x) if x.dtype is dtype else method(p.expr(x), "to", p.dtype(dtype)) for x in op.inputs]
    if op.attrs.path.endswith("solve") and len(op.inputs[0].shape) == 2:
        return Expr(f"{p.library('linalg.solve_ex', *inputs)}.result")
    return Expr(_CALLS[op.attrs.path].format(*inputs, **{"axis": -1, **dict(op.attrs.keywords)}))


def _triangular_solve(p: Printer, op: Op[a.TriangularSolve]) -> Expr:
    (matrix, right), solve = p.exprs_of(op.inputs), op.attrs
    matrix = Expr(matrix.atom + (".conj()" if solve.conjugate_a else "") + (".mT" if solve.transpose_a else ""))
    options = {"left": None if solve.left_side else "False", "unitriangular": "True" if solve.unit_diagonal else None}
    return p.library("linalg.solve_triangular", matrix, right, upper=repr(solve.lower == solve.transpose_a), **options)


def _svd(p: Printer, op: Op[a.Svd]) -> Expr:
    x = p.expr(op.inputs[0])
    return call("_svd", x, full_matrices=repr(op.attrs.full_matrices)) if op.attrs.compute_uv else call("_svdvals", x)


RULES: dict[str, Rule] = {
    "library": _library,
    "cholesky": lambda p, op: call("_cholesky", p.expr(op.inputs[0])),
    "lu": lambda p, op: call("_lu", p.expr(op.inputs[0])),
    "eigh": lambda p, op: call("_eigh", p.expr(op.inputs[0]), '"L"' if op.attrs.lower else '"U"'),
    "qr": lambda p, op: p.library(
        "linalg.qr", p.expr(op.inputs[0]), mode='"complete"' if op.attrs.full_matrices else None
    ),
    "svd": _svd,
    "triangular_solve": _triangular_solve,
}

CONDITIONS: dict[str, Callable[[Op[Any]], bool]] = {
    "qr": lambda op: not op.attrs.pivoting,
    "fft": lambda op: 0 not in op.inputs[0].shape + op.attrs.lengths,
}
