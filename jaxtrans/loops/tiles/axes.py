"""Each op's iteration domain, axis by axis, with the axis of each operand and result that runs along it."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import astuple, dataclass, field
from typing import Any, TypeAlias

from jaxtrans.ir import OPS, Constant, Op, Value
from jaxtrans.ir.builder import taken_shape
from jaxtrans.ir.ops import REDUCTIONS
from jaxtrans.loops.arrays import axis_groups

Access: TypeAlias = tuple[Value, int | None]
"""A value and its axis. With None, every tile reads or makes all of it."""

VIEWS = frozenset(["reshape", "transpose", "broadcast", "rev", "slice"])
FACTORIZATIONS = ("cholesky", "lu", "geqrf", "householder_product", "eigh", "triangular_solve", "svd")
# Fusion ends at these: their operands and results lie in memory.
BARRIERS = frozenset(["dot", "for", "while", "cond", "sort", "top_k", "fft", *FACTORIZATIONS])
_REDUCING_OPS = {combine: f"reduce_{name}" for name, combine in REDUCTIONS.items()}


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
    nested: Mapping[Op[Any], Axis] = field(default_factory=dict)
    """The ops of its regions that are cut too."""
    inner: Mapping[Value, int] = field(default_factory=dict)
    """The values of its regions that are cut too."""

    @property
    def cuts(self) -> list[tuple[Value, int]]:
        return [(value, k) for value, k in self.reads + self.writes if k is not None]


def has_effects(op: Op[Any]) -> bool:
    """Whether it might: a callee is not looked into."""
    ops = [op, *(inner for region in op.regions for inner in region.walk())]
    return any(each.name == "call" or OPS[each.name].has_effect for each in ops)


def axes(op: Op[Any]) -> Iterator[Axis]:
    """Those of a static op, outermost first."""
    if op.regions:
        largest = max(op.outputs, key=lambda y: y.type.size if isinstance(y.type.size, int) else 0, default=None)
        found = (along(op, largest, k) for k in range(len(largest.shape))) if largest else ()
        yield from filter(None, found)
    elif (rule := _broadcasting if OPS[op.name].elementwise else _RULES.get(op.name)) and _is_static(op):
        yield from (axis for axis in rule(op) if axis.cuts and all(x.shape[k] != 1 for x, k in axis.cuts))


def along(op: Op[Any], value: Value, k: int) -> Axis | None:
    """The op's axis that runs along axis `k` of one of its operands or results."""
    if not op.regions:
        return next((axis for axis in axes(op) if (value, k) in axis.cuts), None)
    if op.name not in ("for", "while", "cond") or has_effects(op) or not _is_static(op) or value.shape[k] == 1:
        return None
    try:
        return _ControlFlow(op).axis(value, k)
    except _CannotCutError:
        return None


def _is_static(op: Op[Any]) -> bool:
    return all(x.type.is_static and 0 not in x.shape for x in op.inputs + op.outputs)


def _axis(op: Op[Any], inputs: Iterable[int | None], output: int | None, **more: Any) -> Axis:
    """Inputs beyond those listed are read whole."""
    reads = zip(op.inputs, [*inputs, *[None] * len(op.inputs)])
    return Axis(tuple(reads), tuple((y, output) for y in op.outputs), **more)


def _aligned(x: Value, rank: int, k: int) -> int | None:
    """The axis of `x` that broadcasting puts at axis `k` of `rank`."""
    own = k - rank + len(x.shape)
    return own if own >= 0 and x.shape[own] != 1 else None


def _broadcasting(op: Op[Any]) -> Iterator[Axis]:
    rank = len(op.outputs[0].shape)
    return (_axis(op, [_aligned(x, rank, k) for x in op.inputs], k) for k in range(rank))


def _all_but(fixed: Callable[[Op[Any]], Iterable[int]]) -> Callable[[Op[Any]], Iterator[Axis]]:
    """For an op whose other axes keep their places. Its scalar inputs have none."""

    def rule(op: Op[Any]) -> Iterator[Axis]:
        free = sorted(set(range(len(op.inputs[0].shape))) - set(fixed(op)))
        arrays = [x for x in op.inputs + op.outputs if x.shape]
        same = (k for k in free if len({x.shape[k : k + 1] for x in arrays}) == 1)
        return (_axis(op, [k if x.shape else None for x in op.inputs], k) for k in same)

    return rule


