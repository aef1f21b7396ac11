"""Describes the Python functions on an equation's stack, so that they can become functions of the output again."""

import dis
import functools
import importlib
import inspect
import re
from types import CodeType

from jaxtrans.frontend.names.syntax import Position
from jaxtrans.ir.nodes import CallSite, Routine, Span

_JAX_MODULES = ("numpy", "numpy.linalg", "nn", "random", "scipy.special", "scipy.linalg")
_LONGEST_NAME = 24
_MODULE_METHODS = ("__call__", "forward")
# Decorators and closures, whose names say nothing of what they compute.
_PLUMBING = re.compile(r"^[_<]|wrap|^(apply|init|inner|fn|fun|func|call|bind|map|tree_map)(_fn|_f)?$")


class CallSites:
    """Makes each site and each routine once, since they compare by identity."""

    def __init__(self) -> None:
        self._routines: dict[int, tuple[CodeType, Routine, list[range]]] = {}
        self._sites: dict[tuple[int, int], CallSite] = {}
        self._jax_routine = functools.cache(lambda name: Routine(name, _jax_functions()[name], "jax"))
        self.in_library = functools.cache(lambda name: CallSite(Routine(name, (), "library")))
        """The call of a jitted function of a library's, whose own frames say little."""
        self.in_jax = functools.cache(self._in_jax)

    def at(
        self, code: CodeType, offset: int, position: Position, assigned: object, is_users: bool, user_calls: bool
    ) -> CallSite:
        """An instruction of the user's, or else of a library's, which the user may have called directly."""
        if id(code) not in self._routines:
            self._routines[id(code)] = code, _routine(code, is_users, user_calls), _loops(code)
        if (id(code), offset) not in self._sites:
            _, routine, loops = self._routines[id(code)]
            loop = min((loop.start for loop in loops if offset in loop), default=None)
            span, variable = span_at(code, position), assigned if isinstance(assigned, str) else None
            self._sites[id(code), offset] = CallSite(
                routine, offset, loop, span if is_users else None, variable, None if is_users else span
            )
        return self._sites[id(code), offset]

    def _in_jax(self, name: str, offset: int) -> CallSite | None:
        """An instruction of the public function that JAX calls `name` or `_name` inside."""
        name = name.lstrip("_")
        return CallSite(self._jax_routine(name), offset) if name in _jax_functions() else None


def span_at(code: CodeType, position: Position) -> Span:
    """The expression at a position."""
    line, end_line, column, end_column = position
    return Span(code.co_filename, line or code.co_firstlineno, column, end_line, end_column, code.co_name)


@functools.cache
def _jax_functions() -> dict[str, tuple[str, ...]]:
    """The names of the parameters of each public function."""
    found = {}
    for module in reversed(_JAX_MODULES):
        for name, function in vars(importlib.import_module(f"jax.{module}")).items():
            if code := getattr(getattr(function, "__wrapped__", function), "__code__", None):
                found[name] = code.co_varnames[: code.co_argcount]
    # The printers know a mean when they see one.
    del found["mean"]
    return found


def is_public(name: str) -> bool:
    """Whether it is the name of a function that a user would call."""
    return name.isidentifier() and not _PLUMBING.search(name)


def _routine(code: CodeType, is_users: bool, user_calls: bool) -> Routine:
    *owners, name = code.co_qualname.split(".")
    parameters = tuple(each for each in code.co_varnames[: code.co_argcount] if each not in ("self", "cls"))
    if name in _MODULE_METHODS and owners and owners[-1] != "<locals>":
        name = re.sub(r"(?<=[a-z\d])(?=[A-Z])|(?<=[A-Z])(?=[A-Z][a-z])", "_", owners[-1]).lower()
        name = name if is_users or len(name) <= _LONGEST_NAME else name.rpartition("_")[2]
    elif name.startswith("<") if is_users else _PLUMBING.search(name) or not user_calls or "<locals>" in owners:
        return Routine(None)
    takes_anything = code.co_flags & inspect.CO_VARARGS and code.co_flags & inspect.CO_VARKEYWORDS
    is_wrapper = ("wrap" in name or takes_anything) and not is_users
    return Routine(None if is_wrapper else name.strip("_"), parameters, "user" if is_users else "library")


def _loops(code: CodeType) -> list[range]:
    jumps = (each for each in dis.get_instructions(code) if "JUMP_BACKWARD" in each.opname)
    return [range(jump.argval, jump.offset) for jump in jumps if jump.opname != "JUMP_BACKWARD_NO_INTERRUPT"]
