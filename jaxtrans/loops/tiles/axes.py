"""The axes along which an op can be cut into tiles: those of its kind, and those through a loop or a branch."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from jaxtrans.ir import OPS, Op, Value
from jaxtrans.ir.control import as_loop
from jaxtrans.ir.dims import typical
from jaxtrans.ir.ops import PRODUCTS
from jaxtrans.loops.tiles.batched_while import is_batched_test


class Access(NamedTuple):
    value: Value
    axis: int | None
    """With None, every tile reads or makes all of the value."""


class Cut(NamedTuple):
    """A value of which each tile has a part."""

    value: Value
    axis: int


@dataclass(frozen=True, eq=False)
class Axis:
    """An axis along which an op can be cut."""

    reads: tuple[Access, ...]
    """The inputs in order, and then what the regions use from outside."""
    writes: tuple[Access, ...]
    reduction: str | None = None
    """The op that joins the results of the tiles, if this axis is reduced."""
    shift: int | None = None
    """The start of a slice that shortens the axis."""
    start: int | None = None
    """The position of an input that says where the output starts."""
    nested: Mapping[Op[Any], Axis] = field(default_factory=dict)
    """The ops of its regions that are cut too."""
    inner: Mapping[Value, int] = field(default_factory=dict)
    """The values of its regions that are cut too."""

    @property
    def cuts(self) -> list[Cut]:
        return [Cut(value, axis) for value, axis in self.reads + self.writes if axis is not None]

    @classmethod
    def uncut(cls, op: Op[Any]) -> Axis:
        """For an op that every tile runs whole."""
        return cls(tuple(Access(x, None) for x in op.inputs), tuple(Access(y, None) for y in op.outputs))


def ends_fusion(op: Op[Any]) -> bool:
    """Whether its operands and results lie in memory. A reduction is dense too, but takes in the loop before it."""
    is_reduction = op.name.startswith(("reduce_", "arg"))
    return op.name in PRODUCTS or op.name in ("for", "while", "cond") or (OPS[op.name].is_dense and not is_reduction)


def has_effects(op: Op[Any]) -> bool:
    """Whether it might: a callee is not looked into."""
    ops = [op, *(inner for region in op.regions for inner in region.walk())]
    return any(each.name == "call" or OPS[each.name].has_effect for each in ops)


def axes(op: Op[Any]) -> Iterator[Axis]:
    """Outermost first."""
    if op.regions:
        largest = max(op.outputs, key=lambda y: typical(y.type.size), default=None)
        if largest:
            yield from filter(None, (along(op, Cut(largest, k)) for k in range(len(largest.shape))))
    elif _has_elements(op):
        for own in OPS[op.name].axes(op):
            reads, writes = tuple(map(Access, op.inputs, own.inputs)), tuple(map(Access, op.outputs, own.outputs))
            axis = Axis(reads, writes, own.reduction, own.shift, own.start)
            if axis.cuts and all(value.shape[k] != 1 for value, k in axis.cuts):
                yield axis


def along(op: Op[Any], cut: Cut) -> Axis | None:
    """The op's axis that cuts one of its operands or results in this way."""
    if not op.regions:
        return next((axis for axis in axes(op) if cut in axis.cuts), None)
    if op.name not in ("for", "while", "cond") or has_effects(op) or not _has_elements(op):
        return None
    return None if cut.value.shape[cut.axis] == 1 else _ThroughRegions(op).axis(cut)


def _has_elements(op: Op[Any]) -> bool:
    return all(0 not in x.shape for x in op.inputs + op.outputs)


class _ThroughRegions:
    """Follows one axis through the regions of a loop or a branch. No item along it may depend on another."""

    def __init__(self, op: Op[Any]) -> None:
        self._op, self._loop = op, as_loop(op)
        self._ops = [inner for region in op.regions for inner in region.ops]
        self._own = {x for region in op.regions for x in region.params} | {y for x in self._ops for y in x.outputs}
        self._touching: dict[Value, list[Op[Any]]] = defaultdict(list)
        for inner in self._ops:
            for value in inner.uses + inner.outputs:
                self._touching[value].append(inner)
        self._bodies = (self._loop.body,) if self._loop else op.regions
        self._stand_ins = self._values_by_output()
        self._nested: dict[Op[Any], Axis] = {}
        self._inner: dict[Value, int] = {}
        self._output_axes: list[int | None] = [None] * len(op.outputs)

    def _values_by_output(self) -> list[tuple[Value, ...]]:
        """For each output, all the values that stand for it and so have to be cut alike."""
        if self._loop is None:
            return list(zip(self._op.outputs, *(branch.results for branch in self._op.regions)))
        if self._loop.test:
            return [(*carry, tested) for carry, tested in zip(self._loop.carries, self._loop.test.params)]
        return list(map(tuple, self._loop.carries))

    def axis(self, start: Cut) -> Axis | None:
        """`start` is one of the op's operands or results."""
        if not self._spread(start) or all(axis is None for axis in self._output_axes):
            return None
        accesses = self._accesses()
        if any(value in self._own and self._inner.get(value) != axis for value, axis in accesses):
            return None
        if self._loop:
            input_axes = [*(None for _ in self._loop.operands(self._op.inputs).bounds), *self._output_axes]
        else:
            input_axes = [None]
        from_outside = dict.fromkeys(access for access in accesses if access.value not in self._own)
        reads = (*map(Access, self._op.inputs, input_axes), *from_outside)
        writes = tuple(map(Access, self._op.outputs, self._output_axes))
        return Axis(reads, writes, nested=self._nested, inner=self._inner)

    def _spread(self, start: Cut) -> bool:
        """Cuts every value and op that the axis reaches. False if one of those ops cannot be cut."""
        pending = [start]
        for cut in pending:
            if cut.value in self._inner or (cut.value not in self._own and cut != start):
                continue
            self._inner[cut.value] = cut.axis
            for position, values in enumerate(self._stand_ins):
                if cut.value in values:
                    pending += [Cut(other, cut.axis) for other in values]
                    if self._output_axes[position] is None:
                        self._output_axes[position] = cut.axis
            for inner in self._touching[cut.value]:
                if inner in self._nested:
                    continue
                axis = along(inner, cut)
                if axis is None or axis.shift is not None or axis.start is not None:
                    return False
                if axis.reduction and not is_batched_test(self._op, inner):
                    return False
                self._nested[inner] = axis
                pending += axis.cuts
        del self._inner[start.value]
        return True

    def _accesses(self) -> list[Access]:
        """How each op and each result of the regions needs its values to be cut."""
        by_output = zip(self._stand_ins, self._output_axes)
        accesses = [Access(x, axis) for values, axis in by_output for x in values if x in self._own]
        accesses += [access for body in self._bodies for access in map(Access, body.results, self._output_axes)]
        for inner in self._ops:
            found = self._nested.get(inner)
            accesses += found.reads + found.writes if found else [Access(x, None) for x in inner.uses]
        return accesses
