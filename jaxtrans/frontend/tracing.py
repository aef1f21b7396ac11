"""Traces a callable, or takes a jaxpr, to a jaxpr over flat arrays and the structure around them."""

import contextlib
import inspect
import itertools
import keyword
import re
import warnings
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import jax
import jax.extend.core as jax_core
import numpy as np

from jaxtrans.errors import TranspileError
from jaxtrans.frontend import version
from jaxtrans.frontend.arguments import (
    Arguments,
    describe_arguments,
    plain_signature,
    positional_parameters,
    signature_of,
)
from jaxtrans.frontend.changes import LostChanges, call_with_changes, lost_changes
from jaxtrans.frontend.names.closures import ClosedOver
from jaxtrans.frontend.names.programs import Origin, function_name, origin_of, program_name
from jaxtrans.frontend.names.results import result_names
from jaxtrans.frontend.names.stacks import Owner, owner_of
from jaxtrans.frontend.pytrees import Layout, Scalars, describe, holds_tracer, is_from
from jaxtrans.frontend.settings import Settings, x64_enabled
from jaxtrans.frontend.user_errors import explain
from jaxtrans.ir import Signature, dims
from jaxtrans.ir.sizes import Constraint

_WIDE_DTYPES = ("float64", "complex128", "int64", "uint64")


@dataclass(frozen=True, eq=False)
class Trace:
    """A traced function."""

    name: str
    """A valid program name made from the one asked for, or else from the function's."""
    jaxpr: Any
    """A closed jaxpr from the arguments' arrays to the result's. None once the program has been pickled."""
    arguments: Arguments
    result: Layout
    flat_function: Callable[..., Sequence[Any]]
    """The original, taking and returning what the jaxpr does."""
    examples: tuple[Any, ...]
    """The example for each of the jaxpr's inputs; None where only a type was given."""
    settings: Settings
    closed_over: ClosedOver | None = None
    lost_changes: LostChanges = field(default_factory=LostChanges)
    origin: Origin | None = None
    """Set if the name was derived from the function, so that another function may have it too."""
    function: Any = None
    """The callable as the user gave it."""
    constraints: tuple[Constraint, ...] = ()
    """What the examples promise about their symbolic dimensions."""

    def __post_init__(self) -> None:
        if self.jaxpr is not None:
            object.__setattr__(self, "constraints", _constraints(self.jaxpr))

    @property
    def signature(self) -> Signature:
        """The emitted function's parameters and result."""
        parameters, result = self.arguments.parameters, self.result.tree
        return Signature(parameters, result, self.constraints, result_names(self.function, parameters, result))


def _constraints(jaxpr: Any) -> tuple[Constraint, ...]:
    sizes = (size for aval in jaxpr.in_avals for size in aval.shape if jax.export.is_symbolic_dim(size))
    found = next(map(version.size_constraints, sizes), [])
    return tuple(Constraint(text, dims.parse(difference), is_equality) for text, difference, is_equality in found)


def trace(
    function: Any,
    args: Sequence[Any] = (),
    kwargs: Mapping[str, Any] | None = None,
    static_argnums: int | Iterable[int] = (),
    static_argnames: str | Iterable[str] = (),
    name: str | None = None,
) -> Trace:
    """Traces `function` at the types of the example arguments. A jaxpr needs no examples."""
    if isinstance(function, (jax_core.ClosedJaxpr, jax_core.Jaxpr)):
        if kwargs or static_argnums != () or static_argnames:
            raise TranspileError("a jaxpr has no keyword or static arguments")
        return _from_jaxpr(function, args, name)
    if not callable(function):
        raise TranspileError(f"expected a function or a jaxpr, not a value of type {type(function).__name__}")
    numbers = [static_argnums] if isinstance(static_argnums, int) else static_argnums or ()
    names = [static_argnames] if isinstance(static_argnames, str) else static_argnames or ()
    signature = signature_of(function)
    jit_numbers, jit_names = version.jit_static_arguments(function)
    numbers = [*numbers, *(number for number in jit_numbers if number < len(args))]
    names = [*names, *(name for name in jit_names if name in (kwargs or {}))]
    # Each reading of Python's numbers that differs from those before, by the arrays that it leaves.
    readings: dict[tuple[str, ...], tuple[Arguments, list[Any]]] = {}
    for scalars in _readings_of_scalars(function):
        try:
            arguments, examples = describe_arguments(signature, args, kwargs or {}, numbers, names, scalars)
        except (TypeError, ValueError) as error:
            raise TranspileError(f"the example arguments are not a valid pytree: {explain(error)}") from error
        readings.setdefault(tuple(arguments.labels), (arguments, examples))
    traced = _best_trace(
        function, program_name(function_name(function) if name is None else name), [*readings.values()]
    )
    if names_seen := _names_of_varargs(traced, signature):
        named = describe_arguments(plain_signature(names_seen), args, {}, numbers, (), traced.arguments.scalars)[0]
        places = tuple(replace(old, name=new.name) for old, new in zip(traced.arguments.places, named.places))
        traced = replace(traced, arguments=replace(named, places=places))
    statics = [value for layout in traced.arguments.layouts for _, value in layout.statics.values()]
    return replace(traced, origin=origin_of(function, statics) if name is None else None, function=function)


