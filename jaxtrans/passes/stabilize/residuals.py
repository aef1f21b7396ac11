"""Brings an exp and its total back together where differentiation has parted them.

The forward pass of a call, a scan or a cond hands e = exp(x) and its total to the backward pass as separate residuals,
by which time they have overflowed. Calls are inlined; scans and conds hand over x, and the rest is computed again.
"""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any

from jaxtrans.ir import Builder, Constant, Function, Module, Op, Region, Type, Value, rewrite
from jaxtrans.passes.stabilize import forms
from jaxtrans.passes.stabilize.formulas import Total
from jaxtrans.simplify.inline import inline_calls

_LONGEST_RECIPE = 12
_SOURCES = ("exp", "logistic")


def expose_exponentials(module: Module) -> Module:
    """`module` with the same results, and with functions of an exp computed in the region that uses them."""
    module = rewrite(module, _open_softmax)
    crossed = _functions_crossed(module)
    return rewrite(inline_calls(module, crossed.__contains__), _Recomputer().rule)


def _open_softmax(b: Builder, op: Op[Any]) -> Sequence[Value] | None:
    if op.name != "library" or op.attrs.path != "jax.nn.softmax":
        return None
    (x,) = op.inputs
    total = Total(x, (dict(op.attrs.keywords).get("axis", -1) % len(x.shape),))
    return [total.powers(b, 1, -1, forms.of_exp(x).axes)]


def _functions_crossed(module: Module) -> set[Function]:
    """Those that take or return a value made from nothing but an exp."""
    derived: set[Value] = set()

    def flow(sources: Iterable[Value], targets: Iterable[Value]) -> None:
        derived.update(target for source, target in zip(sources, targets) if source in derived)

    def visit(region: Region) -> None:
        for op in region.ops:
            if op.name == "call":
                body = module.callee(op).body
                if any(x in derived and param not in derived for x, param in zip(op.inputs, body.params)):
                    flow(op.inputs, body.params)
                    visit(body)
                flow(body.results, op.outputs)
            elif op.name in _SOURCES or (op.name in forms.RULES and set(_variables(op)) <= derived):
                derived.update(op.outputs)
            for inner in op.regions:
                flow(op.inputs if op.name == "scan" else (), inner.params)
                visit(inner)
                flow(inner.results, op.outputs)

    for function in (*module.functions.values(), module.main):
        visit(function.body)
    return {f for f in module.functions.values() if not derived.isdisjoint((*f.body.params, *f.body.results))}


def _variables(op: Op[Any]) -> list[Value]:
    return [value for value in op.inputs if not isinstance(value, Constant)]


@dataclass(frozen=True)
class _Recipe:
    """How to compute a value from `x`, the argument of an exp."""

    x: Value
    compute: Callable[[Builder, Value], Value]
    length: int = 1
    stacked: int = 0
    """The number of scans that have stacked both; the recipe is for their rows."""


