"""What the passes that take a `shard_map` apart have in common. Devices are numbered along the mesh, row by row."""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from jaxtrans.ir import OPS, Builder, Global, Module, Op, Region, Shape, Type, Value
from jaxtrans.ir import attrs as a
from jaxtrans.ir.shapes import replaced
from jaxtrans.ir.types import I32
from jaxtrans.simplify.inline import inline_calls


@dataclass(frozen=True)
class Devices:
    """The mesh axes that a map splits its work along."""

    sizes: dict[str, int]

    @property
    def count(self) -> int:
        return self.size(self.sizes)

    def size(self, axes: Iterable[str]) -> int:
        """The number of devices along some axes."""
        return math.prod(self.sizes[axis] for axis in axes)

    def groups(self, attrs: a.Collective) -> NDArray[np.int32]:
        """A row for each set of devices that work together in a collective, in their order there."""
        names = list(self.sizes)
        axes = [name for name in names if name in attrs.axes] if isinstance(attrs, _IN_MESH_ORDER) else attrs.axes
        order = [names.index(name) for name in (*(name for name in names if name not in axes), *axes)]
        numbers = np.arange(self.count, dtype=np.int32).reshape(tuple(self.sizes.values()))
        rows = numbers.transpose(order).reshape(-1, self.size(axes))
        return rows if attrs.groups is None else rows[:, np.array(attrs.groups)].reshape(-1, len(attrs.groups[0]))

    def places(self, attrs: a.Collective) -> tuple[NDArray[np.int32], NDArray[np.int32]]:
        """For each device: its group, and its position in that group."""
        groups = self.groups(attrs)
        group, position = np.divmod(np.argsort(groups.ravel()).astype(np.int32), groups.shape[1])
        return group, position

    def sources(self, attrs: a.Permute | a.Broadcast) -> NDArray[np.int32]:
        """For each device, the one whose value it gets, or -1."""
        sources, groups = np.full(self.count, -1, np.int32), self.groups(attrs)
        size = groups.shape[1]
        for source, target in attrs.pairs if isinstance(attrs, a.Permute) else [(attrs.source, n) for n in range(size)]:
            sources[groups[:, target % size]] = groups[:, source % size]
        return sources


# JAX counts devices along the mesh for this one, in whatever order its axes are named.
_IN_MESH_ORDER = a.Permute


def reaches(module: Module, op: Op[Any], test: Callable[[Op[Any]], bool]) -> bool:
    """Whether `op`, or any op that it runs, passes `test`."""
    pending, seen = [op], set[Region]()
    while pending:
        op = pending.pop()
        if test(op):
            return True
        regions = [module.callee(op).body] if op.name == "call" else op.regions
        pending += [inner for region in regions if region not in seen for inner in region.ops]
        seen.update(regions)
    return False


def inline_reaching(module: Module, test: Callable[[Op[Any]], bool]) -> Module:
    """Inlines each function that runs an op which passes `test`, even at the price of its derivative rule."""
    functions = module.functions
    chosen = [key for key, function in functions.items() if any(reaches(module, op, test) for op in function.body.ops)]
    plain = {key: replace(functions[key], derivative=None) for key in chosen}
    return inline_calls(replace(module, functions={**functions, **plain}), set(plain.values()).__contains__)


def has_effects(module: Module, op: Op[Any]) -> bool:
    """Whether `op` does more than compute its outputs, so that every device has to run it."""
    return reaches(module, op, lambda inner: OPS[inner.name].has_effect)


def is_parallel(op: Op[Any]) -> bool:
    """Whether `op` is a map, or has a meaning only inside one."""
    return isinstance(op.attrs, a.Collective | a.ShardMap)


def merge_maps(module: Module) -> Module:
    """`module` with all maps in its main function, each over its whole mesh, and with none inside another."""
    module = inline_reaching(module, is_parallel)
    return replace(module, main=replace(module.main, body=_with_merged_maps(module.main.body)))


def _with_merged_maps(region: Region) -> Region:
    ops = [
        _merged(op) if op.name == "shard_map" else replace(op, regions=tuple(map(_with_merged_maps, op.regions)))
        for op in region.ops
    ]
    return replace(region, ops=tuple(ops))


def _merged(op: Op[a.ShardMap]) -> Op[a.ShardMap]:
    """The maps inside it become further axes of its own."""
    axes = set(op.attrs.axes)

    def rule(b: Builder, inner: Op[Any]) -> Sequence[Value] | None:
        if inner.name == "shard_map":
            axes.update(inner.attrs.axes)
            return _run_in_place(b, inner)
        return inner.inputs if inner.name == "pvary" else None

    body = Builder().copy(op.regions[0], rule)
    mesh = tuple((name, size) for name, size in op.attrs.mesh if name in axes)
    return replace(op, attrs=replace(op.attrs, mesh=mesh, axes=tuple(dict(mesh))), regions=(body,))


