"""Prints the loop layer's procedures as JavaScript functions."""

import json
import re
import textwrap
from collections.abc import Iterator
from importlib import resources
from typing import Any

from jaxtrans import loops
from jaxtrans.emit.names import Namer
from jaxtrans.emit.templates import render
from jaxtrans.errors import UnsupportedError
from jaxtrans.ir import DType
from jaxtrans_js.expressions import ARRAYS, expression, index, number

_HELPER_LINES = resources.files("jaxtrans_js").joinpath("helpers.js").read_text(encoding="utf-8").splitlines()
_HELPERS = {line.split()[1]: line for line in _HELPER_LINES if line.startswith("const")}
_KEYWORDS = """arguments await break case catch class const continue debugger default delete do else enum eval export
extends false finally for function if implements import in instanceof interface let new null package private protected
public return static super switch this throw true try typeof undefined var void while with yield
BigInt Error Infinity Math NaN Number Object"""
_RESERVED = frozenset([*_KEYWORDS.split(), *_HELPERS, *ARRAYS.values()])


def function_name(name: str) -> str:
    """The exported function of the program `name`."""
    return f"{name}_" if name in _RESERVED else name


def module_source(program: loops.Program) -> str:
    printer = _Printer(program)
    tables = [printer.table(buffer) for buffer in program.constants]
    *procedures, main = map(printer.function, (*program.procedures, program.main))
    words, helpers = set(re.findall(r"\w+", "\n".join([*procedures, main]))), []
    for name, line in reversed(_HELPERS.items()):
        if name in words:
            helpers.append(line)
            words.update(re.findall(r"\w+", line))
    definitions = [*reversed(helpers), *tables]
    return render("jaxtrans_js", "module.mjs.jinja", definitions=definitions, procedures=procedures, main=main)


def _array_type(dtype: DType) -> str:
    # `supports` never sees an argument or a constant that is only passed through.
    if dtype is not loops.INDEX and dtype.name not in ARRAYS:
        raise UnsupportedError(f"the js target has no {dtype.name} arrays")
    return ARRAYS.get(dtype.name, "Float64Array")


class _Printer:
    def __init__(self, program: loops.Program) -> None:
        self._program, self._namer = program, Namer(_RESERVED, ascii_only=True)
        self._names: dict[Any, str] = {program.main: self._namer.reserve(function_name(program.main.name))}
        self._sizes = [self._define(size, size) for size in program.sizes]
        for procedure in program.procedures:
            self._define(procedure, procedure.name)

    def table(self, buffer: loops.Buffer) -> str:
        assert buffer.data is not None
        head = f"const {self._define(buffer)} = new {_array_type(buffer.dtype)}(["
        entries = ", ".join(number(value, buffer.dtype) for value in buffer.data)
        return textwrap.fill(f"{head}{entries}]);", 120, subsequent_indent="  ", break_on_hyphens=False)

    def function(self, procedure: loops.Procedure) -> str:
        outer, self._namer = self._namer, self._namer.child()
        for argument in procedure.inputs:
            _array_type(argument.dtype)
        is_main = procedure is self._program.main
        parameters = [*map(self._define, procedure.inputs + (() if is_main else procedure.outputs)), *self._sizes]
        results = procedure.outputs if is_main else ()
        lines = self._block((*map(loops.Allocate, results), *procedure.body))
        lines += [f"  return [{', '.join(self._names[result] for result in results)}];"] * is_main
        self._namer = outer
        return "\n".join([f"function {self._names[procedure]}({', '.join(parameters)}) {{", *lines, "}"])

    def _define(self, thing: Any, hint: str | None = None) -> str:
        self._names[thing] = self._namer.fresh(hint or thing.name or getattr(thing, "role", None))
        return self._names[thing]

    def _block(self, block: loops.Block) -> list[str]:
        outer, self._namer = self._namer, self._namer.child()
        lines = [f"  {line}" for statement in block for line in self._statement(statement)]
        self._namer = outer
        return lines

    def _argument(self, argument: loops.Expression | loops.Pointer) -> str:
        name = self._names.__getitem__
        if not isinstance(argument, loops.Pointer):
            return expression(argument, name)
        return name(argument.buffer) + f".subarray({index(argument.offset, name)})" * (argument.offset != 0)

    def _statement(self, statement: loops.Statement) -> Iterator[str]:
        name, text = self._names.__getitem__, self._argument
        match statement:
            case loops.Let(variable, value):
                yield f"const {self._define(variable)} = {text(value)};"
            case loops.Declare(variable, value):
                yield f"let {self._define(variable)} = {text(value)};"
            case loops.Assign(variable, value):
                yield f"{name(variable)} = {text(value)};"
            case loops.Accumulate(variable, value, op):
                yield f"{name(variable)} = {text(loops.Apply(op, (variable, value), variable.dtype))};"
            case loops.Store(buffer, offset, value):
                yield f"{text(loops.Load(buffer, offset))} = {text(value)};"
            case loops.Allocate(buffer) if buffer.dtype is not loops.SCRATCH:
                yield f"let {self._define(buffer)} = new {_array_type(buffer.dtype)}({index(buffer.size, name)});"
            case loops.Allocate():
                pass  # Each function allocates for itself, so none needs a workspace.
            case loops.Copy(target, source):
                yield f"{name(target)}.set({name(source)}.subarray(0, {index(target.size, name)}));"
            case loops.Swap(target, source):
                yield f"[{name(target)}, {name(source)}] = [{name(source)}, {name(target)}];"
            case loops.For(counter, start, stop, body, reverse):
                i, first = self._define(counter, counter.name or "i"), index(start, name)
                down, up = (
                    f"{index(stop - 1, name)}; {i} >= {first}; {i}--",
                    f"{first}; {i} < {index(stop, name)}; {i}++",
                )
                yield from (f"for (let {i} = {down if reverse else up}) {{", *self._block(body), "}")
            case loops.While(prelude, condition, body):
                yield "while (true) {"
                yield from (f"  {line}" for part in prelude for line in self._statement(part))
                yield from (f"  if (!{text(condition)}) break;", *self._block(body), "}")
            case loops.If(condition, then, otherwise):
                yield from (f"if ({text(condition)}) {{", *self._block(then))
                yield from ("} else {", *self._block(otherwise), "}") if otherwise else ("}",)
            case loops.Call(callee, arguments):
                yield f"{name(callee)}({', '.join([*map(text, arguments), *self._sizes])});"
            case loops.Fail(status):
                yield f"throw programError({json.dumps(self._program.messages)}[{text(status)} - 1]);"
            case loops.Comment(words):
                yield f"// {' '.join(words.split())}"
            case _:
                raise UnsupportedError(f"the js target cannot print a {type(statement).__name__}")
