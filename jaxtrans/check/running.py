"""Chooses how a program is run for its check: in this process, on ranks of its own, or in step with other ranks."""

import contextlib
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import jax

from jaxtrans.check import checker
from jaxtrans.check.comparison import Tolerance
from jaxtrans.check.deadline import NoAnswerError, in_time
from jaxtrans.check.job import Job
from jaxtrans.check.report import Report
from jaxtrans.check.together import CheckerInStep
from jaxtrans.driver.pipeline import Emitted
from jaxtrans.errors import BuildError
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
    run: Callable[[Sequence[Any]], Any]
    with contextlib.ExitStack() as stack:
        if ranks and ranks.rank is None:
            job = Job(emitted, path or stack.enter_context(emitted.on_disk()))
            stack.callback(job.close)
            job.start()
            run = job.run
        elif path and not ranks:
            run = _with_deadline(emitted, path, load)
        else:
            run = (Caller(emitted, emitted.load_file(path)) if path else load()).run
        if ranks and ranks.rank is not None:
            # Ranks with equal inputs would hide a message that goes to the wrong one.
            kind, seed = CheckerInStep, seed * ranks.size + ranks.rank
        return checker.check(emitted, run, args, kwargs, tolerance, seed, edited=edited, kind=kind)


def _with_deadline(emitted: Emitted, path: Path, load: Callable[[], Caller]) -> Callable[[Sequence[Any]], Any]:
    try:
        # Loading runs a Python file. For other languages it runs a compiler, which may take any time but does end.
        is_python = emitted.backend.language == "python"
        loaded = in_time(lambda: emitted.load_file(path), emitted.load) if is_python else emitted.load_file(path)
    except NoAnswerError as error:
        raise BuildError(f"cannot load {path}: {error}") from None
    edited = Caller(emitted, loaded)

    def run(caller: Caller, arrays: Sequence[Any]) -> Any:
        with emitted.program.trace.settings.applied():
            return jax.block_until_ready(caller.run(arrays))

    return lambda arrays: in_time(lambda: run(edited, arrays), lambda: run(load(), arrays))
