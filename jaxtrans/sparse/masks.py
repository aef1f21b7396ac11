"""Runs a derivative program so that a zero by construction stays zero, even times an infinity or a NaN.

Most elements of a seed are zero, and in `jax.jvp` one infinite slope turns them into NaN, which spreads to the other
entries of its row. Here each tangent has a mask, which is false where the tangent is zero by construction:

    t = seed * slope[i] + seed * slope[j]      ->      t = where(mask, seed * slope[i], 0) + ...

A zero of a constant counts too, as it does in the pattern. A zero that was computed does not: `cbrt(x**3)` has the
slope NaN at 0, and not 0. Masks are ordinary arrays, so they mean the same on every target.
"""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxtrans.frontend import version
from jaxtrans.sparse.interpreting import called_from, equations, interpret, is_jax_function

# A matrix product up to these sizes is written as products and a sum, of which a compiler can drop the masked ones.
_LONGEST_SPELLED_SUM = 32
_MOST_SPELLED_PRODUCTS = 1 << 20


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class _Value:
    array: Any
    mask: Any = None
    """Set for a tangent, or a cotangent: where it may be nonzero."""
    is_constant: bool = field(default=False, metadata={"static": True})

    @property
    def is_tangent(self) -> bool:
        return self.mask is not None

    @property
    def has_zeros(self) -> bool:
        """Whether some elements may be zero by construction."""
        return self.is_tangent or (self.is_constant and not self.is_harmless)

    @property
    def is_harmless(self) -> bool:
        """Whether it is known to be finite and nonzero, so that a product with it has the other factor's zeros."""
        if not self.is_constant or isinstance(self.array, jax.core.Tracer):
            return False
        array = np.asarray(self.array)
        return bool(np.isfinite(array).all() and array.all())

    def nonzero(self) -> Any:
        """The mask, for any kind of value."""
        if self.is_tangent:
            return self.mask
        return jnp.asarray(self.array) != 0 if self.has_zeros else jnp.ones(jnp.shape(self.array), bool)


def masked_product(
    jaxpr: version.Jaxpr,
    primals: Sequence[Any],
    seeds: Sequence[Any],
    masks: Sequence[Any],
    vmapped: tuple[Hashable, ...] = (),
) -> list[Any]:
    """The results of `jaxpr`, which is linear in the `seeds`. `vmapped` names the axes of a `vmap` around the call."""
    arguments = [*map(_Value, primals), *map(_Value, seeds, masks)]
    return [jnp.asarray(result.array) for result in _Masker(vmapped).run(jaxpr, arguments)]


