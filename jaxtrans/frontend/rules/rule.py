"""The form of a rule that translates one primitive."""

import functools
import inspect
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import jax

from jaxtrans.frontend.translator import Translator
from jaxtrans.frontend.values import retrace, trace
from jaxtrans.frontend.version import Equation, Jaxpr
from jaxtrans.ir import Region, Type, Value
from jaxtrans.simplify.simplifier import Simplifier

Results: TypeAlias = Value | Sequence[Value]

Rule: TypeAlias = Callable[..., Results]
"""Called as `rule(step, **params)`. It names each parameter that it knows; one that it does not name is refused."""

# These say where a result is kept, or how accurate it has to be at least, but not what it is.
_HARMLESS = frozenset(["sharding", "out_sharding", "accuracy"])


class CannotTranslateError(Exception):
    """Raised by a rule with a phrase for the user. It is reported only if the equation's results are needed."""


@dataclass(slots=True)
class Step:
    """One equation, with its inputs translated."""

    translator: Translator
    builder: Simplifier
    eqn: Equation
    inputs: list[Value]
    types: list[Type]

    @property
    def type(self) -> Type:
        """The type of the only output."""
        return self.types[0]

    def emit(
        self, name: str, attrs: object = None, inputs: Sequence[Value] | None = None, regions: Sequence[Region] = ()
    ) -> tuple[Value, ...]:
        """Adds an op with the equation's output types and, unless others are given, its inputs."""
        return self.builder.emit(name, self.inputs if inputs is None else inputs, self.types, attrs, regions)

    def expand(self, function: Callable[..., Any], inputs: Sequence[Value]) -> list[Value]:
        """Traces a jax.numpy function and adds its ops."""
        jaxpr = trace(function, [value.type for value in inputs], x64=jax.config.read("jax_enable_x64"))
        if jaxpr is None:
            raise CannotTranslateError("this operation on symbolic sizes")
        return self.translator.inline(jaxpr, inputs, fixed_span=True)

    def retrace(self, function: Callable[..., Any]) -> Jaxpr:
        """The jaxpr of `function` on the types of the equation's inputs."""
        return retrace(function, [atom.aval for atom in self.eqn.invars])


def same_as(name: str) -> Rule:
    """The rule for a primitive without parameters that is the op `name`."""
    return lambda step: step.emit(name)


def identity(step: Step, **_: object) -> Results:
    """The rule for a primitive that returns its inputs, whatever its parameters."""
    return step.inputs[: len(step.types)]


def apply_rule(rule: Rule, step: Step) -> Results:
    """Calls `rule` with the equation's parameters."""
    params = step.eqn.params
    if not params or (known := _known_parameters(rule)) is None:
        return rule(step, **params)
    for key, value in params.items():
        if key not in known and key not in _HARMLESS and value is not None:
            raise CannotTranslateError(f"{step.eqn.primitive.name} with the unknown parameter {key}={value!r}")
    return rule(step, **{key: value for key, value in params.items() if key in known})


@functools.cache
def _known_parameters(rule: Rule) -> frozenset[str] | None:
    parameters = list(inspect.signature(rule).parameters.values())[1:]
    if any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters):
        return None
    return frozenset(parameter.name for parameter in parameters)
