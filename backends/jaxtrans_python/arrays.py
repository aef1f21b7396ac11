"""Indexing, reductions, products and random numbers in jax.numpy."""

from typing import Any

from jaxtrans.dialect import Expr, Printer, Rule, binary, call, method, number_text, sequence, subscript
from jaxtrans.dialect import rules as shared
from jaxtrans.ir import REDUCTIONS, Constant, DType, Op, Value, dims
from jaxtrans.ir import attrs as a
from jaxtrans_python.control import function_of, packed

_UPDATES = {"set": "set", "add": "add", "sub": "subtract", "mul": "multiply", "min": "min", "max": "max"}
_MODES = {"inside": '"promise_in_bounds"', "promise": '"promise_in_bounds"', "clip": '"clip"', "drop": '"drop"'}


def _flag(is_set: bool, text: str = "True") -> str | None:
    return text if is_set else None


def _index(p: Printer, index: Value, size: dims.Dim, attrs: Any) -> Expr:
    if attrs.bounds == "inside":
        return p.weak(index)
    # jax.numpy narrows indices to int32, which would bring a huge one back into range.
    if index.dtype.name in ("uint32", "uint64"):
        return p.library("minimum", p.expr(index), p.dim(size))
    if index.dtype.name == "int64" and not (attrs.wrap and p.weak(index).limits):
        return p.library("clip", p.expr(index), p.dim(-size - 1 if attrs.wrap else -1), p.dim(size))
    # A Python number out of range would be an error, or wrap, whatever the mode.
    return p.expr(index) if isinstance(index, Constant) else p.weak(index)


def _indices(p: Printer, op: Op[Any], indices: list[Value]) -> list[str]:
    shape, axis = op.inputs[0].shape, op.attrs.axis
    return shared.at_axis(axis, [_index(p, i, size, op.attrs) for i, size in zip(indices, shape[axis:])], len(shape))


def _no_wrap(attrs: Any) -> str | None:
    return _flag(not attrs.wrap and attrs.bounds != "inside", "False")


def _fill(fill: Any, dtype: DType) -> str | None:
    return None if fill is None else number_text(dtype.numpy.type(fill), dtype, "jnp")


def _take(p: Printer, op: Op[a.Take]) -> Expr:
    (x, *indices), take = op.inputs, op.attrs
    place = subscript(_indices(p, op, indices), len(x.shape))
    # With scalars, `x[i]` is a dynamic slice, which clips.
    is_default = take.bounds == ("promise" if any(index.shape for index in indices) else "clip") and take.wrap
    if take.bounds == "inside" or is_default:
        return shared.indexed(p.expr(x), [place], 1)
    mode = '"fill"' if take.bounds == "drop" else _MODES[take.bounds]
    options = {"mode": mode, "fill_value": _fill(take.fill, x.dtype), "wrap_negative_indices": _no_wrap(take)}
    return call(f"{p.expr(x).atom}.at[{place}].get", **options)


def _put(p: Printer, op: Op[a.Put]) -> Expr:
    (x, updates, *indices), put = op.inputs, op.attrs
    return call(
        f"{p.expr(x).atom}.at[{subscript(_indices(p, op, indices), len(x.shape))}].{_UPDATES[put.combine]}",
        p.weak(updates),
        mode=_flag(put.bounds == "clip", '"clip"'),
        unique_indices=_flag(put.unique and (put.combine == "mul" or any(index.shape for index in indices))),
        wrap_negative_indices=_no_wrap(put),
    )


def _sliced(p: Printer, attrs: Any, x: Value, starts: list[Value]) -> tuple[str, dict[str, str | None]]:
    """The start of each axis, all of one dtype, and the options of lax's dynamic slices."""
    given = dict(zip(attrs.axes, starts))
    dtypes = {start.dtype for start in starts}
    if len(dtypes) > 1:
        exprs = [method(p.expr(given[axis]), "astype", "int") if axis in given else "0" for axis in range(len(x.shape))]
    else:
        zero = call(p.dtype(starts[0].dtype), 0)
        exprs = [p.expr(given[axis]) if axis in given else zero for axis in range(len(x.shape))]
    return sequence(exprs), {"allow_negative_indices": _no_wrap(attrs)}


def _dynamic_slice(p: Printer, op: Op[a.DynamicSlice]) -> Expr:
    (x, *starts), window = op.inputs, op.attrs
    if len(starts) == 1:
        options = {"axis": window.axes[0] or None, "allow_negative_indices": _no_wrap(window)}
        return call("lax.dynamic_slice_in_dim", p.expr(x), p.expr(starts[0]), p.dim(window.sizes[0]), **options)
    corner, flags = _sliced(p, window, x, starts)
    return call("lax.dynamic_slice", p.expr(x), corner, p.shape(op.output.shape), **flags)


