"""Skips the last columns of a tile where a mask blanks them, as it does in causal attention.

    p = softmax(where(mask, q @ k.T, -inf))      ->      live = 1 + the last column in which the mask holds
    y = p @ v                                            p, rest = the same of q @ k[:live].T, and of -inf
                                                         y = p @ v[:live] + rest * sum(v[live:])

All blank columns are alike, so one stands for them. Nothing is assumed of its value: an infinite `v` still gives NaN.
"""

import itertools
from collections.abc import Iterator
from dataclasses import replace
from typing import Any, NamedTuple

from jaxtrans.ir import Builder, Constant, Dim, Module, Op, Region, Type, Value, dims
from jaxtrans.ir import attrs as a
from jaxtrans.ir.dims import typical
from jaxtrans.ir.ops import REDUCTIONS
from jaxtrans.ir.shapes import replaced
from jaxtrans.ir.types import I32
from jaxtrans.loops.machine import current_machine
from jaxtrans.loops.nodes import Extent
from jaxtrans.loops.tiles.axes import Axis, Cut, along
from jaxtrans.simplify.dead_code import remove_dead_code

# A fill below this is meant to vanish in an exponential. Other masks, such as dropout's, rarely blank a whole column.
_HIGHEST_FILL = -1e3


def without_blanks(module: Module) -> Module:
    numbers = itertools.count()

    def visit(region: Region, is_tile: bool = False) -> Region:
        ops = [
            replace(op, regions=tuple(visit(x, op.name == "tiles") for x in op.regions)) if op.regions else op
            for op in region.ops
        ]
        region = replace(region, ops=tuple(ops))
        for choice in list(_choices(region)) if is_tile else ():
            if choice in region.ops and (users := _users_along(region, choice)):
                region = _Splitter(region, choice, f"#live {next(numbers)}").split(users)
        return region

    changed = module.with_bodies(visit)
    return remove_dead_code(changed) if next(numbers) else module


def _choices(tile: Region) -> Iterator[Op[Any]]:
    """Those that blank a product, with a mask that differs from tile to tile."""
    own, from_products = set(tile.params), set[Value]()
    for op in tile.ops:
        own.update(() if own.isdisjoint(op.inputs) else op.outputs)
        from_products.update(op.outputs if op.name == "dot" or not from_products.isdisjoint(op.inputs) else ())
        if op.name != "where" or len(op.output.shape) < 2 or op.output.dtype.kind != "float":
            continue
        (mask, x, fill), (*_, rows, columns) = op.inputs, op.output.shape
        is_low = isinstance(fill, Constant) and not fill.shape and float(fill.array) < _HIGHEST_FILL
        is_wide = (
            typical(columns) >= current_machine().least_blanked and 8 * typical(rows) >= current_machine().least_blanked
        )
        if is_low and is_wide and mask in own and x in from_products and mask.shape[-1:] == x.shape[-1:] == (columns,):
            yield op


def _is_plain(op: Op[Any], axis: Axis | None) -> bool:
    if axis is None or op.regions or len(op.outputs) != 1 or op.name == "slice":
        return False
    return axis.start is None and len({x.shape[k] for x, k in axis.cuts}) == 1


def _users_along(region: Region, choice: Op[Any]) -> dict[Op[Any], Axis] | None:
    """The ops that have the choice's columns, provided that they treat all alike and end by reducing them."""
    columns = {choice.output: len(choice.output.shape) - 1}
    users = {}
    for op in (op for op in region.ops if not columns.keys().isdisjoint(op.uses)):
        axis = along(op, next(Cut(x, columns[x]) for x in op.uses if x in columns))
        if axis is None or not _is_plain(op, axis) or any(columns.get(x, k) != k for x, k in axis.reads):
            return None
        others = [x for x, k in axis.reads if k is not None and x not in columns]
        if others and not (op.name == "dot" and axis.reduction):
            return None
        if axis.reduction not in (None, "reduce_sum", "reduce_max", "reduce_min") or op.name == "put":
            return None
        users[op] = axis
        columns.update((y, k) for y, k in axis.writes if k is not None)
    return users if columns.keys().isdisjoint(region.results) else None


