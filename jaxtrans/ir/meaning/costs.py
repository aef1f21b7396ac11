"""The cost of an op, in simple operations such as one addition or one load. It steers choices, never a result."""

from collections.abc import Callable, Iterable
from typing import Any, TypeAlias

from jaxtrans.ir import attrs as a
from jaxtrans.ir import dims
from jaxtrans.ir.dims import typical
from jaxtrans.ir.nodes import Op, Value
from jaxtrans.ir.shapes import factors, sizes_along, taken_shape

CostRule: TypeAlias = Callable[[Op[Any]], float]

FUNCTION_COST = 24
"""An elementary function, which is a polynomial of about ten terms after a range reduction."""
DIVISION_COST = 6
"""A division or a square root, which is about their reciprocal throughput."""
SCALAR_COST = 16
"""One element of a loop that cannot run in vector lanes, such as a scatter."""
SORT_COST = 100
"""Each element of a sorted row: a radix sort makes several passes that do not vectorize."""
FFT_COST = 50
"""Each point of a Fourier transform: five operations in each of about ten stages."""
TYPICAL_TRIPS = 100
"""The steps that a loop counts as, if only the data knows its end."""

# Multiplications of a matrix product in the time of one simple operation, as they need no loads of their own.
_PRODUCT_SPEED = 4
_SHORTEST_VECTOR = 8


def elements(x: Value) -> int:
    """Its size, or a guess at it."""
    return typical(x.type.size)


def free(op: Op[Any]) -> float:
    """It only changes how elements are found, or its regions have all the cost."""
    return 0


def per_output(cost: int) -> CostRule:
    return lambda op: cost * elements(op.outputs[0])


def per_input(cost: int) -> CostRule:
    return lambda op: cost * elements(op.inputs[0]) if op.inputs else 0


def updated_slice(op: Op[a.UpdateSlice]) -> float:
    return elements(op.inputs[1])


def take(op: Op[a.Take]) -> float:
    x, *indices = op.inputs
    return _indexing(x, indices, op.attrs.axis)


def put(op: Op[a.Put]) -> float:
    x, _, *indices = op.inputs
    return _indexing(x, indices, op.attrs.axis)


def _indexing(x: Value, indices: list[Value], axis: int) -> float:
    places = max(map(elements, indices), default=0)
    return SCALAR_COST * places + 2 * typical(dims.product(taken_shape(x, indices, axis)))


def scatter(op: Op[a.Scatter]) -> float:
    _, indices, updates = op.inputs
    return SCALAR_COST * elements(indices) + 2 * elements(updates)


def cumulative(op: Op[a.Cumulative]) -> float:
    """Only the axes after the running one can fill vector lanes."""
    (x,) = op.inputs
    row = typical(dims.product(x.shape[op.attrs.axis + 1 :]))
    return elements(x) * (SCALAR_COST if row < _SHORTEST_VECTOR else 2)


def window(op: Op[a.Window]) -> float:
    return elements(op.outputs[0]) * typical(dims.product(op.attrs.sizes))


def window_choice(op: Op[a.WindowChoice]) -> float:
    return min(elements(op.inputs[0]), elements(op.output)) * typical(dims.product(op.attrs.window.sizes))


def dot(op: Op[a.Dot]) -> float:
    lhs, _ = factors(op)
    return sums_of_products(op.output, typical(dims.product(sizes_along(lhs.value, lhs.contracted))), op.inputs)


def conv(op: Op[a.Conv]) -> float:
    _, *summed = op.attrs.rhs_spec
    return sums_of_products(op.output, typical(dims.product(sizes_along(op.inputs[1], summed))), op.inputs)


def sums_of_products(result: Value, terms: int, read: Iterable[Value]) -> float:
    return elements(result) * terms / _PRODUCT_SPEED + sum(map(elements, read))


def factorization(op: Op[Any]) -> float:
    matrices = op.inputs[0]
    return 4 * elements(matrices) * typical(matrices.shape[-1])
