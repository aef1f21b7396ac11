"""Runs a program op by op, and tags each NaN and inf with where it arose."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxtrans.diagnosis.finding import Fault, Finding, fault_at
from jaxtrans.diagnosis.tags import ELEMENT_BITS, UNTAGGED, Tags, picks_an_operand, spread
from jaxtrans.interpreter.evaluate import Evaluator
from jaxtrans.interpreter.stepping import Stepper, on_host, stacked
from jaxtrans.ir import Global, Module, Op, Region, Span
from jaxtrans.precision.closeness import is_finite


class _Tagged(NamedTuple):
    array: Any
    tags: Tags | None = None
    """None if no element has one."""

    def all_tags(self) -> Tags:
        return np.broadcast_to(UNTAGGED, self.array.shape) if self.tags is None else self.tags


@dataclass(frozen=True)
class _Event:
    """An op that made NaNs or infs of its own, or an argument that came with them."""

    describe: Callable[[tuple[int, ...]], Fault]
    shape: tuple[int, ...]
    causes: Tags | None = None
    """For each NaN, the inf that it was made from."""


class NanSearch(Stepper[_Tagged]):
    """One run of a program."""

    def __init__(self, module: Module, arguments: Sequence[Any]) -> None:
        super().__init__(module)
        self._arguments = arguments
        self._evaluator = Evaluator(module, zip(module.main.body.params, arguments))
        self._events: list[_Event] = []
        self._compiled = functools.cache(self._compile)
        self.spoiled_spans: set[Span | None] = set()
        """The expressions that gave NaN or inf."""
        self.results: list[Any] = []

    def run(self, labels: Sequence[str]) -> tuple[Fault, Fault] | None:
        """The first NaN or inf that reaches a result, and the op that makes NaN of it; or else the first twice.

        `labels` name the arguments.
        """
        arguments = [self._source(x, "argument", label) for label, x in zip(labels, self._arguments)]
        results = self.region(self.module.main.body, arguments)
        results = [self._source(x.array, "constant", known=x.tags) for x in results]
        tags = [int(tag) for x in results if x.tags is not None for tag in np.unique(x.tags) if tag != UNTAGGED]
        if not tags:
            return None
        last = min(tags, key=lambda tag: (self._origin(tag) >> ELEMENT_BITS, self._origin(tag) == tag, tag))
        first = self._origin(last)
        self.results, fault = [x.array for x in results], self._describe(first)
        return fault, fault if first == last else self._describe(last)

    def _element(self, tag: int) -> tuple[_Event, tuple[int, ...]]:
        event = self._events[tag >> ELEMENT_BITS]
        return event, tuple(map(int, np.unravel_index(tag % (1 << ELEMENT_BITS), event.shape)))

    def _origin(self, tag: int) -> int:
        event, index = self._element(tag)
        return tag if event.causes is None or event.causes[index] == UNTAGGED else int(event.causes[index])

    def _describe(self, tag: int) -> Fault:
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
        event = _Event(lambda index: Fault(Finding(str(array[index]), kind, label, index)), array.shape)
        return self._tag(array, _Tagged(array, known).all_tags(), event)

    def of_global(self, value: Global) -> _Tagged:
        return _Tagged(value.array)

    def array_of(self, x: _Tagged) -> Any:
        return x.array

    def row(self, x: _Tagged, number: int) -> _Tagged:
        row = on_host(x.array[number])
        return _Tagged(row, None if x.tags is None or is_finite(row) else np.asarray(x.tags[number]))

    def stacked(self, rows: Sequence[_Tagged]) -> _Tagged:
        tags = None if all(row.tags is None for row in rows) else np.stack([row.all_tags() for row in rows])
        return _Tagged(stacked([row.array for row in rows]), tags)

    def plain(self, op: Op[Any], inputs: Sequence[_Tagged]) -> list[_Tagged]:
        place = self.place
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
            event = _Event(functools.partial(fault_at, op, arrays, output, place), output.shape, causes)
            self.spoiled_spans.add(place.span)
            return self._tag(output, np.where(np.isnan(output), inherited(np.isnan)[number], infs), event)

        return [_Tagged(x) if is_finite(x) else blamed(number, x) for number, x in enumerate(run(op, arrays))]

    def iteration(self, region: Region, arguments: Sequence[_Tagged]) -> list[_Tagged]:
        """Runs a loop's region compiled. It is looked into only if something is wrong with its results."""
        if all(x.tags is None for x in arguments):
            captured = [self.values[value].array for value in region.captures]
            results = list(map(on_host, self._compiled(region)([x.array for x in arguments], captured)))
            if all(map(is_finite, results)):
                return list(map(_Tagged, results))
        return self.region(region, arguments)

    def _compile(self, region: Region) -> Callable[..., list[Any]]:
        return jax.jit(lambda args, outer: self._evaluator.region(region, args, dict(zip(region.captures, outer))))


def _is_inf(array: Any) -> Any:
    """A complex number with a NaN part counts as NaN only."""
    return np.isinf(array) & ~np.isnan(array)
