"""`jaxtrans.jit`: a program for each set of types that a function is called with."""

import contextlib
import functools
import inspect
import operator
import sys
import threading
import types
from collections import OrderedDict
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from typing import Any

import jax
import numpy as np

from jaxtrans.backend import CallContext
from jaxtrans.driver.pipeline import emit, transform
from jaxtrans.driver.registry import backend_class
from jaxtrans.errors import ArgumentError, TranspileError
from jaxtrans.frontend.arguments import positional_parameters, signature_of
from jaxtrans.frontend.settings import meaningful_settings
from jaxtrans.frontend.tracing import trace
from jaxtrans.program import Program
from jaxtrans.progress import stage
from jaxtrans.runtime.calling import Caller, declined

_MOST_PROGRAMS = 128
_SETTINGS = meaningful_settings()
_RANDOM_OPS = ("threefry2x32", "rng_bit_generator", "key_data", "wrap_key")
_values_of = operator.attrgetter("value")


def jit(
    f: Callable[..., Any] | None = None,
    /,
    *,
    target: str = "cpp",
    static_argnums: int | Iterable[int] = (),
    static_argnames: str | Iterable[str] = (),
    stabilize: bool = False,
    options: Mapping[str, object] | None = None,
) -> Any:
    """Like `jax.jit`, but a call runs source that is emitted for `target`, once for each new set of types.

    The keywords are those of `transpile`. Without `f`, it gives a decorator.
    """
    backend_class(target)(options)
    numbers = (static_argnums,) if isinstance(static_argnums, int) else tuple(static_argnums or ())
    names = (static_argnames,) if isinstance(static_argnames, str) else tuple(static_argnames or ())

    def decorate(f: Callable[..., Any]) -> _Jitted:
        return _Jitted(f, target, numbers, names, stabilize, options)

    return decorate if f is None else decorate(f)


def _numpy_type(leaf: Any) -> Any:
    return leaf.shape, leaf.dtype, False


def _jax_type(leaf: Any) -> Any:
    aval = leaf.aval
    return aval.shape, aval.dtype, aval.weak_type


def _choose_reader(kind: type) -> Callable[[Any], Any]:
    """What gives the type of a leaf of this class: an array's shape, dtype and weakness, or else just the class."""
    if issubclass(kind, np.ndarray | np.generic):
        return _numpy_type
    if issubclass(kind, (jax.Array, jax.core.Tracer)):
        return _jax_type
    is_array_like = hasattr(kind, "__array__") or hasattr(kind, "__jax_array__")
    return (lambda leaf: _jax_type(jax.numpy.asarray(leaf))) if is_array_like else type


_reader: Callable[[Any], Callable[[Any], Any]] = functools.lru_cache(maxsize=1024)(_choose_reader)


def _static_key(value: Any) -> tuple[Any, ...]:
    """Stricter than the value itself, for which 1, 1.0 and True are the same, and so are 0.0 and -0.0."""
    if type(value) is tuple:
        return tuple(map(_static_key, value))
    return type(value), repr(value) if isinstance(value, float | complex) else value


def _example(leaf: Any) -> Any:
    """Its type alone, so that the cache keeps no array and no tracer alive."""
    if isinstance(found := _reader(type(leaf))(leaf), type):
        return leaf
    shape, dtype, is_weak = found
    dtype = jax.dtypes.canonicalize_dtype(dtype, allow_extended_dtype=True)
    return jax.ShapeDtypeStruct(shape, dtype, weak_type=is_weak)


