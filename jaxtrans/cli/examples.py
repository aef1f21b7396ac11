"""Chooses the example arguments: from `--arg`, else the module's `example_args`, else the function's signature."""

import contextlib
import inspect
import operator
import re
from collections.abc import Sequence
from dataclasses import dataclass
from types import ModuleType
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxtrans.cli.loading import EXAMPLES_NAME
from jaxtrans.cli.specs import SpecError, SpecReader
from jaxtrans.errors import TranspileError
from jaxtrans.frontend.arguments import positional_parameters, signature_of
from jaxtrans.frontend.user_errors import explain

_VARIADIC = (inspect.Parameter.VAR_POSITIONAL, inspect.Parameter.VAR_KEYWORD)
_EMPTY = inspect.Parameter.empty


@dataclass(frozen=True)
class Examples:
    """An example call."""

    args: list[Any]
    kwargs: dict[str, Any]
    origin: str | None = None
    """Where it comes from, unless the user gave it."""


def choose_examples(function: Any, name: str, module: ModuleType, specs: Sequence[str], reader: SpecReader) -> Examples:
    """A call that fits the signature of `function`, with as many arguments as possible given by position."""
    signature = signature_of(function)
    if specs:
        examples = _from_specs(specs, signature, reader, module)
    elif hasattr(module, EXAMPLES_NAME):
        examples = _from_module(getattr(module, EXAMPLES_NAME), signature)
    else:
        examples = _from_signature(name, signature, module, reader)
    if signature is None:
        return examples
    try:
        bound = signature.bind(*examples.args, **examples.kwargs)
    except TypeError as error:
        takes = f"{name}({', '.join(signature.parameters)})"
        advice = f"give one --arg for each argument, or set {EXAMPLES_NAME} in the module"
        raise TranspileError(f"{examples.origin or '--arg'} does not fit {takes}: {error}; {advice}") from None
    return Examples(list(bound.args), bound.kwargs, examples.origin)


def _from_specs(
    specs: Sequence[str], signature: inspect.Signature | None, reader: SpecReader, module: ModuleType
) -> Examples:
    unnamed, named = [], {}
    for spec in specs:
        match = re.fullmatch(r"\s*([^\W\d]\w*)\s*=(.*)", spec, re.DOTALL)
        try:
            example = _read(match[2] if match else spec, reader, module)
        except SpecError as error:
            raise TranspileError(
                f"bad --arg {spec!r}: {error}. Any example can be set as {EXAMPLES_NAME} in the module"
            ) from None
        if not match:
            unnamed.append(example)
        elif match[1] in named:
            raise TranspileError(f"--arg gives {match[1]} twice")
        else:
            named[match[1]] = example
    parameters = signature.parameters if signature else {}
    takes_any = signature is None or any(each.kind is each.VAR_KEYWORD for each in parameters.values())
    if unknown := [key for key in named if key not in parameters and not takes_any]:
        raise TranspileError(f"bad --arg: no argument is called {unknown[0]!r}; there are {', '.join(parameters)}")
    return _as_call(signature, unnamed, named)


def _read(spec: str, reader: SpecReader, module: ModuleType) -> Any:
    """A name of the module's, such as `params` or `state.params`, comes after every other reading."""
    try:
        return reader.read(spec)
    except SpecError:
        with contextlib.suppress(AttributeError):
            return operator.attrgetter(spec.strip())(module)
        raise


def _as_call(signature: inspect.Signature | None, unnamed: list[Any], named: dict[str, Any]) -> Examples:
    """The unnamed values fill, in order, the parameters that no name claims."""
    args, unnamed, named = [], list(unnamed), dict(named)
    for parameter in positional_parameters(signature):
        if parameter.name not in named and not unnamed:
            break
        args.append(named.pop(parameter.name) if parameter.name in named else unnamed.pop(0))
    return Examples(args + unnamed, named)


