"""Chooses how a program is run for its check: in this process, on ranks of its own, or in step with other ranks."""

import contextlib
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from jaxtrans.calling import Caller
from jaxtrans.check import checker
from jaxtrans.check.comparison import Tolerance
from jaxtrans.check.job import Job
from jaxtrans.check.report import Report
from jaxtrans.check.together import CheckerInStep
from jaxtrans.pipeline import Emitted


def check(
    emitted: Emitted,
    source: Path | Callable[[], Caller],
    args: Sequence[Any],
    kwargs: Mapping[str, Any],
    tolerance: Tolerance,
    seed: int,
) -> Report:
    """`source` is a main file that may have been edited, or else loads the program as it was emitted."""
    ranks, edited = emitted.lowered.ranks, isinstance(source, Path)
    kind = checker.Checker
    run: Callable[[Sequence[Any]], Any]
    with contextlib.ExitStack() as stack:
        if ranks and ranks.rank is None:
            job = Job(emitted, source if isinstance(source, Path) else stack.enter_context(emitted.on_disk()))
            stack.callback(job.close)
            job.start()
            run = job.run
        else:
            run = (Caller(emitted, emitted.load_file(source)) if isinstance(source, Path) else source()).run
        if ranks and ranks.rank is not None:
            # Ranks with equal inputs would hide a message that goes to the wrong one.
            kind, seed = CheckerInStep, seed * ranks.size + ranks.rank
        return checker.check(emitted, run, args, kwargs, tolerance, seed, edited=edited, kind=kind)
