"""What tiling a group gains: the memory traffic that it saves and the work that it shares, less what it repeats."""

import math
from collections import Counter
from typing import Any

from jaxtrans.ir import OPS, Constant, Op, Value, dims
from jaxtrans.ir.builder import taken_shape
from jaxtrans.ir.dims import typical
from jaxtrans.loops import machine
from jaxtrans.loops.costs import op_cost
from jaxtrans.loops.target import Target
from jaxtrans.loops.tiles.axes import BARRIERS, FACTORIZATIONS, VIEWS, Axis
from jaxtrans.loops.tiles.groups import Group

_RUNNING = ("cumsum", "cumprod", "cummax", "cummin")
_UPDATES = ("put", "update_slice")
_LIVE_BUFFERS = 4


def _size(x: Value) -> int:
    return typical(x.type.size)


def _bytes(x: Value) -> int:
    return _size(x) * x.dtype.numpy.itemsize


def _trips(op: Op[Any]) -> int:
    if op.name == "for" and isinstance(start := op.inputs[0], Constant) and isinstance(stop := op.inputs[1], Constant):
        return max(int(stop.array) - int(start.array), 0)
    return machine.TYPICAL_TRIPS if op.name in ("for", "while") else 1


def _work(op: Op[Any]) -> float:
    if op.regions:
        return _trips(op) * sum(_work(inner) for region in op.regions for inner in region.ops)
    if op.name in (*VIEWS, "empty", "dynamic_slice") or not op.inputs or not op.outputs:
        return 0
    x = op.inputs[0]
    if op.name == "dot":
        depth = typical(dims.product(x.shape[k] for k in op.attrs.lhs_contracting))
        return _size(op.output) * depth / machine.PRODUCT_SPEED + _size(x) + _size(op.inputs[1])
    if op.name in ("put", "take"):
        indices = op.inputs[1 + (op.name == "put") :]
        scalar = max(map(_size, indices), default=0) * machine.SCALAR_COST
        return scalar + 2 * typical(dims.product(taken_shape(x, indices, op.attrs.axis)))
    if op.name == "update_slice":
        return _size(op.inputs[1])
    if OPS[op.name].elementwise:
        return _size(op.outputs[0]) * op_cost(op.name)
    if op.name in _RUNNING:
        return _size(x) * (machine.SCALAR_COST if _run(x, op.attrs.axis + 1) < machine.VECTOR_LANES else 2)
    costs = {"sort": machine.SORT_COST, "fft": machine.FFT_COST}
    return _size(x) * (4 * typical(x.shape[-1]) if op.name in FACTORIZATIONS else costs.get(op.name, 1))


def is_large(op: Op[Any]) -> bool:
    """Whether a group that starts with it can gain anything."""
    has_large_array = any(_bytes(x) > machine.L2_CACHE for x in op.inputs + op.outputs)
    return has_large_array or (op.name in ("for", "while", "put") and _work(op) > machine.THREAD_WORK)


def _spill(footprint: float, cache: int) -> float:
    """The share of the accesses that miss."""
    return max(0, 1 - cache / max(footprint, 1))


def _misses(footprint: float) -> float:
    return _spill(footprint, machine.L2_CACHE) + 2 * _spill(footprint, machine.L3_CACHE)