class _Masker:
    def __init__(self, vmapped: tuple[Hashable, ...]) -> None:
        self._vmapped = vmapped
        self._rules: dict[str, Callable[[version.Equation, list[_Value]], Sequence[_Value]]] = {
            **_RULES,
            **dict.fromkeys(("jit", "remat2", "closed_call"), self._call),
            "cond": self._cond,
            "while": self._while,
            "scan": self._scan,
            "dot_general": self._dot,
            "conv_general_dilated": self._convolution,
            "custom_linear_solve": self._linear_solve,
        }

    def run(self, jaxpr: version.Jaxpr, arguments: Sequence[_Value]) -> list[_Value]:
        return interpret(jaxpr, arguments, self._step, lambda array: _Value(array, is_constant=True))

    def _step(self, eqn: version.Equation, operands: list[_Value]) -> Sequence[_Value]:
        name = eqn.primitive.name
        if any(x.is_tangent for x in operands):
            return self._rules.get(name, _unknown)(eqn, operands)
        if name == "jit" and not is_jax_function(eqn.params["jaxpr"]):
            # In reverse mode, the constants of the user's function come out of it as residuals.
            return self._call(eqn, operands)
        is_constant = all(x.is_constant for x in operands) and not eqn.effects
        return [_Value(result, is_constant=is_constant) for result in _bind(eqn, operands)]

    def _call(self, eqn: version.Equation, operands: list[_Value]) -> Sequence[_Value]:
        return self.run(called_from(eqn, eqn.params.get("call_jaxpr") or eqn.params["jaxpr"]), operands)

    def _cond(self, eqn: version.Equation, operands: list[_Value]) -> Sequence[_Value]:
        if eqn.params.get("branches_platforms"):
            return _unknown(eqn, operands)
        index, *arguments = operands
        branches = [functools.partial(self.run, branch, arguments) for branch in eqn.params["branches"]]
        columns = zip(*map(jax.eval_shape, branches))
        kinds = [_common_kind([index, *column]) for column in columns]
        alike = [lambda branch=branch: _as_kinds(branch(), kinds) for branch in branches]
        return list(lax.switch(index.array, alike))

    def _while(self, eqn: version.Equation, operands: list[_Value]) -> Sequence[_Value]:
        for_test, rest = _split(operands, eqn.params["cond_nconsts"])
        for_body, initial = _split(rest, eqn.params["body_nconsts"])

        def test(carries: list[_Value]) -> Any:
            return self.run(eqn.params["cond_jaxpr"], [*for_test, *carries])[0].array

        def step(carries: list[_Value]) -> list[_Value]:
            return self.run(eqn.params["body_jaxpr"], [*for_body, *carries])

        if eqn.params["cond_jaxpr"].out_avals[0].shape:
            return self._batched_while(test, step, initial)
        initial = _settled(step, initial)
        return list(lax.while_loop(test, lambda carries: _as_kinds(step(carries), initial), initial))

    def _batched_while(self, test: Callable[..., Any], step: Callable[..., Any], initial: list[_Value]) -> list[_Value]:
        """Under a `vmap`, the test has the carries' first axes, and only those that pass it take the step."""
        initial = _settled(step, initial)

        def step_some(carries: list[_Value]) -> Any:
            passed = test(carries)

            def chosen(new: Any, old: Any) -> Any:
                return lax.select(lax.broadcast_in_dim(passed, old.shape, range(passed.ndim)), new, old)

            return jax.tree.map(chosen, _as_kinds(step(carries), initial), carries)

        return list(lax.while_loop(lambda carries: test(carries).any(), step_some, initial))

    def _scan(self, eqn: version.Equation, operands: list[_Value]) -> Sequence[_Value]:
        constant_count, carry_count = version.scan_counts(eqn.params)
        constants, rest = _split(operands, constant_count)
        initial, arrays = _split(rest, carry_count)

        def step(carries: list[_Value], rows: list[_Value]) -> tuple[list[_Value], list[_Value]]:
            return _split(self.run(eqn.params["jaxpr"], [*constants, *carries, *rows]), carry_count)

        def step_on_any_rows(carries: list[_Value]) -> list[_Value]:
            rows = jax.tree.map(lambda array: jnp.zeros_like(array, shape=array.shape[1:]), arrays)
            return step(carries, rows)[0]

        def step_alike(carries: list[_Value], rows: list[_Value]) -> tuple[list[_Value], list[_Value]]:
            carries, new_rows = step(carries, rows)
            return _as_kinds(carries, initial), new_rows

        initial = _settled(step_on_any_rows, initial)
        options = {key: eqn.params[key] for key in ("length", "reverse", "unroll")}
        last, stacked = lax.scan(step_alike, initial, arrays, **options)
        return [*last, *stacked]

    def _dot(self, eqn: version.Equation, operands: list[_Value]) -> Sequence[_Value]:
        lhs, rhs = operands
        (lhs_summed, _), _ = numbers = eqn.params["dimension_numbers"]
        result_type = eqn.outvars[0].aval
        summed = tuple(range(-len(lhs_summed), 0))
        length = math.prod(jnp.shape(lhs.array)[axis] for axis in lhs_summed)
        lhs_mask, rhs_mask = _aligned(lhs.nonzero(), rhs.nonzero(), numbers)
        is_harmless = lhs.is_harmless or rhs.is_harmless
        if not is_harmless and length <= _LONGEST_SPELLED_SUM and length * result_type.size <= _MOST_SPELLED_PRODUCTS:
            left, right = _aligned(
                jnp.asarray(lhs.array, result_type.dtype), jnp.asarray(rhs.array, result_type.dtype), numbers
            )
            mask = lhs_mask & rhs_mask
            return [_Value(_kept(left * right, mask).sum(summed, dtype=result_type.dtype), mask.any(summed))]
        if lhs.has_zeros and rhs.has_zeros:
            return self._convolution(eqn, operands)
        mask = jnp.broadcast_to(lhs_mask.any(summed) & rhs_mask.any(summed), result_type.shape)
        return [_Value(self._sums_of_products(eqn, lhs, rhs), mask)]

    def _convolution(self, eqn: version.Equation, operands: list[_Value]) -> Sequence[_Value]:
        lhs, rhs = operands
        return [_Value(self._sums_of_products(eqn, lhs, rhs), _reached(eqn, lhs.nonzero(), rhs.nonzero()))]

    def _sums_of_products(self, eqn: version.Equation, lhs: _Value, rhs: _Value) -> Any:
        """The plain result if it is finite, as it nearly always is. Mending it takes three more products."""
        (plain,) = _bind(eqn, [lhs, rhs])
        if lhs.is_harmless or rhs.is_harmless:
            return plain

        def mended() -> Any:
            lhs_is_bad, rhs_is_bad = ~jnp.isfinite(lhs.array), ~jnp.isfinite(rhs.array)
            is_bad = _reached(eqn, lhs_is_bad, rhs.nonzero()) | _reached(eqn, lhs.nonzero(), rhs_is_bad)
            (finite,) = version.bind(eqn, _kept(lhs.array, ~lhs_is_bad), _kept(rhs.array, ~rhs_is_bad))
            return jnp.where(is_bad, plain, finite)

        # A test that differs along a vmap would run both branches.
        failures = lax.psum(jnp.isnan(plain).any().astype(np.int32), self._vmapped)
        return lax.cond(failures > 0, mended, lambda: plain)

    def _linear_solve(self, eqn: version.Equation, operands: list[_Value]) -> Sequence[_Value]:
        """The solve stays whole, with its own derivative rule. Its steps only tell the masks."""
        counts, solve = eqn.params["const_lengths"], eqn.params["jaxprs"].solve
        constants, sides = operands[counts.matvec + counts.vecmat :][: counts.solve], operands[sum(counts) :]
        solutions, extras = _split(_bind(eqn, operands), len(sides))
        if any(each.primitive.name == "while" for each in equations(solve)):
            is_reached = functools.reduce(operator.or_, [side.nonzero().any() for side in sides])
            masks = [jnp.broadcast_to(is_reached, solution.shape) for solution in solutions]
        else:
            masks = [result.nonzero() for result in self.run(solve, [*constants, *sides])[: len(sides)]]
        return [*map(_masked, solutions, masks), *map(_Value, extras)]