def _run_in_place(b: Builder, op: Op[a.ShardMap]) -> list[Value]:
    """A map, as done by one of its devices that has the whole arguments and wants the whole results."""
    (body,), attrs = op.regions, op.attrs
    shards = [own_shard(b, x, spec, param.shape) for x, spec, param in zip(op.inputs, attrs.in_specs, body.params)]
    results = zip(b.inline(body, shards), attrs.out_specs, op.outputs)
    return [gathered(b, first_copy(b, x, spec, attrs.axes), spec, whole.shape) for x, spec, whole in results]


def own_shard(b: Builder, x: Value, spec: a.Spec, shape: Shape) -> Value:
    """This device's part of `x`."""
    for axis, names in enumerate(spec):
        if names and x.shape[axis] != shape[axis]:
            index = b.op("axis_index", [], Type((), I32), a.Collective(names))
            start = b.elementwise("mul", index, b.size(shape[axis], I32))
            part = Type(replaced(x.shape, axis, shape[axis]), x.dtype)
            x = b.op("dynamic_slice", [x, start], part, a.DynamicSlice((axis,), (shape[axis],), "inside"))
    return x


def first_copy(b: Builder, x: Value, spec: a.Spec, axes: Iterable[str]) -> Value:
    """Along the axes that a result's spec leaves out, JAX takes the first device's value."""
    unnamed = tuple(axis for axis in axes if not any(axis in names for names in spec))
    if not unnamed or isinstance(x, Global):
        return x
    return b.op("pbroadcast", [x], x.type, a.Broadcast(unnamed))


def gathered(b: Builder, x: Value, spec: a.Spec, shape: Shape) -> Value:
    """The whole array, from each device's part `x`."""
    for axis, names in enumerate(spec):
        if names:
            x = b.op(
                "all_gather", [x], replace(x.type, shape=replaced(x.shape, axis, shape[axis])), _tiled(names, axis)
            )
    return x


def _tiled(names: tuple[str, ...], axis: int) -> a.AllGather:
    return a.AllGather(names, None, axis, tiled=True)


def without_nans(b: Builder, x: Value, combine: a.Reduction) -> Value:
    """Unlike `max` and `min`, JAX's `pmax` and `pmin` on a CPU pass over a NaN, even if they find nothing else."""
    if combine not in ("max", "min") or x.dtype.kind != "float":
        return x
    return b.elementwise("where", b.elementwise("ne", x, x), -math.inf if combine == "max" else math.inf, x)


def moved(b: Builder, x: Value, source: int, target: int) -> Value:
    """As NumPy's `moveaxis`."""
    order = [axis for axis in range(len(x.shape)) if axis != source]
    order.insert(target, source)
    return b.transpose(x, order)


def split(b: Builder, x: Value, axis: int, count: int, target: int) -> Value:
    """`x` cut into `count` equal parts along `axis`, which are stacked along a new axis at `target`."""
    shape = (*x.shape[:axis], count, x.shape[axis] // count, *x.shape[axis + 1 :])
    return moved(b, b.reshape(x, shape), axis, target)


def varying_values(module: Module, devices: Devices, body: Region, varying: Iterable[Value]) -> set[Value]:
    """The values that may differ between devices, given the parameters that do."""
    found = set(varying)
    count = -1
    while count != len(found):
        count = len(found)
        _spread(module, devices, body, found)
    return found


def communicates(op: Op[Any]) -> bool:
    """Whether `op` is or holds a collective. Calls do not, after `merge_maps`."""
    return is_parallel(op) or any(is_parallel(inner) for region in op.regions for inner in region.walk())


def _spread(module: Module, devices: Devices, region: Region, found: set[Value]) -> None:
    def flow(sources: Iterable[Value], *targets: Iterable[Value]) -> None:
        for source, *ends in zip(sources, *targets):
            if source in found or not found.isdisjoint(ends):
                found.update(ends)

    for op in region.ops:
        if isinstance(op.attrs, a.Collective):
            is_shared = op.name in ("all_reduce", "all_gather", "pbroadcast") and len(devices.groups(op.attrs)) == 1
            found.update(() if is_shared else op.outputs)
        elif not communicates(op):
            found.update(op.outputs if not found.isdisjoint(op.uses) or has_effects(module, op) else ())
        else:
            body = op.regions[-1]
            if op.name == "cond":
                for branch in op.regions:
                    flow(branch.results, op.outputs)
            elif op.name == "scan":
                count = op.attrs.carries
                flow(op.inputs, body.params)
                flow(body.results[:count], body.params, op.outputs)
                flow(body.results[count:], op.outputs[count:])
            else:
                carries = [each.params[1:] if op.name == "for" else each.params for each in op.regions]
                flow(op.inputs[2:] if op.name == "for" else op.inputs, op.outputs, *carries)
                flow(body.results, op.outputs, *carries)
            if not found.isdisjoint(deciders(op)):
                found.update(op.outputs, *(each.params for each in op.regions))
            for inner in op.regions:
                _spread(module, devices, inner, found)


def deciders(op: Op[Any]) -> Sequence[Value]:
    """The values that say which regions of a control-flow op run, and how often."""
    return {"cond": op.inputs, "for": op.inputs[:2], "while": op.regions[0].results}.get(op.name, ())
