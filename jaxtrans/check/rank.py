"""One rank of the job that a check starts: it loads the program, and then runs it on what it is sent."""

import contextlib
import sys
from multiprocessing.connection import Client, Connection

import jax

from jaxtrans.check.results import WrongResultError, result_leaves
from jaxtrans.errors import TranspileError
from jaxtrans.ir import map_tree
from jaxtrans.runtime.leaves import as_numpy, typed
from jaxtrans.spmd.job import join_job, load_mpi


def serve(checker: Connection) -> None:
    """Answers until the checker hangs up."""
    kind, options, module, path, x64 = checker.recv()
    jax.config.update("jax_enable_x64", x64)
    join_job()
    function = kind(options).load(module, path)
    checker.send(load_mpi().COMM_WORLD.rank)
    dtypes = [param.dtype for param in module.main.body.params]
    while True:
        arrays = list(map(typed, checker.recv(), dtypes))
        leaves = result_leaves(
            function(*map_tree(arrays.__getitem__, module.signature.arguments)), module.signature.result
        )
        checker.send([as_numpy(leaves[position]) for position in sorted(leaves)])


if __name__ == "__main__":
    with Client(sys.argv[1]) as connection, contextlib.suppress(EOFError, ConnectionError):
        try:
            serve(connection)
        except (TranspileError, WrongResultError) as error:
            connection.send(error)
