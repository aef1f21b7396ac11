"""Reshapes loop nests so that the innermost loop is long and its body holds only scalars."""

import functools
from collections import defaultdict

from jaxtrans.ir import Dim, dims
from jaxtrans.ir.dims import typical
from jaxtrans.ir.meaning.costs import FUNCTION_COST
from jaxtrans.loops import nodes as n
from jaxtrans.loops.costs import trips, work
from jaxtrans.loops.folding import position
from jaxtrans.loops.indices import linear_form
from jaxtrans.loops.machine import current_machine
from jaxtrans.loops.nodes import Block, Buffer, Expression, Statement, Variable
from jaxtrans.loops.traverse import Rewriter, Substitution, accumulations, index_in, map_bodies, operands, parts, walk
from jaxtrans.loops.writer import Writer


def collapse(block: Block, writer: Writer, only_small: bool = False) -> Block:
    """Turns a loop around a loop into one, where the two walk memory without a gap.

    for i in 3: for j in 5: y[5*i + j] = 0      ->      for k in 15: y[k] = 0
    """

    def visit(statement: Statement) -> Statement:
        outer = map_bodies(statement, lambda body: collapse(body, writer, only_small))
        if not isinstance(outer, n.For) or len(outer.body) != 1 or not isinstance(inner := outer.body[0], n.For):
            return outer
        if not (outer.independent and inner.independent and inner.start == 0) or linear_form(inner.stop)[0]:
            return outer
        if only_small and typical(trips(outer) * inner.stop) > current_machine().small_nest:
            is_expensive = (
                typical(inner.stop) < current_machine().short_row and typical(work(inner.body)) >= FUNCTION_COST
            )
            if not is_expensive:
                return outer
        for index in {index_in(part) for s in walk(inner.body) for part in parts(operands(s))}:
            steps, _ = linear_form(index)
            if steps.get(outer.counter, 0) != steps.get(inner.counter, 0) * inner.stop:
                return outer
        start, stop = outer.start * inner.stop, outer.stop * inner.stop
        counter = writer.counter(start, stop)
        body = Substitution({outer.counter: 0, inner.counter: dims.variable(counter)}).block(inner.body)
        return n.For(counter, start, stop, body, independent=True, spans=outer.spans)

    return tuple(map(visit, block))


def as_loop(copy: n.Copy, writer: Writer) -> n.For:
    """A copy, element by element."""
    counter = writer.counter(0, copy.target.size)
    store = n.Store(copy.target, dims.variable(counter), n.Load(copy.source, dims.variable(counter)))
    return n.For(counter, 0, copy.target.size, (store,), independent=True)


class _Iteration(Substitution):
    """A copy of a loop's body for one value of its counter, with variables of its own."""

    def __init__(self, loop: n.For, count: int, writer: Writer) -> None:
        super().__init__({loop.counter: count})
        self._copies: dict[Variable, Variable] = {}
        defining = (s for s in walk(loop.body) if isinstance(s, n.Let | n.Declare | n.For))
        for old in (s.counter if isinstance(s, n.For) else s.variable for s in defining):
            new = self._copies[old] = writer.variable(old.dtype, old.role, old.name and f"{old.name}_{count}")
            new.limits, self.values[old] = old.limits, dims.variable(new)

    def variable(self, variable: Variable) -> Variable:
        return self._copies.get(variable, variable)

    def expression(self, value: Expression) -> Expression:
        return (
            position(self.index(value.index), value.dtype)
            if isinstance(value, n.Position)
            else super().expression(value)
        )


def unroll(block: Block, writer: Writer, outer_lanes: int = 0) -> Block:
    """Unrolls short inner loops, so that the loop around them can run in vector lanes.

    for i: for j in 2: y[2*i + j] = x[i]      ->      for i: y[2*i] = x[i]; y[2*i + 1] = x[i]
    """
    result: list[Statement] = []
    for statement in block:
        lanes = typical(trips(statement)) if isinstance(statement, n.For) and statement.independent else 0
        loop = map_bodies(statement, functools.partial(unroll, writer=writer, outer_lanes=lanes))
        if isinstance(loop, n.For) and (counts := _counts_to_unroll(loop, outer_lanes, writer.short_loop)):
            result += [s for count in counts for s in _Iteration(loop, count, writer).block(loop.body)]
        else:
            result.append(loop)
    return tuple(result)


