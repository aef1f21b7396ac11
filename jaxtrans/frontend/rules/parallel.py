"""Rules for `shard_map`, which `pmap` traces to, for its collectives, and for sharding constraints."""

from collections.abc import Iterable, Sequence
from typing import Any

import jax
from jax.extend.core import jaxprs_in_params

from jaxtrans.frontend import version
from jaxtrans.frontend.rules.rule import CannotTranslateError, Results, Rule, Step, identity
from jaxtrans.ir import Type, Value
from jaxtrans.ir import attrs as a
from jaxtrans.ir.types import I32

_NAMES = "mesh axis names"
_TRACKS_VARIANCE = "tracks variance"
_IN_MAP = "inside a map"


def is_in_map(step: Step) -> bool:
    """Whether the equation is part of what each device does."""
    return bool(step.translator.memo.get(_IN_MAP))


def _names(step: Step, axes: Any) -> tuple[str, ...]:
    """Any hashable value may name an axis, and `pmap` makes one up if the user gives none."""
    known = step.translator.memo.setdefault(_NAMES, {})
    axes = axes if isinstance(axes, tuple | list) else (axes,)
    for axis in axes:
        name = axis if isinstance(axis, str) and axis != version.PMAP_AXIS else "devices"
        while axis not in known:
            if name not in known.values():
                known[axis] = name
            name += "_"
    return tuple(known[axis] for axis in axes)


def _mesh(step: Step, mesh: Any) -> a.Mesh:
    return tuple(zip(_names(step, mesh.axis_names), map(int, mesh.axis_sizes)))


def _spec(step: Step, spec: Any) -> a.Spec:
    entries = getattr(spec, "partitions", spec)
    return tuple(() if entry is None or entry is jax.P.UNCONSTRAINED else _names(step, entry) for entry in entries)


def _has_custom_vjp(jaxpr: Any) -> bool:
    return any(
        eqn.primitive.name == "custom_vjp_call" or any(map(_has_custom_vjp, jaxprs_in_params(eqn.params)))
        for eqn in jaxpr.eqns
    )


def _shard_map(
    step: Step,
    jaxpr: Any,
    mesh: Any,
    in_specs: Sequence[Any],
    out_specs: Sequence[Any],
    check_vma: bool,
    newly_manual_axes: Iterable[Any],
) -> Results:
    b, translator, memo = step.builder, step.translator, step.translator.memo
    axes = _names(step, [axis for axis in mesh.axis_names if axis in newly_manual_axes])
    outer = {key: memo.get(key, False) for key in (_IN_MAP, _TRACKS_VARIANCE)}
    # Only a hand-written backward rule can tell whether JAX tracks which values differ between devices.
    needs_tracking = check_vma and translator.traces_jax and _has_custom_vjp(version.opened(jaxpr))
    tracks = outer[_TRACKS_VARIANCE] if outer[_IN_MAP] else needs_tracking

    def unreduced(spec: Any) -> tuple[str, ...]:
        return _names(step, [axis for axis in mesh.axis_names if axis in spec.unreduced])

    def as_addend(x: Value, over: tuple[str, ...]) -> Value:
        """An unreduced array is the sum of what the devices hold. Here the first one holds it all."""
        index = b.op("axis_index", [], Type((), I32), a.Collective(over))
        return b.elementwise("where", b.elementwise("eq", index, 0), x, 0)

    def build(*params: Value) -> list[Value]:
        inputs = [as_addend(x, unreduced(spec)) if spec.unreduced else x for x, spec in zip(params, in_specs)]
        return [
            b.op("all_reduce", [x], x.type, a.AllReduce(unreduced(spec))) if spec.unreduced else x
            for x, spec in zip(translator.inline(jaxpr, inputs), out_specs)
        ]

    params = translator.parameters(jaxpr)
    for param, argument in zip(params, step.inputs):
        param.name = param.name or argument.name
    memo.update({_IN_MAP: True, _TRACKS_VARIANCE: tracks})
    try:
        with version.inside_map(mesh, newly_manual_axes, check_vma):
            body = b.region(params, build)
    finally:
        memo.update(outer)
    is_pmap = version.is_pmap(version.opened(jaxpr))
    for op in body.ops if is_pmap else ():
        if op.name == "reshape" and op.inputs[0] in params and op.inputs[0].name:
            op.output.name = op.output.name or f"{op.inputs[0].name}_shard"
    b.span = b.span or next((op.span for op in body.walk() if op.span), None)
    specs = [tuple(_spec(step, spec) for spec in each) for each in (in_specs, out_specs)]
    attrs = a.ShardMap(_mesh(step, mesh), axes, specs[0], specs[1], tracks, is_pmap)
    return step.emit("shard_map", attrs, regions=[body])


def _groups(groups: Iterable[Iterable[int]] | None) -> tuple[a.Ints, ...] | None:
    return None if groups is None else tuple(tuple(map(int, group)) for group in groups)


