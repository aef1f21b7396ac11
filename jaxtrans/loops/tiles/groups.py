"""Finds the ops that can share a loop over tiles."""

import functools
import math
import operator
from collections import Counter, defaultdict
from collections.abc import Callable, Container, Hashable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeAlias

from jaxtrans.ir import OPS, Constant, Dim, Op, Region, Span, Value, dims
from jaxtrans.ir.dims import typical
from jaxtrans.ir.ops import VIEWS
from jaxtrans.loops.indices import at_most
from jaxtrans.loops.machine import current_machine
from jaxtrans.loops.tiles.axes import Axis, along, axes, ends_fusion, has_effects


class Halo(NamedTuple):
    """How far beyond a tile's own start and end a part starts and ends."""

    low: int = 0
    high: int = 0

    @property
    def width(self) -> int:
        return self.high - self.low

    def shifted(self, shift: int | None) -> "Halo":
        return Halo(self.low + shift, self.high + shift) if shift else self

    def joined(self, other: "Halo") -> "Halo":
        return Halo(min(self.low, other.low), max(self.high, other.high))


_Admission: TypeAlias = Callable[[Op[Any], Axis], bool]
"""Whether a group may take an op that is cut along this axis."""


class _Attempt(NamedTuple):
    """An op that has been in a group already."""

    op: Op[Any]
    cut: Hashable
    admission: int


@dataclass
class Group:
    """Ops that are cut along one range. Each reads what the others make along that range alone."""

    members: dict[Op[Any], Axis] = field(default_factory=dict)
    before: list[Op[Any]] = field(default_factory=list)
    after: list[Op[Any]] = field(default_factory=list)
    """The ops among the members that come before the loop, and those that come after it."""
    exports: dict[Value, int | None] = field(default_factory=dict)
    """What is needed after the loop, with the axis along which it is cut."""
    halos: dict[Op[Any], Halo] = field(default_factory=dict)
    length: Dim = 0
    extent: int = 0
    """How many ops of the region it replaces."""

    @property
    def span(self) -> Span | None:
        return next((op.span for op in self.members if op.span), None)

    @property
    def has_halos(self) -> bool:
        return any(axis.shift is not None for axis in self.members.values())


def lengths(axis: Axis) -> set[Dim]:
    """The lengths of all the axes that are cut, in an op's regions too."""
    own = {x.shape[k] for x, k in (*axis.cuts, *axis.inner.items())}
    return own.union(*map(lengths, axis.nested.values()))


class Graph:
    """The ops of a region, with their neighbours."""

    def __init__(self, region: Region, left_out: Container[Op[Any]]) -> None:
        self.ops = list(region.ops)
        self._makers = {y: op for op in region.ops for y in op.outputs}
        self._users: dict[Value, list[Op[Any]]] = defaultdict(list)
        for op in region.ops:
            for value in dict.fromkeys(op.uses):
                self._users[value].append(op)
        self._results = set(region.results)
        self._taken = {op for op in region.ops if op in left_out}
        self._tried: set[_Attempt] = set()
        self._place = 0

    def seeds(self) -> Iterator[Op[Any]]:
        """The ops in order, as they are after each substitution, without those that it has made."""
        while self._place < len(self.ops):
            seed = self.ops[self._place]
            if seed not in self._taken and not _is_free(seed):
                yield seed
            if self.ops[self._place] is seed:
                self._place += 1

    def groups(self, seed: Op[Any]) -> Iterator[Group]:
        """The groups that start at the latest seed, and that no earlier seed had: one for each rule of admission."""
        ahead = self.ops[self._place : self._place + current_machine().most_grouped_ops]
        for axis in axes(seed):
            seen: list[list[Op[Any]]] = []
            admissions = [self._is_parallel_or_reduction, _is_parallel, _may_have_halo, _with_one_fusion_end()]
            for kind, allows in enumerate(admissions):
                if _Attempt(seed, axis.reads + axis.writes, kind) in self._tried or not allows(seed, axis):
                    continue
                group = self._grown(ahead, axis, allows)
                self._tried.update(_Attempt(op, own.reads + own.writes, kind) for op, own in group.members.items())
                if _measure(group) and [*group.members] not in seen:
                    seen.append([*group.members])
                    yield group

    def substitute(self, group: Group, ops: Sequence[Op[Any]]) -> None:
        """Puts `ops` in the place of one of the last seed's groups."""
        gone = set(self.ops[self._place : self._place + group.extent]).difference(group.before, group.after)
        self.ops[self._place : self._place + group.extent] = [*group.before, *ops, *group.after]
        self._taken.update(gone, ops)
        for op in ops:
            for value in dict.fromkeys(op.uses):
                self._users[value].append(op)
        for value in {value for op in gone for value in op.uses}:
            self._users[value] = [op for op in self._users[value] if op not in gone]

    def _is_parallel_or_reduction(self, op: Op[Any], axis: Axis) -> bool:
        if op.name == "put" and axis.reduction:
            # Each tile starts from the operand, so that has to be the identity, as zeros are for a sum.
            maker = self._makers.get(op.inputs[0])
            start = maker.inputs[0] if maker and maker.name == "broadcast" else None
            return isinstance(start, Constant) and bool((start.array == start.dtype.identity(op.attrs.combine)).all())
        return axis.shift is None

    def _grown(self, ahead: list[Op[Any]], first: Axis, allows: _Admission) -> Group:
        open_ops, reached, visited = set(ahead) - self._taken, {ahead[0]: first}, set()
        pending = first.cuts
        for cut in pending:
            if cut in visited:
                continue
            visited.add(cut)
            for op in (self._makers.get(cut.value), *self._users[cut.value]):
                if op and op in open_ops and op not in reached and (axis := along(op, cut)) and allows(op, axis):
                    reached[op] = axis
                    pending += axis.cuts
        group = _in_order(ahead, reached)
        if expansions := _expansions_used_only_outside(group):
            group = _in_order(ahead, {op: axis for op, axis in group.members.items() if op not in expansions})
        self._export(group)
        return group

    def _export(self, group: Group) -> None:
        """Finds what the loop has to store: for a broadcast its operand, and no view of what it stores anyway."""
        members = group.members
        needed = {y for op in members for y in op.outputs if y in self._results}
        needed.update(y for op in members for y in op.outputs if any(user not in members for user in self._users[y]))
        for op in reversed(members):
            if op.name == "broadcast" and op.output in needed:
                needed.add(op.inputs[0])
        recomputed_views = [op for op in members if op.name in VIEWS and op.output in needed and op.inputs[0] in needed]
        needed.difference_update(op.output for op in recomputed_views)
        group.after[:0] = recomputed_views
        group.exports = {y: k for axis in members.values() for y, k in axis.writes if y in needed}


