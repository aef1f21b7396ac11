"""What `find_nan` reports."""

from __future__ import annotations

from dataclasses import dataclass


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

    def __str__(self) -> str:
        element = f"[{', '.join(map(str, self.index))}]" if self.index else ""
        if self.op == "argument":
            text = f"The argument {self.operands[0]}{element} is already {self.value}"
        elif self.op == "constant":
            text = f"A result is the constant {self.value}"
        else:
            text = f"{self.value} arises {self._account()}"
        return f"{text}\nIt becomes nan {self.becomes_nan._account()}" if self.becomes_nan else text

    def _account(self) -> str:
        place = f"in the {'backward' if self.backward else 'forward'} pass"
        place += f" at {self.file}:{self.line}" if self.file else ""
        place += (
            f", in loop iteration {', inner iteration '.join(map(str, self.iterations))}" if self.iterations else ""
        )
        step = f"{self.op}({', '.join(self.operands)}) = {self.value}"
        step += f", at element {list(self.index)}" if self.index else ""
        return "\n    ".join(filter(None, [place, self.expression, step]))