def _all_reduce(combine: a.Reduction) -> Rule:
    def rule(step: Step, axes: Sequence[Any], axis_index_groups: Any = None) -> Results:
        b, results = step.builder, list[Value]()
        # Under vmap, a named axis has become a position.
        positions = tuple(sorted(axis for axis in axes if isinstance(axis, int)))
        names = _names(step, [axis for axis in axes if not isinstance(axis, int)])
        for x, type_ in zip(step.inputs, step.types):
            x = b.op(f"reduce_{combine}", [x], type_, a.Axes(positions)) if positions else x
            attrs = a.AllReduce(names, _groups(axis_index_groups), combine)
            results.append(b.op("all_reduce", [x], type_, attrs) if names else x)
        return results

    return rule


def _all_gather(is_invariant: bool) -> Rule:
    def rule(
        step: Step,
        all_gather_dimension: int,
        axis_name: Any,
        axis_size: int,
        tiled: bool,
        axis_index_groups: Any = None,
    ) -> Results:
        names, groups = _names(step, axis_name), _groups(axis_index_groups)
        invariant = is_invariant and step.translator.memo.get(_TRACKS_VARIANCE, False)
        return step.emit("all_gather", a.AllGather(names, groups, int(all_gather_dimension), bool(tiled), invariant))

    return rule


def _reduce_scatter(combine: a.Reduction) -> Rule:
    def rule(
        step: Step, scatter_dimension: int, axis_name: Any, axis_size: int, tiled: bool, axis_index_groups: Any = None
    ) -> Results:
        names, groups = _names(step, axis_name), _groups(axis_index_groups)
        return step.emit("reduce_scatter", a.ReduceScatter(names, groups, combine, int(scatter_dimension), bool(tiled)))

    return rule


def _all_to_all(
    step: Step, axis_name: Any, split_axis: int, concat_axis: int, tiled: bool, axis_index_groups: Any = None
) -> Results:
    attrs = a.AllToAll(_names(step, axis_name), _groups(axis_index_groups), int(split_axis), int(concat_axis))
    return step.emit("all_to_all", attrs)


def _ppermute(step: Step, axis_name: Any, perm: Iterable[Iterable[int]]) -> Results:
    pairs = tuple((int(source), int(target)) for source, target in perm)
    if any(len(set(ends)) < len(pairs) for ends in zip(*pairs)):
        raise CannotTranslateError(f"ppermute with a source or a destination that comes twice in {pairs}")
    return step.emit("ppermute", a.Permute(_names(step, axis_name), None, pairs))


def _pbroadcast(step: Step, axis_name: Any, source: int) -> Results:
    return step.emit("pbroadcast", a.Broadcast(_names(step, axis_name), None, int(source)))


def _pvary(step: Step, axes: Sequence[Any]) -> Results:
    names = _names(step, [axis for axis in axes if not isinstance(axis, int)])
    if not names or not step.translator.memo.get(_TRACKS_VARIANCE):
        return step.inputs
    return [step.builder.op("pvary", [x], x.type, a.Collective(names)) for x in step.inputs]


def _constrained(step: Step, sharding: Any) -> Results:
    """Only where a value lives is at stake, so a constraint that has no plain spelling is left out."""
    is_plain = isinstance(sharding, jax.NamedSharding) and sharding.mesh.size > 1 and not sharding.spec.unreduced
    if not is_plain or not step.translator.traces_jax or is_in_map(step):
        return step.inputs
    entries = getattr(sharding.spec, "partitions", sharding.spec)
    free = tuple(axis for axis, entry in enumerate(entries) if entry is jax.P.UNCONSTRAINED)
    return step.emit("sharding_constraint", a.Sharding(_mesh(step, sharding.mesh), _spec(step, sharding.spec), free))


_COMBINES: dict[str, a.Reduction] = {"psum": "sum", "pmax": "max", "pmin": "min", "pxor": "xor"}

RULES: dict[str, Rule] = {
    "shard_map": _shard_map,
    **{name: _all_reduce(combine) for name, combine in _COMBINES.items()},
    **{f"unreduced_{name}": _all_reduce(combine) for name, combine in _COMBINES.items()},
    "psum_invariant": _all_reduce("sum"),
    "all_gather": _all_gather(is_invariant=False),
    **dict.fromkeys(("all_gather_invariant", "all_gather_reduced"), _all_gather(is_invariant=True)),
    **dict.fromkeys(("reduce_scatter", "unreduced_reduce_scatter"), _reduce_scatter("sum")),
    "pmax_scatter": _reduce_scatter("max"),
    "pmin_scatter": _reduce_scatter("min"),
    "all_to_all": _all_to_all,
    "ppermute": _ppermute,
    "pbroadcast": _pbroadcast,
    "axis_index": lambda step, axis_name: step.emit("axis_index", a.Collective(_names(step, axis_name))),
    "pvary": _pvary,
    **dict.fromkeys(("preduced", "reduced_vary_cast", "reduced_vary_cast_p"), identity),
    **dict.fromkeys(("vary_unreduced_cast", "vary_unreduced_cast_p"), identity),
    "sharding_constraint": lambda step, sharding, **_: _constrained(step, sharding),
    "reshard": lambda step, dst_sharding, **_: _constrained(step, dst_sharding),
}
