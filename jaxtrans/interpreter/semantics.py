"""What each op of the IR means, in terms of public JAX. `evaluate` adds control flow and calls."""

import functools
import pkgutil
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.random import threefry2x32_p

from jaxtrans.errors import ProgramError, UnsupportedError
from jaxtrans.ir import OPS, DType, dtype_of
from jaxtrans.ir import attrs as a


@dataclass(frozen=True)
class Node:
    """An op as its rule sees it: without symbolic dimensions, and with functions for regions."""

    attrs: Any
    shapes: Sequence[tuple[int, ...]]
    dtypes: Sequence[DType]
    regions: Sequence[Callable[..., list[Any]]]

    @property
    def shape(self) -> tuple[int, ...]:
        return self.shapes[0]

    @property
    def dtype(self) -> np.dtype[Any]:
        return self.dtypes[0].numpy


Rule: TypeAlias = Callable[..., Any]
"""(node, *inputs) -> the output, or a sequence of them."""

_MODES = {"inside": "promise_in_bounds", "promise": "promise_in_bounds", "clip": "clip", "drop": "fill"}
_AT_METHODS = {"sub": "subtract", "mul": "multiply"}
_COMBINERS: dict[str, Callable[[Any, Any], Any]] = {
    "set": lambda _, new: new,
    "add": jnp.add,
    "sub": jnp.subtract,
    "mul": jnp.multiply,
    "min": jnp.minimum,
    "max": jnp.maximum,
}


def as_array(x: Any, dtype: DType) -> Any:
    """`x` as a JAX array of exactly this dtype, and not weakly typed."""
    if dtype.kind in ("key", "float0"):
        return x
    if jnp.issubdtype(getattr(x, "dtype", np.bool_), jax.dtypes.prng_key):
        return jax.random.key_data(x)
    return jnp.asarray(x, dtype.numpy)


def _broadcast(x: Any, shape: tuple[int, ...]) -> Any:
    return x if x.shape == shape else lax.broadcast_in_dim(x, shape, range(len(shape) - x.ndim, len(shape)))


def _elementwise(function: Callable[..., Any]) -> Rule:
    return lambda node, *inputs: function(*(_broadcast(x, node.shape) for x in inputs))


def _keywords(function: Callable[..., Any], **fixed: object) -> Rule:
    """For a function whose keywords are the op's attributes."""
    return lambda node, *inputs: function(*inputs, **(asdict(node.attrs) if node.attrs else {}), **fixed)


def _empty(node: Node) -> Any:
    dtype = node.dtypes[0]
    zeros = jnp.zeros(node.shape + dtype.key_shape, dtype.numpy)
    return jax.random.wrap_key_data(zeros, impl=dtype.name) if dtype.kind == "key" else zeros


def _all_starts(node: Node, x: Any, starts: Sequence[Any]) -> list[Any]:
    """A start for every axis, already moved into range so that all can have one dtype."""
    full = [jnp.int32(0)] * x.ndim
    for axis, start in zip(node.attrs.axes, starts):
        start = jnp.asarray(start)
        start = start.astype(jnp.int32) if start.dtype.itemsize < 4 else start
        size = jnp.asarray(x.shape[axis]).astype(start.dtype)
        start = jnp.where(start < 0, start + size, start) if node.attrs.wrap else start
        full[axis] = jnp.clip(start, 0, size).astype(jnp.int32)
    return full


def _dynamic_slice(node: Node, x: Any, *starts: Any) -> Any:
    return lax.dynamic_slice(x, _all_starts(node, x, starts), node.shape, allow_negative_indices=False)


def _update_slice(node: Node, x: Any, update: Any, *starts: Any) -> Any:
    corner = _all_starts(node, x, starts)
    if node.attrs.combine != "set":
        old = lax.dynamic_slice(x, corner, update.shape, allow_negative_indices=False)
        update = _COMBINERS[node.attrs.combine](old, update)
    return lax.dynamic_update_slice(x, update, corner, allow_negative_indices=False)


