"""`find_nan`: searches for a fault, tries the stabilized program on it, and advises."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from jaxtrans.errors import TranspileError
from jaxtrans.frontend.tracing import trace
from jaxtrans.frontend.translate import translate
from jaxtrans.interpreter.evaluate import evaluate
from jaxtrans.interpreter.semantics import as_array
from jaxtrans.ir import Module, rewrite
from jaxtrans.nans.advice import advice
from jaxtrans.nans.finding import Finding
from jaxtrans.nans.search import Search, is_finite, on_host
from jaxtrans.passes.stabilize import Rewrite, stabilize
from jaxtrans.progress import stage
from jaxtrans.simplify.simplifier import MaskKeeper
from jaxtrans.spmd.shards import split_shards

_GROWING = frozenset("exp exp2 expm1 cosh sinh add sub mul square convert dot conv reduce_sum reduce_prod".split())


def find_nan(
    f: Any,
    /,
    *args: Any,
    kwargs: Mapping[str, Any] | None = None,
    static_argnums: int | Iterable[int] = (),
    static_argnames: str | Iterable[str] = (),
) -> Finding | None:
    """The first op whose NaN or inf reaches the result of `f(*args, **kwargs)`, or None if the result is finite.

    One that a `where`, an index, a maximum or an untaken branch discards does not count. The arguments are as for
    `transpile`, but must be values. `print` the finding for a report, with advice.
    """
    traced = trace(f, args, kwargs, static_argnums, static_argnames)
    labels = traced.arguments.labels
    if missing := [label for label, example in zip(labels, traced.examples) if example is None]:
        raise TranspileError(f"finding a NaN takes values, but only a type was given for {missing[0]}")
    with traced.settings.applied(), np.errstate(all="ignore"), stage("Looking for NaN and inf"):
        module = _runnable(translate(traced.jaxpr, traced.name, traced.signature))
        arrays = [on_host(as_array(x, param.dtype)) for param, x in zip(module.main.body.params, traced.examples)]
        search = Search(module, arrays)
        if (finding := search.run(labels)) is None:
            return None
        stable, rewrites = stabilize(translate(traced.jaxpr, traced.name, traced.signature, builder=MaskKeeper))
        mends = bool(rewrites) and all(is_finite(on_host(y)) for y in evaluate(_runnable(stable), *arrays))
    on_the_way = [each for each in rewrites if mends and each.span in search.spoiled_spans]
    at_fault = [each for each in on_the_way if each.span and replace(each.span, backward=False) in search.origins]
    cures = at_fault or on_the_way
    # A backward pass comes to the root of the trouble last.
    cure = next((each for each in reversed(cures) if each.span and each.span.backward), cures[0] if cures else None)
    kind = _kind(finding, cures)
    return replace(
        finding,
        results=tuple(traced.result.labels[position] for position in search.spoiled_results),
        kind=kind,
        stabilize_mends=mends,
        advice=advice(kind, cure.span, cure.mask) if cure and kind == "masked" else advice(kind, search.span),
    )


def _runnable(module: Module) -> Module:
    module = split_shards(module)
    if module.ranks:
        raise TranspileError("finding a NaN runs one process, so it cannot follow mpi4jax's calls")
    # A failed check would end the search, and a print could run twice.
    return rewrite(module, lambda _, op: () if op.name in ("check", "print") else None)


def _kind(finding: Finding, cures: Sequence[Rewrite]) -> str:
    kinds = {cure.kind for cure in cures} - {"cancellation"}
    if kinds == {"mask"}:
        return "masked"
    operands = [text.lstrip("-") for text in finding.operands]
    if finding.op in ("argument", "constant") or {"nan", "inf"}.intersection(operands):
        return "input"
    has_zero = "0.0" in operands
    if (
        "exponential" in kinds
        or finding.op in _GROWING
        or (finding.op.endswith("pow") and finding.value != "nan" and not has_zero)
    ):
        return "overflow"
    return "domain" if finding.value == "nan" and not has_zero else "singular"
