"""Converts types and dimensions between JAX and the IR."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import numpy as np

from jaxtrans.errors import UnsupportedError
from jaxtrans.frontend import version
from jaxtrans.ir import Dim, DType, Shape, Type, dims, dtype_of
from jaxtrans.ir.types import key_dtype


class _NotCoveredError(Exception):
    pass


def dim_of(size: Any) -> Dim:
    """One of JAX's dimensions, which may be symbolic."""
    return (
        int(size)
        if isinstance(size, int | np.integer) or not jax.export.is_symbolic_dim(size)
        else dims.parse(str(size))
    )


def shape_of(sizes: Sequence[Any]) -> Shape:
    """Several dimensions."""
    return tuple(map(dim_of, sizes))


def ints_of(numbers: Sequence[Any]) -> tuple[int, ...]:
    """Axes or strides, which JAX may give as NumPy integers."""
    return tuple(map(int, numbers))


def element_type(dtype: Any) -> DType:
    """One of JAX's dtypes."""
    if isinstance(dtype, np.dtype):
        return dtype_of(dtype)
    if not jax.numpy.issubdtype(dtype, jax.dtypes.prng_key):
        raise UnsupportedError(f"arrays of dtype {dtype} cannot be translated")
    implementation = version.key_implementation(dtype)
    return key_dtype(implementation.name, tuple(implementation.key_shape))


def type_of(aval: Any) -> Type:
    """The type of one of JAX's abstract values. A token, which holds nothing, becomes an empty array."""
    if version.is_token(aval):
        return Type((0,), dtype_of(bool))
    if not hasattr(aval, "dtype"):
        raise UnsupportedError(f"values of type {aval} cannot be translated")
    return Type(shape_of(aval.shape), element_type(aval.dtype))


def trace(
    function: Callable[..., Any], types: Sequence[Type], keywords: Mapping[str, Any] | None = None, *, x64: bool = False
) -> version.Jaxpr | None:
    """The jaxpr of `function(*arrays, **keywords)`; None if it returns NotImplemented or needs fixed sizes."""
    scope = jax.export.SymbolicScope()

    def to_jax(item: Any) -> Any:
        if isinstance(item, dims.Symbolic):
            return jax.export.symbolic_shape(str(item), scope=scope)[0]
        if isinstance(item, DType):
            return version.key_dtype_named(item.name) if item.kind == "key" else item.numpy
        if dataclasses.is_dataclass(item) and not isinstance(item, type):
            return type(item)(*(to_jax(getattr(item, field.name)) for field in dataclasses.fields(item)))
        return tuple(map(to_jax, item)) if isinstance(item, tuple) else item

    def flat(*arrays: Any) -> Any:
        results = function(*arrays, **{key: to_jax(item) for key, item in (keywords or {}).items()})
        if results is NotImplemented:
            raise _NotCoveredError
        return results

    x64 = x64 or any(each.dtype.needs_x64 for each in types)
    with jax.enable_x64(x64), jax.disable_jit(False), jax.default_matmul_precision(None):
        try:
            return jax.make_jaxpr(flat)(*[jax.ShapeDtypeStruct(to_jax(t.shape), to_jax(t.dtype)) for t in types])
        except _NotCoveredError:
            return None
        except (jax.errors.InconclusiveDimensionOperation, TypeError, ValueError):
            if all(each.is_static for each in types):
                raise
            return None


def retrace(function: Callable[..., Any], avals: Sequence[Any]) -> version.Jaxpr:
    """The jaxpr of `function` on JAX's own abstract values, which keeps their weak types and symbolic scope."""
    x64 = jax.config.read("jax_enable_x64") or any(type_of(aval).dtype.needs_x64 for aval in avals)
    with jax.enable_x64(x64), jax.disable_jit(False):
        return jax.make_jaxpr(function)(*avals)