class _Halves(NamedTuple):
    live: Value
    blank: Value
    """One column."""


class _Splitter:
    def __init__(self, region: Region, choice: Op[Any], key: str) -> None:
        self._region, self._choice, self._builder = region, choice, Builder()
        self._makers = {y: op for op in region.ops for y in op.outputs}
        self._length = choice.output.shape[-1]
        self._live = dims.variable(Extent.up_to(self._length, key, "live"))
        self._halves: dict[Value, _Halves] = {}

    def split(self, users: dict[Op[Any], Axis]) -> Region:
        def build() -> tuple[Value, ...]:
            for op in self._region.ops:
                self._builder.span = op.span
                if op is self._choice:
                    self._start()
                elif op in users:
                    self._follow(op, users[op])
                else:
                    self._builder.add(op)
            return self._region.results

        return replace(self._builder.region((), build), params=self._region.params)

    def _start(self) -> None:
        b, (mask, _, fill), result = self._builder, self._choice.inputs, self._choice.output
        self._columns, length = b.op("iota", [], Type((self._length,), I32)), b.size(self._length, I32)
        marked = b.elementwise("where", mask, self._columns, 0)
        last = b.op("reduce_max", [marked], Type((), I32), a.Axes(tuple(range(len(marked.shape)))))
        in_vectors = b.elementwise("add", b.elementwise("or", last, 2 * current_machine().vector_lanes - 1), 1)
        self._count = b.elementwise("min", in_vectors, length)
        b.emit("extent", [self._count], [], a.Size(self._live))
        self._blanks = b.elementwise("sub", length, self._count)
        blank = b.broadcast(fill, (*result.shape[:-1], 1))
        self._halves[result] = _Halves(self._prefix(result, len(result.shape) - 1), blank)

    def _prefix(self, x: Value, k: int | None) -> Value:
        """The live columns of `x`, computed from those of its operands if it can be."""
        if k is None:
            return x
        op = self._makers.get(x)
        axis = op and along(op, Cut(x, k))
        if op and axis and _is_plain(op, axis):
            return self._on_columns(op, axis, [self._prefix(*access) for access in axis.reads], self._live)
        return self._builder.slice_axis(x, k, 0, self._live)

    def _on_columns(self, op: Op[Any], axis: Axis, inputs: list[Value], count: Dim) -> Value:
        ((y, k),) = axis.writes
        result = self._builder.op(
            op.name, inputs, Type(y.shape if k is None else replaced(y.shape, k, count), y.dtype), op.attrs
        )
        result.name = y.name
        return result

    def _follow(self, op: Op[Any], axis: Axis) -> None:
        b = self._builder
        operands = [self._halves.get(x) or self._other(x, k) for x, k in axis.reads]
        live = self._on_columns(op, axis, [x.live for x in operands], self._live)
        blank = self._on_columns(op, axis, [x.blank for x in operands], 1)
        if not axis.reduction:
            self._halves[op.output] = _Halves(live, blank)
            return
        combine = REDUCTIONS[axis.reduction.removeprefix("reduce_")]
        if combine == "add" and all(x in self._halves for x in op.inputs):
            blank = b.elementwise("mul", blank, b.convert(self._blanks, blank.dtype))
        rest = b.elementwise(
            "where", b.elementwise("gt", self._blanks, 0), blank, Constant(blank.dtype.identity(combine))
        )
        b.add(Op(combine, (live, rest), op.outputs, None, (), op.span))

    def _other(self, x: Value, k: int | None) -> _Halves:
        """An operand that has no such columns, or else the other factor of a product, whose blank ones are summed."""
        if k is None:
            return _Halves(x, x)
        b, shape = self._builder, replaced(x.shape, k, 1)
        is_blank = b.reshape(
            b.elementwise("ge", self._columns, self._count), (self._length, *(1,) * len(x.shape[k + 1 :]))
        )
        kept = Type(x.shape[:k] + x.shape[k + 1 :], x.dtype)
        total = b.op("reduce_sum", [b.elementwise("where", is_blank, x, 0)], kept, a.Axes((k,)))
        return _Halves(b.slice_axis(x, k, 0, self._live), b.reshape(total, shape))
