"""Chooses how a program is run for its check: in this process, on ranks of its own, or in step with other ranks."""

import contextlib
import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import jax
import numpy as np

from jaxtrans.check import checker
from jaxtrans.check.comparison import Tolerance
from jaxtrans.check.deadline import NoAnswerError, in_time
from jaxtrans.check.isolation import Isolated
from jaxtrans.check.job import Job
from jaxtrans.check.report import Report
from jaxtrans.check.together import CheckerInStep
from jaxtrans.driver.pipeline import Emitted
from jaxtrans.errors import BuildError
from jaxtrans.ir import map_tree
from jaxtrans.runtime.calling import Caller


def check(
    emitted: Emitted,
    load: Callable[[], Caller],
    path: Path | None,
    args: Sequence[Any],
    kwargs: Mapping[str, Any],
    tolerance: Tolerance,
    seed: int,
) -> Report:
    """Checks the main file at `path`, which may have been edited, or else the program that `load` gives as emitted."""
    ranks, edited = emitted.lowered.ranks, path is not None
    kind = checker.Checker
    run: checker.Run
    unedited: checker.Run | None = None
    with contextlib.ExitStack() as stack:
        if ranks and ranks.rank is None:
            job = Job(emitted, path or stack.enter_context(emitted.on_disk()))
            stack.callback(job.close)
            job.start()
            run = job.run
        elif path and not ranks:
            is_python = emitted.backend.language == "python"
            run = _in_this_process(emitted, path, load) if is_python else _isolated(emitted, path, load, stack)
            unedited = functools.partial(_run_to_the_end, emitted, load)
        else:
            run = (Caller(emitted, emitted.load_file(path)) if path else load()).run
        if ranks and ranks.rank is not None:
            # Ranks with equal inputs would hide a message that goes to the wrong one.
            kind, seed = CheckerInStep, seed * ranks.size + ranks.rank
        report = checker.check(emitted, run, args, kwargs, tolerance, seed, edited=edited, kind=kind, unedited=unedited)
    if emitted.program.pullback is None or report.status == "differs":
        return report
    given = emitted.program.trace.arguments.flatten(args, kwargs) if args or kwargs else None
    if path:
        return _with_gradient(report, emitted, emitted.load_file(path), given, tolerance, seed, load().loaded)
    return _with_gradient(report, emitted, load().loaded, given, tolerance, seed, None)


def _with_gradient(
    report: Report,
    emitted: Emitted,
    function: Any,
    given: list[Any] | None,
    tolerance: Tolerance,
    seed: int,
    before_edit: Any | None,
) -> Report:
    """Checks the backward pass of a `custom_vjp` too; for given arguments, with ones as the result's cotangent."""
    assert emitted.program.pullback and emitted.lowered.pullback
    both = replace(emitted, program=emitted.program.pullback, lowered=emitted.lowered.pullback)
    seeds = both.lowered.signature.arguments[-1]

    def both_passes(function: Any, arrays: Sequence[Any]) -> Any:
        *trees, cotangent = map_tree(arrays.__getitem__, both.lowered.signature.arguments)
        result, backward = jax.vjp(function, *trees)
        whole = jax.tree.map(
            lambda y, d_y: np.zeros(y.shape, jax.dtypes.float0) if d_y is None else d_y, result, cotangent
        )
        return result, jax.tree.map(lambda x: None if x.dtype == jax.dtypes.float0 else x, backward(whole))

    args: Any = ()
    if given is not None:
        with both.program.trace.settings.applied():
            trees = map_tree(given.__getitem__, emitted.lowered.signature.arguments)
            ones = jax.tree.map(
                lambda y, seed: None if seed is None else np.ones(y.shape, y.dtype), function(*trees), seeds
            )
        args = (*trees, ones)
    run, edited = functools.partial(both_passes, function), before_edit is not None
    unedited = functools.partial(both_passes, before_edit) if edited else None
    second = checker.check(both, run, args, {}, tolerance, seed, edited=edited, kind=checker.Checker, unedited=unedited)
    return replace(second, message=f"{report.message}\nwith its backward pass, as result[1]: {second.message}")


def _run_to_the_end(emitted: Emitted, load: Callable[[], Caller], arrays: Sequence[Any]) -> Any:
    with emitted.program.trace.settings.applied():
        return jax.block_until_ready(load().run(arrays))


def _in_this_process(emitted: Emitted, path: Path, load: Callable[[], Caller]) -> checker.Run:
    try:
        # Loading runs the file.
        edited = Caller(emitted, in_time(lambda: emitted.load_file(path), emitted.load))
    except NoAnswerError as error:
        raise BuildError(f"cannot load {path}: {error}") from None
    return lambda arrays: in_time(
        lambda: _run_to_the_end(emitted, lambda: edited, arrays), lambda: _run_to_the_end(emitted, load, arrays)
    )


def _isolated(emitted: Emitted, path: Path, load: Callable[[], Caller], stack: contextlib.ExitStack) -> checker.Run:
    edited = stack.enter_context(contextlib.closing(Isolated(emitted)))
    edited.load(path)
    return lambda arrays: edited.run(arrays, lambda: _run_to_the_end(emitted, load, arrays))
