"""What running a program of MPI ranks takes: an MPI, its programs, and each rank's part of an array."""

import importlib
import shutil
import sys
import sysconfig
import time
from typing import Any

import numpy as np
from numpy.typing import NDArray

from jaxtrans.errors import MissingToolError
from jaxtrans.ir.ranks import Shard

INSTALL_HINT = "`pip install mpi4py mpich` brings both mpi4py and an MPI; leave out mpich to use the machine's own"


def load_mpi() -> Any:
    """`mpi4py.MPI`. Loading it starts MPI."""
    try:
        return importlib.import_module("mpi4py.MPI")
    except (ImportError, RuntimeError) as error:  # mpi4py raises the latter if it finds no MPI library.
        reason = str(error).partition("\n")[0]
        raise MissingToolError(f"this program needs MPI ({reason}). {INSTALL_HINT}") from None


def find_programs(name: str) -> list[str]:
    """MPI's programs of this name: that of Python's environment, which mpi4py prefers too, and that on the PATH."""
    found = [shutil.which(name, path=sysconfig.get_path("scripts")), shutil.which(name)]
    return [path for path in dict.fromkeys(found) if path]


def part_of(whole: NDArray[Any], shard: Shard | None, rank: int) -> NDArray[Any]:
    """A view of what one rank has of an array."""
    if shard is None:
        return whole
    sizes = dict(shard.mesh)
    place = dict(zip(sizes, np.unravel_index(rank, tuple(sizes.values()))))
    indices: list[Any] = []
    for length, names in zip(whole.shape, shard.spec):
        number = 0
        for name in names:
            number, length = number * sizes[name] + int(place[name]), length // sizes[name]
        indices.append(number if names and shard.drops_axis else slice(number * length, (number + 1) * length))
    return whole[(*indices, ...)]


def join_job() -> None:
    """Starts MPI. From now on, an error that nothing catches ends all ranks, as after importing an emitted file."""
    if load_mpi().COMM_WORLD.size > 1:
        sys.excepthook = _end_job


def _end_job(*error: Any) -> None:
    sys.__excepthook__(*error)
    sys.stdout.flush()
    time.sleep(0.2)  # For mpiexec to pass the report on.
    load_mpi().COMM_WORLD.Abort(1)