def _at(node: Node, x: Any, indices: Sequence[Any]) -> Any:
    return jnp.asarray(x).at[(slice(None),) * node.attrs.axis + tuple(map(jnp.asarray, indices))]


def _take(node: Node, x: Any, *indices: Any) -> Any:
    attrs = node.attrs
    return _at(node, x, indices).get(mode=_MODES[attrs.bounds], fill_value=attrs.fill, wrap_negative_indices=attrs.wrap)


def _put(node: Node, x: Any, updates: Any, *indices: Any) -> Any:
    attrs = node.attrs
    write = getattr(_at(node, x, indices), _AT_METHODS.get(attrs.combine, attrs.combine))
    return write(updates, mode=_MODES[attrs.bounds], unique_indices=attrs.unique, wrap_negative_indices=attrs.wrap)


def _dimension_numbers(kind: Any, attrs: object) -> Any:
    return kind(**{name: getattr(attrs, name) for name in kind._fields})


def _gather(node: Node, x: Any, indices: Any) -> Any:
    attrs, numbers = node.attrs, _dimension_numbers(lax.GatherDimensionNumbers, node.attrs)
    return lax.gather(x, indices, numbers, attrs.slice_sizes, mode=_MODES[attrs.bounds], fill_value=attrs.fill)


def _scatter(node: Node, x: Any, indices: Any, updates: Any) -> Any:
    attrs, numbers = node.attrs, _dimension_numbers(lax.ScatterDimensionNumbers, node.attrs)
    options = {"mode": _MODES[attrs.bounds], "unique_indices": attrs.unique}
    if attrs.combine != "apply":
        scatter = lax.scatter if attrs.combine == "set" else getattr(lax, f"scatter_{attrs.combine}")
        return scatter(x, indices, updates, numbers, **options)

    # These come from `lax.scatter_apply`, whose updates are zeros that give nothing but a shape.
    def apply(old: Any) -> Any:
        return node.regions[0](old, np.zeros((), x.dtype))[0]

    return lax.scatter_apply(x, indices, apply, numbers, update_shape=updates.shape, **options)


def _fold(node: Node, inputs: Sequence[Any]) -> tuple[list[Any], list[Any], Callable[..., list[Any]]]:
    """The operands, initial values and computation of a general reduction."""
    count = len(inputs) // 2
    return list(inputs[:count]), list(inputs[count:]), lambda left, right: node.regions[0](*left, *right)


def _reduce_window(window: a.Window, *fold: Any) -> Any:
    operands, initial, computation = fold
    geometry: Any = window.sizes, window.strides, window.padding, window.base_dilation, window.window_dilation
    return lax.reduce_window(operands, initial, computation, *geometry)


def _window_extreme(window: a.Window, largest: bool, x: Any) -> Any:
    initial = dtype_of(x.dtype).identity("max" if largest else "min")
    return _reduce_window(window, x, initial, lax.max if largest else lax.min)


def _chosen(node: Node) -> Callable[[Any], Any]:
    return functools.partial(_window_extreme, node.attrs.window, node.attrs.largest)


def _precision(precision: tuple[str, str] | str | None) -> Any:
    if isinstance(precision, str):
        return lax.DotAlgorithmPreset[precision]
    return precision and tuple(lax.Precision[name] for name in precision)


def _dot(node: Node, left: Any, right: Any) -> Any:
    attrs = node.attrs
    numbers = (attrs.lhs_contracting, attrs.rhs_contracting), (attrs.lhs_batch, attrs.rhs_batch)
    return lax.dot_general(left, right, numbers, _precision(attrs.precision), node.dtype)


