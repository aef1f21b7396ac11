"""Runs the IR with JAX, op by op. It can be traced, and shares nothing with the backends."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import fields, is_dataclass, replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxtrans.errors import TranspileError, UnsupportedError
from jaxtrans.interpreter.semantics import RULES, Node, as_array
from jaxtrans.ir import Global, Module, Op, Region, Value, dims, sizes
from jaxtrans.ir import attrs as a
from jaxtrans.spmd.shards import split_shards

_DIM_FUNCTIONS: dict[str, Callable[[Any, Any], Any]] = {
    "floordiv": lambda left, right: left // right,
    "mod": lambda left, right: left % right,
    "max": jax.core.max_dim,
    "min": jax.core.min_dim,
}


def evaluate(module: Module, *flat_args: Any) -> list[Any]:
    """The flat results of the module's main function. Derivative rules play no part."""
    module = split_shards(module)
    return evaluate_region(module, module.main.body, flat_args, {})


def evaluate_region(module: Module, region: Region, args: Sequence[Any], captured: Mapping[Value, Any]) -> list[Any]:
    """The results of `region`; `captured` holds the outer values that it uses."""
    evaluator = Evaluator(module, [*zip(region.params, args, strict=True), *captured.items()])
    arrays = [as_array(arg, param.dtype) for param, arg in zip(region.params, args)]
    results = evaluator.region(region, arrays, captured)
    return [as_array(result, value.dtype) for value, result in zip(region.results, results)]


class Evaluator:
    """Runs ops with the symbolic dimensions that the `given` arrays have."""

    def __init__(self, module: Module, given: Iterable[tuple[Value, Any]]) -> None:
        self.module = module
        self._sizes: dict[str, Any] = {}
        pairs = list(given)
        for rule in sizes.definitions([value.type for value, _ in pairs], partial=True):
            extent = np.shape(pairs[rule.leaf][1])[rule.axis]
            self._sizes[rule.name] = (extent - self.resolve(rule.offset)) // rule.scale

    def region(self, region: Region, args: Sequence[Any], outer: Mapping[Value, Any]) -> list[Any]:
        """The results of `region`."""
        values = {value: outer[value] for value in region.captures}
        values.update(zip(region.params, args, strict=True))
        last_users = {value: op for op in region.ops for value in op.uses}
        kept = set(region.results)
        for op in region.ops:
            values.update(zip(op.outputs, self.op(op, read(op.inputs, values), values), strict=True))
            for value in op.uses:
                if last_users[value] is op and value not in kept:
                    values.pop(value, None)
        return read(region.results, values)

    def op(self, op: Op[Any], inputs: Sequence[Any], outer: Mapping[Value, Any]) -> list[Any]:
        """The outputs of `op`; `outer` holds what its regions capture."""
        shapes = [self.resolve(output.shape) for output in op.outputs]
        if op.outputs and all(output.dtype.kind == "float0" for output in op.outputs):
            return [np.zeros(shape, jax.dtypes.float0) for shape in shapes]
        regions = [self.module.callee(op).body] if op.name == "call" else op.regions
        runners = [lambda *args, region=region: self.region(region, args, outer) for region in regions]
        node = Node(self.resolve(op.attrs), shapes, [output.dtype for output in op.outputs], runners)
        rule = _CONTROL.get(op.name) or RULES.get(op.name)
        if rule is None:
            raise UnsupportedError(f"{op.span}: {op.name} needs MPI ranks, so it cannot be run step by step")
        result = rule(node, *inputs)
        return list(result) if isinstance(result, (list, tuple)) else [result]

    def resolve(self, thing: Any) -> Any:
        """A dimension, a shape or an op's attributes, with sizes in place of symbols."""
        if isinstance(thing, dims.Symbolic):
            return dims.evaluate(thing, self._size, lambda function, *sides: _DIM_FUNCTIONS[function](*sides))
        if isinstance(thing, tuple):
            return tuple(map(self.resolve, thing))
        if is_dataclass(thing) and not isinstance(thing, type) and type(thing).__module__ == a.__name__:
            return replace(thing, **{field.name: self.resolve(getattr(thing, field.name)) for field in fields(thing)})
        return thing

    def _size(self, name: str) -> Any:
        if name not in self._sizes:
            raise TranspileError(f"the dimension {name} cannot be told from the arguments' shapes")
        return self._sizes[name]


def read(wanted: Iterable[Value], values: Mapping[Value, Any]) -> list[Any]:
    """The arrays behind constants and computed values."""
    return [value.array if isinstance(value, Global) else values[value] for value in wanted]


def _cond(node: Node, index: Any) -> Any:
    last = len(node.regions) - 1
    return lax.switch(jnp.minimum(jnp.asarray(index) + 0, last), node.regions)


def _while(node: Node, *carries: Any) -> Any:
    test, body = node.regions
    return lax.while_loop(lambda state: test(*state)[0], lambda state: body(*state), list(carries))


def _for(node: Node, start: Any, stop: Any, *carries: Any) -> Any:
    def step(counter: Any, state: list[Any]) -> list[Any]:
        counter = lax.convert_element_type(counter, start.dtype)
        return node.regions[0](stop - 1 - (counter - start) if node.attrs.reverse else counter, *state)

    return lax.fori_loop(start, stop, step, list(carries))


def _scan(node: Node, *inputs: Any) -> Any:
    count = node.attrs.carries

    def step(state: list[Any], rows: list[Any]) -> tuple[list[Any], list[Any]]:
        results = node.regions[0](*state, *rows)
        return results[:count], results[count:]

    carries, rows = lax.scan(step, list(inputs[:count]), list(inputs[count:]), node.attrs.length, node.attrs.reverse)
    return [*carries, *rows]


def _call(node: Node, *inputs: Any) -> list[Any]:
    return node.regions[0](*inputs)


_CONTROL: dict[str, Callable[..., Any]] = {
    "cond": _cond,
    "while": _while,
    "for": _for,
    "scan": _scan,
    "parallel_for": _scan,
    "sharding_constraint": lambda node, *inputs: inputs,
    "call": _call,
}