def _update_slice(p: Printer, op: Op[a.UpdateSlice]) -> Expr:
    (x, update, *starts), window = op.inputs, op.attrs
    if (slices := shared.constant_windows(p, op)) is not None:
        return call(
            f"{p.expr(x).atom}.at[{subscript(slices, len(x.shape))}].{_UPDATES[window.combine]}", p.expr(update)
        )
    if window.combine == "set" and len(starts) == 1:
        arguments, (axis,) = p.exprs_of(op.inputs), window.axes
        return call("lax.dynamic_update_slice_in_dim", *arguments, axis, allow_negative_indices=_no_wrap(window))
    for value in (x, *starts) if window.combine != "set" else ():
        p.variable(value)
    (corner, flags), new = _sliced(p, window, x, starts), p.expr(update)
    if window.combine != "set":
        old = call("lax.dynamic_slice", p.expr(x), corner, p.shape(update.shape), **flags)
        symbol = {"add": "+", "sub": "-", "mul": "*"}.get(window.combine)
        new = binary(old, symbol, new) if symbol else p.library(f"{window.combine}imum", old, new)
    return call("lax.dynamic_update_slice", p.expr(x), new, corner, **flags)


def _numbers(name: str, *fields: a.Ints) -> Expr:
    while len(fields) > 3 and not fields[-1]:
        fields = fields[:-1]
    return call(f"lax.{name}DimensionNumbers", *map(repr, fields))


def _gather(p: Printer, op: Op[a.Gather]) -> Expr:
    g = op.attrs
    batching = g.operand_batching_dims, g.start_indices_batching_dims
    numbers = _numbers("Gather", g.offset_dims, g.collapsed_slice_dims, g.start_index_map, *batching)
    options = {"mode": _MODES[g.bounds], "fill_value": _fill(g.fill, op.output.dtype)}
    return call("lax.gather", *p.exprs_of(op.inputs), numbers, p.shape(g.slice_sizes), **options)


def _scatter(p: Printer, op: Op[a.Scatter]) -> Expr:
    s = op.attrs
    batching = s.operand_batching_dims, s.scatter_indices_batching_dims
    numbers = _numbers(
        "Scatter", s.update_window_dims, s.inserted_window_dims, s.scatter_dims_to_operand_dims, *batching
    )
    options = {"mode": _MODES[s.bounds], "unique_indices": _flag(s.unique)}
    if s.combine != "apply":
        name = "lax.scatter" if s.combine == "set" else f"lax.scatter_{s.combine}"
        return call(name, *p.exprs_of(op.inputs), numbers, **options)
    x, indices, updates = op.inputs
    function = function_of(p, op.regions[0], "apply", [op.regions[0].params[:1]])
    p.weak(updates)
    return call(
        "lax.scatter_apply",
        p.expr(x),
        p.expr(indices),
        function,
        numbers,
        update_shape=p.shape(updates.shape),
        **options,
    )


def _reduction(name: str, *kinds: str) -> Rule:
    """jnp's reduction for the given kinds of dtype. It widens narrow floats and integers, which lax's does not."""

    def rule(p: Printer, op: Op[a.Axes]) -> Expr:
        (x,) = op.inputs
        if x.dtype.kind not in kinds or (x.dtype.is_narrow_float and name in ("sum", "prod")):
            return call(f"lax.{op.name}", p.expr(x), repr(op.attrs.axes))
        return shared.reduction(p, op, name)

    return rule


def _position(p: Printer, op: Op[a.Axis]) -> Expr:
    return call(f"lax.{op.name}", p.expr(op.inputs[0]), op.attrs.axis, p.dtype(op.output.dtype))


def _cumulative(p: Printer, op: Op[a.Cumulative]) -> Expr:
    return call(f"lax.{op.name}", p.expr(op.inputs[0]), axis=op.attrs.axis or None, reverse=_flag(op.attrs.reverse))


def _last_by_default(axis: int, x: Value) -> int | None:
    return None if axis == len(x.shape) - 1 else axis


