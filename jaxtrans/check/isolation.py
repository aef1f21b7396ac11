"""Runs edited compiled code in a process of its own, which can be ended if it hangs, and may crash."""

import contextlib
import multiprocessing
import os
import signal
import subprocess
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from jaxtrans.check.deadline import NoAnswerError, wait_in_time
from jaxtrans.driver.pipeline import Emitted
from jaxtrans.errors import BuildError
from jaxtrans.ir import Module, map_tree
from jaxtrans.runtime.outlines import outline_of

if sys.platform == "win32":
    from multiprocessing.connection import PipeConnection as Connection
else:
    from multiprocessing.connection import Connection


class Isolated:
    """The function in a saved main file. Close it after use."""

    def __init__(self, emitted: Emitted) -> None:
        self._emitted = emitted
        self._connection, theirs = multiprocessing.Pipe()
        # It needs no accelerator, and must find a plugin where this process does.
        environment = os.environ | {"JAX_PLATFORMS": "cpu", "PYTHONPATH": os.pathsep.join(sys.path)}
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-m", __name__, str(theirs.fileno())],
                env=environment,
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL if _prints(emitted.lowered) else None,
                **_passing_on(theirs.fileno()),
            )

    def load(self, path: Path) -> None:
        """A compiler may take any time, but does end."""
        backend = self._emitted.backend
        self._connection.send((type(backend), backend.options, outline_of(self._emitted.lowered), path))
        try:
            self._answer()
        except NoAnswerError as error:
            raise BuildError(f"cannot load {path}: {error}") from None

    def run(self, arrays: Sequence[Any], unedited: Callable[[], object]) -> Any:
        """As `Caller.run`. `unedited` makes the same call, to show how long it may take."""
        self._connection.send(arrays)
        wait_in_time(self._connection.poll, unedited)
        result, arrays_afterwards = self._answer()
        # The check looks for arguments that were overwritten.
        for array, afterwards in zip(arrays, arrays_afterwards):
            array[...] = afterwards
        return result

    def _answer(self) -> Any:
        try:
            answer = self._connection.recv()
        except (EOFError, ConnectionError):
            status = self._process.wait()
            cause = signal.strsignal(-status) if status < 0 else f"exit status {status}"
            raise NoAnswerError(f"it has ended its process: {cause}") from None
        if isinstance(answer, Exception):
            raise answer
        return answer

    def close(self) -> None:
        self._connection.close()
        self._process.kill()
        self._process.wait()


def _passing_on(handle: int) -> dict[str, Any]:
    """The options of `Popen` by which the new process inherits it."""
    if sys.platform == "win32":
        os.set_handle_inheritable(handle, True)
        return {"startupinfo": subprocess.STARTUPINFO(lpAttributeList={"handle_list": [handle]})}
    return {"pass_fds": [handle]}


def _prints(module: Module) -> bool:
    return any(op.name == "print" for op in module.walk())


def _serve(checker: Connection) -> None:
    kind, options, module, path = checker.recv()
    try:
        function = kind(options).load(module, path)
    except Exception as error:
        checker.send(error)
        return
    checker.send(None)
    while True:
        arrays = checker.recv()
        try:
            checker.send((function(*map_tree(arrays.__getitem__, module.signature.arguments)), arrays))
        except Exception as error:
            checker.send(error)


if __name__ == "__main__":
    with contextlib.suppress(EOFError, ConnectionError, KeyboardInterrupt):
        _serve(Connection(int(sys.argv[1])))
