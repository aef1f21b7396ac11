"""Runs a program op by op, and tags each NaN and inf with where it arose."""

import functools
import itertools
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxtrans.interpreter.evaluate import Evaluator
from jaxtrans.ir import OPS, Constant, Module, Op, Region, Span, Value
from jaxtrans.ir.excerpts import expression_at
from jaxtrans.nans.blame import ELEMENT_BITS, UNTAGGED, Tags, picks_an_operand, spread
from jaxtrans.nans.finding import Finding

_LARGEST_SHOWN_OPERAND = 9


class _Tagged(NamedTuple):
    array: Any
    tags: Tags | None = None
    """None if no element has one."""

    def all_tags(self) -> Tags:
        return np.broadcast_to(UNTAGGED, self.array.shape) if self.tags is None else self.tags


class _Place(NamedTuple):
    span: Span | None = None
    iterations: tuple[int, ...] = ()

    def at(self, op: Op[Any]) -> "_Place":
        return self._replace(span=op.span or self.span)

    def in_iteration(self, number: int) -> "_Place":
        return self._replace(iterations=(*self.iterations, number))


@dataclass(frozen=True)
class _Event:
    """An op that made NaNs or infs of its own, or an argument that came with them."""

    describe: Callable[[tuple[int, ...]], Finding]
    shape: tuple[int, ...]
    causes: Tags | None = None
    """For each NaN, the inf that it was made from."""
    span: Span | None = None


class Search:
    """One run of a program."""

    def __init__(self, module: Module, arguments: Sequence[Any]) -> None:
        self._module, self._arguments = module, arguments
        self._evaluator = Evaluator(module, zip(module.main.body.params, arguments))
        self._events: list[_Event] = []
        self._compiled = functools.cache(self._compile)
        self.spoiled_spans: set[Span | None] = set()
        """The expressions that gave NaN or inf."""
        self.origins: set[Span] = set()
        """Those that did so of their own, in either pass."""
        self.spoiled_results: list[int] = []
        self.span: Span | None = None
        """The expression of the finding."""

    def run(self, labels: Sequence[str]) -> Finding | None:
        """`labels` name the arguments."""
        arguments = [self._source(x, "argument", label) for label, x in zip(labels, self._arguments)]
        results = self._region(self._module.main.body, arguments, {}, _Place())
        results = [self._source(x.array, "constant", known=x.tags) for x in results]
        tags = [int(tag) for x in results if x.tags is not None for tag in np.unique(x.tags) if tag != UNTAGGED]
        if not tags:
            return None
        last = min(tags, key=lambda tag: (self._origin(tag) >> ELEMENT_BITS, self._origin(tag) == tag, tag))
        first = self._origin(last)
        self.spoiled_results = [position for position, x in enumerate(results) if not is_finite(x.array)]
        self.origins = {replace(event.span, backward=False) for event in self._events if event.span}
        self.span = self._element(first)[0].span
        return replace(self._describe(first), becomes_nan=None if first == last else self._describe(last))

    def _element(self, tag: int) -> tuple[_Event, tuple[int, ...]]:
        event = self._events[tag >> ELEMENT_BITS]
        return event, tuple(map(int, np.unravel_index(tag % (1 << ELEMENT_BITS), event.shape)))

    def _origin(self, tag: int) -> int:
        event, index = self._element(tag)
        return tag if event.causes is None or event.causes[index] == UNTAGGED else int(event.causes[index])

    def _describe(self, tag: int) -> Finding:
        event, index = self._element(tag)
        return event.describe(index)

    def _tag(self, array: Any, inherited: Tags, event: _Event) -> _Tagged:
        """Blames `event` for the NaNs and infs that have no tag yet."""
        is_bad = ~np.isfinite(array)
        tags = np.where(is_bad, inherited, UNTAGGED)
        if (is_new := is_bad & (tags == UNTAGGED)).any():
            tags[is_new] = (len(self._events) << ELEMENT_BITS) + np.flatnonzero(is_new)
            self._events.append(event)
        return _Tagged(array, tags)

    def _source(self, array: Any, kind: str, *label: str, known: Tags | None = None) -> _Tagged:
        if is_finite(array):
            return _Tagged(array)
        event = _Event(lambda index: Finding(str(array[index]), kind, label, index), array.shape)
        return self._tag(array, _Tagged(array, known).all_tags(), event)

    def _region(
        self, region: Region, arguments: Sequence[_Tagged], outer: Mapping[Value, _Tagged], place: _Place
    ) -> list[_Tagged]:
        values = {value: outer[value] for value in region.captures} | dict(zip(region.params, arguments, strict=True))

        def read(wanted: Iterable[Value]) -> list[_Tagged]:
            return [_Tagged(value.array) if isinstance(value, Constant) else values[value] for value in wanted]

        for op in region.ops:
            run = _CONTROL.get(op.name) or Search._plain
            values.update(zip(op.outputs, run(self, op, read(op.inputs), values, place.at(op)), strict=True))
        return read(region.results)

    def _compile(self, region: Region) -> Callable[..., list[Any]]:
        return jax.jit(lambda args, outer: self._evaluator.region(region, args, dict(zip(region.captures, outer))))

    def _step(
        self, region: Region, arguments: Sequence[_Tagged], outer: Mapping[Value, _Tagged], place: _Place
    ) -> list[_Tagged]:
        """One pass through a loop's region. It is looked into only if something is wrong with its results."""
        if all(x.tags is None for x in arguments):
            captured = [outer[value].array for value in region.captures]
            results = list(map(on_host, self._compiled(region)([x.array for x in arguments], captured)))
            if all(map(is_finite, results)):
                return list(map(_Tagged, results))
        return self._region(region, arguments, outer, place)

    def _plain(
        self, op: Op[Any], inputs: Sequence[_Tagged], outer: Mapping[Value, _Tagged], place: _Place
    ) -> list[_Tagged]:
        captured = {value: outer[value].array for region in op.regions for value in region.captures}
        arrays = [x.array for x in inputs]

        def run(op: Op[Any], operands: Sequence[Any]) -> list[Any]:
            return list(map(on_host, self._evaluator.op(op, operands, captured)))

        @functools.cache
        def inherited(kind: Callable[[Any], Any]) -> list[Any]:
            tags = [x.all_tags() if x.tags is None else np.where(kind(x.array), x.tags, UNTAGGED) for x in inputs]
            if all(x.tags is None or (part == UNTAGGED).all() for x, part in zip(inputs, tags)):
                return [UNTAGGED] * len(op.outputs)
            return spread(run, op, arrays, tags)

        def blamed(number: int, output: Any) -> _Tagged:
            if picks_an_operand(op) and output.dtype.kind != "c":
                infs = np.where(output > 0, inherited(np.isposinf)[number], inherited(np.isneginf)[number])
            else:
                infs = inherited(_is_inf)[number]
            causes = np.broadcast_to(infs, output.shape)
            event = _Event(functools.partial(_describe_op, op, arrays, output, place), output.shape, causes, place.span)
            self.spoiled_spans.add(place.span)
            return self._tag(output, np.where(np.isnan(output), inherited(np.isnan)[number], infs), event)

        return [_Tagged(x) if is_finite(x) else blamed(number, x) for number, x in enumerate(run(op, arrays))]

    def _call(self, op: Op[Any], inputs: Sequence[_Tagged], outer: Any, place: _Place) -> list[_Tagged]:
        return self._region(self._module.callee(op).body, inputs, {}, place)

    def _cond(self, op: Op[Any], inputs: Sequence[_Tagged], outer: Any, place: _Place) -> list[_Tagged]:
        return self._region(op.regions[min(max(int(inputs[0].array), 0), len(op.regions) - 1)], (), outer, place)

    def _while(self, op: Op[Any], carries: Sequence[_Tagged], outer: Any, place: _Place) -> list[_Tagged]:
        (test, body), numbers = op.regions, itertools.count()
        while self._step(test, [_Tagged(x.array) for x in carries], outer, place)[0].array:
            carries = self._step(body, carries, outer, place.in_iteration(next(numbers)))
        return list(carries)

    def _for(self, op: Op[Any], inputs: Sequence[_Tagged], outer: Any, place: _Place) -> list[_Tagged]:
        (start, _), (stop, _), *carries = inputs
        for number in range(int(start), int(stop))[:: -1 if op.attrs.reverse else 1]:
            counter = _Tagged(np.asarray(number, start.dtype))
            carries = self._step(op.regions[0], [counter, *carries], outer, place.in_iteration(number))
        return carries

    def _scan(self, op: Op[Any], inputs: Sequence[_Tagged], outer: Any, place: _Place) -> list[_Tagged]:
        count, direction = op.attrs.carries, -1 if op.attrs.reverse else 1
        carries, steps = inputs[:count], []
        for number in range(self._evaluator.resolve(op.attrs.length))[::direction]:
            rows = [_row(x, number) for x in inputs[count:]]
            results = self._step(op.regions[0], [*carries, *rows], outer, place.in_iteration(number))
            carries = results[:count]
            steps.append(results[count:])
        if not steps:
            return self._plain(op, inputs, outer, place)
        return [*carries, *map(_stacked, zip(*steps[::direction]))]