def _last(count: int, op: Op[Any]) -> range:
    return range(len(op.inputs[0].shape) - count, len(op.inputs[0].shape))


def _reshape(op: Op[Any]) -> Iterator[Axis]:
    return (_axis(op, old[:1], new[0]) for old, new in axis_groups(op.inputs[0].shape, op.output.shape))


def _slice(op: Op[Any]) -> Iterator[Axis]:
    for k, (start, stride) in enumerate(zip(op.attrs.starts, op.attrs.strides)):
        if stride == 1:
            yield _axis(op, [k], k, shift=None if op.output.shape[k] == op.inputs[0].shape[k] else start)


def _reduce(op: Op[Any]) -> Iterator[Axis]:
    reduced = (op.attrs.axis,) if op.name.startswith("arg") else op.attrs.axes
    kept = [k for k in range(len(op.inputs[0].shape)) if k not in reduced]
    yield from (_axis(op, [k], place) for place, k in enumerate(kept))
    if op.name.startswith("reduce"):
        yield from (_axis(op, [k], None, reduction=op.name) for k in reduced)


def _dot(op: Op[Any]) -> Iterator[Axis]:
    spec, (lhs, rhs) = op.attrs, op.inputs
    pairs: list[tuple[int | None, int | None]] = [*zip(spec.lhs_batch, spec.rhs_batch)]
    pairs += [(k, None) for k in range(len(lhs.shape)) if k not in spec.lhs_batch + spec.lhs_contracting]
    pairs += [(None, k) for k in range(len(rhs.shape)) if k not in spec.rhs_batch + spec.rhs_contracting]
    yield from (_axis(op, pair, k) for k, pair in enumerate(pairs))
    contracted = zip(spec.lhs_contracting, spec.rhs_contracting)
    yield from (_axis(op, pair, None, reduction="reduce_sum") for pair in contracted)


def _indexed(op: Op[Any]) -> Iterator[Axis]:
    """The axes of what `take` reads and `put` writes."""
    is_put, first = op.name == "put", op.attrs.axis
    x, indices = op.inputs[0], op.inputs[1 + is_put :]
    rank = len(taken_shape(x, indices, first))
    end = rank - (len(x.shape) - first - len(indices))
    for k in range(rank):
        updates = [_aligned(op.inputs[1], rank, k)] if is_put else []
        if not first <= k < end:
            own = k if k < first else k - rank + len(x.shape)
            yield _axis(op, [own, *updates], own if is_put else k)
            continue
        spread = [None, *updates, *(_aligned(index, end, k) for index in indices)]
        if not is_put:
            yield _axis(op, spread, k)
        elif op.attrs.combine in _REDUCING_OPS:
            yield _axis(op, spread, None, reduction=_REDUCING_OPS[op.attrs.combine])


_RULES: dict[str, Callable[[Op[Any]], Iterable[Axis]]] = {
    **dict.fromkeys(("broadcast", "empty"), _broadcasting),
    "bitcast": lambda op: _broadcasting(op) if op.output.shape == op.inputs[0].shape else (),
    "reshape": _reshape,
    "transpose": lambda op: (_axis(op, [old], k) for k, old in enumerate(op.attrs.axes)),
    "slice": _slice,
    "pad": _all_but(lambda op: (k for k, edges in enumerate(zip(*astuple(op.attrs))) if any(edges))),
    **dict.fromkeys(("rev", "dynamic_slice", "update_slice"), _all_but(lambda op: op.attrs.axes)),
    **dict.fromkeys(
        "concatenate sort top_k cumsum cumprod cummax cummin".split(), _all_but(lambda op: [op.attrs.axis])
    ),
    **dict.fromkeys((*_REDUCING_OPS.values(), "argmax", "argmin"), _reduce),
    "dot": _dot,
    **dict.fromkeys(("take", "put"), _indexed),
    "fft": _all_but(lambda op: _last(len(op.attrs.lengths), op)),
    **dict.fromkeys(FACTORIZATIONS, _all_but(lambda op: _last(2, op))),
}


class _CannotCutError(Exception):
    pass


