"""Computes some ops of a program in float64, and leaves the rest, and its interface, as they are.

    c = cos(x)                     c = cos(f64(x))
    d = 1 - c[::2]       ->        d = 1 - c[::2]
    y = d * w                      y = f32(d) * w

A value stays wide on its way from one chosen op to another, through ops that do not round, branches and loops.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any, TypeAlias

from numpy.typing import NDArray

from jaxtrans.ir import Constant, CustomJvp, CustomVjp, DType, Function, Module, Op, Region, Type, Value
from jaxtrans.ir import attrs as a
from jaxtrans.ir.control import as_loop, destinations, flows, is_control_flow
from jaxtrans.ir.graphs import Graph
from jaxtrans.ir.ops import depends_on_format, rounds
from jaxtrans.simplify.dead_code import remove_dead_code
from jaxtrans.simplify.inline import inline_calls
from jaxtrans.simplify.simplifier import Simplifier

Choice: TypeAlias = Callable[[Op[Any]], bool]
"""Is asked about each op that rounds."""
Literals: TypeAlias = Callable[[Op[Any], Constant], NDArray[Any]]
"""The number that the user wrote for a constant operand, before it was rounded to its dtype."""

_Node: TypeAlias = Value | Op[Any]


def as_stored(_: Op[Any], constant: Constant) -> NDArray[Any]:
    """The `Literals` of a program whose source is not known."""
    return constant.array


def widened(
    module: Module, is_chosen: Choice, literals: Literals = as_stored, *, has_wide_interface: bool = False
) -> Module:
    """`module` with the chosen ops in float64. A function with a derivative rule is one op."""
    module = inline_calls(module, lambda _: True)
    functions = dict(module.functions)
    body = _Widener(functions, literals).function_body(module.main.body, is_chosen, has_wide_interface)
    return remove_dead_code(replace(module, main=replace(module.main, body=body), functions=functions))


def can_be_widened(op: Op[Any]) -> bool:
    """Whether it is among the ops to choose from."""
    return rounds(op) and not depends_on_format(op)


def takes_literals(op: Op[Any]) -> bool:
    """A comparison does not: `x >= 0.7` is to hold for the float32 that 0.7 rounds to."""
    return rounds(op) or op.name in ("min", "max", "clamp")


def own_ops(region: Region) -> Iterator[Op[Any]]:
    """Those in branches and loops too, but not those that are part of another op, such as a `reduce`."""
    for op in region.ops:
        yield op
        for inner in op.regions if is_control_flow(op) else ():
            yield from own_ops(inner)


def _wide_nodes(body: Region, is_chosen: Choice, literals: Literals, has_wide_interface: bool) -> set[_Node]:
    """The chosen ops, and all that lies between one of them and an op that has a use for its further digits."""
    chosen: list[Op[Any]] = []
    sinks: list[_Node] = list(body.results) if has_wide_interface else []
    sources: list[_Node] = list(body.params) if has_wide_interface else []
    edges: list[tuple[_Node, _Node]] = []
    for op in own_ops(body):
        if is_control_flow(op):
            edges += flows(op)
        elif can_be_widened(op) and is_chosen(op):
            chosen.append(op)
            sinks += op.inputs
            sources += op.outputs
        elif not rounds(op) and not depends_on_format(op) and not op.regions and op.name != "call":
            edges += [(x, op) for x in op.inputs if x.dtype.is_inexact]
            edges += [(op, y) for y in op.outputs if y.dtype.is_inexact]
            if not all(y.dtype.is_inexact for y in op.outputs):
                sinks.append(op)  # A comparison must see the digits that the arithmetic beside it sees.
            if takes_literals(op) and any(
                isinstance(x, Constant) and literals(op, x) is not x.array for x in op.inputs
            ):
                sources.append(op)  # A bound such as 1 - 1e-9 brings digits of its own.
    graph = Graph(edges)
    wide = graph.reached(sources) & graph.reversed().reached(sinks)
    for op in own_ops(body):
        if loop := as_loop(op):
            wide.update(other for carry, other in loop.aliases if carry in wide)
    return wide.union(chosen, (*body.params, *body.results) if has_wide_interface else ())


class _Widener:
    def __init__(self, functions: dict[str, Function], literals: Literals) -> None:
        self._functions, self._literals = functions, literals
        self._b = Simplifier()
        self._twins: dict[Value, Value] = {}
        self._wide: set[_Node] = set()

    def function_body(self, body: Region, is_chosen: Choice, has_wide_interface: bool) -> Region:
        self._wide |= _wide_nodes(body, is_chosen, self._literals, has_wide_interface)
        return self._region(body, [y.dtype.widest if has_wide_interface else y.dtype for y in body.results])

    def _dtype(self, value: Value, decisive: _Node | None) -> DType:
        return value.dtype.widest if decisive in self._wide else value.dtype

    def _region(self, region: Region, result_dtypes: Sequence[DType]) -> Region:
        def build(*params: Value) -> list[Value]:
            self._twins.update(zip(region.params, params))
            for op in region.ops:
                self._b.span = op.span
                self._add(op)
            return list(map(self._read, region.results, result_dtypes))

        return self._b.region([Value(Type(x.shape, self._dtype(x, x)), x.name) for x in region.params], build)

    def _read(self, value: Value, dtype: DType) -> Value:
        twin = self._twins.get(value, value)
        converted = self._b.convert(twin, dtype)
        if converted.name is None and self._b.producer(converted):
            converted.name = twin.name
        return converted

    def _operand(self, op: Op[Any], value: Value) -> Value:
        dtype = self._dtype(value, op)
        if isinstance(value, Constant) and dtype is not value.dtype and takes_literals(op):
            literal = self._literals(op, value)
            if literal is not value.array:
                return Constant(literal, dtype, value.name)
        return self._read(value, dtype)

    def _add(self, op: Op[Any]) -> None:
        attrs = op.attrs
        if is_control_flow(op):
            of_inputs, of_results = destinations(op)
            inputs = [self._read(x, self._dtype(x, slot)) for x, slot in zip(op.inputs, of_inputs)]
            regions = [
                self._region(region, list(map(self._dtype, region.results, slots)))
                for region, slots in zip(op.regions, of_results)
            ]
            dtypes = [self._dtype(y, y) for y in op.outputs]
        else:
            is_wide = op in self._wide
            inputs, dtypes = [self._operand(op, x) for x in op.inputs], [self._dtype(y, op) for y in op.outputs]
            regions = [self.function_body(region, lambda _: is_wide, is_wide) for region in op.regions]
            attrs = a.Call(self._wide_function(attrs.function)) if is_wide and op.name == "call" else attrs
        types = [Type(y.shape, dtype) for y, dtype in zip(op.outputs, dtypes)]
        for old, new in zip(op.outputs, self._b.emit(op.name, inputs, types, attrs, regions)):
            self._twins[old] = new
            if new.name is None and self._b.producer(new):
                new.name = old.name

    def _wide_function(self, key: str) -> str:
        """The key of a copy that is all in float64, with its derivative rules."""
        wide_key, function = f"{key}.float64", self._functions[key]
        if wide_key not in self._functions:
            body = _Widener(self._functions, self._literals).function_body(function.body, lambda _: True, True)
            self._functions[wide_key] = wide = replace(function, body=body)
            # Only now, since a rule may call its own function.
            if isinstance(rules := function.derivative, CustomJvp | CustomVjp):
                wide_rules = type(rules)(*map(self._wide_function, rules.functions))
                self._functions[wide_key] = replace(wide, derivative=wide_rules)
        return wide_key
