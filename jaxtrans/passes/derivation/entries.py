"""Lists the entries of a small Jacobian, which JAX computes from the columns of an identity matrix.

    seeds = eye(2)                                            entries = [[y, x], ...]
    row = seeds[:, 0] * y + x * seeds[:, 1]          ->       zero_or_nan = [[0.0 * x, 0.0 * y], ...]
                                                              jacobian = entries + zero_or_nan

The second matrix is NaN just where JAX multiplies one of the identity's zeros by an infinity or a NaN.
"""

import functools
import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from jaxtrans.ir import OPS, Builder, Constant, Module, Op, Type, Value, rewrite
from jaxtrans.ir import attrs as a
from jaxtrans.ir.moves import RUN_IN_NUMPY, Array, moved, static_shape
from jaxtrans.ir.ops import VIEWS, index_inputs
from jaxtrans.simplify.dead_code import remove_dead_code
from jaxtrans.simplify.simplifier import Simplifier

_MOST_DIRECTIONS = 8
_MOST_ENTRIES = 64
_MOST_OPS_FOLLOWED = 400
# Entries that take more than this many times the arithmetic ops read no better than whole columns.
_MOST_GROWTH = 1.5
# A result of these is finite only if each operand is.
_STRICT = ("add", "sub", "mul")
# A result of these is finite just if their operand is.
_AS_FINITE = ("neg", "sin", "cos")


class _Zero(NamedTuple):
    """A zero times `factor`, or divided by it."""

    operation: str
    factor: Value


@dataclass(frozen=True)
class _Entry:
    """`value`, which is None for nothing, plus some zeros that may be NaN."""

    value: Value | None
    zeros: tuple[_Zero, ...] = ()


def with_entries_listed(module: Module, drop_zeros: bool) -> Module:
    """`module` itself unless the function takes its argument or its result apart, and the entries are short."""
    ops = list(module.walk())
    identities = {op.output for op in ops if _is_small_identity(op)}
    if not any(op.name == "slice" and op.inputs[0] in identities for op in ops):
        return module
    without_zeros = _listed(module, drop_zeros=True)
    if without_zeros is None or _arithmetic(without_zeros) > _MOST_GROWTH * _arithmetic(module):
        return module
    return without_zeros if drop_zeros else _listed(module, drop_zeros=False) or module


def _listed(module: Module, drop_zeros: bool) -> Module | None:
    lister = _Lister(drop_zeros)
    listed = rewrite(module, lister.replaced, Simplifier)
    return remove_dead_code(rewrite(remove_dead_code(listed), None, Simplifier)) if lister.is_complete else None


def _is_small_identity(op: Op[Any]) -> bool:
    return op.name == "eye" and _is_small(op.output) and max(static_shape(op.output)) <= _MOST_DIRECTIONS


def _is_small(value: Value) -> bool:
    return value.type.is_static and 0 < math.prod(static_shape(value)) <= _MOST_ENTRIES


def _arithmetic(module: Module) -> int:
    return sum(op.name not in VIEWS and op.name != "stack" for op in module.walk())


