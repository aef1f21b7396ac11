"""Small programs that between them reach the core ops, at the values where languages differ from JAX."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax


@dataclass(frozen=True)
class Case:
    """A function returns a dict where it can, so that a report names the op that is wrong."""

    name: str
    function: Callable[..., Any]
    arguments: tuple[Any, ...]
    needs: str | None = None
    shapes: str | None = None
    """The symbolic shape of every argument."""

    def types(self) -> list[Any]:
        """What is transpiled, so that no value can end up in the source."""
        types = jax.eval_shape(lambda *x: list(x), *self.arguments)
        return list(jax.export.symbolic_args_specs(types, self.shapes) if self.shapes else types)


def normal(*shape: int, seed: int = 0) -> Any:
    return np.random.default_rng(seed).normal(size=shape).astype(np.float32)


def _pairs(values: Any) -> tuple[Any, Any]:
    return np.repeat(values, len(values)), np.tile(values, len(values))


def _floats(dtype: Any) -> Any:
    return np.array([0.0, -0.0, 0.3, 0.5, -0.5, 1, -1, 1.5, 2.5, -2.75, 7, np.inf, -np.inf, np.nan]).astype(dtype)


def _integers(dtype: Any) -> Any:
    limits = np.iinfo(dtype)
    values = [0, 1, 2, 7, limits.bits - 1, limits.bits, limits.max // 3, limits.max, limits.min]
    return np.array([*values, -1, -7] if limits.min < 0 else values, dtype)


def _each(names: str, *operands: Any) -> dict[str, Any]:
    return {name: getattr(lax, name)(*operands) for name in names.split()}


def _arithmetic(x: Any, y: Any) -> dict[str, Any]:
    results = _each("add sub mul div rem min max eq ne lt le gt ge", x, y) | _each("neg sign", x)
    return results | {"where": jnp.where(x < y, x, y), "clip": jnp.clip(x, 1, y), "cube": x**3, "abs": jnp.abs(x)}


def _float_arithmetic(x: Any, y: Any) -> dict[str, Any]:
    rounded = {"round_even": jnp.round(x), "sign_of_zero": 1 / -x}
    return _arithmetic(x, y) | _each("pow atan2", x, y) | _each("floor ceil round is_finite", x) | rounded


def _integer_arithmetic(x: Any, y: Any) -> dict[str, Any]:
    bits = _each("bitwise_and bitwise_or bitwise_xor shift_left shift_right_logical shift_right_arithmetic", x, y)
    return _arithmetic(x, y) | bits | _each("bitwise_not clz population_count", x)


def _elementary(x: Any) -> dict[str, Any]:
    names = "sqrt rsqrt cbrt exp exp2 expm1 log log1p logistic sin cos tan asin acos atan sinh cosh tanh asinh acosh"
    return _each(f"{names} atanh erf erfc", x)


def _logic(p: Any, q: Any) -> dict[str, Any]:
    reduced = {"any": p.any(), "all": p.all(), "count": p.sum(), "not": ~p}
    return _each("bitwise_and bitwise_or bitwise_xor eq ne lt ge min max", p, q) | reduced


def _conversions(*arrays: Any) -> dict[str, Any]:
    results = {f"{x.dtype} to {y.dtype}": x.astype(y.dtype) for x in arrays for y in arrays}
    return results | {"bitcast": lax.bitcast_convert_type(arrays[0][:5], jnp.uint8)}


def _shapes(x: Any) -> dict[str, Any]:
    return {
        "transpose": x.transpose(2, 0, 1).reshape(4, 6),
        "slice": x[1:, ::2, ::-1],
        "pad": lax.pad(x, x[0, 0, 0], [(1, 0, 0), (-1, 2, 1), (0, 0, 0)]),
        "concatenate": jnp.concatenate([x, x[:, :1]], 1),
        "broadcast": x[:, :1] + jnp.arange(3)[:, None],
        "empty": x[:0],
        "same": x,
    }


def _indexing(x: Any, rows: Any) -> dict[str, Any]:
    return {
        "take": x[rows],
        "fill": x.at[rows].get(mode="fill"),
        "add": x.at[rows].add(1.0),
        "set": x.at[rows[:2], 1].set(0.0),
        "dynamic_slice": lax.dynamic_slice(x, (rows[3], rows[0]), (2, 2)),
        "update_slice": lax.dynamic_update_slice(x, jnp.ones((2, 2)), (rows[1], rows[3])),
    }


def _reductions(x: Any) -> dict[str, Any]:
    names = ("sum", "prod", "max", "min", "argmax", "argmin", "cumsum", "cumprod", "sort", "argsort")
    return {name: getattr(jnp, name)(x, axis=1) for name in names} | {"of_nothing": x[:0].sum(0)}


def _control_flow(x: Any, count: Any) -> dict[str, Any]:
    branches = [jnp.sin, jnp.cos, jnp.negative]
    return {
        "cond": lax.cond(x[0] > 0, jnp.exp, jnp.abs, x),
        "switch": lax.switch(count, branches, x),
        "while": lax.while_loop(lambda y: y @ y < 100, lambda y: 2 * y[::-1], x),
        "swap": lax.fori_loop(0, count, lambda i, pair: (pair[1], pair[0] + i), (x, -x)),
        "never": lax.fori_loop(count, 0, lambda _, y: y + 1, x),
        "scan": lax.scan(lambda total, y: (total + y, total), 0.0, x, reverse=True),
    }


def _shared_function(x: Any) -> Any:
    step = jax.jit(lambda y: jax.nn.softmax(jnp.tanh(y @ y.T)) @ y + jnp.cumsum(y, 0))
    return step(step(x)) + step(-x)


def _large_arrays(x: Any) -> dict[str, Any]:
    """A carry that swaps two buffers, and a temporary that borrows an output's memory."""
    carried = lax.fori_loop(0, 3, lambda _, row: row + row[::-1], x.ravel()[:600])
    return {"swap": carried, "borrowed": x * jnp.cumsum(x, 0)[::-1].max(0), "tiled": x[:, :130].T + x[:130]}


