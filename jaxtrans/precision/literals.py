"""Recovers the numbers that the user wrote, such as 0.1 or pi, from the float32 constants that tracing made of them."""

import contextlib
import warnings
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np
from numpy.typing import NDArray

from jaxtrans.frontend.tracing import Trace
from jaxtrans.frontend.translate import translate
from jaxtrans.ir import Constant, Module
from jaxtrans.ir.types import F32, F64, dtype_of
from jaxtrans.passes.widening import Literals

_LARGEST_LITERAL = 4096


def literals_of(trace: Trace) -> Literals:
    """A constant is looked up among those of a trace in float64. Only a number that rounds to it can take its place."""
    candidates: dict[tuple[Any, ...], dict[bytes, NDArray[Any]]] = {}
    # The function may not run in float64, and may raise anything.
    with contextlib.suppress(Exception), warnings.catch_warnings(action="ignore"), jax.enable_x64(True):
        jaxpr = jax.make_jaxpr(lambda *arrays: trace.flat_function(*arrays))(*map(_widest, trace.jaxpr.in_avals))
        for array in _doubles_in(translate(jaxpr, trace.name, trace.signature)):
            candidates.setdefault(_key(array), {})[array.tobytes()] = array

    def literal(constant: Constant) -> NDArray[Any]:
        is_single = constant.dtype is F32 and constant.array.size <= _LARGEST_LITERAL
        found = list(candidates.get(_key(constant.array), {}).values()) if is_single else []
        return found[0] if len(found) == 1 else constant.array

    return literal


def _widest(aval: Any) -> Any:
    dtype = dtype_of(aval.dtype).widest.numpy if jax.numpy.issubdtype(aval.dtype, np.inexact) else aval.dtype
    return jax.ShapeDtypeStruct(aval.shape, dtype, weak_type=aval.weak_type)


def _doubles_in(module: Module) -> Iterator[NDArray[Any]]:
    constants = (x for op in module.walk() for x in op.inputs if isinstance(x, Constant))
    return (x.array for x in constants if x.dtype is F64 and x.array.size <= _LARGEST_LITERAL)


def _key(array: NDArray[Any]) -> tuple[Any, ...]:
    return array.shape, array.astype(np.float32).tobytes()