class _Lister:
    """Follows all that is computed from an identity, and replaces what is computed from its parts."""

    def __init__(self, drop_zeros: bool) -> None:
        self.is_complete = True
        """False once a derivative needs listed entries as an array again, as a loop does."""
        self._drop_zeros = drop_zeros
        self._entries: dict[Value, Array] = {}
        self._listed: set[Value] = set()
        self._whole: set[Value] = set()
        """What has come from an identity through an op that it cannot follow, such as a matrix product."""

    def replaced(self, b: Builder, op: Op[Any]) -> Sequence[Value] | None:
        is_reached = _is_small_identity(op) or any(x in self._entries or x in self._whole for x in op.inputs)
        if not self.is_complete or not is_reached:
            return None
        is_listed = (op.name == "slice" and op.inputs[0] in self._entries) or not self._listed.isdisjoint(op.inputs)
        is_derivative = op.span is None or op.span.backward or op.span.is_forward_mode
        may_follow = (is_derivative or op.name in VIEWS or op.name == "eye") and self._whole.isdisjoint(op.inputs)
        entries = self._followed(b, op) if may_follow else None
        if entries is None:
            self.is_complete = not (is_listed and is_derivative)
            self._whole.update(op.outputs if is_derivative else ())
            return None
        array = self._as_array(b, entries, op.output.type) if is_listed else b.add(op)[0]
        # The array may have been simplified to one that has other users. A copy stands for these entries alone.
        result = _unshared(b, "reshape", [array], array.type)
        self._entries[result] = entries
        self._listed.update([result] if is_listed else [])
        return [result]

    def _followed(self, b: Builder, op: Op[Any]) -> Array | None:
        if len(op.outputs) != 1 or len(self._entries) > _MOST_OPS_FOLLOWED or op.output.dtype.kind == "complex":
            return None
        if op.regions or not all(map(_is_small, (*op.inputs, op.output))):
            return None
        dtype = op.output.dtype
        b.span = b.span and replace(b.span, stack=tuple(x for x in b.span.stack if x.routine.owner != "jax"))
        if op.name == "eye":
            rows, columns = static_shape(op.output)
            return self._of(b, Constant(np.eye(rows, columns), dtype))
        operands = [self._of(b, x) for x in op.inputs]
        if op.name in RUN_IN_NUMPY and not index_inputs(op):
            return moved(op, operands, 0)
        if op.name == "reduce_sum":
            add = np.frompyfunc(lambda x, y: _sum(b, "add", x, y), 2, 1)
            return np.asarray(functools.reduce(add.reduce, sorted(op.attrs.axes, reverse=True), operands[0]), object)
        if OPS[op.name].elementwise:
            each = np.frompyfunc(lambda *entries: self._elementwise(b, op, entries), len(operands), 1)
            return np.asarray(each(*operands), object)
        return None

    def _of(self, b: Builder, array: Value) -> Array:
        if array in self._entries:
            return self._entries[array]
        entries = np.empty(static_shape(array), object)
        for index in np.ndindex(entries.shape):
            entries[index] = _entry(_element(b, array, index))
        return entries

    def _elementwise(self, b: Builder, op: Op[Any], entries: Sequence[_Entry]) -> _Entry:
        dtype, first = op.output.dtype, entries[0]
        if dtype.kind == "float" and op.name in ("add", "sub"):
            return _sum(b, op.name, *entries)
        if dtype.kind == "float" and op.name in ("mul", "div") and (op.name == "mul" or entries[1].value):
            return _product(b, op.name, *entries)
        if dtype.kind == "float" and op.name == "neg":
            return _sum(b, "sub", _Entry(None), first)
        if op.name == "where" and isinstance(first.value, Constant):
            return entries[1] if first.value.array else entries[2]
        if op.name == "where" and entries[1] == entries[2]:
            return entries[1]
        scalars = [self._with_zeros(b, entry, x) for entry, x in zip(entries, op.inputs)]
        return _entry(b.op(op.name, scalars, Type((), dtype), op.attrs))

    def _with_zeros(self, b: Builder, entry: _Entry, array: Value) -> Value:
        zeros = _Entry(None if self._drop_zeros else _zero_or_nan(b, entry.zeros))
        return _sum(b, "add", _Entry(entry.value), zeros).value or Constant(0, array.dtype)

    def _as_array(self, b: Builder, entries: Array, type_: Type) -> Value:
        zero = Constant(0, type_.dtype)
        values = _display(b, [entry.value or zero for entry in entries.flat], entries.shape)
        if self._drop_zeros or not any(entry.zeros for entry in entries.flat):
            return values
        zeros = _display(b, [_zero_or_nan(b, entry.zeros) or zero for entry in entries.flat], entries.shape)
        for array, name in [(values, "entries"), (zeros, "zero_or_nan")]:
            if array.shape and not isinstance(array, Constant):
                array.name = name
        return b.elementwise("add", values, zeros)


