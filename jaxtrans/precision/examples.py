"""Prepares a program and its example arguments for being run here."""

from typing import Any

from jaxtrans.errors import TranspileError
from jaxtrans.frontend.tracing import Trace
from jaxtrans.interpreter.semantics import as_array
from jaxtrans.interpreter.stepping import on_host
from jaxtrans.ir import Module, rewrite
from jaxtrans.simplify.inline import inline_calls
from jaxtrans.spmd.shards import split_shards


def example_arrays(trace: Trace, module: Module, purpose: str) -> list[Any]:
    """`purpose` is the subject of the error for an example without a value."""
    if missing := [label for label, example in zip(trace.arguments.labels, trace.examples) if example is None]:
        raise TranspileError(f"{purpose} takes values, but only a type was given for {missing[0]}")
    return [on_host(as_array(x, param.dtype)) for param, x in zip(module.main.body.params, trace.examples)]


def runnable(module: Module) -> Module:
    """`module` on one device, with its calls inlined, and without prints and checks."""
    if module.ranks:
        raise TranspileError("this takes running the function in one process, so it cannot follow mpi4jax's calls")
    module = inline_calls(split_shards(module), lambda _: True)
    return rewrite(module, lambda _, op: () if op.name in ("check", "print") else None)
