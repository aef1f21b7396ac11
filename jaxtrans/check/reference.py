"""The ways of running the original with JAX. Each compiles on first use."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from numpy.typing import NDArray

from jaxtrans.check import factorizations
from jaxtrans.driver.pipeline import Transformed
from jaxtrans.interpreter.evaluate import evaluate
from jaxtrans.passes.widening import as_stored
from jaxtrans.precision import rounding, wide
from jaxtrans.precision.bounded import LoopProbe
from jaxtrans.precision.compiling import jit_for
from jaxtrans.runtime.leaves import as_numpy
from jaxtrans.spmd.shards import split_shards

Arrays: TypeAlias = list[NDArray[Any]]

_WIDER = {"float": np.float64, "complex": np.complex128}


class Reference:
    """What a program is compared with: the original, or its IR after the user's passes."""

    def __init__(self, program: Transformed, factorize: factorizations.Factorize | None = None) -> None:
        self.module = module = split_shards(program.reference_module)
        self.loops = LoopProbe(module)
        self.ops = frozenset(op.name for op in module.walk())
        self.can_raise = bool(self.ops & {"check", "guard"})
        self.takes_any_input = "while" not in self.ops and not self.can_raise
        self._program = program
        self._dtypes = [value.dtype for value in module.main.body.params]
        is_original = not program.has_user_passes
        self._function = program.trace.flat_function if is_original else functools.partial(evaluate, module)
        jit, literals = jit_for(module), program.widening.literals if program.widening else as_stored
        self._jitted = jit(self._function)
        self._disturbed = jit(functools.partial(rounding.disturbed_results, module))
        self._widened = jit(functools.partial(wide.wide_results, module, literals=literals))
        self._rebased = factorizations.rebased(module, factorize)
        self._nudged = jax.jit(lambda arrays, seed: rounding.disturbed_arguments(arrays, self._dtypes, seed))

    def jitted(self, arrays: Sequence[Any]) -> Arrays:
        """The results under `jax.jit`."""
        return _on_host(self._jitted(*self._as_traced(arrays)))

    def eager(self, arrays: Sequence[Any]) -> Iterator[Arrays]:
        """The results without `jax.jit`; then, where it is quick, without that of the functions called as well."""
        for disable in (False, True)[: 1 if self.ops & {"scan", "while", "for"} else 2]:
            results = None
            # Not everything that can be jitted also runs eagerly.
            with contextlib.suppress(Exception), jax.disable_jit(disable):
                results = _on_host(self._function(*self._as_traced(arrays)))
            if results is not None:
                yield results

    def in_double_precision(self, arrays: Sequence[Any]) -> Arrays | None:
        """The results for float64 arguments, if the function takes those. A widened program has a truth of its own."""
        if self._program.widening:
            limit = self._loop_limit(arrays)
            with jax.enable_x64(True):
                return _on_host(self._widened(list(arrays), limit))
        if self._program.has_user_passes or "while" in self.ops:
            return None
        doubles = [x.astype(_WIDER[dtype.kind]) if dtype.is_inexact else x for x, dtype in zip(arrays, self._dtypes)]
        with contextlib.suppress(Exception), jax.enable_x64(True):
            return _on_host(self._jitted(*doubles))
        return None

    def nearby(self, arrays: Sequence[Any]) -> Iterator[Arrays]:
        """The results for arguments that are off by a rounding error. This needs no new compilation."""
        if self.takes_any_input:
            for seed in rounding.SEEDS[:4]:
                yield self.jitted(self._nudged(list(arrays), seed))

    def disturbed(self, arrays: Sequence[Any]) -> Callable[[rounding.Disturbance], Arrays]:
        """Runs the IR on these arguments."""
        limit = self._loop_limit(arrays)
        return lambda disturbance: _on_host(self._disturbed(list(arrays), limit, disturbance))

    def in_both_precisions(self, arrays: Sequence[Any]) -> Callable[[Sequence[Any]], tuple[Arrays, Arrays]]:
        """Runs the IR as it is and in double precision, on arguments that are near these."""
        limit = self._loop_limit(arrays)

        def run(nearby: Sequence[Any]) -> tuple[Arrays, Arrays]:
            plain = _on_host(self._disturbed(list(nearby), limit, rounding.Disturbance()))
            with jax.enable_x64(True):
                return plain, _on_host(self._widened(list(nearby), limit))

        return run

    def rebased(self, arrays: Sequence[Any], got: Arrays) -> Arrays:
        """The results if JAX had chosen the same valid factorizations as the code that gave `got`."""
        return _on_host(self._rebased(list(arrays), self._loop_limit(arrays), got))

    def _loop_limit(self, arrays: Sequence[Any]) -> Any:
        """A disturbed loop may never converge."""
        return np.int32(2 * (self.loops.iterations(arrays, patient=True) or 0))

    def _as_traced(self, arrays: Sequence[Any]) -> list[Any]:
        """Fresh JAX arrays, with the weak types and shardings of the examples."""
        if self._program.has_user_passes:
            return list(arrays)
        trace = self._program.trace
        return list(map(_like, arrays, trace.jaxpr.in_avals, trace.examples))


def _like(array: Any, aval: Any, example: Any) -> Any:
    if aval.dtype == jax.dtypes.float0:
        return array
    if aval.weak_type:
        # Filling with a Python scalar gives a weak type, which an update keeps.
        return jnp.full(array.shape, np.zeros((), aval.dtype).item()).at[...].set(array)
    is_sharded = isinstance(example, jax.Array) and isinstance(example.sharding, jax.sharding.NamedSharding)
    return jax.device_put(array.copy(), example.sharding if is_sharded else None)


def _on_host(results: Sequence[Any]) -> Arrays:
    return [as_numpy(jnp.asarray(x) if type(x) in (bool, int, float, complex) else x) for x in results]
