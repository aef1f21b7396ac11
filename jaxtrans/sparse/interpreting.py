"""Runs a jaxpr equation by equation, so that what is traced from it keeps the user's lines."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeAlias

from jax.extend import source_info_util
from jax.extend.core import Var, subjaxprs

from jaxtrans.frontend import version
from jaxtrans.frontend.names.stacks import Owner, owner_of

Step: TypeAlias = Callable[[version.Equation, list[Any]], Sequence[Any]]
"""From an equation and its operands to its results."""


def interpret(
    jaxpr: version.Jaxpr, arguments: Sequence[Any], step: Step, constant: Callable[[Any], Any] = lambda array: array
) -> list[Any]:
    """The results of `jaxpr`. `constant` turns its literals and constants into what `step` takes."""
    inner = version.opened(jaxpr)
    values = dict(zip(inner.invars, arguments, strict=True))
    values.update(zip(inner.constvars, map(constant, getattr(jaxpr, "consts", ()))))

    def read(atom: Any) -> Any:
        return values[atom] if isinstance(atom, Var) else constant(atom.val)

    for eqn in inner.eqns:
        names = source_info_util.current_name_stack() + eqn.source_info.name_stack
        with source_info_util.user_context(eqn.source_info.traceback, name_stack=names):
            values.update(zip(eqn.outvars, step(eqn, list(map(read, eqn.invars))), strict=True))
    return list(map(read, inner.outvars))


def is_jax_function(jaxpr: version.Jaxpr) -> bool:
    """Whether `jaxpr` is the trace of one of JAX's own functions."""
    filename = version.opened(jaxpr).debug_info.func_filename
    return not filename or owner_of(filename) is Owner.MACHINERY


def called_from(eqn: version.Equation, jaxpr: version.Jaxpr) -> version.Jaxpr:
    """The jaxpr that `eqn` calls. JAX traces its own functions once, so theirs may point at an earlier call."""
    if not is_jax_function(jaxpr):
        return jaxpr
    inner, traceback = version.opened(jaxpr), eqn.source_info.traceback
    eqns = [each.replace(source_info=each.source_info.replace(traceback=traceback)) for each in inner.eqns]
    return version.closed(inner.replace(eqns=eqns), getattr(jaxpr, "consts", ()))


def equations(jaxpr: version.Jaxpr) -> Iterator[version.Equation]:
    """Those of `jaxpr` and of all jaxprs inside it. One that is called several times counts once."""
    pending, seen = [version.opened(jaxpr)], set[int]()
    while pending:
        inner = pending.pop()
        if id(inner.eqns) not in seen:
            seen.add(id(inner.eqns))
            yield from inner.eqns
            pending.extend(map(version.opened, subjaxprs(inner)))
