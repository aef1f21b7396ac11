"""Runs a module with every float in double precision, whatever dtypes its source asks for."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import jax.numpy as jnp
import numpy as np

from jaxtrans.check.bounded import BoundedEvaluator
from jaxtrans.ir import DType, Module, Op, Region, Type, Value, dtype_of

_WIDEST = {"float": dtype_of(np.float64), "complex": dtype_of(np.complex128)}
# What these mean depends on the format of their operands.
_READ_BITS = ("bitcast", "nextafter")


def widened_results(module: Module, arrays: Sequence[Any], limit: Any) -> list[Any]:
    """The module's results, with at most `limit` iterations of each while loop. JAX must be in 64-bit mode."""
    return _Widened(module, arrays, limit, None).results()


class _Widened(BoundedEvaluator):
    def region(self, region: Region, args: Sequence[Any], outer: Mapping[Value, Any]) -> list[Any]:
        return _widened(region.results, super().region(region, args, outer))

    def op(self, op: Op[Any], inputs: Sequence[Any], outer: Mapping[Value, Any]) -> list[Any]:
        if op.name in _READ_BITS:
            as_declared = [_as_dtype(x, value.dtype) for value, x in zip(op.inputs, inputs)]
            return _widened(op.outputs, super().op(op, as_declared, outer))
        outputs = tuple(Value(Type(value.shape, _wide(value.dtype))) for value in op.outputs)
        return _widened(op.outputs, super().op(replace(op, outputs=outputs), _widened(op.inputs, inputs), outer))


def _wide(dtype: DType) -> DType:
    return _WIDEST.get(dtype.kind, dtype)


def _widened(values: Sequence[Value], arrays: Sequence[Any]) -> list[Any]:
    return [_as_dtype(array, _wide(value.dtype)) for value, array in zip(values, arrays, strict=True)]


def _as_dtype(array: Any, dtype: DType) -> Any:
    return jnp.asarray(array).astype(dtype.numpy) if dtype.is_inexact else array
