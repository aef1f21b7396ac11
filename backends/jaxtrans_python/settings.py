"""Decorators that keep emitted code right under any settings of JAX. A function gets only those that it needs."""

from collections.abc import Callable
from typing import Any

from jaxtrans.ir import OPS, Function, Module, Op


def _promotes_rank(op: Op[Any]) -> bool:
    is_elementwise = OPS[op.name].elementwise or op.name == "library"
    return is_elementwise and len({len(value.shape) for value in op.inputs if value.shape}) > 1


def _draws_bits(op: Op[Any]) -> bool:
    return op.name == "library" and op.attrs.path.startswith("jax.random.") and op.attrs.path != "jax.random.key"


_NEEDED_BY: dict[str, Callable[[Op[Any]], bool]] = {
    '@jax.numpy_rank_promotion("allow")': _promotes_rank,
    "@jax.threefry_partitionable(True)": _draws_bits,
}


def has_64_bit_interface(module: Module) -> bool:
    """If so, its caller needs JAX's x64 mode too."""
    body = module.main.body
    return any(value.dtype.needs_x64 for value in (*body.params, *body.results))


def decorators(module: Module, function: Function) -> list[str]:
    """For `function` and all that it calls."""
    reached, ops = {function}, list(function.body.walk())
    for op in ops:
        if op.name == "call" and module.callee(op) not in reached:
            reached.add(module.callee(op))
            ops += module.callee(op).body.walk()
    needed = [decorator for decorator, is_needed in _NEEDED_BY.items() if any(map(is_needed, ops))]
    if not has_64_bit_interface(module) and any(x.dtype.needs_x64 for op in ops for x in (*op.inputs, *op.outputs)):
        needed.append("@jax.enable_x64(True)")
    return needed
