"""Decides which values travel together in Python: as a part of the user's tree, or as the residuals of a function.

The IR is flat. A function that takes three leaves of `params["Dense_0"]` gets that dict instead, one that makes the
leaves of a part of the result returns that part, and what only the backward pass reads goes into one tuple.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeAlias

from jaxtrans.emit.python.constants import is_stored_as_it_is
from jaxtrans.emit.python.holders import Bundle, Holder, Place, Places, containers, leaves, mapped, numbered, part_at
from jaxtrans.ir import Constant, Function, Global, Module, Op, Region, Value, Weight, map_tree
from jaxtrans.ir.roles import role_name

_Places: TypeAlias = Callable[[Sequence[Value]], list[Place | None]]


@dataclass(eq=False)
class Unit:
    """A function's body, or a loop's without its carries, with the arguments and the outputs of each run."""

    name: str
    params: Sequence[Value]
    results: Sequence[Value]
    runs: list[tuple[Op[Any], Sequence[Value], Sequence[Value]]] = field(default_factory=list)
    parameters: list[Holder] = field(default_factory=list)
    returned: list[Holder] = field(default_factory=list)
    """Their leaves are positions among `results`."""
    residuals: list[int] = field(default_factory=list)

    def arguments(self, inputs: Sequence[Value]) -> list[Any]:
        """A run's trees."""
        given = dict(zip(self.params, inputs))
        return [mapped(given.__getitem__, holder.tree) for holder in self.parameters]


