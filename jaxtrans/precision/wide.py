"""Runs a module with every float in double precision, whatever dtypes its source asks for."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import jax.numpy as jnp

from jaxtrans.ir import Constant, DType, Module, Op, Region, Type, Value
from jaxtrans.ir.ops import depends_on_format
from jaxtrans.passes.widening import Literals, as_stored, takes_literals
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
        if takes_literals(op):
            pairs = zip(op.inputs, inputs)
            inputs = [self.literals(op, value) if isinstance(value, Constant) else x for value, x in pairs]
        wide = replace(op, outputs=tuple(Value(Type(value.shape, value.dtype.widest)) for value in op.outputs))
        outputs = as_widest(op.outputs, super().op(wide, as_widest(op.inputs, inputs), outer))
        if op.name in ("eigh", "eig", "svd") and op.inputs[0].dtype is not op.inputs[0].dtype.widest:
            return _with_same_phases(op, outputs, super().op(op, as_declared(op.inputs, inputs), outer))
        return outputs


def _with_same_phases(op: Op[Any], wide: Sequence[Any], narrow: Sequence[Any]) -> list[Any]:
    """The sign of an eigenvector or a singular vector is arbitrary, so another one is no error."""

    def phases(position: int) -> Any:
        overlaps = jnp.sum(wide[position].conj() * narrow[position], -2, keepdims=True)
        return jnp.where(abs(overlaps) > 0.5, jnp.sign(overlaps), 1)

    if op.name == "svd" and op.attrs.compute_uv:
        (s, u, vt), factors = wide, phases(1)
        shared = factors[..., : s.shape[-1]].conj().mT
        return [s, u * factors, vt.at[..., : s.shape[-1], :].multiply(shared)]
    values = 1 if op.name == "eigh" else 0
    return [y if position == values else y * phases(position) for position, y in enumerate(wide)]


def as_widest(values: Sequence[Value], arrays: Sequence[Any]) -> list[Any]:
    return [in_dtype(array, value.dtype.widest) for value, array in zip(values, arrays, strict=True)]


def as_declared(values: Sequence[Value], arrays: Sequence[Any]) -> list[Any]:
    return [in_dtype(array, value.dtype) for value, array in zip(values, arrays, strict=True)]


def in_dtype(array: Any, dtype: DType) -> Any:
    """Only floats are converted."""
    return jnp.asarray(array).astype(dtype.numpy) if dtype.is_inexact else array
