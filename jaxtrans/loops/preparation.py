"""Takes the work that no argument reaches out of the call, so that it is done once for each checkpoint.

y = (x - mean) * (scale * rsqrt(variance))      ->      once: factor = scale * rsqrt(variance)
z = packed_dot(y, w, pack(w))                           once: w_packed = pack(w)
                                                        y = (x - mean) * factor; z = packed_dot(y, w, w_packed)
"""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from jaxtrans.ir import OPS, Builder, Constant, Function, Module, Op, Region, Signature, Value, Weight
from jaxtrans.ir.control import is_control_flow
from jaxtrans.ir.dims import fixed
from jaxtrans.ir.nodes import Derived, Preparation
from jaxtrans.ir.ops import VIEWS
from jaxtrans.ir.roles import role_name
from jaxtrans.simplify.dead_code import remove_dead_code
from jaxtrans.simplify.inline import inline_calls

# An array is kept if it is this small, or at most so many times the size of the largest weight that it comes from.
_SMALL_BYTES, _MOST_GROWTH = 1 << 16, 4


def _bytes(x: Value) -> int:
    return fixed(x.type.size) * x.dtype.numpy.itemsize


class Origins:
    """Which values follow from weights and constants alone. It is shown each op in turn."""

    def __init__(self) -> None:
        self._largest: dict[Value, int] = {}

    def largest_weight(self, x: Value) -> int | None:
        """In bytes, of those that `x` follows from. None if an argument reaches it."""
        return _bytes(x) if isinstance(x, Weight) else 0 if isinstance(x, Constant) else self._largest.get(x)

    def is_fixed(self, x: Value) -> bool:
        return self.largest_weight(x) is not None

    def has_weights(self, x: Value) -> bool:
        """Whether it is fixed, and follows from a weight."""
        return bool(self.largest_weight(x))

    def add(self, op: Op[Any]) -> None:
        sources = list(map(self.largest_weight, op.uses))
        if None not in sources and all(map(_can_run_early, (op, *(x for region in op.regions for x in region.walk())))):
            self._largest.update(dict.fromkeys(op.outputs, max(filter(None, sources), default=0)))


def _can_run_early(op: Op[Any]) -> bool:
    is_plain = not OPS[op.name].has_effect and op.name not in ("call", "dimension", "unsupported")
    return is_plain and all(x.type.is_static and x.dtype.kind not in ("key", "float0") for x in op.inputs + op.outputs)


def in_order(region: Region) -> Iterator[Op[Any]]:
    """Each op after those of its loops and branches. Other regions hold scalar functions, which stay as they are."""
    for op in region.ops:
        for inner in op.regions if is_control_flow(op) else ():
            yield from in_order(inner)
        yield op


def bodies_of(module: Module) -> list[Region]:
    return [function.body for function in (*module.functions.values(), module.main)]


def _origins_in(module: Module) -> Origins:
    origins = Origins()
    for op in (op for body in bodies_of(module) for op in in_order(body)):
        origins.add(op)
    return origins


def with_weights_in_sight(module: Module) -> Module:
    """Inlines the functions that get weights and have products, so that each product sees which weight it has."""
    while True:
        origins, with_products = _origins_in(module), set[Function]()
        for function in module.functions.values():
            callees = {module.callee(op) for op in function.body.walk() if op.name == "call"}
            if callees & with_products or any(op.name in ("dot", "conv") for op in function.body.walk()):
                with_products.add(function)
        calls = [op for op in module.walk() if op.name == "call" and any(map(origins.has_weights, op.inputs))]
        inlined = inline_calls(module, with_products.intersection(map(module.callee, calls)).__contains__)
        if inlined is module:
            return module
        module = inlined