class Trees:
    """Of one module."""

    def __init__(self, module: Module) -> None:
        self._module, body = module, module.main.body
        self.places, self._goals = Places(), Places()
        self.parameters = [
            Holder(p.name, map_tree(body.params.__getitem__, p.tree)) for p in module.signature.parameters
        ]
        self.weights = _weights(module)
        self.received: dict[Op[Any], list[Holder]] = {}
        """The variables for the outputs of each call, and for the lists of each loop."""
        self.mapped_like: dict[Op[Any], Any] = {}
        """For a loop over all leaves of a tree: that tree, with each leaf's step."""
        self.units: dict[Region, Unit] = {}
        self._users = defaultdict[Value, list[Op[Any] | None]](list)
        self._producers: dict[Value, Op[Any]] = {}
        self._residuals: set[Value] = set()
        self.result = map_tree(body.results.__getitem__, module.signature.result)
        self.places.add(*self.parameters, *self.weights)
        self._goals.add(Holder("result", self.result))
        self._trees_by_shapes = {
            tuple(x.shape for _, x in leaves(tree)): numbered(tree)
            for holder in self.parameters
            for tree in containers(holder.tree)
        }
        order = self._find_units()
        for unit in order:
            self._choose_results(unit)
        for unit in reversed(order):
            self._receive(unit)
        for unit in order:
            self._choose_parameters(unit)
        for unit in order:
            for tree in (tree for _, inputs, _ in unit.runs for tree in unit.arguments(inputs)):
                self.places.note_use(tree)
            for holder in unit.returned:
                self.places.note_use(mapped(unit.results.__getitem__, holder.tree))
        self.places.note_use(self.result)

    def is_only_passed_on(self, holder: Holder) -> bool:
        """Whether one call is all that reads it."""
        users = {user for _, value in leaves(holder.tree) for user in self._users[value]}
        return len(users) == 1 and (holder, ()) in self.places.used_whole

    def _find_units(self) -> list[Unit]:
        """Each after those that run it."""
        module, order = self._module, []
        rules = {
            module.functions[key] for f in module.functions.values() if f.derivative for key in f.derivative.functions
        }
        functions: list[Function] = [module.main, *reversed(list(module.functions.values()))]
        for function in functions[1:]:
            if not function.derivative and function not in rules:
                self.units[function.body] = Unit(function.name, function.body.params, function.body.results)
        for function in functions:
            order += [self.units[function.body]] if function.body in self.units else []
            for region in (function.body, *(region for op in function.body.walk() for region in op.regions)):
                for value in region.results:
                    self._users[value].append(None)
            for op in function.body.walk():
                self._producers.update(dict.fromkeys(op.outputs, op))
                for value in op.inputs:
                    self._users[value].append(op)
                if op.name == "call" and (unit := self.units.get(module.callee(op).body)):
                    unit.runs.append((op, op.inputs, op.outputs))
                elif op.name == "repeat":
                    order.append(self._loop_unit(op, is_in_main=function is module.main))
        return order

    def _loop_unit(self, op: Op[Any], is_in_main: bool) -> Unit:
        (body,), count = op.regions, op.attrs.carries
        given, made = op.attrs.lists(op.inputs), op.attrs.lists(op.outputs)
        steps = [(op, [items[k] for items in given], [items[k] for items in made]) for k in range(op.attrs.length)]
        unit = self.units[body] = Unit("step", body.params[count:], body.results[count:], list(steps))
        wholes = [*map(self.places.whole_tree, given), *map(self._goals.whole_tree, made)]
        # Gradients have no tree yet, but the shapes of the weights that they belong to.
        wholes += [self._trees_by_shapes.get(tuple(x.shape for x in items)) for items in given if items[0].shape]
        like = next((tree for tree in wholes if tree is not None), None)
        # A plain list reads better as a loop with an index.
        is_list = isinstance(like, list) and all(isinstance(leaf, int) for leaf in like) and not op.attrs.any_shape
        has_numbers = any(isinstance(items[0], Constant) for items in given)
        if is_in_main and given and like is not None and not (op.attrs.reverse or is_list or has_numbers):
            self.mapped_like[op] = like
            assigned = (
                next((site.assigned for site in reversed(op.span.stack) if site.assigned), None) if op.span else None
            )
            names = [assigned if assigned and len(made) == 1 else self._name(y) for y in unit.results]
            names = [f"new_{name}" if any(name == taken.name for taken in self.parameters) else name for name in names]
            self.received[op] = [Holder(name, mapped(items.__getitem__, like)) for name, items in zip(names, made)]
            self.places.add(*self.received[op])
            self._goals.add(*(Holder("result", mapped(items.__getitem__, like)) for items in given), replace=False)
        return unit

    def _name(self, value: Value) -> str:
        op = self._producers.get(value)
        if value.name or op is None:
            return value.name or "x"
        if op.name == "slice" and op.inputs[0].name and op.output.type.size == 1:
            return "_".join(map(str, [op.inputs[0].name, "at", *op.attrs.starts]))
        return self._name(op.inputs[0]) if op.name == "reshape" and not op.inputs[0].name else role_name(op)

    def _is_residual(self, value: Value) -> bool:
        return all(
            user.span and user.span.backward if user else value in self._residuals for user in self._users[value]
        )

    def _choose_results(self, unit: Unit) -> None:
        if not unit.runs or unit.runs[0][0] in self.mapped_like:
            unit.returned = [Holder("result", k) for k in range(len(unit.results))]
            return
        op = unit.runs[0][0]
        columns = list(zip(*(outputs for _, _, outputs in unit.runs)))
        if not (op.span and op.span.backward):
            unit.residuals = [k for k, column in enumerate(columns) if all(map(self._is_residual, column))]
            self._residuals.update(unit.results[k] for k in unit.residuals)
        others = [k for k in range(len(columns)) if k not in unit.residuals]
        is_backward = bool(op.span and op.span.backward)
        for holder in _grouped(others, [outputs for _, _, outputs in unit.runs], self._goals.of):
            if not isinstance(holder.tree, int):
                first = unit.results[next(leaves(holder.tree))[1]].name or "d_step"
                stem = unit.name.removesuffix("_backward") if op.name == "call" else holder.name
                # `d_block` would be the cotangent of the block's result.
                stem += "_params" if op.name == "call" and is_backward else ""
                holder.name = (
                    (first if stem == "result" else f"{'d' if is_backward else 'new'}_{stem}")
                    .rstrip("_0123456789")
                    .lower()
                )
                self._goals.add(Holder("params", mapped(unit.results.__getitem__, holder.tree)), replace=False)
            unit.returned.append(holder)

    def _receive(self, unit: Unit) -> None:
        """Bundles the residuals, in which those of inner calls and loops stay together."""
        positions = {unit.results[k]: k for k in unit.residuals}
        parts: dict[object, Any] = {}
        for k in unit.residuals:
            value = unit.results[k]
            place = self.places.of([value])[0] if self._producers.get(value) else None
            if place and place.holder.is_residual and positions[value] == k:
                parts[place.holder] = parts.get(place.holder) or mapped(positions.get, place.holder.tree)
            else:
                value.name, parts[k] = value.name if isinstance(value, Global) else self._name(value), k
        if len(parts) > 1:
            name = "residuals" if unit.name == "step" else f"{unit.name}_residuals"
            unit.returned.append(Holder(name, Bundle(parts.values(), name), is_residual=True))
        elif parts:
            (part,) = parts.values()
            unit.returned.append(Holder(getattr(part, "name", "residuals"), part, is_residual=True))
        for holder in unit.returned:
            if isinstance(holder.tree, int):
                result = unit.results[holder.tree]
                is_only = holder is unit.returned[0] and unit.name != "step" and not unit.name.endswith("_backward")
                holder.name = f"{unit.name}_out" if is_only and not result.name else self._name(result)
        for op, _, outputs in unit.runs:
            for k in unit.residuals:
                outputs[k].name = unit.results[k].name or outputs[k].name
            if op not in self.received:
                runs = [outputs] if op.name == "call" else [outputs for _, _, outputs in unit.runs]
                self.received[op] = [_filled(holder, runs, op.name == "repeat") for holder in unit.returned]
                self.places.add(*self.received[op])

    def _choose_parameters(self, unit: Unit) -> None:
        positions, runs = range(len(unit.params)), [inputs for _, inputs, _ in unit.runs]
        is_mapped = bool(runs) and unit.runs[0][0] in self.mapped_like
        groups = (
            _grouped(positions, runs, self.places.of) if runs and not is_mapped else [Holder("x", k) for k in positions]
        )
        for holder in groups:
            if isinstance(holder.tree, int) and runs:
                param, column = unit.params[holder.tree], [run[holder.tree] for run in runs]
                param.name = self._item_name(column, is_mapped, unit.name == "step") or param.name
            for _, k in leaves(holder.tree) if holder.is_residual else ():
                unit.params[k].name = runs[0][k].name or unit.params[k].name
            name = (
                "residuals"
                if isinstance(holder.tree, Bundle)
                else "params"
                if isinstance(holder.tree, dict)
                else holder.name
            )
            unit.parameters.append(
                Holder(name, mapped(unit.params.__getitem__, holder.tree), holder.is_residual, is_exact=False)
            )
        self.places.add(*unit.parameters)

    def _item_name(self, column: Sequence[Value], is_mapped: bool, is_step: bool) -> str | None:
        """For a parameter whose arguments are single leaves."""
        places = [place for value in column if (place := self.places.of([value])[0])]
        if len(places) < len(column):
            return None
        if is_mapped or places[0].holder.is_residual:
            return (
                f"{places[0].holder.name.removeprefix('new_')}_leaf"
                if is_mapped
                else column[0].name
                if is_step
                else None
            )
        keys = {place.path[-1] for place in places}
        return key if isinstance(key := keys.pop(), str) and not keys else None


