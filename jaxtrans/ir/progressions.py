"""Finds the formula behind constants that change from step to step of a loop."""

from collections.abc import Sequence

import numpy as np

from jaxtrans.ir.nodes import Constant, Value

_SIGNIFICANT_DIGITS = (3, 5, 7, 15)


def progression(items: Sequence[Value], first: int = 0) -> tuple[float, float] | None:
    """The `step` and `start` for which `step * i + start`, with `i` counting from `first`, is each item exactly.

    They are Python's numbers: floats are computed in double precision and then rounded, as the user's own were.
    """
    numbers = np.array([x.array for x in items if isinstance(x, Constant) and not x.shape])
    if len(numbers) < len(items) or numbers.dtype.name not in ("int32", "int64", "float32", "float64"):
        return None
    counts = np.arange(first, first + len(items))
    guesses: list[tuple[float, float]]
    if numbers.dtype.kind == "i":
        gap = int(numbers[1]) - int(numbers[0])
        guesses = [(gap, int(numbers[0]) - gap * first)] if max(map(abs, numbers.tolist())) < 2**30 else []
    elif np.isfinite(numbers).all():
        lowest, highest = (float(str(numbers[k])) for k in (0, -1))
        rises = [float(f"{(highest - lowest) / (len(items) - 1):.{digits}g}") for digits in _SIGNIFICANT_DIGITS]
        guesses = [
            (rise, float(f"{round(lowest - rise * first, 14):.{digits}g}"))
            for rise in rises
            for digits in _SIGNIFICANT_DIGITS
        ]
    else:
        return None
    for step, start in guesses:
        if (step * counts + start).astype(numbers.dtype).tobytes() == numbers.tobytes():
            return step, start
    return None
