"""Traces a callable, or takes a jaxpr, to a jaxpr over flat arrays and the structure around them."""

import inspect
import keyword
import re
import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.extend.core as jax_core
import numpy as np

from jaxtrans.errors import TranspileError
from jaxtrans.frontend import version
from jaxtrans.frontend.arguments import Arguments, describe_arguments, identifiers, signature_of
from jaxtrans.frontend.closures import ClosedOver
from jaxtrans.frontend.pytrees import Layout, describe
from jaxtrans.frontend.user_errors import explain
from jaxtrans.ir import Signature, dims
from jaxtrans.naming import function_name, program_name
from jaxtrans.sizes import Constraint

_WIDE_DTYPES = ("float64", "complex128", "int64", "uint64")


@dataclass(frozen=True, eq=False)
class Trace:
    """A traced function."""

    name: str
    """A valid program name made from the one asked for, or else from the function's."""
    jaxpr: Any
    """A closed jaxpr from the arguments' arrays to the result's."""
    arguments: Arguments
    result: Layout
    flat_function: Callable[..., Sequence[Any]]
    """The original, taking and returning what the jaxpr does."""
    examples: tuple[Any, ...]
    """The example for each of the jaxpr's inputs; None where only a type was given."""
    x64: bool
    """Whether JAX's 64-bit mode was on."""
    closed_over: ClosedOver | None = None

    @property
    def signature(self) -> Signature:
        """The emitted function's parameters and result."""
        return Signature(self.arguments.parameters, self.result.tree)

    @property
    def constraints(self) -> list[Constraint]:
        """What the examples promise about their symbolic dimensions."""
        sizes = (size for aval in self.jaxpr.in_avals for size in aval.shape if jax.export.is_symbolic_dim(size))
        found = next(map(version.size_constraints, sizes), [])
        return [Constraint(text, dims.parse(difference), is_equality) for text, difference, is_equality in found]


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
    try:
        arguments, examples = describe_arguments(signature, args, kwargs or {}, numbers, names)
    except (TypeError, ValueError) as error:
        raise TranspileError(f"the example arguments are not a valid pytree: {explain(error)}") from error
    name = program_name(function_name(function) if name is None else name)
    layouts: list[Layout] = []

    def flat_function(*arrays: Any) -> list[Any]:
        call_args, call_kwargs = arguments.unflatten(arrays)
        layout, results = describe(function(*call_args, **call_kwargs), "result")
        layouts[:] = [layout]
        return results

    flat_function.__name__ = flat_function.__qualname__ = name
    flat_function.__signature__ = _signature(arguments.labels)  # type: ignore[attr-defined]
    types = list(map(_abstract, examples, arguments.labels))
    try:
        jaxpr = jax.make_jaxpr(flat_function)(*types)
    except TranspileError:
        raise
    except Exception as error:
        raise TranspileError(f"cannot trace {name}: {explain(error)}") from error
    _require_no_tracers(name, jaxpr, layouts[0])
    return Trace(
        name, jaxpr, arguments, layouts[0], flat_function, _concrete(examples), x64_enabled(), ClosedOver(function)
    )


def x64_enabled() -> bool:
    """Whether JAX's 64-bit mode is on, here and now."""
    return bool(jax.enable_x64.value)


def _from_jaxpr(jaxpr: Any, args: Sequence[Any], name: str | None) -> Trace:
    """The program returns the jaxpr's only output, or else a tuple of them."""
    if not isinstance(jaxpr, jax_core.ClosedJaxpr):
        if jaxpr.constvars:
            raise TranspileError("this jaxpr lacks its constants; pass what jax.make_jaxpr returns, not its .jaxpr")
        jaxpr = jax_core.ClosedJaxpr(jaxpr, ())
    inner, avals = jaxpr.jaxpr, jaxpr.in_avals
    names = list(inner.debug_info.arg_names or ())
    is_flat = not args or (len(args) == len(avals) and jax.tree_util.all_leaves(args))
    signature = _signature(names) if is_flat and len(names) == len(avals) else None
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
    x64 = x64_enabled() or _holds_wide_types(inner)
    return Trace(name, jaxpr, arguments, result, jax_core.jaxpr_as_fun(jaxpr), _concrete(examples), x64)


def _holds_wide_types(jaxpr: Any) -> bool:
    variables = [*jaxpr.constvars, *jaxpr.invars, *(output for eqn in jaxpr.eqns for output in eqn.outvars)]
    dtypes = {getattr(variable.aval, "dtype", None) for variable in variables}
    return any(str(dtype) in _WIDE_DTYPES for dtype in dtypes) or any(map(_holds_wide_types, jax_core.subjaxprs(jaxpr)))


def _signature(names: Iterable[str]) -> inspect.Signature:
    kind = inspect.Parameter.POSITIONAL_OR_KEYWORD
    return inspect.Signature([inspect.Parameter(name, kind) for name in identifiers(names)])


def _abstract(example: Any, label: str) -> Any:
    """What JAX needs to know of an example. JAX's own arrays and Python's scalars carry a sharding or a weak type."""
    if isinstance(example, jax.core.ShapedArray):
        example = jax.ShapeDtypeStruct(example.shape, example.dtype, weak_type=example.weak_type)
    if isinstance(example, (jax.Array, jax.ShapeDtypeStruct)):
        if reserved := [name for name in re.findall(r"\w+", str(example.shape)) if keyword.iskeyword(name)]:
            raise TranspileError(f"{label} has a size called {reserved[0]!r}, which is a keyword; choose another name")
        if str(example.dtype) in _WIDE_DTYPES[:2] and not x64_enabled():
            message = f"{label} is {example.dtype}, but is traced in single precision since jax_enable_x64 is off"
            warnings.warn(message, stacklevel=4)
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
        if not _is_fixed(value):
            raise TranspileError(
                f"{label} is of type {type(value).__name__}, which is neither an array nor a pytree. "
                "Return a dict or a tuple, or register the class, as with jax.tree_util.register_dataclass"
            )


def _is_fixed(value: Any, depth: int = 4) -> bool:
    """Whether a static leaf of the result is free of traced values, which would be meaningless after tracing."""
    if isinstance(value, jax.core.Tracer) or inspect.isgenerator(value):
        return False
    if depth == 0 or isinstance(value, type) or inspect.ismodule(value):
        return True
    held = [*getattr(value, "__dict__", {}).values()]
    held += [getattr(value, slot, None) for slot in getattr(type(value), "__slots__", ())]
    held += [*inspect.getclosurevars(value).nonlocals.values()] if inspect.isfunction(value) else []
    held += [*value.values()] if isinstance(value, dict) else [*value] if isinstance(value, (list, tuple)) else []
    return all(_is_fixed(leaf, depth - 1) for leaf in jax.tree.leaves(held))