def _bind(eqn: version.Equation, operands: Sequence[_Value]) -> list[Any]:
    return version.bind(eqn, *(x.array for x in operands))


def _split(values: list[Any], count: int) -> tuple[list[Any], list[Any]]:
    return values[:count], values[count:]


def _is_inexact(atom: Any) -> bool:
    return isinstance(atom.aval, jax.core.ShapedArray) and bool(jnp.issubdtype(atom.aval.dtype, jnp.inexact))


def _kept(array: Any, mask: Any) -> Any:
    return lax.select(jnp.broadcast_to(mask, jnp.shape(array)), array, jnp.zeros_like(array))


def _masked(array: Any, mask: Any) -> _Value:
    return _Value(_kept(array, mask), jnp.broadcast_to(mask, array.shape))


def _common_kind(values: Sequence[_Value]) -> _Value:
    """A value without an array, of the kind that holds any of these."""
    if any(x.is_tangent for x in values):
        return _Value(None, mask=True)
    return _Value(None, is_constant=all(x.is_constant for x in values))


def _as_kinds(values: Sequence[_Value], models: Sequence[_Value]) -> list[_Value]:
    """Branches and steps have to give trees of one structure."""
    return [
        _Value(x.array, x.nonzero() if model.is_tangent else None, model.is_constant)
        for x, model in zip(values, models, strict=True)
    ]


