"""Dead code elimination, and forward substitution into the expressions that a person would write."""

from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from jaxtrans.loops import nodes as n
from jaxtrans.loops.folding import literal
from jaxtrans.loops.indices import variables_of
from jaxtrans.loops.nodes import Block, Buffer, Expression, Statement, Variable
from jaxtrans.loops.traverse import (
    OUTSIDE,
    Resource,
    Rewriter,
    bodies,
    index_in,
    map_bodies,
    operands,
    parts,
    reads,
    reads_in,
    walk,
    writes,
)

# The most operands and operators in one expression.
_LONGEST_EXPRESSION = 15


def remove_dead(block: Block, outputs: Iterable[Buffer]) -> Block:
    """`block` without the statements on which neither `outputs` nor an effect depend.

    a = exp(x[i]); y[i] = x[i]      ->      y[i] = x[i]
    """
    needs: dict[Resource, list[Resource]] = defaultdict(list)

    def record(block: Block, control: list[Resource]) -> None:
        for statement in block:
            if inner := bodies(statement):
                for body in inner:
                    record(body, control + reads(statement))
            elif not isinstance(statement, n.Allocate):
                written = writes(statement)
                for resource in written:
                    needs[resource] += [*reads(statement), *written, *control]

    record(block, [])
    needed: set[Resource] = set()
    pending: list[Resource] = [OUTSIDE, *outputs]
    while pending:
        if (resource := pending.pop()) not in needed:
            needed.add(resource)
            pending += needs[resource]

    def keep(block: Block) -> Block:
        kept = (map_bodies(statement, keep) for statement in block)
        return tuple(s for s in kept if isinstance(s, n.Comment) or is_needed(s))

    def is_needed(statement: Statement) -> bool:
        return any(bodies(statement)) if bodies(statement) else not needed.isdisjoint(writes(statement))

    return keep(block)


@dataclass
class _Definition:
    value: Expression
    place: int
    reads: list[Resource]
    size: int


class _Inliner(Rewriter):
    """Works on one block. A value moves to its use only within the block, and only past what cannot change it."""

    def __init__(self, uses: Counter[Resource], fixed: set[Variable], handed_on: set[Variable]) -> None:
        self._uses, self._fixed, self._handed_on = uses, fixed, handed_on
        self._definitions: dict[Variable, _Definition] = {}
        self._last_write: dict[Resource, int] = {}
        self._remaining: Counter[Variable] = Counter()
        self._room = 0

    def run(self, block: Block) -> Block:
        result = []
        for place, statement in enumerate(block):
            self._room = _LONGEST_EXPRESSION
            statement = self._nested(statement) if isinstance(statement, n.While) else self.statement(statement)
            result.append(statement)
            for inner in walk([statement]):
                self._last_write.update(dict.fromkeys(writes(inner), place))
            if isinstance(statement, n.Let) and self._may_move(statement):
                value = [statement.value]
                self._definitions[statement.variable] = _Definition(value[0], place, reads_in(value), len(parts(value)))
                self._remaining[statement.variable] = self._uses[statement.variable]
        gone = {self._definitions[variable].place for variable, count in self._remaining.items() if count == 0}
        return tuple(statement for place, statement in enumerate(result) if place not in gone)

    def block(self, block: Block) -> Block:
        return _Inliner(self._uses, self._fixed, self._handed_on).run(block)

    def _nested(self, loop: n.While) -> Statement:
        *prelude, test = self.block((*loop.prelude, n.If(loop.condition, ())))
        assert isinstance(test, n.If)
        return n.While(tuple(prelude), test.condition, self.block(loop.body))

    def _may_move(self, let: n.Let) -> bool:
        if let.variable in self._fixed:
            return False
        needs_no_name = let.variable.name is None or let.variable in self._handed_on
        return not isinstance(let.value, n.Apply) or (self._uses[let.variable] == 1 and needs_no_name)

    def expression(self, value: Expression, is_conditional: bool = False) -> Expression:
        if isinstance(value, n.Apply):
            branches = value.op == "where" or (value.op in ("and", "or") and value.dtype.kind == "bool")
            new = tuple(
                self.expression(x, is_conditional or (branches and k > 0)) for k, x in enumerate(value.operands)
            )
            applied = n.Apply(value.op, new, value.dtype, value.attrs)
            return _without_unit_factor(applied) or _without_negation(applied)
        if not isinstance(value, Variable) or (definition := self._definitions.get(value)) is None:
            return value
        is_current = all(self._last_write.get(resource, -1) < definition.place for resource in definition.reads)
        # A load behind a condition would keep its loop out of vector lanes.
        is_guarded_load = is_conditional and any(isinstance(resource, Buffer) for resource in definition.reads)
        if not is_current or is_guarded_load or (definition.size > 1 and definition.size > self._room):
            self._remaining[value] = -1
        if self._remaining[value] < 0:
            return value
        self._room -= definition.size
        self._remaining[value] -= 1
        return definition.value


def _without_unit_factor(value: n.Apply) -> Expression | None:
    """A 1 or a -1 that only shows once a small array has become variables."""
    if value.op == "mul" and value.dtype.kind == "float":
        for factor, other in value.operands, value.operands[::-1]:
            if isinstance(factor, n.Literal) and abs(factor.value) == 1:
                return other if factor.value == 1 else n.Apply("neg", (other,), value.dtype)
    return None


def _without_negation(value: n.Apply) -> n.Apply:
    """a + -b as a - b, and the like."""
    if value.op in ("add", "sub"):
        left, right = value.operands
        if isinstance(right, n.Apply) and right.op == "neg":
            return n.Apply("sub" if value.op == "add" else "add", (left, *right.operands), value.dtype)
        if positive := _without_sign(right):
            return n.Apply("sub" if value.op == "add" else "add", (left, positive), value.dtype)
        if isinstance(left, n.Apply) and left.op == "neg" and value.op == "add" and not isinstance(right, n.Literal):
            return n.Apply("sub", (right, *left.operands), value.dtype)
    return value


def _without_sign(value: Expression) -> Expression | None:
    """The opposite of a negative float, or of a product or a quotient that starts with one or with a negation."""
    if isinstance(value, n.Literal):
        return literal(-value.value, value.dtype) if value.dtype.kind == "float" and np.signbit(value.value) else None
    if not isinstance(value, n.Apply) or value.dtype.kind != "float":
        return None
    if value.op in ("mul", "div") and (first := _without_sign(value.operands[0])):
        return n.Apply(value.op, (first, value.operands[1]), value.dtype)
    return value.operands[0] if value.op == "neg" else None


def inline_values(block: Block) -> Block:
    """Puts each unnamed value that is used once, and each plain load, in the place of its use.

    a = x[i]; b = -a; y[i] = 1 + b      ->      y[i] = 1 - x[i]
    """
    uses: Counter[Resource] = Counter()
    fixed: set[Variable] = set()
    # A value that only goes to a buffer or to a loop's carry is known by that name.
    handed_on: set[Variable] = set()
    for statement in walk(block):
        uses.update(reads(statement))
        fixed.update(variable for part in parts(operands(statement)) for variable in variables_of(index_in(part)))
        if isinstance(statement, n.Store | n.Assign) and isinstance(statement.value, Variable):
            handed_on.add(statement.value)
    return _Inliner(uses, fixed, handed_on).run(block)
