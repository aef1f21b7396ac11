"""Says in the mathematics' own words why an op has no finite value, where more digits would not give it one."""

import re
from collections.abc import Sequence
from dataclasses import replace

from jaxtrans.diagnosis.finding import Fault
from jaxtrans.ir import Module
from jaxtrans.ir.excerpts import expression_at
from jaxtrans.ir.nodes import expression_of
from jaxtrans.passes.stabilize.gaps import Gaps
from jaxtrans.passes.stabilize.intervals import Intervals
from jaxtrans.passes.stabilize.singular_points import SingularPoints

_GROWING = frozenset("exp exp2 expm1 cosh sinh add sub mul square convert dot conv reduce_sum reduce_prod".split())
_ANGLE = re.compile(r"[\w.]*\ba(rc)?(cos|sin|cosh)\(")
_REPEATED = {"eigh": "repeated eigenvalues", "svd": "repeated singular values"}


def explained(module: Module, origin: Fault, last: Fault) -> Fault:
    """The fault to blame, with its kind. `origin` is the first op that is not finite, and `last` makes NaN of that."""
    for fault in (last, origin):
        if _is_log_sum_of_nothing(fault):
            return _as(fault, "singular", "every input is -inf")
    if origin is not last:
        origin = replace(origin, finding=replace(origin.finding, becomes_nan=last.finding))
    operands, op = _magnitudes(origin.finding.operands), origin.op
    if op is None or {"nan", "inf"}.intersection(operands):
        return _as(origin, "input")
    for decomposition in Gaps(module).decompositions:
        if expression_of(decomposition) == expression_of(op) and op.name in ("div", "integer_pow"):
            return _as(origin, "singular", _REPEATED[decomposition.name])
    has_zero, is_nan = "0.0" in operands, origin.finding.value == "nan"
    if op.name in _GROWING or (op.name.endswith("pow") and not is_nan and not has_zero):
        return _as(origin, "overflow")
    if is_nan and not has_zero:
        return _as(origin, "domain")
    return _as(origin, "singular", _singular_point(module, origin) if has_zero else "")


def _as(fault: Fault, kind: str, cause: str = "") -> Fault:
    return replace(fault, finding=replace(fault.finding, kind=kind, cause=cause))


def _magnitudes(operands: Sequence[str]) -> list[str]:
    return [text.lstrip("-") for text in operands]


def _is_log_sum_of_nothing(fault: Fault) -> bool:
    op, operands = fault.finding.op, fault.finding.operands
    if op == "sub":
        return operands == ("-inf", "-inf")
    is_in_logsumexp = fault.span is not None and any(site.routine.name == "logsumexp" for site in fault.span.stack)
    return is_in_logsumexp and op in ("div", "log") and operands[-1] == "0.0"


def _singular_point(module: Module, fault: Fault) -> str:
    op = fault.op
    assert op
    siblings = {other.name for other in module.walk() if expression_of(other) == expression_of(op)}
    pole = SingularPoints(module, Intervals(module)).poles.get(op)
    if pole and pole.origin.name != "log":
        return "a norm at zero"
    # A gradient may have no use for the angle itself.
    if op.name == "rsqrt" and (expression := expression_of(op)) and _ANGLE.match(expression_at(expression)):
        return "an angle at the end of its range"
    if op.name == "pow":
        return "a power of zero"
    if op.name.startswith("log"):
        return "the logarithm of zero"
    return "a square root of zero" if "sqrt" in siblings or op.name == "rsqrt" else "a division by zero"