def _sort(p: Printer, op: Op[a.Sort]) -> Expr:
    sort, axis = op.attrs, _last_by_default(op.attrs.axis, op.inputs[0])
    unstable = _flag(not sort.is_stable, "False")
    if len(op.inputs) == 1:
        return p.library("sort", p.expr(op.inputs[0]), axis=axis, stable=unstable)
    keys = sort.num_keys if sort.num_keys > 1 else None
    return call("lax.sort", sequence(p.exprs_of(op.inputs)), dimension=axis, is_stable=unstable, num_keys=keys)


def _top_k(p: Printer, op: Op[a.TopK]) -> Expr:
    (x,) = op.inputs
    return call("lax.top_k", p.expr(x), p.dim(op.attrs.k), axis=_last_by_default(op.attrs.axis, x))


def _product_options(p: Printer, op: Op[Any]) -> dict[str, str | None]:
    precision = op.attrs.precision
    if isinstance(precision, tuple):
        names = [f"lax.Precision.{name}" for name in precision]
        precision = names[0] if names[0] == names[1] else sequence(names)
    elif precision:
        precision = f"lax.DotAlgorithmPreset.{precision}"
    widens = op.output.dtype is not op.inputs[0].dtype
    return {"precision": precision, "preferred_element_type": _flag(widens, p.dtype(op.output.dtype))}


def _dot(p: Printer, op: Op[a.Dot]) -> Expr:
    options, numbers = _product_options(p, op), op.attrs
    if any(options.values()) or not op.output.dtype.is_inexact:
        if not any(options.values()) and (product := shared.matrix_product(p, op)):
            return product
        pairs = (numbers.lhs_contracting, numbers.rhs_contracting), (numbers.lhs_batch, numbers.rhs_batch)
        return call("lax.dot_general", *p.exprs_of(op.inputs), repr(pairs), **options)
    return shared.matrix_product(p, op) or p.library("einsum", shared.einsum_formula(op), *p.exprs_of(op.inputs))


def _unless_ones(numbers: a.Ints) -> str | None:
    return _flag(any(number != 1 for number in numbers), repr(numbers))


def _pairs(p: Printer, padding: tuple[tuple[dims.Dim, dims.Dim], ...]) -> str:
    return sequence([p.shape(pair) for pair in padding])


def _layout(spec: a.Ints, letters: str) -> str:
    spatial = {1: "W", 2: "HW", 3: "DHW"}.get(len(spec) - 2, "ABEFGJKLMP")
    return "".join(letter for _, letter in sorted(zip(spec, letters + spatial)))


def _conv(p: Printer, op: Op[a.Conv]) -> Expr:
    conv = op.attrs
    layouts = _layout(conv.lhs_spec, "NC"), _layout(conv.rhs_spec, "OI"), _layout(conv.out_spec, "NC")
    return call(
        "lax.conv_general_dilated",
        *p.exprs_of(op.inputs),
        window_strides=repr(conv.strides),
        padding=_pairs(p, conv.padding),
        lhs_dilation=_unless_ones(conv.lhs_dilation),
        rhs_dilation=_unless_ones(conv.rhs_dilation),
        dimension_numbers=repr(layouts),
        feature_group_count=conv.feature_groups if conv.feature_groups > 1 else None,
        batch_group_count=conv.batch_groups if conv.batch_groups > 1 else None,
        **_product_options(p, op),
    )


def _window_arguments(p: Printer, window: a.Window) -> list[str]:
    """The arguments of `lax.reduce_window` that follow its function."""
    arguments = [p.shape(window.sizes), repr(window.strides), _pairs(p, window.padding)]
    dilations = {"base_dilation": window.base_dilation, "window_dilation": window.window_dilation}
    return arguments + [f"{name}={text}" for name, numbers in dilations.items() if (text := _unless_ones(numbers))]


def _pooled(p: Printer, x: Expr | str, dtype: DType, combiner: str, window: a.Window) -> Expr:
    """JAX takes the differentiable path only for a concrete identity."""
    identity = number_text(dtype.identity(REDUCTIONS[combiner])[()], dtype, "jnp")
    initial = identity if dtype.name == "float32" else call("np.array", identity, p.dtype(dtype))
    function = f"lax.{REDUCTIONS[combiner]}"
    return call("lax.reduce_window", x, initial, function, *_window_arguments(p, window))


def _window_reduction(p: Printer, op: Op[a.Window]) -> Expr:
    return _pooled(p, p.expr(op.inputs[0]), op.output.dtype, op.name.removeprefix("window_"), op.attrs)


