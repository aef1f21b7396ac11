"""Turns a program with maps over devices into the program of one MPI rank."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from jaxtrans.errors import TranspileError, UnsupportedError
from jaxtrans.ir import Builder, Constant, Module, Op, Region, Shape, Type, Value, leaf_paths, rewrite
from jaxtrans.ir import attrs as a
from jaxtrans.ir.ranks import Ranks, Shard
from jaxtrans.ir.types import I32
from jaxtrans.simplify.dead_code import remove_dead_code
from jaxtrans.simplify.simplifier import Simplifier
from jaxtrans.spmd.exchanges import communicator_name, exchange
from jaxtrans.spmd.meshes import (
    Devices,
    first_copy,
    gathered,
    merge_maps,
    moved,
    own_shard,
    split,
    varying_values,
    without_nans,
)

_ALL_RANKS = ("ranks",)
# The largest that every MPI allows, and so unlikely to be one of the caller's own.
_PERMUTE_TAG = 32767


def distribute(module: Module) -> Module:
    """`module` with a rank in place of each device. What lies outside of the maps is done by every rank."""
    if module.ranks:
        return module
    module = merge_maps(module)
    ranks = _Distribution(module)
    main = replace(module.main, body=ranks.body())
    layout = Ranks(ranks.size, None, communicator_name(module.signature), ranks.arguments, ranks.results)
    # Collectives can be dead code, unlike the calls of MPI that they become.
    module = remove_dead_code(replace(module, main=main, ranks=layout))
    module = rewrite(module, lambda b, op: _as_exchange(b, op, layout.size), Simplifier)
    return replace(remove_dead_code(module), notes=(*module.notes, *_notes(module, layout)))


def _rank_count(module: Module) -> int:
    counts = {Devices(dict(op.attrs.mesh)).count: op.span for op in module.walk() if op.name == "shard_map"}
    if not counts:
        raise TranspileError(f"MPI ranks stand in for the devices of a pmap or shard_map; {module.main.name} has none")
    if len(counts) > 1:
        listed = "".join(f"\n  {span or 'unknown line'}: {count} devices" for count, span in counts.items())
        raise UnsupportedError(f"with MPI, all maps must be over the same number of devices:{listed}")
    return next(iter(counts))


def _shard(attrs: a.ShardMap, spec: a.Spec, part: Value) -> Shard | None:
    drops_axis = attrs.is_pmap and all(size == 1 for size, names in zip(part.shape, spec) if names)
    while spec and not spec[-1]:
        spec = spec[:-1]
    return Shard(attrs.mesh, spec, drops_axis) if spec else None


def _is_same_part(one: Shard, other: Shard) -> bool:
    """Whether each rank has the same part under both, whatever their axes are called."""

    def unnamed(shard: Shard) -> object:
        names = [name for name, _ in shard.mesh]
        return [size for _, size in shard.mesh], [[names.index(name) for name in axes] for axes in shard.spec]

    return unnamed(one) == unnamed(other)


def _outer_shape(shard: Shard, shape: Shape) -> Shape:
    """The shape of a shard as the user passes or gets it."""
    cut = [axis for axis, names in enumerate(shard.spec) if names and shard.drops_axis]
    return tuple(size for axis, size in enumerate(shape) if axis not in cut)


class _RankBuilder(Simplifier):
    """Restates each collective in terms of ranks, so that it no longer needs the mesh around it."""

    devices: Devices

    def add(self, op: Op[Any]) -> tuple[Value, ...]:
        attrs = op.attrs
        if not isinstance(attrs, a.Collective) or attrs.axes is _ALL_RANKS:
            return super().add(op)
        if op.name == "axis_index":
            return (self.convert(_own_entry(self, self.devices.places(attrs)[1], "axis_index"), op.output.dtype),)
        if isinstance(attrs, a.Permute):
            pairs = [(int(source), rank) for rank, source in enumerate(self.devices.sources(attrs)) if source >= 0]
            return super().add(replace(op, attrs=a.Permute(_ALL_RANKS, None, tuple(pairs))))
        groups = tuple(map(tuple, self.devices.groups(attrs).tolist()))
        if len(groups[0]) == 1:
            return (self.reshape(op.inputs[0], op.output.shape),)
        return super().add(replace(op, attrs=replace(attrs, axes=_ALL_RANKS, groups=groups)))


def _own_entry(b: Builder, table: NDArray[np.int32], name: str) -> Value:
    rank = b.op("mpi_rank", [], Type((), I32))
    rank.name = "rank"
    is_rank = np.array_equal(table, range(len(table)))
    return rank if is_rank else b.take(Constant(table, I32, name), [rank], a.Take(0, "inside"))


class _Distribution:
    def __init__(self, module: Module) -> None:
        self.size = _rank_count(module)
        self._module = module
        self._b = _RankBuilder()
        # For whole arrays that were put together from shards: the layout, and this rank's shard.
        self._parts: dict[Value, tuple[Shard, Value]] = {}
        body = module.main.body
        self._layouts: dict[Value, tuple[Shard, Shape]] = {}
        for op in [op for op in reversed(body.ops) if op.name == "shard_map"]:
            (inner,), specs = op.regions, op.attrs.in_specs + op.attrs.out_specs
            for value, spec, part in zip(op.inputs + op.outputs, specs, inner.params + inner.results):
                if (shard := _shard(op.attrs, spec, part)) and (value in op.outputs or value in body.params):
                    self._layouts[value] = shard, part.shape
        self.arguments, self.results = (tuple(map(self._layout, values)) for values in (body.params, body.results))

    def _layout(self, value: Value) -> Shard | None:
        return self._layouts[value][0] if value in self._layouts else None

    def body(self) -> Region:
        b, old = self._b, self._module.main.body

        def passed(param: Value) -> Value:
            shape = _outer_shape(*self._layouts[param]) if param in self._layouts else param.shape
            return Value(Type(shape, param.dtype), param.name)

        def whole(param: Value, given: Value) -> Value:
            if param not in self._layouts:
                return given
            shard, shape = self._layouts[param]
            return self._whole(shard, b.reshape(given, shape), param.shape)

        def returned(result: Value, x: Value) -> Value:
            if result not in self._layouts:
                return x
            shard, shape = self._layouts[result]
            return b.reshape(self._part(shard, x, shape), _outer_shape(shard, shape))

        def build(*params: Value) -> list[Value]:
            return list(
                map(
                    returned, old.results, b.inline(self._hidden(old), list(map(whole, old.params, params)), self._rule)
                )
            )

        return b.region(map(passed, old.params), build)

    def _hidden(self, region: Region) -> Region:
        """Takes each map's body out of its op, as a builder would copy it before it knows the mesh."""
        ops = [
            replace(op, attrs=(op.attrs, op.regions[0]), inputs=op.uses, regions=())
            if op.name == "shard_map"
            else replace(op, regions=tuple(map(self._hidden, op.regions)))
            for op in region.ops
        ]
        return replace(region, ops=tuple(ops))

    def _rule(self, b: Builder, op: Op[Any]) -> Sequence[Value] | None:
        if op.name == "sharding_constraint":
            return op.inputs
        if op.name != "shard_map":
            return None
        attrs, body = op.attrs
        shards = [_shard(attrs, spec, param) for spec, param in zip(attrs.in_specs, body.params)]
        parts = [self._part(s, x, param.shape) if s else x for s, x, param in zip(shards, op.inputs, body.params)]
        devices = self._b.devices = Devices(dict(attrs.mesh))
        varying = varying_values(self._module, devices, body, [x for x, shard in zip(body.params, shards) if shard])
        closed = replace(body, params=body.params + body.captures)
        results = []
        for x, result, spec, output in zip(
            b.inline(closed, [*parts, *op.inputs[len(parts) :]]), body.results, attrs.out_specs, op.outputs
        ):
            x = first_copy(b, x, spec, attrs.axes) if result in varying else x
            results.append(self._whole(shard, x, output.shape) if (shard := _shard(attrs, spec, x)) else x)
        return results

    def _whole(self, shard: Shard, part: Value, shape: Shape) -> Value:
        self._b.devices = Devices(dict(shard.mesh))
        whole = gathered(self._b, part, shard.spec, shape)
        self._parts[whole] = shard, part
        return whole

    def _part(self, shard: Shard, whole: Value, shape: Shape) -> Value:
        if whole in self._parts and _is_same_part(self._parts[whole][0], shard):
            return self._parts[whole][1]
        self._b.devices = Devices(dict(shard.mesh))
        return own_shard(self._b, whole, shard.spec, shape)


