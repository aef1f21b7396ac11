"""Finds the inputs on which each element of a program's results may depend, whatever their values.

The program runs on nodes of a graph in place of numbers. Constants are followed too, since a known index, mask or zero
rules dependences out. asdex does this on jaxprs, but needs a newer JAX than jaxtrans supports.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from jaxtrans.interpreter.evaluate import Evaluator
from jaxtrans.ir import OPS, Constant, Module, Op, Region, Value
from jaxtrans.ir.folding import fold_constants
from jaxtrans.ir.moves import MOVES, Array, moved, static_shape
from jaxtrans.sparse.flow import RULES, Flow, Item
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


def dependences(module: Module, first: int) -> Matrix:
    """Of the flattened results on the flattened parameters from `first` on. All ops must be among `FOLLOWED`."""
    body = module.main.body
    arguments, count = [Item(static_shape(param)) for param in body.params[:first]], 0
    for shape in map(static_shape, body.params[first:]):
        arguments.append(Item(shape, np.arange(count, count + math.prod(shape), dtype=np.int32).reshape(shape)))
        count += math.prod(shape)
    graph = Graph(count)
    results = _Walker(module, graph).region(body, arguments, {})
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


class _Walker:
    def __init__(self, module: Module, graph: Graph) -> None:
        self._module, self._graph, self._flow = module, graph, Flow(graph)
        self._evaluator = Evaluator(module, ())
        self._enclosing_steps = 1
        self._last_uses = functools.cache(_last_uses)

    def region(self, region: Region, arguments: Sequence[Item], outer: Mapping[Value, Item]) -> list[Item]:
        items = {value: outer[value] for value in region.captures} | dict(zip(region.params, arguments, strict=True))

        def read(values: Iterable[Value]) -> list[Item]:
            return [Item(x.array.shape, None, x.array) if isinstance(x, Constant) else items[x] for x in values]

        for op, finished in self._last_uses(region).items():
            self._graph.span = op.span
            items.update(zip(op.outputs, self._op(op, read(op.inputs), items), strict=True))
            for value in finished:
                del items[value]
        return read(region.results)

    def _op(self, op: Op[Any], inputs: list[Item], outer: Mapping[Value, Item]) -> list[Item]:
        if op.name in _CONTROL:
            return _CONTROL[op.name](self, op, inputs, outer)
        shapes = [static_shape(output) for output in op.outputs]
        if OPS[op.name].has_effect or op.name == "empty":
            return list(map(Item, shapes))
        known = [x.known for x in inputs if x.known is not None]
        if len(known) == len(inputs):
            return [Item(shape, None, result) for shape, result in zip(shapes, self._computed(op, known))]
        if all(x.nodes is None for x in inputs):
            return list(map(Item, shapes))
        return [
            Item(shape, RULES[op.name](self._flow, op, inputs, shape) if y.dtype.is_inexact and all(shape) else None)
            for y, shape in zip(op.outputs, shapes)
        ]

    def _computed(self, op: Op[Any], arrays: Sequence[Array]) -> list[Array]:
        """With NumPy where that is exact, as it is many times quicker than JAX on the scalars of a long loop."""
        if op.name in MOVES and getattr(op.attrs, "combine", "set") == "set":
            return [moved(op, arrays, getattr(op.attrs, "fill", None) or 0)]
        folded = fold_constants(Op(op.name, tuple(map(Constant, arrays)), op.outputs, op.attrs), MOST_ENTRIES)
        return [folded.array] if folded else list(map(np.asarray, self._evaluator.op(op, arrays, {})))

    def _call(self, op: Op[Any], inputs: Sequence[Item], outer: Mapping[Value, Item]) -> list[Item]:
        return self.region(self._module.callee(op).body, inputs, {})

    def _cond(self, op: Op[Any], inputs: Sequence[Item], outer: Mapping[Value, Item]) -> list[Item]:
        if (index := inputs[0].known) is not None:
            self._flow.narrowings += 1
            return self.region(op.regions[min(max(int(index), 0), len(op.regions) - 1)], (), outer)
        columns = zip(*(self.region(branch, (), outer) for branch in op.regions))
        return [
            Item(column[0].shape, self._flow.union([x.nodes for x in column], column[0].shape)) for column in columns
        ]

    def _while(self, op: Op[Any], inputs: Sequence[Item], outer: Mapping[Value, Item]) -> list[Item]:
        return self._any_number_of(lambda carries: self.region(op.regions[1], carries, outer), inputs)

    def _for(self, op: Op[Any], inputs: Sequence[Item], outer: Mapping[Value, Item]) -> list[Item]:
        start, stop, *initial = inputs

        def step(position: int | None, carries: Sequence[Item]) -> list[Item]:
            counter = None if position is None else np.asarray(position, op.inputs[0].dtype.numpy)
            return self.region(op.regions[0], [Item((), None, counter), *carries], outer)

        if start.known is None or stop.known is None:
            return self._any_number_of(functools.partial(step, None), initial)
        self._flow.narrowings += 1
        positions = range(int(start.known), int(stop.known))
        carries, _ = self._run(_Loop(positions[::-1] if op.attrs.reverse else positions, initial, step))
        return carries

    def _scan(self, op: Op[Any], inputs: Sequence[Item], outer: Mapping[Value, Item]) -> list[Item]:
        count, positions = op.attrs.carries, range(op.attrs.length)
        initial, arrays = inputs[:count], inputs[count:]

        def step(position: int | None, carries: Sequence[Item]) -> list[Item]:
            return self.region(op.regions[0], [*carries, *(self._row(x, position) for x in arrays)], outer)

        varies = any(x.nodes is not None for x in arrays)
        carries, steps = self._run(_Loop(positions[::-1] if op.attrs.reverse else positions, initial, step, varies))
        columns = zip(*(steps[::-1] if op.attrs.reverse else steps))
        return [*carries, *map(_stacked, op.outputs[count:], columns)]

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
            return self._followed(loop)
        results = self._any_number_of(functools.partial(loop.step, None), loop.initial)
        carries, rows = results[:count], results[count:]
        if is_beyond_limit or not self._is_worth_following(loop, carries, rows):
            return carries, [rows]
        return self._followed(loop)

    def _is_worth_following(self, loop: _Loop, carries: Sequence[Item], rows: Sequence[Item]) -> bool:
        """Judged by the carries and the rows of any number of steps, and by a trial of one step."""
        steps, size = len(loop.positions), sum(x.nodes.size for x in carries if x.nodes is not None)
        if any(row.nodes is not None for row in rows):
            return True
        if steps > _LONG_LOOP and size <= _SMALL_STATE:
            return False
        with_values = [
            x._replace(known=first.known) if x.nodes is None else x for x, first in zip(carries, loop.initial)
        ]
        blind_narrowings, _ = self._trial(loop, None, carries)
        narrowings, edges = self._trial(loop, loop.positions[-1], with_values)
        if loop.reads_varying_rows or narrowings != blind_narrowings:
            return True
        # All steps are alike. If they mix elements, enough of them spread each about as far as any number would.
        is_quick = steps <= _LONG_LOOP and edges * steps * min(steps, size) <= _QUICK_WORK
        return not edges or is_quick or (8 * steps < size and edges * steps <= _MOST_EDGES_OF_A_LOOP)

    def _trial(self, loop: _Loop, position: int | None, carries: Sequence[Item]) -> tuple[int, int]:
        """The narrowings and the edges of one step."""
        narrowings, edges = self._flow.narrowings, self._graph.edge_count
        loop.step(position, carries)
        return self._flow.narrowings - narrowings, self._graph.edge_count - edges

    def _followed(self, loop: _Loop) -> tuple[list[Item], list[list[Item]]]:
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
    """The ops in order, each with the values that nothing needs after it."""
    last_users = {value: op for op in region.ops for value in op.uses if not isinstance(value, Constant)}
    finished: dict[Op[Any], list[Value]] = {op: [] for op in region.ops}
    for value in last_users.keys() - set(region.results):
        finished[last_users[value]].append(value)
    return finished


def _stacked(output: Value, rows: Sequence[Item]) -> Item:
    """A single row stands for all."""
    shape, known = static_shape(output), [row.known for row in rows if row.known is not None]
    if any(row.nodes is not None for row in rows):
        return Item(shape, np.broadcast_to(np.stack([row.all_nodes() for row in rows]), shape))
    return Item(shape, None, np.broadcast_to(np.stack(known), shape) if len(known) == len(rows) else None)


_CONTROL: dict[str, Callable[[_Walker, Op[Any], Sequence[Item], Mapping[Value, Item]], list[Item]]] = {
    "call": _Walker._call,
    "cond": _Walker._cond,
    "while": _Walker._while,
    "for": _Walker._for,
    "scan": _Walker._scan,
}
FOLLOWED = frozenset([*RULES, *_CONTROL, *"iota empty argmax argmin bitcast check print rng_bit_generator".split()])
"""The ops that `dependences` takes."""
