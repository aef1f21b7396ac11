"""The statements of one C++ function."""

import linecache
import os
import re
from collections.abc import Container, Iterator
from contextlib import contextmanager
from typing import Any

from jaxtrans import loops
from jaxtrans.emit.names import Namer
from jaxtrans.ir import MPI_OPS, Dim, dims
from jaxtrans.loops import Apply, Block, Buffer, Expression, Procedure, Statement, Variable
from jaxtrans_cpp.building import mpi
from jaxtrans_cpp.codegen.expressions import Expressions, Level, accumulator_type, call, ordering_key
from jaxtrans_cpp.codegen.spelling import comment, fresh, string, type_name
from jaxtrans_cpp.codegen.splitting import Part, split

Names = dict[Any, str]
"""The identifier of each variable, buffer, size and procedure."""

_INDENT = "  "
_WIDTH = 120
_MOST_QUOTED_LINES = 3
_COUNTERS = "ijklmn"
_COMPOUND = {"add": "+", "mul": "*", "and": "&", "or": "|", "xor": "^"}
_POLYNOMIALS = frozenset(
    "exp exp2 expm1 log log2 log1p tanh logistic sin cos tan erf erfc pow sinh cosh atan atan2 asin acos".split()
)
_PRINT_FORMAT = re.compile(r":([ +]?0?\d*(?:\.\d+)?[eEfFgG])")


def wrapped(line: str, indent: str = "") -> list[str]:
    """`line`, broken at its outermost commas or operators where it is too long."""
    lines, prefix = [], indent
    while len(prefix) + len(line) > _WIDTH and '"' not in line.removeprefix('extern "C"'):
        depth, breaks = 0, []
        for place, char in enumerate(line[: _WIDTH - len(prefix)]):
            if char in "([{":
                depth += 1
            elif char in ")]}":
                depth -= 1
            if char == " " and place > _WIDTH // 3 and line[place - 1] in ",+-*/?:&|":
                breaks.append((-depth, line[place - 1] not in "*/", place))
        if not breaks:
            break
        place = max(breaks)[2]
        lines.append(prefix + line[:place])
        line, prefix = line[place + 1 :], indent + 2 * _INDENT
    return [*lines, prefix + line]


def _handles_structs(statement: Statement) -> bool:
    """Under `omp simd`, g++ keeps 16-bit floats and complex numbers in memory, and the loop stays scalar."""

    def is_struct(value: Expression) -> bool:
        is_inside = isinstance(value, Apply) and any(map(is_struct, value.operands))
        return is_inside or value.dtype.is_narrow_float or value.dtype.kind == "complex"

    return isinstance(statement, loops.Let | loops.Accumulate | loops.Store) and is_struct(statement.value)


def _is_simd(loop: loops.For) -> bool:
    return loop.simd and not any(map(_handles_structs, loop.body))


def _has_long_chain(value: Expression) -> bool:
    return isinstance(value, Apply) and (value.op in _POLYNOMIALS or any(map(_has_long_chain, value.operands)))