def _conv(node: Node, x: Any, kernel: Any) -> Any:
    attrs = node.attrs
    numbers = lax.ConvDimensionNumbers(attrs.lhs_spec, attrs.rhs_spec, attrs.out_spec)
    geometry = attrs.strides, attrs.padding, attrs.lhs_dilation, attrs.rhs_dilation, numbers
    groups = attrs.feature_groups, attrs.batch_groups
    return lax.conv_general_dilated(x, kernel, *geometry, *groups, _precision(attrs.precision), node.dtype)


def _geqrf(x: Any) -> tuple[Any, Any]:
    packed, taus = jnp.linalg.qr(x, mode="raw")
    return packed.mT, taus


def _geqp3(node: Node, x: Any, _free_columns: Any) -> tuple[Any, Any, Any]:
    order = lax.linalg.qr(x, pivoting=True, full_matrices=False)[2]
    packed, taus = _geqrf(jnp.take_along_axis(x, order[..., None, :], axis=-1))
    return packed, order + 1, taus


def _svd(node: Node, x: Any) -> Any:
    keywords = asdict(node.attrs)
    keywords["algorithm"] = node.attrs.algorithm and lax.linalg.SvdAlgorithm[node.attrs.algorithm]
    result = lax.linalg.svd(x, **keywords)
    return (result[1], result[0], result[2]) if node.attrs.compute_uv else result


def _library(node: Node, *inputs: Any) -> Any:
    keywords = {key: value.numpy if isinstance(value, DType) else value for key, value in node.attrs.keywords}
    count = len(inputs) - len(node.attrs.input_keywords)
    keywords |= dict(zip(node.attrs.input_keywords, inputs[count:]))
    return jax.tree.leaves(pkgutil.resolve_name(node.attrs.path)(*inputs[:count], **keywords))


def _on_host(action: Callable[..., None], *inputs: Any) -> None:
    if any(isinstance(x, jax.core.Tracer) for x in (*inputs, jnp.zeros(()) + 0)):
        jax.debug.callback(action, *inputs, ordered=True)
    else:
        action(*inputs)


def _check(node: Node, failed: Any, index: Any, *values: Any) -> Any:
    def check(failed: Any, index: Any) -> None:
        if failed:
            raise ProgramError(node.attrs.messages[int(index)])

    _on_host(check, failed, index)
    return values


def _print(node: Node, *inputs: Any) -> Any:
    def show(*arrays: Any) -> None:
        shown = [f"{{{spec}}}".format(np.asarray(array)) for spec, array in zip(node.attrs.formats, arrays)]
        print("".join(text + value for text, value in zip(node.attrs.texts, [*shown, ""])))

    _on_host(show, *inputs)
    return ()


def _refuse(node: Node, *inputs: Any) -> Any:
    raise UnsupportedError(f"cannot evaluate {node.attrs.what}")


def _random_block(node: Node, state: Any) -> Any:
    return lax.rng_bit_generator(state, node.attrs.shape, node.attrs.dtype, lax.RandomAlgorithm[node.attrs.algorithm])


_ELEMENTWISE: dict[str, Callable[..., Any]] = {
    **{name: getattr(lax, name) for name, kind in OPS.items() if kind.elementwise and hasattr(lax, name)},
    **{name: getattr(lax, f"bitwise_{name}") for name in ("not", "and", "or", "xor")},
    "round_even": lambda x: lax.round(x, lax.RoundingMethod.TO_NEAREST_EVEN),
    "log2": jnp.log2,
    "fma": getattr(lax, "fma", lambda x, y, z: x * y + z),
    "where": lax.select,
    "threefry2x32": threefry2x32_p.bind,
}

