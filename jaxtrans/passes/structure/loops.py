"""Finds steps that repeat, and rolls them into `repeat` ops."""

from __future__ import annotations

import itertools
from collections import Counter
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from jaxtrans.ir import OPS, Constant, Op, Region, Span, Value
from jaxtrans.ir import attrs as a
from jaxtrans.ir.moves import writes_each_place_once
from jaxtrans.ir.nodes import shared_depth
from jaxtrans.passes.structure.dataflow import Carry, Dataflow
from jaxtrans.passes.structure.patterns import Pattern, Patterns, is_whole_reduction, last_uses

_FEWEST_STEPS = 3
_LEAST_SPARED_OPS = 8
_PERIODS_TRIED = 12
_DEEPEST_NESTING = 3


class _Step(NamedTuple):
    ops: list[Op[Any]]
    stop: int
    """The place in the region after its last op."""


class Roller:
    def __init__(self, patterns: Patterns) -> None:
        self._patterns = patterns

    def over_leaves(self, region: Region) -> Region:
        """Rolls what `jax.tree.map` did to leaves of different shapes."""
        probe = Op("repeat", (), (), a.Repeat(_FEWEST_STEPS, 0, any_shape=True))
        return _Search(self._patterns, region, True).rolled() if self._patterns.capabilities.supports(probe) else region

    def over_steps(self, region: Region) -> Region:
        """Rolls steps of equal types, the inner loops first."""
        if not self._patterns.capabilities.has_loops:
            return region
        for _ in range(_DEEPEST_NESTING):
            count, region = len(region.ops), _Search(self._patterns, _with_rows_at_their_users(region), False).rolled()
            if len(region.ops) == count:
                break
        return region


def _with_rows_at_their_users(region: Region) -> Region:
    """Iterating over an array takes all its rows at once. Each moves into the step that uses it."""
    used = {value for op in region.ops for value in op.uses}
    waiting: dict[Value, Op[Any]] = {}
    for (span, is_view), run in itertools.groupby(region.ops, lambda op: (op.span, op.name in ("slice", "reshape"))):
        views = list(run)
        if is_view and span and sum(op.name == "slice" for op in views) > _FEWEST_STEPS:
            waiting.update((op.output, op) for op in views if op.output in used)
    places = {op: place for place, op in enumerate(waiting.values())}

    def with_rows(op: Op[Any]) -> Iterator[Op[Any]]:
        for row in sorted((waiting[value] for value in op.uses if value in waiting), key=places.__getitem__):
            if waiting.pop(row.output, None):
                yield from with_rows(row)
        yield op

    return replace(region, ops=tuple(each for op in region.ops if op not in places for each in with_rows(op)))


class _RolledLoop(NamedTuple):
    """What takes the place of the ops up to `stop`."""

    before: list[Op[Any]]
    """Those that stay in front of the loop."""
    ops: list[Op[Any]]
    stop: int


