"""A hash of all that a jaxpr computes, which is the same in every process."""

import dataclasses
import enum
import hashlib
import types
from collections.abc import Mapping
from typing import Any

import jax
import numpy as np
from jax.extend.core import Literal

from jaxtrans.frontend import foreign, version
from jaxtrans.frontend.marks import Mark, recomputed_for_mending
from jaxtrans.frontend.rules.effects import error_messages, is_error_check
from jaxtrans.frontend.rules.primitives import RULES

_PLAIN = (type(None), bool, int, float, complex, str, bytes, range, slice, enum.Enum, np.generic, np.dtype)

# For primitives whose other parameters are Python functions that only a transformation calls.
_MEANINGFUL_PARAMETERS = {
    "custom_jvp_call": ("call_jaxpr",),
    "custom_vjp_call": ("call_jaxpr",),
    "remat2": ("jaxpr", "prevent_cse", "differentiated"),
    "reduce": ("jaxpr", "dimensions"),
}


class _OpaqueError(Exception):
    """A value whose contents cannot be seen."""


def fingerprint(jaxpr: version.Jaxpr) -> str | None:
    """It covers the equations, constants and types, but neither names nor derivative rules.

    None if an equation has a parameter whose meaning cannot be told, such as a function of the user's.
    """
    try:
        return _Hasher().of_jaxpr(jaxpr)
    except _OpaqueError:
        return None


class _Hasher:
    def __init__(self) -> None:
        # By identity. Each entry holds its object, so that no other takes its place.
        self._jaxprs: dict[int, tuple[object, str]] = {}
        self._types: dict[Any, str] = {}

    def of_jaxpr(self, jaxpr: version.Jaxpr) -> str:
        if id(jaxpr) not in self._jaxprs:
            text = repr([self._body(version.opened(jaxpr)), *map(_array, getattr(jaxpr, "consts", ()))])
            self._jaxprs[id(jaxpr)] = jaxpr, hashlib.sha256(text.encode()).hexdigest()
        return self._jaxprs[id(jaxpr)][1]

    def _body(self, jaxpr: Any) -> list[object]:
        numbers: dict[Any, int] = {}

        def define(variable: Any) -> str:
            numbers[variable] = len(numbers)
            return self._type(variable.aval)

        def read(atom: Any) -> object:
            return (self._type(atom.aval), _array(atom.val)) if isinstance(atom, Literal) else numbers[atom]

        lines: list[object] = [list(map(define, jaxpr.constvars)), list(map(define, jaxpr.invars))]
        for eqn in jaxpr.eqns:
            inputs = list(map(read, eqn.invars))
            lines.append((eqn.primitive.name, self._meaning(eqn), inputs, list(map(define, eqn.outvars))))
        return [*lines, list(map(read, jaxpr.outvars))]

    def _type(self, aval: Any) -> str:
        if aval not in self._types:
            self._types[aval] = repr(aval)
        return self._types[aval]

    def _meaning(self, eqn: version.Equation) -> object:
        name = eqn.primitive.name
        with version.context_of(eqn):
            if name not in RULES or foreign.is_registered(name):
                return self._definition(eqn)
            partitionable = jax.threefry_partitionable.value
        if is_error_check(eqn):
            passing, failing = eqn.params["branches"]
            return self.of_jaxpr(passing), repr(error_messages(failing))
        keys = _MEANINGFUL_PARAMETERS.get(name) or sorted(eqn.params)
        return partitionable, [(key, self._value(eqn.params[key])) for key in keys]

    def _definition(self, eqn: version.Equation) -> str:
        """What another library's primitive means is in that library's code, and shows only when it is traced."""
        definition = foreign.traced_definition(eqn)
        if definition is None:
            raise _OpaqueError
        return self.of_jaxpr(definition)

    def _value(self, value: Any) -> object:
        if isinstance(value, Mark):
            return str(value), value.request.stabilize
        if isinstance(value, _PLAIN):
            return repr(value)
        if version.is_jaxpr(value):
            return self.of_jaxpr(value)
        if isinstance(value, np.ndarray | jax.Array):
            return _array(value)
        if isinstance(value, tuple | list):
            return [self._value(item) for item in value]
        if isinstance(value, set | frozenset):
            return sorted(repr(self._value(item)) for item in value)
        if isinstance(value, Mapping):
            return [self._value(item) for item in value.items()]
        return self._library_object(value)

    def _library_object(self, value: Any) -> object:
        """JAX's own shardings, dtypes and functions mean what they are called, in one version of JAX."""
        if value is recomputed_for_mending:
            return value.__name__
        is_named = isinstance(value, type | types.FunctionType)
        if (value if is_named else type(value)).__module__.partition(".")[0] not in ("jax", "jaxlib", "numpy"):
            raise _OpaqueError
        if is_named and "<" not in value.__qualname__:
            return value.__module__, value.__qualname__
        if callable(value) and not isinstance(value, jax.sharding.Mesh):
            raise _OpaqueError
        if dataclasses.is_dataclass(value):
            return [self._value(getattr(value, field.name)) for field in dataclasses.fields(value)]
        if " at 0x" in repr(value):
            raise _OpaqueError
        return repr(value)


def _array(value: Any) -> str:
    is_key = isinstance(value, jax.Array) and jax.numpy.issubdtype(value.dtype, jax.dtypes.prng_key)
    array = np.asarray(jax.random.key_data(value) if is_key else value, order="C")
    contents = array.reshape(-1).view(np.uint8).data if array.nbytes else b""
    return f"{array.dtype.name}{array.shape}{hashlib.sha256(contents).hexdigest()}"
