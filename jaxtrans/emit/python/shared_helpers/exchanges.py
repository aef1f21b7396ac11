"""Functions that are copied into Python output that calls MPI."""

import sys
import threading

import numpy as np
from mpi4py import MPI


def _end_job(kind, error, trace):
    """Reports an error and ends all ranks, since the others would wait for this one forever."""
    sys.__excepthook__(kind, error, trace)
    sys.stdout.flush()
    sys.stderr.flush()
    threading.Event().wait(0.2)  # For mpiexec to pass the report on.
    MPI.COMM_WORLD.Abort(1)


def _in_group(exchange, comm, groups, *arrays, **options):
    """Makes a call among those ranks only that share a group with this one."""
    everyone = comm.Get_group()
    members = everyone.Incl(next(group for group in groups if comm.rank in group))
    part = comm.Create_group(members)
    result = exchange(part, *arrays, **options)
    for handle in (part, members, everyone):
        handle.Free()
    return result


def _peer(rank):
    """-1 stands for no rank, and -2 for any."""
    return {-1: MPI.PROC_NULL, -2: MPI.ANY_SOURCE}.get(int(rank), int(rank))


def _allreduce(comm, x, op=MPI.SUM):
    result = np.array(x, order="C")
    comm.Allreduce(MPI.IN_PLACE, result, op)
    return result


def _reduce(comm, x, root, op=MPI.SUM):
    result = np.empty(x.shape if comm.rank == root else 0, x.dtype)
    comm.Reduce(np.ascontiguousarray(x), result if comm.rank == root else None, op, root)
    return result


def _reduce_scatter(comm, rows, op=MPI.SUM):
    result = np.empty(rows.shape[1:], rows.dtype)
    comm.Reduce_scatter_block(np.ascontiguousarray(rows), result, op)
    return result


def _scan(comm, x, op=MPI.SUM):
    result = np.empty(x.shape, x.dtype)
    comm.Scan(np.ascontiguousarray(x), result, op)
    return result


def _allgather(comm, x):
    rows = np.empty((comm.size, *x.shape), x.dtype)
    comm.Allgather(np.ascontiguousarray(x), rows)
    return rows


def _gather(comm, x, root):
    rows = np.empty((comm.size, *x.shape) if comm.rank == root else 0, x.dtype)
    comm.Gather(np.ascontiguousarray(x), rows if comm.rank == root else None, root)
    return rows


def _scatter(comm, x, root):
    result = np.empty(x.shape[1:] if comm.rank == root else x.shape, x.dtype)
    comm.Scatter(np.ascontiguousarray(x) if comm.rank == root else None, result, root)
    return result


def _alltoall(comm, rows):
    result = np.empty(rows.shape, rows.dtype)
    comm.Alltoall(np.ascontiguousarray(rows), result)
    return result


def _bcast(comm, x, root):
    result = np.array(x, order="C")
    comm.Bcast(result, root)
    return result


def _send(comm, x, target, send_tag):
    comm.Send(np.ascontiguousarray(x), _peer(target), send_tag)


def _recv(comm, source, shape, dtype, receive_tag=MPI.ANY_TAG):
    result = np.zeros(shape, dtype)
    comm.Recv(result, _peer(source), receive_tag)
    return result


def _sendrecv(comm, x, target, source, shape, dtype, send_tag, receive_tag=MPI.ANY_TAG):
    result = np.zeros(shape, dtype)
    comm.Sendrecv(np.ascontiguousarray(x), _peer(target), send_tag, result, _peer(source), receive_tag)
    return result


def _barrier(comm):
    comm.Barrier()