def _settled(step: Callable[[list[_Value]], list[_Value]], carries: list[_Value]) -> list[_Value]:
    """The first carries of a loop, as values of the kinds that they have after any number of steps."""
    while True:
        following = jax.eval_shape(lambda values: step(values), carries)
        widened = _as_kinds(carries, [_common_kind(pair) for pair in zip(carries, following)])
        if all((x.is_tangent, x.is_constant) == (y.is_tangent, y.is_constant) for x, y in zip(widened, carries)):
            return carries
        carries = widened


def _aligned(lhs: Any, rhs: Any, dimension_numbers: Any) -> tuple[Any, Any]:
    """The operands of a `dot_general`, so that they broadcast to the result's axes followed by the summed ones."""
    (lhs_summed, rhs_summed), (lhs_batch, rhs_batch) = dimension_numbers
    lhs_free = [axis for axis in range(lhs.ndim) if axis not in (*lhs_batch, *lhs_summed)]
    rhs_free = [axis for axis in range(rhs.ndim) if axis not in (*rhs_batch, *rhs_summed)]
    first, middle = len(lhs_batch), len(lhs_batch) + len(lhs_free)
    return (
        lax.expand_dims(lhs.transpose([*lhs_batch, *lhs_free, *lhs_summed]), range(middle, middle + len(rhs_free))),
        lax.expand_dims(rhs.transpose([*rhs_batch, *rhs_free, *rhs_summed]), range(first, middle)),
    )


def _reached(eqn: version.Equation, lhs: Any, rhs: Any) -> Any:
    """The elements of a sum of products that have a term whose factors are both marked."""
    (counts,) = version.bind(eqn, *(mask.astype(atom.aval.dtype) for mask, atom in zip((lhs, rhs), eqn.invars)))
    return counts != 0


def _unknown(eqn: version.Equation, operands: list[_Value]) -> Sequence[_Value]:
    """Any element of any result may be nonzero."""
    return [
        _Value(result, jnp.ones(result.shape, bool) if _is_inexact(variable) else None)
        for variable, result in zip(eqn.outvars, _bind(eqn, operands))
    ]


def _elementwise(eqn: version.Equation, operands: list[_Value]) -> Sequence[_Value]:
    """For what is zero where all its operands are."""
    if not _is_inexact(eqn.outvars[0]):
        return _unknown(eqn, operands)
    (result,), mask = _bind(eqn, operands), functools.reduce(operator.or_, [x.nonzero() for x in operands])
    return [_Value(result, jnp.broadcast_to(mask, result.shape))]


def _passed_on(eqn: version.Equation, operands: list[_Value]) -> Sequence[_Value]:
    return [_Value(result, x.mask, x.is_constant) for result, x in zip(_bind(eqn, operands), operands)]


def _product(eqn: version.Equation, operands: list[_Value]) -> Sequence[_Value]:
    if any(x.is_harmless for x in operands):
        return _elementwise_scaled(eqn, operands)
    (result,) = _bind(eqn, operands)
    return [_masked(result, functools.reduce(operator.and_, [x.nonzero() for x in operands if x.has_zeros]))]


def _quotient(eqn: version.Equation, operands: list[_Value]) -> Sequence[_Value]:
    dividend, divisor = operands
    if divisor.is_harmless:
        return _elementwise_scaled(eqn, operands)
    (result,) = _bind(eqn, operands)
    return [_masked(result, dividend.nonzero())]