RULES: dict[str, Rule] = {
    **{name: _elementwise(function) for name, function in _ELEMENTWISE.items()},
    "convert": lambda node, x: lax.convert_element_type(jnp.asarray(x), node.dtype),
    "integer_pow": lambda node, x: lax.integer_pow(x, node.attrs.exponent),
    "reduce_precision": _keywords(lax.reduce_precision),
    "rng_bit_generator": _random_block,
    "reshape": lambda node, x: lax.reshape(x, node.shape),
    "broadcast": lambda node, x: _broadcast(x, node.shape),
    "bitcast": lambda node, x: lax.bitcast_convert_type(x, node.dtype),
    "eye": lambda node: jnp.eye(node.shape[0], node.shape[1], dtype=node.dtype),
    "iota": lambda node: lax.iota(node.dtype, node.shape[0]),
    "empty": _empty,
    "dimension": lambda node: jnp.asarray(node.attrs.size).astype(node.dtype),
    "key_data": lambda node, key: jax.random.key_data(key),
    "wrap_key": lambda node, data: jax.random.wrap_key_data(data, impl=node.dtypes[0].name),
    "transpose": lambda node, x: lax.transpose(x, node.attrs.axes),
    "rev": lambda node, x: lax.rev(x, node.attrs.axes),
    "concatenate": lambda node, *parts: lax.concatenate(parts, node.attrs.axis),
    "stack": lambda node, *parts: jnp.stack(parts, node.attrs.axis),
    "slice": lambda node, x: lax.slice(x, node.attrs.starts, node.attrs.stops, node.attrs.strides),
    "pad": lambda node, x, fill: lax.pad(x, fill, list(zip(node.attrs.low, node.attrs.high, node.attrs.interior))),
    "dynamic_slice": _dynamic_slice,
    "update_slice": _update_slice,
    "take": _take,
    "put": _put,
    "gather": _gather,
    "scatter": _scatter,
    **{name: _keywords(getattr(lax, name)) for name in OPS if name.startswith("reduce_") and OPS[name].attrs is a.Axes},
    "argmax": lambda node, x: lax.argmax(x, node.attrs.axis, node.dtype),
    "argmin": lambda node, x: lax.argmin(x, node.attrs.axis, node.dtype),
    "reduce": lambda node, *inputs: lax.reduce(*_fold(node, inputs), node.attrs.axes),
    "reduce_window": lambda node, *inputs: _reduce_window(node.attrs, *_fold(node, inputs)),
    "window_sum": lambda node, x: _reduce_window(node.attrs, x, np.zeros((), x.dtype), lax.add),
    "window_max": lambda node, x: _window_extreme(node.attrs, True, x),
    "window_min": lambda node, x: _window_extreme(node.attrs, False, x),
    "select_and_scatter_add": lambda node, source, x: jax.vjp(_chosen(node), x)[1](source),
    "select_and_gather_add": lambda node, tangents, x: jax.jvp(_chosen(node), (x,), (tangents,))[1],
    **{name: _keywords(getattr(lax, name)) for name in OPS if OPS[name].attrs is a.Cumulative},
    "sort": lambda node, *inputs: lax.sort(inputs, node.attrs.axis, node.attrs.is_stable, node.attrs.num_keys),
    "top_k": _keywords(lax.top_k),
    "dot": _dot,
    "conv": _conv,
    "fft": lambda node, x: lax.fft(x, lax.FftType[node.attrs.kind.upper()], node.attrs.lengths),
    **{
        name: _keywords(getattr(lax.linalg, name))
        for name in """lu hessenberg householder_product cholesky_update triangular_solve tridiagonal_solve ormqr qr
        tridiagonal eig schur""".split()
    },
    "cholesky": _keywords(lax.linalg.cholesky, symmetrize_input=False),
    "eigh": _keywords(lax.linalg.eigh, symmetrize_input=False),
    "geqrf": _keywords(_geqrf),
    "geqp3": _geqp3,
    "svd": _svd,
    "lu_pivots_to_permutation": lambda node, pivots: lax.linalg.lu_pivots_to_permutation(pivots, node.attrs.size),
    "library": _library,
    "unsigned_zeros": lambda node, x: x,
    "optimization_barrier": lambda node, *inputs: lax.optimization_barrier(inputs),
    "check": _check,
    "guard": _check,
    "print": _print,
    "unsupported": _refuse,
    "unsupported_effect": _refuse,
}