class _Search:
    """Finds periods in a region's ops. Each has a token, which is equal for ops of one form from one call stack."""

    def __init__(self, patterns: Patterns, region: Region, any_shape: bool) -> None:
        self._patterns, self._region, self._any_shape = patterns, region, any_shape
        self._ops, self._last = list(region.ops), last_uses(region)
        numbers: dict[Hashable, int] = {}
        self._tokens = [numbers.setdefault(self._token(op), len(numbers)) for op in self._ops]
        self._next_alike = _next_places(self._tokens)
        self._tried_until: dict[int, int] = {}
        """By period: the place up to which it has been tried in vain."""
        self._final: dict[Value, Value] = {}
        """The last item of a list, and the carry that ends as the same."""

    def _token(self, op: Op[Any]) -> Hashable:
        if self._any_shape and not (
            (OPS[op.name].elementwise or is_whole_reduction(op)) and self._patterns.capabilities.supports(op)
        ):
            return op
        return self._patterns.form(op, self._any_shape), op.span, op.span and op.span.stack

    def rolled(self) -> Region:
        """The region with a `repeat` for each run of like steps."""
        done: list[Op[Any]] = []
        place = first_free = 0
        while place < len(self._ops):
            if loop := self._loop_at(place, first_free):
                done += [*loop.before, *loop.ops]
                place = first_free = loop.stop
            else:
                place += 1
        if not first_free:
            return self._region
        return replace(self._region, ops=tuple(map(self._with_final_carries, [*done, *self._ops[first_free:]])))

    def _loop_at(self, place: int, first_free: int) -> _RolledLoop | None:
        """Tries as the period the distance to each of the next ops with the same token."""
        tokens, other = self._tokens, place
        for _ in range(_PERIODS_TRIED):
            other = self._next_alike[other]
            period = other - place
            if place + _FEWEST_STEPS * period > len(tokens):
                break
            if self._tried_until.get(period, 0) > place:
                continue
            if tokens[place : other + period] != tokens[other : other + 2 * period]:
                continue
            end = next((k for k in range(other, len(tokens)) if tokens[k] != tokens[k - period]), len(tokens))
            if loop := self._loop(first_free, place, end, period):
                return loop
            self._tried_until[period] = end
        return None

    def _with_final_carries(self, op: Op[Any]) -> Op[Any]:
        """Reads a loop's final `x` and not `xs[-1]`, except where the whole list is wanted, as by a backward pass."""
        wants_the_list = op.name in ("repeat", "stack", "concatenate") or (op.span and op.span.backward)
        if wants_the_list or self._final.keys().isdisjoint(op.inputs):
            return op
        return replace(op, inputs=tuple(self._final.get(x, x) for x in op.inputs))

    def _loop(self, first_free: int, start: int, end: int, period: int) -> _RolledLoop | None:
        """A loop within `start` and `end`, where the tokens have this period. The ops from `first_free` on may move."""
        least_ops = self._patterns.capabilities.least_ops
        tops = [self._top_of_the_body(start, period), start] if (end - start) % period else [start]
        for top in dict.fromkeys(tops):
            before, steps = self._cut_into_steps(first_free, top, end, period)
            patterns = [self._patterns.read(step.ops, self._any_shape) for step in steps]
            if least_ops and _is_map(patterns):
                return None
            alike = _longest_run([pattern.key for pattern in patterns])
            step_size = max(self._patterns.size(steps[0].ops, deep=True), 1)
            # The first step often takes its carries from elsewhere, and then has to stay outside.
            for first in alike[:2]:
                rolled = steps[first : alike.stop]
                if len(rolled) < _FEWEST_STEPS or (len(rolled) - 1) * step_size < max(_LEAST_SPARED_OPS, least_ops):
                    break
                if loop := self._repeat(rolled, patterns[first : alike.stop]):
                    peeled = [op for step in steps[:first] for op in step.ops]
                    return _RolledLoop([*before, *peeled], loop, rolled[-1].stop)
        return None

    def _cut_into_steps(self, first_free: int, top: int, end: int, period: int) -> tuple[list[Op[Any]], list[_Step]]:
        """The ops from `first_free` that come before the steps, and the steps."""
        steps = [_Step(self._ops[k : k + period], k + period) for k in range(top, end - period + 1, period)]
        before, earlier = self._step_before(first_free, top, period)
        return before, [_Step(earlier, top), *steps] if earlier else steps

    def _top_of_the_body(self, start: int, period: int) -> int:
        """The tokens repeat from wherever an odd first step ends. A true step starts where the source jumps back."""

        def position(place: int) -> list[int]:
            span = self._ops[place].span
            return [-site.offset if span.backward else site.offset for site in span.stack] if span else []

        places = range(start, start + period)
        jumps_back = [place for place in places if position(place) < position(place + period - 1)]
        return min(jumps_back or places, key=position)

    def _step_before(self, free: int, start: int, period: int) -> tuple[list[Op[Any]], list[Op[Any]]]:
        """The first step also computes what all steps share. Gives the ops from `free` without that step, and it."""
        matched: list[int] = []
        for place in range(start - 1, max(free, start - 4 * period) - 1, -1):
            if len(matched) < period and self._tokens[place] == self._tokens[start + period - 1 - len(matched)]:
                matched.append(place)
        step = [self._ops[place] for place in reversed(matched)]
        others = [op for op in self._ops[free:start] if op not in step] if len(step) == period else []
        defined = {value for op in step for value in op.outputs}
        if len(step) < period or self._patterns.has_effects or any(not defined.isdisjoint(op.uses) for op in others):
            return self._ops[free:start], []
        return others, step

    def _repeat(self, steps: Sequence[_Step], patterns: Sequence[Pattern]) -> list[Op[Any]] | None:
        """The `repeat` op, after the ops that prepare its carries. One step, the model, gives the body."""
        first_ops, stop = steps[0].ops, steps[-1].stop
        model = max(range(1, len(steps)), key=lambda k: _size(patterns[k])) if self._any_shape else 1
        loop = Dataflow(patterns, model, bool(first_ops[0].span and first_ops[0].span.backward))
        operands = [loop.operand(column) for column in zip(*(pattern.operands for pattern in patterns))]
        if None in operands or (self._any_shape and not loop.suits_any_shape()):
            return None
        for place, column in enumerate(zip(*(pattern.defined for pattern in patterns))):
            loop.deliver(place, column, [self._last.get(value, -1) >= stop for value in column])
        self._patterns.share_names(patterns)
        carries, lists = list(loop.carries.values()), list(loop.lists.values())
        params = [*(carry.param for carry in carries), *(param for param, _ in lists)]
        results = [*(carry.next for carry in carries), *(column[model] for column in loop.made)]
        body = self._patterns.body(steps[model].ops, filter(None, operands), params, results)
        body = _with_sums_in_place(body, carries, loop.setup)
        inputs = (*(carry.first for carry in carries), *(x for _, column in lists for x in loop.in_order(column)))
        outputs = (*(carry.last for carry in carries), *(x for column in loop.made for x in loop.in_order(column)))
        attrs = a.Repeat(len(steps), len(carries), loop.reverse, self._any_shape)
        self._final |= loop.final
        return [*loop.setup, Op("repeat", inputs, outputs, attrs, (body,), _loop_span(first_ops))]


