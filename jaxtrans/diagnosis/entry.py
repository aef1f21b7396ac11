"""`find_error` and `find_nan`."""

import contextlib
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import jax
import numpy as np

from jaxtrans.diagnosis.case import Case
from jaxtrans.diagnosis.finding import Finding
from jaxtrans.diagnosis.verdicts import diagnose_error, diagnose_nan
from jaxtrans.errors import TranspileError
from jaxtrans.frontend.tracing import Trace, trace
from jaxtrans.progress import stage

RTOL = 1e-3


def find_error(
    f: Any,
    /,
    *args: Any,
    rtol: float = RTOL,
    kwargs: Mapping[str, Any] | None = None,
    static_argnums: int | Iterable[int] = (),
    static_argnames: str | Iterable[str] = (),
) -> Finding | None:
    """Where `f(*args, **kwargs)` loses the true value, or None if each leaf is within `rtol` of it, by its norm.

    The true value is what `f` gives without rounding. For `jax.grad`, `value_and_grad`, `jacfwd`, `jacrev` or `hessian`
    of a function, it is that function's slope. The other arguments are as for `transpile`, but must be values. `print`
    the finding for a report, with advice.
    """
    if not 0 < rtol < 1:
        raise TranspileError(f"rtol must lie between 0 and 1, not {rtol!r}")
    with _case(trace(f, args, kwargs, static_argnums, static_argnames), rtol, "an error") as case:
        return diagnose_error(case)


def find_nan(
    f: Any,
    /,
    *args: Any,
    kwargs: Mapping[str, Any] | None = None,
    static_argnums: int | Iterable[int] = (),
    static_argnames: str | Iterable[str] = (),
) -> Finding | None:
    """Where a NaN or an inf in the result of `f(*args, **kwargs)` comes from, or None if the result is finite.

    One that a `where`, an index, a maximum or an untaken branch discards does not count. It is `find_error` for such
    results alone, and much quicker if there is none.
    """
    with _case(trace(f, args, kwargs, static_argnums, static_argnames), RTOL, "a NaN") as case:
        return diagnose_nan(case)


@contextlib.contextmanager
def _case(traced: Trace, rtol: float, sought: str) -> Iterator[Case]:
    with traced.settings.applied(), np.errstate(all="ignore"), stage(f"Looking for {sought}"):
        case = Case(traced, rtol, f"finding {sought}")
        with jax.enable_x64(True):
            yield case