def _from_module(value: Any, signature: inspect.Signature | None) -> Examples:
    if inspect.isfunction(value):
        try:
            value = value()
        except Exception as error:
            raise TranspileError(f"{EXAMPLES_NAME}() failed: {explain(error)}") from error
    origin = f"the module's {EXAMPLES_NAME}"
    if isinstance(value, dict) and signature and value.keys() <= signature.parameters.keys():
        return Examples([], value, origin)
    return Examples(list(value) if type(value) in (tuple, list) else [value], {}, origin)


def _from_signature(name: str, signature: inspect.Signature | None, module: ModuleType, reader: SpecReader) -> Examples:
    parameters = [each for each in signature.parameters.values() if each.kind not in _VARIADIC] if signature else []
    if signature is None or (signature.parameters and not parameters):
        raise TranspileError(
            f"the signature of {name} does not tell its arguments; give them with --arg or {EXAMPLES_NAME}"
        )
    scalar = _scalar(float)
    values, origins = {}, {}
    for parameter in parameters:
        try:
            annotated = _from_annotation(parameter.annotation, module, reader)
        except SpecError as error:
            raise TranspileError(f"bad annotation of {parameter.name}: {error}") from None
        if parameter.default is _EMPTY:
            values[parameter.name] = scalar if annotated is None else annotated
            origins[
                f"{'f64' if scalar.dtype == np.float64 else 'f32'} scalars" if annotated is None else "annotations"
            ] = 1
        elif _is_data(parameter.default):
            values[parameter.name] = parameter.default
            origins["defaults"] = 1
        elif annotated is not None and (annotated.shape or jnp.issubdtype(annotated.dtype, np.inexact)):
            values[parameter.name] = annotated
            origins["annotations"] = 1
    call = _as_call(signature, [], values)
    return Examples(call.args, call.kwargs, " and ".join(origins) or None)


def _is_data(default: Any) -> bool:
    """Other defaults, such as `axis=-1` or `steps=10`, steer the tracing, and so stay fixed."""
    leaves = jax.tree.leaves(default)
    return bool(leaves) and all(
        isinstance(leaf, (float, complex, np.ndarray, np.inexact, jax.Array)) for leaf in leaves
    )


def _from_annotation(annotation: Any, module: ModuleType, reader: SpecReader) -> jax.ShapeDtypeStruct | None:
    """None if the annotation does not tell a shape and a dtype."""
    if isinstance(annotation, str):
        if re.fullmatch(r"(bool|key|(b?f|[iuc]|b?float|u?int|complex)\d+)(\[.*\])?", annotation.strip()):
            return reader.read(annotation)  # type: ignore[no-any-return]
        # With `from __future__ import annotations`, every annotation is the text of an expression.
        with contextlib.suppress(NameError, SyntaxError, AttributeError, TypeError):
            return _from_annotation(eval(annotation, dict(vars(module))), module, reader)
        return None
    if isinstance(annotation, jax.ShapeDtypeStruct):
        return annotation
    if isinstance(getattr(annotation, "dim_str", None), str):
        return _from_jaxtyping(annotation, reader)
    if isinstance(annotation, type):
        with contextlib.suppress(TypeError, ValueError):
            if jnp.issubdtype(np.dtype(annotation), np.number) or np.dtype(annotation) == np.bool_:
                return _scalar(annotation)
    return None


def _from_jaxtyping(annotation: Any, reader: SpecReader) -> jax.ShapeDtypeStruct:
    """For `Float[Array, "batch 4"]`. Axes that stand for any number of axes are taken to be absent."""
    axes = [axis.rpartition("=")[2].lstrip("#?") for axis in annotation.dim_str.split()]
    dims = ",".join(axis for axis in axes if axis != "..." and not axis.startswith("*"))
    allowed = annotation.dtypes if isinstance(annotation.dtypes, tuple) else ("float32",)
    usual = [_scalar(kind).dtype.name for kind in (float, int, complex, bool)]
    dtype = next((name for name in [*usual, "uint32"] if name in allowed), allowed[0])
    return reader.read(f"{'key' if dtype == 'prng_key' else dtype}[{dims}]")  # type: ignore[no-any-return]


def _scalar(kind: type) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct((), jax.dtypes.canonicalize_dtype(kind))
