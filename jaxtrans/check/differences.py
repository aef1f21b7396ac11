"""The slopes that a derivative stands for, from one-sided differences of its function in float64."""

import contextlib
import itertools
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from jaxtrans.frontend.names.programs import outermost_transformation
from jaxtrans.frontend.tracing import Trace

_STEPS = (1e-6, 1e-7)
_SETTLED = 1e-3
"""How far apart, relatively, the quotients of the two steps may be."""
_NOISE = 64 * float(np.finfo(float).eps) / _STEPS[-1]
"""The rounding error of a quotient, relative to the function's value and to the step's unit."""


class Differences:
    """Knows the results of `jax.grad`, `value_and_grad`, `jacfwd` and `jacrev`, jitted or not."""

    def __init__(self, trace: Trace) -> None:
        kind, given = outermost_transformation(trace.function)
        # By the position of a result: those of the function's own result, and of the argument.
        self._parts: dict[int, tuple[int, int]] = {}
        if kind in ("", "vmap") or not given.keys() >= {"fun", "argnums", "has_aux"}:
            return

        def function(*arrays: Any) -> list[Any]:
            args, kwargs = trace.arguments.unflatten(arrays)
            result = given["fun"](*args, **kwargs)
            return jax.tree.leaves(result[0] if given["has_aux"] else result)

        self._function = jax.jit(function)
        ends = list(itertools.accumulate((len(layout.labels) for layout in trace.arguments.layouts), initial=0))
        numbers = np.atleast_1d(given["argnums"]) % trace.arguments.positional_count
        varied = [position for number in numbers for position in range(ends[number], ends[number + 1])]
        count = len(jax.eval_shape(function, *trace.jaxpr.in_avals)) if kind == "jacobian" else 1
        first = len(trace.result.labels) - len(varied) if kind == "value_and_grad" else 0
        self._parts = dict(enumerate(itertools.product(range(count), varied), first))

    def slopes(self, arrays: Sequence[Any], position: int, index: tuple[int, ...]) -> tuple[float, float] | None:
        """The least and the greatest number that one element of a result may be; at a kink these are far apart.

        None if the function has no value or no finite slope there, or does not run in float64.
        """
        if position not in self._parts:
            return None
        output, argument = self._parts[position]
        wide = [x.astype(float) if jax.numpy.issubdtype(x.dtype, np.floating) else x for x in arrays]
        split = len(index) - wide[argument].ndim
        unit = max(abs(wide[argument][index[split:]]), 1)

        def value(step: float) -> Any:
            moved = np.array(wide[argument])
            moved[index[split:]] += step * unit
            with contextlib.suppress(Exception), jax.enable_x64(True):  # The user's function may raise anything.
                result = np.asarray(self._function(*wide[:argument], moved, *wide[argument + 1 :])[output])
                if result.dtype == moved.dtype == np.float64:
                    return result[index[:split]]
            return np.nan

        middle = value(0)
        sides = [[(value(sign * step) - middle) / (sign * step * unit) for step in _STEPS] for sign in (-1, 1)]
        sides = [side for side in sides if np.isfinite(side).all()]
        noise = _NOISE * abs(middle) / unit
        # The error of a quotient is proportional to its step, and so is what is left of a slope of zero.
        errors = [abs(coarse - fine) + noise for coarse, fine in sides]
        if not sides or any(e > _SETTLED * max(abs(fine), 0.01) + 2 * noise for e, (_, fine) in zip(errors, sides)):
            return None
        ends = [fine + sign * error for (_, fine), error in zip(sides, errors) for sign in (-1, 1)]
        return min(ends), max(ends)
