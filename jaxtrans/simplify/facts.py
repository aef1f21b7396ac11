"""What is known about a value from the ops that made it.

Ranges are intervals of data that may wrap around. Offsets in loops are exact polynomials: see `loops/indices.py`.
"""

from collections.abc import Callable
from typing import Any, TypeAlias

from jaxtrans.ir import Builder, Constant, Op, Value
from jaxtrans.ir.ops import VIEWS

Range: TypeAlias = tuple[int, int]
"""The least and the greatest value."""


class FactBuilder(Builder):
    """A builder that tracks the range of each integer value."""

    def __init__(self) -> None:
        super().__init__()
        self.ranges: dict[Value, Range] = {}

    def add(self, op: Op[Any]) -> tuple[Value, ...]:
        """Adds the op, and notes its range."""
        if op.name in _RANGE_RULES and op.output.dtype.is_integer:
            self.note_range(op.output, _RANGE_RULES[op.name](op, *map(self.range_of, op.inputs)))
        return super().add(op)

    def note_range(self, value: Value, known: Range | None) -> None:
        """Records a range, unless the value could have wrapped around to leave it."""
        if known and value.dtype.is_integer and value.dtype.limits[0] <= known[0] <= known[1] <= value.dtype.limits[1]:
            self.ranges[value] = known

    def range_of(self, value: Value) -> Range | None:
        """Bounds on every element of an integer or bool value, if any are known."""
        if value.dtype.kind == "bool":
            return 0, 1
        if isinstance(value, Constant) and value.dtype.is_integer and value.array.size:
            return int(value.array.min()), int(value.array.max())
        return self.ranges.get(value)

    def uniform(self, value: Value) -> Constant | None:
        """The scalar constant that every element of `value` is, if there is one."""
        if spread := self.match(value, "broadcast"):
            value = spread.inputs[0]
        return value if isinstance(value, Constant) and not value.shape else None

    def is_all(self, value: Value, number: complex) -> bool:
        """Whether every element is known to equal `number`."""
        constant = self.uniform(value)
        return constant is not None and constant.dtype.kind != "float0" and bool(constant.array == number)

    def unbroadcast(self, value: Value) -> Value:
        """The smallest value that broadcasts to `value`."""
        if spread := self.match(value, "broadcast"):
            value = spread.inputs[0]
        if (shaped := self.match(value, "reshape")) and (rank := len(shaped.inputs[0].shape)) < len(value.shape):
            extra = len(value.shape) - rank
            if value.shape == (1,) * extra + shaped.inputs[0].shape:
                return shaped.inputs[0]
        return value


def _corners(combine: Callable[[int, int], int]) -> Callable[..., Range | None]:
    def rule(op: Op[Any], x: Range | None, y: Range | None) -> Range | None:
        values = [combine(a, b) for a in x or () for b in y or ()]
        return (min(values), max(values)) if values else None

    return rule


def _union(*ranges: Range | None) -> Range | None:
    known = [each for each in ranges if each]
    return (min(low for low, _ in known), max(high for _, high in known)) if len(known) == len(ranges) else None


def _or_any(op: Op[Any], known: Range | None) -> Range:
    return known or op.output.dtype.limits


def _positions(size: object) -> Range | None:
    return (0, size - 1) if isinstance(size, int) else None


def _is_natural(x: Range | None, y: Range | None) -> bool:
    return x is not None and y is not None and x[0] >= 0 and y[0] > 0


_RANGE_RULES: dict[str, Callable[..., Range | None]] = {
    **dict.fromkeys((*VIEWS, "convert", "dynamic_slice", "stop_gradient"), lambda op, x, *rest: x),
    **dict.fromkeys(("argmax", "argmin"), lambda op, x: _positions(op.inputs[0].shape[op.attrs.axis])),
    **dict.fromkeys(("concatenate", "stack"), lambda op, *parts: _union(*parts)),
    "iota": lambda op: _positions(op.output.shape[0]),
    "take": lambda op, x, *rest: None if op.attrs.bounds == "drop" else x,
    "add": _corners(lambda a, b: a + b),
    "sub": _corners(lambda a, b: a - b),
    "mul": _corners(lambda a, b: a * b),
    "max": lambda op, x, y: _corners(max)(op, _or_any(op, x), _or_any(op, y)),
    "min": lambda op, x, y: _corners(min)(op, _or_any(op, x), _or_any(op, y)),
    "div": lambda op, x, y: (x[0] // y[1], x[1] // y[0]) if _is_natural(x, y) else None,
    "rem": lambda op, x, y: (0, y[1] - 1) if _is_natural(x, y) else None,
    "clamp": lambda op, low, x, high: _union(low, high),
    "where": lambda op, condition, x, y: _union(x, y),
}