def _readings_of_scalars(function: Callable[..., Any]) -> list[Scalars]:
    """That of `jax.jit` comes first. The others serve functions that need a value, as Equinox's layers do."""
    bools, numbers = Scalars.STATIC_BOOLS_IN_CLASSES, Scalars.STATIC_NUMBERS_IN_MODULES
    readings = [Scalars.TRACED, numbers, bools, bools | numbers]
    if is_from("equinox", type(function)):
        readings.append(bools | numbers | Scalars.STATIC_EVERYWHERE)
    return readings


def _names_of_varargs(traced: Trace, signature: inspect.Signature | None) -> list[str] | None:
    """For a wrapper that passes on its `*args`, as Flax's `apply` does: the names that the user's function has."""
    places, named = traced.arguments.places, [each.name for each in positional_parameters(signature)]
    if len(places) <= len(named) or traced.arguments.positional_count < len(places):
        return None
    for eqn in version.opened(traced.jaxpr).eqns[:1]:
        codes = eqn.source_info.traceback.raw_frames()[0] if eqn.source_info.traceback else []
        inner = itertools.takewhile(lambda code: code is not call_with_changes.__code__, codes)
        for code in reversed([code for code in inner if owner_of(code.co_filename) is Owner.USER]):
            own = [name for name in code.co_varnames[: code.co_argcount] if name != "self"]
            if not code.co_flags & inspect.CO_VARARGS:
                return [*named, *own][: len(places)] if len(named + own) >= len(places) else None
    return None


def _best_trace(function: Callable[..., Any], name: str, readings: list[tuple[Arguments, list[Any]]]) -> Trace:
    """Numbers are traced unless that fails, or makes Equinox take a module's setting for a weight to be trained."""
    first, *others = readings
    try:
        traced = _trace_function(function, name, *first)
    except TranspileError:
        if not others:
            raise
        return _best_trace(function, name, others)
    if others and others[0][0].scalars == first[0].scalars | Scalars.STATIC_NUMBERS_IN_MODULES:
        with contextlib.suppress(TranspileError):
            static = _trace_function(function, name, *others[0])
            arrays = set(static.arguments.labels)
            work = [
                _work(version.opened(each.jaxpr), [label in arrays for label in each.arguments.labels])
                for each in (traced, static)
            ]
            return traced if work[0] == work[1] else static
    return traced


def _work(jaxpr: Any, varying_inputs: Iterable[bool]) -> Counter[str]:
    """How often each primitive is applied to what depends on the varying inputs."""
    varying = {id(variable) for variable, varies in zip(jaxpr.invars, varying_inputs) if varies}
    counts: Counter[str] = Counter()
    for eqn in jaxpr.eqns:
        if any(flags := [id(atom) in varying for atom in eqn.invars]):
            varying.update(map(id, eqn.outvars))
            counts[eqn.primitive.name] += eqn.primitive.name != "convert_element_type"
            for inner in jax_core.jaxprs_in_params(eqn.params):
                # Operands that a nested jaxpr does not take, such as a branch's index, come first.
                counts += _work(inner, ([True] * len(inner.invars) + flags)[len(flags) :])
    return counts


def _trace_function(function: Callable[..., Any], name: str, arguments: Arguments, examples: list[Any]) -> Trace:
    outcomes: list[tuple[Layout, bool]] = []

    def flat_function(*arrays: Any) -> list[Any]:
        result, changes = call_with_changes(function, arguments, arrays)
        layout, results = describe(result, "result", scalars=arguments.scalars & ~Scalars.STATIC_EVERYWHERE)
        outcomes[:] = [(layout, bool(changes))]
        return results

    flat_function.__name__ = flat_function.__qualname__ = name
    flat_function.__signature__ = plain_signature(arguments.labels)  # type: ignore[attr-defined]
    types = list(map(_abstract, examples, arguments.labels))
    try:
        jaxpr = jax.make_jaxpr(flat_function)(*types)
        ((result, has_changes),) = outcomes
        lost = lost_changes(function, arguments, types) if has_changes else LostChanges()
    except TranspileError:
        raise
    except Exception as error:
        raise TranspileError(f"cannot trace {name}: {explain(error)}") from error
    _require_no_tracers(name, jaxpr, result)
    given = _concrete(examples)
    return Trace(name, jaxpr, arguments, result, flat_function, given, Settings.current(), ClosedOver(function), lost)


