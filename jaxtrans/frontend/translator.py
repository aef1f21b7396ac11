"""Walks jaxprs, and holds what the rules of one translation share."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any

import jax
import numpy as np
from jax.extend.core import Literal

from jaxtrans.errors import TranspileError, UnsupportedError
from jaxtrans.frontend import version
from jaxtrans.frontend.jaxprs import inlined_size
from jaxtrans.frontend.lifting import LiftedWeights
from jaxtrans.frontend.names.closures import ClosedOver
from jaxtrans.frontend.names.source import Sources
from jaxtrans.frontend.values import type_of
from jaxtrans.frontend.weights import StoredArrays
from jaxtrans.ir import Constant, Function, Region, Shape, Span, Value
from jaxtrans.simplify.simplifier import Simplifier, compact

MOST_EQUATIONS = 5_000_000
DEEPEST_NESTING = 64

_CREATES_REF = ("new_ref", "empty_ref")


class Translator:
    """The state of one translation."""

    def __init__(
        self,
        translate_equation: Callable[[Translator, version.Equation, list[Value]], Sequence[Value]],
        new_builder: Callable[[], Simplifier],
        traces_jax: bool,
        idioms: frozenset[str],
        taken: Iterable[str] = (),
    ) -> None:
        self._translate_equation = translate_equation
        self.traces_jax = traces_jax
        self.keeps_rules = traces_jax
        self.is_in_while_loop = False
        self.lifted: LiftedWeights | None = None
        self.stored: StoredArrays | None = None
        self._idioms = idioms
        self.widens_approximations = False
        self.functions: dict[str, Function] = {}
        # Functions that the user did not write as such, which are not worth keeping for one call.
        self.incidental: set[str] = set()
        # What rules remember between equations, each under a key of its own.
        self.memo: dict[Hashable, Any] = {}
        self.builder = new_builder()
        self.sources = Sources()
        self.closed_over: ClosedOver | None = None
        self._new_builder = new_builder
        self._keys = set(taken)
        self._key_counts: Counter[str] = Counter()
        self._constants: dict[int, tuple[object, Constant]] = {}
        self._names: dict[int, tuple[object, dict[Any, str]]] = {}
        self._span_is_fixed = False
        self._depth = 0
        self._equations = 0

    def wants(self, path: str) -> bool:
        """Whether a call of this public JAX function is to stay one op."""
        return self.traces_jax or path in self._idioms

    def reserve(self, name: str) -> str:
        """A new key for `functions`."""
        key = name
        while key in self._keys:
            self._key_counts[name] += 1
            key = f"{name}.{self._key_counts[name]}"
        self._keys.add(key)
        return key

    def define(self, function: Function) -> str:
        """Adds a function to the module, and returns its key."""
        key = self.reserve(function.name)
        self.functions[key] = function
        return key

    def function_body(self, params: Sequence[Value], build: Callable[..., Iterable[Value]]) -> Region:
        """A region that shares no values with the one being built."""
        outer, self.builder = self.builder, self._new_builder()
        self.builder.span = outer.span and outer.span.without_callers()
        try:
            return self.builder.region(params, build)
        finally:
            self.builder = outer

    def body(
        self, jaxpr: version.Jaxpr, params: Sequence[Value], shapes: Sequence[Shape] = (), span: Span | None = None
    ) -> Region:
        """`jaxpr` as a function's body. Parameters are first broadcast to `shapes`; all ops get `span`, if given."""

        def build(*params: Value) -> list[Value]:
            self.builder.span = span.without_callers() if span else self.builder.span
            arguments = [self.builder.broadcast(param, shape) for param, shape in zip(params, shapes)] or params
            return self.inline(jaxpr, arguments, fixed_span=span is not None, names_inputs=True)

        return self.function_body(params, build)

    def region(self, jaxpr: version.Jaxpr, captured: Sequence[Value] = ()) -> Region:
        """`jaxpr` as a nested region. `captured` stands for its first inputs; the others become parameters."""
        return self.builder.region(
            self.parameters(jaxpr)[len(captured) :], lambda *rest: self.inline(jaxpr, [*captured, *rest])
        )

    def parameters(self, jaxpr: version.Jaxpr) -> list[Value]:
        """New values for `jaxpr`'s inputs, with the user's names."""
        inner = version.opened(jaxpr)
        names = self.names_in(inner)
        return [Value(type_of(variable.aval), names.get(variable)) for variable in inner.invars]

    def inline(
        self, jaxpr: version.Jaxpr, arguments: Sequence[Value], *, fixed_span: bool = False, names_inputs: bool = False
    ) -> list[Value]:
        """Adds `jaxpr`'s equations. With `fixed_span`, they all count as part of the current expression."""
        jaxpr = version.closed(jaxpr)
        if self._depth >= DEEPEST_NESTING:
            raise UnsupportedError(f"{self.builder.span}: calls and loops nest more than {DEEPEST_NESTING} deep")
        inner = version.opened(jaxpr)
        if self._equations + inlined_size(self.memo, inner, self.traces_jax) > MOST_EQUATIONS:
            raise UnsupportedError(
                f"the program has over {MOST_EQUATIONS:,} equations once its calls are inlined, as all with symbolic "
                "sizes are; use lax.scan for long loops"
            )
        self._equations += len(inner.eqns)
        self._refuse_outer_refs(inner)
        if any(eqn.primitive.name in _CREATES_REF for eqn in inner.eqns):
            jaxpr = version.without_refs(jaxpr)
            inner = version.opened(jaxpr)
        state = self._span_is_fixed, self._depth, self.builder.span
        self._span_is_fixed, self._depth = self._span_is_fixed or fixed_span, self._depth + 1
        try:
            names = self.names_in(inner)
            for variable, argument in zip(inner.invars, arguments) if names_inputs else ():
                argument.name = argument.name or names.get(variable)
            return self._equations_of(inner, jaxpr.consts, arguments, names)
        finally:
            self._span_is_fixed, self._depth, self.builder.span = state

    def names_in(self, jaxpr: Any, parameters: Sequence[str | None] | None = None) -> dict[Any, str]:
        """The user's names for `jaxpr`'s variables. The first call decides what its parameters are called."""
        if id(jaxpr.eqns) not in self._names:
            self._names[id(jaxpr.eqns)] = jaxpr.eqns, self.sources.names(jaxpr, parameters)
        return self._names[id(jaxpr.eqns)][1]

    def _refuse_outer_refs(self, jaxpr: Any) -> None:
        refs = [variable for variable in jaxpr.constvars if version.is_ref(variable.aval)]
        for eqn in jaxpr.eqns if refs else ():
            if any(atom is ref for atom in eqn.invars for ref in refs):
                raise UnsupportedError(
                    f"{self.sources.span(eqn)}: a mutable array (jax.Ref) from outside the function cannot be "
                    "translated; pass its value in and return the new one"
                )

    def _equations_of(
        self, jaxpr: Any, consts: Sequence[Any], arguments: Sequence[Value], names: dict[Any, str]
    ) -> list[Value]:
        builder, outer_span = self.builder, self.builder.span
        values = dict(zip(jaxpr.invars, arguments, strict=True))
        for variable, const in zip(jaxpr.constvars, consts):
            values[variable] = self._constant(const, variable.aval, names.get(variable))

        def read(atom: Any) -> Value:
            return self._constant(atom.val, atom.aval) if type(atom) is Literal else values[atom]

        for eqn in jaxpr.eqns:
            if not self._span_is_fixed:
                builder.span = self.sources.span(eqn, outer_span) or outer_span
            results = self._translate_equation(self, eqn, list(map(read, eqn.invars)))
            for variable, result in zip(eqn.outvars, results, strict=True):
                values[variable] = result
                if result.name is None and variable in names and builder.producer(result):
                    result.name = names[variable]
        return list(map(read, jaxpr.outvars))

    def _constant(self, array: Any, aval: Any, name: str | None = None) -> Value:
        type_ = type_of(aval)
        if isinstance(array, jax.core.Tracer):
            raise TranspileError("the function closes over a traced value; pass that value as an argument")
        if type_.dtype.kind == "key":
            data = jax.random.key_data(array)
            return self.builder.op("wrap_key", [self._constant(data, jax.typeof(data))], type_)
        if 0 in type_.shape or type_.dtype.kind == "float0":
            return self.builder.broadcast(Constant(np.zeros((), type_.dtype.numpy)), type_.shape)
        if self.lifted and (parameter := self.lifted.parameter_for(array, type_)):
            return parameter
        if self.stored and (weight := self.stored.value_for(self.builder, array, type_, name)):
            return weight
        if not type_.shape:
            return Constant(np.asarray(array).astype(type_.dtype.numpy))
        known = self._constants.get(id(array))
        if known is None or known[1].dtype is not type_.dtype:
            # A copy, so that later changes to the user's array do not reach the program.
            constant = compact(Constant(np.array(array, type_.dtype.numpy, order="C"), name=name))
            if constant.shape and self.closed_over:
                self.closed_over.label(constant)
            known = self._constants[id(array)] = array, constant
        return self.builder.broadcast(known[1], type_.shape)