def _filled(holder: Holder, runs: Sequence[Sequence[Value]], is_list: bool) -> Holder:
    """With the outputs of a run in place of the positions, or with a list of those of all runs."""
    trees = [mapped(outputs.__getitem__, holder.tree) for outputs in runs]
    plural = "residuals" if holder.is_residual else f"{holder.name.removesuffix('s')}s"
    name = holder.name if not is_list else f"{holder.name}_rows" if isinstance(holder.tree, int) else plural
    return Holder(name, trees if is_list else trees[0], holder.is_residual, is_exact=not holder.is_residual)


def _grouped(positions: Sequence[int], runs: Sequence[Sequence[Value]], places_of: _Places) -> list[Holder]:
    """The positions in trees: those go together that lie, in every run, in the same way under one node."""
    places = list(map(places_of, runs))
    clusters = defaultdict[Hashable, list[int]](list)
    for k in positions:
        column = [place for run in places if (place := run[k]) and place.path]
        if len(column) < len(runs) or any(runs[0][k] is runs[0][other] for other in range(k)):
            clusters[k].append(k)
            continue
        same = _shared_length([place.path[place.root :][::-1] for place in column])
        clusters[tuple((place.holder, place.path[: len(place.path) - same]) for place in column)].append(k)
    holders = []
    for members in clusters.values():
        if len(members) == 1:
            holders.append(Holder("x", members[0]))
            continue
        found = [place for k in members if (place := places[0][k])]
        path = found[0].path[: _shared_length([place.path for place in found])]
        words = [key for key in (found[0].holder.name, *path) if isinstance(key, str)]
        tree = mapped({runs[0][k]: k for k in members}.get, part_at(found[0].holder.tree, path), prune=True)
        holders.append(Holder(words[-1], tree, found[0].holder.is_residual))
    # The user's tree comes first, as in the source, and then the residuals.
    return sorted(holders, key=lambda holder: (isinstance(holder.tree, int), holder.is_residual))


def _shared_length(paths: Sequence[Sequence[object]]) -> int:
    return next((k for k, keys in enumerate(zip(*paths)) if len(set(keys)) > 1), min(map(len, paths)))


def _weights(module: Module) -> list[Holder]:
    """The trees of closed-over weights that calls or loops take parts of."""

    def weights(ops: Iterator[Op[Any]]) -> list[Weight]:
        return [x for op in ops for x in op.inputs if isinstance(x, Weight) and x.path[1:] and is_stored_as_it_is(x)]

    passed = weights(op for op in module.main.body.walk() if op.name in ("call", "repeat"))
    roots, trees = {weight.path[0] for weight in passed}, dict[Any, Any]()
    for weight in weights(module.main.body.walk()):
        if weight.path[0] in roots:
            node = trees
            for key in weight.path[:-1]:
                node = node.setdefault(key, {})
            node[weight.path[-1]] = weight
    return [Holder(str(name), tree) for name, tree in trees.items()]
