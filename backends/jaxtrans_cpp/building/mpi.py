"""How MPI's calls are written, and how a program that makes them is built for this process."""

import ctypes
import functools
import hashlib
import os
import re
import subprocess
from pathlib import Path

from jaxtrans.errors import MissingToolError
from jaxtrans.ir import Ranks, attrs
from jaxtrans.spmd.job import INSTALL_HINT, find_programs, load_mpi
from jaxtrans_cpp.building.toolchain import LATE_BINDING_FLAGS

COMMUNICATOR = "comm"

_OPS = {"sum": "SUM", "prod": "PROD", "max": "MAX", "min": "MIN", "and": "BAND", "or": "BOR", "xor": "BXOR"}


def routine_call(name: str, arguments: list[str], exchange: attrs.Exchange | None) -> str:
    """The call in ranks.h for one of MPI's ops."""
    exchange, comm = exchange or attrs.Exchange(), COMMUNICATOR
    if exchange.groups:
        groups = ", ".join(f"{{{', '.join(map(str, group))}}}" for group in exchange.groups)
        comm = f"jt::mpi::Group({comm}, {{{groups}}})"
    op = exchange.combine and f"MPI_{_OPS[exchange.combine]}"
    settings = [str(each) for each in (op, exchange.root, exchange.send_tag, exchange.receive_tag) if each is not None]
    return f"jt::mpi::{name.removeprefix('mpi_')}({', '.join([comm, *arguments, *settings])})"


def guard_lines(ranks: Ranks, function: str, call: str, wrong_ranks_status: int) -> list[str]:
    """The body of the C function, around the `call` that does this rank's work."""
    own = "" if ranks.rank is None else f", {ranks.rank}"
    ending = f"if (status != 0) jt::mpi::end_job({function}_message(status));"
    return [
        f"if (!jt::mpi::is_rank({COMMUNICATOR}, {ranks.size}{own})) return {wrong_ranks_status};",
        f"const int status = {call};",
        *([ending] if ranks.size > 1 else []),
        "return status;",
    ]


@functools.cache
def build_flags() -> tuple[str, ...]:
    """Flags for a library that shares mpi4py's MPI. It links to none, and finds the one that is already loaded."""
    mpi = load_mpi()
    ctypes.CDLL(mpi.__file__, ctypes.RTLD_GLOBAL)
    vendor, _ = mpi.get_vendor()
    for wrapper in [*filter(None, [os.environ.get("MPICC")]), *find_programs("mpicc")]:
        header = _header(wrapper)
        # The two families of MPI differ in what their handles are, and a mix of them crashes.
        if header and (b"define OPEN_MPI" in (text := header.read_bytes())) == (vendor == "Open MPI"):
            version = hashlib.sha256(text + mpi.Get_library_version().encode()).hexdigest()[:16]
            return (f"-I{header.parent}", f"-DJAXTRANS_MPI_{version}", *LATE_BINDING_FLAGS)
    raise MissingToolError(
        f"no mpicc was found for mpi4py's MPI ({vendor}). Install that MPI's headers, or name its mpicc in the MPICC "
        f"environment variable. {INSTALL_HINT}"
    )


def _header(wrapper: str) -> Path | None:
    """The mpi.h that the wrapper compiles with. Its preprocessor is asked, since the folder may need no -I."""
    try:
        command = [wrapper, "-E", "-x", "c", "-"]
        text = subprocess.run(command, input="#include <mpi.h>\n", capture_output=True, text=True, check=True).stdout
    except (OSError, subprocess.CalledProcessError):
        return None
    found = re.search(r'^# \d+ "(.*/mpi\.h)"', text, re.MULTILINE)
    return Path(found[1]) if found else None
