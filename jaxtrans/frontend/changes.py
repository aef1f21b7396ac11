"""Finds what a function changes in its arguments without returning it. A program cannot carry such a change out."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Any

import jax
from jax.extend.core import Literal
from jax.interpreters.partial_eval import dce_jaxpr

from jaxtrans.frontend import version
from jaxtrans.frontend.arguments import Arguments
from jaxtrans.frontend.pytrees import describe, holds_tracer, is_from

# Flax's transformations hand unchanged state back through these.
_CALLS = ("jit", "remat2", "shard_map", "closed_call", "custom_jvp_call", "custom_vjp_call")
_MOVES = "reshape squeeze broadcast_in_dim transpose copy pvary sharding_constraint device_put stop_gradient".split()
_MOST_LISTED = 3


@dataclass(frozen=True)
class LostChanges:
    """Parts of the arguments, as the user would write them."""

    labels: tuple[str, ...] = ()
    affect_results: bool = False
    """Whether the original, jitted or not, keeps one of these changes and reads it in its next call."""

    def message(self, name: str) -> str:
        more = f" and {len(self.labels) - _MOST_LISTED} more" if len(self.labels) > _MOST_LISTED else ""
        return (
            f"{name} changes {', '.join(self.labels[:_MOST_LISTED])}{more} in place, but a program never changes its "
            "arguments. Return what it changes, as in `return loss, model, optimizer`, and pass that to the next call"
        )


def call_with_changes(
    function: Callable[..., Any], arguments: Arguments, arrays: Sequence[Any]
) -> tuple[Any, dict[str, Any]]:
    """The function's result, and by label each array that it put into an argument; None for any other change."""
    args, kwargs = arguments.unflatten(arrays)
    values = [*args, *kwargs.values()]
    result = function(*args, **kwargs)
    before = dict(zip(arguments.labels, arrays))
    changes: dict[str, Any] = {}
    for place, layout, value in zip(arguments.places, arguments.layouts, values):
        changes |= {label: None for label, static in layout.statics.values() if holds_tracer(static)}
        if layout.is_static or _holds(result, value):
            continue
        after, leaves = describe(value, place.name, scalars=arguments.scalars)
        new = {label: leaf for label, leaf in zip(after.labels, leaves) if leaf is not before.get(label)}
        changes |= new or ({place.name: None} if after.treedef != layout.treedef else {})
    return result, changes


def lost_changes(function: Callable[..., Any], arguments: Arguments, types: Sequence[Any]) -> LostChanges:
    """Traces the function again. `nnx.jit` replaces every array of a model, so only the jaxpr tells which are new."""
    changes: dict[str, Any] = {}

    def with_changes(*arrays: Any) -> list[Any]:
        result, found = call_with_changes(function, arguments, arrays)
        changes.update(found)
        return [*(x for x in found.values() if x is not None), *describe(result, "", scalars=arguments.scalars)[1]]

    jaxpr = version.opened(jax.make_jaxpr(with_changes)(*types))
    written = [label for label, leaf in changes.items() if leaf is not None]
    origins, positions = _origins(jaxpr, {}), {label: position for position, label in enumerate(arguments.labels)}
    returned = set(origins[len(written) :])
    kept = {label for label, origin in zip(written, origins) if origin in returned or origin == positions.get(label)}
    lost = tuple(label for label in changes if label not in kept)
    _, are_read = dce_jaxpr(jaxpr, [place >= len(written) for place in range(len(origins))])
    stateful = tuple(_variables(arguments))
    matter = [label for label in lost if label in positions and are_read[positions[label]] and label in stateful]
    return LostChanges(tuple(dict.fromkeys([*matter, *lost])), bool(matter))


def _holds(tree: Any, part: Any) -> bool:
    return any(node is part for node in jax.tree.leaves(tree, is_leaf=lambda node: node is part))


def _variables(arguments: Arguments) -> list[str]:
    """The arrays in arguments that hold NNX objects. `jax.jit` drops changes to any other container too."""

    def has_nnx(treedef: Any) -> bool:
        node = treedef.node_data()
        return node is not None and (is_from("flax.nnx", node[0]) or any(map(has_nnx, treedef.children())))

    return [label for layout in arguments.layouts if has_nnx(layout.treedef) for label in layout.labels]


def _origins(jaxpr: Any, memo: dict[int, list[Hashable]]) -> list[Hashable]:
    """For each output, the position of the input that it is, or else a token that it shares with its copies."""
    if id(jaxpr) not in memo:
        known: dict[Any, Hashable] = {variable: position for position, variable in enumerate(jaxpr.invars)}

        def read(atom: Any) -> Hashable:
            return object() if isinstance(atom, Literal) else known.get(atom, atom)

        for eqn in jaxpr.eqns:
            if eqn.primitive.name in _CALLS:
                inner = _origins(version.opened(eqn.params.get("jaxpr") or eqn.params["call_jaxpr"]), memo)
                outer = (read(eqn.invars[x]) if isinstance(x, int) else (id(eqn), x) for x in inner)
                known.update(zip(eqn.outvars, outer))
            elif eqn.primitive.name in _MOVES and eqn.invars[0].aval.size == eqn.outvars[0].aval.size:
                known.update(zip(eqn.outvars, map(read, eqn.invars)))
        memo[id(jaxpr)] = list(map(read, jaxpr.outvars))
    return memo[id(jaxpr)]
