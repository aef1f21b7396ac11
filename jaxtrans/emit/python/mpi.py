"""Calls of mpi4py, through the helpers that both Python targets share."""

from typing import Any

from jaxtrans.emit.python.expressions import Expr, call
from jaxtrans.emit.python.printer import Printer, Rule, indented
from jaxtrans.ir import Op
from jaxtrans.ir import attrs as a
from jaxtrans.ir.ops import MPI_OPS
from jaxtrans.ir.ranks import Ranks
from jaxtrans.ir.roles import role_name

__all__ = ["helper_call", "in_order", "rules"]

_OPS = {"prod": "PROD", "max": "MAX", "min": "MIN", "and": "BAND", "or": "BOR", "xor": "BXOR"}

ON_IMPORT = "if MPI.COMM_WORLD.size > 1:\n    sys.excepthook = _end_job\n\n"


def communicator(p: Printer) -> str:
    """A derivative rule, which JAX calls, cannot be given the main function's."""
    ranks = p.file.module.ranks
    return ranks.parameter if ranks and p.function is p.file.module.main else "MPI.COMM_WORLD"


def helper_call(p: Printer, op: Op[a.Exchange]) -> tuple[str, list[str], dict[str, Any]]:
    """The helper for `op`, the arguments that come before its inputs, and the keywords."""
    attrs, helper = op.attrs, op.name.replace("mpi", "", 1)
    keywords: dict[str, Any] = {"op": f"MPI.{_OPS[attrs.combine]}" if attrs.combine in _OPS else None}
    if op.name in ("mpi_recv", "mpi_sendrecv"):
        keywords |= {"shape": p.shape(op.output.shape), "dtype": p.dtype(op.output.dtype)}
    keywords |= {"root": attrs.root, "send_tag": attrs.send_tag, "receive_tag": attrs.receive_tag}
    if attrs.groups is None:
        return helper, [communicator(p)], keywords
    return "_in_group", [helper, communicator(p), repr(list(map(list, attrs.groups)))], keywords


def in_order(p: Printer, op: Op[Any], exchange: Expr) -> None:
    """Gives a call its own statement, since every rank has to make its calls in one order."""
    is_used = any(p.uses[output] for output in op.outputs)
    p.write(f"{p.name(op.output, role_name(op))} = {exchange}" if is_used else exchange.text)


def rules(exchange: Rule) -> dict[str, Rule]:
    """The rules for all of MPI's ops."""
    return {**dict.fromkeys(MPI_OPS, exchange), "mpi_rank": lambda p, op: Expr(f"{communicator(p)}.rank", is_weak=True)}


def guarded(ranks: Ranks, statements: list[str]) -> list[str]:
    """The main function's statements, which run on the right ranks only, and leave none waiting if they fail."""
    comm = ranks.parameter
    wrong = f"{comm}.size != {ranks.size}" + ("" if ranks.rank is None else f" or {comm}.rank != {ranks.rank}")
    message = f'f"{ranks.requirement}; this is rank {{{comm}.rank}} of {{{comm}.size}}"'
    check = indented(f"if {wrong}:", [f"raise {call('RuntimeError', message)}"])
    if ranks.size == 1:
        return [check, *statements]
    return [check, indented("try:", statements), indented("except Exception:", ["_end_job(*sys.exc_info())"])]
