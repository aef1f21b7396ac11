"""Measures how far rounding can move each result, by running the program with its last bits disturbed.

A disturbance is a hash of the value and a seed. Equal values stay equal, so `x - x` is still zero and a symmetric
matrix is still symmetric. Arithmetic on short numbers, such as 3 or 0.25, is exact and is left alone.
"""

import functools
import math
import zlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxtrans.ir import OPS, DType, Global, Module, Op, Value, Weight, dtype_of
from jaxtrans.precision.bounded import BoundedEvaluator

_ARITHMETIC = "add sub mul div fma square integer_pow sqrt convert"
_SUMS = "reduce_sum reduce_prod cumsum cumprod dot conv window_sum"
_ELEMENTARY = """rsqrt cbrt exp exp2 expm1 log log2 log1p logistic pow sin cos tan asin acos atan atan2 sinh cosh tanh
    asinh acosh atanh erf erfc cumlogsumexp"""
_SPECIAL = "erf_inv lgamma digamma bessel_i0e bessel_i1e igamma igammac igamma_grad_a polygamma zeta betainc"
# The error of these is relative to the largest element, not to each.
_NORMWISE = """fft cholesky lu geqrf geqp3 hessenberg householder_product cholesky_update triangular_solve
    tridiagonal_solve ormqr qr svd eigh eig tridiagonal schur"""

_EXACT_ON_SHORT = frozenset(f"{_ARITHMETIC} {_SUMS}".split())
_NORMWISE_OPS = frozenset(_NORMWISE.split())
_ULPS = {
    **dict.fromkeys(_EXACT_ON_SHORT, 2),
    **dict.fromkeys([*_ELEMENTARY.split(), *_NORMWISE_OPS, "library"], 4),
    **dict.fromkeys(_SPECIAL.split(), 64),
}
INEXACT_OPS = frozenset(_ULPS) - frozenset(_ARITHMETIC.split())
"""The ops that two right targets may round differently."""
# XLA flushes subnormal results to zero, and other targets keep them.
_UNDERFLOWING = frozenset(["exp", "exp2", "logistic", "erfc", "pow", "integer_pow", "square", "mul", "div"])
# These are sums of terms of about 1 where they cross zero.
_CANCELLING = frozenset(["lgamma", "digamma"])
# Adding n terms one by one errs by 0.15 sqrt(n) epsilons of their norm, as XLA's products do. The widest drift is such
# that a check allows six times the spread between two such sums. For a few terms, the operands' nudges cover it.
_DRIFT, _DRIFT_STEPS, _FEWEST_DRIFTING_TERMS = 0.35, 64, 64

SEEDS = [np.uint32(0x9E3779B9 * n % 2**32) for n in range(1, 13)]
float_limits: Callable[[Any], Any] = jnp.finfo


class Disturbance(NamedTuple):
    """Its fields are traced, so that one compilation serves all runs. The default changes nothing."""

    seed: Any = np.uint32(0)
    """Unless it is 0, it disturbs each rounding, and results that underflow become the smallest normal number."""
    flips_signs: Any = False
    """Whether eigenvectors and singular vectors are negated."""
    lifts_underflow: Any = False
    """Whether results that underflow become a harmless small number, which shows what depends on them."""


def disturbed_results(module: Module, arrays: Sequence[Any], limit: Any, disturbance: Disturbance) -> list[Any]:
    """The module's results, with at most `limit` iterations of each while loop."""
    return DisturbedEvaluator(module, arrays, limit, disturbance).results()


def disturbed_arguments(arrays: Sequence[Any], dtypes: Sequence[DType], seed: Any) -> list[Any]:
    """The arguments, moved by a rounding error or two."""
    return [_nudge_unless_short(x, seed) if _rounds(dtype) else x for x, dtype in zip(arrays, dtypes)]


def moved_arguments(arrays: Sequence[Any], ulps: int, rng: np.random.Generator) -> list[Any]:
    """The arguments, with each float moved by up to so many units in its last place, and by at most 1%."""

    def moved(x: Any) -> Any:
        if not (isinstance(x, np.ndarray) and _rounds(dtype_of(x.dtype))):
            return x
        reach = min(ulps * float(float_limits(x.dtype).eps), 0.01)
        return np.asarray(x * rng.uniform(1 - reach, 1 + reach, x.shape)).astype(x.dtype)

    return list(map(moved, arrays))


