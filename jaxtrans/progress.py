"""Shows on a terminal what long work is doing. A pipe gets nothing."""

import contextlib
import functools
import sys
import threading
from collections.abc import Callable, Iterator
from typing import Any

_PATIENCE_SECONDS = 2.0

_lock = threading.Lock()


@functools.cache
def _display() -> Any:
    from rich.console import Console
    from rich.progress import Progress, SpinnerColumn, TextColumn, TimeElapsedColumn

    columns = (SpinnerColumn(), TextColumn("{task.description}", markup=False), TimeElapsedColumn())
    return Progress(*columns, console=Console(stderr=True), transient=True, redirect_stdout=False)


@contextlib.contextmanager
def stage(activity: str) -> Iterator[Callable[[str], None]]:
    """Shows `activity` and its time, once some stage has lasted two seconds. Gives a function that rewords it."""
    if not (sys.stderr and sys.stderr.isatty()):
        yield lambda _: None
        return
    display = _display()

    def show() -> None:
        with _lock:
            if display.tasks:
                display.start()

    task, timer = display.add_task(activity), threading.Timer(_PATIENCE_SECONDS, show)
    timer.start()
    try:
        yield lambda text: display.update(task, description=text)
    finally:
        timer.cancel()
        with _lock:
            display.remove_task(task)
            if not display.tasks and display.live.is_started:
                display.stop()
