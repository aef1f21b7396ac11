"""Turns invocations into calls, with one function for all that have the same pattern."""

import dataclasses
import itertools
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from jaxtrans.ir import Constant, Function, Module, Op, Region, Value, Weight, dims, sizes
from jaxtrans.ir import attrs as a
from jaxtrans.ir.equality import fingerprint
from jaxtrans.ir.nodes import Routine
from jaxtrans.ir.roles import role_name
from jaxtrans.passes.structure.invocations import Invocation, invocations
from jaxtrans.passes.structure.patterns import Pattern, Patterns, common_name, last_uses
from jaxtrans.simplify.inline import inline_calls
from jaxtrans.simplify.simplifier import identity

# All in ops that do more than move elements.
_SMALLEST_FUNCTION = 2
_SMALLEST_HELPER = 4
"""For a function of JAX's, such as `softmax`, whose name says more than its ops."""
_LEAST_SPARED = 4
_SMALLEST_ALONE = 12
"""For a function that has a single call."""
_SMALLEST_DIVIDED = 40
"""For a function to be divided into such functions, none of which has more than the `_LARGEST_SHARE` of it."""
_LARGEST_SHARE = 0.75


class _Input(NamedTuple):
    param: Value
    arguments: Sequence[Value]
    """One for each call."""


class _Run(NamedTuple):
    """An invocation, with the ops that it has once those inside it are calls."""

    invocation: Invocation
    ops: list[Op[Any]]
    pattern: Pattern


