"""The outcome of a check."""

from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True, repr=False)
class Report:
    """How emitted code compares with JAX. It is truthy if they agree, and `str` of it explains."""

    status: Literal["agrees", "differs", "inconclusive"]
    """`inconclusive` means that nothing differed, but no input could have shown a difference."""
    message: str
    inputs: int
    """The number of inputs that were compared."""
    error: float
    """The worst error, with those that were tolerated as rounding. It is relative to the value or, if that is larger,
    to the typical size of its output."""
    path: str | None
    """Where the worst error is, such as `result['loss'][2]`."""
    repairs: int
    """The number of values that are right where JAX overflows, cancels or gives NaN."""

    def __bool__(self) -> bool:
        return self.status == "agrees"

    def __repr__(self) -> str:
        return self.message