def unroll_reductions(block: Block, writer: Writer) -> Block:
    """Unrolls a short loop around a long reduction. Fusion then jams the copies, which share their loads.

    for j in 2: for i: s += w[i] * x[2*i + j]      ->      for i: s += w[i] * x[2*i]
                                                           for i: t += w[i] * x[2*i + 1]
    """
    result: list[Statement] = []
    for statement in block:
        loop = map_bodies(statement, functools.partial(unroll_reductions, writer=writer))
        if (
            isinstance(loop, n.For)
            and loop.independent
            and loop.start == 0
            and loop.stop in range(current_machine().short_loop + 1)
        ):
            inner = [s for s in loop.body if not is_straight((s,))]
            if len(inner) == 1 and isinstance(inner[0], n.For) and _is_plain_reduction(inner[0]):
                result += [s for k in range(typical(loop.stop)) for s in _Iteration(loop, k, writer).block(loop.body)]
                continue
        result.append(loop)
    return tuple(result)


def _is_plain_reduction(loop: n.For) -> bool:
    is_short = current_machine().short_loop * len(loop.body) <= current_machine().most_unrolled_statements
    return loop.independent and is_short and is_straight(loop.body) and bool(accumulations(loop))


def _counts_to_unroll(loop: n.For, outer_lanes: int, short_loop: int) -> range | None:
    if not (loop.independent and isinstance(loop.start, int) and isinstance(loop.stop, int) and is_straight(loop.body)):
        return None
    counts = range(loop.start, loop.stop)
    fills_no_vector = len(counts) < current_machine().short_loop
    is_short = fills_no_vector or len(counts) <= min(short_loop, outer_lanes)
    return (
        counts
        if is_short
        and min(len(counts), current_machine().short_loop) * len(loop.body)
        <= current_machine().most_unrolled_statements
        else None
    )


def is_straight(block: Block) -> bool:
    """Whether a block is plain arithmetic, loads and stores."""
    return all(isinstance(s, n.Let | n.Declare | n.Assign | n.Accumulate | n.Store | n.Comment) for s in block)


class _Scalarization(Rewriter):
    def __init__(self, offsets: dict[Buffer, set[Dim]], writer: Writer) -> None:
        self._offsets, self._writer = offsets, writer
        self._variables: dict[tuple[Buffer, Dim], Variable] = {}

    def expression(self, value: Expression) -> Expression:
        if isinstance(value, n.Load) and value.buffer in self._offsets:
            return self._variables[value.buffer, value.offset]
        return super().expression(value)

    def block(self, block: Block) -> Block:
        result: list[Statement] = []
        for place, s in enumerate(block):
            if isinstance(s, n.Allocate) and s.buffer in self._offsets:
                result += self._declarations(s.buffer, block[place + 1 :])
            elif isinstance(s, n.Store) and s.buffer in self._offsets:
                result.append(self._store(s))
            else:
                result.append(self.statement(s))
        return tuple(result)

    def _declarations(self, buffer: Buffer, rest: Block) -> list[Statement]:
        """A variable is declared early only if the first thing that happens to it is not a store in this block."""
        first_is_store: dict[Dim, bool] = {}
        for top in rest:
            for s in walk([top]):
                for part in sorted(parts(operands(s)), key=lambda part: isinstance(part, n.Pointer)):
                    if isinstance(part, n.Load | n.Pointer) and part.buffer is buffer:
                        first_is_store.setdefault(part.offset, s is top and isinstance(part, n.Pointer))
            if len(first_is_store) == len(self._offsets[buffer]):
                break
        zero = n.Literal(bytes(buffer.dtype.numpy.itemsize), buffer.dtype)
        return [
            n.Declare(self._variable(buffer, offset), zero)
            for offset, is_store in first_is_store.items()
            if not is_store
        ]

    def _variable(self, buffer: Buffer, offset: Dim) -> Variable:
        name = buffer.name if buffer.size == 1 else f"{buffer.name}_{offset}"
        self._variables[buffer, offset] = self._writer.variable(buffer.dtype, name, name)
        return self._variables[buffer, offset]

    def _store(self, store: n.Store) -> Statement:
        value = self.expression(store.value)
        if (known := self._variables.get((store.buffer, store.offset))) is not None:
            return n.Assign(known, value)
        return n.Declare(self._variable(store.buffer, store.offset), value)


def scalarize(block: Block, writer: Writer) -> Block:
    """Scalar replacement of the buffers that live inside independent loops and are only touched at fixed offsets.

    for i: allocate t[1]; t[0] = x[i]; y[i] = t[0]      ->      for i: t = x[i]; y[i] = t
    """
    private = {
        s.buffer
        for loop in walk(block)
        if isinstance(loop, n.For) and loop.independent
        for s in loop.body
        if isinstance(s, n.Allocate)
    }
    offsets: dict[Buffer, set[Dim]] = defaultdict(set)
    for statement in walk(block) if private else ():
        for part in parts(operands(statement)):
            if isinstance(part, n.Load | n.Pointer):
                offsets[part.buffer].add(part.offset)
                if not isinstance(part.offset, int) or not (isinstance(part, n.Load) or isinstance(statement, n.Store)):
                    private.discard(part.buffer)
    return _Scalarization({buffer: offsets[buffer] for buffer in private}, writer).block(block) if private else block
