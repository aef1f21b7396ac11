"""Loop nests as text, for `--show loops`."""

from collections.abc import Iterable, Iterator
from typing import Any

from jaxtrans.emit.names import Namer
from jaxtrans.ir import Dim, dims
from jaxtrans.loops import nodes as n
from jaxtrans.loops.traverse import Operand, bodies

_INFIX = {"add": "+", "sub": "-", "mul": "*", "div": "/", "lt": "<", "le": "<=", "gt": ">", "ge": ">=", "eq": "=="}


def show(procedure: n.Procedure) -> str:
    """One statement a line. Each variable and buffer has a name of its own."""
    p = _Printer()
    head = f"procedure {procedure.name}({p.typed(procedure.inputs)}) -> ({p.typed(procedure.outputs)}):"
    workspace = [f"  workspace {procedure.workspace_bytes} bytes"] if procedure.workspace_bytes != 0 else []
    pairs = [(procedure.outputs[result], procedure.inputs[given]) for result, given in procedure.updates.items()]
    updates = [f"  {p.name(output)} starts as {p.name(given)}" for output, given in pairs]
    return "\n".join([head, *workspace, *updates, *p.block(procedure.body)]) + "\n"


class _Printer:
    def __init__(self) -> None:
        self._namer, self._names = Namer(()), dict[Any, str]()

    def name(self, thing: n.Variable | n.Buffer) -> str:
        if thing not in self._names:
            role = thing.role.replace("counter", "i") if isinstance(thing, n.Variable) else None
            self._names[thing] = self._namer.fresh(thing.name or role)
        return self._names[thing]

    def typed(self, things: Iterable[n.Variable | n.Buffer]) -> str:
        return ", ".join(f"{self.name(x)}: {x.dtype}{f'[{x.size}]' if isinstance(x, n.Buffer) else ''}" for x in things)

    def index(self, index: Dim) -> str:
        return dims.render(
            index, lambda factor: self.name(factor) if isinstance(factor, n.Variable) else str(factor), "*"
        )

    def text(self, value: Operand, is_operand: bool = False) -> str:
        match value:
            case n.Literal():
                return str(value.value)
            case n.Position(index, dtype):
                return f"{dtype}({self.index(index)})"
            case n.Load(buffer, offset) | n.Pointer(buffer, offset):
                return f"{'&' if isinstance(value, n.Pointer) else ''}{self.name(buffer)}[{self.index(offset)}]"
            case n.Apply(op, operands) if op in _INFIX:
                text = f" {_INFIX[op]} ".join(self.text(operand, True) for operand in operands)
                return f"({text})" if is_operand else text
            case n.Apply(op, operands, dtype):
                return f"{dtype if op == 'convert' else op}({', '.join(map(self.text, operands))})"
        return self.name(value)

    def block(self, block: n.Block) -> Iterator[str]:
        for s in block:
            yield f"  {self._line(s)}"
            for place, body in enumerate(bodies(s)):
                if place and isinstance(s, n.While):
                    yield f"  while {self.text(s.condition)}:"
                elif place and body:
                    yield "  else:"
                yield from (f"  {line}" for line in self.block(body))

    def _argument(self, given: n.Argument) -> str:
        if isinstance(given, n.Fields):
            return f"({', '.join(map(self._argument, given.items))})"
        if isinstance(given, n.Choice):
            return f"({', '.join(map(self.text, given.options))})[{self.index(given.index)}]"
        return self.text(given)

    def _line(self, s: n.Statement) -> str:
        match s:
            case n.Let(variable, value) | n.Declare(variable, value):
                return f"{'let' if isinstance(s, n.Let) else 'var'} {self.typed([variable])} = {self.text(value)}"
            case n.Assign(variable, value) | n.Accumulate(variable, value):
                op = _INFIX.get(s.op, s.op) if isinstance(s, n.Accumulate) else ""
                return f"{self.name(variable)} {op}= {self.text(value)}"
            case n.Store(buffer, offset, value):
                return f"{self.text(n.Load(buffer, offset))} = {self.text(value)}"
            case n.Allocate(buffer, offset, within):
                place = "" if offset is None else f" at byte {offset} of {self.name(within) if within else 'workspace'}"
                return f"allocate {self.typed([buffer])}{place}"
            case n.Copy(target, source) | n.Swap(target, source):
                return f"{type(s).__name__.lower()} {self.name(target)} <- {self.name(source)}"
            case n.For(counter, start, stop):
                hints = [hint for hint in ("reverse", "independent", "simd", "threads") if getattr(s, hint)]
                return " ".join([f"for {self.name(counter)} in {self.index(start)}..{self.index(stop)}", *hints]) + ":"
            case n.While():
                return "before each test:"
            case n.If(condition):
                return f"if {self.text(condition)}:"
            case n.Call(callee, arguments, scratch):
                passed = [*arguments, *([n.Pointer(scratch)] if scratch else [])]
                return f"{getattr(callee, 'name', callee)}({', '.join(map(self._argument, passed))})"
            case n.Fail(status):
                return f"fail {self.text(status)}"
            case n.Print(arguments):
                return f"print({', '.join(map(self.text, arguments))})"
        return f"# {s.text}"
