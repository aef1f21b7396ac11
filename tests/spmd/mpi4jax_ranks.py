"""What each rank of test_mpi4jax.py runs: mpi4jax's own results are the reference."""

import jax
import jax.numpy as jnp
import mpi4jax
import pytest
from jax import lax
from mpi4py import MPI
from support.agreement import assert_close
from support.parallel_programs import numbers

import jaxtrans

world = MPI.COMM_WORLD
rank, size = world.rank, world.size
after, before = (rank + 1) % size, (rank - 1) % size
backwards = world.Split(rank // 2, -rank)


@jax.jit
def twice_summed(x):
    return 2 * mpi4jax.allreduce(x, MPI.SUM)


def everything(x):
    rows, whole = x * jnp.arange(1, size + 1)[:, None], x.astype(jnp.int32)
    mpi4jax.barrier()
    if rank % 2:
        paired = mpi4jax.recv(x, before, tag=7) - 2 * mpi4jax.recv(x)
    else:
        mpi4jax.send(x, after, tag=7)
        mpi4jax.send(x + 1, after)
        paired = x
    mpi4jax.allreduce(x, MPI.MIN)  # Its result is not used, but the other ranks count on the call.
    return (
        paired,
        twice_summed(twice_summed(x)),
        [mpi4jax.allreduce(x, op) for op in (MPI.PROD, MPI.MAX)],
        [mpi4jax.allreduce(whole, op) for op in (MPI.BXOR, MPI.LAND)],
        mpi4jax.allreduce(x.sum() * 1j, MPI.SUM),
        jax.grad(lambda x: (mpi4jax.allreduce(x**2, MPI.SUM) ** 2).sum())(x),
        mpi4jax.bcast(x, 1),
        mpi4jax.allgather(x > 0),
        mpi4jax.alltoall(rows),
        mpi4jax.gather(x, 1),
        mpi4jax.scatter(rows if rank == 0 else x, 0),
        mpi4jax.reduce(x, MPI.SUM, 1),
        mpi4jax.scan(x, MPI.SUM),
        lax.fori_loop(0, 3, lambda n, y: mpi4jax.sendrecv(y + n, y, before, after), x),
        mpi4jax.gather(x, 0, comm=backwards),
    )


x, y = numbers(3, seed=rank), numbers(3, seed=10 + rank)
expected = [jax.block_until_ready(jax.jit(everything)(each)) for each in (x, y)]
for target in ("python", "numpy", "cpp"):
    program = jaxtrans.transpile(everything, x, target=target)
    for call in (program, jax.jit(program)) if target == "python" else (program,):
        assert_close(call(x), expected[0], 0, 0)
        assert_close(call(y), expected[1], 0, 0)
    with pytest.raises(RuntimeError, match=f"traced as MPI rank {rank} of {size}"):
        program(x, comm=world.Split(0, -rank))

program = jaxtrans.transpile(twice_summed, x, target="numpy")
assert program.check()
path = program.save(f"rank{rank}")
if rank == 1:
    path.write_text(path.read_text().replace("2.0 *", "3.0 *"))
assert "on rank 1: differs" in str(program.verify(path))

with pytest.raises(jaxtrans.UnsupportedError, match=r"mpi4jax_ranks\.py:\d+: mpi4jax with a status"):
    jaxtrans.transpile(lambda x: mpi4jax.recv(x, status=MPI.Status()), x)
