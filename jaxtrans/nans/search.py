"""Runs a program op by op, and tags each NaN and inf with where it arose."""

import contextlib
import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxtrans.interpreter.evaluate import Evaluator
from jaxtrans.ir import OPS, Global, Module, Op, Region, Span, Value
from jaxtrans.ir.control import Loop, Operands, chosen_branch
from jaxtrans.ir.excerpts import expression_at
from jaxtrans.ir.interpretation import AbstractInterpreter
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
    """One for each loop around it, from the outermost."""


@dataclass(frozen=True)
class _Event:
    """An op that made NaNs or infs of its own, or an argument that came with them."""

    describe: Callable[[tuple[int, ...]], Finding]
    shape: tuple[int, ...]
    causes: Tags | None = None
    """For each NaN, the inf that it was made from."""
    span: Span | None = None


class Search(AbstractInterpreter[_Tagged]):
    """One run of a program."""

    def __init__(self, module: Module, arguments: Sequence[Any]) -> None:
        super().__init__(module)
        self._arguments, self._place = arguments, _Place()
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
        results = self.region(self.module.main.body, arguments)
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

    def of_global(self, value: Global) -> _Tagged:
        return _Tagged(value.array)

    @contextlib.contextmanager
    def _at(self, place: _Place) -> Iterator[None]:
        outer, self._place = self._place, place
        yield
        self._place = outer

    def run_op(self, op: Op[Any]) -> None:
        with self._at(self._place._replace(span=op.span or self._place.span)):
            super().run_op(op)

    def plain(self, op: Op[Any], inputs: Sequence[_Tagged]) -> list[_Tagged]:
        place = self._place
        captured = {value: self.values[value].array for region in op.regions for value in region.captures}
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

    def cond(self, op: Op[None], index: _Tagged) -> list[_Tagged]:
        return self.region(chosen_branch(op, int(index.array)), ())

    def loop(self, loop: Loop, operands: Operands[_Tagged]) -> Sequence[_Tagged]:
        if loop.test:
            return self._while(loop, loop.test, operands.carries)
        return self._scan(loop, operands) if loop.is_scan else self._for(loop, operands)

    def _while(self, loop: Loop, test: Region, carries: Sequence[_Tagged]) -> Sequence[_Tagged]:
        numbers = itertools.count()
        while self._quickly(test, [_Tagged(x.array) for x in carries])[0].array:
            carries = self._iteration(loop, next(numbers), carries)
        return carries

    def _for(self, loop: Loop, operands: Operands[_Tagged]) -> Sequence[_Tagged]:
        (start, stop), carries = (x.array for x in operands.bounds), operands.carries
        numbers = range(int(start), int(stop))
        for number in reversed(numbers) if loop.is_reversed else numbers:
            carries = self._iteration(loop, number, [_Tagged(np.asarray(number, start.dtype)), *carries])
        return carries

    def _scan(self, loop: Loop, operands: Operands[_Tagged]) -> Sequence[_Tagged]:
        numbers, carries = range(self._evaluator.resolve(loop.op.attrs.length)), operands.carries
        if not numbers:
            return self.plain(loop.op, [*carries, *operands.stacks])
        new_rows = {}
        for number in reversed(numbers) if loop.is_reversed else numbers:
            results = self._iteration(loop, number, [*carries, *(_row(x, number) for x in operands.stacks)])
            carries, new_rows[number] = results[: loop.carry_count], results[loop.carry_count :]
        return [*carries, *map(_stacked, zip(*(new_rows[number] for number in numbers)))]

    def _iteration(self, loop: Loop, number: int, arguments: Sequence[_Tagged]) -> list[_Tagged]:
        with self._at(self._place._replace(iterations=(*self._place.iterations, number))):
            return self._quickly(loop.body, arguments)

    def _quickly(self, region: Region, arguments: Sequence[_Tagged]) -> list[_Tagged]:
        """Runs a loop's region compiled. It is looked into only if something is wrong with its results."""
        if all(x.tags is None for x in arguments):
            captured = [self.values[value].array for value in region.captures]
            results = list(map(on_host, self._compiled(region)([x.array for x in arguments], captured)))
            if all(map(is_finite, results)):
                return list(map(_Tagged, results))
        return self.region(region, arguments)

    def _compile(self, region: Region) -> Callable[..., list[Any]]:
        return jax.jit(lambda args, outer: self._evaluator.region(region, args, dict(zip(region.captures, outer))))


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
