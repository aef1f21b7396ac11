"""Tries remedies on a case, and recommends only those that give the true result."""

import itertools
import warnings
from collections.abc import Iterator, Sequence

import jax
import numpy as np

from jaxtrans.diagnosis import edits, patching
from jaxtrans.diagnosis.case import Case
from jaxtrans.diagnosis.edits import Edit
from jaxtrans.diagnosis.finding import Fault
from jaxtrans.frontend.tracing import trace
from jaxtrans.passes.rewrites import Rewrite
from jaxtrans.precision.closeness import as_double, is_float
from jaxtrans.precision.examples import runnable
from jaxtrans.precision.truth import Source

_MOST_TRIALS = 6
_ELSEWHERE = 0.03


def stabilize_mends(case: Case) -> bool:
    module, rewrites = case.stabilized
    return bool(rewrites) and case.is_right(case.results_of(module))


def advice(case: Case, fault: Fault, guards: Sequence[Rewrite], is_mended_by_stabilize: bool) -> str:
    """`guards` are those of `stabilize` that stand in the fault's way."""
    lines = [str(edit) for edit in next((each for each in _candidates(fault, guards) if _mends(case, each)), ())]
    if is_mended_by_stabilize:
        lines.append("--stabilize (stabilize=True) mends it")
    if _widen_mends(case):
        lines.append("--widen (widen=True) mends it")
    elif not is_mended_by_stabilize and case.stabilized[1] and _both_mend(case):
        lines.append("--stabilize and --widen together mend it")
    if lines:
        return "\n".join(lines)
    needs_more_digits = case.truth.source is not Source.FLOAT64 and case.parts_to_widen is None
    return "Nothing that was tried mends it" + ("; float64 is not enough" if needs_more_digits else "")


def _widen_mends(case: Case) -> bool:
    is_narrow = any(dtype is not dtype.widest for dtype in case.module.dtypes())
    return is_narrow and case.is_right(_as_results(case, case.truth.in_float64)) and bool(case.parts_to_widen)


def _both_mend(case: Case) -> bool:
    return case.truth.source is Source.FLOAT64 and case.is_right(_as_results(case, case.unrounded))


def _as_results(case: Case, doubles: Sequence[np.typing.NDArray[np.generic]]) -> list[np.typing.NDArray[np.generic]]:
    return [
        y.astype(value.dtype.numpy) if is_float(y) else y for y, value in zip(doubles, case.module.main.body.results)
    ]


def _candidates(fault: Fault, guards: Sequence[Rewrite]) -> Iterator[list[Edit]]:
    """Each edit alone, and then all the guards together."""
    # A backward pass comes to the root of the trouble last.
    spans = [guard.span.in_users_code.as_forward() for guard in reversed(guards) if guard.span]
    own = [fault.span.in_users_code.as_forward()] if fault.span else []
    guarded = [edit for span in dict.fromkeys([*own, *spans] if guards else ()) if (edit := edits.double_where(span))]
    stable = [edit for span in own for edit in edits.stable_forms(span)]
    yield from ([edit] for edit in itertools.islice([*guarded, *stable], _MOST_TRIALS))
    if len(apart := edits.without_overlaps(guarded)) > 1:
        yield apart


def _mends(case: Case, changes: Sequence[Edit]) -> bool:
    """Whether the edited function is right, and is still the same function a little further off."""
    try:
        with case.trace.settings.applied(), patching.applied(changes), warnings.catch_warnings(action="ignore"):
            jaxpr = jax.make_jaxpr(lambda *arrays: case.trace.flat_function(*arrays))(*case.trace.jaxpr.in_avals)
            module = runnable(case.translated(trace(jaxpr)))
    except Exception:  # The edit may not fit, and the user's function may raise anything.
        return False
    if [y.type for y in module.main.body.results] != [y.type for y in case.module.main.body.results]:
        return False
    rng = np.random.default_rng(0)
    further = [
        np.asarray(as_double(x) * rng.uniform(1, 1 + _ELSEWHERE, x.shape)).astype(x.dtype) if is_float(x) else x
        for x in case.arrays
    ]
    is_same_function = (
        max(case.errors(case.results_of(module, further), case.truth.at(further)), default=0) <= 10 * case.rtol
    )
    return is_same_function and case.is_right(case.results_of(module))
