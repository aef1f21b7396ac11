"""Rules for printing, run-time checks and host callbacks."""

import inspect
import re
from collections.abc import Callable
from typing import Any

import jax
from jax.extend.core import Literal

from jaxtrans.frontend import version
from jaxtrans.frontend.rules.rule import CannotTranslateError, Results, Rule, Step
from jaxtrans.ir import attrs as a

HOST_CALLS = "pure_callback io_callback debug_callback ffi_call call_exported".split()
"""The primitives that call back into Python or native code."""

# Private-use characters mark where a traced value goes in a formatted message.
_SLOT = re.compile("\ue000([0-9]+)\ue001(.*?)\ue002", re.DOTALL)


class _Slot:
    """Stands in for a traced value while Python formats the rest of a message."""

    def __init__(self, position: int) -> None:
        self._position = position

    def __format__(self, spec: str) -> str:
        return f"\ue000{self._position}\ue001{spec and ':' + spec}\ue002"

    def __repr__(self) -> str:
        return format(self)


def _debug_print(
    step: Step,
    fmt: str,
    ordered: bool,
    partitioned: bool,
    in_tree: Any,
    static_args: Any,
    np_printoptions: Any,
    has_placeholders: bool,
    logging_record: Any = None,
) -> Results:
    static, slots = dict(static_args), map(_Slot, range(len(step.inputs)))
    leaves = [static[place] if place in static else next(slots) for place in range(len(static) + len(step.inputs))]
    args, kwargs = jax.tree.unflatten(in_tree, leaves)
    try:
        message = fmt.format(*args, **kwargs) if has_placeholders else " ".join([fmt, *map(str, args)])
    except (AttributeError, TypeError):
        raise CannotTranslateError("jax.debug.print with a field that looks inside an array") from None
    pieces = _SLOT.split(message)
    shown = [step.inputs[int(position)] for position in pieces[1::3]]
    return step.emit("print", a.Print(tuple(pieces[::3]), tuple(pieces[2::3]), bool(ordered)), shown)


def error_messages(branch: version.Jaxpr) -> tuple[tuple[str, ...], Any] | None:
    """If `branch` is the failing side of Equinox's `error_if`: its messages, and which one is raised.

    The latter is a literal, or else the position of the branch's input that holds it.
    """
    inner = version.opened(branch)
    if not inner.eqns or inner.eqns[0].primitive.name != "pure_callback":
        return None
    first = inner.eqns[0]
    function: Callable[..., Any] | None = getattr(first.params["callback"], "callback_func", None)
    if not inspect.isfunction(function) or not function.__module__.startswith("equinox"):
        return None
    messages = inspect.getclosurevars(function).nonlocals.get("msgs")
    if messages is None or function.__name__ != "raises":
        return None
    (which,) = first.invars
    return tuple(map(str, messages)), which if isinstance(which, Literal) else inner.invars.index(which)


def is_error_check(eqn: version.Equation) -> bool:
    """Whether it is the `cond` of Equinox's `error_if`."""
    if eqn.primitive.name != "cond":
        return False
    branches = eqn.params["branches"]
    return len(branches) == 2 and error_messages(branches[1]) is not None


def _checkify(step: Step, debug: bool, err_tree: Any) -> Results:
    if not debug:
        raise CannotTranslateError("checkify.check outside of checkify.checkify")
    return ()


RULES: dict[str, Rule] = {
    "debug_print": _debug_print,
    "check": _checkify,
}