class _Recomputer:
    def __init__(self) -> None:
        self._recipes: dict[Value, _Recipe] = {}
        # For a cond's output, given the cond's index and the branch that it picks.
        self._branch_recipes: dict[tuple[Value, Value, int], _Recipe] = {}

    def rule(self, b: Builder, op: Op[Any]) -> Sequence[Value] | None:
        if op.name == "scan":
            return self._store_rows(b, self._recompute_rows(b, op))
        if op.name == "cond":
            branches = [self._recompute_captures(b, op.inputs[0], *pair) for pair in enumerate(op.regions)]
            return self._store_results(b, replace(op, regions=tuple(branches)))
        if op.name in _SOURCES or op.name in forms.RULES:
            self._learn(op)
        return None

    def _learn(self, op: Op[Any]) -> None:
        def again(b: Builder, inputs: Iterable[Value]) -> Value:
            return b.add(replace(op, inputs=tuple(inputs), outputs=(Value(op.output.type, op.output.name),)))[0]

        if op.name in _SOURCES:
            self._recipes[op.output] = _Recipe(op.inputs[0], lambda b, x: again(b, [x]))
        elif all(value in self._recipes for value in _variables(op)):
            parts = {value: self._recipes[value] for value in _variables(op)}
            sources, length = {part.x for part in parts.values()}, 1 + sum(part.length for part in parts.values())

            def compute(b: Builder, x: Value) -> Value:
                return again(b, [parts[value].compute(b, x) if value in parts else value for value in op.inputs])

            if len(sources) == 1 and length <= _LONGEST_RECIPE and not any(part.stacked for part in parts.values()):
                self._recipes[op.output] = _Recipe(sources.pop(), compute, length)

    def _stand_in(self, b: Builder, value: Value, recipe: _Recipe) -> Value:
        """`value`, computed again; or, if it is still stacked, itself with the recipe noted."""
        stand_in = value if recipe.stacked else recipe.compute(b, recipe.x)
        self._recipes[stand_in] = recipe
        return stand_in

    def _store_rows(self, b: Builder, op: Op[Any]) -> Sequence[Value]:
        (body,), count = op.regions, op.attrs.carries
        rows = zip(op.outputs[count:], body.results[count:])
        known = {output: self._recipes[row] for output, row in rows if row in self._recipes}
        stacks = {
            recipe.x: Value(Type((op.attrs.length, *recipe.x.shape), recipe.x.dtype)) for recipe in known.values()
        }
        for output, recipe in known.items():
            self._recipes[output] = replace(recipe, x=stacks[recipe.x], stacked=recipe.stacked + 1)
        body = replace(body, results=(*body.results, *stacks))
        b.add(replace(op, outputs=(*op.outputs, *stacks.values()), regions=(body,)))
        return op.outputs

    def _recompute_rows(self, b: Builder, op: Op[Any]) -> Op[Any]:
        (body,), count = op.regions, op.attrs.carries
        known = {
            place: recipe
            for place, stack in enumerate(op.inputs)
            if place >= count and (recipe := self._recipes.get(stack)) and recipe.stacked
        }
        if not known:
            return op
        params = [Value(param.type, param.name) for param in body.params]
        rows = {recipe.x: Value(Type(recipe.x.shape[1:], recipe.x.dtype)) for recipe in known.values()}

        def build(*_: Value) -> list[Value]:
            arguments = list(params)
            for place, recipe in known.items():
                of_row = replace(recipe, x=rows[recipe.x], stacked=recipe.stacked - 1)
                arguments[place] = self._stand_in(b, params[place], of_row)
            return b.inline(body, arguments, self.rule)

        return replace(op, inputs=(*op.inputs, *rows), regions=(b.region([*params, *rows.values()], build),))

    def _store_results(self, b: Builder, op: Op[Any]) -> Sequence[Value]:
        stored: dict[tuple[int, Value], Value] = {}
        for number, branch in enumerate(op.regions):
            for output, result in zip(op.outputs, branch.results):
                if (recipe := self._recipes.get(result)) and not recipe.stacked:
                    x = stored.setdefault((number, recipe.x), Value(recipe.x.type))
                    self._branch_recipes[output, op.inputs[0], number] = replace(recipe, x=x)

        def extended(number: int, branch: Region) -> Region:
            extra = b.region((), lambda: [x if owner == number else b.full(x.type, 0) for owner, x in stored])
            return Region((), branch.ops + extra.ops, branch.results + extra.results)

        branches = tuple(extended(*pair) for pair in enumerate(op.regions))
        b.add(replace(op, outputs=(*op.outputs, *stored.values()), regions=branches))
        return op.outputs

    def _recompute_captures(self, b: Builder, index: Value, number: int, branch: Region) -> Region:
        known = {x: recipe for x in branch.captures if (recipe := self._branch_recipes.get((x, index, number)))}
        if not known:
            return branch
        opened = replace(branch, params=tuple(known))
        return b.region((), lambda: b.inline(opened, [self._stand_in(b, *pair) for pair in known.items()], self.rule))