def _entry(scalar: Value) -> _Entry:
    return _Entry(
        None if isinstance(scalar, Constant) and scalar.dtype.kind == "float" and not scalar.array else scalar
    )


def _element(b: Builder, array: Value, index: tuple[int, ...]) -> Value:
    if isinstance(array, Constant):
        return Constant(array.array[index], array.dtype)
    if not index:
        return array
    window = a.Slice(index, tuple(start + 1 for start in index), (1,) * len(index))
    return b.reshape(b.op("slice", [array], Type((1,) * len(index), array.dtype), window), ())


def _display(b: Builder, scalars: Sequence[Value], shape: tuple[int, ...]) -> Value:
    if not shape:
        return scalars[0]
    return b.reshape(_unshared(b, "stack", scalars, Type((len(scalars),), scalars[0].dtype), a.Axis(0)), shape)


def _unshared(b: Builder, name: str, inputs: Sequence[Value], type_: Type, attrs: object = None) -> Value:
    """An op that is not simplified yet. Most displays go unused, and what they shared would be computed too early."""
    assert isinstance(b, Simplifier)
    return b.keep(Op(name, tuple(inputs), (Value(type_),), attrs, (), b.span))[0]


def _sum(b: Builder, operation: str, first: _Entry, second: _Entry) -> _Entry:
    value = first.value or second.value
    if first.value and second.value and (opposite := _without_minus(b, second.value)):
        value = b.elementwise("sub" if operation == "add" else "add", first.value, opposite)
    elif first.value and second.value:
        value = b.elementwise(operation, first.value, second.value)
    elif second.value and operation == "sub":
        value = b.elementwise("neg", second.value)
    return _Entry(value and _entry(value).value, _distinct(first.zeros + second.zeros))


def _without_minus(b: Builder, scalar: Value) -> Value | None:
    """Its opposite, if it would be written with a minus in front."""
    if isinstance(scalar, Constant):
        return Constant(-scalar.array, scalar.dtype) if scalar.array < 0 else None
    negation = b.match(scalar, "neg")
    return negation.inputs[0] if negation else None


def _product(b: Builder, operation: str, first: _Entry, second: _Entry) -> _Entry:
    zeros = first.zeros + second.zeros
    if first.value and second.value:
        return _Entry(_entry(_times(b, operation, first.value, second.value)).value, _distinct(zeros))
    factor = first.value or second.value
    if factor and not (isinstance(factor, Constant) and np.isfinite(factor.array)):
        while operation == "mul" and (op := b.match(factor, *_AS_FINITE)):
            factor = op.inputs[0]
        zeros += (_Zero(operation, factor),)
    return _Entry(None, _distinct(zeros))


def _times(b: Builder, operation: str, first: Value, second: Value) -> Value:
    for sign, other in [(first, second), (second, first)] if operation == "mul" else []:
        if isinstance(sign, Constant) and abs(sign.array) == 1:
            return other if sign.array == 1 else b.elementwise("neg", other)
    return b.elementwise(operation, first, second)


def _distinct(zeros: Iterable[_Zero]) -> tuple[_Zero, ...]:
    return tuple(dict.fromkeys(zeros))


def _zero_or_nan(b: Builder, zeros: Sequence[_Zero]) -> Value | None:
    """Their sum, without those that are NaN only if another is."""
    implied = {x for zero in zeros if zero.operation == "mul" for x in _needed_finite(b, zero.factor)}
    needed = [zero for zero in zeros if zero.operation == "div" or zero.factor not in implied]
    terms = [_unshared(b, operation, [Constant(0, x.dtype), x], x.type) for operation, x in needed]
    return functools.reduce(lambda total, term: b.elementwise("add", total, term), terms) if terms else None


def _needed_finite(b: Builder, value: Value) -> set[Value]:
    """Other values that are all finite if this one is."""
    found: set[Value] = set()
    pending = [value]
    while pending:
        if op := b.match(pending.pop(), *_STRICT, *_AS_FINITE):
            pending += [x for x in op.inputs if x not in found]
            found.update(op.inputs)
    return found