def _from_jaxpr(jaxpr: Any, args: Sequence[Any], name: str | None) -> Trace:
    """The program returns the jaxpr's only output, or else a tuple of them."""
    if not isinstance(jaxpr, jax_core.ClosedJaxpr):
        if jaxpr.constvars:
            raise TranspileError("this jaxpr lacks its constants; pass what jax.make_jaxpr returns, not its .jaxpr")
        jaxpr = jax_core.ClosedJaxpr(jaxpr, ())
    inner, avals = jaxpr.jaxpr, jaxpr.in_avals
    names = list(inner.debug_info.arg_names or ())
    is_flat = not args or (len(args) == len(avals) and jax.tree_util.all_leaves(args))
    signature = plain_signature(names) if is_flat and len(names) == len(avals) else None
    arguments, examples = describe_arguments(signature, args or avals, {})
    if len(examples) != len(avals):
        raise TranspileError(f"the jaxpr takes {len(avals)} arrays, but the examples hold {len(examples)}")
    for label, example, aval in zip(arguments.labels, examples, avals):
        if (shape := getattr(example, "shape", ())) != aval.shape:
            raise TranspileError(f"the example {label} has the shape {shape}, but the jaxpr takes {aval.str_short()}")
    count = len(jaxpr.out_avals)
    result, _ = describe(0 if count == 1 else (0,) * count, "result")
    name = program_name(re.sub("<.*>", "", inner.debug_info.func_name) if name is None else name)
    _require_no_tracers(name, jaxpr, result)
    settings = Settings.current(enable_x64=x64_enabled() or _holds_wide_types(inner, set()))
    return Trace(name, jaxpr, arguments, result, jax_core.jaxpr_as_fun(jaxpr), _concrete(examples), settings)


def _holds_wide_types(jaxpr: Any, seen: set[int]) -> bool:
    seen.add(id(jaxpr))
    variables = [*jaxpr.constvars, *jaxpr.invars, *(output for eqn in jaxpr.eqns for output in eqn.outvars)]
    if any(str(dtype) in _WIDE_DTYPES for dtype in {getattr(variable.aval, "dtype", None) for variable in variables}):
        return True
    return any(id(inner) not in seen and _holds_wide_types(inner, seen) for inner in jax_core.subjaxprs(jaxpr))


def _abstract(example: Any, label: str) -> Any:
    """What JAX needs to know of an example. JAX's own arrays and Python's scalars carry a sharding or a weak type."""
    if isinstance(example, jax.core.ShapedArray):
        example = jax.ShapeDtypeStruct(example.shape, example.dtype, weak_type=example.weak_type)
    if isinstance(example, (jax.Array, jax.ShapeDtypeStruct)):
        if reserved := [name for name in re.findall(r"\w+", str(example.shape)) if keyword.iskeyword(name)]:
            raise TranspileError(f"{label} has a size called {reserved[0]!r}, which is a keyword; choose another name")
        if str(example.dtype) in _WIDE_DTYPES[:2] and not x64_enabled():
            message = f"{label} is {example.dtype}, but is traced in single precision since jax_enable_x64 is off"
            warnings.warn(message, stacklevel=6)
        return example
    if type(example) in (bool, int, float, complex) or hasattr(example, "__jax_array__"):
        return example
    array = np.asarray(example)
    if array.dtype.kind in "OSUTMm" or (array.dtype.fields and array.dtype != jax.dtypes.float0):
        raise TranspileError(f"the example {label} has the dtype {array.dtype}, which is not numeric")
    dtype = array.dtype if array.dtype.isnative else array.dtype.newbyteorder("=")
    return jax.ShapeDtypeStruct(array.shape, jax.dtypes.canonicalize_dtype(dtype))


def _concrete(examples: Iterable[Any]) -> tuple[Any, ...]:
    abstract = (jax.ShapeDtypeStruct, jax.core.ShapedArray, jax.core.Tracer)
    return tuple(None if isinstance(example, abstract) else example for example in examples)


def _require_no_tracers(name: str, jaxpr: Any, result: Layout) -> None:
    if any(isinstance(constant, jax.core.Tracer) for constant in jaxpr.consts):
        raise TranspileError(f"{name} closes over a value of an enclosing jit, grad or vmap; pass it as an argument")
    for label, value in result.statics.values():
        if holds_tracer(value):
            raise TranspileError(
                f"{label} is of type {type(value).__name__}, which is neither an array nor a pytree. "
                "Return a dict or a tuple, or register the class, as with jax.tree_util.register_dataclass"
            )
