"""Records one call of the original, for a test that has to run without JAX."""

from collections.abc import Iterator, Sequence
from typing import Any

import jax
import numpy as np

from jaxtrans.backend import Example
from jaxtrans.check import checker
from jaxtrans.check.comparison import Comparison, Tolerance
from jaxtrans.check.reference import Arrays, Reference
from jaxtrans.check.rounding import SEEDS, Disturbance, has_free_signs
from jaxtrans.leaves import typed
from jaxtrans.pipeline import Transformed

# Disturbing every op takes another compilation, so in a larger program only the arguments are disturbed.
_MOST_DISTURBED_OPS = 500


def record(program: Transformed) -> Example | None:
    """None if JAX gives no result for any input that was tried."""
    if (found := checker.sample(program)) is None:
        return None
    arguments, results = found
    with jax.enable_x64(program.trace.x64), checker.quietly(program):
        arrays = [typed(array, type_.dtype) for array, type_ in zip(arguments, program.argument_types)]
        pairs = list(_equally_right_runs(Reference(program), arrays, results))
        allowances = []
        for position, result in enumerate(results):
            runs = [(base[position], moved[position]) for base, moved in pairs]
            comparison = Comparison("", result, result, Tolerance())
            allowances.append(np.asarray(comparison.allowance(runs, allows_repairs=bool(program.rewrites))))
    return Example(arguments, results, allowances)


def _equally_right_runs(
    reference: Reference, arrays: Sequence[Any], results: Arrays
) -> Iterator[tuple[Arrays, Arrays]]:
    yield from ((results, moved) for moved in reference.nearby(arrays))
    flips = [Disturbance(flips_signs=True)] * has_free_signs(reference.module)
    if flips or sum(1 for _ in reference.module.walk()) <= _MOST_DISTURBED_OPS:
        run = reference.disturbed(arrays)
        base = run(Disturbance())
        yield from ((base, run(disturbance)) for disturbance in [*map(Disturbance, SEEDS), *flips])
