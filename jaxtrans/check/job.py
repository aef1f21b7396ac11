"""Runs the program of an MPI rank on real ranks, which it starts on this machine, for whole arguments."""

import contextlib
import importlib.util
import os
import pickle
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from multiprocessing.connection import Connection, wait
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from jaxtrans.check.results import WrongResultError
from jaxtrans.driver.pipeline import Emitted
from jaxtrans.errors import MissingToolError, ProgramError
from jaxtrans.ir import map_tree
from jaxtrans.ir.ranks import Shard
from jaxtrans.runtime.leaves import as_numpy
from jaxtrans.spmd.job import INSTALL_HINT, find_programs, part_of

_MOST_RANKS = 16
_MOST_SECONDS = 600
_POLL_SECONDS = 0.1
_SHOWN_LINES = 3

# A launcher tells its processes who they are through these; the new job must not take them for its own.
_LAUNCHER_VARIABLES = (
    "PMI_",
    "PMIX_",
    "HYDI_",
    "MPI_LOCAL",
    "OMPI_COMM_",
    "OMPI_MCA_ess",
    "OMPI_MCA_orte",
    "OMPI_UNIV",
)
_SHARING_CORES = {
    "OMPI_MCA_rmaps_base_oversubscribe": "1",
    "PRTE_MCA_rmaps_default_mapping_policy": ":oversubscribe",
    "OMP_NUM_THREADS": "1",
}


class Job:
    """Ranks that have loaded the main file at `path`. They start when needed, and again after a failure."""

    def __init__(self, emitted: Emitted, path: Path) -> None:
        assert emitted.lowered.ranks
        self._emitted, self._path, self._ranks = emitted, path, emitted.lowered.ranks
        self._resources = contextlib.ExitStack()
        self._connections: list[Connection] = []

    def start(self) -> None:
        """Raises `MissingToolError` if the ranks cannot be started."""
        size, backend = self._ranks.size, self._emitted.backend
        launchers = find_programs("mpiexec")
        if not launchers or importlib.util.find_spec("mpi4py") is None:
            raise MissingToolError(f"checking a program for MPI needs mpi4py and mpiexec. {INSTALL_HINT}")
        if size > max(_MOST_RANKS, os.cpu_count() or 1):
            raise MissingToolError(f"{size} ranks are too many to start on this machine; check with fewer devices")
        folder = Path(self._resources.enter_context(tempfile.TemporaryDirectory(prefix="jaxtrans-")))
        listener = self._resources.enter_context(socket.socket(socket.AF_UNIX))
        listener.bind(str(folder / "ranks"))
        listener.listen(size)
        self._log = folder / "log"
        kept = {name: value for name, value in os.environ.items() if not name.startswith(_LAUNCHER_VARIABLES)}
        command = [launchers[0], "-n", str(size), sys.executable, "-m", "jaxtrans.check.rank", str(folder / "ranks")]
        with self._log.open("wb") as log:
            self._process = subprocess.Popen(
                command, env=_SHARING_CORES | kept, stdin=subprocess.DEVNULL, stdout=subprocess.DEVNULL, stderr=log
            )
        self._resources.callback(self._stop)
        setup = pickle.dumps(
            (
                type(backend),
                backend.options,
                self._emitted.lowered,
                self._path,
                self._emitted.program.trace.settings.x64,
            )
        )
        try:
            for _ in range(size):
                self._wait_for(listener)
                self._connections.append(Connection(listener.accept()[0].detach()))
                self._connections[-1].send_bytes(setup)
            numbers = self._replies()
        except ProgramError as error:
            raise MissingToolError(f"{launchers[0]} could not start {size} ranks: {error}") from None
        if sorted(numbers) != list(range(size)):
            raise MissingToolError(f"{launchers[0]} belongs to another MPI than the one that mpi4py uses")
        self._connections = [self._connections[numbers.index(rank)] for rank in range(size)]

    def close(self) -> None:
        """Ends the ranks."""
        self._resources.close()

    def run(self, arrays: Sequence[Any]) -> Any:
        """The whole result, in the emitted function's structure."""
        if not self._connections:
            self.start()
        wholes = list(map(as_numpy, arrays))
        for rank, connection in enumerate(self._connections):
            connection.send([part_of(whole, shard, rank) for whole, shard in zip(wholes, self._ranks.arguments)])
        columns = zip(self._emitted.program.trace.result.labels, self._ranks.results, zip(*self._replies()))
        return map_tree([_joined(*column) for column in columns].__getitem__, self._emitted.lowered.signature.result)

    def _replies(self) -> list[Any]:
        replies: dict[Connection, Any] = {}
        while waiting := [connection for connection in self._connections if connection not in replies]:
            for connection in self._wait_for(*waiting):
                try:
                    replies[connection] = connection.recv()
                except (EOFError, OSError):
                    raise self._failure() from None
                if isinstance(replies[connection], Exception):
                    self.close()
                    raise replies[connection]
        return [replies[connection] for connection in self._connections]

    def _wait_for(self, *sources: Any) -> list[Any]:
        deadline = time.monotonic() + _MOST_SECONDS
        while not (ready := wait(sources, _POLL_SECONDS)):
            if self._process.poll() is not None:
                raise self._failure()
            if time.monotonic() > deadline:
                self.close()
                raise ProgramError(f"the ranks gave no answer in {_MOST_SECONDS} seconds")
        return ready

    def _failure(self) -> ProgramError:
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.wait(1)
        lines = [line for line in self._log.read_text(errors="replace").splitlines() if line[:1].isalpha()]
        self.close()
        return ProgramError("\n".join(lines[-_SHOWN_LINES:]) or "a rank ended without a message")

    def _stop(self) -> None:
        """A rank ends by itself once its connection is closed, unless it waits for another."""
        while self._connections:
            self._connections.pop().close()
        for insist in (self._process.terminate, self._process.kill):
            try:
                self._process.wait(5)
            except subprocess.TimeoutExpired:
                insist()
        self._process.wait()


def _joined(label: str, shard: Shard | None, parts: Sequence[NDArray[Any]]) -> NDArray[Any]:
    if any((part.shape, part.dtype) != (parts[0].shape, parts[0].dtype) for part in parts):
        raise WrongResultError(f"{label} has different shapes or dtypes on different ranks")
    whole = np.empty(parts[0].shape if shard is None else _whole_shape(label, shard, parts[0].shape), parts[0].dtype)
    for rank, part in enumerate(parts):
        part_of(whole, shard, rank)[...] = part
    if any(part_of(whole, shard, rank).tobytes() != part.tobytes() for rank, part in enumerate(parts)):
        raise WrongResultError(f"{label} differs between ranks that should have the same")
    return whole


def _whole_shape(label: str, shard: Shard, part: Sequence[int]) -> list[int]:
    shape = list(part)
    for axis, names in enumerate(shard.spec):
        if names and shard.drops_axis:
            shape.insert(axis, 1)
        if axis >= len(shape):
            raise WrongResultError(f"{label} has the shape {part} on each rank, which has too few axes")
        for name in names:
            shape[axis] *= dict(shard.mesh)[name]
    return shape
