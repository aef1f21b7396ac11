"""Checks that a module is well formed, so that a faulty pass fails at once and by name."""

from collections.abc import Callable, Iterable
from typing import Any

from jaxtrans.errors import TranspileError
from jaxtrans.ir import attrs as a
from jaxtrans.ir.builder import replaced, taken_shape
from jaxtrans.ir.nodes import Global, Module, Op, Region, Value
from jaxtrans.ir.ops import COMPARISONS, OPS
from jaxtrans.ir.signature import leaf_paths
from jaxtrans.ir.types import BOOL, Type, broadcast_shapes

_CHANGES_DTYPE = {"convert", "abs", "real", "imag", "complex", "is_finite", *COMPARISONS}


def verify(module: Module) -> None:
    """Raises `TranspileError` unless each value is defined once, before its uses, and each op's types fit."""
    for function in (*module.functions.values(), module.main):
        _verify_region(module, function.body, set(), set())
        if function.derivative and not set(function.derivative.functions) <= module.functions.keys():
            raise TranspileError(f"invalid IR: the derivative rule of {function.name} is missing")
    body, signature = module.main.body, module.signature
    for tree, values in ((signature.arguments, body.params), (signature.result, body.results)):
        if sorted(position for position, _ in leaf_paths(tree)) != list(range(len(values))):
            raise TranspileError("invalid IR: the signature does not fit the main function")


def _verify_region(module: Module, region: Region, visible: set[Value], defined: set[Value]) -> None:
    own: list[Value] = []

    def define(values: Iterable[Value]) -> None:
        for value in values:
            if value in defined:
                raise TranspileError(f"invalid IR: {value} is defined twice")
            defined.add(value)
            visible.add(value)
            own.append(value)

    def use(values: Iterable[Value], user: str) -> None:
        for value in values:
            if value not in visible and not isinstance(value, Global):
                raise TranspileError(f"invalid IR: {user} uses {value}, which is not defined there")

    define(region.params)
    for op in region.ops:
        use(op.inputs, op.name)
        for inner in op.regions:
            _verify_region(module, inner, visible, defined)
        if problem := _problem(module, op):
            place = f" from {op.span}" if op.span else ""
            raise TranspileError(f"invalid IR: {op.name}{_types(op.inputs)} -> {_types(op.outputs)}{place} {problem}")
        define(op.outputs)
    use(region.results, "a result")
    visible.difference_update(own)


def _problem(module: Module, op: Op[Any]) -> str | None:
    kind = OPS.get(op.name)
    if kind is None:
        return "is not an op"
    if not isinstance(op.attrs, kind.attrs or type(None)):
        return f"needs attributes of class {kind.attrs and kind.attrs.__name__}"
    if kind.arity not in (None, len(op.inputs)):
        return f"needs {kind.arity} inputs"
    try:
        if op.name == "call":
            fits = _maps(module.callee(op).body, _types(op.inputs), _types(op.outputs))
        else:
            rule = _elementwise if kind.elementwise else _TYPE_RULES.get(op.name)
            fits = rule is None or rule(op)
    except (ValueError, LookupError):
        fits = False
    return None if fits else "has types that do not fit"


def _types(values: Iterable[Value]) -> list[Type]:
    return [value.type for value in values]


def _maps(region: Region, params: list[Type], results: list[Type]) -> bool:
    return _types(region.params) == params and _types(region.results) == results


def _elementwise(op: Op[Any]) -> bool:
    shape = broadcast_shapes(value.shape for value in op.inputs)
    operands = {"where": op.inputs[1:], "pow": op.inputs[:1]}.get(op.name, op.inputs)
    dtypes = {value.dtype for value in (operands if op.name in _CHANGES_DTYPE else operands + op.outputs)}
    has_condition = op.name != "where" or op.inputs[0].dtype is BOOL
    return len(dtypes) == 1 and has_condition and all(output.shape == shape for output in op.outputs)


