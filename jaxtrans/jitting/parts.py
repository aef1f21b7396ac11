"""Cuts a jaxpr into the parts that are transpiled.

Most are one part. But a callback, a print or a collective over an axis from outside talks to the world around the
call, and only JAX can do that. Such an equation stays, with the branches and loops that enclose it, and all that is
computed before, between and after becomes parts:

    y = sin(x)                 y, z = part(x)
    debug_print(y)       ->    debug_print(y)
    z = cos(y)                 total = psum(z, "devices")
    total = psum(z, ...)       w = part(total)
    w = exp(total)
"""

from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from jax.extend.core import Literal, jaxprs_in_params

from jaxtrans.frontend import version
from jaxtrans.frontend.marks import mark_of
from jaxtrans.frontend.rules.effects import HOST_CALLS, is_error_check


@dataclass(frozen=True, eq=False)
class Part:
    """Equations that only compute, as a jaxpr of their own."""

    jaxpr: version.Jaxpr
    donated: tuple[int, ...]
    """The positions of the inputs whose memory an output may take."""


class Cutter:
    """Replaces each part of a jaxpr by the equation that `call` makes of it."""

    def __init__(self, call: Callable[[Part], version.Equation]) -> None:
        self._call = call
        self._calls_host: dict[Any, bool] = {}

    def cut(self, jaxpr: version.Jaxpr, donated: Sequence[bool] = ()) -> version.Jaxpr:
        """`donated` has a flag for each input."""
        inner = version.opened(jaxpr)
        constants = dict(zip(inner.constvars, getattr(jaxpr, "consts", ())))
        donated_inputs = {variable for variable, is_donated in zip(inner.invars, donated) if is_donated}
        uses = Counter([*_variables(inner.outvars), *_inputs(inner.eqns)])
        equations = []
        for stage in self._stages(inner.eqns):
            part = _part(inner, stage.computing, uses, constants, donated_inputs)
            if version.opened(part.jaxpr).outvars:
                equations.append(self._call(part))
            equations += map(self._cut_inside, stage.staying)
        return version.with_equations(jaxpr, equations)

    def _stages(self, equations: Iterable[version.Equation]) -> list["_Stage"]:
        """Each equation goes as early as it can, so that one that gives nothing, such as a print, splits no part."""
        stages = defaultdict[int, _Stage](lambda: _Stage([], []))
        ready_at: dict[Any, int] = {}
        last_staying = 0
        for eqn in equations:
            number = max((ready_at.get(variable, 0) for variable in _variables(eqn.invars)), default=0)
            if self._stays(eqn):
                last_staying = max(number, last_staying)
                stages[last_staying].staying.append(eqn)
                ready_at.update(dict.fromkeys(eqn.outvars, last_staying + 1))
            else:
                stages[number].computing.append(eqn)
                ready_at.update(dict.fromkeys(eqn.outvars, number))
        return [stages[number] for number in sorted(stages)]

    def _stays(self, eqn: version.Equation) -> bool:
        has_token = any(version.is_token(atom.aval) for atom in (*eqn.invars, *eqn.outvars))
        return bool(eqn.effects) or has_token or self._holds_host_call(eqn)

    def _holds_host_call(self, eqn: version.Equation) -> bool:
        if eqn.primitive.name in HOST_CALLS:
            return True
        if is_error_check(eqn):
            return False
        for inner in jaxprs_in_params(eqn.params):
            if inner not in self._calls_host:
                self._calls_host[inner] = any(map(self._holds_host_call, inner.eqns))
            if self._calls_host[inner]:
                return True
        return False

    def _cut_inside(self, eqn: version.Equation) -> version.Equation:
        if mark_of(eqn) is not None:
            return eqn  # It is cut when it is lowered itself.
        return eqn.replace(params={key: self._cut_parameter(value) for key, value in eqn.params.items()})

    def _cut_parameter(self, value: Any) -> Any:
        if version.is_jaxpr(value):
            return self.cut(value)
        if isinstance(value, tuple) and any(map(version.is_jaxpr, value)):
            return getattr(type(value), "_make", tuple)(map(self._cut_parameter, value))
        return value


@dataclass(frozen=True)
class _Stage:
    computing: list[version.Equation]
    staying: list[version.Equation]
    """These follow the others."""


def _variables(atoms: Iterable[Any]) -> Iterator[Any]:
    return (atom for atom in atoms if not isinstance(atom, Literal))


def _inputs(equations: Iterable[version.Equation]) -> Iterator[Any]:
    return _variables(atom for eqn in equations for atom in eqn.invars)


def _part(
    whole: Any,
    equations: list[version.Equation],
    uses: Counter[Any],
    constants: dict[Any, Any],
    donated: Collection[Any],
) -> Part:
    """`uses` counts the readers of each variable in the whole jaxpr."""
    own_uses = Counter(_inputs(equations))
    defined = dict.fromkeys(variable for eqn in equations for variable in eqn.outvars)
    inputs = [variable for variable in own_uses if variable not in defined and variable not in constants]
    outputs = [variable for variable in defined if uses[variable] > own_uses[variable]]
    own_constants = {variable: constants[variable] for variable in own_uses if variable in constants}
    jaxpr = version.excerpt(whole, own_constants, inputs, outputs, equations)
    return Part(jaxpr, tuple(position for position, variable in enumerate(inputs) if variable in donated))
