"""The ways to make a case smaller. Each yields candidates, the boldest first, as functions that build them."""

import functools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import Var, jaxpr_as_fun, jaxprs_in_params

from jaxtrans.frontend import version
from jaxtrans.runtime.leaves import is_key
from jaxtrans.shrinking.case import Case, variables

Candidates: TypeAlias = Iterator[Callable[[], Case]]

_CALLS = frozenset("jit closed_call call eval_jaxpr remat2 custom_jvp_call custom_vjp_call".split())
_SHAPE_PARAMETERS = ("shape", "new_sizes", "limit_indices", "slice_sizes", "sizes")
_MOST_ITERATIONS = 1_000_000

SIMPLE_ARRAYS: dict[str, Callable[[Any, Any], Any]] = {
    "np.zeros({shape}, {dtype})": np.zeros,
    "np.ones({shape}, {dtype})": np.ones,
    "np.arange({size}).astype({dtype}).reshape({shape})": lambda shape, dtype: (
        np.arange(math.prod(shape)).astype(dtype).reshape(shape)
    ),
    "np.random.RandomState(0).standard_normal({shape}).astype({dtype})": lambda shape, dtype: np.asarray(
        np.random.RandomState(0).standard_normal(shape)
    ).astype(dtype),
}
"""Arrays that a script can make in a line, the simplest first."""


