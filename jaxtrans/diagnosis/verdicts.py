"""Decides whether a case is wrong, and which of the searches has found the cause."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from jaxtrans.diagnosis.advice import advice, stabilize_mends
from jaxtrans.diagnosis.case import Case
from jaxtrans.diagnosis.causes import explained
from jaxtrans.diagnosis.finding import Fault, Finding
from jaxtrans.diagnosis.losses import find_loss
from jaxtrans.diagnosis.nan_search import NanSearch
from jaxtrans.passes.rewrites import Rewrite
from jaxtrans.passes.stabilize import guard_masks
from jaxtrans.precision.closeness import Arrays, as_double, distance, is_finite, is_float, is_negligible, norm
from jaxtrans.precision.examples import runnable
from jaxtrans.precision.least_part import part_of
from jaxtrans.precision.truth import Source

_PROBE_PAIRS = 2
_CONDITIONING = 10
"""An error of up to so many times what the arguments' last digits do to the true result is no formula's fault."""
_NOISY_ULPS = 1024


def diagnose_nan(case: Case) -> Finding | None:
    """For a result that is not finite, op by op."""
    search = NanSearch(case.module, case.arrays)
    if (found := search.run(case.trace.arguments.labels)) is None:
        return None
    (origin, last), guards = found, []
    fault = explained(case.module, origin, last)
    masked, rewrites = guard_masks(case.with_masks)
    if rewrites and all(map(is_finite, case.results_of(runnable(masked)))):
        fault = replace(fault, finding=replace(fault.finding, kind="masked", cause=""))
        guards = [each for each in rewrites if each.span in search.spoiled_spans]
    elif (
        fault.finding.kind in ("singular", "domain")
        and _is_lost_to_rounding(case, search.results)
        and (loss := _loss(case))
    ):
        fault = replace(loss, finding=replace(loss.finding, becomes_nan=origin.finding))
    wrong = [position for position, y in enumerate(search.results) if not is_finite(y)]
    finding = _completed(case, fault, search.results, wrong, guards)
    if finding.kind in ("singular", "domain") and case.slope_check:
        return replace(finding, has_slope=case.slope_check.has_slope(search.results))
    return finding


def diagnose_error(case: Case) -> Finding | None:
    """Without `jax.jit` and with it."""
    for jitted in (False, True):
        results = case.results_by_jax(jitted=jitted)
        if not all(map(is_finite, results)) and (finding := diagnose_nan(case)) and not _is_meant(finding):
            return finding
        if wrong := _wrong_results(case, results):
            return _diagnose_finite(case, results, wrong)
    return None


def _is_meant(finding: Finding) -> bool:
    """An infinity that the program was given, such as the logit of something that is ruled out."""
    return finding.kind == "input" and finding.value != "nan" and finding.becomes_nan is None


def _is_lost_to_rounding(case: Case, results: Arrays) -> bool:
    """Whether more digits make finite some of what is not."""
    pairs = zip(results, case.truth.results)
    return any(is_float(y) and (np.isfinite(true) & ~np.isfinite(y)).any() for y, true in pairs)


def _wrong_results(case: Case, results: Arrays) -> list[int]:
    errors = case.errors(results)
    is_known = (
        case.truth.are_within(10 * case.rtol) if case.truth.source is Source.NOISY_FLOAT64 else [True] * len(errors)
    )
    return [position for position, error in enumerate(errors) if error > case.rtol or not is_known[position]]


def _diagnose_finite(case: Case, results: Arrays, wrong: list[int]) -> Finding | None:
    if case.guard_or_rule and any(error > case.rtol for error in case.errors(_like(case.unrounded, results))):
        return _completed(case, case.guard_or_rule, results, wrong)
    nearby, scale = _nearby_results(case)
    # Rounding has taken the program across a kink, or it is the true result for arguments that round to these.
    if scale == 1 and max(case.errors(results, _closest(results, [case.truth.results, *nearby]))) <= case.rtol:
        return None
    true = case.truth.results
    sensitivities = {k: max(distance(others[k], true[k]) for others in nearby) / scale for k in wrong}
    errors = {k: distance(results[k], true[k]) if scale == 1 else norm(case.truth.noise[k]) for k in wrong}
    is_ill_conditioned = all(errors[k] <= _CONDITIONING * sensitivities[k] for k in wrong)
    # So is every gradient at an optimum, where it is as near to zero as the arguments can bring it.
    if is_ill_conditioned and all(
        is_negligible(errors[k], true) and case.rtol * norm(true[k]) <= sensitivities[k] for k in wrong
    ):
        return None
    fault = _loss(case) or Fault(Finding("", "rounding", kind="rounding"))
    if is_ill_conditioned:
        fault = replace(fault, finding=replace(fault.finding, kind="ill-conditioned"))
    return _completed(case, fault, results, wrong)


def _closest(results: Arrays, runs: Sequence[Arrays]) -> Arrays:
    """For each element, its value in the run that comes closest to it."""

    def closest(got: Any, *others: Any) -> Any:
        distances = np.nan_to_num(abs(np.array(others) - as_double(got)), nan=np.inf)
        return np.take_along_axis(np.array(others), distances.argmin(0)[None], 0)[0, ...]

    return [closest(got, *others) if is_float(got) else got for got, *others in zip(results, *runs)]


def _like(doubles: Arrays, results: Arrays) -> Arrays:
    return [x.astype(y.dtype) if is_float(y) else y for x, y in zip(doubles, results)]


def _nearby_results(case: Case) -> tuple[list[Arrays], int]:
    """The true ones for arguments that are moved by some units in their last place, and that number of units."""
    # The change has to stand out from the noise of float64, if there is nothing better.
    ulps = _NOISY_ULPS if case.truth.source is Source.NOISY_FLOAT64 else 1
    nearby = (case.truth.nearby_arguments(sign * ulps, seed) for seed in range(_PROBE_PAIRS) for sign in (1, -1))
    return list(map(case.truth.at, nearby)), ulps


def _loss(case: Case) -> Fault | None:
    parts = case.parts_to_widen
    return find_loss(case.truth, lambda op: not parts or part_of(op) in parts)


def _completed(
    case: Case, fault: Fault, results: Arrays, wrong: Sequence[int], guards: Sequence[Rewrite] = ()
) -> Finding:
    labels, mends = case.trace.result.labels, stabilize_mends(case)
    return replace(
        fault.finding,
        results=tuple(labels[position] for position in wrong),
        expected=case.trace.result.unflatten(iter(case.expected)),
        comparison=next(filter(None, (_comparison(labels[k], results[k], case.expected[k]) for k in wrong)), ""),
        stabilize_mends=mends,
        advice=advice(case, fault, guards, mends),
    )


def _comparison(label: str, got: Any, true: Any) -> str:
    """Empty if no wrong element has a true value."""
    is_known = np.isfinite(true) & (is_finite(got) | ~np.isfinite(got))
    errors = np.where(is_known, abs(np.nan_to_num(as_double(got), posinf=0, neginf=0) - true), -1)
    index = np.unravel_index(errors.argmax(), errors.shape)
    if not is_known[index]:
        return ""
    element = f"[{', '.join(map(str, index))}]" if index else ""
    return f"{label}{element} is {got[index]!s}, and should be {true[index] + 0:.6g}"