class Outliner:
    def __init__(self, patterns: Patterns) -> None:
        self._patterns = patterns
        self._known: dict[Hashable, str] = {}
        self._producers: dict[Value, Op[Any]] = {}
        self._suffixes = itertools.count()

    def repeated(self, region: Region) -> Region:
        """With calls for the routines that run several times, and for those of JAX."""
        patterns = self._patterns
        ops, root = invocations(region.ops, may_reorder=not patterns.has_effects)
        counts = Counter((each.routine, each.backward) for each in root.walk())

        def is_wanted(each: Invocation) -> bool:
            size, count = patterns.size(ops[each.start : each.stop]), counts[each.routine, each.backward]
            if patterns.capabilities.least_ops:
                return (count - 1) * size >= patterns.capabilities.least_ops and size >= _SMALLEST_ALONE
            if each.routine in patterns.landmarks and len(each.places) < len(ops):
                return size >= _SMALLEST_FUNCTION or any(op.regions for op in ops[each.start : each.stop])
            if each.routine.owner == "jax":
                is_part = each.stop - each.start < len(ops) and not counts[each.routine, True]
                return size >= _SMALLEST_HELPER and (is_part or count > 1)
            # The backward pass of the outermost function only looks like several, where its ops are out of order.
            is_outermost = not each.callers and counts[each.routine, False] == 1
            return count > 1 and size >= _SMALLEST_FUNCTION and not is_outermost

        return self._outlined(replace(region, ops=tuple(ops)), list(filter(is_wanted, root.walk())))

    def large(self, region: Region) -> Region:
        """With calls for the large parts of a long function."""
        patterns = self._patterns
        if patterns.capabilities.least_ops or patterns.size(region.ops) < _SMALLEST_DIVIDED:
            return region
        ops, root = invocations(region.ops, may_reorder=False)

        def parts(parent: Invocation, size_of_pass: dict[bool, int]) -> Iterator[Invocation]:
            """`size_of_pass` is for the innermost function so far: its forward pass, and with True its backward one."""
            for each in parent.children:
                size, whole = patterns.size(ops[each.start : each.stop]), size_of_pass[each.backward]
                if whole >= _SMALLEST_DIVIDED and _SMALLEST_ALONE <= size <= _LARGEST_SHARE * whole:
                    yield from parts(each, size_of_pass | {each.backward: size})
                    yield each
                else:
                    yield from parts(each, size_of_pass)

        passes = {side: patterns.size(op for op in ops if _is_backward(op) == side) for side in (False, True)}
        return self._outlined(region, list(parts(root, passes)))

    def _outlined(self, region: Region, chosen: list[Invocation]) -> Region:
        """Each of `chosen` comes after those inside it. Equal patterns hold equally many levels of calls."""
        slots: list[Op[Any] | None] = list(region.ops)
        last, heights = last_uses(region), [0] * len(slots)
        self._producers.update((value, op) for op in region.ops for value in op.outputs)
        levels = defaultdict[int, list[Invocation]](list)
        for each in chosen:
            heights[each.start] = 1 + max(heights[each.start : each.stop])
            levels[heights[each.start]].append(each)
        for height in sorted(levels):
            classes = defaultdict[Hashable, list[_Run]](list)
            for each in levels[height]:
                ops = list(filter(None, slots[each.start : each.stop]))
                if not any(op.name == "repeat" and op.attrs.any_shape for op in ops):
                    pattern = self._patterns.read(ops)
                    classes[each.routine, each.backward, pattern.key].append(_Run(each, ops, pattern))
            for members in classes.values():
                for (each, *_), call in zip(members, self._calls(members, last)):
                    slots[each.start : each.stop] = [call, *[None] * (each.stop - each.start - 1)]
        return replace(region, ops=tuple(filter(None, slots)))

    def _calls(self, members: Sequence[_Run], last: dict[Value, int]) -> list[Op[Any]]:
        """One for each member, or none if there can be no such function."""
        # The first call's values may be named after what came before.
        model, ops, pattern = members[min(1, len(members) - 1)]
        params: dict[Hashable, _Input] = {}
        operands = []
        for column in zip(*(run.pattern.operands for run in members)):
            key = tuple(map(identity, column))
            if not (isinstance(column[0], Constant) and len(set(key)) == 1):
                params.setdefault(key, _Input(Value(column[0].type), column))
            operands.append(params[key].param if key in params else column[0])
        inputs = self._named(list(params.values()), model)
        self._patterns.share_names([run.pattern for run in members])
        used = {k for each, _, own in members for k, x in enumerate(own.defined) if last.get(x, -1) >= each.stop}
        places = sorted(used)
        body = self._patterns.body(ops, operands, [param for param, _ in inputs], [pattern.defined[k] for k in places])
        if not places or not self._can_know_sizes(body):
            return []
        suffix = "_backward" if model.backward else ""
        name = self._define(
            Function(f"{model.routine.name}{suffix}", body, is_users=model.routine.owner == "user"), model.routine
        )
        calls = [
            Op(
                "call",
                tuple(column[n] for _, column in inputs),
                tuple(own.defined[k] for k in places),
                a.Call(name),
                (),
                each.span,
            )
            for n, (each, _, own) in enumerate(members)
        ]
        return calls if self._patterns.capabilities.supports(calls[0]) else []

    def _named(self, inputs: list[_Input], invocation: Invocation) -> list[_Input]:
        """The parameters in the routine's own order, and under its own names where it is clear which is which."""
        routine = invocation.routine
        unused_names, candidates = self._take_own_names(inputs, routine)
        if invocation.backward:
            return self._named_by_role(inputs, routine)
        named_count = len(routine.parameters) - len(unused_names)
        has_weight_params = len(inputs) > named_count + len(candidates)
        if routine.owner == "user" and has_weight_params:
            unused_names = unused_names[1:]  # A function of the user's takes its tree of weights first.
        unnamed = [param for param in candidates if param.name != "mask"]
        if len(unnamed) == 1 and unused_names and (routine.owner != "user" or len(unused_names) == 1):
            unnamed[0].name = unused_names[0]
        order = {name: place for place, name in enumerate(routine.parameters)}
        return sorted(inputs, key=lambda entry: order.get(entry.param.name or "", len(order)))

    def _named_by_role(self, inputs: list[_Input], routine: Routine) -> list[_Input]:
        """The parameters of a backward pass, which the source does not have."""
        makers = {param: self._producers.get(arguments[0]) for param, arguments in inputs}
        cotangents = [param for param, op in makers.items() if _is_backward(op)]
        for param, op in makers.items():
            if param.name is None and op:
                # Of several cotangents, none is known to be the result's.
                param.name = (
                    f"d_{routine.name}" if cotangents == [param] else "cotangent" if _is_backward(op) else role_name(op)
                )
        return sorted(inputs, key=self._place_in_a_backward_pass)

    def _take_own_names(self, inputs: Sequence[_Input], routine: Routine) -> tuple[list[str], list[Value]]:
        """Names each parameter. Gives the routine's names that are left, and the parameters that may be those."""
        unused_names, candidates = list(routine.parameters), []
        for param, arguments in inputs:
            maker = self._producers.get(arguments[0])
            role = role_name(maker) if maker else None
            own = next((name for name in (*(x.name for x in arguments), role) if name in unused_names), None)
            param.name = own or common_name(arguments) or (role if role == "mask" else None)
            if own:
                unused_names.remove(own)
            elif arguments[0] not in self._patterns.leaves and not isinstance(arguments[0], Weight):
                candidates.append(param)
        return unused_names, candidates

    def _place_in_a_backward_pass(self, entry: _Input) -> int:
        """The weights, then the residuals, and the cotangents last."""
        maker = self._producers.get(entry.arguments[0])
        if maker is None:
            return 0
        return 2 if _is_backward(maker) else 1

    def _define(self, function: Function, routine: Routine) -> str:
        known = function.name, fingerprint(function.body, {}, {})
        if known not in self._known:
            key = self._known[known] = f"{function.name}/{routine.owner}/{next(self._suffixes)}"
            self._patterns.functions[key] = function
            self._patterns.made.add(key)
            if routine in self._patterns.landmarks:
                self._patterns.kept.add(key)
        return self._known[known]

    def _can_know_sizes(self, body: Region) -> bool:
        """Whether each symbolic size that it uses follows from the shapes of its parameters."""
        types = [param.type for param in body.params]
        needed = {
            name for op in body.walk() for name in _sizes_in((op.attrs, *(x.shape for x in op.inputs + op.outputs)))
        }
        known = {rule.name for rule in sizes.definitions(types, partial=True)}
        return needed.issubset(known)


