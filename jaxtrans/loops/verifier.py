"""Checks what every pass must keep true: scopes, types, bounds, and that independent iterations are so."""

from dataclasses import dataclass, replace

from jaxtrans.loops import nodes as n
from jaxtrans.loops.indices import at_most, variables_of
from jaxtrans.loops.printer import show
from jaxtrans.loops.traverse import OUTSIDE, Resource, accumulations, bodies, operands, parts, reads, walk, writes


@dataclass
class _Scope:
    visible: set[Resource]
    writable: set[Resource]
    shared: frozenset[Resource] = frozenset()
    """What was defined outside the innermost independent loop."""


def verify(procedure: n.Procedure, has_scopes: bool = True) -> None:
    """Raises an `AssertionError` that shows the first faulty statement. Without `has_scopes`, buffers need none."""
    unscoped = [s.buffer for s in walk(procedure.body) if isinstance(s, n.Allocate) and not has_scopes]
    writable: set[Resource] = {*procedure.outputs, *unscoped, OUTSIDE}
    defined: set[Resource] = {*procedure.inputs, *procedure.outputs}

    def check(block: n.Block, outer: _Scope) -> None:
        scope = _Scope(set(outer.visible), set(outer.writable), outer.shared)
        for s in block:
            if isinstance(s, n.While):
                check((*s.prelude, n.If(s.condition, ()), *s.body), scope)
                continue
            new = writes(s) if isinstance(s, n.Let | n.Declare | n.For | n.Allocate) else []
            is_twice = not defined.isdisjoint(new) and (has_scopes or not isinstance(s, n.Allocate))
            # Each piece of a loop that was split has the same extents.
            is_twice &= not any(isinstance(x, n.Extent) for x in new)
            if fault := "it defines a name again" if is_twice else _fault(s, scope, procedure):
                raise AssertionError(f"{fault}:\n{show(replace(procedure, body=(s,)))}in\n{show(procedure)}")
            defined.update(new)
            if isinstance(s, n.For):
                private = {x.buffer for x in walk(s.body) if isinstance(x, n.Allocate)}
                shared = frozenset(scope.visible - private) if s.independent else scope.shared
                check(s.body, _Scope({*scope.visible, s.counter}, scope.writable, shared))
                continue
            scope.visible.update(new)
            scope.writable.update(() if isinstance(s, n.Let) else new)
            for body in bodies(s):
                check(body, scope)

    replaced = {procedure.inputs[given] for given in procedure.updates.values()}
    check(procedure.body, _Scope(defined - replaced | writable, writable))


def _fault(s: n.Statement, scope: _Scope, procedure: n.Procedure) -> str | None:
    if any(x not in scope.visible and not getattr(x, "is_global", False) for x in reads(s)):
        return "it reads what is not in scope"
    if not isinstance(s, n.Let | n.Declare | n.For | n.Allocate) and not scope.writable.issuperset(writes(s)):
        return "it writes what is fixed, or not in scope"
    elements = [part for part in parts(operands(s)) if isinstance(part, n.Load) or isinstance(s, n.Store)]
    for part in (part for part in elements if isinstance(part, n.Load | n.Pointer) and part.buffer.size != 0):
        if at_most(part.offset, -1) or at_most(part.buffer.size, part.offset):
            return "it is out of bounds"
    match s:
        case n.Let(x, y) | n.Declare(x, y) | n.Assign(x, y) | n.Accumulate(x, y) | n.Store(x, _, y) if (
            x.dtype is not y.dtype
        ):
            return "the types differ"
        case n.Copy(target, source) | n.Swap(target, source) if (target.dtype, target.size) != (
            source.dtype,
            source.size,
        ):
            return "the buffers differ in type or size"
        case n.Assign(variable) if variable in scope.shared:
            return "independent iterations assign to one variable"
        case n.Store(buffer, offset) if buffer in scope.shared and scope.shared.issuperset(variables_of(offset)):
            return "independent iterations write one element"
        case n.For(simd=True, independent=False):
            return "a loop that runs in order cannot run in vector lanes"
        case n.For() if s.threads is not None and accumulations(s):
            return "threads accumulate in one variable"
        case n.Allocate(buffer, offset, within) if offset is not None:
            room = within.bytes if within else procedure.workspace_bytes
            return "it does not fit" if at_most(room + 1, offset + buffer.bytes) else None
    return None