class Body:
    """Prints a procedure's body."""

    def __init__(self, procedure: Procedure, names: Names, namer: Namer, passed_on: dict[Procedure, list[str]]) -> None:
        """`passed_on` has the arguments that each callee takes after its own: sizes and weights."""
        self._names, self._namer, self._passed_on = names, namer, passed_on
        statements = list(loops.walk(procedure.body))
        self._accumulators = {s.variable: s.op for s in statements if isinstance(s, loops.Accumulate)}
        self._swapped = {b for s in statements if isinstance(s, loops.Swap) for b in (s.target, s.source)}
        self._inputs, self._outputs = set(procedure.inputs), procedure.outputs
        self._expressions = Expressions(names, self._accumulators)
        self._declared: set[Variable | Buffer] = set()
        self._on_stack: set[Buffer] = set()
        self._depth = 1
        self._is_in_nest = False
        self._quoted: Container[tuple[str, int]] = ()
        self._on_failure = "return status"
        self.lines: list[str] = []

    @property
    def sizes(self) -> set[str]:
        """The identifiers of the symbolic sizes that the lines use."""
        return {self._names[size] for size in self._expressions.sizes}

    def text(self, value: Expression) -> str:
        return self._expressions.code(value).text

    def line(self, text: str) -> None:
        self.lines += wrapped(text, _INDENT * self._depth)

    def block(self, block: Block, result: Expression | None = None) -> None:
        """Prints a block, which ends by returning `result` if there is one."""
        ending = () if result is None else (loops.Fail(result),)
        for part in split(block, ending):
            if part.is_separate:
                self._separately(part)
            else:
                self._statements(part.statements)
        self._statements(ending)

    def _statements(self, block: Block) -> None:
        for statement in block:
            _PRINTERS[type(statement)](self, statement)

    @contextmanager
    def scope(self, opening: str, closing: str | None = "}") -> Iterator[None]:
        self.line(opening)
        outer, self._namer = self._namer, self._namer.child()
        self._depth += 1
        yield
        self._depth -= 1
        self._namer = outer
        if closing:
            self.line(closing)

    def _separately(self, part: Part) -> None:
        for s in part.statements:
            if isinstance(s, loops.Allocate) and s.buffer in part.exported:
                self._allocate(s)
                self._declared.add(s.buffer)
            elif isinstance(s, loops.Let | loops.Declare) and s.variable in part.exported:
                self.line(f"{self._type(s.variable)} {self._name(s.variable)}{{}};")
                self._declared.add(s.variable)
        fails = loops.can_fail(part.statements)
        opening = "if (const int status = [&]() JT_NOINLINE {" if fails else "[&]() JT_NOINLINE {"
        with self.scope(opening, "}()) return status;" if fails else "}();"):
            self._statements(part.statements)
            if fails:
                self.line("return 0;")

    def _name(self, variable: Variable) -> str:
        self._names[variable] = fresh(self._namer, variable.name or variable.role)
        return self._names[variable]

    def _type(self, variable: Variable) -> str:
        return (
            accumulator_type(self._accumulators[variable], variable.dtype)
            if variable in self._accumulators
            else type_name(variable.dtype)
        )

    def _term(self, variable: Variable, value: Expression) -> str:
        """`value` in the form in which `variable` holds it."""
        op, code = self._accumulators.get(variable, ""), self._expressions.code(value)
        if key := ordering_key(op, variable.dtype):
            return call(key, code).text
        return code.text if self._type(variable) == type_name(variable.dtype) else call(self._type(variable), code).text

    def _define(self, s: loops.Let | loops.Declare) -> None:
        value = self._term(s.variable, s.value)
        if s.variable in self._declared:
            self.line(f"{self._names[s.variable]} = {value};")
        else:
            qualifier = "const " if isinstance(s, loops.Let) else ""
            self.line(f"{qualifier}{self._type(s.variable)} {self._name(s.variable)} = {value};")

    def _set(self, target: str, old: Expression, value: Expression) -> None:
        code = self._expressions.code(value)
        if (
            isinstance(value, Apply)
            and value.operands[0] == old
            and code.operator in ["+", "-", "*", "/"]
            and len(value.operands) == 2
            and value.op != "pow"
        ):
            self.line(f"{target} {code.operator}= {self.text(value.operands[1])};")
        elif value != old:
            self.line(f"{target} = {code.text};")

    def _assign(self, s: loops.Assign) -> None:
        self._set(self._names[s.variable], s.variable, s.value)

    def _store(self, s: loops.Store) -> None:
        self._set(self._expressions.element(s.buffer, s.offset), loops.Load(s.buffer, s.offset), s.value)

    def _accumulate(self, s: loops.Accumulate) -> None:
        name, term = self._names[s.variable], self._term(s.variable, s.value)
        self.line(
            f"{name} {_COMPOUND[s.op]}= {term};" if s.op in _COMPOUND else f"{name} = jt::{s.op}({name}, {term});"
        )

    def _allocate(self, s: loops.Allocate) -> None:
        if s.buffer in self._declared:
            return
        name = self._names[s.buffer] = fresh(self._namer, s.buffer.name)
        element = type_name(s.buffer.dtype)
        if s.offset is None:
            assert isinstance(s.buffer.size, int)
            self._on_stack.add(s.buffer)
            alignment = "alignas(16) " if s.buffer.dtype is loops.SCRATCH else ""
            self.line(f"{alignment}{element} {name}[{max(s.buffer.size, 1)}];")
        else:
            pointer = f"{element}*" if s.buffer in self._swapped else f"{element}* const"
            memory = self._names[s.within] if s.within else "workspace"
            self.line(f"{pointer} {name} = jt::at<{element}>({memory}, {self.index(s.offset)});")

    def index(self, index: Dim) -> str:
        return self._expressions.index(index).text

    def _copy(self, s: loops.Copy) -> None:
        self.line(f"jt::copy({self._names[s.target]}, {self._names[s.source]}, {self.index(s.target.size)});")

    def _swap(self, s: loops.Swap) -> None:
        self.line(f"jt::swap({self._names[s.target]}, {self._names[s.source]});")

    def _hint(self, loop: loops.For) -> str | None:
        ops = loops.accumulations(loop)
        is_simd = _is_simd(loop)
        if loop.simd and not is_simd and not ops:
            return "JT_INDEPENDENT"
        if loop.independent and not loop.simd and all(isinstance(s, loops.Let | loops.Store) for s in loop.body):
            return "JT_SCALAR"
        if not is_simd or not ops:
            return "JT_SIMD" if is_simd else None
        groups: dict[str, list[str]] = {}
        for variable, op in ops.items():
            groups.setdefault(_COMPOUND.get(op, op), []).append(self._names[variable])
        clauses = [f"reduction({operator} : {', '.join(names)})" for operator, names in groups.items()]
        return f"JT_SIMD_WITH({' '.join(clauses)})"

    def _lone_outputs(self, loop: loops.For, touched: list[Buffer]) -> list[Buffer]:
        """What a long SIMD loop writes, if it touches only parameters, which are known not to overlap."""
        if not _is_simd(loop) or not self._swapped.isdisjoint(touched):
            return []
        is_long = any(_has_long_chain(s.value) for s in loop.body if isinstance(s, loops.Let | loops.Store))
        is_known = {*self._inputs, *self._outputs}.issuperset(touched)
        return [output for output in self._outputs if is_long and is_known and output in touched]

    def _origin(self, loop: loops.For) -> None:
        """Quotes the user's lines above a nest."""
        lines = dict.fromkeys((span.file, span.line) for span in loop.spans if span.file)
        for file, number in [line for line in lines if line not in self._quoted][:_MOST_QUOTED_LINES]:
            text = f"// {os.path.basename(file)}:{number}: {linecache.getline(file, number).strip()}"
            room = _WIDTH - len(_INDENT) * self._depth
            self.lines.append(
                _INDENT * self._depth + "//" + comment(text[2:] if len(text) <= room else f"{text[2 : room - 3]}...")
            )
        self._quoted = lines if lines else self._quoted

    def _for(self, loop: loops.For) -> None:
        if not self._is_in_nest:
            self._origin(loop)
        outer, self._is_in_nest = self._is_in_nest, self._is_in_nest or loop.independent
        outer_namer, self._namer = self._namer, self._namer.child()
        hint = loop.counter.name or next((name for name in _COUNTERS if not outer_namer.is_taken(name)), "i")
        self._names[loop.counter] = fresh(self._namer, hint)
        if loop.threads is None:
            self._plain_loop(loop)
        elif not loops.can_fail(loop.body):
            self._parallel_loop(loop, [])
        else:
            # A thread cannot return from the function.
            failure, on_failure = self._namer.reserve(fresh(outer_namer, "failure")), self._on_failure
            self.line(f"jt::Atomic<int> {failure}{{0}};")
            self._on_failure = f"{failure} = status"
            self._parallel_loop(loop, [failure])
            self._on_failure = on_failure
            self.line(f"if (const int status = {failure}) {on_failure};")
        self._is_in_nest, self._namer = outer, outer_namer

    def _plain_loop(self, loop: loops.For) -> None:
        i, start, stop = self._names[loop.counter], self.index(loop.start), self.index(loop.stop)
        steps = (
            f"{self.index(loop.stop - 1)}; {i} >= {start}; --{i}" if loop.reverse else f"{start}; {i} < {stop}; ++{i}"
        )
        if pragma := self._hint(loop):
            self.line(pragma)
        self._loop_body(loop, f"for (jt::Index {i} = {steps}) {{", "}")

    def _parallel_loop(self, loop: loops.For, changed: list[str]) -> None:
        named = (x for s in loops.walk(loop.body) for x in (*loops.reads(s), *loops.writes(s)))
        touched = [x for x in dict.fromkeys(named) if isinstance(x, Buffer)]
        captures = ["=", *(f"&{name}" for name in changed + [self._names[x] for x in touched if x in self._on_stack])]
        condition = [f"{self.index(loop.threads)} > 0"] if isinstance(loop.threads, dims.Symbolic) else []
        if loop.has_inner_threads:
            condition = [" && ".join([*condition, f"jt::shares_evenly({self.index(loop.stop - loop.start)})"])]
        arguments = [f"{{{', '.join([self.index(loop.start), self.index(loop.stop), *condition])}}}"]
        parameters, outputs = [f"jt::Index {self._names[loop.counter]}"], self._lone_outputs(loop, touched)
        parameters += [f"{type_name(output.dtype)}* {self._names[output]}" for output in outputs]
        if loop.scratch:
            arguments.append(f"{{{self._names[loop.scratch]}, {self.index(loop.scratch.bytes)}}}")
            parameters.append(f"void* {self._names[loop.scratch]}")
        function = "parallel_simd" if _is_simd(loop) else "parallel_for"
        opening = (
            f"jt::{function}({', '.join(arguments)}, [{', '.join(captures)}]({', '.join(parameters)}) JT_INLINED {{"
        )
        self._loop_body(loop, opening, f"{', '.join(['}', *(self._names[output] for output in outputs)])});")

    def _loop_body(self, loop: loops.For, opening: str, closing: str) -> None:
        with self.scope(opening, closing):
            self._expressions.avoids_branches = loop.simd
            (self._statements if loop.simd else self.block)(loop.body)
            self._expressions.avoids_branches = False

    def _while(self, loop: loops.While) -> None:
        tests = [] if loop.prelude else [self._expressions.code(loop.condition).within(Level.COMPARISON)]
        with self.scope(f"while ({' && '.join([*tests, '!jt::interrupted()'])}) {{"):
            if loop.prelude:
                self._statements(loop.prelude)
                self.line(f"if (!{self._expressions.code(loop.condition).within(Level.ATOM)}) break;")
            self.block(loop.body)

    def _if(self, s: loops.If, keyword: str = "if") -> None:
        if not s.then:
            s = loops.If(Apply("not", (s.condition,), s.condition.dtype), s.otherwise)
        with self.scope(f"{keyword} ({self.text(s.condition)}) {{", None if s.otherwise else "}"):
            self.block(s.then)
        if len(s.otherwise) == 1 and isinstance(s.otherwise[0], loops.If):
            self._if(s.otherwise[0], "} else if")
        elif s.otherwise:
            with self.scope("} else {"):
                self.block(s.otherwise)

    def _argument(self, given: Expression | loops.Pointer | loops.Choice | loops.Fields) -> str:
        if isinstance(given, loops.Fields):
            return f"{{{', '.join(map(self._argument, given.items))}}}"
        if not isinstance(given, loops.Choice):
            return self._expressions.argument(given)
        name, first = fresh(self._namer, given.name), given.options[0]
        options = ", ".join(map(self._expressions.argument, given.options))
        self.line(
            f"{'' if first.is_written else 'const '}{type_name(first.buffer.dtype)}* const {name}[] = {{{options}}};"
        )
        return f"{name}[{self.index(given.index)}]"

    def _call(self, s: loops.Call) -> None:
        updated = () if isinstance(s.callee, str) else set(s.callee.updates.values())
        given = [argument for position, argument in enumerate(s.arguments) if position not in updated]
        arguments = [*map(self._argument, given), *([self._names[s.scratch]] if s.scratch else [])]
        if isinstance(s.callee, str) and s.callee in MPI_OPS:
            self.line(f"{mpi.routine_call(s.callee, arguments, s.attrs)};")
            return
        if isinstance(s.callee, str):
            self.line(f"{call(f'jt::{s.callee}', *arguments).text};")
            return
        text = call(self._names[s.callee], *arguments, *self._passed_on[s.callee]).text
        self.line(f"if (const int status = {text}) {self._on_failure};" if s.callee.can_fail else f"{text};")

    def _fail(self, s: loops.Fail) -> None:
        self.line(f"return {self.text(s.status)};")

    def _print(self, s: loops.Print) -> None:
        for text, argument, shape, form in zip(s.texts, s.arguments, s.shapes, s.formats):
            if text:
                self.line(f"jt::print_text({string(text)});")
            value = self._expressions.argument(argument)
            if shape:
                self.line(f"jt::print_array({value}, {{{', '.join(map(self.index, shape))}}});")
            elif spec := _PRINT_FORMAT.fullmatch(form):
                self.line(f'printf("%{spec[1]}", double({value}));')
            else:
                self.line(f"jt::print_value({value});")
        self.line(f"jt::print_line({string(s.texts[-1])});")

    def _comment(self, s: loops.Comment) -> None:
        self.lines += ["", f"{_INDENT * self._depth}// {comment(s.text)}"]


_PRINTERS: dict[type[Statement], Any] = {
    loops.Let: Body._define,
    loops.Declare: Body._define,
    loops.Assign: Body._assign,
    loops.Accumulate: Body._accumulate,
    loops.Store: Body._store,
    loops.Allocate: Body._allocate,
    loops.Copy: Body._copy,
    loops.Swap: Body._swap,
    loops.For: Body._for,
    loops.While: Body._while,
    loops.If: Body._if,
    loops.Call: Body._call,
    loops.Fail: Body._fail,
    loops.Print: Body._print,
    loops.Comment: Body._comment,
}
