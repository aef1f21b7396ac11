"""Strength reduction on the IR: ops that have a cheaper form in loops than in array code.

y = x + put(zeros, row, i)      ->      y = put(x, row, i, add)      # a row's work, in place
y = x // 8; z = x % 8           ->      y = x >> 3; z = x & 7
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from jaxtrans.ir import Builder, Constant, Module, Op, Value, dims, rewrite
from jaxtrans.ir.dims import typical
from jaxtrans.ir.moves import writes_each_place_once
from jaxtrans.ir.shapes import taken_shape
from jaxtrans.loops.machine import current_machine
from jaxtrans.simplify.dead_code import remove_dead_code

# A pattern is an op's name and patterns for its inputs, a number, or a name that stands for one value.
_Pattern = tuple[Any, ...] | int | str
_REMAINDER = ("rem", "x", "divisor")
_QUOTIENT = ("div", "x", "divisor")
_IS_INEXACT = ("ne", _REMAINDER, 0)
# As jax.numpy writes them for a positive divisor.
_FLOOR_MOD = ("where", ("and", ("lt", _REMAINDER, 0), _IS_INEXACT), ("add", _REMAINDER, "divisor"), _REMAINDER)
_FLOOR_DIV = ("where", ("and", ("ne", ("sign", "x"), 1), _IS_INEXACT), ("sub", _QUOTIENT, 1), _QUOTIENT)


def reduce_strength(module: Module) -> Module:
    """`module` with those forms."""
    if not any(op.name in ("put", "update_slice", "rem") for op in module.walk()):
        return module
    return remove_dead_code(rewrite(module, lambda b, op: _RULES[op.name](b, op) if op.name in _RULES else None))


def _matches(b: Builder, op: Op[Any] | None, pattern: tuple[Any, ...], bound: dict[str, Value]) -> bool:
    def fits(value: Value, part: _Pattern) -> bool:
        if isinstance(part, tuple):
            return _matches(b, b.producer(value), part, bound)
        if isinstance(part, int):
            return bool(_number(value) == part)
        known = bound.setdefault(part, value)
        return known is value or (_number(value) is not None and _number(value) == _number(known))

    return op is not None and op.name == pattern[0] and all(map(fits, op.inputs, pattern[1:]))


def _number(value: Value) -> Any:
    return value.array.item() if isinstance(value, Constant) and not value.shape else None


def _by_power_of_two(b: Builder, op: Op[None]) -> Sequence[Value] | None:
    for pattern in (_FLOOR_MOD, _FLOOR_DIV) if op.output.dtype.kind == "int" else ():
        bound: dict[str, Value] = {}
        divisor = _number(bound["divisor"]) if _matches(b, op, pattern, bound) else None
        if divisor and divisor > 0 and divisor.bit_count() == 1:
            if pattern is _FLOOR_MOD:
                return [b.elementwise("and", bound["x"], divisor - 1)]
            return [b.elementwise("shift_right_arithmetic", bound["x"], divisor.bit_length() - 1)]
    return None


def _added_in_place(b: Builder, op: Op[None]) -> Sequence[Value] | None:
    for x, term in (op.inputs, op.inputs[::-1]):
        update = b.match(term, "put", "update_slice")
        if update and x.type == term.type and not x.dtype.is_narrow_float and _is_sparse(b, update):
            inputs = [x, *update.inputs[1:]]
            return [b.op(update.name, inputs, x.type, replace(update.attrs, combine="add"))]
    return None


def _is_sparse(b: Builder, update: Op[Any]) -> bool:
    """Whether it adds a few elements to zeros."""
    zeros, part, *indices = update.inputs
    if not (spread := b.match(zeros, "broadcast")) or _number(spread.inputs[0]) != 0:
        return False
    is_put = update.name == "put"
    size = dims.product(taken_shape(zeros, indices, update.attrs.axis) if is_put else part.shape)
    is_few = (
        current_machine().sparse_update * typical(size) <= typical(zeros.type.size) > current_machine().most_scalars
    )
    return is_few and (
        update.attrs.combine == "add" or (update.attrs.combine == "set" and writes_each_place_once(update))
    )


_RULES = {"where": _by_power_of_two, "add": _added_in_place}