def _sizes_in(thing: object) -> Iterator[str]:
    if isinstance(thing, dims.Symbolic):
        yield from dims.variables(thing)
    elif dataclasses.is_dataclass(thing):
        yield from _sizes_in(tuple(getattr(thing, field.name) for field in dataclasses.fields(thing)))
    elif isinstance(thing, tuple):
        yield from (name for part in thing for name in _sizes_in(part))


def _is_backward(op: Op[Any] | None) -> bool:
    return bool(op and op.span and op.span.backward)


def without_small_functions(module: Module, patterns: Patterns) -> Module:
    """Inlines the recovered functions that neither shorten the program nor make it clearer, now that it has loops."""

    def family(function: Function) -> Hashable:
        """Functions that differ in their shapes alone are mostly printed as one."""
        return function.name, len(function.body.params), *(op.name for op in function.body.ops)

    calls = Counter(family(module.callee(op)) for op in module.walk() if op.name == "call")
    small, firsts = set(), dict[Hashable, Function]()
    for key in filter(patterns.made.__contains__, module.functions):
        function = module.functions[key]
        size, count = patterns.size(function.body.ops, deep=True), calls[family(function)]
        is_small = size < (_SMALLEST_HELPER if "/jax/" in key and "_backward/" not in key else _SMALLEST_ALONE)
        if is_small and (count - 1) * size < _LEAST_SPARED and key not in patterns.kept:
            small.add(function)
            continue
        for first, own in zip(*map(_values, (firsts.setdefault(family(function), function), function))):
            own.name = first.name
    return inline_calls(module, small.__contains__)


def _values(function: Function) -> list[Value]:
    return [*function.body.params, *(value for op in function.body.ops for value in op.outputs)]
