"""Finds the inputs on which each element of a program's results may depend, whatever their values.

The program runs on nodes of a graph in place of numbers. Constants are followed too, since a known index, mask or zero
rules dependences out. asdex does this on jaxprs, but needs a newer JAX than jaxtrans supports.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from jaxtrans.interpreter.evaluate import Evaluator
from jaxtrans.ir import MPI_OPS, OPS, Constant, Global, Module, Op, Region, Value
from jaxtrans.ir.control import Loop, Operands, as_loop, chosen_branch
from jaxtrans.ir.folding import fold_constants
from jaxtrans.ir.interpretation import AbstractInterpreter
from jaxtrans.ir.moves import RUN_IN_NUMPY, Array, moved, static_shape
from jaxtrans.ir.ops import combiner, fill_value
from jaxtrans.legalize.decompositions import DECOMPOSITIONS
from jaxtrans.legalize.expansions import EXPANSIONS
from jaxtrans.sparse.flow import Flow, Item, has_exact_rule
from jaxtrans.sparse.graph import MOST_ENTRIES, Graph, Matrix

# A loop is followed step by step, which is exact, or else taken to run any number of steps, which costs as much as one.
MOST_FOLLOWED_STEPS = 1_000_000
"""Of loops inside each other, the product counts."""
_SHORT_LOOP = 64
_LONG_LOOP = 2000
_SMALL_STATE = 64
"""Elements of the carries. So few rows cost little even if they are dense."""
_QUICK_WORK = 100_000_000
"""Entries of all the sets that the steps of a loop form."""
_MOST_EDGES_OF_A_LOOP = 30_000_000
# Legalization rewrites these, or refuses them with the user's line.
_REWRITTEN = {*DECOMPOSITIONS, *EXPANSIONS, *MPI_OPS, "library", "unsupported", "unsupported_effect"}


def dependences(module: Module, first: int) -> Matrix:
    """Of the flattened results on the flattened parameters from `first` on. All ops must be followed."""
    body = module.main.body
    arguments, count = [Item(static_shape(param)) for param in body.params[:first]], 0
    for shape in map(static_shape, body.params[first:]):
        arguments.append(Item(shape, np.arange(count, count + math.prod(shape), dtype=np.int32).reshape(shape)))
        count += math.prod(shape)
    graph = Graph(count)
    results = _Dependences(module, graph).region(body, arguments)
    return graph.pattern(np.concatenate([result.all_nodes().ravel() for result in results]))


@dataclass(frozen=True)
class _Loop:
    """A `for` or a `scan` with a known number of steps."""

    positions: range
    """The values of the counter, or the numbers of the rows, in the order in which they run."""
    initial: Sequence[Item]
    step: Callable[[int | None, Sequence[Item]], list[Item]]
    """From a position, or None for any, and the carries, to the next carries followed by the new rows."""
    reads_varying_rows: bool = False


def is_followed(op: Op[Any]) -> bool:
    """Whether `dependences` takes the op as it is. Any other gives a finer pattern once it is decomposed."""
    if op.name in ("call", "cond") or as_loop(op):
        return True
    return not op.regions and (has_exact_rule(op) or op.name not in _REWRITTEN)


class _Dependences(AbstractInterpreter[Item]):
    def __init__(self, module: Module, graph: Graph) -> None:
        super().__init__(module)
        self._graph, self._flow = graph, Flow(graph)
        self._evaluator = Evaluator(module, ())
        self._enclosing_steps = 1
        self._finished: dict[Op[Any], list[Value]] = {}
        self._seen: set[Region] = set()

    def of_global(self, value: Global) -> Item:
        return Item(value.array.shape, None, value.array)

    def region(self, region: Region, arguments: Sequence[Item]) -> list[Item]:
        if region not in self._seen:
            self._seen.add(region)
            self._finished |= _last_uses(region)
        return super().region(region, arguments)

    def run_op(self, op: Op[Any]) -> None:
        self._graph.span = op.span
        super().run_op(op)
        for value in self._finished[op]:
            del self.values[value]

    def plain(self, op: Op[Any], inputs: Sequence[Item]) -> list[Item]:
        shapes = [static_shape(output) for output in op.outputs]
        if OPS[op.name].has_effect or op.name == "empty":
            return list(map(Item, shapes))
        known = [x.known for x in inputs if x.known is not None]
        if len(known) == len(inputs):
            return [Item(shape, None, result) for shape, result in zip(shapes, self._computed(op, known))]
        if all(x.nodes is None for x in inputs):
            return list(map(Item, shapes))
        return [
            Item(shape, self._flow.nodes_of(op, position, inputs) if y.dtype.is_inexact and all(shape) else None)
            for position, (y, shape) in enumerate(zip(op.outputs, shapes))
        ]

    def _computed(self, op: Op[Any], arrays: Sequence[Array]) -> list[Array]:
        """With NumPy where that is exact, as it is many times quicker than JAX on the scalars of a long loop."""
        if op.name in RUN_IN_NUMPY and combiner(op) == "set":
            fill = fill_value(op)
            return [moved(op, arrays, 0 if fill is None else fill)]
        folded = fold_constants(Op(op.name, tuple(map(Constant, arrays)), op.outputs, op.attrs), MOST_ENTRIES)
        return [folded.array] if folded else list(map(np.asarray, self._evaluator.op(op, arrays, {})))

    def cond(self, op: Op[None], index: Item) -> list[Item]:
        if index.known is not None:
            self._flow.narrowings += 1
            return self.region(chosen_branch(op, int(index.known)), ())
        columns = zip(*(self.region(branch, ()) for branch in op.regions))
        return [
            Item(column[0].shape, self._flow.union([x.nodes for x in column], column[0].shape)) for column in columns
        ]

    def loop(self, loop: Loop, operands: Operands[Item]) -> list[Item]:
        def step(position: int | None, carries: Sequence[Item]) -> list[Item]:
            counter = Item(())
            if loop.has_counter and position is not None:
                counter = Item((), None, np.asarray(position, loop.body.params[0].dtype.numpy))
            new_carries, rows = self.step(loop, counter, carries, [self._row(x, position) for x in operands.stacks])
            return [*new_carries, *rows]

        bounds = [int(x.known) for x in operands.bounds if x.known is not None]
        if loop.is_scan:
            positions = range(loop.op.attrs.length)
        elif loop.has_counter and len(bounds) == len(operands.bounds):
            self._flow.narrowings += 1
            positions = range(*bounds)
        else:
            return self._any_number_of(functools.partial(step, None), operands.carries)
        varies = any(x.nodes is not None for x in operands.stacks)
        carries, steps = self._run(
            _Loop(positions[::-1] if loop.is_reversed else positions, operands.carries, step, varies)
        )
        columns = zip(*(steps[::-1] if loop.is_reversed else steps))
        return [*carries, *map(_stacked, loop.op.outputs[loop.carry_count :], columns)]

    def _row(self, x: Item, position: int | None) -> Item:
        if position is None:
            return Item(x.shape[1:], None if x.nodes is None else self._flow.merged(x.nodes, [0])[0, ...])
        nodes, known = (None if array is None else array[position, ...] for array in (x.nodes, x.known))
        return Item(x.shape[1:], nodes, known)

    def _run(self, loop: _Loop) -> tuple[list[Item], list[list[Item]]]:
        """The last carries, and the new rows of each step, or else those of one step that stands for all."""
        count, steps = len(loop.initial), len(loop.positions)
        is_beyond_limit = steps * self._enclosing_steps > MOST_FOLLOWED_STEPS
        if steps <= _SHORT_LOOP and not is_beyond_limit:
            return self._unrolled(loop)
        results = self._any_number_of(functools.partial(loop.step, None), loop.initial)
        carries, rows = results[:count], results[count:]
        if is_beyond_limit or not self._is_worth_unrolling(loop, carries, rows):
            return carries, [rows]
        return self._unrolled(loop)

    def _is_worth_unrolling(self, loop: _Loop, carries: Sequence[Item], rows: Sequence[Item]) -> bool:
        """Whether going step by step may give fewer entries than "any number of steps" gave, at a fair cost."""
        steps, size = len(loop.positions), sum(x.nodes.size for x in carries if x.nodes is not None)
        if any(row.nodes is not None for row in rows):
            return True
        if steps > _LONG_LOOP and size <= _SMALL_STATE:
            return False
        with_values = [
            x._replace(known=first.known) if x.nodes is None else x for x, first in zip(carries, loop.initial)
        ]
        narrowings_of_any_step, _ = self._trial(loop, None, carries)
        narrowings, edges = self._trial(loop, loop.positions[-1], with_values)
        steps_differ = loop.reads_varying_rows or narrowings != narrowings_of_any_step
        if steps_differ or not edges:
            return True
        # Steps that are alike and mix elements spread each about as far as any number would, unless they are few.
        is_quick = steps <= _LONG_LOOP and edges * steps * min(steps, size) <= _QUICK_WORK
        stays_banded = 8 * steps < size and edges * steps <= _MOST_EDGES_OF_A_LOOP
        return is_quick or stays_banded

    def _trial(self, loop: _Loop, position: int | None, carries: Sequence[Item]) -> tuple[int, int]:
        """The narrowings and the edges of one step."""
        narrowings, edges = self._flow.narrowings, self._graph.edge_count
        loop.step(position, carries)
        return self._flow.narrowings - narrowings, self._graph.edge_count - edges

    def _unrolled(self, loop: _Loop) -> tuple[list[Item], list[list[Item]]]:
        carries, steps, enclosing = list(loop.initial), [], self._enclosing_steps
        self._enclosing_steps *= len(loop.positions)
        for position in loop.positions:
            results = loop.step(position, carries)
            carries = results[: len(carries)]
            steps.append(results[len(carries) :])
        self._enclosing_steps = enclosing
        return carries, steps

    def _any_number_of(self, step: Callable[[list[Item]], list[Item]], initial: Sequence[Item]) -> list[Item]:
        """The carries after any number of steps, and the other results of any step.

        Each carry gets new nodes, which include its first ones and those that a step makes of them.
        """
        span, graph = self._graph.span, self._graph
        varies = [x.nodes is not None for x in initial]
        while True:
            graph.span = span
            carries = [
                Item(x.shape, graph.new_nodes(math.prod(x.shape)).reshape(x.shape) if is_varying else None)
                for x, is_varying in zip(initial, varies)
            ]
            results = step(carries)
            now_varies = [is_varying or y.nodes is not None for is_varying, y in zip(varies, results)]
            if now_varies == varies:
                break
            varies = now_varies
        for carry, first, following in zip(carries, initial, results):
            if carry.nodes is not None:
                graph.connect(carry.nodes, first.all_nodes())
                graph.connect(carry.nodes, following.all_nodes())
        return [*carries, *results[len(carries) :]]


def _last_uses(region: Region) -> dict[Op[Any], list[Value]]:
    """The ops in order, each with those of the region's own values that nothing needs after it."""
    last_users = {value: op for op in region.ops for value in op.uses if not isinstance(value, Global)}
    finished: dict[Op[Any], list[Value]] = {op: [] for op in region.ops}
    for value in last_users.keys() - {*region.results, *region.captures}:
        finished[last_users[value]].append(value)
    return finished


def _stacked(output: Value, rows: Sequence[Item]) -> Item:
    """A single row stands for all."""
    shape, known = static_shape(output), [row.known for row in rows if row.known is not None]
    if any(row.nodes is not None for row in rows):
        return Item(shape, np.broadcast_to(np.stack([row.all_nodes() for row in rows]), shape))
    return Item(shape, None, np.broadcast_to(np.stack(known), shape) if len(known) == len(rows) else None)
