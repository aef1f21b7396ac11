"""The slopes that a derivative stands for, from differences of its function in float64."""

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import lax
from numpy.typing import NDArray

from jaxtrans.frontend.arguments import plain_signature
from jaxtrans.frontend.names.programs import outermost_transformation
from jaxtrans.frontend.tracing import Trace, trace
from jaxtrans.ir import Module, Op, Value
from jaxtrans.passes.widening import Literals, as_stored
from jaxtrans.precision.closeness import Arrays, as_double, is_float
from jaxtrans.precision.compiling import jit_for
from jaxtrans.precision.wide import WideEvaluator

STEPS = np.array([1e-4, 1e-5, 1e-6, 1e-7, 1e-8])
_SETTLED = 1e-2
"""How far apart, relatively, the quotients of two steps may be."""
_NOISE = 16 * float(np.finfo(float).eps)


class Block(NamedTuple):
    """A result that holds the slopes of one output by one argument. Both are positions among the leaves."""

    output: int
    argument: int


@dataclass(frozen=True)
class Derivative:
    """A function that `jax.grad`, `value_and_grad`, `jacfwd` or `jacrev` made, jitted or not."""

    original: Trace
    """Its function, on the same flat arguments."""
    blocks: dict[int, Block]
    """By the position of the result."""


def derivative_of(traced: Trace) -> Derivative | None:
    """None for any other function, and for complex numbers."""
    kind, given = outermost_transformation(traced.function)
    if kind in ("", "vmap") or not given.keys() >= {"fun", "argnums", "has_aux"}:
        return None

    def function(*arrays: Any) -> list[Any]:
        args, kwargs = traced.arguments.unflatten(arrays)
        result = given["fun"](*args, **kwargs)
        return jax.tree.leaves(result[0] if given["has_aux"] else result)

    function.__signature__ = plain_signature(traced.arguments.labels)  # type: ignore[attr-defined]
    avals, ends = (
        traced.jaxpr.in_avals,
        list(itertools.accumulate((len(x.labels) for x in traced.arguments.layouts), initial=0)),
    )
    original = trace(function, avals, name=traced.name)
    numbers = np.atleast_1d(given["argnums"]) % traced.arguments.positional_count
    varied = [position for number in numbers for position in range(ends[number], ends[number + 1])]
    outputs = original.jaxpr.out_avals
    first = len(traced.result.labels) - len(varied) if kind == "value_and_grad" else 0
    blocks = dict(enumerate(itertools.starmap(Block, itertools.product(range(len(outputs)), varied)), first))
    is_real = [jax.numpy.issubdtype(x.dtype, np.floating) for x in (*outputs, *(avals[k] for k in varied))]
    return Derivative(original, blocks) if all(is_real) else None


class Bounds(NamedTuple):
    """The least and the greatest slope. They are far apart at a kink, and NaN where there is no finite slope."""

    low: NDArray[Any]
    high: NDArray[Any]

    @property
    def middle(self) -> NDArray[Any]:
        return np.asarray((self.low + self.high) / 2)

    def excess(self, slopes: Any) -> NDArray[Any]:
        """How far outside these lie; 0 where that is not known."""
        return np.asarray(np.fmax(np.fmax(self.low - slopes, slopes - self.high), 0))


