"""Finds out whether a program's while loops end, without hanging if they do not."""

import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import numpy as np
from jax import lax

from jaxtrans.interpreter.evaluate import Evaluator
from jaxtrans.interpreter.semantics import as_array
from jaxtrans.ir import OPS, Module, Op, Value
from jaxtrans.precision.compiling import jit_for

_FIRST_LIMIT = 64
_GROWTH = 4
# The most iterations and seconds of one attempt. Emitted NumPy can take a hundred times as long as JAX.
_BUDGET = (2**18, 0.1)
_PATIENT_BUDGET = (2**24, 1.0)


class BoundedEvaluator(Evaluator):
    """Runs a module without its prints and checks, and leaves any while loop after `limit` iterations."""

    def __init__(self, module: Module, arrays: Sequence[Any], limit: Any, on_limit: Callable[[], None] | None) -> None:
        params = module.main.body.params
        super().__init__(module, zip(params, arrays))
        self.arrays = [as_array(array, param.dtype) for param, array in zip(params, arrays)]
        self._limit, self._on_limit = limit, on_limit

    def results(self) -> list[Any]:
        """The main function's."""
        return self.region(self.module.main.body, self.arrays, {})

    def op(self, op: Op[Any], inputs: Sequence[Any], outer: Mapping[Value, Any]) -> list[Any]:
        if OPS[op.name].has_effect and not op.outputs:
            return []
        if op.name == "guard":
            return list(inputs[2:])
        if op.name != "while":
            return super().op(op, inputs, outer)
        test, body = op.regions
        count, carries = lax.while_loop(
            lambda state: self.region(test, state[1], outer)[0] & (state[0] < self._limit),
            lambda state: (state[0] + 1, self.region(body, state[1], outer)),
            (np.int32(0), list(inputs)),
        )
        if on_limit := self._on_limit:
            lax.cond(count == self._limit, lambda: jax.debug.callback(on_limit), lambda: None)
        return list(carries)


def iterations_needed(ends_within: Callable[[int], bool], *, patient: bool) -> int | None:
    """The first of some rising limits that no loop reaches; None if time runs out before."""
    most_iterations, most_seconds = _PATIENT_BUDGET if patient else _BUDGET
    ends_within(1)  # Compiles, which is not to be timed.
    limit = _FIRST_LIMIT
    while limit <= most_iterations:
        start = time.perf_counter()
        if ends_within(limit):
            return limit
        if time.perf_counter() - start > most_seconds:
            break
        limit *= _GROWTH
    return None


class LoopProbe:
    """Runs a module with a rising limit on the iterations of its while loops."""

    def __init__(self, module: Module) -> None:
        self._has_loops = any(op.name == "while" for op in module.walk())
        self._was_cut = False
        self._run = jit_for(module)(lambda limit, arrays: BoundedEvaluator(module, arrays, limit, self._cut).results())

    def iterations(self, arrays: Sequence[Any], *, patient: bool) -> int | None:
        """A number of iterations that no loop reaches on these arguments; None if some loop may never end."""
        if not self._has_loops:
            return 0
        return iterations_needed(lambda limit: self._ends_within(limit, arrays), patient=patient)

    def _ends_within(self, limit: int, arrays: Sequence[Any]) -> bool:
        self._was_cut = False
        jax.block_until_ready(self._run(np.int32(limit), list(arrays)))
        jax.effects_barrier()
        return not self._was_cut

    def _cut(self) -> None:
        self._was_cut = True
