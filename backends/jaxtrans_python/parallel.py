"""Maps over devices and their collectives, as `jax.shard_map` on a mesh of the devices at hand."""

from collections.abc import Sequence
from typing import Any

from jaxtrans.dialect import Expr, Printer, Rule, call, mpi, sequence
from jaxtrans.ir import Op
from jaxtrans.ir import attrs as a
from jaxtrans_python.control import function_of


def _axes(names: Sequence[str]) -> str:
    return repr(names[0] if len(names) == 1 else tuple(names))


def _spec(spec: a.Spec, free: Sequence[int] = ()) -> Expr:
    entries = ["P.UNCONSTRAINED" if axis in free else names and _axes(names) for axis, names in enumerate(spec)]
    return call("P", *(entry or "None" for entry in entries))


def _specs(specs: Sequence[a.Spec]) -> str:
    return _spec(specs[0]).text if len(set(specs)) == 1 else sequence([_spec(spec) for spec in specs])


def _shard_map(p: Printer, op: Op[a.ShardMap]) -> Expr:
    (body,), attrs = op.regions, op.attrs
    inputs = list(map(p.variable, op.inputs))
    sharded = [x for x, spec in zip(inputs, attrs.in_specs) if any(spec)]
    work = function_of(p, body, "per_device", [[param] for param in body.params], ["shard"] * len(body.params))
    mapped = call(
        "jax.shard_map",
        work,
        mesh=call("_mesh", repr(dict(attrs.mesh)), *sharded),
        in_specs=_specs(attrs.in_specs),
        out_specs=_specs(attrs.out_specs),
        axis_names=f"{{{', '.join(map(repr, attrs.axes))}}}" if len(attrs.axes) < len(attrs.mesh) else None,
        check_vma=None if attrs.tracks_variance else "False",
    )
    # Outside of jit, JAX runs a map one op at a time, and only if it is over all axes of its mesh.
    return call(call("jax.jit", mapped).text, *inputs)


def _collective(p: Printer, op: Op[Any], name: str, *arguments: str | int, **keywords: str | int | None) -> Expr:
    groups = op.attrs.groups and repr([list(group) for group in op.attrs.groups])
    return call(name, *p.exprs_of(op.inputs), _axes(op.attrs.axes), *arguments, axis_index_groups=groups, **keywords)


def _flag(value: bool) -> str | None:
    return "True" if value else None


def _all_gather(p: Printer, op: Op[a.AllGather]) -> Expr:
    to = '"invarying"' if op.attrs.invariant else None
    return _collective(p, op, "lax.all_gather", axis=op.attrs.axis or None, tiled=_flag(op.attrs.tiled), to=to)


def _reduce_scatter(p: Printer, op: Op[a.ReduceScatter]) -> Expr:
    name = f"lax.p{op.attrs.combine}_scatter"
    return _collective(p, op, name, scatter_dimension=op.attrs.axis or None, tiled=_flag(op.attrs.tiled))


def _constraint(p: Printer, op: Op[a.Sharding]) -> Expr:
    spec = _spec(op.attrs.spec, op.attrs.unconstrained)
    return call("_sharded", p.expr(op.inputs[0]), repr(dict(op.attrs.mesh)), spec)


def _exchange(p: Printer, op: Op[a.Exchange]) -> None:
    helper, arguments, keywords = mpi.helper_call(p, op)
    results = [call("jax.ShapeDtypeStruct", p.shape(x.shape), p.dtype(x.dtype)) for x in op.outputs]
    function = call("functools.partial", helper, *arguments, **keywords)
    mpi.in_order(p, op, call("_at_run_time", function, results[0] if results else "None", *p.exprs_of(op.inputs)))


RULES: dict[str, Rule] = {
    **mpi.rules(_exchange),
    "shard_map": _shard_map,
    "axis_index": lambda p, op: _collective(p, op, "lax.axis_index"),
    "all_reduce": lambda p, op: _collective(p, op, f"lax.p{op.attrs.combine}"),
    "all_gather": _all_gather,
    "reduce_scatter": _reduce_scatter,
    "all_to_all": lambda p, op: _collective(
        p, op, "lax.all_to_all", op.attrs.split_axis, op.attrs.concat_axis, tiled="True"
    ),
    "ppermute": lambda p, op: _collective(p, op, "lax.ppermute", repr(list(op.attrs.pairs))),
    "pbroadcast": lambda p, op: _collective(p, op, "lax.pbroadcast", op.attrs.source),
    "pvary": lambda p, op: call("_varying", p.expr(op.inputs[0]), repr(op.attrs.axes)),
    "sharding_constraint": _constraint,
}