def _next_places(tokens: Sequence[int]) -> list[int]:
    """For each place, the next one with the same token, or else the end. The end leads to itself."""
    following, latest = [len(tokens)] * (len(tokens) + 1), dict[int, int]()
    for place in reversed(range(len(tokens))):
        following[place] = latest.get(tokens[place], len(tokens))
        latest[tokens[place]] = place
    return following


def _longest_run(keys: Sequence[Hashable]) -> range:
    """The places of the first of the longest runs of equal keys."""
    runs = [list(run) for _, run in itertools.groupby(range(len(keys)), keys.__getitem__)]
    longest = max(runs, key=len)
    return range(longest[0], longest[-1] + 1)


def _is_map(patterns: Sequence[Pattern]) -> bool:
    """Whether the steps treat separate arrays element by element. In flat code, such loops fuse with the next."""
    earlier, (*_, before, last) = {x for pattern in patterns[:-1] for x in pattern.defined}, patterns
    arrays = [x for x, old in zip(last.operands, before.operands) if x.shape and x is not old]
    return (
        bool(arrays)
        and earlier.isdisjoint(last.operands)
        and {x.shape for x in last.defined} <= {x.shape for x in arrays}
    )


def _with_sums_in_place(body: Region, carries: Sequence[Carry], setup: list[Op[Any]]) -> Region:
    """`total + pad(part)` becomes `total[place] += part`. Adding the zeros would only turn -0.0 into 0.0, so that is
    done once, in `setup`."""
    makers = {output: op for op in body.ops for output in op.outputs}
    uses = Counter([*(value for op in body.ops for value in op.uses), *body.results])
    changes: dict[Op[Any], Op[Any] | None] = {}
    for carry, result in zip(carries, body.results):
        total = makers.get(result)
        if not (total and total.name == "add" and carry.param in total.inputs and uses[carry.param] == 1):
            continue
        (term,) = (x for x in total.inputs if x is not carry.param)
        update = makers.get(term)
        if not (update and update.name in ("put", "update_slice") and update.attrs.combine == "set"):
            continue
        zeros = makers.get(update.inputs[0])
        fill = zeros.inputs[0] if zeros and zeros.name == "broadcast" else None
        if (
            isinstance(fill, Constant)
            and not any(fill.array.tobytes())
            and writes_each_place_once(update)
            and uses[update.output] == 1
            and update.output.type == result.type
        ):
            attrs, first = replace(update.attrs, combine="add"), Value(result.type)
            changes |= {
                update: None,
                total: replace(update, inputs=(carry.param, *update.inputs[1:]), outputs=(result,), attrs=attrs),
            }
            changes |= {zeros: None} if zeros and uses[zeros.output] == 1 else {}
            setup.append(Op("add", (carry.first, fill), (first,), None, (), total.span))
            carry.first = first
    return replace(body, ops=tuple(filter(None, (changes.get(op, op) for op in body.ops))))


def _size(pattern: Pattern) -> int:
    return max(size if isinstance(size := x.type.size, int) else 1 << 60 for x in pattern.operands + pattern.defined)


def _loop_span(step: Sequence[Op[Any]]) -> Span | None:
    """That of a step's first op, with its stack cut off at the routine that has the user's loop."""
    spans = [op.span for op in step if op.span]
    if not spans:
        return None
    shared = shared_depth([span.stack for span in spans])
    sites = spans[0].stack[: shared + 1]
    depth = max((k + 1 for k, site in enumerate(sites) if site.loop is not None), default=shared)
    return replace(spans[0], stack=sites[:depth])