def _slice(op: Op[a.Slice]) -> bool:
    bounds = zip(op.attrs.starts, op.attrs.stops, op.attrs.strides, op.output.shape, strict=True)
    sizes = [((stop - start + stride - 1) // stride, size) for start, stop, stride, size in bounds]
    return all(want == size for want, size in sizes if isinstance(size, int) and isinstance(want, int))


def _concatenate(op: Op[a.Axis]) -> bool:
    axis, output = op.attrs.axis, op.output
    rest_fits = all(Type(replaced(x.shape, axis, output.shape[axis]), x.dtype) == output.type for x in op.inputs)
    return rest_fits and sum(x.shape[axis] for x in op.inputs) == output.shape[axis]


def _put(op: Op[a.Put]) -> bool:
    x, updates, *indices = op.inputs
    shape = taken_shape(x, indices, op.attrs.axis)
    return op.output.type == x.type and updates.dtype is x.dtype and broadcast_shapes([shape, updates.shape]) == shape


def _reduction(op: Op[a.Axes]) -> bool:
    (x,) = op.inputs
    return op.output.type == Type(tuple(n for axis, n in enumerate(x.shape) if axis not in op.attrs.axes), x.dtype)


def _while(op: Op[None]) -> bool:
    (test, body), carries = op.regions, _types(op.inputs)
    return _maps(test, carries, [Type((), BOOL)]) and _maps(body, carries, carries) and _types(op.outputs) == carries


def _for(op: Op[a.For]) -> bool:
    start, stop, *carries = _types(op.inputs)
    return start == stop and _maps(op.regions[0], [start, *carries], carries) and _types(op.outputs) == carries


def _scan(op: Op[a.Scan]) -> bool:
    def step_types(values: tuple[Value, ...]) -> list[Type]:
        count = op.attrs.carries
        return _types(values[:count]) + [Type(value.shape[1:], value.dtype) for value in values[count:]]

    return _maps(op.regions[0], step_types(op.inputs), step_types(op.outputs))


def _repeat(op: Op[a.Repeat]) -> bool:
    (body,), count = op.regions, op.attrs.carries
    carries = _types(op.inputs[:count])
    pairs = [
        (inner.type, value.type)
        for side, values in ((body.params, op.inputs), (body.results, op.outputs))
        for inner, items in zip(side[count:], op.attrs.lists(values), strict=True)
        for value in items
    ]
    items_fit = all(inner.dtype is given.dtype if op.attrs.any_shape else inner == given for inner, given in pairs)
    return items_fit and all(_types(values[:count]) == carries for values in (body.params, body.results, op.outputs))


def _shard_map(op: Op[a.ShardMap]) -> bool:
    def shard(value: Value, spec: a.Spec) -> Type:
        shape = list(value.shape)
        for axis, names in enumerate(spec):
            for name in names:
                shape[axis] //= dict(op.attrs.mesh)[name]
        return Type(tuple(shape), value.dtype)

    sides = (op.inputs, op.attrs.in_specs), (op.outputs, op.attrs.out_specs)
    params, results = ([shard(*pair) for pair in zip(*side, strict=True)] for side in sides)
    return _maps(op.regions[0], params, results)


_TYPE_RULES: dict[str, Callable[[Op[Any]], bool]] = {
    "reshape": lambda op: (op.inputs[0].type.size, op.inputs[0].dtype) == (op.output.type.size, op.output.dtype),
    "broadcast": lambda op: broadcast_shapes([op.inputs[0].shape, op.output.shape]) == op.output.shape,
    "transpose": lambda op: tuple(op.inputs[0].shape[axis] for axis in op.attrs.axes) == op.output.shape,
    "slice": _slice,
    "concatenate": _concatenate,
    "take": lambda op: taken_shape(op.inputs[0], op.inputs[1:], op.attrs.axis) == op.output.shape,
    "put": _put,
    "update_slice": lambda op: op.inputs[0].type == op.output.type and len(op.inputs) == 2 + len(op.attrs.axes),
    **{name: _reduction for name in OPS if name.startswith("reduce_") and OPS[name].attrs is a.Axes},
    "cond": lambda op: not op.inputs[0].shape and all(_maps(r, [], _types(op.outputs)) for r in op.regions),
    "while": _while,
    "for": _for,
    "scan": _scan,
    "repeat": _repeat,
    "parallel_for": lambda op: op.attrs.carries == 0 and _scan(op),
    "shard_map": _shard_map,
}