def with_preparation(module: Module) -> Module:
    """`module` with `Derived` arrays in the place of what follows from its weights, and with its `preparation`."""
    search = _Search(module)
    if not search.found:
        return module
    stand_ins = {x: _stand_in(x, search.makers[x], number) for number, x in enumerate(search.found)}
    packs = [search.makers[x] for x in stand_ins if search.makers[x].name == "pack"]
    computed = [x for x in stand_ins if search.makers[x].name != "pack"]
    ops = tuple(op for op in dict.fromkeys(search.makers.values()) if op.name != "pack")
    body = Builder().copy(Region((), ops, tuple(computed)))
    derivation = remove_dead_code(Module(Function("derive", body), Signature((), tuple(range(len(computed))))))
    rest = remove_dead_code(module.with_bodies(lambda body: substituted(body, stand_ins)))
    packing = tuple(
        replace(op, inputs=(stand_ins.get(op.inputs[0], op.inputs[0]),), outputs=(stand_ins[op.output],))
        for op in packs
    )
    unpacked = {x for op in packing for x in op.inputs} - _read_as_they_are(rest)
    return replace(
        rest,
        preparation=Preparation(derivation, tuple(map(stand_ins.__getitem__, computed)), packing, frozenset(unpacked)),
    )


class _Search:
    """Finds the fixed values that the rest of a module needs, and that are worth their memory."""

    def __init__(self, module: Module) -> None:
        self._origins = _origins_in(module)
        ops = [op for body in bodies_of(module) for op in in_order(body)]
        self.makers = {y: op for op in ops for y in op.outputs if self._origins.is_fixed(y)}
        self.found: dict[Value, None] = {}
        self._seen: set[Value] = set()
        for op in (op for op in ops if self.makers.keys().isdisjoint(op.outputs)):
            self._need([*op.inputs, *(y for region in op.regions if is_control_flow(op) for y in region.results)])
        self._need(y for body in bodies_of(module) for y in body.results)

    def _need(self, values: Iterable[Value]) -> None:
        pending = list(values)
        for x in pending:
            if x in self._seen or x not in self.makers or not self._origins.has_weights(x):
                continue
            self._seen.add(x)
            op = self.makers[x]
            if op.name == "pack":
                self._keep(*op.inputs)
                self.found[x] = None
            elif self._is_worth_keeping(x, op):
                self.found[x] = None
            else:
                pending += op.inputs

    def _keep(self, x: Value) -> None:
        if x in self.makers:
            self.found[x] = None

    def _is_worth_keeping(self, x: Value, op: Op[Any]) -> bool:
        is_widening = op.name == "convert" and _bytes(x) > _bytes(op.inputs[0])
        is_free = op.name in VIEWS or op.name == "stop_gradient" or is_widening
        return not is_free and _bytes(x) <= max(_SMALL_BYTES, _MOST_GROWTH * (self._origins.largest_weight(x) or 0))


def _stand_in(x: Value, maker: Op[Any], number: int) -> Derived:
    nothing = np.broadcast_to(np.zeros((), x.dtype.numpy), tuple(map(fixed, x.shape)))
    return Derived(nothing, (number,), x.name or role_name(maker))


def substituted(region: Region, stand_ins: Mapping[Value, Value]) -> Region:
    """With the stand-ins wherever the values are used, except in scalar functions."""

    def changed(op: Op[Any]) -> Op[Any]:
        regions = tuple(substituted(inner, stand_ins) for inner in op.regions) if is_control_flow(op) else op.regions
        return replace(op, inputs=tuple(stand_ins.get(x, x) for x in op.inputs), regions=regions)

    return Region(region.params, tuple(map(changed, region.ops)), tuple(stand_ins.get(y, y) for y in region.results))


def _read_as_they_are(module: Module) -> set[Value]:
    """All that ops read, but for the matrix that a `packed_dot` reads only if it has not been packed."""
    regions = [*bodies_of(module), *(region for op in module.walk() for region in op.regions)]
    read = {y for region in regions for y in region.results}
    return read.union(
        *((op.inputs[0], *op.inputs[2:]) if op.name == "packed_dot" else op.inputs for op in module.walk())
    )
