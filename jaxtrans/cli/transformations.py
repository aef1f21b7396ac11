"""Applies `--grad` and its kin, and `--vmap`."""

import inspect
from collections.abc import Callable, Sequence, Set
from dataclasses import dataclass, replace
from typing import Any

import jax
import numpy as np

import jaxtrans
from jaxtrans.cli.examples import Examples
from jaxtrans.errors import TranspileError
from jaxtrans.frontend import version
from jaxtrans.frontend.arguments import describe_arguments, signature_of
from jaxtrans.frontend.names.results import PART_NAMES


@dataclass(frozen=True)
class Subject:
    """A function, or a jaxpr, with example arguments that are all given by position."""

    function: Any
    name: str
    args: Sequence[Any] = ()
    parameters: Sequence[str] = ()
    static_argnums: Sequence[int] = ()


def by_position(function: Callable[..., Any], name: str, examples: Examples) -> Subject:
    """JAX's transformations address arguments by position only."""
    numbers, names = version.jit_static_arguments(function)
    arguments, _ = describe_arguments(signature_of(function), examples.args, examples.kwargs)
    count, places = len(examples.args), arguments.places
    keywords = [str(place.keyword) for place in places[count:]]
    parameters = [place.name for place in places]

    def positional(*args: Any) -> Any:
        return function(*args[:count], **dict(zip(keywords, args[count:])))

    statics = [index for index, place in enumerate(places) if place.position in numbers or place.keyword in names]
    args = [*examples.args, *(examples.kwargs[keyword] for keyword in keywords)]
    return Subject(
        _wrapper(positional, function, parameters) if keywords else function, name, args, parameters, statics
    )


def differentiated(subject: Subject, derivatives: Set[str], wrt: Sequence[str], is_sparse: bool) -> Subject:
    """`derivatives` name functions of JAX. With several `wrt`, each derivative is a tuple."""
    positions = positions_of(wrt or ["0"], subject.parameters, "--wrt")
    if len(set(positions)) < len(positions):
        raise TranspileError("--wrt names an argument twice")
    argnums = positions if len(positions) > 1 else positions[0]
    if len(derivatives) > 1:
        return _together(subject, derivatives, argnums)
    (derivative,) = derivatives
    if is_sparse:
        function = getattr(jaxtrans.sparse, derivative)(subject.function, *subject.args, argnums=positions)
    else:
        function = getattr(jax, derivative)(subject.function, argnums)
    return replace(subject, function=function, name=f"{derivative}_{subject.name}")


def _together(subject: Subject, derivatives: Set[str], argnums: int | Sequence[int]) -> Subject:
    """Each lower order is a by-product of the next, so all share their work."""
    first = "jacobian" if "jacobian" in derivatives else "gradient"
    wanted = {"value": "value_and_grad" in derivatives, first: True, "hessian": "hessian" in derivatives}
    names = [name for name, is_wanted in wanted.items() if is_wanted]

    def value_twice(*args: Any) -> Any:
        value = subject.function(*args)
        return value, value

    def up_to_first(*args: Any) -> Any:
        differentiate = jax.jacrev if first == "jacobian" else jax.grad
        slopes, value = differentiate(value_twice, argnums, has_aux=True)(*args)
        return slopes, {"value": value, first: slopes}

    def function(*args: Any) -> Any:
        highest, lower = (jax.jacfwd(up_to_first, argnums, has_aux=True) if wanted["hessian"] else up_to_first)(*args)
        return tuple(lower.get(name, highest) for name in names)

    setattr(function, PART_NAMES, names)
    wrapped = _wrapper(function, subject.function, subject.parameters)
    return replace(subject, function=wrapped, name="_".join([*names, subject.name]))


def batched(subject: Subject, size: Any) -> Subject:
    """Maps over a new leading axis of every array."""
    signature = signature_of(subject.function)
    arguments, arrays = describe_arguments(signature, subject.args, {}, subject.static_argnums)
    if not arrays:
        raise TranspileError(f"--vmap needs an argument to map over, and {subject.name} has none")

    def on_rows(*rows: Any) -> Any:
        return subject.function(*arguments.unflatten(rows)[0])

    def function(*args: Any) -> Any:
        return jax.vmap(on_rows)(*arguments.flatten(args, {}))

    args, _ = arguments.unflatten(_stacked(array, size) for array in arrays)
    return replace(
        subject,
        function=_wrapper(function, subject.function, subject.parameters),
        name=f"vmap_{subject.name}",
        args=args,
    )


def positions_of(texts: Sequence[str], parameters: Sequence[str], flag: str) -> tuple[int, ...]:
    """The arguments that the uses of `flag` name, each use one or several with commas between."""
    return tuple(_position(word.strip(), parameters, flag) for text in texts for word in text.split(","))


def _position(word: str, parameters: Sequence[str], flag: str) -> int:
    if word in parameters:
        return parameters.index(word)
    if word.isdecimal() and int(word) < len(parameters):
        return int(word)
    known = ", ".join(f"{name} ({index})" for index, name in enumerate(parameters)) or "none"
    raise TranspileError(f"{flag} {word} is not one of the traced arguments, which are: {known}")


def _stacked(example: Any, size: Any) -> Any:
    if not isinstance(example, (jax.ShapeDtypeStruct, jax.Array)):
        example = np.asarray(example)
    if isinstance(example, jax.ShapeDtypeStruct) or not isinstance(size, int):
        dtype = jax.dtypes.canonicalize_dtype(example.dtype, allow_extended_dtype=True)
        return jax.ShapeDtypeStruct((size, *example.shape), dtype)
    library: Any = np if isinstance(example, np.ndarray) else jax.numpy
    return library.broadcast_to(example, (size, *example.shape))


def _wrapper(function: Any, wrapped: Any, names: Sequence[str]) -> Any:
    function.__wrapped__ = wrapped
    function.__signature__ = inspect.Signature([inspect.Parameter(n, inspect.Parameter.POSITIONAL_ONLY) for n in names])
    return function
