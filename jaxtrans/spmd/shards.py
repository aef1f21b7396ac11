"""Turns `shard_map` into `parallel_for` loops over the shards, with ordinary array ops between them for collectives.

A value that differs between devices becomes a stack with a row for each. Any other value is computed once.
"""

import functools
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from jaxtrans.ir import Builder, Constant, Module, Op, Region, Shape, Type, Value, rewrite
from jaxtrans.ir import attrs as a
from jaxtrans.ir.types import BOOL, I32
from jaxtrans.simplify.dead_code import remove_dead_code
from jaxtrans.simplify.simplifier import Simplifier
from jaxtrans.spmd.meshes import (
    Devices,
    communicates,
    deciders,
    has_effects,
    is_parallel,
    merge_maps,
    moved,
    split,
    varying_values,
    without_nans,
)


def split_shards(module: Module) -> Module:
    """`module` without maps and collectives."""
    if not any(op.name == "shard_map" for op in module.walk()):
        return module
    module = merge_maps(module)

    def rule(b: Builder, op: Op[Any]) -> Sequence[Value] | None:
        return _Map(b, module, op).results() if op.name == "shard_map" else None

    return remove_dead_code(rewrite(module, rule, Simplifier))


class _Map:
    def __init__(self, b: Builder, module: Module, op: Op[a.ShardMap]) -> None:
        self.b = b
        self.devices = Devices(dict(op.attrs.mesh))
        self._module = module
        self._op = op
        (body,) = op.regions
        sharded = [param for param, spec in zip(body.params, op.attrs.in_specs) if any(spec)]
        self._varying = varying_values(module, self.devices, body, sharded)
        self._values: dict[Value, Value] = {}
        # Which devices run the current region, inside a branch or a loop that they do not agree on.
        self._active: Value | None = None

    def results(self) -> list[Value]:
        (body,), attrs = self._op.regions, self._op.attrs
        inputs = zip(self._op.inputs, attrs.in_specs, body.params)
        self._run(body, [self._shards(x, spec, param.shape) if any(spec) else x for x, spec, param in inputs])
        return [
            self._whole(x, spec, out.shape) for x, spec, out in zip(body.results, attrs.out_specs, self._op.outputs)
        ]

    # Between whole arrays and stacks of shards

    def _labels(self, spec: a.Spec, rank: int) -> list[str | int]:
        """The axes of a whole array, once each is cut up into mesh axes, by name, and a shard's axis, by number."""
        labels: list[str | int] = []
        for axis in range(rank):
            labels += [*(spec[axis] if axis < len(spec) else ()), axis]
        return labels

    def _shards(self, x: Value, spec: a.Spec, shape: Shape) -> Value:
        b, sizes, labels = self.b, self.devices.sizes, self._labels(spec, len(shape))
        labels += [name for name in sizes if name not in labels]
        named = {name for names in spec for name in names}
        x = b.reshape(x, [shape[n] if isinstance(n, int) else sizes[n] if n in named else 1 for n in labels])
        x = b.transpose(x, [labels.index(label) for label in (*sizes, *range(len(shape)))])
        return b.reshape(b.broadcast(x, (*sizes.values(), *shape)), (self.devices.count, *shape))

    def _whole(self, result: Value, spec: a.Spec, shape: Shape) -> Value:
        b, sizes, labels = self.b, self.devices.sizes, self._labels(spec, len(shape))
        if result not in self._varying and not any(spec):
            return self.read(result)
        x = b.reshape(self.stack(result), (*sizes.values(), *result.shape))
        for axis, name in enumerate(sizes):
            x = x if name in labels else b.slice_axis(x, axis, 0, 1)
        labels += [name for name in sizes if name not in labels]
        return b.reshape(b.transpose(x, map([*sizes, *range(len(shape))].index, labels)), shape)

    def read(self, value: Value) -> Value:
        """What stands for `value`: a stack if it varies."""
        return self._values.get(value, value)

    def stack(self, value: Value) -> Value:
        """`value` with a row for each device."""
        return self.b.broadcast(self.read(value), (self.devices.count, *value.shape))

    def _like(self, values: Iterable[Value], models: Iterable[Value]) -> list[Value]:
        return [self.stack(x) if model in self._varying else self.read(x) for x, model in zip(values, models)]

    def _type(self, value: Value) -> Type:
        return Type((self.devices.count, *value.shape), value.dtype) if value in self._varying else value.type

    def _twins(self, values: Iterable[Value]) -> list[Value]:
        return [Value(self._type(value), value.name) for value in values]

    def _bind(self, values: Iterable[Value], results: Iterable[Value]) -> None:
        for value, result in zip(values, results, strict=True):
            self._values[value] = result
            if self.b.producer(result):
                result.name = result.name or value.name

    # Stages

    def _run(self, region: Region, arguments: Sequence[Value]) -> None:
        self._values.update(zip(region.params, arguments, strict=True))
        outer_span = self.b.span
        stages, results = self._stages(region), set(region.results)
        last_users = {value: op for stage in stages for ops in stage for op in ops for value in op.uses}
        for together, apart in stages:
            for op in together:
                self.b.span = op.span or outer_span
                self._bind(op.outputs, self._together(op))
            self.b.span = outer_span
            own = {None, *apart}
            made = [x for op in apart for x in op.outputs]
            if apart:
                self._apart(apart, [x for x in made if x in results or last_users.get(x) not in own])

    def _stages(self, region: Region) -> list[tuple[list[Op[Any]], list[Op[Any]]]]:
        """In turn, ops that are done once for all devices, and ops that each device does alone, in few stages."""
        stages: defaultdict[int, list[Op[Any]]] = defaultdict(list)
        ready: dict[Value, int] = {}
        last_effect = 0
        for op in region.ops:
            has_effect = has_effects(self._module, op)
            time = max([last_effect if has_effect else 0, *(ready.get(value, 0) for value in op.uses)])
            varies = has_effect or not self._varying.isdisjoint(op.outputs)
            is_apart = varies and not communicates(op) and (op.name != "reshape" or time % 2 == 1)
            time += time % 2 != is_apart
            stages[time].append(op)
            ready.update(dict.fromkeys(op.outputs, time))
            last_effect = time if has_effect else last_effect
        return [(stages[time], stages[time + 1]) for time in range(0, max(stages, default=0) + 1, 2)]

    def _apart(self, ops: Sequence[Op[Any]], needed: Sequence[Value]) -> None:
        b = self.b
        # Reshaping a whole stack is free.
        reshaped = {op.output: op.inputs[0] for op in ops if op.name == "reshape"}
        results = tuple(dict.fromkeys(reshaped.get(value, value) for value in needed))
        used = Region((), tuple(ops), results).captures
        stacked = [value for value in used if value in self._varying]

        def work(*rows: Value) -> list[Value]:
            given = dict(zip(stacked, rows))
            return b.inline(Region(used, tuple(ops), results), [given.get(x) or self.read(x) for x in used])

        def work_if_active(*rows: Value) -> Sequence[Value]:
            skip = b.region([], lambda: [b.full(result.type, 0) for result in results])
            return b.emit("cond", rows[-1:], [x.type for x in results], None, [skip, b.region([], lambda: work(*rows))])

        inputs = [*map(self.read, stacked), *([self._active] if self._active else [])]
        params = [Value(x.type, x.name) for x in stacked] + ([Value(Type((), BOOL), "active")] if self._active else [])
        body = b.region(params, work_if_active if self._active else work)
        outputs = b.emit("parallel_for", inputs, map(self._type, results), a.Scan(self.devices.count, 0), [body])
        stacks = dict(zip(results, outputs))
        self._bind(needed, [b.reshape(stacks[reshaped.get(x, x)], self._type(x).shape) for x in needed])

    def _together(self, op: Op[Any]) -> Sequence[Value]:
        if is_parallel(op):
            return [_COLLECTIVES[op.name](self, op)]
        if communicates(op):
            agreed = self._varying.isdisjoint(deciders(op))
            return (self._agreed if agreed else self._cond if op.name == "cond" else self._loop)(op)
        if op.name == "reshape":
            return [self.b.reshape(self.read(op.inputs[0]), self._type(op.output).shape)]
        used = Region((), (op,), ()).captures
        return self.b.inline(Region(used, (op,), op.outputs), list(map(self.read, used)))

    # Control flow around collectives

    def _region(self, region: Region, models: Sequence[Value]) -> Region:
        def build(*params: Value) -> list[Value]:
            self._run(region, params)
            return self._like(region.results, models)

        return self.b.region(self._twins(region.params), build)

    def _agreed(self, op: Op[Any]) -> Sequence[Value]:
        """All devices take the same path."""
        b, body, types = self.b, op.regions[-1], list(map(self._type, op.outputs))
        decided = {"cond": 1, "for": 2}.get(op.name, 0)
        inputs = [*map(self.read, op.inputs[:decided]), *self._like(op.inputs[decided:], body.params[decided // 2 :])]
        regions = [
            self._region(r, r.results if op.name == "while" and r is not body else op.outputs) for r in op.regions
        ]
        if op.name != "scan":
            return b.emit(op.name, inputs, types, op.attrs, regions)

        def steps_first(arrays: Sequence[Value], models: Sequence[Value]) -> list[Value]:
            swapped = [model in self._varying and n >= op.attrs.carries for n, model in enumerate(models)]
            return [moved(b, x, 0, 1) if swap else x for x, swap in zip(arrays, swapped)]

        for place in range(op.attrs.carries, len(types)):
            types[place] = Type((op.attrs.length, *regions[0].results[place].shape), types[place].dtype)
        return steps_first(b.emit("scan", steps_first(inputs, body.params), types, op.attrs, regions), op.outputs)

    def _among_active(self, mask: Value) -> Value:
        return self.b.elementwise("and", mask, self._active) if self._active else mask

    def _any(self, mask: Value) -> Value:
        return self.b.op("reduce_or", [mask], Type((), BOOL), a.Axes((0,)))

    def _masked(self, mask: Value, region: Region, arguments: Sequence[Value], old: Sequence[Value]) -> list[Value]:
        """Runs `region` on some devices. The others keep the `old` values."""
        outer, self._active = self._active, mask
        self._run(region, arguments)
        self._active = outer
        return [_where(self.b, mask, self.stack(new), kept) for new, kept in zip(region.results, old)]

    def _cond(self, op: Op[None]) -> Sequence[Value]:
        b, types = self.b, list(map(self._type, op.outputs))
        index = b.elementwise("clamp", 0, b.convert(self.read(op.inputs[0]), I32), len(op.regions) - 1)
        results: Sequence[Value] = [b.full(each, 0) for each in types]
        for number, branch in enumerate(op.regions):
            mask = self._among_active(b.elementwise("eq", index, number))
            skip = Region((), (), tuple(results))
            run = b.region([], functools.partial(self._masked, mask, branch, (), results))
            results = b.emit("cond", [self._any(mask)], types, None, [skip, run])
        return results

    def _loop(self, op: Op[Any]) -> Sequence[Value]:
        """It goes on while any device does. The first carry says which."""
        b, body = self.b, op.regions[-1]
        is_counted = op.name == "for"
        initial = list(map(self.stack, op.inputs))

        def goes_on(mask: Value, state: Sequence[Value]) -> Value:
            if is_counted:
                return b.elementwise("and", mask, b.elementwise("lt", state[0], state[1]))
            return self._masked(mask, op.regions[0], state, [mask])[0]

        def step(mask: Value, *state: Value) -> list[Value]:
            if not is_counted:
                new = self._masked(mask, body, state, state)
            elif op.attrs.reverse:
                last = b.elementwise("sub", state[1], 1)
                new = [state[0], last, *self._masked(mask, body, [last, *state[2:]], state[2:])]
            else:
                carries = self._masked(mask, body, [state[0], *state[2:]], state[2:])
                new = [b.elementwise("add", state[0], 1), state[1], *carries]
            return [goes_on(mask, new), *new]

        inputs = [goes_on(self._among_active(b.full(Type((self.devices.count,), BOOL), True)), initial), *initial]
        builds: list[Callable[..., Sequence[Value]]] = [lambda mask, *_: [self._any(mask)], step]
        regions = [b.region([Value(x.type, x.name) for x in inputs], build) for build in builds]
        return b.emit("while", inputs, [x.type for x in inputs], None, regions)[3 if is_counted else 1 :]

    # Collectives

    def grouped(self, op: Op[Any]) -> Value:
        """The op's input, with an axis for the groups and one for their members."""
        return _rows(self.b, self.stack(op.inputs[0]), self.devices.groups(op.attrs))

    def from_groups(self, op: Op[Any], x: Value) -> Value:
        """The op's output, from one row for each group."""
        if op.output not in self._varying:
            return self.b.reshape(x, op.output.shape)
        return _rows(self.b, self.b.reshape(x, (x.shape[0], *op.output.shape)), self.devices.places(op.attrs)[0])

    def from_members(self, op: Op[Any], x: Value) -> Value:
        """The op's output, from one row for each member of each group."""
        stack = self.b.reshape(x, (self.devices.count, *op.output.shape))
        return _rows(self.b, stack, np.argsort(self.devices.groups(op.attrs).ravel()))


def _rows(b: Builder, x: Value, table: NDArray[Any]) -> Value:
    if np.array_equal(table.ravel(), range(int(x.shape[0]))):  # type: ignore[arg-type]
        return b.reshape(x, (*table.shape, *x.shape[1:]))
    return b.take(x, [Constant(table, I32, "devices")], a.Take(0, "inside"))


def _where(b: Builder, mask: Value, x: Value, y: Value) -> Value:
    return b.elementwise("where", b.reshape(mask, mask.shape + (1,) * (len(x.shape) - 1)), x, y)


def _reduced(m: _Map, op: Op[Any]) -> Value:
    x = m.grouped(op)
    x = x if x.shape[1] == 1 else without_nans(m.b, x, op.attrs.combine)
    groups, shape = x.shape[:1] if x.shape[0] != 1 else (), x.shape[2:]
    x = m.b.reshape(x, (*groups, *x.shape[1:]))
    total = m.b.op(f"reduce_{op.attrs.combine}", [x], Type((*groups, *shape), x.dtype), a.Axes((len(groups),)))
    return m.b.reshape(total, (*(groups or (1,)), *shape))


def _reduce_scatter(m: _Map, op: Op[a.ReduceScatter]) -> Value:
    return m.from_members(op, split(m.b, _reduced(m, op), op.attrs.axis + 1, m.devices.groups(op.attrs).shape[1], 1))


def _all_to_all(m: _Map, op: Op[a.AllToAll]) -> Value:
    by_target = split(m.b, m.grouped(op), op.attrs.split_axis + 2, m.devices.groups(op.attrs).shape[1], 1)
    return m.from_members(op, moved(m.b, by_target, 2, op.attrs.concat_axis + 2))


def _ppermute(m: _Map, op: Op[a.Permute]) -> Value:
    sources = m.devices.sources(op.attrs)
    x = _rows(m.b, m.stack(op.inputs[0]), np.maximum(sources, 0))
    return x if (sources >= 0).all() else _where(m.b, Constant(sources >= 0, name="receives"), x, m.b.full(x.type, 0))


def _pbroadcast(m: _Map, op: Op[a.Broadcast]) -> Value:
    return m.from_groups(op, m.b.slice_axis(m.grouped(op), 1, op.attrs.source, op.attrs.source + 1))


_COLLECTIVES: dict[str, Callable[[_Map, Op[Any]], Value]] = {
    "axis_index": lambda m, op: Constant(m.devices.places(op.attrs)[1], op.output.dtype, "axis_index"),
    "all_reduce": lambda m, op: m.from_groups(op, _reduced(m, op)),
    "all_gather": lambda m, op: m.from_groups(op, moved(m.b, m.grouped(op), 1, op.attrs.axis + 1)),
    "reduce_scatter": _reduce_scatter,
    "all_to_all": _all_to_all,
    "ppermute": _ppermute,
    "pbroadcast": _pbroadcast,
}
