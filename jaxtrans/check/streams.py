"""Redirects what compiled code and child processes print."""

import contextlib
import ctypes
import os
import sys
from collections.abc import Iterator

STDOUT, STDERR = 1, 2


@contextlib.contextmanager
def stdout_sent_to(descriptor: int) -> Iterator[None]:
    """Points the whole process's standard output at an open file. `sys.stdout` may be another stream altogether."""
    _flush()
    saved = os.dup(STDOUT)
    os.dup2(descriptor, STDOUT)
    try:
        yield
    finally:
        _flush()
        os.dup2(saved, STDOUT)
        os.close(saved)


def _flush() -> None:
    if sys.__stdout__:
        sys.__stdout__.flush()
    ctypes.CDLL("ucrtbase" if sys.platform == "win32" else None).fflush(None)