def _is_parallel(op: Op[Any], axis: Axis) -> bool:
    return axis.shift is None and not axis.reduction


def _may_have_halo(op: Op[Any], axis: Axis) -> bool:
    return not axis.reduction and not op.regions and (axis.shift is not None or len(lengths(axis)) == 1)


def _with_one_fusion_end() -> _Admission:
    """Admits only the first op that ends fusion, such as a product, for when a larger group must export too much."""
    found: list[Op[Any]] = []

    def allows(op: Op[Any], axis: Axis) -> bool:
        if ends_fusion(op) and axis.shift is None:
            found.append(op)
            return op is found[0]
        return _is_parallel(op, axis)

    return allows


def _expansions_used_only_outside(group: Group) -> set[Op[Any]]:
    """The members that make data larger, and that no other member needs: say, the patches of a later convolution."""
    needed: set[Value] = set()
    expansions: set[Op[Any]] = set()
    for op, axis in reversed(group.members.items()):
        if op.name not in ("pad", "take", *VIEWS) or not needed.isdisjoint(op.outputs):
            needed.update(x for x, _ in axis.reads)
        elif typical(op.output.type.size) > typical(op.inputs[0].type.size):
            expansions.add(op)
    return expansions


def _is_free(op: Op[Any]) -> bool:
    """Whether lowering computes it on demand, so that a tile gets its part of it for nothing."""
    return op.name in VIEWS or (OPS[op.name].elementwise and op.outputs[0].dtype.kind == "bool")


def _in_order(ahead: list[Op[Any]], reached: dict[Op[Any], Axis]) -> Group:
    """Leaves out each op that needs more of the group's results than its own tile."""
    group, left = Group(), len(reached)
    made: dict[Value, int | None] = {}
    # The values that exist only after the loop.
    late: set[Value] = set()
    for op in ahead:
        if not left:
            break
        axis, follows = reached.get(op), any(x in made for x in op.uses)
        group.extent += 1
        if axis:
            left -= 1
        is_late = not late.isdisjoint(op.uses) or has_effects(op)
        if axis and not is_late and all(made.get(x, k) == k for x, k in axis.reads) and (follows or not _is_free(op)):
            group.members[op] = axis
            made.update(axis.writes)
            late.update(y for y, k in axis.writes if k is None)
        elif is_late or follows:
            group.after.append(op)
            late.update(op.outputs)
        else:
            group.before.append(op)
    return group


def _measure(group: Group) -> bool:
    """Works out the range and the halos, back from the exports. False if they have no range in common."""
    wanted = dict.fromkeys(group.exports, Halo())
    for op, axis in reversed([*group.members.items()]):
        if not (parts := [wanted[y] for y in op.outputs if y in wanted]):
            del group.members[op]
            continue
        group.halos[op] = functools.reduce(Halo.joined, parts)
        read = group.halos[op].shifted(axis.shift)
        for x, _ in axis.reads:
            wanted[x] = read.joined(wanted.get(x, read))
    if group.has_halos:
        ends = {y.shape[k] for y, k in group.exports.items() if k is not None}
        group.length = ends.pop() if len(ends) == 1 else 0
    else:
        group.length = _common_factor({length for axis in group.members.values() for length in lengths(axis)})
    # Without a tile there would be no result to take, of what every tile has alike.
    return typical(group.length) > 1 and (None not in group.exports.values() or at_most(1, group.length))


def _common_factor(sizes: set[Dim]) -> Dim:
    """The greatest that is easy to see."""
    if len(sizes) <= 1:
        return min(sizes, default=0, key=typical)
    monomials = [(((), size),) if isinstance(size, int) else size.terms for size in sizes]
    number = math.gcd(*(coefficient for terms in monomials for _, coefficient in terms))
    shared = functools.reduce(operator.and_, (Counter(names) for terms in monomials for names, _ in terms))
    return number * dims.product(dims.Symbolic((((name,), 1),)) for name in shared.elements())
