"""A program and its inputs, as JAX's own equations: the IR would lose what a bug in JAX or XLA depends on."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, TypeAlias

import jax
from jax.extend import source_info_util
from jax.extend.core import Var

from jaxtrans.frontend import version
from jaxtrans.frontend.jaxprs import equation_count

Step: TypeAlias = Callable[..., Sequence[Any]]
"""Gets an equation and its operands, and gives its outputs."""


@dataclass(frozen=True, eq=False)
class Case:
    """Equations in the order in which they run."""

    equations: Sequence[version.Equation]
    results: Sequence[Any]
    inputs: Mapping[Var, Any]
    constants: Mapping[Var, Any] = field(default_factory=dict)

    @classmethod
    def traced(cls, function: Callable[..., Sequence[Any]], arrays: Sequence[Any]) -> Case:
        jaxpr = jax.make_jaxpr(function)(*arrays)
        inner = version.opened(jaxpr)
        inputs, constants = dict(zip(inner.invars, arrays)), dict(zip(inner.constvars, jaxpr.consts))
        return cls(inner.eqns, inner.outvars, inputs, constants)

    @property
    def args(self) -> list[Any]:
        return list(self.inputs.values())

    @cached_property
    def size(self) -> int:
        """The number of equations, nested ones too."""
        memo: dict[Any, Any] = {}
        nested = (inner for eqn in self.equations for inner in jax.extend.core.jaxprs_in_params(eqn.params))
        return len(self.equations) + sum(equation_count(memo, inner) for inner in nested)

    @cached_property
    def values(self) -> dict[Var, Any]:
        """Of every variable, up to the equation that raises an error if one does."""
        values = {**self.constants, **self.inputs}
        try:
            jax.block_until_ready(self._run(values, lambda *given: jax.block_until_ready(version.bind(*given))))
        except Exception:  # That may be the very failure.
            return values
        return values

    def function(self) -> Callable[..., Any]:
        """It gives one array, or else a tuple. Each is a new object, so that `jax.jit` remembers nothing."""

        def f(*arrays: Any) -> Any:
            results = self._run({**self.constants, **dict(zip(self.inputs, arrays, strict=True))}, version.bind)
            return results[0] if len(results) == 1 else tuple(results)

        return f

    def retraced(self, step: Step = version.bind, change: Callable[[Any], Any] = lambda array: array) -> Case:
        """The case that `step` makes of each equation, and `change` of each input and constant."""
        constants = {var: change(array) for var, array in self.constants.items()}
        arrays = list(map(change, self.args))
        return Case.traced(lambda *given: self._run({**constants, **dict(zip(self.inputs, given))}, step), arrays)

    def pruned(self) -> Case:
        """Without what neither reaches a result nor has an effect."""
        live, kept = set(variables(self.results)), []
        for eqn in reversed(self.equations):
            if eqn.effects or not live.isdisjoint(eqn.outvars):
                live.update(variables(eqn.invars))
                kept.append(eqn)
        inputs, constants = (
            {var: x for var, x in given.items() if var in live} for given in (self.inputs, self.constants)
        )
        return replace(self, equations=kept[::-1], inputs=inputs, constants=constants)

    def _run(self, values: dict[Var, Any], step: Step) -> list[Any]:
        def read(atom: Any) -> Any:
            return values[atom] if isinstance(atom, Var) else atom.val

        for eqn in self.equations:
            with source_info_util.user_context(eqn.source_info.traceback):
                values.update(zip(eqn.outvars, step(eqn, *map(read, eqn.invars)), strict=True))
        return list(map(read, self.results))


def variables(atoms: Iterable[Any]) -> list[Var]:
    """Those that are not literals."""
    return [atom for atom in atoms if isinstance(atom, Var)]
