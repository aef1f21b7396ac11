"""`widen=True`: chooses, from the examples, the expressions to compute in float64."""

import warnings
from dataclasses import dataclass

import jax
import numpy as np

from jaxtrans.backend import Backend
from jaxtrans.errors import TranspileError, UnsupportedError
from jaxtrans.frontend.tracing import Trace
from jaxtrans.ir import Module, Op, Type, Value
from jaxtrans.ir.types import F64
from jaxtrans.passes.rewrites import Rewrite
from jaxtrans.passes.widening import Literals, widened
from jaxtrans.precision.examples import example_arrays, runnable
from jaxtrans.precision.least_part import LeastPart, Part, is_narrow, part_of
from jaxtrans.precision.literals import literals_of
from jaxtrans.precision.truth import Truth
from jaxtrans.progress import stage

_RIGHT = 1e-4
_STILL_RIGHT = 1e-3
"""What float64 has to reach at the least."""
_WELL_WITHIN = 2e-5
"""What is aimed at once something is wrong, since a target rounds in its own way."""
_PRICE_OF_A_MARGIN = 1.5
_FREE_ELEMENTS = 256
"""So many cost nothing in float64, and a short formula may be within `_RIGHT` by luck."""


@dataclass(frozen=True)
class Widening:
    parts: frozenset[Part]
    literals: Literals

    def applied(self, module: Module) -> tuple[Module, list[Rewrite]]:
        """To any translation of the trace that it was chosen for."""
        if not self.parts:
            return module, []
        chosen: list[Rewrite] = []

        def is_chosen(op: Op[object]) -> bool:
            # The search has looked into a `shard_map`, which is widened as a whole.
            ops = [op, *(inner for region in op.regions for inner in region.walk())]
            spans = [each.span for each in ops if is_narrow(each) and part_of(each) in self.parts]
            chosen.extend(Rewrite("precision", "float64", span and span.as_forward()) for span in spans)
            return bool(spans)

        return widened(module, is_chosen, self.literals), chosen


def choose_widening(trace: Trace, module: Module, backend: Backend) -> Widening:
    """The least one with which `module` is right on the examples of `trace`."""
    arrays = example_arrays(trace, module, "widen=True judges by the examples, so it")
    literals = literals_of(trace, arrays)
    with stage("Looking for what needs float64"), np.errstate(all="ignore"), jax.enable_x64(True):
        truth = Truth(runnable(module), arrays, literals, _WELL_WITHIN)
        parts = _least_parts(truth, trace)
    number = Value(Type((), F64))
    if parts and not backend.supports(Op("add", (number, number), (Value(number.type),), None)):
        raise UnsupportedError(f"{trace.name} needs float64 to be right on these examples, and this target lacks it")
    return Widening(frozenset(parts), truth.literals)


def _least_parts(truth: Truth, trace: Trace) -> set[Part]:
    search = LeastPart(truth)
    advice = "jaxtrans.find_error, or --find-error, names the line and the cause"
    if not search.is_float64_enough(_STILL_RIGHT):
        if search.is_right_as_it_is(_RIGHT):
            return set()
        raise TranspileError(f"float64 is not enough to make {trace.name} right on these examples; {advice}")
    if spoiled := [
        label for label, y in zip(trace.result.labels, truth.results) if y.dtype.kind in "fc" and np.isnan(y).any()
    ]:
        warnings.warn(f"float64 is not enough: {spoiled[0]} has NaN with any number of digits; {advice}", stacklevel=2)
    if search.is_enough((), _RIGHT):
        return set()
    parts, safer = search.least(_RIGHT), search.least(_WELL_WITHIN)
    # A model's own rounding may lie between the two. Then the margin would widen what is not at fault.
    if search.size(safer) <= _PRICE_OF_A_MARGIN * search.size(parts) + _FREE_ELEMENTS:
        parts = safer
    return parts if search.holds_once_built(parts, _RIGHT) else set(search.parts)