def _as_exchange(b: Builder, op: Op[Any], size: int) -> Sequence[Value] | None:
    if not isinstance(op.attrs, a.Collective):
        return None
    groups = op.attrs.groups or (tuple(range(size)),)
    attrs = a.Exchange(None if groups == (tuple(range(size)),) else groups)
    return [b.reshape(_EXCHANGES[op.name](b, op, attrs, len(groups[0])), op.output.shape)]


def _all_reduce(b: Builder, op: Op[a.AllReduce], attrs: a.Exchange, count: int) -> Value:
    return exchange(
        b,
        "mpi_allreduce",
        without_nans(b, op.inputs[0], op.attrs.combine),
        op.output.shape,
        replace(attrs, combine=op.attrs.combine),
    )


def _reduce_scatter(b: Builder, op: Op[a.ReduceScatter], attrs: a.Exchange, count: int) -> Value:
    parts = split(b, without_nans(b, op.inputs[0], op.attrs.combine), op.attrs.axis, count, 0)
    return exchange(b, "mpi_reduce_scatter", parts, parts.shape[1:], replace(attrs, combine=op.attrs.combine))


def _all_gather(b: Builder, op: Op[a.AllGather], attrs: a.Exchange, count: int) -> Value:
    (x,) = op.inputs
    return moved(b, exchange(b, "mpi_allgather", x, (count, *x.shape), attrs), 0, op.attrs.axis)