def with_other_phases(op: Op[Any], outputs: list[Any], turns: Any) -> list[Any]:
    """`outputs`, with each eigenvector or singular vector times a phase or a sign. `turns` are repeated as needed."""

    def phases(vectors: Any, axis: int) -> Any:
        angles = np.pi * jnp.resize(turns, vectors.shape[axis])
        is_complex = jnp.iscomplexobj(vectors)
        return (jnp.exp(1j * angles) if is_complex else jnp.where(jnp.cos(angles) < 0, -1, 1)).astype(vectors.dtype)

    match op.name, outputs:
        case "eigh", [v, w]:
            return [v * phases(v, -1), w]
        case "svd", [s, u, vt]:
            return [s, u * phases(u, -1), vt * phases(vt, -2).conj()[:, None]]
        case "eig", [w, *vectors]:
            return [w, *(v * phases(v, -1) for v in vectors)]
    return outputs


def _is_nudged(op: Op[Any], operand: Value) -> bool:
    """Of a product with a weight, the other factor will do, and that spares a copy of the model."""
    if not _rounds(operand.dtype):
        return False
    if OPS[op.name].elementwise:
        return isinstance(operand, Global) and bool(operand.shape)
    return not (op.name in ("dot", "conv") and isinstance(operand, Weight) and op.inputs[0] is not op.inputs[1])


class DisturbedEvaluator(BoundedEvaluator):
    def __init__(self, module: Module, arrays: Sequence[Any], limit: Any, disturbance: Disturbance) -> None:
        super().__init__(module, arrays, limit, None)
        self._seed, self._flips_signs, self._lifts_underflow = disturbance

    def op(self, op: Op[Any], inputs: Sequence[Any], outer: Mapping[Value, Any]) -> list[Any]:
        if op.name not in _ULPS and not _adds_in_place(op) and not _is_complex_function(op):
            return super().op(op, inputs, outer)
        # The order of a sum's terms is free, and a constant may have been folded with other rounding.
        inputs = [
            _nudge_unless_short(x, self._seed) if _is_nudged(op, value) else x for value, x in zip(op.inputs, inputs)
        ]
        operands = [jnp.asarray(x) for value, x in zip(op.inputs, inputs) if _rounds(value.dtype)]
        outputs = super().op(op, inputs, outer)
        outputs = [self._round(op, x, operands) if _rounds(v.dtype) else x for v, x in zip(op.outputs, outputs)]
        if op.name in ("dot", "conv") and op.output.dtype.kind == "float" and op.output.dtype.bits >= 32:
            outputs = [self._summed_in_any_order(op, jnp.asarray(outputs[0]), operands, outer)]
        return with_other_phases(op, outputs, jnp.where(self._flips_signs, 1.0, 0.0))

    def _summed_in_any_order(self, op: Op[Any], y: Any, factors: list[Any], outer: Mapping[Value, Any]) -> Any:
        """Each partial sum is rounded too, so the error of a long product grows as the root of its length."""
        summed = op.attrs.rhs_contracting if op.name == "dot" else op.attrs.rhs_spec[1:]
        count = math.prod(factors[-1].shape[axis] for axis in summed) if len(factors) == 2 else 0
        if not isinstance(count, int) or count < _FEWEST_DRIFTING_TERMS:
            return y
        (squares,) = super().op(op, [x * x for x in factors], outer)
        reach = _DRIFT * float_limits(y.dtype).eps * jnp.sqrt(count * squares)
        drift = reach * _steps(_bits(y), self._seed, _DRIFT_STEPS).astype(y.dtype) / _DRIFT_STEPS
        is_exact = _is_short(factors[0]).all() & _is_short(factors[1]).all() & _is_short(y)
        return jnp.where(is_exact | ~jnp.isfinite(drift), y, y + drift)

    def _round(self, op: Op[Any], exact: Any, operands: list[Any]) -> Any:
        exact = jnp.asarray(exact)
        is_on = self._seed != 0
        seed = jnp.where(is_on, self._seed ^ np.uint32(zlib.crc32(op.name.encode())), 0)
        ulps = _ULPS.get(op.name, 2)
        result = _nudge(exact, seed, ulps)
        if op.name in _EXACT_ON_SHORT:
            is_exact = _is_short(exact)
            for operand in operands:
                is_exact &= _is_short(operand) if OPS[op.name].elementwise else _is_short(operand).all()
            result = jnp.where(is_exact, exact, result)
        if op.name in _NORMWISE_OPS or op.name in _CANCELLING or _is_complex_function(op):
            size = jnp.where(jnp.isfinite(exact), abs(exact), 0)
            scale = size.max(initial=0) if op.name in _NORMWISE_OPS else 1 if op.name in _CANCELLING else size
            steps = _steps(_bits(exact.real), seed, ulps).astype(size.dtype)
            result += steps * scale * float_limits(exact.dtype).eps * (1 + 1j if jnp.iscomplexobj(exact) else 1)
        if op.name in _UNDERFLOWING:
            underflows = (is_on | self._lifts_underflow) & (exact == 0)
            for operand in operands:
                underflows &= (operand != 0) & jnp.isfinite(operand)
            tiny = float(float_limits(exact.dtype).tiny)
            result = jnp.where(underflows, jnp.where(self._lifts_underflow, tiny**0.125, tiny), result)
        return result.astype(exact.dtype)


