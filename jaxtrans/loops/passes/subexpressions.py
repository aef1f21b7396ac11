"""Common subexpression elimination and store-to-load forwarding, for what fusion and unrolling leave behind.

a = exp(x[i]); y[i] = a                a = exp(x[i]); y[i] = a
b = exp(x[i]); c = y[i]        ->      z[i] = a * a
z[i] = b * c
"""

from jaxtrans.ir import Dim, dims
from jaxtrans.loops import nodes as n
from jaxtrans.loops.nodes import Block, Buffer, Expression, Variable
from jaxtrans.loops.traverse import Effects, Substitution, bodies, reads_in, walk, writes


class _ValueNumbering(Substitution):
    def __init__(self, changing: set[Variable], sums: set[Variable]) -> None:
        super().__init__({})
        self._changing, self._sums = changing, sums
        self._aliases: dict[Variable, Expression] = {}
        self._computed: dict[Expression, Variable] = {}
        self._memory: dict[Buffer, dict[Dim, Expression]] = {}

    def expression(self, value: Expression) -> Expression:
        return self._aliases.get(value, value) if isinstance(value, Variable) else super().expression(value)

    def block(self, block: Block) -> Block:
        """What a block learns ends with it."""
        computed, memory = len(self._computed), self._memory
        self._memory = {buffer: dict(known) for buffer, known in memory.items()}
        result = self._statements(block)
        self._memory = memory
        while len(self._computed) > computed:
            self._computed.popitem()
        return result

    def _statements(self, block: Block) -> Block:
        result = []
        for statement in block:
            if bodies(statement):
                self._forget(Effects.of([statement]).writes)
            if isinstance(statement, n.Declare) and not (
                statement.variable in self._changing or statement.variable in self._sums
            ):
                statement = n.Let(statement.variable, statement.value)
            statement = self.statement(statement)
            if isinstance(statement, n.Let) and self._is_known(statement):
                continue
            if isinstance(statement, n.Store):
                self._stored(statement)
            else:
                self._forget(set(writes(statement)))
            result.append(statement)
        return tuple(result)

    def _forget(self, written: set[Variable | Buffer]) -> None:
        for resource in written:
            if isinstance(resource, Buffer):
                self._memory.pop(resource, None)

    def _is_fixed(self, value: Expression) -> bool:
        return not isinstance(value, n.Load | n.Apply) and self._changing.isdisjoint(reads_in([value]))

    def _is_known(self, let: n.Let) -> bool:
        variable, value = let.variable, let.value
        if isinstance(value, n.Load):
            known = self._memory.setdefault(value.buffer, {}).setdefault(value.offset, variable)
        elif isinstance(value, n.Apply):
            is_pure = all(map(self._is_fixed, value.operands))
            known = self._computed.setdefault(value, variable) if is_pure else variable
        else:
            known = value if self._is_fixed(value) else variable
        if known is variable or (variable.dtype is n.INDEX and not isinstance(known, Variable)):
            return False
        self._aliases[variable] = known
        if isinstance(known, Variable):
            known.name = known.name or variable.name
            self.values[variable] = dims.variable(known)
        return True

    def _stored(self, store: n.Store) -> None:
        known = self._memory.setdefault(store.buffer, {})
        for offset in [offset for offset in known if not _differs(offset, store.offset)]:
            del known[offset]
        if self._is_fixed(store.value):
            known[store.offset] = store.value


def _differs(left: Dim, right: Dim) -> bool:
    distance = left - right
    return isinstance(distance, int) and distance != 0


def eliminate_subexpressions(block: Block) -> Block:
    """`block` with each value made once. A `Declare` of a variable that never changes becomes a `Let`."""
    changes = [s for s in walk(block) if isinstance(s, n.Assign | n.Accumulate)]
    # A sum is only read once it is complete, so its readers need no copy of it.
    sums = {s.variable for s in changes if isinstance(s, n.Accumulate) and s.op == "add"}
    return _ValueNumbering({s.variable for s in changes} - sums, sums).block(block)
