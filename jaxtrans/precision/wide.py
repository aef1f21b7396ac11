"""Runs a module with every float in double precision, whatever dtypes its source asks for."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import jax.numpy as jnp

from jaxtrans.ir import Constant, DType, Module, Op, Region, Type, Value
from jaxtrans.ir.ops import depends_on_format, rounds
from jaxtrans.passes.widening import Literals, as_stored
from jaxtrans.precision.bounded import BoundedEvaluator


def wide_results(module: Module, arrays: Sequence[Any], limit: Any, literals: Literals = as_stored) -> list[Any]:
    """The module's results, with at most `limit` iterations of each while loop."""
    return WideEvaluator(module, arrays, limit, literals).results()


class WideEvaluator(BoundedEvaluator):
    """JAX must be in 64-bit mode. The arguments may have more digits than their parameters."""

    def __init__(self, module: Module, arrays: Sequence[Any], limit: Any, literals: Literals = as_stored) -> None:
        super().__init__(module, arrays, limit, None)
        self.literals = literals
        pairs = zip(module.main.body.params, arrays, self.arrays)
        self.arrays = [in_dtype(given, x.dtype.widest) if x.dtype.is_inexact else own for x, given, own in pairs]

    def region(self, region: Region, args: Sequence[Any], outer: Mapping[Value, Any]) -> list[Any]:
        return as_widest(region.results, super().region(region, args, outer))

    def op(self, op: Op[Any], inputs: Sequence[Any], outer: Mapping[Value, Any]) -> list[Any]:
        if depends_on_format(op):
            return as_widest(op.outputs, super().op(op, as_declared(op.inputs, inputs), outer))
        if rounds(op):
            inputs = [self.literals(value) if isinstance(value, Constant) else x for value, x in zip(op.inputs, inputs)]
        outputs = tuple(Value(Type(value.shape, value.dtype.widest)) for value in op.outputs)
        return as_widest(op.outputs, super().op(replace(op, outputs=outputs), as_widest(op.inputs, inputs), outer))


def as_widest(values: Sequence[Value], arrays: Sequence[Any]) -> list[Any]:
    return [in_dtype(array, value.dtype.widest) for value, array in zip(values, arrays, strict=True)]


def as_declared(values: Sequence[Value], arrays: Sequence[Any]) -> list[Any]:
    return [in_dtype(array, value.dtype) for value, array in zip(values, arrays, strict=True)]


def in_dtype(array: Any, dtype: DType) -> Any:
    """Only floats are converted."""
    return jnp.asarray(array).astype(dtype.numpy) if dtype.is_inexact else array
