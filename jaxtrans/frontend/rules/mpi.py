"""Rules for mpi4jax's primitives. Its communicators become groups of the ranks of the whole job."""

import sys
from dataclasses import replace
from typing import Any

from jaxtrans.frontend.rules.parallel import is_in_map
from jaxtrans.frontend.rules.rule import CannotTranslateError, Results, Rule, Step
from jaxtrans.ir import Constant, Module, Type, Value
from jaxtrans.ir import attrs as a
from jaxtrans.ir.ranks import Ranks
from jaxtrans.ir.types import BOOL, I32
from jaxtrans.spmd.exchanges import communicator_name, exchange, is_exchange, recast, wire_dtype
from jaxtrans.spmd.meshes import inline_reaching

_COMBINES: dict[str, a.Reduction] = {
    **{"SUM": "sum", "PROD": "prod", "MAX": "max", "MIN": "min"},
    **{"BAND": "and", "BOR": "or", "BXOR": "xor", "LAND": "and", "LOR": "or", "LXOR": "xor"},
}
_LOGICAL = ("LAND", "LOR", "LXOR")
_MESSAGE_COMMUNICATOR = "communicator of messages"


def with_own_rank(module: Module) -> Module:
    """If `module` came from mpi4jax: the same, marked as the program of this process's rank."""
    if not any(map(is_exchange, module.walk())):
        return module
    world = _mpi().COMM_WORLD
    note = f"Rank {world.rank} of {world.size} MPI ranks. Each of the others runs the program that it traced itself."
    ranks = Ranks(world.size, world.rank, communicator_name(module.signature))
    # Only the main function has the communicator.
    return replace(inline_reaching(module, is_exchange), ranks=ranks, notes=(*module.notes, note))


def _mpi() -> Any:
    """Tracing mpi4jax has loaded it."""
    return sys.modules["mpi4py.MPI"]


def _members(step: Step, comm: Any) -> tuple[int, ...]:
    """The ranks of the whole job that make up a communicator, in its order."""
    mpi, comm = _mpi(), comm.wrapped
    if is_in_map(step):
        raise CannotTranslateError("mpi4jax inside a pmap or a shard_map")
    if comm.Is_inter():
        raise CannotTranslateError("mpi4jax on an intercommunicator")
    own, world = comm.Get_group(), mpi.COMM_WORLD.Get_group()
    members = tuple(mpi.Group.Translate_ranks(own, range(comm.size), world))
    own.Free()
    world.Free()
    if mpi.UNDEFINED in members:
        raise CannotTranslateError("mpi4jax on a communicator that reaches beyond MPI.COMM_WORLD")
    return members


def _among(step: Step, comm: Any, root: int | None = None) -> a.Exchange:
    members = _members(step, comm)
    if root is not None and root not in range(len(members)):
        raise CannotTranslateError(f"{step.eqn.primitive.name} with the root {root}, among {len(members)} ranks")
    is_world = members == tuple(range(_mpi().COMM_WORLD.size))
    return a.Exchange(None if is_world else (members,), root=None if root is None else int(root))


def _moving(name: str) -> Rule:
    def rule(step: Step, comm: Any, root: int | None = None) -> Results:
        return exchange(step.builder, name, step.inputs[0], step.type.shape, _among(step, comm, root))

    return rule


def _combining(name: str) -> Rule:
    def rule(step: Step, op: Any, comm: Any, root: int | None = None, transpose: bool = False) -> Results:
        b, (x,) = step.builder, step.inputs
        if transpose:
            return x
        known = next((key for key in _COMBINES if op.wrapped == getattr(_mpi(), key)), None)
        if known is None:
            raise CannotTranslateError(f"{step.eqn.primitive.name} with an op other than {', '.join(_COMBINES)}")
        attrs = replace(_among(step, comm, root), combine=_COMBINES[known])
        x = b.convert(x, BOOL) if known in _LOGICAL else x
        return b.convert(exchange(b, name, x, step.type.shape, attrs), step.type.dtype)

    return rule


def _bcast(step: Step, root: int, comm: Any) -> Results:
    b, (x,) = step.builder, step.inputs
    received = exchange(b, "mpi_bcast", x, x.shape, _among(step, comm, root))
    return received if received.type == step.type else b.full(step.type, 0)


def _peer(step: Step, comm: Any, rank: int, status: Any = None) -> Value:
    mpi, members = _mpi(), _members(step, comm)
    if status is not None:
        raise CannotTranslateError("mpi4jax with a status, which is filled in outside of the function")
    # On one communicator, messages that were meant for two could be mistaken for each other.
    if step.translator.memo.setdefault(_MESSAGE_COMMUNICATOR, comm.wrapped) != comm.wrapped:
        raise CannotTranslateError("mpi4jax's send and recv on more than one communicator")
    if rank == mpi.ANY_SOURCE and len(members) < mpi.COMM_WORLD.size:
        raise CannotTranslateError("mpi4jax's recv from any source on a part of the ranks")
    known = {**dict(enumerate(members)), mpi.PROC_NULL: a.NO_RANK, mpi.ANY_SOURCE: a.ANY_RANK}
    if rank not in known:
        raise CannotTranslateError(f"{step.eqn.primitive.name} with the rank {rank}, among {len(members)} ranks")
    return Constant(known[rank], I32)


def _wanted(tag: int) -> int | None:
    return None if tag == _mpi().ANY_TAG else int(tag)


def _sent(step: Step) -> Value:
    return recast(step.builder, step.inputs[0], wire_dtype(step.inputs[0].dtype))


def _received(step: Step, name: str, inputs: list[Value], attrs: a.Exchange) -> Value:
    wire = step.builder.op(name, inputs, Type(step.type.shape, wire_dtype(step.type.dtype)), attrs)
    return recast(step.builder, wire, step.type.dtype)


def _send(step: Step, dest: int, tag: int, comm: Any) -> Results:
    return step.emit("mpi_send", a.Exchange(send_tag=int(tag)), [_sent(step), _peer(step, comm, dest)])


def _recv(step: Step, source: int, tag: int, comm: Any, status: Any) -> Results:
    return _received(step, "mpi_recv", [_peer(step, comm, source, status)], a.Exchange(receive_tag=_wanted(tag)))


def _sendrecv(
    step: Step, source: int, dest: int, sendtag: int, recvtag: int, comm: Any, status: Any, _must_transpose: bool
) -> Results:
    if _must_transpose:
        raise CannotTranslateError("the forward derivative of sendrecv, which mpi4jax cannot run either")
    inputs = [_sent(step), _peer(step, comm, dest), _peer(step, comm, source, status)]
    return _received(step, "mpi_sendrecv", inputs, a.Exchange(send_tag=int(sendtag), receive_tag=_wanted(recvtag)))


RULES: dict[str, Rule] = {
    **{f"{name}_mpi": _combining(f"mpi_{name}") for name in ("allreduce", "reduce", "scan")},
    **{f"{name}_mpi": _moving(f"mpi_{name}") for name in ("allgather", "alltoall", "gather", "scatter")},
    "bcast_mpi": _bcast,
    "barrier_mpi": lambda step, comm: step.emit("mpi_barrier", _among(step, comm)),
    "send_mpi": _send,
    "recv_mpi": _recv,
    "sendrecv_mpi": _sendrecv,
}
