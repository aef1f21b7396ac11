"""Tells whether two regions compute the same."""

import itertools
from collections.abc import Hashable, Mapping, Sequence

from jaxtrans.ir.nodes import Constant, Function, Region, Value, Weight


def fingerprint(region: Region, functions: Mapping[str, Function], numbers: dict[Value, int]) -> Hashable:
    """Equal for regions that have the same ops on the same constants. `numbers` has those of the captured values.

    A callee counts by its body if it is among `functions`, and else by its key.
    """

    def define(values: Sequence[Value]) -> Hashable:
        numbers.update(zip(values, itertools.count(len(numbers))))
        return tuple(value.type for value in values)

    def use(values: Sequence[Value]) -> Hashable:
        return tuple(map(identity, values))

    def identity(value: Value) -> Hashable:
        if isinstance(value, Constant):
            return value.type, value.array.tobytes()
        return value if isinstance(value, Weight) else numbers[value]

    parts = [define(region.params)]
    for op in region.ops:
        callee = functions.get(op.attrs.function) if op.name == "call" else None
        attrs = fingerprint(callee.body, functions, {}) if callee and not callee.derivative else repr(op.attrs)
        nested = tuple(fingerprint(inner, functions, numbers) for inner in op.regions)
        parts.append((op.name, attrs, use(op.inputs), nested, define(op.outputs)))
    return *parts, use(region.results)
