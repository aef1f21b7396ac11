"""Builds regions op by op, and copies them with changes."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, TypeAlias

from jaxtrans.ir import attrs as a
from jaxtrans.ir.dims import Dim
from jaxtrans.ir.nodes import Constant, Module, Op, Region, Span, Value
from jaxtrans.ir.ops import COMPARISONS
from jaxtrans.ir.shapes import replaced, taken_shape
from jaxtrans.ir.types import BOOL, DType, Type, broadcast_shapes

Rule: TypeAlias = Callable[["Builder", Op[Any]], Sequence[Value] | None]
"""Given an op whose inputs and regions are rewritten: the values that replace its outputs, or None to keep it."""


class Builder:
    """Appends ops to the innermost open region."""

    def __init__(self) -> None:
        # The span that new ops get.
        self.span: Span | None = None
        self._open: list[list[Op[Any]]] = []
        self._producers: dict[Value, Op[Any]] = {}

    def producer(self, value: Value) -> Op[Any] | None:
        """The op that defines `value`; None for a parameter or a constant."""
        return self._producers.get(value)

    def match(self, value: Value, *names: str) -> Op[Any] | None:
        """The op that defines `value`, if it has one of these names."""
        op = self._producers.get(value)
        return op if op is not None and op.name in names else None

    def region(self, params: Iterable[Value], build: Callable[..., Iterable[Value]]) -> Region:
        """A region of the ops that `build(*params)` adds, with the results that it returns."""
        params, span = tuple(params), self.span
        self._open.append([])
        try:
            results = tuple(build(*params))
        finally:
            ops, self.span = self._open.pop(), span
        return Region(params, tuple(ops), results)

    def add(self, op: Op[Any]) -> tuple[Value, ...]:
        """Adds a finished op. Use the values that this returns, which need not be the op's own outputs."""
        self._open[-1].append(op)
        for output in op.outputs:
            self._producers[output] = op
        return op.outputs

    def emit(
        self,
        name: str,
        inputs: Iterable[Value],
        types: Iterable[Type],
        attrs: object = None,
        regions: Iterable[Region] = (),
    ) -> tuple[Value, ...]:
        """Adds an op with outputs of the given types."""
        return self.add(Op(name, tuple(inputs), tuple(map(Value, types)), attrs, tuple(regions), self.span))

    def op(self, name: str, inputs: Iterable[Value], type: Type, attrs: object = None) -> Value:
        """Adds an op with one output."""
        return self.add(Op(name, tuple(inputs), (Value(type),), attrs, (), self.span))[0]

    def inline(self, region: Region, arguments: Sequence[Value], rule: Rule | None = None) -> list[Value]:
        """Adds a copy of `region`'s ops, each offered to `rule` first, and returns its results."""
        return self._copy(region, arguments, rule, {})

    def copy(self, region: Region, rule: Rule | None = None, captured: Mapping[Value, Value] | None = None) -> Region:
        """A copy of `region`, with each op offered to `rule` first. `captured` replaces outer values."""
        return self._copy_region(region, rule, dict(captured or {}))

    def _twin(self, value: Value) -> Value:
        return Value(value.type, value.name)

    def _copy_region(self, region: Region, rule: Rule | None, copies: dict[Value, Value]) -> Region:
        params = [self._twin(param) for param in region.params]
        return self.region(params, lambda *params: self._copy(region, params, rule, copies))

    def _copy(
        self, region: Region, arguments: Sequence[Value], rule: Rule | None, copies: dict[Value, Value]
    ) -> list[Value]:
        outer_span = self.span
        copies.update(zip(region.params, arguments, strict=True))
        for op in region.ops:
            self.span = op.span or outer_span
            regions = tuple([self._copy_region(inner, rule, copies) for inner in op.regions])
            inputs = tuple([copies.get(value, value) for value in op.inputs])
            outputs = tuple([self._twin(value) for value in op.outputs])
            copy = Op(op.name, inputs, outputs, op.attrs, regions, self.span)
            results = rule(self, copy) if rule else None
            for old, new in zip(op.outputs, self.add(copy) if results is None else results, strict=True):
                copies[old] = new
                if new.name is None and new in self._producers:
                    new.name = old.name
        self.span = outer_span
        return [copies.get(value, value) for value in region.results]

    def elementwise(self, name: str, *operands: Value | complex, attrs: object = None) -> Value:
        """An elementwise op whose result has its operands' dtype, or is a bool. Numbers take that dtype too."""
        typed = operands[1:] if name == "where" else operands
        dtype = next(operand.dtype for operand in typed if isinstance(operand, Value))
        inputs = [operand if isinstance(operand, Value) else Constant(operand, dtype) for operand in operands]
        result = BOOL if name in COMPARISONS or name == "is_finite" else dtype
        return self.op(name, inputs, Type(broadcast_shapes(value.shape for value in inputs), result), attrs)

    def convert(self, x: Value, dtype: DType) -> Value:
        """`x` as another dtype."""
        return x if x.dtype is dtype else self.op("convert", [x], Type(x.shape, dtype))

    def reshape(self, x: Value, shape: Iterable[Dim]) -> Value:
        """`x` in another shape."""
        shape = tuple(shape)
        return x if x.shape == shape else self.op("reshape", [x], Type(shape, x.dtype))

    def broadcast(self, x: Value, shape: Iterable[Dim]) -> Value:
        """As NumPy's `broadcast_to`."""
        shape = tuple(shape)
        return x if x.shape == shape else self.op("broadcast", [x], Type(shape, x.dtype))

    def full(self, type: Type, fill: complex) -> Value:
        """An array with one value everywhere."""
        return self.broadcast(Constant(fill, type.dtype), type.shape)

    def size(self, dim: Dim, dtype: DType) -> Value:
        """A dimension as an integer scalar."""
        return Constant(dim, dtype) if isinstance(dim, int) else self.op("dimension", [], Type((), dtype), a.Size(dim))

    def transpose(self, x: Value, axes: Iterable[int]) -> Value:
        """As NumPy's `transpose`."""
        axes = tuple(axes)
        if axes == tuple(range(len(axes))):
            return x
        return self.op("transpose", [x], Type(tuple(x.shape[axis] for axis in axes), x.dtype), a.Axes(axes))

    def slice_axis(self, x: Value, axis: int, start: Dim, stop: Dim) -> Value:
        """`x[start:stop]` along one axis."""
        rank = len(x.shape)
        attrs = a.Slice(replaced((0,) * rank, axis, start), replaced(x.shape, axis, stop), (1,) * rank)
        return self.op("slice", [x], Type(replaced(x.shape, axis, stop - start), x.dtype), attrs)

    def concatenate(self, parts: Sequence[Value], axis: int) -> Value:
        """As NumPy's `concatenate`."""
        shape = replaced(parts[0].shape, axis, sum(part.shape[axis] for part in parts))
        return self.op("concatenate", parts, Type(shape, parts[0].dtype), a.Axis(axis))

    def take(self, x: Value, indices: Sequence[Value], attrs: a.Take) -> Value:
        """The `take` op."""
        return self.op("take", [x, *indices], Type(taken_shape(x, indices, attrs.axis), x.dtype), attrs)


def rewrite(module: Module, rule: Rule | None, builder: Callable[[], Builder] = Builder) -> Module:
    """A copy of `module` in which every op of every function has been offered to `rule`."""
    return module.with_bodies(lambda body: builder().copy(body, rule))