def _elementwise_scaled(eqn: version.Equation, operands: list[_Value]) -> Sequence[_Value]:
    (result,), (tangent,) = _bind(eqn, operands), [x for x in operands if x.is_tangent]
    return [_Value(result, jnp.broadcast_to(tangent.mask, result.shape))]


def _move(eqn: version.Equation, operands: list[_Value]) -> Sequence[_Value]:
    """The masks go the way of the elements."""
    masks = [x.nonzero() if _is_inexact(atom) else x.array for atom, x in zip(eqn.invars, operands)]
    return list(map(_Value, _bind(eqn, operands), version.bind(eqn, *masks)))


def _reduce_sum(eqn: version.Equation, operands: list[_Value]) -> Sequence[_Value]:
    return [_Value(_bind(eqn, operands)[0], operands[0].mask.any(tuple(eqn.params["axes"])))]


def _counted(*signs: int | None) -> Callable[[version.Equation, list[_Value]], Sequence[_Value]]:
    """For an op that adds or multiplies elements: on masks of ones, it counts the terms of each result.

    Each operand has the sign with which its terms count up, or None if it only says where they go.
    """

    def rule(eqn: version.Equation, operands: list[_Value]) -> Sequence[_Value]:
        ones = [
            x.array if sign is None else sign * x.nonzero().astype(atom.aval.dtype)
            for sign, atom, x in zip(signs, eqn.invars, operands, strict=True)
        ]
        (result,), (counts,) = _bind(eqn, operands), version.bind(eqn, *ones)
        return [_masked(result, counts != 0) if eqn.primitive.name == "scatter-mul" else _Value(result, counts != 0)]

    return rule


def _scatter(eqn: version.Equation, operands: list[_Value]) -> Sequence[_Value]:
    is_plain = eqn.params.get("update_jaxpr") is None or not eqn.params["update_jaxpr"].eqns
    return _counted(1, None, 1)(eqn, operands) if is_plain else _unknown(eqn, operands)


def _mixing(axes_of: Callable[[Any], Sequence[int]]) -> Callable[[version.Equation, list[_Value]], Sequence[_Value]]:
    """For a linear map of the last operand along some of its axes, which follow from the parameters."""

    def rule(eqn: version.Equation, operands: list[_Value]) -> Sequence[_Value]:
        (result,) = _bind(eqn, operands)
        return [_masked(result, operands[-1].nonzero().any(tuple(axes_of(eqn.params)), keepdims=True))]

    return rule


_RULES: dict[str, Callable[[version.Equation, list[_Value]], Sequence[_Value]]] = {
    **dict.fromkeys(
        "add add_any sub neg max min complex real imag conj convert_element_type reduce_precision".split(), _elementwise
    ),
    **dict.fromkeys("copy name stop_gradient optimization_barrier device_put sharding_constraint".split(), _passed_on),
    **dict.fromkeys(
        """broadcast_in_dim reshape squeeze transpose rev slice concatenate stack unstack split tile pad select_n gather
        dynamic_slice dynamic_update_slice""".split(),
        _move,
    ),
    "mul": _product,
    "div": _quotient,
    "reduce_sum": _reduce_sum,
    **dict.fromkeys(("cumsum", "reduce_window_sum"), _counted(1)),
    **dict.fromkeys(("select_and_scatter_add", "select_and_gather_add"), _counted(1, None)),
    **dict.fromkeys(("scatter-add", "scatter-mul"), _counted(1, None, 1)),
    "scatter-sub": _counted(1, None, -1),
    "scatter": _scatter,
    "fft": _mixing(lambda params: range(-len(params["fft_lengths"]), 0)),
    "triangular_solve": _mixing(lambda params: [-2 if params["left_side"] else -1]),
    "tridiagonal_solve": _mixing(lambda params: [-2]),
}
