"""Recovers the numbers that the user wrote, such as 0.1 or pi, from the float32 constants that tracing made of them."""

import contextlib
import functools
import warnings
from collections import defaultdict
from collections.abc import Hashable, Sequence
from typing import Any

import jax
import numpy as np
from numpy.typing import NDArray

from jaxtrans.frontend.tracing import Trace
from jaxtrans.frontend.translate import translate
from jaxtrans.ir import Constant, DType, Op
from jaxtrans.ir.types import F32, F64, dtype_of
from jaxtrans.passes.widening import Literals

_LARGEST_LITERAL = 1 << 16


def literals_of(trace: Trace, examples: Sequence[Any]) -> Literals:
    """A constant is looked up among those of a trace in float64: at its own expression, or else anywhere.

    Only a number that rounds to it can take its place.
    """
    candidates = defaultdict[Hashable, dict[bytes, NDArray[Any]]](dict)
    # The function may not run in float64, and may raise anything.
    with contextlib.suppress(Exception), warnings.catch_warnings(action="ignore"), jax.enable_x64(True):
        jaxpr = jax.make_jaxpr(lambda *arrays: trace.flat_function(*arrays))(*map(_widest, trace.jaxpr.in_avals))
        for op in translate(jaxpr, trace.name, trace.signature).walk():
            for x in (x for x in op.inputs if isinstance(x, Constant) and _is_small(x, F64)):
                for key in _keys(op, x.array):
                    candidates[key][x.array.tobytes()] = x.array
    singles = [np.asarray(x) for x in examples if x.dtype == np.float32]

    @functools.cache
    def is_given(number: float) -> bool:
        """Who passes 0.1 to `sqrt(0.1 - x)` means one number both times, though only one has been rounded."""
        rounded = np.float32(number)
        return float(str(rounded)) == number and any((x == rounded).any() for x in singles)

    def literal(op: Op[Any], constant: Constant) -> NDArray[Any]:
        keys = _keys(op, constant.array) if _is_small(constant, F32) else ()
        found = next((list(candidates[key].values()) for key in keys if key in candidates), [])
        if len(found) != 1 or np.array_equal(found[0], constant.array):
            return constant.array
        is_offset = op.name in ("add", "sub", "min", "max", "clamp") and not constant.shape
        return constant.array if is_offset and (is_given(found[0].item()) or is_given(-found[0].item())) else found[0]

    return literal


def _widest(aval: Any) -> Any:
    dtype = dtype_of(aval.dtype).widest.numpy if jax.numpy.issubdtype(aval.dtype, np.inexact) else aval.dtype
    return jax.ShapeDtypeStruct(aval.shape, dtype, weak_type=aval.weak_type)


def _is_small(constant: Constant, dtype: DType) -> bool:
    return constant.dtype is dtype and constant.array.size <= _LARGEST_LITERAL


def _keys(op: Op[Any], array: NDArray[Any]) -> tuple[Hashable, Hashable]:
    rounded = array.shape, array.astype(np.float32).tobytes()
    return (op.name, op.span, rounded), rounded
