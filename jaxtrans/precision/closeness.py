"""When a result counts as right."""

from collections.abc import Sequence
from typing import Any, TypeAlias

import jax.numpy as jnp
import numpy as np
import scipy.linalg
from numpy.typing import NDArray

Arrays: TypeAlias = list[NDArray[Any]]

_NEGLIGIBLE = 1e-5
NOISE_RATIO = 1e-7
"""That of float64 to that of float32, with room to spare."""


def is_float(array: Any) -> bool:
    """Or complex."""
    return bool(jnp.issubdtype(array.dtype, np.inexact))


def is_finite(array: Any) -> bool:
    """Whether no element is NaN or inf."""
    return not is_float(array) or bool(np.isfinite(array).all())


def as_double(array: Any) -> NDArray[Any]:
    return np.asarray(array).astype(complex if np.iscomplexobj(array) else float)


def norm(array: NDArray[Any]) -> float:
    """That of the finite elements. Their squares may be out of range."""
    return float(scipy.linalg.norm(array[np.isfinite(array)]))


def distance(got: Any, true: NDArray[Any]) -> float:
    """By the norm, over the elements whose true value is finite."""
    differences = (as_double(got) - true)[np.isfinite(true)]
    return norm(differences) if np.isfinite(differences).all() else np.inf


def is_negligible(size: float, results: Sequence[Any]) -> bool:
    """Whether rounding may leave that much of a zero, beside these results or beside 1."""
    return size <= _NEGLIGIBLE * max([1, *(norm(as_double(y)) for y in results if is_float(y))])


def relative_errors(got: Sequence[Any], true: Sequence[Any]) -> list[float]:
    """For each leaf. One that is zero on paper, such as the slope by a softmax's bias, has no digits to lose."""

    def relative_error(got: Any, exact: Any) -> float:
        error, size = (distance(got, exact), norm(exact)) if is_float(got) else (0, 0)
        if error == 0 or (size <= NOISE_RATIO * error and is_negligible(error, true)):
            return 0
        return error / size if size else np.inf

    return list(map(relative_error, got, true))


def rounded_like(true: Sequence[Any], results: Sequence[Any]) -> Arrays:
    """The best that the dtypes of `results` can hold. A number below their normal range may be flushed to zero."""

    def rounded(exact: Any, result: Any) -> Any:
        is_in_range = abs(exact) >= jnp.finfo(result.dtype).tiny
        return np.where(is_in_range | np.isnan(exact), as_double(exact.astype(result.dtype)), 0)

    return [rounded(exact, result) if is_float(result) else exact for exact, result in zip(true, results)]
