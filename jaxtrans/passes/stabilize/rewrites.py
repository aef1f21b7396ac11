"""The list of changes that the user sees."""

from dataclasses import dataclass
from typing import Literal

from jaxtrans.ir import Builder, Span, Value
from jaxtrans.ir.excerpts import expression_at


@dataclass(frozen=True)
class Rewrite:
    """One change that `stabilize` made."""

    kind: Literal["mask", "exponential", "root", "cancellation", "limit"]
    change: str
    span: Span | None
    mask: Span | None = None
    """For a guard: the expression that discards the value."""

    def mark(self, b: Builder, value: Value) -> Value:
        """A later rewrite may supersede this one. The barrier holds its place, and dies if it is not needed."""
        return b.op("optimization_barrier", [value], value.type, self)

    def __str__(self) -> str:
        if self.span is None:
            return self.change
        expression = expression_at(self.span) or self.span.function
        return f"{self.span}: {self.change}, in {'the gradient of ' if self.span.backward else ''}{expression}"