def _runs(count: int) -> Iterator[range]:
    """Halves, then quarters, down to single items; the later ones first."""
    for length in dict.fromkeys(-(-count // 2**level) for level in range(1, count.bit_length() + 1)):
        yield from (range(start, min(start + length, count)) for start in reversed(range(0, count, length)))


def drop_results(case: Case) -> Candidates:
    """Fewer results, and nothing that only the others need."""

    def without(run: range) -> Case:
        return replace(case, results=[y for k, y in enumerate(case.results) if k not in run]).pruned()

    return (functools.partial(without, run) for run in _runs(len(case.results)))


def cut_equations(case: Case) -> Candidates:
    """Without a run of equations: what it gave becomes inputs, and what it took becomes results.

    NaN and inf never become inputs, which would hide their origin, nor results unless they reached one before.
    """
    values = case.values
    spoiled = {var for eqn in case.equations for var in eqn.outvars if var not in values or not _is_finite(values[var])}
    guilty = spoiled.intersection(variables(case.results))
    for eqn in reversed(case.equations):
        if not guilty.isdisjoint(eqn.outvars):
            guilty |= spoiled.intersection(variables(eqn.invars))

    def without(run: range) -> Case:
        kept, lost, lifted, taken = [], set[Var](), dict[Var, Any](), dict[Var, None]()
        for place, eqn in enumerate(case.equations):
            if place in run or not lost.isdisjoint(variables(eqn.invars)):
                lost |= spoiled.intersection(eqn.outvars)
                lifted |= {var: values[var] for var in eqn.outvars if var not in spoiled}
                taken |= dict.fromkeys(
                    var for var in variables(eqn.invars) if var not in spoiled or var in guilty or var not in values
                )
            else:
                kept.append(eqn)
        made = {var for eqn in kept for var in eqn.outvars}
        results = [var for var in dict.fromkeys([*variables(case.results), *taken]) if var in made]
        return Case(kept, results, {**case.inputs, **lifted}, case.constants).pruned()

    return (functools.partial(without, run) for run in _runs(len(case.equations)) if len(run) < len(case.equations))


def bypass_equations(case: Case) -> Candidates:
    """With an operand in the place of an equation's result, which shortens a chain that has to stay connected."""

    def without(run: range) -> Case:
        skipped = {id(case.equations[place]) for place in run}

        def step(eqn: version.Equation, *operands: Any) -> Sequence[Any]:
            alike = [x for atom, x in zip(eqn.invars, operands) if [_type(atom)] == list(map(_type, eqn.outvars))]
            return alike[:1] if id(eqn) in skipped and alike else version.bind(eqn, *operands)

        smaller = case.retraced(step).pruned()
        return smaller if smaller.size < case.size else case

    return (functools.partial(without, run) for run in _runs(len(case.equations)))


def open_calls_and_loops(case: Case) -> Candidates:
    """With calls and taken branches inlined, and loops cut in two, so that `cut_equations` can get at the parts."""
    nested = [eqn for eqn in case.equations if eqn.primitive.name in _CALLS or eqn.primitive.name == "cond"]
    loops = [eqn for eqn in case.equations if eqn.primitive.name in ("scan", "while")]

    def opened(chosen: Sequence[version.Equation]) -> Case:
        known = {id(eqn): [case.values.get(x) if isinstance(x, Var) else x.val for x in eqn.invars] for eqn in chosen}

        def step(eqn: version.Equation, *operands: Any) -> Sequence[Any]:
            if id(eqn) not in known:
                return version.bind(eqn, *operands)
            return _OPENERS.get(eqn.primitive.name, _inline)(eqn, operands, known[id(eqn)])

        return case.retraced(step).pruned()

    groups = ([nested] if len(nested) > 1 else []) + [[eqn] for eqn in nested + loops]
    return (functools.partial(opened, group) for group in groups)


def _call(jaxpr: Any, *operands: Any) -> list[Any]:
    return list(jaxpr_as_fun(version.closed(jaxpr))(*operands))


def _inline(eqn: version.Equation, operands: Sequence[Any], values: Sequence[Any]) -> list[Any]:
    return _call(eqn.params.get("jaxpr") or eqn.params["call_jaxpr"], *operands)


def _taken_branch(eqn: version.Equation, operands: Sequence[Any], values: Sequence[Any]) -> list[Any]:
    return _call(eqn.params["branches"][int(values[0])], *operands[1:])


def _halves(eqn: version.Equation, operands: Sequence[Any], values: Sequence[Any]) -> list[Any]:
    (fixed, count), length, reverse = version.scan_counts(eqn.params), eqn.params["length"], eqn.params["reverse"]
    carries, stacks = list(operands[fixed : fixed + count]), operands[fixed + count :]

    def step(state: list[Any], rows: list[Any]) -> tuple[list[Any], list[Any]]:
        results = _call(eqn.params["jaxpr"], *operands[:fixed], *state, *rows)
        return results[:count], results[count:]

    if length <= 1:
        carries, rows = step(carries, [x[0] for x in stacks])
        return [*carries, *(row[None] for row in rows)]
    parts = {}
    for start, stop in [(0, length // 2), (length // 2, length)][:: -1 if reverse else 1]:
        carries, parts[start] = lax.scan(step, carries, [x[start:stop] for x in stacks], stop - start, reverse)
    return [*carries, *map(jnp.concatenate, zip(parts[0], parts[length // 2]))]


def _counted(eqn: version.Equation, operands: Sequence[Any], values: Sequence[Any]) -> list[Any]:
    """A while loop as a scan of as many steps as it takes on this input."""
    middle = eqn.params["cond_nconsts"]
    first = middle + eqn.params["body_nconsts"]

    def goes_on(state: tuple[Any, list[Any]]) -> Any:
        return _call(eqn.params["cond_jaxpr"], *values[:middle], *state[1])[0].any() & (state[0] < _MOST_ITERATIONS)

    def step(given: Sequence[Any], state: list[Any]) -> list[Any]:
        return _call(eqn.params["body_jaxpr"], *given[middle:first], *state)

    with jax.core.eval_context():
        count, _ = lax.while_loop(goes_on, lambda s: (s[0] + 1, step(values, s[1])), (0, list(values[first:])))
        length = int(count)
    return list(lax.scan(lambda state, _: (step(operands, state), None), list(operands[first:]), length=length)[0])


_OPENERS = {"cond": _taken_branch, "scan": _halves, "while": _counted}


def lift_constants(case: Case) -> Candidates:
    """With the constant arrays as inputs, which can be simplified."""
    if case.constants:
        yield lambda: replace(case, inputs={**case.inputs, **case.constants}, constants={})


def shrink_sizes(case: Case) -> Candidates:
    """With all axes of one length cut to a shorter one."""

    def cut(old: int, start: int, new: int) -> Case:
        def change(array: Any) -> Any:
            return (
                array[tuple(slice(start, start + new) if n == old else slice(None) for n in jnp.shape(array))]
                if old in jnp.shape(array)
                else array
            )

        def step(eqn: version.Equation, *operands: Any) -> Sequence[Any]:
            if any(jaxprs_in_params(eqn.params)) and [x.aval.shape for x in eqn.invars] != list(
                map(jnp.shape, operands)
            ):
                raise TypeError("a nested jaxpr keeps its shapes")
            # Lengths that are one off come from shifted slices.
            sizes = {old: new, old - 1: new - 1} if old > 4 else {old: new}
            changed = {
                key: tuple(sizes.get(n, n) for n in eqn.params[key]) for key in _SHAPE_PARAMETERS if key in eqn.params
            }
            return version.bind(eqn.replace(params={**eqn.params, **changed}), *operands)

        return case.retraced(step, change)

    for old in sorted({n for array in case.args for n in jnp.shape(array) if n > 1}, reverse=True):
        half = (old + 1) // 2
        for start, new in dict.fromkeys([(0, 1), (0, half), (old - half, half), (old // 4, half)]):
            yield functools.partial(cut, old, start, new)


def simplify_inputs(case: Case) -> Candidates:
    """With one input as a simpler array, or with fewer digits."""
    for var, array in case.inputs.items():
        if is_key(array) or array.dtype == jax.dtypes.float0:
            continue
        given = np.asarray(array)
        simple = [make(given.shape, given.dtype) for make in SIMPLE_ARRAYS.values()][: None if given.size > 8 else 2]
        rounded = [np.round(given, digits) for digits in (0, 2) if given.dtype.kind in "fc"]
        for other in (*simple, *rounded):
            if other.tobytes() == given.tobytes():
                break
            if _is_finite(other) or not _is_finite(given):
                yield functools.partial(replace, case, inputs={**case.inputs, var: jnp.asarray(other)})


def _type(atom: Any) -> object:
    return getattr(atom.aval, "shape", None), getattr(atom.aval, "dtype", None)


def _is_finite(array: Any) -> bool:
    is_inexact = hasattr(array, "dtype") and jnp.issubdtype(array.dtype, np.inexact)
    return not is_inexact or bool(np.isfinite(np.asarray(array)).all())


MOVES = (
    drop_results,
    cut_equations,
    bypass_equations,
    open_calls_and_loops,
    lift_constants,
    shrink_sizes,
    simplify_inputs,
)
"""In the order in which they are tried."""
