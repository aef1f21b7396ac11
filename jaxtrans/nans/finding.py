"""What `find_nan` reports."""

from __future__ import annotations

from dataclasses import dataclass

_MOST_LISTED_RESULTS = 6
_KINDS = {
    "masked": "It is masked: the value is discarded, but its slope is multiplied by zero",
    "overflow": "It is an overflow or underflow",
    "singular": "It is a singular point, such as a division by zero",
    "domain": "It is a value outside a function's domain",
    "input": "It comes with the input",
}


@dataclass(frozen=True)
class Finding:
    """Where a NaN or an inf that reaches a result arises. `str` gives the report."""

    value: str
    """`nan`, `inf` or `-inf`."""
    op: str
    """The name of an op of the IR, or `argument` or `constant`."""
    operands: tuple[str, ...] = ()
    """The values that went in. For an argument, its name."""
    index: tuple[int, ...] = ()
    """Which element of the op's output, or of the argument, it is."""
    file: str | None = None
    line: int | None = None
    expression: str = ""
    backward: bool = False
    iterations: tuple[int, ...] = ()
    """For each loop around the op, from the outermost: its counter, or else its step counted from 0."""
    becomes_nan: Finding | None = None
    """For an inf, the op that turns it into NaN."""
    results: tuple[str, ...] = ()
    """The paths of the results that hold a NaN or an inf."""
    kind: str = ""
    """`masked`, `overflow`, `singular`, `domain` or `input`."""
    stabilize_mends: bool = False
    """Whether all results are finite with `stabilize=True`."""
    advice: str = ""
    """The change to the source that would mend it."""

    def __str__(self) -> str:
        element = f"[{', '.join(map(str, self.index))}]" if self.index else ""
        if self.op == "argument":
            text = f"The argument {self.operands[0]}{element} is already {self.value}"
        elif self.op == "constant":
            text = f"A result is the constant {self.value}"
        else:
            text = f"{self.value} arises {self._account()}"
        lines = [text, *([f"It becomes nan {self.becomes_nan._account()}"] if self.becomes_nan else [])]
        if self.results:
            rest = len(self.results) - _MOST_LISTED_RESULTS
            lines.append(
                f"It reaches {', '.join(self.results[:_MOST_LISTED_RESULTS])}"
                + (f" and {rest} more" if rest > 0 else "")
            )
            lines.append(f"{_KINDS[self.kind]}; --stabilize {'mends' if self.stabilize_mends else 'does not mend'} it")
        return "\n".join(filter(None, [*lines, self.advice]))

    def _account(self) -> str:
        place = f"in the {'backward' if self.backward else 'forward'} pass"
        place += f" at {self.file}:{self.line}" if self.file else ""
        place += (
            f", in loop iteration {', inner iteration '.join(map(str, self.iterations))}" if self.iterations else ""
        )
        step = f"{self.op}({', '.join(self.operands)}) = {self.value}"
        step += f", at element {list(self.index)}" if self.index else ""
        return "\n    ".join(filter(None, [place, self.expression, step]))
