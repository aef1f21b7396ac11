"""Reading and rewriting statements."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any, TypeAlias

from jaxtrans.ir import Dim, dims
from jaxtrans.loops import nodes as n
from jaxtrans.loops.indices import variables_of
from jaxtrans.loops.nodes import Block, Buffer, Expression, Statement, Variable

Resource: TypeAlias = Variable | Buffer
Operand: TypeAlias = Expression | n.Pointer

# Stands for the world outside, which every statement with an effect writes.
OUTSIDE = Buffer("outside", n.SCRATCH, 0)


def bodies(statement: Statement) -> tuple[Block, ...]:
    """The blocks directly inside a statement."""
    if isinstance(statement, n.For):
        return (statement.body,)
    if isinstance(statement, n.While):
        return statement.prelude, statement.body
    return (statement.then, statement.otherwise) if isinstance(statement, n.If) else ()


def map_bodies(statement: Statement, change: Callable[[Block], Block]) -> Statement:
    """The statement with each of its blocks changed."""
    if isinstance(statement, n.For):
        return replace(statement, body=change(statement.body))
    if isinstance(statement, n.While):
        return n.While(change(statement.prelude), statement.condition, change(statement.body))
    if isinstance(statement, n.If):
        return n.If(statement.condition, change(statement.then), change(statement.otherwise))
    return statement


def walk(block: Iterable[Statement]) -> Iterator[Statement]:
    """Every statement, nested ones too, in the order of the text."""
    pending = [iter(block)]
    while pending:
        statement = next(pending[-1], None)
        if statement is None:
            pending.pop()
        else:
            yield statement
            pending.extend(map(iter, reversed(bodies(statement))))


def operands(statement: Statement) -> tuple[Operand, ...]:
    """What a statement itself evaluates or points to, without its blocks."""
    match statement:
        case n.Let() | n.Declare() | n.Assign() | n.Accumulate():
            return (statement.value,)
        case n.Store(buffer, offset, value):
            return value, n.Pointer(buffer, offset, True)
        case n.For(_, start, stop):
            bounds = n.Position(start, n.INDEX), n.Position(stop, n.INDEX)
            return (*bounds, n.Pointer(statement.scratch)) if statement.scratch else bounds
        case n.Copy(target, source):
            return n.Pointer(source), n.Pointer(target, 0, True)
        case n.Swap(target, source):
            return n.Pointer(source), n.Pointer(source, 0, True), n.Pointer(target, 0, True)
        case n.While() | n.If():
            return (statement.condition,)
        case n.Call(_, arguments, scratch):
            return *_flat(arguments), *([n.Pointer(scratch, 0, True)] if scratch else [])
        case n.Print():
            return statement.arguments
        case n.Fail(status):
            return (status,)
    return ()


def _flat(arguments: Iterable[n.Argument]) -> Iterator[Operand]:
    for x in arguments:
        if isinstance(x, n.Choice):
            yield n.Position(x.index, n.INDEX)
            yield from x.options
        elif isinstance(x, n.Fields):
            yield from _flat(x.items)
        else:
            yield x


def parts(roots: Iterable[Operand]) -> list[Operand]:
    """The operands, and every expression within them."""
    found = list(roots)
    for part in found:
        if isinstance(part, n.Apply):
            found.extend(part.operands)
    return found


def index_in(part: Operand) -> Dim:
    """The polynomial that an operand holds directly, or 0."""
    if isinstance(part, n.Load | n.Pointer):
        return part.offset
    return part.index if isinstance(part, n.Position) else 0


def reads_in(roots: Iterable[Operand]) -> list[Resource]:
    """Each read of a variable or a buffer."""
    found: list[Resource] = []
    for part in parts(roots):
        if isinstance(part, Variable):
            found.append(part)
        elif not isinstance(part, n.Apply | n.Literal):
            found.extend(variables_of(index_in(part)))
            if isinstance(part, n.Load) or (isinstance(part, n.Pointer) and not part.is_written):
                found.append(part.buffer)
    return found


def reads(statement: Statement) -> list[Resource]:
    """What a statement itself reads."""
    return reads_in(operands(statement))


def writes(statement: Statement) -> list[Resource]:
    """What a statement itself defines or changes."""
    match statement:
        case n.Let() | n.Declare() | n.Assign() | n.Accumulate():
            return [statement.variable]
        case n.Store() | n.Allocate():
            return [statement.buffer]
        case n.For():
            return [statement.counter]
        case n.Fail() | n.Print():
            return [OUTSIDE]
    written: list[Resource] = [p.buffer for p in operands(statement) if isinstance(p, n.Pointer) and p.is_written]
    return [*written, OUTSIDE] if isinstance(statement, n.Call) and statement.has_effect else written


def buffers_of(statement: Statement) -> list[Buffer]:
    """The buffers that a statement itself names."""
    if isinstance(statement, n.Allocate):
        return [statement.buffer]
    return [part.buffer for part in parts(operands(statement)) if isinstance(part, n.Load | n.Pointer)]


def can_fail(block: Iterable[Statement]) -> bool:
    """Whether running the statements may end the program."""
    return any(
        isinstance(s, n.Fail) or (isinstance(s, n.Call) and not isinstance(s.callee, str) and s.callee.can_fail)
        for s in walk(block)
    )


def accumulations(loop: n.For) -> dict[Variable, str]:
    """The variables from outside a loop that it accumulates, with their ops."""
    own = {s.variable for s in walk(loop.body) if isinstance(s, n.Declare)}
    return {s.variable: s.op for s in walk(loop.body) if isinstance(s, n.Accumulate) and s.variable not in own}


@dataclass
class Effects:
    """All that some statements read and write, nested ones included."""

    reads: set[Resource]
    writes: set[Resource]

    @classmethod
    def of(cls, block: Iterable[Statement]) -> "Effects":
        effects = cls(set(), set())
        for statement in walk(block):
            effects.reads.update(reads(statement))
            effects.writes.update(writes(statement))
        return effects

    def include(self, other: "Effects") -> None:
        self.reads |= other.reads
        self.writes |= other.writes

    def conflicts(self, other: "Effects") -> set[Resource]:
        """What keeps the two from changing places."""
        return (self.writes & other.reads) | (self.writes & other.writes) | (self.reads & other.writes)


class Rewriter:
    """Copies statements. A subclass overrides the parts that it changes."""

    def index(self, index: Dim) -> Dim:
        return index

    def variable(self, variable: Variable) -> Variable:
        return variable

    def buffer(self, buffer: Buffer) -> Buffer:
        return buffer

    def address(self, buffer: Buffer, offset: Dim) -> tuple[Buffer, Dim]:
        return self.buffer(buffer), self.index(offset)

    def expression(self, value: Expression) -> Expression:
        if isinstance(value, Variable):
            return self.variable(value)
        if isinstance(value, n.Apply):
            return n.Apply(value.op, tuple(map(self.expression, value.operands)), value.dtype, value.attrs)
        if isinstance(value, n.Load):
            return n.Load(*self.address(value.buffer, value.offset))
        return n.Position(self.index(value.index), value.dtype) if isinstance(value, n.Position) else value

    def block(self, block: Block) -> Block:
        return tuple(map(self.statement, block))

    def statement(self, s: Statement) -> Statement:
        match s:
            case n.Let() | n.Declare() | n.Assign():
                return type(s)(self.variable(s.variable), self.expression(s.value))
            case n.Accumulate():
                return n.Accumulate(self.variable(s.variable), self.expression(s.value), s.op)
            case n.Store():
                return n.Store(*self.address(s.buffer, s.offset), self.expression(s.value))
            case n.Allocate():
                return n.Allocate(self.buffer(s.buffer), s.offset)
            case n.Copy() | n.Swap():
                return type(s)(self.buffer(s.target), self.buffer(s.source))
            case n.For():
                counter, start, stop = self.variable(s.counter), self.index(s.start), self.index(s.stop)
                return replace(s, counter=counter, start=start, stop=stop, body=self.block(s.body))
            case n.While():
                return n.While(self.block(s.prelude), self.expression(s.condition), self.block(s.body))
            case n.If():
                return n.If(self.expression(s.condition), self.block(s.then), self.block(s.otherwise))
            case n.Call() | n.Print():
                return replace(s, arguments=tuple(map(self._argument, s.arguments)))
            case n.Fail():
                return n.Fail(self.expression(s.status))
        return s

    def _argument(self, argument: Any) -> Any:
        if isinstance(argument, n.Choice):
            return n.Choice(self.index(argument.index), tuple(map(self._argument, argument.options)), argument.name)
        if isinstance(argument, n.Fields):
            return n.Fields(tuple(map(self._argument, argument.items)))
        if isinstance(argument, n.Pointer):
            return n.Pointer(*self.address(argument.buffer, argument.offset), argument.is_written)
        return self.expression(argument)


class Substitution(Rewriter):
    """Replaces variables within indices."""

    def __init__(self, values: Mapping[Variable, Dim]) -> None:
        self.values: dict[str, Dim] = dict(values.items())

    def index(self, index: Dim) -> Dim:
        is_affected = any(variable in self.values for variable in variables_of(index))
        return dims.substitute(index, self.values) if is_affected else index
