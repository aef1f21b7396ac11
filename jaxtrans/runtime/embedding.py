"""`Program.as_jax`: a compiled program as a JAX primitive, whose derivatives are compiled programs too.

JAX's transformations only describe the programs that they need. One is transpiled and built when it is lowered, so
`jax.grad` builds the backward pass, and never the forward derivative that JAX transposes on the way there.
"""

import functools
import threading
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeAlias

import jax
import jax.extend.core as jax_core
import jax.numpy as jnp
from jax.interpreters import ad, batching, mlir

from jaxtrans.driver.pipeline import Emitted, emit, transform
from jaxtrans.errors import UnsupportedError
from jaxtrans.frontend.tracing import trace
from jaxtrans.ir import Module, sizes
from jaxtrans.runtime.leaves import is_key, typed
from jaxtrans.runtime.outlines import lacks_original

FlatFunction: TypeAlias = Callable[..., Sequence[Any]]
Positions: TypeAlias = tuple[int, ...]


class _Axis(NamedTuple):
    """What one `vmap` adds: a leading axis on all results, and on the operands that are `mapped`."""

    size: int
    mapped: tuple[bool, ...]


class _Compiled:
    """A flat function that is built on demand: the user's program, or a derivative of it."""

    def __init__(
        self,
        origin: Emitted,
        name: str,
        function: FlatFunction,
        types: tuple[Sequence[Any], Sequence[Any]],
        built: FlatFunction | None = None,
    ) -> None:
        """`types` has JAX's types of the arguments and of the results. Their shapes may be symbolic."""
        self.origin, self._name, self._function, self._built = origin, name, function, built
        self.arguments, self._results = types
        self.inexact_results = tuple(k for k, type_ in enumerate(self._results) if _is_inexact(type_))
        self.tangent_of: tuple[_Compiled, Positions] | None = None
        self.tangent = functools.cache(self._tangent)
        self.cotangent = functools.cache(self._cotangent)
        self._lock = threading.Lock()

    def __repr__(self) -> str:
        return self._name

    def built(self) -> FlatFunction:
        with self._lock:
            if self._built is None:
                backend = type(self.origin.backend)(self.origin.backend.options)
                traced = trace(self._function, self.arguments, name=self._name)
                stabilize, widen = self.origin.program.is_stabilized, self.origin.program.widening or False
                emitted = emit(transform(traced, backend, stabilize=stabilize, widen=widen), backend)
                self._built = backend.as_jax(emitted.lowered, emitted.load())
            return self._built

    def _tangent(self, moving: Positions) -> "_Compiled":
        """(*arguments, *tangents of the moving ones) -> the tangents of the inexact results."""

        if self.origin.lowered.is_outline:
            lacks_original()

        def function(*arrays: Any) -> Any:
            restricted, point, tangents = self._restricted(moving, arrays)
            return jax.jvp(restricted, point, tangents)[1]

        tangent = self._derived("jvp", function, _picked(self.arguments, moving), self._inexact_types)
        tangent.tangent_of = (self, moving)
        return tangent

    def _cotangent(self, moving: Positions) -> "_Compiled":
        """(*arguments, *cotangents of the inexact results) -> the cotangents of the moving arguments."""

        if self.origin.lowered.is_outline:
            lacks_original()

        def function(*arrays: Any) -> Any:
            restricted, point, cotangents = self._restricted(moving, arrays)
            return jax.vjp(restricted, *point)[1](cotangents)

        return self._derived("vjp", function, self._inexact_types, _picked(self.arguments, moving))

    @property
    def _inexact_types(self) -> list[Any]:
        return _picked(self._results, self.inexact_results)

    def _derived(self, kind: str, function: FlatFunction, added: list[Any], results: list[Any]) -> "_Compiled":
        if self.origin.program.has_user_passes:
            raise UnsupportedError("JAX cannot differentiate a program made with passes; transpile the derivative")
        return _Compiled(self.origin, f"{kind}_{self._name}", function, ([*self.arguments, *added], results))

    def _restricted(self, moving: Positions, arrays: Sequence[Any]) -> tuple[FlatFunction, list[Any], list[Any]]:
        """The inexact results as a function of the moving arguments; those arguments; and the rest of `arrays`."""
        count = len(self.arguments)

        def restricted(*moved: Any) -> list[Any]:
            arguments = dict(enumerate(arrays[:count])) | dict(zip(moving, moved))
            return _picked(self._function(*arguments.values()), self.inexact_results)

        return restricted, _picked(arrays, moving), list(arrays[count:])


