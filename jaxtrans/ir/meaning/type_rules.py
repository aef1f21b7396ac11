"""Whether the types of an op's outputs are those that follow from its inputs and attributes.

A rule may also raise `ValueError` or `LookupError` if they are not.
"""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeAlias

from jaxtrans.ir import attrs as a
from jaxtrans.ir.control import as_loop
from jaxtrans.ir.dims import Dim
from jaxtrans.ir.nodes import Op, Region, Value
from jaxtrans.ir.shapes import factors, replaced, sizes_along, taken_shape
from jaxtrans.ir.types import BOOL, Shape, Type, broadcast_shapes

TypeRule: TypeAlias = Callable[[Op[Any]], bool]


def types_of(values: Iterable[Value]) -> list[Type]:
    return [value.type for value in values]


def maps(region: Region, params: list[Type], results: list[Type]) -> bool:
    """Whether the region has these types."""
    return types_of(region.params) == params and types_of(region.results) == results


def _agree(first: Sequence[Dim], second: Sequence[Dim]) -> bool:
    """Symbolic sizes pass, since one size can be written in several ways once it is divided or bounded."""
    return all(x == y for x, y in zip(first, second, strict=True) if isinstance(x, int) and isinstance(y, int))


def _has_shape(x: Value, shape: Sequence[Dim]) -> bool:
    return _agree(x.shape, shape)


def _is_like(y: Value, x: Value, shape: Sequence[Dim]) -> bool:
    return y.dtype is x.dtype and _has_shape(y, shape)


def declared_elsewhere(op: Op[Any]) -> bool:
    """A callee, a library function or the other ranks determine the types, or the op makes what its outputs say."""
    return True


def no_outputs(op: Op[Any]) -> bool:
    return not op.outputs


def like_first_input(op: Op[Any]) -> bool:
    return op.output.type == op.inputs[0].type


def like_last_input(op: Op[Any]) -> bool:
    return op.output.type == op.inputs[-1].type


def like_each_input(op: Op[Any]) -> bool:
    return types_of(op.outputs) == types_of(op.inputs)


def guard(op: Op[a.Messages]) -> bool:
    _failed, _index, *values = op.inputs
    return types_of(op.outputs) == types_of(values)


def integer_scalar(op: Op[Any]) -> bool:
    return not op.output.shape and op.output.dtype.is_integer


def of_rank(rank: int) -> TypeRule:
    return lambda op: len(op.output.shape) == rank


# Elementwise ops


def _broadcasts(op: Op[Any], of_one_dtype: Iterable[Value]) -> bool:
    shape = broadcast_shapes(x.shape for x in op.inputs)
    return len({x.dtype for x in of_one_dtype}) == 1 and all(y.shape == shape for y in op.outputs)


def same_dtype(op: Op[Any]) -> bool:
    return _broadcasts(op, op.inputs + op.outputs)


def other_dtype(op: Op[Any]) -> bool:
    return _broadcasts(op, op.inputs)


def predicate(op: Op[Any]) -> bool:
    return _broadcasts(op, op.inputs) and op.output.dtype is BOOL


def power(op: Op[None]) -> bool:
    return _broadcasts(op, [op.inputs[0], op.output])


def where(op: Op[None]) -> bool:
    condition, *choices = op.inputs
    return condition.dtype is BOOL and _broadcasts(op, [*choices, op.output])


# Ops that move data


def reshape(op: Op[None]) -> bool:
    (x,) = op.inputs
    return x.type.size == op.output.type.size and x.dtype is op.output.dtype


def broadcast(op: Op[None]) -> bool:
    (x,) = op.inputs
    return _is_like(op.output, x, broadcast_shapes([x.shape, op.output.shape]))


def bitcast(op: Op[None]) -> bool:
    (x,), y = op.inputs, op.output
    return x.type.size * x.dtype.bits == y.type.size * y.dtype.bits


def key_data(op: Op[None]) -> bool:
    (keys,) = op.inputs
    return op.output.shape == keys.shape + keys.dtype.key_shape


def wrap_key(op: Op[None]) -> bool:
    return op.inputs[0].shape == op.output.shape + op.output.dtype.key_shape


def random_block(op: Op[a.RandomBlock]) -> bool:
    state, bits = op.outputs
    return state.type == op.inputs[0].type and _has_shape(bits, op.attrs.shape)


def transpose(op: Op[a.Axes]) -> bool:
    (x,) = op.inputs
    return op.output.type == Type(sizes_along(x, op.attrs.axes), x.dtype)


