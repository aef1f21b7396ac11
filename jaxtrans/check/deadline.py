"""Gives edited code, which may never return, a limited time."""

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
    """The code has hung or crashed, and nothing more should be asked of it."""


def wait_in_time(wait_for: Callable[[float], object], unedited: Callable[[], object]) -> None:
    """Waits some seconds and, if that is not enough, a multiple of what `unedited` takes.

    `wait_for(seconds)` tells whether the answer has come.
    """
    seconds = _seconds()
    if wait_for(seconds):
        return
    unedited()  # This builds it.
    start = time.perf_counter()
    unedited()
    if not wait_for(_SLOWDOWN * (time.perf_counter() - start)):
        raise NoAnswerError(f"it has not returned after {seconds:g} seconds; if it is only slow, raise {_VARIABLE}")


def in_time(edited: Callable[[], T], unedited: Callable[[], object]) -> T:
    """The result of edited Python. It runs in this process, which has JAX's devices, and is stopped by an exception."""
    future = Future[T]()

    def work() -> None:
        try:
            future.set_result(edited())
        except BaseException as error:
            future.set_exception(error)

    # An endless loop inside XLA takes no exception, so its thread must not keep the process alive.
    thread = threading.Thread(target=contextvars.copy_context().run, args=[work], daemon=True)
    thread.start()
    try:
        wait_in_time(lambda seconds: wait([future], seconds).done, unedited)
        return future.result()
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