_CONTROL: dict[str, Callable[..., list[_Tagged]]] = {
    "call": Search._call,
    "cond": Search._cond,
    "while": Search._while,
    "for": Search._for,
    "scan": Search._scan,
    "parallel_for": Search._scan,
}


def on_host(array: Any) -> Any:
    """A NumPy array, unless it holds keys."""
    return array if jnp.issubdtype(array.dtype, jax.dtypes.prng_key) else np.asarray(array)


def is_finite(array: Any) -> bool:
    """Whether no element is NaN or inf."""
    return not jnp.issubdtype(array.dtype, np.inexact) or bool(np.isfinite(array).all())


def _is_inf(array: Any) -> Any:
    """A complex number with a NaN part counts as NaN only."""
    return np.isinf(array) & ~np.isnan(array)


def _row(x: _Tagged, number: int) -> _Tagged:
    row = on_host(x.array[number])
    return _Tagged(row, None if x.tags is None or is_finite(row) else np.asarray(x.tags[number]))


def _stacked(rows: Sequence[_Tagged]) -> _Tagged:
    arrays = [row.array for row in rows]
    array = np.stack(arrays) if isinstance(arrays[0], np.ndarray) else jnp.stack(arrays)
    return _Tagged(array, None if all(row.tags is None for row in rows) else np.stack([row.all_tags() for row in rows]))


def _describe_op(op: Op[Any], inputs: Sequence[Any], output: Any, place: _Place, index: tuple[int, ...]) -> Finding:
    if OPS[op.name].elementwise:
        operands = [str(np.broadcast_to(x, output.shape)[index]) for x in inputs]
    else:
        operands = [_summary(value, x) for value, x in zip(op.inputs, inputs)]
    finding = Finding(str(output[index]), op.name, tuple(operands), index, iterations=place.iterations)
    if span := place.span:
        return replace(finding, file=span.file, line=span.line, expression=expression_at(span), backward=span.backward)
    return finding


def _summary(value: Value, array: Any) -> str:
    if array.size <= _LARGEST_SHOWN_OPERAND:
        return " ".join(np.array2string(array, separator=", ").split())
    return f"{value.type} from {array.min()!s} to {array.max()!s}"