class Slopes:
    """Those of a module without shards. It is used in 64-bit mode.

    Each `stop_gradient` that `is_frozen` keeps the value that it has at the arguments, as a derivative supposes.
    """

    def __init__(
        self, module: Module, limit: Any, literals: Literals = as_stored, frozen: frozenset[Op[Any]] = frozenset()
    ) -> None:
        def run(arrays: list[Any]) -> list[Any]:
            return _Freezing(module, arrays, limit, literals, frozen).results()

        def run_beside(base: list[Any], moved: list[Any]) -> list[Any]:
            pairs = [jax.numpy.stack(pair) for pair in zip(base, moved)]
            return [y[1] for y in jax.vmap(run, axis_name="pair")(pairs)]

        self._run = jit_for(module)(run_beside if frozen else lambda _, moved: run(moved))

    def values(self, arrays: Sequence[Any], directions: Mapping[int, Any], step: float) -> Arrays:
        """The outputs, with some arguments moved along these directions."""
        base = [as_double(x) if is_float(x) else x for x in arrays]
        return list(map(np.asarray, self._run(base, moved_along(base, directions, step))))

    def along(self, arrays: Sequence[Any], directions: Mapping[int, Any]) -> list[Bounds]:
        """For each output."""
        middle = self.values(arrays, directions, 0)
        sides = [[self.values(arrays, directions, sign * step) for step in STEPS] for sign in (-1, 1)]
        return [_bounds(value, [np.array([ys[k] for ys in side]) for side in sides]) for k, value in enumerate(middle)]

    def by_element(self, arrays: Sequence[Any], argument: int, index: tuple[int, ...]) -> list[Bounds]:
        """For each output."""
        direction = np.zeros(arrays[argument].shape)
        direction[index] = unit = units_of(arrays[argument])[index]
        return [Bounds(low / unit, high / unit) for low, high in self.along(arrays, {argument: direction})]


def moved_along(arrays: Sequence[Any], directions: Mapping[int, Any], step: float) -> list[Any]:
    return [np.asarray(as_double(x) + step * directions[k]) if k in directions else x for k, x in enumerate(arrays)]


def units_of(array: Any) -> NDArray[Any]:
    """For each element, the length that steps are relative to."""
    sizes = np.nan_to_num(abs(as_double(array)), posinf=0)
    typical = float(np.mean(sizes)) if sizes.any() else 1
    return np.asarray(np.maximum(sizes, min(typical, 1)))


def _bounds(middle: NDArray[Any], sides: Sequence[NDArray[Any]]) -> Bounds:
    """Each side has the values for all steps. At the edge of a domain, one side will do."""
    ends, is_known = [], np.ones(middle.shape, bool)
    for sign, values in zip((-1, 1), sides):
        slope, error = _one_sided(middle, values, sign)
        ends += [slope - error, slope + error]
        is_known &= np.isfinite(slope) | np.isnan(values).all(0)
    return Bounds(*(np.where(is_known, end.reduce(ends), np.nan) for end in (np.fmin, np.fmax)))


def _one_sided(middle: NDArray[Any], values: NDArray[Any], sign: int) -> tuple[NDArray[Any], NDArray[Any]]:
    """The slope and its error, from the longest steps that agree, and from shorter ones as far as they confirm that.

    So a guard that makes the function flat within 1e-7 of a point does not hide the slope around it.
    """
    steps = STEPS.reshape(-1, *[1] * middle.ndim)
    quotients, noise = (values - middle) / (sign * steps), _NOISE * abs(middle) / steps
    # A quotient's error is proportional to its step. So is what is left of a slope of zero, which shrinks tenfold.
    errors = abs(np.diff(quotients, axis=0)) + noise[1:]
    is_shrinking = abs(quotients[1:]) <= abs(quotients[:-1]) / 5
    is_settled = (errors <= _SETTLED * abs(quotients[1:]) + 3 * noise[1:]) | (is_shrinking & (quotients[1:] != 0))
    slope, error = np.full(middle.shape, np.nan), np.full(middle.shape, np.inf)
    for quotient, own_error, is_usable in zip(quotients[1:], errors, is_settled):
        is_better = is_usable & (own_error < error) & ~(abs(quotient - slope) > error)
        slope, error = np.where(is_better, quotient, slope), np.where(is_better, own_error, error)
    return slope, error


class _Freezing(WideEvaluator):
    def __init__(
        self, module: Module, arrays: Sequence[Any], limit: Any, literals: Literals, frozen: frozenset[Op[Any]]
    ) -> None:
        super().__init__(module, arrays, limit, literals)
        self._frozen = frozen

    def op(self, op: Op[Any], inputs: Sequence[Any], outer: Mapping[Value, Any]) -> list[Any]:
        outputs = super().op(op, inputs, outer)
        return [lax.all_gather(y, "pair")[0] for y in outputs] if op in self._frozen else outputs
