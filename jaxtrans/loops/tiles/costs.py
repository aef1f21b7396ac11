"""What tiling a group gains: the memory traffic that it saves and the work that it shares, less what it repeats."""

import math
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from jaxtrans.ir import OPS, Op, Value, dims
from jaxtrans.ir import attrs as a
from jaxtrans.ir.dims import typical
from jaxtrans.ir.meaning.costs import FUNCTION_COST, SCALAR_COST, elements
from jaxtrans.ir.ops import PRODUCTS, VIEWS
from jaxtrans.ir.work import runs, work
from jaxtrans.loops.machine import current_machine
from jaxtrans.loops.target import Target
from jaxtrans.loops.tiles.axes import Access, Axis, Cut, ends_fusion
from jaxtrans.loops.tiles.groups import Group

_UPDATES = ("put", "update_slice")
# So many of a group's buffers are taken to be in use at a time.
_LIVE_BUFFERS = 4
# Passes over memory for a result that tiles make in a buffer of their own: write it, read it, and write its place.
_PASSES_OF_A_COPY = 3


@dataclass(frozen=True)
class Estimate:
    """The parts of what one size of tile changes, in simple operations."""

    gains: Mapping[str, float]
    costs: Mapping[str, float]

    @property
    def net_gain(self) -> float:
        return sum(self.gains.values()) - sum(self.costs.values())


class _RoutineMap(NamedTuple):
    """An elementwise op, such as a sine, that the library is faster at, but only on short arrays."""

    elements: int
    runs: int


def _bytes(x: Value) -> int:
    return elements(x) * x.dtype.numpy.itemsize


def _contiguous(cut: Cut) -> int:
    """The elements that lie together from the axis on."""
    return typical(dims.product(cut.value.shape[cut.axis :]))


def _read_in_full(op: Op[Any], axis: Axis) -> tuple[Access, ...]:
    """A product's operands. A packed one counts once, and images do not count if a tile has only some of their rows."""
    if op.name in ("packed_dot", "winograd"):
        return axis.reads[::2]
    return axis.reads[axis.start is not None : 2]


def _is_running(op: Op[Any]) -> bool:
    return isinstance(op.attrs, a.Cumulative)


def is_large(op: Op[Any]) -> bool:
    """Whether a group that starts with it can gain anything."""
    machine = current_machine()
    has_large_array = any(_bytes(x) > machine.l2_cache for x in op.inputs + op.outputs)
    return has_large_array or (op.name in ("for", "while", "put") and work(op) > machine.thread_work)


def _spill(footprint: float, cache: int) -> float:
    """The share of the accesses that miss."""
    return max(0, 1 - cache / max(footprint, 1))