class _Specialization:
    """The program for one set of types."""

    def __init__(self, owner: "_Jitted", args: Sequence[Any], kwargs: Mapping[str, Any]) -> None:
        backend = backend_class(owner.target)(owner.options)
        numbers = owner.static_positions(len(args))
        names = [name for name in kwargs if name in owner.static_names]
        examples = [x if k in numbers else jax.tree.map(_example, x) for k, x in enumerate(args)]
        keywords = {name: x if name in names else jax.tree.map(_example, x) for name, x in kwargs.items()}
        # The call may come from inside jit or grad, whose trace must not take in this work.
        with jax.core.eval_context(), stage("Translating"):
            traced = trace(owner.__wrapped__, examples, keywords, numbers, names)
            with traced.settings.applied():
                emitted = emit(transform(traced, backend, stabilize=owner.stabilize), backend)
        with jax.core.eval_context(), stage(f"Building {emitted.name}"):
            loaded = emitted.load()
        self._emitted, self._takes_tracers = emitted, backend.traces_jax
        self._caller = Caller(emitted, jax.jit(loaded) if backend.traces_jax else loaded)
        # Each leaf that is not of a static argument, as its number: the traced ones, and the static ones.
        dynamic = owner.dynamic_part(args, kwargs)
        leaves, structure = jax.tree.flatten(dynamic)
        numbered_args, numbered_kwargs = jax.tree.unflatten(structure, range(len(leaves)))
        self._traced, self.static_leaves = list[int](), list[int]()
        for index, (place, layout) in enumerate(zip(traced.arguments.places, traced.arguments.layouts)):
            own = jax.tree.leaves(numbered_args[index] if index < len(args) else numbered_kwargs.get(place.keyword))
            for k, number in enumerate(own):
                if k in layout.statics:
                    _require_constant(*layout.statics[k])
                (self.static_leaves if k in layout.statics else self._traced).append(number)
        self._takes_all = self._traced == list(range(len(leaves)))
        self.shortcut = self._shortcut(owner.dispatch, is_flat=not self._caller.is_transparent or bool(kwargs))

    def _shortcut(self, fallback: Callable[..., Any], is_flat: bool) -> Callable[..., Any]:
        emitted, trace = self._emitted, self._emitted.program.trace
        is_random = any(op.name in _RANDOM_OPS for op in emitted.program.module.walk())
        watched: list[Any] = [jax.enable_x64, *[jax.threefry_partitionable, jax.default_prng_impl] * is_random]
        python_types = [jax.dtypes.canonicalize_dtype(kind) for kind in (int, float)]
        if any(aval.weak_type and aval.dtype not in python_types for aval in trace.jaxpr.in_avals):
            return fallback
        weak_types = [bool(aval.weak_type) for aval in trace.jaxpr.in_avals]
        context = CallContext(is_flat, weak_types, [(setting, setting.value) for setting in watched])
        entry = emitted.backend.accelerate_in(context, self._caller.loaded, declined if is_flat else fallback)
        if entry is declined:
            return fallback
        return functools.partial(self._caller.call_through, entry, fallback) if is_flat else entry

    @functools.cached_property
    def _as_jax(self) -> Callable[..., Any]:
        with jax.core.eval_context():
            return Program(self._emitted).as_jax()

    def call(self, leaves: list[Any], has_tracers: bool, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        if has_tracers and not self._takes_tracers:
            return self._as_jax(*args, **kwargs)
        return self._caller.call_flat(leaves if self._takes_all else [leaves[k] for k in self._traced])


def _compares_by_identity(value: Any) -> bool:
    kind: Any = type(value)
    return kind is not object and kind.__hash__ in (None, object.__hash__)


def _require_constant(label: str, value: Any) -> None:
    """An object that is equal only to itself may change after it has been traced."""
    is_function = (
        inspect.isroutine(value) or isinstance(value, type | functools.partial) or hasattr(value, "__wrapped__")
    )
    if not is_function and _compares_by_identity(value):
        raise ArgumentError(
            f"{label} is of type {type(value).__name__}, which is neither an array nor a pytree. "
            "If it never changes, name its argument in static_argnums or static_argnames"
        )


class _Jitted:
    """What `jit` returns."""

    # As a slot, `__call__` can be the latest program's compiled entry, which hands any other call to `dispatch`.
    __slots__ = ("__call__", "__dict__", "__weakref__")
    __call__: Callable[..., Any]
    __wrapped__: Callable[..., Any]

    def __init__(
        self,
        f: Callable[..., Any],
        target: str,
        numbers: tuple[int, ...],
        names: tuple[str, ...],
        stabilize: bool,
        options: Mapping[str, object] | None,
    ) -> None:
        if not callable(f):
            raise TranspileError(f"expected a function, not a value of type {type(f).__name__}")
        functools.update_wrapper(self, f, updated=())
        self.target, self.stabilize, self.options = target, stabilize, options
        self._given = numbers, names
        # As in JAX, a static parameter is so whether it is given by position or by keyword.
        signature = signature_of(f)
        positional = [parameter.name for parameter in positional_parameters(signature)]
        parameters = signature.parameters if signature else {}
        takes_any = not signature or any(each.kind is each.VAR_KEYWORD for each in parameters.values())
        if unknown := [name for name in names if name not in parameters and not takes_any]:
            raise TranspileError(f"static_argnames has {unknown[0]!r}, which is not an argument of the function")
        self._numbers = {*numbers, *(k for k, name in enumerate(positional) if name in names)}
        self.static_names = {*names, *(name for k, name in enumerate(positional) if k in numbers)}
        self._programs = OrderedDict[tuple[Any, ...], _Specialization]()
        # By a call's types: which of its leaves were static in the latest program for them.
        self._static_leaves: dict[Hashable, Sequence[int]] = {}
        self._lock = threading.RLock()
        self.__call__ = self.dispatch

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        return self if instance is None else types.MethodType(self, instance)

    def __reduce__(self) -> Any:
        """A decorated function is pickled by its name, as the original would have been."""
        with contextlib.suppress(AttributeError, KeyError):
            if operator.attrgetter(name := vars(self)["__qualname__"])(sys.modules[self.__module__]) is self:
                return name
        return _Jitted, (self.__wrapped__, self.target, *self._given, self.stabilize, self.options)

    def __repr__(self) -> str:
        return f"<jaxtrans.jit of {self.__wrapped__!r}>"

    def static_positions(self, count: int) -> list[int]:
        return [k for k in range(count) if k in self._numbers or k - count in self._numbers]

    def dynamic_part(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> tuple[Sequence[Any], Mapping[str, Any]]:
        """The call with None for its static arguments."""
        if not self._numbers and not self.static_names:
            return args, kwargs
        static = self.static_positions(len(args))
        dynamic = [None if k in static else x for k, x in enumerate(args)]
        return dynamic, {name: None if name in self.static_names else x for name, x in kwargs.items()}

    def dispatch(self, /, *args: Any, **kwargs: Any) -> Any:
        """Finds or makes the program for this call, and runs it."""
        dynamic = self.dynamic_part(args, kwargs)
        leaves, structure = jax.tree_util.tree_flatten(dynamic)
        keys = [_reader(type(leaf))(leaf) for leaf in leaves]
        if dynamic[0] is not args:
            keys += [_static_key(args[k]) for k in self.static_positions(len(args))]
            keys += [_static_key(kwargs[name]) for name in sorted(self.static_names.intersection(kwargs))]
        key = structure, *keys, *map(_values_of, _SETTINGS)
        try:
            program = self._find(key, leaves)
        except TypeError as error:
            raise ArgumentError(f"a static argument must be hashable: {error}") from None
        program = program or self._add(key, leaves, args, kwargs)
        self.__call__ = program.shortcut
        return program.call(leaves, any(isinstance(leaf, jax.core.Tracer) for leaf in leaves), args, kwargs)

    def _find(self, key: Hashable, leaves: list[Any]) -> _Specialization | None:
        full = key, *[(k, _static_key(leaves[k])) for k in self._static_leaves.get(key, ())]
        try:
            self._programs.move_to_end(full)
            return self._programs[full]
        except KeyError:
            return None

    def _add(self, key: Hashable, leaves: list[Any], args: Sequence[Any], kwargs: Mapping[str, Any]) -> _Specialization:
        with self._lock:
            if program := self._find(key, leaves):
                return program
            program = _Specialization(self, args, kwargs)
            self._programs[key, *[(k, _static_key(leaves[k])) for k in program.static_leaves]] = program
            if len(self._programs) > _MOST_PROGRAMS:
                self._programs.popitem(last=False)
            self._static_leaves = {full[0]: each.static_leaves for full, each in self._programs.copy().items()}
            self._static_leaves[key] = program.static_leaves
            return program