class Model:
    """The costs of one group, in simple operations."""

    def __init__(self, group: Group, target: Target) -> None:
        self._group, self._target = group, target
        self._makers = {y: op for op in group.members for y in op.outputs}
        self._reduces = any(axis.reduction for axis in group.members.values())
        self._work = sum(map(_work, group.members))
        # Bytes of buffers, and those that go to memory and back without tiles: in all, and in each step of a loop.
        self._buffers: list[int] = []
        self._traffic = self._step_traffic = 0.0
        # Work that one thread does without tiles, work that every tile repeats, and work for a row of the halo.
        self._serial = self._repeated = self._halo = 0.0
        self._edges = {(x, k) for axis in group.members.values() for x, k in axis.cuts if x not in self._makers}
        self._edges |= {(y, k) for y, k in group.exports.items() if k is not None}
        # The elements and the runs of each sine, which the library is faster at, but only on short arrays.
        self._sines: list[tuple[int, int]] = []
        self._count_buffers()
        for op, axis in group.members.items():
            self._count(op, axis, 1)
            low, high = group.halos[op]
            self._halo += (high - low) * _work(op) / group.length
        self._repeated += 3 * machine.BYTE_COST * sum(_bytes(y) for y, k in group.exports.items() if k is None)
        self._footprint = sum(sorted(self._buffers)[-_LIVE_BUFFERS:])

    def _source(self, x: Value) -> Value:
        while x in self._makers and self._makers[x].name in VIEWS:
            x = self._makers[x].inputs[0]
        return x

    def _count_buffers(self) -> None:
        members, reads = self._group.members, Counter[Value]()
        stored: set[Value] = set()
        for op, axis in members.items():
            if op.name in BARRIERS:
                reads.update({self._source(x) for x, k in axis.reads if k is not None})
            if op.name in BARRIERS or op.name in _UPDATES + _RUNNING:
                stored.update(y for y, k in axis.writes if k is not None)
        shifts = Counter(self._source(op.inputs[0]) for op, axis in members.items() if axis.shift is not None)
        stored.update(x for x in (*reads, *(x for x in shifts if shifts[x] > 1)) if x in self._makers)
        exported = set(map(self._source, self._group.exports))
        for x in stored | set(reads):
            passes = 2 + max(reads[x] - 1, 0) if x in stored and x not in exported else reads[x] - (x not in stored)
            self._traffic += passes * _bytes(x) * machine.BYTE_COST
            self._buffers += [_bytes(x)] * (passes > 0)
        # What an op leaves in a tile's own buffer is then copied out. An update in place becomes a copy too.
        copied = [y for y, k in self._group.exports.items() if k is not None and self._source(y) in stored]
        self._copies = sum(map(_bytes, copied)) * machine.BYTE_COST
        self._copies += 3 * sum(_bytes(op.output) for op in members if op.name in _UPDATES and self._is_in_place(op))
        # Without tiles, all but one of these would be computed where they are used.
        lazy = sorted(_bytes(y) for y, k in self._group.exports.items() if self._source(y) not in stored)
        self._traffic -= sum(lazy[:-1]) * machine.BYTE_COST

    def _is_in_place(self, update: Op[Any]) -> bool:
        return update.inputs[0] not in self._makers and _work(update) < _size(update.output)

    def _count(self, op: Op[Any], axis: Axis, runs: int) -> None:
        if op.name == "dot":
            whole = sum(_bytes(x) for x, k in axis.reads if k is None)
            self._repeated += runs * whole * machine.BYTE_COST
        elif (
            f"{op.name}_each" in self._target.routines and OPS[op.name].elementwise and op.output.dtype.kind == "float"
        ):
            self._sines.append((_size(op.output), runs))
        elif op.name in ("put", *_RUNNING) and runs == 1 and op.attrs.axis == 0:
            self._serial += _work(op) + self._inlined_work(op)
        elif op.regions:
            runs *= _trips(op)
            for inner in (inner for region in op.regions for inner in region.ops):
                if inner not in axis.nested:
                    self._repeated += runs * _work(inner)
                    continue
                self._count(inner, axis.nested[inner], runs)
                is_stored = inner.name == "dot" or not set(inner.outputs).isdisjoint(op.regions[-1].results)
                if is_stored and inner.name not in _UPDATES:
                    self._buffers += map(_bytes, inner.outputs)
                    self._step_traffic += 2 * runs * sum(map(_bytes, inner.outputs)) * machine.BYTE_COST
            if op.name != "cond" and _work(op) < _trips(op) * machine.THREAD_WORK:
                self._serial += _work(op)
            self._repeated += runs * machine.SCALAR_COST * (1 + len(axis.nested))

    def _inlined_work(self, op: Op[Any]) -> float:
        """Of the operands that lowering computes in the op's own loop."""
        found = [op]
        for user in found:
            makers = dict.fromkeys(self._makers[x] for x in user.inputs if x in self._makers)
            found += [maker for maker in makers if maker.name not in BARRIERS and maker not in found]
        return sum(map(_work, found[1:]))

    def best(self) -> tuple[float, int]:
        """The gain beyond the model's error, and the size that gives it."""
        length = self._group.length
        sizes = {k for low in range(1, math.isqrt(length) + 1) if length % low == 0 for k in (low, length // low)}
        sizes |= {size for k in range(length.bit_length()) for size in (1 << k, -(-length >> k))}
        margin = machine.LEAST_TILING_GAIN * (self._work + self._traffic) + machine.THREAD_WORK
        return max((self._gain(size) - margin, size) for size in sizes - {length})

    def _gain(self, size: int) -> float:
        length, work, footprint = self._group.length, self._work, self._footprint
        count, part = -(-length // size), footprint * size / length
        # A tile of one is cut again, along another axis.
        gain = (self._traffic + self._step_traffic) * (_misses(footprint) - _misses(part) * (size > 1 or self._reduces))
        gain += self._step_traffic / 2 * (_spill(footprint, machine.L1_CACHE) - _spill(part, machine.L1_CACHE))
        for elements, times in self._sines:
            is_shortened = elements * size / length <= machine.LONGEST_ROUTINE_MAP < elements
            gain += is_shortened * 2 * machine.FUNCTION_COST * elements * times
        if any(op.name == "while" for op in self._group.members):
            # A tile runs until its slowest item ends, and the slowest of many is slower.
            gain += work / 2 * (1 - math.log(size) / math.log(length))
        cost = count * (machine.TILE_COST + self._halo) + (count - 1) * self._repeated
        # Where the last tile overlaps, all results are copied out, and the terms of a reduction are masked.
        cost += work * (count * size / length - 1) + self._copies / 2 + work / 16 * bool(length % size)
        if self._target.threads:
            gain += self._serial * (1 - 1 / machine.CORES)
            cost += work / count / machine.THREAD_TRIPS + work * (count % machine.CORES) / count
        runs = {(x, k): _run(x, k) * size / length for x, k in self._edges}
        for (x, k), run in runs.items():
            if dims.product(x.shape[:k]) != 1:
                cost += _bytes(x) * machine.BYTE_COST * machine.STREAM_RUN / (run * x.dtype.numpy.itemsize)
        # What does not fill a vector runs an element at a time.
        lanes = 2 * machine.VECTOR_LANES
        widest = max(self._edges, key=lambda edge: (_size(edge[0]), runs[edge]), default=None)
        if widest and _run(*widest) < lanes * length:
            cost += work * machine.VECTOR_LANES / 2 * (size % lanes) / size
        return gain - cost


def _run(x: Value, k: int) -> int:
    """The elements that lie together from axis `k` on."""
    return typical(dims.product(x.shape[k:]))
