"""`jaxtrans.shrink`: takes each smaller case that still fails, until there is none."""

import contextlib
import warnings
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp

from jaxtrans.errors import TranspileError, UnsupportedError
from jaxtrans.frontend.tracing import Trace, trace
from jaxtrans.progress import stage
from jaxtrans.shrinking.case import Case
from jaxtrans.shrinking.moves import MOVES
from jaxtrans.shrinking.predicates import Fails, not_finite
from jaxtrans.shrinking.script import Shrunk, as_script


def shrink(f: Any, /, *args: Any, fails: Fails | None = None) -> Shrunk:
    """The least part of `f`, and the simplest inputs, that still fail.

    `fails(g, *arrays)` is asked about functions of flat arrays, which return one array or else a tuple. An error in it
    counts as no failure. By default a result is NaN or inf. Ctrl-C ends the search with the best case so far.
    """
    traced = trace(f, args)
    if missing := [label for label, example in zip(traced.arguments.labels, traced.examples) if example is None]:
        raise TranspileError(f"shrinking takes values, but only a type was given for {missing[0]}")
    case = first_case(traced, traced.examples)
    return shrink_case(case, fails or not_finite(case.function(), *case.args), traced.name)


def first_case(traced: Trace, arrays: Any) -> Case:
    """The whole function, on these flat arguments."""
    return Case.traced(traced.flat_function, list(map(jnp.asarray, arrays)))


def shrink_case(case: Case, fails: Fails, name: str, report: Callable[[int], None] = lambda _: None) -> Shrunk:
    """`report` gets the number of operations, each time that it has halved."""
    if not fails(case.function(), *case.args):
        raise TranspileError(f"{name} does not fail on these arguments, so there is nothing to shrink")

    def still_fails(function: Callable[..., Any], args: Any) -> bool:
        with contextlib.suppress(Exception), warnings.catch_warnings(action="ignore"):
            return bool(fails(function, *args))
        return False

    def smaller(case: Case) -> Case | None:
        for build in (build for move in MOVES for build in move(case)):
            with contextlib.suppress(Exception):  # Not every cut leaves a valid program.
                found = build()
                if found is not case and found.equations and still_fails(found.function(), found.args):
                    return found
        return None

    records, reported = [case], case.size
    with stage(f"Shrinking {name}") as show, contextlib.suppress(KeyboardInterrupt):
        while found := smaller(case):
            # Opening a loop makes a case larger for a while.
            case = found
            if found.size <= records[-1].size:
                records.append(found)
            show(f"Shrinking {name}: {records[-1].size} operations left")
            if 2 * records[-1].size <= reported:
                report(reported := records[-1].size)
    for best in records[:0:-1]:
        with contextlib.suppress(UnsupportedError):  # Equinox's `error_if` can be printed only as a whole.
            return as_script(best, still_fails)
    return as_script(records[0], still_fails)