def _all_to_all(b: Builder, op: Op[a.AllToAll], attrs: a.Exchange, count: int) -> Value:
    parts = split(b, op.inputs[0], op.attrs.split_axis, count, 0)
    return moved(b, exchange(b, "mpi_alltoall", parts, parts.shape, attrs), 0, op.attrs.concat_axis)


def _ppermute(b: Builder, op: Op[a.Permute], attrs: a.Exchange, count: int) -> Value:
    targets, sources = np.full((2, count), a.NO_RANK, np.int32)
    for source, target in op.attrs.pairs:
        targets[source], sources[target] = target, source
    peers = [_own_entry(b, targets, "targets"), _own_entry(b, sources, "sources")]
    attrs = a.Exchange(send_tag=_PERMUTE_TAG, receive_tag=_PERMUTE_TAG)
    return exchange(b, "mpi_sendrecv", op.inputs[0], op.output.shape, attrs, peers)


def _pbroadcast(b: Builder, op: Op[a.Broadcast], attrs: a.Exchange, count: int) -> Value:
    return exchange(b, "mpi_bcast", op.inputs[0], op.output.shape, replace(attrs, root=op.attrs.source))


_EXCHANGES: dict[str, Callable[[Builder, Op[Any], a.Exchange, int], Value]] = {
    "all_reduce": _all_reduce,
    "reduce_scatter": _reduce_scatter,
    "all_gather": _all_gather,
    "all_to_all": _all_to_all,
    "ppermute": _ppermute,
    "pbroadcast": _pbroadcast,
}


def _notes(module: Module, ranks: Ranks) -> list[str]:
    signature = module.signature
    sides = [(p.name, p.tree, ranks.arguments) for p in signature.parameters] + [
        ("result", signature.result, ranks.results)
    ]
    lines = [f"The same on each of {ranks.size} MPI ranks (mpiexec -n {ranks.size}), which all make the call."]
    for name, tree, shards in sides:
        roles = {path: _role(shards[position]) for position, path in leaf_paths(tree)}
        if len(set(roles.values())) == 1:
            roles = {(): next(iter(roles.values()))}
        lines += [f"{name}{''.join(f'[{key!r}]' for key in path)}: {role}" for path, role in roles.items()]
    return lines


def _role(shard: Shard | None) -> str:
    if shard is None:
        return "replicated, the same on every rank"
    cuts = {axis: names for axis, names in enumerate(shard.spec) if names}
    if len(shard.mesh) == 1:
        (axis,) = cuts
        return f"this rank's shard, {'without the device axis' if shard.drops_axis else 'cut along axis'} {axis}"
    where = " and ".join(f"axis {axis} along {', '.join(names)}" for axis, names in cuts.items())
    return f"this rank's shard, with {where} of the mesh {dict(shard.mesh)}"
