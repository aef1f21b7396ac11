"""Checks that a module is well formed, so that a faulty pass fails at once and by name."""

from collections.abc import Iterable
from typing import Any

from jaxtrans.errors import TranspileError
from jaxtrans.ir.meaning.type_rules import maps, types_of
from jaxtrans.ir.nodes import Global, Module, Op, Region, Value
from jaxtrans.ir.ops import OPS
from jaxtrans.ir.signature import leaf_paths


def verify(module: Module) -> None:
    """Raises `TranspileError` unless each value is defined once, before its uses, and each op's types fit."""
    for function in (*module.functions.values(), module.main):
        _verify_region(module, function.body, set(), set())
        if function.derivative and not set(function.derivative.functions) <= module.functions.keys():
            raise TranspileError(f"invalid IR: the derivative rule of {function.name} is missing")
    body, signature = module.main.body, module.signature
    for tree, values in ((signature.arguments, body.params), (signature.result, body.results)):
        if sorted(position for position, _ in leaf_paths(tree)) != list(range(len(values))):
            raise TranspileError("invalid IR: the signature does not fit the main function")


def _verify_region(module: Module, region: Region, visible: set[Value], defined: set[Value]) -> None:
    own: list[Value] = []

    def define(values: Iterable[Value]) -> None:
        for value in values:
            if value in defined:
                raise TranspileError(f"invalid IR: {value} is defined twice")
            defined.add(value)
            visible.add(value)
            own.append(value)

    def use(values: Iterable[Value], user: str) -> None:
        for value in values:
            if value not in visible and not isinstance(value, Global):
                raise TranspileError(f"invalid IR: {user} uses {value}, which is not defined there")

    define(region.params)
    for op in region.ops:
        use(op.inputs, op.name)
        for inner in op.regions:
            _verify_region(module, inner, visible, defined)
        if problem := _problem(module, op):
            place = f" from {op.span}" if op.span else ""
            raise TranspileError(
                f"invalid IR: {op.name}{types_of(op.inputs)} -> {types_of(op.outputs)}{place} {problem}"
            )
        define(op.outputs)
    use(region.results, "a result")
    visible.difference_update(own)


def _problem(module: Module, op: Op[Any]) -> str | None:
    kind = OPS.get(op.name)
    if kind is None:
        return "is not an op"
    if not isinstance(op.attrs, kind.attrs or type(None)):
        return f"needs attributes of class {kind.attrs and kind.attrs.__name__}"
    if kind.arity not in (None, len(op.inputs)):
        return f"needs {kind.arity} inputs"
    try:
        if op.name == "call":
            fits = maps(module.callee(op).body, types_of(op.inputs), types_of(op.outputs))
        else:
            fits = kind.type_rule(op)
    except (ValueError, LookupError):
        fits = False
    return None if fits else "has types that do not fit"
