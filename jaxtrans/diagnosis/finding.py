"""What `find_error` and `find_nan` report."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from jaxtrans.interpreter.stepping import Place
from jaxtrans.ir import OPS, Op, Span, Value
from jaxtrans.ir.excerpts import expression_at

_MOST_LISTED_RESULTS = 6
_MOST_LISTED_CALLS = 6
_LARGEST_SHOWN_OPERAND = 9
_LONGEST_CALL = 100
_NOT_FINITE = ("nan", "inf", "-inf")

KINDS = {
    "masked": "It is masked: the value is discarded, but its slope is multiplied by zero",
    "overflow": "It is an overflow",
    "underflow": "It is an underflow",
    "singular": "It is a singular point",
    "domain": "It is a value outside a function's domain",
    "input": "It comes with the input",
    "cancellation": "It is a cancellation: the result is made of its operands' rounding errors",
    "rounding": "It is rounding, which adds up over many steps or has too few digits",
    "ill-conditioned": "The problem is ill-conditioned: the last digit of its data moves the true result about as far",
    "guard": "It is a guard: the derivative takes the branch for this point, but the slope is that of those around",
    "rule": "It is a wrong custom rule",
}


@dataclass(frozen=True)
class Finding:
    """Where a result is lost, why, and what mends it. `str` gives the report."""

    value: str
    """What the op gave, such as `nan`, `-inf` or `0.0`."""
    op: str
    """The name of an op of the IR, or `argument` or `constant`."""
    operands: tuple[str, ...] = ()
    """The values that went in. For an argument, its name."""
    index: tuple[int, ...] = ()
    """Which element of the op's output, or of the argument, it is."""
    file: str | None = None
    line: int | None = None
    expression: str = ""
    calls: tuple[str, ...] = ()
    """From that line of the user's down to the library's, each as `file:line: expression`."""
    backward: bool = False
    iterations: tuple[int, ...] = ()
    """For each of the user's loops around the op, from the outermost: its counter, or else its step counted from 0."""
    true_value: str = ""
    """What the op should have given, if it lost digits or range."""
    becomes_nan: Finding | None = None
    """For any other value, the op that turns it into NaN or inf."""
    results: tuple[str, ...] = ()
    """The paths of the results that are wrong."""
    kind: str = ""
    """A key of `KINDS`."""
    cause: str = ""
    """For a singular point, what it is: `repeated eigenvalues`, `a norm at zero`."""
    has_slope: bool | None = None
    """For a derivative that is not finite, whether the function has a slope there; None if that is not known."""
    expected: Any = field(default=None, compare=False)
    """The true result, in float64, with NaN where it has no value or is not known."""
    comparison: str = ""
    """The worst element of the result beside the true one, in words."""
    stabilize_mends: bool = False
    """Whether the result was right with `stabilize=True`."""
    advice: str = ""
    """The changes that were tried and gave the true result."""

    def __str__(self) -> str:
        lines = [self._headline()]
        if self.becomes_nan:
            lines.append(f"It becomes {self.becomes_nan.value} {self.becomes_nan._account()}")
        if self.results:
            rest = len(self.results) - _MOST_LISTED_RESULTS
            lines.append(
                f"It reaches {', '.join(self.results[:_MOST_LISTED_RESULTS])}"
                + (f" and {rest} more" if rest > 0 else "")
            )
            slope = {True: "; the function has a slope there", False: "; the function has no slope there", None: ""}
            lines.append(KINDS[self.kind] + (f": {self.cause}" if self.cause else "") + slope[self.has_slope])
        return "\n".join(filter(None, [*lines, self.comparison, self.advice]))

    def _headline(self) -> str:
        if self.op == "argument":
            element = f"[{', '.join(map(str, self.index))}]" if self.index else ""
            return f"The argument {self.operands[0]}{element} is already {self.value}"
        if self.op == "constant":
            return f"A result is the constant {self.value}"
        return f"{f'{self.value} arises' if self.value in _NOT_FINITE else 'The result is lost'} {self._account()}"

    def _account(self) -> str:
        place = f"in the {'backward' if self.backward else 'forward'} pass"
        place += f" at {self.file}:{self.line}" if self.file else ""
        place += (
            f", in loop iteration {', inner iteration '.join(map(str, self.iterations))}" if self.iterations else ""
        )
        step = f"{self.op}({', '.join(self.operands)}) = {self.value}"
        step += f", not {self.true_value}" if self.true_value else ""
        step += f", at element {list(self.index)}" if self.index else ""
        inner = [f"through {call}" for call in self.calls[1:]]
        if len(inner) > _MOST_LISTED_CALLS:
            inner[2 : 3 - _MOST_LISTED_CALLS] = ["..."]
        return "\n    ".join(filter(None, [place, self.expression, *inner, step]))


@dataclass(frozen=True)
class Fault:
    """A finding that has no advice yet, with the op that it blames."""

    finding: Finding
    op: Op[Any] | None = None
    span: Span | None = None


def fault_at(
    op: Op[Any], inputs: Sequence[Any], output: Any, place: Place, index: tuple[int, ...], /, **fields: Any
) -> Fault:
    """For one element of one run of an op. `fields` are those of the finding."""
    if OPS[op.name].elementwise:
        operands = [str(np.broadcast_to(x, output.shape)[index]) for x in inputs]
    else:
        operands = [_summary(value, x) for value, x in zip(op.inputs, inputs)]
    finding = Finding(str(output[index]), op.name, tuple(operands), index, iterations=place.iterations)
    if span := place.span:
        own = span.in_users_code
        finding = replace(
            finding,
            file=own.file,
            line=own.line,
            expression=expression_at(own),
            backward=span.backward,
            calls=_calls(span),
        )
    return Fault(replace(finding, **fields), op, span)


def _calls(span: Span) -> tuple[str, ...]:
    first = max((depth for depth, site in enumerate(span.frames) if site.span), default=0)
    spans = span.calls[first:] or (span,)
    return tuple(dict.fromkeys(f"{each}: {expression_at(each)[:_LONGEST_CALL] or each.function}" for each in spans))


def _summary(value: Value, array: Any) -> str:
    if value.dtype.kind in ("key", "float0"):
        return str(value.type)
    if array.size <= _LARGEST_SHOWN_OPERAND:
        return " ".join(np.array2string(array, separator=", ").split())
    return f"{value.type} from {array.min()!s} to {array.max()!s}"