def _pooling_gradient(p: Printer, op: Op[a.WindowChoice]) -> Expr:
    """lax has no public name for the gradient of pooling, but can be asked for it."""
    (cotangent, x), name = op.inputs, p.block.namer.child().fresh("x")
    pool = _pooled(p, name, x.dtype, "max" if op.attrs.largest else "min", op.attrs.window)
    return Expr(f"jax.vjp(lambda {name}: {pool}, {p.expr(x)})[1]({p.expr(cotangent)})[0]")


def _custom_reduction(p: Printer, op: Op[Any]) -> Expr:
    (region,), count = op.regions, len(op.outputs)
    function = function_of(p, region, "combine", [region.params[:count], region.params[count:]])
    operands, initial = packed(p, op.inputs[:count]), packed(p, op.inputs[count:])
    rest = [repr(op.attrs.axes)] if op.name == "reduce" else _window_arguments(p, op.attrs)
    return call(f"lax.{op.name}", operands, initial, function, *rest)


def _static_argument(p: Printer, value: object) -> str:
    if isinstance(value, DType):
        return p.dtype(value)
    if isinstance(value, tuple):
        return p.shape(value)
    return p.dim(value).text if isinstance(value, dims.Symbolic) else repr(value)


def _library(p: Printer, op: Op[a.Library]) -> Expr:
    library, inputs = op.attrs, p.exprs_of(op.inputs)
    count = len(inputs) - len(library.input_keywords)
    keywords = {key: _static_argument(p, value) for key, value in library.keywords}
    named = dict(zip(library.input_keywords, inputs[count:]))
    result = call(library.path.replace("jax.numpy.", "jnp."), *inputs[:count], **keywords, **named)
    # Their integer type follows JAX's x64 mode.
    is_position = library.path.endswith(("argsort", "searchsorted"))
    return method(result, "astype", p.dtype(op.output.dtype)) if is_position else result


def _wrap_key(p: Printer, op: Op[None]) -> Expr:
    return call("jax.random.wrap_key_data", p.expr(op.inputs[0]), impl=repr(op.output.dtype.name))


def _bit_generator(p: Printer, op: Op[a.RandomBlock]) -> Expr:
    bits, algorithm = op.outputs[1], f"lax.RandomAlgorithm.{op.attrs.algorithm}"
    return call("lax.rng_bit_generator", p.expr(op.inputs[0]), p.shape(bits.shape), p.dtype(bits.dtype), algorithm)


def _pad(p: Printer, op: Op[a.Pad]) -> Expr:
    plain = op.output.dtype.kind != "key" and shared.plain_pad(p, op)
    return plain or call("lax.pad", *p.exprs_of(op.inputs), shared.pad_config(p, op.attrs))


def _barrier(p: Printer, op: Op[None]) -> Expr:
    inputs = p.exprs_of(op.inputs)
    return call("lax.optimization_barrier", inputs[0] if len(inputs) == 1 else sequence(inputs))


_NUMBERS = ("int", "uint", "float", "complex")

RULES: dict[str, Rule] = {
    "take": _take,
    "put": _put,
    "dynamic_slice": _dynamic_slice,
    "update_slice": _update_slice,
    "gather": _gather,
    "scatter": _scatter,
    "pad": _pad,
    "empty": lambda p, op: p.library("zeros", p.shape(op.output.shape), p.dtype(op.output.dtype)),
    "bitcast": lambda p, op: call("lax.bitcast_convert_type", p.expr(op.inputs[0]), p.dtype(op.output.dtype)),
    "reduce_sum": _reduction("sum", *_NUMBERS),
    "reduce_prod": _reduction("prod", *_NUMBERS),
    "reduce_max": _reduction("max", "int", "uint", "float"),
    "reduce_min": _reduction("min", "int", "uint", "float"),
    "reduce_and": _reduction("all", "bool"),
    "reduce_or": _reduction("any", "bool"),
    "reduce_xor": _reduction("xor"),
    **dict.fromkeys(("argmax", "argmin"), _position),
    **dict.fromkeys(("cumsum", "cumprod", "cummax", "cummin", "cumlogsumexp"), _cumulative),
    **dict.fromkeys(("window_sum", "window_max", "window_min"), _window_reduction),
    "select_and_scatter_add": _pooling_gradient,
    **dict.fromkeys(("reduce", "reduce_window"), _custom_reduction),
    "sort": _sort,
    "top_k": _top_k,
    "dot": _dot,
    "conv": _conv,
    "library": _library,
    "key_data": lambda p, op: call("jax.random.key_data", p.expr(op.inputs[0])),
    "wrap_key": _wrap_key,
    "rng_bit_generator": _bit_generator,
    "optimization_barrier": _barrier,
}
