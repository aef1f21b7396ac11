"""The marks that jaxtrans leaves in a jaxpr, to find them again when it translates that.

A call of `jaxtrans.jit` is JAX's own `jit` equation, and the mark is its name. JAX passes that name on to every
derivative, batched version and other transformation that it makes of the call.
"""

from dataclasses import dataclass
from typing import Any

from jax.extend.core import subjaxprs

from jaxtrans.frontend import version

UNSIGNED_ZEROS = "jaxtrans.unsigned_zeros"
"""A value that `checkpoint_name` gives this name passes through the op `unsigned_zeros`."""


@dataclass(frozen=True)
class Request:
    """What the user asked of `jaxtrans.jit`."""

    target: str
    stabilize: bool
    options: dict[str, object]


class Mark(str):
    """A function's name, which also says how the function is to be transpiled."""

    request: Request

    @classmethod
    def of(cls, name: str, request: Request) -> "Mark":
        mark = cls(name)
        mark.request = request
        return mark


def mark_of(eqn: version.Equation) -> Mark | None:
    """Its mark, if the equation is a call of `jaxtrans.jit`."""
    name = eqn.params.get("name")
    return name if isinstance(name, Mark) else None


def holds_stabilized_call(jaxpr: version.Jaxpr) -> bool:
    """Whether it calls a function that was jitted with `stabilize=True`, at any depth."""
    pending: list[Any] = [version.opened(jaxpr)]
    seen: set[int] = set()
    while pending:
        inner = pending.pop()
        if id(inner.eqns) in seen:
            continue
        seen.add(id(inner.eqns))
        if any(mark.request.stabilize for mark in map(mark_of, inner.eqns) if mark is not None):
            return True
        pending += subjaxprs(inner)
    return False


def recomputed_for_mending(*_: Any, **__: Any) -> bool:
    """The policy of the checkpoint around a stabilized function: it saves nothing, and marks that checkpoint."""
    return False