class _ControlFlow:
    """Follows an axis through the regions of a loop or a branch. No item along it may depend on another."""

    def __init__(self, op: Op[Any]) -> None:
        self._op = op
        self._ops = [inner for region in op.regions for inner in region.ops]
        self._own = {x for region in op.regions for x in region.params} | {y for x in self._ops for y in x.outputs}
        self._touching: dict[Value, list[Op[Any]]] = defaultdict(list)
        for inner in self._ops:
            for value in inner.uses + inner.outputs:
                self._touching[value].append(inner)
        count = len(op.outputs)
        self._bodies = op.regions[op.name == "while" :]
        self._initial = () if op.name == "cond" else op.inputs[len(op.inputs) - count :]
        # The values that stand for one result, from its first value on.
        rows = [op.outputs, self._initial, *(r.params[len(r.params) - count :] for r in op.regions)]
        self._slots = list(zip(*filter(None, rows), *(body.results for body in self._bodies)))
        self._nested: dict[Op[Any], Axis] = {}
        self._inner: dict[Value, int] = {}
        self._carried: dict[int, int] = {}

    def axis(self, value: Value, k: int) -> Axis:
        op, pending = self._op, [(value, k)]
        for x, place in pending:
            if x in self._inner or (x not in self._own and (x, place) != (value, k)):
                continue
            self._inner[x] = place
            for slot in (slot for slot, values in enumerate(self._slots) if x in values):
                self._carried.setdefault(slot, place)
                pending += [(other, place) for other in self._slots[slot]]
            for inner in (inner for inner in self._touching[x] if inner not in self._nested):
                self._nested[inner] = self._cut(inner, x, place)
                pending += self._nested[inner].cuts
        del self._inner[value]
        carried = [self._carried.get(slot) for slot in range(len(self._slots))]
        uses = [(x, place) for values, place in zip(self._slots, carried) for x in values if x in self._own]
        uses += [use for body in self._bodies for use in zip(body.results, carried)]
        for inner in self._ops:
            found = self._nested.get(inner)
            uses += found.reads + found.writes if found else [(x, None) for x in inner.uses]
        if not self._carried or any(x in self._own and self._inner.get(x) != place for x, place in uses):
            raise _CannotCutError
        inputs = zip(op.inputs, [None] * (len(op.inputs) - len(self._initial)) + carried)
        reads = *inputs, *dict.fromkeys(use for use in uses if use[0] not in self._own)
        return Axis(reads, tuple(zip(op.outputs, carried)), nested=self._nested, inner=self._inner)

    def _cut(self, inner: Op[Any], x: Value, k: int) -> Axis:
        axis = along(inner, x, k)
        if axis is None or axis.shift is not None or (axis.reduction and not self._is_any_running(inner)):
            raise _CannotCutError
        return axis

    def _is_any_running(self, reduction: Op[Any]) -> bool:
        """Whether it is the test of a vmapped while loop, in which an item that has ended keeps its values."""
        if self._op.name != "while" or reduction.name != "reduce_or":
            return False
        test, body = self._op.regions
        if test.results != reduction.outputs or len(self._touching[reduction.output]) > 1:
            return False
        makers = {y: inner for inner in self._ops for y in inner.outputs}
        twins = dict(zip(test.params, body.params))

        def is_same(a: Value, b: Value) -> bool:
            if isinstance(a, Constant) and isinstance(b, Constant):
                return a.type == b.type and a.array.tobytes() == b.array.tobytes()
            if a not in twins and (x := makers.get(a)) and (y := makers.get(b)) and not x.regions:
                is_alike = (x.name, x.attrs, a.type, len(x.inputs)) == (y.name, y.attrs, b.type, len(y.inputs))
                if is_alike and x.outputs.index(a) == y.outputs.index(b) and all(map(is_same, x.inputs, y.inputs)):
                    twins[a] = b
            return twins.get(a, a) is b

        def is_kept(old: Value, new: Value) -> bool:
            choice = makers.get(new)
            if not choice or choice.name != "where" or choice.inputs[2] is not old:
                return new is old
            mask, running = choice.inputs[0], reduction.inputs[0]
            while not is_same(running, mask) and (view := makers.get(mask)) and view.name in ("reshape", "broadcast"):
                mask = view.inputs[0]
            return is_same(running, mask)

        return all(map(is_kept, body.params, body.results))