def slice_(op: Op[a.Slice]) -> bool:
    bounds = zip(op.attrs.starts, op.attrs.stops, op.attrs.strides, strict=True)
    return _is_like(op.output, op.inputs[0], [(stop - start + stride - 1) // stride for start, stop, stride in bounds])


def concatenate(op: Op[a.Axis]) -> bool:
    axis, output = op.attrs.axis, op.output
    rest_fits = all(Type(replaced(x.shape, axis, output.shape[axis]), x.dtype) == output.type for x in op.inputs)
    return rest_fits and sum(x.shape[axis] for x in op.inputs) == output.shape[axis]


def stack(op: Op[a.Axis]) -> bool:
    axis = op.attrs.axis
    return all(_is_like(op.output, x, (*x.shape[:axis], len(op.inputs), *x.shape[axis:])) for x in op.inputs)


def _dilated(size: Dim, dilation: int) -> Dim:
    return 0 if size == 0 else (size - 1) * dilation + 1


def pad(op: Op[a.Pad]) -> bool:
    x, fill = op.inputs
    axes = zip(x.shape, op.attrs.low, op.attrs.high, op.attrs.interior, strict=True)
    shape = [low + _dilated(size, gap + 1) + high for size, low, high, gap in axes]
    return _is_like(op.output, x, shape) and _is_like(fill, x, ())


def dynamic_slice(op: Op[a.DynamicSlice]) -> bool:
    x, *starts = op.inputs
    sizes = dict(zip(op.attrs.axes, op.attrs.sizes, strict=True))
    return len(starts) == len(sizes) and _is_like(op.output, x, [sizes.get(k, n) for k, n in enumerate(x.shape)])


def update_slice(op: Op[a.UpdateSlice]) -> bool:
    x, _, *starts = op.inputs
    return op.output.type == x.type and len(starts) == len(op.attrs.axes)


def take(op: Op[a.Take]) -> bool:
    x, *indices = op.inputs
    return op.output.type == Type(taken_shape(x, indices, op.attrs.axis), x.dtype)


def put(op: Op[a.Put]) -> bool:
    x, updates, *indices = op.inputs
    shape = taken_shape(x, indices, op.attrs.axis)
    return op.output.type == x.type and updates.dtype is x.dtype and broadcast_shapes([shape, updates.shape]) == shape


def gather(op: Op[a.Gather]) -> bool:
    (x, indices), spec = op.inputs, op.attrs
    dropped = spec.collapsed_slice_dims + spec.operand_batching_dims
    window = [size for axis, size in enumerate(spec.slice_sizes) if axis not in dropped]
    shape = list(indices.shape[:-1])
    for axis, size in zip(spec.offset_dims, window, strict=True):
        shape.insert(axis, size)
    return _is_like(op.output, x, shape)


# Reductions and products


def _without(x: Value, axes: Sequence[int]) -> Shape:
    return tuple(size for axis, size in enumerate(x.shape) if axis not in axes)


def reduction(op: Op[a.Axes]) -> bool:
    (x,) = op.inputs
    return op.output.type == Type(_without(x, op.attrs.axes), x.dtype)


def general_reduction(op: Op[a.Axes]) -> bool:
    return all(_is_like(y, x, _without(x, op.attrs.axes)) for x, y in zip(op.inputs, op.outputs))


def search(op: Op[a.Axis]) -> bool:
    return op.output.dtype.is_integer and op.output.shape == _without(op.inputs[0], [op.attrs.axis])


def _window_count(size: Dim, window: Dim, stride: int, padding: tuple[Dim, Dim]) -> Dim:
    count = (size + padding[0] + padding[1] - window) // stride + 1
    return max(count, 0) if isinstance(count, int) else count


def _windowed(x: Value, spec: a.Window) -> list[Dim]:
    sizes, windows = map(_dilated, x.shape, spec.base_dilation), map(_dilated, spec.sizes, spec.window_dilation)
    return list(map(_window_count, sizes, windows, spec.strides, spec.padding))


def window(op: Op[a.Window]) -> bool:
    return all(_is_like(y, x, _windowed(x, op.attrs)) for x, y in zip(op.inputs, op.outputs))


def window_choice(op: Op[a.WindowChoice]) -> bool:
    tangents, _ = op.inputs
    return _is_like(op.output, tangents, _windowed(tangents, op.attrs.window))


def top_k(op: Op[a.TopK]) -> bool:
    (x,), (values, positions) = op.inputs, op.outputs
    shape = replaced(x.shape, op.attrs.axis, op.attrs.k)
    return _is_like(values, x, shape) and _has_shape(positions, shape)


def dot(op: Op[a.Dot]) -> bool:
    lhs, rhs = factors(op)
    are_paired = _agree(*(sizes_along(each.value, each.batch + each.contracted) for each in (lhs, rhs)))
    shape = sizes_along(lhs.value, lhs.batch + lhs.free) + sizes_along(rhs.value, rhs.free)
    return are_paired and _has_shape(op.output, shape)


def conv(op: Op[a.Conv]) -> bool:
    (image, kernel), spec = op.inputs, op.attrs
    batch, _, *sides = sizes_along(image, spec.lhs_spec)
    features, _, *taps = sizes_along(kernel, spec.rhs_spec)
    sizes, windows = map(_dilated, sides, spec.lhs_dilation), map(_dilated, taps, spec.rhs_dilation)
    wanted = [batch // spec.batch_groups, features, *map(_window_count, sizes, windows, spec.strides, spec.padding)]
    return _has_shape(op.output, [size for _, size in sorted(zip(spec.out_spec, wanted), key=lambda pair: pair[0])])


def fft(op: Op[a.Fft]) -> bool:
    lengths = list(op.attrs.lengths)
    if op.attrs.kind == "rfft":
        # JAX's versions differ on the spectrum of no points.
        lengths[-1] = op.output.shape[-1] if lengths[-1] == 0 else lengths[-1] // 2 + 1
    batch = op.inputs[0].shape[: len(op.inputs[0].shape) - len(lengths)]
    return _has_shape(op.output, [*batch, *lengths])


def factorization(op: Op[Any]) -> bool:
    """Each output is a stack of vectors or matrices, with the input's batch axes."""
    batch = op.inputs[0].shape[:-2]
    return all(y.shape[: len(batch)] == batch and len(y.shape) - len(batch) in (1, 2) for y in op.outputs)


def permutation(op: Op[a.Size]) -> bool:
    return _has_shape(op.output, (*op.inputs[0].shape[:-1], op.attrs.size))


def same_dtype_in_any_shape(op: Op[Any]) -> bool:
    """The number of devices determines the shape."""
    return op.output.dtype is op.inputs[0].dtype


# Control flow


def cond(op: Op[None]) -> bool:
    return not op.inputs[0].shape and all(maps(branch, [], types_of(op.outputs)) for branch in op.regions)


def _rows(stacks: Iterable[Value]) -> list[Type]:
    return [Type(x.shape[1:], x.dtype) for x in stacks]


def loop(op: Op[Any]) -> bool:
    view = as_loop(op)
    assert view
    operands = view.operands(op.inputs)
    carries, bounds = types_of(operands.carries), types_of(operands.bounds)
    results, stacked = op.outputs[: view.carry_count], op.outputs[view.carry_count :]
    body_fits = maps(view.body, [*bounds[:1], *carries, *_rows(operands.stacks)], [*carries, *_rows(stacked)])
    test_fits = view.test is None or maps(view.test, carries, [Type((), BOOL)])
    return body_fits and test_fits and len(set(bounds)) <= 1 and types_of(results) == carries


def parallel_for(op: Op[a.Scan]) -> bool:
    return op.attrs.carries == 0 and loop(op)


def repeat(op: Op[a.Repeat]) -> bool:
    (body,), count = op.regions, op.attrs.carries

    def items_fit(inner: Sequence[Value], outer: Sequence[Value]) -> bool:
        return all(
            item.dtype is x.dtype if op.attrs.any_shape else item.type == x.type
            for item, listed in zip(inner[count:], op.attrs.lists(outer), strict=True)
            for x in listed
        )

    carries = types_of(op.inputs[:count])
    carries_fit = all(types_of(values[:count]) == carries for values in (body.params, body.results, op.outputs))
    return carries_fit and items_fit(body.params, op.inputs) and items_fit(body.results, op.outputs)


def lanes(op: Op[a.Lanes]) -> bool:
    (body,) = op.regions
    params = [Type((), op.inputs[place.array].dtype) for place in op.attrs.reads]
    return maps(body, params, [Type((), op.outputs[place.array].dtype) for place in op.attrs.writes])


def tiles(op: Op[a.Tiles]) -> bool:
    (body,) = op.regions
    _start, *windows = body.params
    pairs = [*zip(windows, op.inputs, strict=True), *zip(body.results, op.outputs, strict=True)]
    return all(part.dtype is whole.dtype for part, whole in pairs)


def shard_map(op: Op[a.ShardMap]) -> bool:
    def shard(value: Value, spec: a.Spec) -> Type:
        shape = list(value.shape)
        for axis, names in enumerate(spec):
            for name in names:
                shape[axis] //= dict(op.attrs.mesh)[name]
        return Type(tuple(shape), value.dtype)

    params = [shard(*pair) for pair in zip(op.inputs, op.attrs.in_specs, strict=True)]
    return maps(op.regions[0], params, [shard(*pair) for pair in zip(op.outputs, op.attrs.out_specs, strict=True)])