def _rounds(dtype: DType) -> bool:
    return dtype.is_inexact and dtype.bits >= 16


def _adds_in_place(op: Op[Any]) -> bool:
    return getattr(op.attrs, "combine", None) in ("add", "sub", "mul")


def _is_complex_function(op: Op[Any]) -> bool:
    """Its real and imaginary parts are sums of products, which may cancel."""
    computes = op.name in ("abs", "sign") or (op.name in _ULPS and op.name not in ("add", "sub", "convert"))
    return computes and OPS[op.name].elementwise and op.inputs[0].dtype.kind == "complex"


def _bits(x: Any) -> Any:
    return lax.bitcast_convert_type(x, np.dtype(f"uint{8 * x.dtype.itemsize}"))


@jax.jit
def _is_short(x: Any) -> Any:
    """Whether the lower half of the mantissa is zero."""
    if jnp.iscomplexobj(x):
        return _is_short(x.real) & _is_short(x.imag)
    return _bits(x) & (2 ** (float_limits(x.dtype).nmant // 2 + 1) - 1) == 0


def _steps(bits: Any, seed: Any, ulps: int) -> Any:
    """Pseudo-random integers from -ulps to ulps; zeros if `seed` is 0."""
    mixed = (bits ^ (bits >> 32) if bits.dtype.itemsize == 8 else bits).astype(np.uint32) ^ seed
    mixed *= np.uint32(0x9E3779B1)
    mixed = (mixed ^ (mixed >> 15)) * np.uint32(0x85EBCA6B)
    return jnp.where(seed == 0, 0, (((mixed >> 16) * (2 * ulps + 1)) >> 16).astype(np.int32) - ulps)


@functools.partial(jax.jit, static_argnames="ulps")
def _nudge(x: Any, seed: Any, ulps: int) -> Any:
    if jnp.iscomplexobj(x):
        return lax.complex(_nudge(x.real, seed, ulps), _nudge(x.imag, seed, ulps))
    bits = _bits(x)
    # Narrow floats are computed in float32 and rounded once.
    steps = _steps(bits, seed, ulps if x.dtype.itemsize > 2 else 1)
    moved = lax.bitcast_convert_type(bits + steps.astype(f"int{8 * x.dtype.itemsize}").astype(bits.dtype), x.dtype)
    return jnp.where(jnp.isfinite(x) & jnp.isfinite(moved) & (x != 0), moved, x)


@jax.jit
def _nudge_unless_short(x: Any, seed: Any) -> Any:
    return jnp.where(_is_short(x), x, _nudge(x, seed, 2))