def differentiable(emitted: Emitted, built: FlatFunction) -> FlatFunction:
    """`built`, which the backend's `as_jax` gave, with derivatives of every order. Keys are their data."""
    jaxpr = emitted.program.trace.jaxpr
    dtypes = [type_.dtype for type_ in emitted.program.argument_types]

    def original(*arrays: Any) -> list[Any]:
        results = jax_core.jaxpr_as_fun(jaxpr)(*map(typed, arrays, dtypes))
        return [jax.random.key_data(result) if is_key(result) else result for result in results]

    body = emitted.lowered.main.body
    if any(value.dtype.kind == "float0" for value in (*body.params, *body.results)):
        raise UnsupportedError("as_jax() takes no float0 arguments or results, which are the gradients of integers")
    if emitted.lowered.is_outline:
        # Its derivatives are refused, so only the dtypes of its results matter.
        types = (list[Any](), [jax.ShapeDtypeStruct((), value.dtype.numpy) for value in body.results])
    else:
        types = (list(map(_stored_type, jaxpr.in_avals)), list(map(_stored_type, jaxpr.out_avals)))
    program = _Compiled(emitted, emitted.name, original, types, built)

    def function(*arrays: Any) -> Any:
        results = _result_types(emitted.lowered, arrays)
        return _call.bind(*_varying_alike(arrays), program=program, axes=(), results=results)

    return function


def _varying_alike(arrays: Sequence[Any]) -> list[Any]:
    """Inside `shard_map`, a cast tells JAX to sum the gradient of an argument that all devices share."""
    varying = [jax.typeof(array).manual_axis_type.varying for array in arrays]
    missing = [tuple(frozenset().union(*varying) - axes) for axes in varying]
    return [jax.lax.pcast(array, axes, to="varying") if axes else array for array, axes in zip(arrays, missing)]


def _stored_type(aval: Any) -> Any:
    type_ = jax.ShapeDtypeStruct(aval.shape, aval.dtype)
    return jax.eval_shape(jax.random.key_data, type_) if jnp.issubdtype(aval.dtype, jax.dtypes.prng_key) else type_


def _result_types(module: Module, arrays: Sequence[Any]) -> tuple[Any, ...]:
    body = module.main.body
    known = sizes.solve([value.type for value in body.params], [array.shape for array in arrays])
    return tuple(
        jax.core.ShapedArray(tuple(sizes.concrete(dim, known) for dim in value.shape), value.dtype.numpy)
        for value in body.results
    )


def _is_inexact(type_: Any) -> bool:
    return bool(jnp.issubdtype(type_.dtype, jnp.inexact))


def _picked(items: Sequence[Any], positions: Sequence[int]) -> list[Any]:
    return [items[position] for position in positions]


def _batched_types(*operands: Any, program: _Compiled, axes: tuple[_Axis, ...], results: tuple[Any, ...]) -> list[Any]:
    """The results vary over the same mesh axes as the operands."""
    like = operands[0] if operands else jax.typeof(0)
    whole, batch = like.sharding.update(spec=jax.sharding.PartitionSpec()), [axis.size for axis in axes]
    return [like.update(shape=(*batch, *x.shape), dtype=x.dtype, weak_type=False, sharding=whole) for x in results]


@functools.lru_cache(maxsize=256)
def _jitted(**parameters: Any) -> Any:
    return jax.jit(functools.partial(_call.bind, **parameters))


def _run(*arrays: Any, **parameters: Any) -> Any:
    with jax.disable_jit(False), jax.enable_x64(parameters["program"].origin.program.trace.settings.x64):
        return _jitted(**parameters)(*arrays)