class Model:
    """The costs of one group."""

    def __init__(self, group: Group, target: Target) -> None:
        self._group, self._target, self._machine = group, target, target.machine
        self._length = typical(group.length)
        self._makers = {y: op for op in group.members for y in op.outputs}
        self._work = sum(map(work, group.members))
        self._buffer_bytes: list[int] = []
        self._traffic = 0.0
        """The cost of what goes to memory and back without tiles."""
        self._step_traffic = 0.0
        """The same for what the steps of a loop hand on."""
        self._serial = 0.0
        """Work that one thread does without tiles."""
        self._repeated = 0.0
        """Work that every tile repeats."""
        self._routine_maps: list[_RoutineMap] = []
        stored = self._count_traffic()
        self._copies = self._copy_cost(stored)
        """The cost of copying results out of the tiles' own buffers."""
        for op, axis in group.members.items():
            self._count(op, axis, 1)
        partial_results = sum(_bytes(y) for y, axis in group.exports.items() if axis is None)
        self._repeated += _PASSES_OF_A_COPY * partial_results * self._machine.byte_cost
        self._halo = sum(group.halos[op].width * work(op) / self._length for op in group.members)
        """Work for the rows beyond a tile's own."""
        self._footprint = sum(sorted(self._buffer_bytes)[-_LIVE_BUFFERS:])
        self._edges = {cut for axis in group.members.values() for cut in axis.cuts if cut.value not in self._makers}
        """The parts of outer arrays that a tile reads and writes."""
        self._edges |= {Cut(y, axis) for y, axis in group.exports.items() if axis is not None}

    def _source(self, x: Value) -> Value:
        """The array that `x` is a view of."""
        while x in self._makers and self._makers[x].name in VIEWS:
            x = self._makers[x].inputs[0]
        return x

    def _count_traffic(self) -> set[Value]:
        """Counts the passes over memory that tiles save. Gives the members' results that are stored without tiles."""
        members, exports, byte_cost = self._group.members, self._group.exports, self._machine.byte_cost
        reads = Counter[Value]()
        stored: set[Value] = set()
        for op, axis in members.items():
            if ends_fusion(op):
                reads.update({self._source(x) for x, cut_axis in axis.reads if cut_axis is not None})
            if ends_fusion(op) or op.name in _UPDATES or _is_running(op):
                stored.update(y for y, cut_axis in axis.writes if cut_axis is not None)
        shifts = Counter(self._source(op.inputs[0]) for op, axis in members.items() if axis.shift is not None)
        stencil_operands = [x for x, count in shifts.items() if count > 1]
        stored.update(x for x in (*reads, *stencil_operands) if x in self._makers)
        exported = set(map(self._source, exports))
        for x in stored.union(reads):
            if x not in stored:
                saved_passes = reads[x] - 1  # An operand from outside is still read once.
            elif x in exported:
                saved_passes = reads[x]  # It is still written.
            else:
                saved_passes = 1 + max(reads[x], 1)
            self._traffic += saved_passes * _bytes(x) * byte_cost
            if saved_passes > 0:
                self._buffer_bytes.append(_bytes(x))
        # Tiles store every export. Without tiles, all but the largest of these are computed where they are used.
        computed_on_demand = sorted(_bytes(y) for y in exports if self._source(y) not in stored)[:-1]
        self._traffic -= sum(computed_on_demand) * byte_cost
        return stored

    def _copy_cost(self, stored: set[Value]) -> float:
        group = self._group
        copied = [y for y, axis in group.exports.items() if axis is not None and self._source(y) in stored]
        copied = [y for y in copied if not self._is_made_in_place(y)]
        no_longer_in_place = [op.output for op in group.members if op.name in _UPDATES and self._is_in_place(op)]
        moved_bytes = sum(map(_bytes, copied)) + _PASSES_OF_A_COPY * sum(map(_bytes, no_longer_in_place))
        return moved_bytes * self._machine.byte_cost

    def _is_made_in_place(self, y: Value) -> bool:
        """Whether a product writes a tile of it where that belongs."""
        return self._makers[y].name in PRODUCTS and dims.product(y.shape[: self._group.exports[y]]) == 1

    def _is_in_place(self, update: Op[Any]) -> bool:
        return update.inputs[0] not in self._makers and work(update) < elements(update.output)

    def _count(self, op: Op[Any], axis: Axis, times: int) -> None:
        """`times` is how often the loops around it, within the group, run it."""
        if op.name in PRODUCTS:
            uncut = sum(_bytes(x) for x, cut_axis in _read_in_full(op, axis) if cut_axis is None)
            self._repeated += times * uncut * self._machine.byte_cost
        elif self._is_routine_map(op):
            self._routine_maps.append(_RoutineMap(elements(op.output), times))
        elif (op.name == "put" or _is_running(op)) and times == 1 and op.attrs.axis == 0:
            self._serial += work(op) + self._inlined_work(op)
        elif op.regions:
            self._count_regions(op, axis, times * runs(op))

    def _is_routine_map(self, op: Op[Any]) -> bool:
        has_routine = f"{op.name}_each" in self._target.routines
        return has_routine and OPS[op.name].elementwise and op.output.dtype.kind == "float"

    def _count_regions(self, op: Op[Any], axis: Axis, times: int) -> None:
        for inner in (inner for region in op.regions for inner in region.ops):
            if inner not in axis.nested:
                self._repeated += times * work(inner)
                continue
            self._count(inner, axis.nested[inner], times)
            is_stored = inner.name in PRODUCTS or not set(inner.outputs).isdisjoint(op.regions[-1].results)
            if is_stored and inner.name not in _UPDATES:
                self._buffer_bytes += map(_bytes, inner.outputs)
                self._step_traffic += 2 * times * sum(map(_bytes, inner.outputs)) * self._machine.byte_cost
        if op.name != "cond" and work(op) < runs(op) * self._machine.thread_work:
            self._serial += work(op)
        self._repeated += times * SCALAR_COST * (1 + len(axis.nested))

    def _inlined_work(self, op: Op[Any]) -> float:
        """The work of the operands that lowering computes in the op's own loop."""
        found = [op]
        for user in found:
            makers = dict.fromkeys(self._makers[x] for x in user.inputs if x in self._makers)
            found += [maker for maker in makers if not ends_fusion(maker) and maker not in found]
        return sum(map(work, found[1:]))

    def best_size(self) -> int:
        """Among the divisors of the length, the powers of two, and the length's halves, quarters and so on."""
        length = self._length
        sizes = {1 << k for k in range(length.bit_length())}
        if isinstance(self._group.length, int):
            sizes |= {k for low in range(1, math.isqrt(length) + 1) if length % low == 0 for k in (low, length // low)}
            sizes |= {math.ceil(length / 2**k) for k in range(length.bit_length())}
        return max(sizes - {length}, key=lambda size: (self.estimate(size).net_gain, size))

    def estimate(self, size: int) -> Estimate:
        machine, length, threads = self._machine, self._length, self._target.threads
        count = math.ceil(length / size)
        uneven_share = (1 / machine.thread_trips + count % machine.cores) / count
        gains = {
            "cache": self._cache_gain(size),
            "library": self._library_gain(size),
            "early ends": self._early_ends_gain(size),
            "threads": self._serial * (1 - 1 / machine.cores) if threads else 0,
        }
        costs = {
            "starts": count * machine.tile_cost,
            "halos": count * self._halo,
            "repeats": (count - 1) * self._repeated,
            "uneven tiles": self._work * (count * size / length - 1 + 1 / 32) if length % size else 0,
            "copies": self._copies / 2,
            "idle threads": self._work * uneven_share if threads else 0,
            "short runs": self._short_runs_cost(size),
            "part vectors": self._part_vectors_cost(size),
            "model error": machine.least_tiling_gain * (self._work + self._traffic) + machine.thread_work,
        }
        return Estimate(gains, costs)

    def _misses(self, footprint: float) -> float:
        return _spill(footprint, self._machine.l2_cache) + 2 * _spill(footprint, self._machine.l3_cache)

    def _cache_gain(self, size: int) -> float:
        whole, first_level = self._footprint, self._machine.l1_cache
        part = whole * size / self._length
        # The body of a loop over single rows is tiled in turn, along its next axis, until that fits.
        is_cut_again = size == 1 and not any(axis.reduction for axis in self._group.members.values())
        misses_saved = self._misses(whole) - (0 if is_cut_again else self._misses(part))
        first_level_gain = self._step_traffic / 2 * (_spill(whole, first_level) - _spill(part, first_level))
        return (self._traffic + self._step_traffic) * misses_saved + first_level_gain

    def _library_gain(self, size: int) -> float:
        longest, share = self._machine.longest_routine_map, size / self._length
        shortened = [each for each in self._routine_maps if each.elements * share <= longest < each.elements]
        return sum(2 * FUNCTION_COST * each.elements * each.runs for each in shortened)

    def _early_ends_gain(self, size: int) -> float:
        """A while loop runs until its slowest item ends, and the slowest of many is slower."""
        if not any(op.name == "while" for op in self._group.members):
            return 0
        return self._work / 2 * (1 - math.log(size) / math.log(self._length))

    def _short_runs_cost(self, size: int) -> float:
        """A tile of an inner axis is many short runs in memory, and prefetching starts anew for each."""
        total = 0.0
        for cut in self._edges:
            if dims.product(cut.value.shape[: cut.axis]) != 1:
                run_bytes = _contiguous(cut) * size / self._length * cut.value.dtype.numpy.itemsize
                total += _bytes(cut.value) * self._machine.byte_cost * self._machine.stream_run / run_bytes
        return total

    def _part_vectors_cost(self, size: int) -> float:
        """If the tile's own axis is the one in vector lanes, what does not fill a vector runs an element at a time."""
        lanes = 2 * self._machine.vector_lanes
        widest = max(self._edges, key=lambda cut: (elements(cut.value), _contiguous(cut)), default=None)
        if widest is None or _contiguous(widest) >= lanes * self._length:
            return 0
        return self._work * self._machine.vector_lanes / 2 * (size % lanes) / size
