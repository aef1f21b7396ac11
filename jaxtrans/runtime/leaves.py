"""Converts a call's arrays and scalars to the types that a program was made for."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from numpy.typing import NDArray

from jaxtrans.errors import ArgumentError
from jaxtrans.frontend.settings import x64_enabled
from jaxtrans.ir import DType, Type, dtype_of, sizes

# Setting NumPy's error state takes longer than the rest of a scalar call.
_NEVER_OVERFLOWS = 6e4
# A value converts to its own kind or a later one.
_KIND_ORDER = {"float0": 0, "bool": 0, "uint": 1, "int": 1, "float": 2, "complex": 3}


def is_key(leaf: Any) -> bool:
    """Whether `leaf` is an array of typed PRNG keys."""
    return isinstance(leaf, jax.Array) and jnp.issubdtype(leaf.dtype, jax.dtypes.prng_key)


def as_numpy(leaf: Any) -> NDArray[Any]:
    """A NumPy array; of its data, for a key."""
    return np.asarray(jax.random.key_data(leaf) if is_key(leaf) else leaf)


def typed(leaf: Any, dtype: DType) -> Any:
    """The keys whose data `leaf` is, if `dtype` is that of keys."""
    return jax.random.wrap_key_data(leaf, impl=dtype.name) if dtype.kind == "key" and not is_key(leaf) else leaf


class Converter:
    """Checks and converts the flat arguments of calls: for JAX code if `for_jax`, and else to NumPy arrays."""

    def __init__(
        self,
        types: Sequence[Type],
        labels: Sequence[str],
        constraints: Sequence[sizes.Constraint] = (),
        *,
        for_jax: bool,
    ) -> None:
        self._types, self._labels, self._constraints, self._for_jax = types, labels, constraints, for_jax
        self._dtypes = [None if type_.dtype.kind == "key" else type_.dtype.numpy for type_ in types]
        # The classes that have passed the full checks, which are slow, and from then on need only the right dtype.
        self._array_classes: set[type] = set()
        self._fitting_shapes: list[Any] | None = [t.shape for t in types] if all(t.is_static for t in types) else None

    def __call__(self, leaves: Sequence[Any]) -> list[Any]:
        arrays, shapes = list(leaves), []
        for index, (leaf, dtype) in enumerate(zip(leaves, self._dtypes)):
            kind = type(leaf)
            if kind is np.ndarray and leaf.dtype is dtype:
                shapes.append(leaf.shape)
            elif kind is float and dtype is not None and dtype.kind == "f" and abs(leaf) < _NEVER_OVERFLOWS:
                arrays[index] = np.array(leaf, dtype)
                shapes.append(())
            elif kind in self._array_classes and leaf.dtype is dtype:
                arrays[index] = leaf if self._for_jax else np.asarray(leaf)
                shapes.append(leaf.shape)
            elif dtype is None:
                keys = self._keys(leaf, index)
                shapes.append(keys.shape)
                arrays[index] = keys if self._for_jax else as_numpy(keys)
            else:
                array = arrays[index] = self._array(leaf, index)
                shapes.append(array.shape)
        if shapes != self._fitting_shapes:
            # Under jax.export, sizes are symbolic on both sides, and JAX checks them.
            if self._fitting_shapes is None and any(jax.export.is_symbolic_dim(n) for shape in shapes for n in shape):
                return arrays
            sizes.solve(self._types, shapes, self._labels, self._constraints)
            self._fitting_shapes = shapes
        return arrays

    def _array(self, leaf: Any, index: int) -> Any:
        wanted = self._types[index].dtype
        given = leaf if isinstance(leaf, np.generic) else self._array_like(leaf, index)
        if isinstance(given, np.generic) or not (self._for_jax and isinstance(given, jax.Array)):
            given = np.asarray(given)
        if given.dtype == wanted.numpy:
            if isinstance(leaf, jax.Array) or (isinstance(leaf, np.generic) and not self._for_jax):
                self._array_classes.add(type(leaf))
            return given
        try:
            kind = dtype_of(given.dtype).kind
        except TypeError:
            kind = None
        if type(leaf) is int and kind is None:
            kind = "int"
        if kind is None or _KIND_ORDER[kind] > _KIND_ORDER[wanted.kind] or "float0" in (kind, wanted.kind):
            raise self._error(index, f"has the dtype {given.dtype}")
        if isinstance(given, jax.core.Tracer):
            if wanted.is_inexact and wanted.name in ("float64", "complex128") and not x64_enabled():
                raise self._error(index, "was narrowed by a JAX transformation outside jax.enable_x64(True)")
            return given.astype(wanted.numpy)
        given = np.asarray(given)
        if wanted.is_integer and given.size:
            for extreme in (int(given.min()), int(given.max())):
                if not wanted.limits[0] <= extreme <= wanted.limits[1]:
                    raise self._error(index, f"holds {extreme}, which is out of range")
        with np.errstate(over="ignore"):
            return given.astype(wanted.numpy)

    def _array_like(self, leaf: Any, index: int) -> Any:
        if type(leaf) in (float, int, bool, complex, np.ndarray):
            return leaf
        if hasattr(type(leaf), "__jax_array__") and not isinstance(leaf, jax.Array):
            leaf = leaf.__jax_array__()
        self._require_usable(leaf, index)
        if is_key(leaf):
            raise self._error(index, "is a typed key (jax.random.key_data gives its data)")
        if isinstance(leaf, np.ma.MaskedArray):
            raise self._error(index, "is a masked array (.filled() gives a plain one)")
        if not isinstance(leaf, (jax.Array, int, float, complex)) and not hasattr(type(leaf), "__array__"):
            raise self._error(index, "is None" if leaf is None else f"is of type {type(leaf).__name__}")
        return leaf

    def _keys(self, leaf: Any, index: int) -> Any:
        dtype = self._types[index].dtype
        self._require_usable(leaf, index)
        if is_key(leaf):
            if (implementation := str(jax.random.key_impl(leaf))) != dtype.name:
                raise self._error(index, f"is a key of the generator {implementation}")
            return leaf
        is_data = isinstance(leaf, (np.ndarray, jax.Array)) and leaf.dtype == np.uint32
        if not is_data or leaf.shape[leaf.ndim - len(dtype.key_shape) :] != dtype.key_shape:
            raise self._error(index, "is neither a PRNG key nor the uint32 data of one")
        return typed(leaf, dtype)

    def _require_usable(self, leaf: Any, index: int) -> None:
        if not self._for_jax and isinstance(leaf, jax.core.Tracer):
            raise ArgumentError(
                f"{self._labels[index]} is a JAX tracer, and this target runs outside JAX. "
                "Under jit, grad or vmap, use the python target, or as_jax() of a cpp program"
            )

    def _error(self, index: int, problem: str) -> ArgumentError:
        return ArgumentError(f"{self._labels[index]} {problem}, but the program takes {self._types[index]}")