def _lower(context: Any, *operands: Any, program: _Compiled, axes: tuple[_Axis, ...], results: Any) -> Any:
    with program.origin.program.trace.settings.applied():
        with jax.core.eval_context():
            function = program.built()
        context.module_context.add_keepalive(function)
        for axis in reversed(axes):
            function = jax.vmap(function, tuple(0 if mapped else None for mapped in axis.mapped), axis_size=axis.size)
        return mlir.lower_fun(function, multiple_results=True)(context, *operands)


def _batch(arrays: Sequence[Any], places: Sequence[int | None], *, axes: tuple[_Axis, ...], **parameters: Any) -> Any:
    size = next(array.shape[place] for array, place in zip(arrays, places) if place is not None)
    moved = [array if place is None else jnp.moveaxis(array, place, 0) for array, place in zip(arrays, places)]
    axis = _Axis(size, tuple(place is not None for place in places))
    results = _call.bind(*moved, axes=(axis, *axes), **parameters)
    return results, [0] * len(results)


def _jvp(
    arrays: Sequence[Any], tangents: Sequence[Any], *, program: _Compiled, axes: tuple[_Axis, ...], results: Any
) -> Any:
    values = _call.bind(*arrays, program=program, axes=axes, results=results)
    moving = tuple(k for k, tangent in enumerate(tangents) if type(tangent) is not ad.Zero and _is_inexact(tangent))
    moved = {}
    if moving and program.inexact_results:
        found = _call.bind(
            *arrays,
            *_picked(tangents, moving),
            program=program.tangent(moving),
            axes=tuple(_Axis(size, (*mapped, *_picked(mapped, moving))) for size, mapped in axes),
            results=tuple(_picked(results, program.inexact_results)),
        )
        moved = dict(zip(program.inexact_results, found))
    return values, [moved.get(k, ad.Zero(jax.typeof(value).to_tangent_aval())) for k, value in enumerate(values)]


def _transpose(
    cotangents: Sequence[Any], *operands: Any, program: _Compiled, axes: tuple[_Axis, ...], results: Any
) -> list[Any]:
    linear = tuple(k for k, operand in enumerate(operands) if ad.is_undefined_primal(operand))
    seeds = [ad.instantiate_zeros(cotangent) for cotangent in _picked(cotangents, program.inexact_results)]
    moving = linear
    if program.tangent_of and min(linear) >= len(program.tangent_of[0].arguments):
        # The transposed forward derivative is the backward one. A custom_vjp has only the latter.
        program, all_moving = program.tangent_of
        moving = tuple(all_moving[k - len(program.arguments)] for k in linear)
    count = len(program.arguments)
    point = [ad.instantiate_zeros(ad.Zero(x.aval)) if ad.is_undefined_primal(x) else x for x in operands[:count]]
    types = [operands[k].aval for k in linear]
    depths = [sum(axis.mapped[k] for axis in axes) for k in linear]
    found = _call.bind(
        *point,
        *seeds,
        program=program.cotangent(moving),
        axes=tuple(_Axis(size, (*mapped[:count], *[True] * len(seeds))) for size, mapped in axes),
        results=tuple(jax.core.ShapedArray(type_.shape[depth:], type_.dtype) for type_, depth in zip(types, depths)),
    )
    shared = [tuple(index for index, axis in enumerate(axes) if not axis.mapped[k]) for k in linear]
    totals = {k: jax.lax.reduce_sum(x, over) if over else x for k, x, over in zip(linear, found, shared)}
    return [totals.get(k) for k in range(len(operands))]


_call = jax_core.Primitive("jaxtrans")
_call.multiple_results = True
_call.def_impl(_run)
_call.def_abstract_eval(_batched_types)
mlir.register_lowering(_call, _lower, platform="cpu")
batching.primitive_batchers[_call] = _batch
ad.primitive_jvps[_call] = _jvp
ad.primitive_transposes[_call] = _transpose
