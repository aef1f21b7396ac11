"""Runs edited code, which may never return, for a limited time."""

import contextvars
import ctypes
import math
import os
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future, wait
from typing import TypeVar

from jaxtrans.check.results import WrongResultError
from jaxtrans.errors import TranspileError

T = TypeVar("T")

_VARIABLE = "JAXTRANS_VERIFY_SECONDS"
_SECONDS = 20.0
_SLOWDOWN = 10


class NoAnswerError(WrongResultError):
    """The code is still running, and nothing more should be asked of it."""


def in_time(edited: Callable[[], T], unedited: Callable[[], object]) -> T:
    """The result of `edited`. It gets some seconds and, if it needs more, a multiple of what `unedited` takes."""
    seconds, future = _seconds(), Future[T]()

    def work() -> None:
        try:
            future.set_result(edited())
        except BaseException as error:
            future.set_exception(error)

    # Compiled code cannot be stopped, so its thread must not keep the process alive.
    thread = threading.Thread(target=contextvars.copy_context().run, args=[work], daemon=True)
    thread.start()
    try:
        if not wait([future], seconds).done:
            unedited()  # This builds it.
            start = time.perf_counter()
            unedited()
            wait([future], _SLOWDOWN * (time.perf_counter() - start))
        if future.done():
            return future.result()
        raise NoAnswerError(f"it has not returned after {seconds:g} seconds; if it is only slow, raise {_VARIABLE}")
    finally:
        if not future.done():
            ctypes.pythonapi.PyThreadState_SetAsyncExc(ctypes.c_ulong(thread.ident or 0), ctypes.py_object(SystemExit))


def _seconds() -> float:
    text = os.environ.get(_VARIABLE, _SECONDS)
    try:
        seconds = float(text)
    except ValueError:
        seconds = math.nan
    if not seconds > 0:
        raise TranspileError(f"{_VARIABLE} must be a positive number of seconds, not {text!r}")
    return min(seconds, threading.TIMEOUT_MAX)
