"""Follows a region's arrays element by element."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from jaxtrans.ir import OPS, Constant, DType, Op, Region, Value
from jaxtrans.ir import attrs as a
from jaxtrans.ir.dims import fixed
from jaxtrans.ir.folding import fold_constants
from jaxtrans.ir.moves import RUN_IN_NUMPY, Array, moved, places, static_shape
from jaxtrans.ir.ops import combiner, data_positions, fill_value
from jaxtrans.ir.shapes import factors
from jaxtrans.loops.costs import op_cost
from jaxtrans.loops.machine import current_machine
from jaxtrans.loops.zeros.signs import ops_with_unsigned_zeros
from jaxtrans.loops.zeros.terms import Term, Terms, element, position_of, term_of

_LARGEST_ARRAY = 1 << 21
_MOST_SCALARS_OF_AN_OP = 4096
_MOST_SCALARS_BESIDE_LANES = 512
_MOST_LITERALS = 512
_MOST_PLACES_SEARCHED = 512
# Elements that array code copies in the time of one simple operation.
_COPIES_AT_ONCE = 4


class Tracker:
    """An op that it cannot follow is `kept`, and its outputs are arrays in memory."""

    def __init__(self, region: Region, lanes: int | None, drop_zeros: bool) -> None:
        self.region, self.lanes, self.terms = region, lanes, Terms(drop_zeros)
        self.kept: list[Op[Any]] = []
        self.elements: dict[Value, Array] = {}
        self.constants: dict[Value, Constant] = {}
        self.dense_cost = 0.0
        """The cost of the ops that it has followed, as they were."""
        unsigned = ops_with_unsigned_zeros(region)
        for op in region.ops:
            self.terms.source = op
            self.terms.simplifier.has_unsigned_zeros = drop_zeros or op in unsigned
            self.terms.simplifier.sums_cotangents = bool(op.span and op.span.backward)
            is_small = all(0 < fixed(x.type.size) < _LARGEST_ARRAY for x in op.inputs + op.outputs)
            if not is_small or len(op.outputs) != 1 or op.regions:
                self.kept.append(op)
            elif constant := self._folded(op):
                self.constants[op.output] = constant
            elif (result := self._followed(op)) is None:
                self.kept.append(op)
            else:
                self.elements[op.output] = result

    def constant(self, value: Value) -> Constant | None:
        return value if isinstance(value, Constant) else self.constants.get(value)

    def _folded(self, op: Op[Any]) -> Constant | None:
        known = [constant for x in op.inputs if (constant := self.constant(x))]
        if len(known) < len(op.inputs):
            return None
        if op.name == "iota":
            return Constant(np.arange(static_shape(op.output)[0]), op.output.dtype)
        if op.name in ("broadcast", "pad"):
            return Constant(moved(op, [x.array for x in known], 0))
        return fold_constants(Op(op.name, tuple(known), op.outputs, op.attrs), _LARGEST_ARRAY) if known else None

    def of(self, value: Value) -> Array:
        """The elements of a value."""
        if value not in self.elements:
            shape, constant = static_shape(value), self.constant(value)
            elements = self._as_literals(constant) if constant else None
            if elements is None:
                array = self.terms.add(id(value), Term("array", value.dtype, detail=constant or value))
                elements = element(array, np.arange(math.prod(shape)))
            self.elements[value] = np.asarray(elements).reshape(shape)
        return self.elements[value]

    def _as_literals(self, constant: Constant) -> Array | None:
        """None if it has too many different numbers. They are told apart by their bits, as -0.0 is not 0.0."""
        as_bits = np.ascontiguousarray(constant.array).view(f"V{constant.array.itemsize}")
        bits, inverse = np.unique(as_bits, return_inverse=True)
        if len(bits) > _MOST_LITERALS:
            return None
        literals = [self.terms.literal(np.asarray(x), constant.dtype) for x in bits.view(constant.dtype.numpy)]
        return np.asarray(element(np.array(literals)[inverse]))

    def _followed(self, op: Op[Any]) -> Array | None:
        dtype, shape = op.output.dtype, static_shape(op.output)
        if op.name == "unsigned_zeros":
            return self.of(op.inputs[0])
        if op.name in RUN_IN_NUMPY:
            return self._moved(op)
        if OPS[op.name].elementwise:
            return self._elementwise(op.name, dtype, [np.broadcast_to(self.of(x), shape) for x in op.inputs], op.attrs)
        if op.name == "reduce_sum" and dtype.kind == "float":
            return self._reduced("add", self.of(op.inputs[0]), op.attrs.axes, dtype)
        if op.name == "reduce_or" and dtype.kind == "bool":
            return self._reduced("or", self.of(op.inputs[0]), op.attrs.axes, dtype)
        return self._dot(op) if op.name == "dot" and dtype.kind == "float" else None

    def _dot(self, op: Op[a.Dot]) -> Array | None:
        """As all its products, with the result's axes and then the contracted ones, and their sums."""
        (lhs, rhs), dtype, shape = factors(op), op.output.dtype, static_shape(op.output)
        left, right = (self.of(factor.value).transpose(factor.order) for factor in (lhs, rhs))
        middle = len(lhs.batch) + len(lhs.free)
        if math.prod(shape + left.shape[middle:]) >= _LARGEST_ARRAY:
            return None
        aligned = (
            np.expand_dims(left, tuple(range(middle, len(shape)))),
            np.expand_dims(right, tuple(range(len(lhs.batch), middle))),
        )
        products = self._elementwise("mul", dtype, np.broadcast_arrays(*aligned))
        return None if products is None else self._reduced("add", products, range(len(shape), products.ndim), dtype)

    def _moved(self, op: Op[Any]) -> Array | None:
        count, dtype = len(data_positions(op)), op.output.dtype
        indices = [constant.array for x in op.inputs[count:] if (constant := self.constant(x))]
        combine = combiner(op)
        if len(indices) < len(op.inputs) - count or (combine != "set" and dtype.kind != "float"):
            return None
        data = [self.of(x) for x in op.inputs[:count]]
        if combine == "set":
            if op.name in ("pad", "concatenate", "take", "put"):
                self.dense_cost += fixed(op.output.type.size) / _COPIES_AT_ONCE
            fill = fill_value(op)
            return moved(op, [*data, *indices], element(self.terms.literal(0 if fill is None else fill, dtype)))
        targets = places(op, indices)
        if targets.min() < 0 or len(np.unique(targets)) < targets.size:
            return None
        combined = self._elementwise(combine, dtype, np.broadcast_arrays(data[0].ravel()[targets], data[1]))
        return None if combined is None else moved(op, [data[0], combined, *indices], 0)

    def _reduced(self, name: str, terms: Array, axes: Sequence[int], dtype: DType) -> Array | None:
        shape = [size for axis, size in enumerate(terms.shape) if axis not in axes]
        total, *rest = np.moveaxis(terms, tuple(axes), range(len(axes))).reshape(-1, *shape)
        if len(rest) >= current_machine().most_unrolled_terms or (self._lane_axis([terms]) in axes):
            return None
        for term in rest:
            if (total := self._elementwise(name, dtype, [np.asarray(total), np.asarray(term)])) is None:
                return None
        return np.asarray(total)

    def _lane_axis(self, operands: Sequence[Array]) -> int | None:
        """The axis along which an operand already has its lanes; else the last one that is as long as the lanes."""
        axes = [axis for axis, size in enumerate(operands[0].shape) if size == self.lanes]
        for axis in axes if len(axes) > 1 else ():
            for x in operands:
                first, second = (np.take(x, k, axis) for k in (0, 1))
                advancing = term_of(first[(term_of(first) == term_of(second)) & (first != second)])
                if any(self.terms.all[term].kind != "literal" for term in np.unique(advancing)):
                    return axis
        return axes[-1] if axes else None

    def _lane_stride(self, operands: Sequence[Array], rest: int) -> int:
        """The distance from one lane to the next in a flattened last axis of `rest` times the lanes; else `rest`."""
        for x in operands:
            for line in x.reshape(-1, x.shape[-1])[:_MOST_PLACES_SEARCHED]:
                for first in np.flatnonzero(position_of(line) == 0)[:_MOST_PLACES_SEARCHED]:
                    if self.terms.all[term_of(line[first])].has_lanes:
                        second_lane = element(term_of(line[first]), 1)
                        stride = int(np.argmax(line[first:] == second_lane))
                        return stride if stride and rest % stride == 0 else rest
        return rest

    def _elementwise(self, name: str, dtype: DType, operands: Sequence[Array], attrs: Any = None) -> Array | None:
        """The elements of an elementwise op's result, with one term for each row of lanes; None if too many."""
        axis, size, shape = self._lane_axis(operands), operands[0].size, operands[0].shape
        if axis is None and self.lanes and shape and shape[-1] % self.lanes == 0:
            unflattened = (*shape[:-1], -1, self.lanes, self._lane_stride(operands, shape[-1] // self.lanes))
            result = self._elementwise(name, dtype, [x.reshape(unflattened) for x in operands], attrs)
            return None if result is None else result.reshape(shape)
        rows = [
            x.reshape(-1, 1) if axis is None else np.moveaxis(x, axis, -1).reshape(-1, x.shape[axis]) for x in operands
        ]
        if len(rows[0]) > (_MOST_SCALARS_BESIDE_LANES if axis is None and self.lanes else _MOST_SCALARS_OF_AN_OP):
            return None
        self.dense_cost += op_cost(name) * (size / 2 + 1)
        results = np.array([self.terms.op(name, dtype, given, attrs) for given in zip(*map(self._row_terms, rows))])
        if axis is None:
            return np.asarray(element(results)).reshape(shape)
        has_lanes = np.array([self.terms.all[result].has_lanes for result in results])
        elements = element(results[:, None], np.where(has_lanes[:, None], np.arange(shape[axis]), 0))
        return np.asarray(np.moveaxis(elements.reshape(np.moveaxis(operands[0], axis, -1).shape), -1, axis))

    def _row_terms(self, rows: Array) -> list[int]:
        """For each row of elements, the term that has them in its lanes. Where there is none, it makes a load."""
        is_uniform = (rows == rows[:, :1]).all(1).tolist()
        is_in_order = (rows == element(term_of(rows[:, :1]), np.arange(rows.shape[1]))).all(1).tolist()
        found = term_of(rows[:, 0]).tolist()
        for row, number in enumerate(found):
            term = self.terms.all[number]
            if term.has_lanes and is_in_order[row] and not is_uniform[row]:
                continue
            if is_uniform[row] and not term.has_lanes and term.kind != "array":
                continue
            loaded = rows[row, :1] if is_uniform[row] else rows[row].copy()
            found[row] = self.terms.add(loaded.tobytes(), Term("load", term.dtype, not is_uniform[row], detail=loaded))
        return list(found)


def is_whole(elements: Array) -> bool:
    """Whether these are the first elements of one term, in order."""
    flat = elements.ravel()
    return bool(position_of(flat[0]) == 0 and (flat == flat[0] + np.arange(flat.size)).all())