def long_chain(x: Any) -> Any:
    """A function of jaxtrans's own is inlined unless it has this many equations."""
    for _ in range(21):
        x = jnp.sin(x) / 2 + 1
    return x


def _callee_with_workspace(x: Any) -> Any:
    """Its arguments start in the middle of a buffer."""
    spread = jax.jit(lambda row: long_chain(row) * jnp.cumsum(row[:, None] * row, 0)[::-1].max(1))
    return spread(x[1]) - spread(x[2])


def _library(a: Any) -> dict[str, Any]:
    square, lower = a @ a.T / 30 + jnp.eye(20), jax.scipy.linalg.solve_triangular
    values = {"eigh": jnp.linalg.eigvalsh(square), "svd": jnp.linalg.svdvals(a), "qr": abs(jnp.linalg.qr(a[:6, :5])[0])}
    return values | {"lu": jnp.linalg.solve(square, a), "cholesky": lower(jnp.linalg.cholesky(square), a, lower=True)}


def _computed_sizes(x: Any) -> dict[str, Any]:
    size = x.shape[0]
    ends = {"min": jax.core.min_dim(size, 5), "max": jax.core.max_dim(size - 9, 1), "mod": size % 3, "div": size // 2}
    return {name: jnp.arange(end) + x[-1, 0] for name, end in ends.items()} | {"odd": x[1::2]}


def _network_gradient(x: Any) -> Any:
    weights = normal(130, 130, seed=1) / 10
    return jax.grad(lambda x: jax.nn.logsumexp(jax.nn.gelu(x @ weights)))(x)


def _windows(x: Any, kernel: Any) -> dict[str, Any]:
    pooled = lax.reduce_window(x, -jnp.inf, lax.max, (1, 1, 2, 2), (1, 1, 2, 2), "VALID")
    return {"conv": lax.conv(x, kernel, (1, 2), "SAME"), "pool": pooled, "top_k": lax.top_k(x, 2)}


def _linear_algebra(a: Any, b: Any) -> dict[str, Any]:
    square = a @ a.T + jnp.eye(3)
    return {"solve": jnp.linalg.solve(square, b), "cholesky": jnp.linalg.cholesky(square), "det": jnp.linalg.det(a)}


def _random(key: Any) -> dict[str, Any]:
    first, second = jax.random.split(key)
    return {"key": first, "bits": jax.random.bits(second, (3,)), "normal": jax.random.normal(first, (4,))}


def _awkward_names(function: Any, new: Any, double: Any, θ: Any) -> Any:
    var = function["a'\"*/\\\n"] * new[0]
    int = var + double * θ
    return {"${x} %s": [int, None], "": (var,)}


def _narrow_gradient(x: Any) -> Any:
    return jax.grad(lambda x: sum(part.sum() for part in _shapes(x).values()))(x), _shapes(x)


def _complex(z: Any) -> dict[str, Any]:
    return _each("mul div", z, z[::-1]) | _each("exp sqrt abs real conj", z) | {"fft": jnp.fft.fft(z)}


_LARGE = np.array([0.0, -1.5, 2.9, 300, -300, 3e9, -3e9, 1e20, np.inf, np.nan], np.float32)
_WITH_NAN = np.array([[3, 1, 3, 1], [2, np.nan, -np.inf, 5], [-2, 0.5, 4, -2]], np.float32)
_BOOLS = np.array([False, True])

CASES = [
    Case("scalars", lambda x, n, flag: jnp.where(flag, x * n, -x), (np.float32(1.5), np.int32(3), np.True_)),
    Case("no_arguments", lambda: (jnp.arange(3), np.array([np.inf, -0.0, 1e-30], np.float32), np.int32(-(2**31))), ()),
    Case("float32", _float_arithmetic, _pairs(_floats(np.float32))),
    Case(
        "float32_rounds_each_op",
        lambda x, y: lax.optimization_barrier(x + y) - x,
        tuple(np.array([2**24, 1], np.float32)),
    ),
    Case("elementary", _elementary, (_floats(np.float32),)),
    Case("special", lambda x: _each("lgamma digamma erf_inv bessel_i0e", x), (np.array([0.1, 0.5, 0.9], np.float32),)),
    *(Case(name, _integer_arithmetic, _pairs(_integers(name))) for name in ("int8", "uint16", "int32", "uint32")),
    Case("bool", _logic, _pairs(_BOOLS)),
    Case("conversions", _conversions, (_LARGE, *map(_integers, ("int8", "int32", "uint32")), _BOOLS)),
    Case("shapes", _shapes, (normal(2, 3, 4),)),
    Case("indices_out_of_range", _indexing, (normal(4, 3), np.array([1, -1, 1, 9, -9], np.int32))),
    Case("reductions", _reductions, (_WITH_NAN,)),
    Case("long_sum", jnp.sum, (np.full(100_000, 0.1, np.float32),)),
    Case(
        "products", lambda a, b: (jnp.einsum("bij,bkj->bki", a, b), a[0] @ b[0, 0]), (normal(2, 3, 4), normal(2, 5, 4))
    ),
    Case("control_flow", _control_flow, (normal(70), np.int32(5))),
    Case("shared_function", _shared_function, (normal(4, 3),)),
    Case("large_arrays", _large_arrays, (normal(144, 144),)),
    Case("callee_with_workspace", _callee_with_workspace, (normal(3, 50),)),
    Case("library", _library, (normal(20, 30),)),
    Case("computed_sizes", _computed_sizes, (normal(7, 2),), "symbolic_sizes", "n, 2"),
    Case("weights", _network_gradient, (normal(2, 130),)),
    Case("windows", _windows, (normal(1, 2, 4, 6), normal(3, 2, 3, 3))),
    Case("linear_algebra", _linear_algebra, (normal(3, 3), normal(3))),
    Case("random", _random, (np.array([0, 42], np.uint32),)),
    Case("awkward_names", _awkward_names, ({"a'\"*/\\\n": normal(2)}, [normal(2, seed=1)], normal(1), normal(2))),
    Case("float64", _float_arithmetic, _pairs(_floats(np.float64)), "64_bits"),
    *(Case(name, _integer_arithmetic, _pairs(_integers(name)), "64_bits") for name in ("int64", "uint64")),
    Case(
        "conversions_64", _conversions, (_LARGE.astype(float), *map(_integers, ("int32", "int64", "uint64"))), "64_bits"
    ),
    *(Case(np.dtype(t).name, _arithmetic, _pairs(_floats(t)), "narrow_floats") for t in (np.float16, jnp.bfloat16)),
    Case("bfloat16_gradient", _narrow_gradient, (normal(2, 3, 4).astype(jnp.bfloat16),), "narrow_floats"),
    Case("complex64", _complex, (normal(6) + 1j * normal(6, seed=1),), "complex"),
]
