"""A saved project's Fortran module. Its function checks shapes, and transposes unless the program is column-major."""

import textwrap
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from jaxtrans.emit.names import Namer, identifier
from jaxtrans.emit.templates import render
from jaxtrans.ir import Dim, dims, sizes
from jaxtrans_cpp.codegen.interface import Interface, Parameter

_MOST_AXES = 15
_WIDTH = 116
# Fortran has neither unsigned integers nor 16-bit floats, so it holds their bits.
_TYPES = {
    "bool": "logical(c_bool)",
    "float0": "logical(c_bool)",
    "float32": "real(c_float)",
    "float64": "real(c_double)",
    "complex64": "complex(c_float_complex)",
    "complex128": "complex(c_double_complex)",
}
_OWN_NAMES = """any int max min modulo repeat reshape shape size transfer status weights workspace comm handle
wrong_shape unreadable""".split()


class _Variable(NamedTuple):
    parameter: Parameter
    name: str
    by_rows: str | None
    """Its transpose, which the C function gets."""


def has_fortran_module(interface: Interface) -> bool:
    return all(len(p.type.shape) <= _MOST_AXES for p in interface.arguments + interface.results)


def fortran_module(interface: Interface) -> str:
    """The text of `NAME.f90`."""
    name = f"{interface.name}_fn" if _is_taken(interface.name.lower()) else interface.name
    function = _Function(interface, name)
    return render(
        "jaxtrans_templates",
        "project/module.f90.jinja",
        interface=interface,
        name=name,
        size_parameters=", ".join(f"size_{k}" for k in range(len(interface.sizes))),
        lines=[_wrapped(line) for line in function.lines()],
    )


def _is_taken(name: str) -> bool:
    return name in _OWN_NAMES or name.startswith("c_")


def _wrapped(line: str) -> str:
    lines = textwrap.wrap(line, _WIDTH, subsequent_indent=" " * 8, break_long_words=False, break_on_hyphens=False)
    return " &\n".join(lines)


class _Function:
    def __init__(self, interface: Interface, name: str) -> None:
        self._interface, self._name = interface, name
        self._namer = Namer(
            [*_OWN_NAMES, *(name.lower() + end for end in ("", "_module", "_message", "_read_weights", "_prepare"))]
        )
        self._arguments, self._results = (
            list(map(self._variable, side)) for side in (interface.arguments, interface.results)
        )
        self._definitions = sizes.definitions([p.type for p in interface.arguments])
        self._sizes = {rule.name: self._fresh(rule.name) for rule in self._definitions}

    def _fresh(self, hint: str) -> str:
        """Fortran does not tell capitals from small letters."""
        stem = identifier(hint, ascii_only=True).lower()
        return self._namer.fresh(f"the_{stem}" if stem.startswith("c_") else stem)

    def _variable(self, parameter: Parameter) -> _Variable:
        name = self._fresh(parameter.name)
        is_turned = len(parameter.type.shape) > 1 and not self._interface.is_column_major
        return _Variable(parameter, name, self._fresh(f"{name}_by_rows") if is_turned else None)

    def lines(self) -> Iterator[str]:
        names = [x.name for x in self._arguments + self._results]
        names += ["weights"] if self._interface.weights_file else []
        names += ["comm"] if self._interface.ranks else []
        yield f"  function {self._name}({', '.join(names)}) result(status)"
        yield from (f"    {line}" for line in self._declarations())
        yield ""
        yield from (f"    {line}" for line in (*self._checks(), *self._call()))
        yield "  end function"

    def _declarations(self) -> Iterator[str]:
        for x in self._arguments + self._results:
            intent = "in" if x.parameter.role == "argument" else "out"
            contiguous = ", contiguous" if x.parameter.type.shape else ""
            yield f"{_type(x)}, intent({intent}), target{contiguous} :: {x.name}{_axes(x)}"
        if self._interface.weights_file:
            yield "integer(c_int8_t), intent(in), target, contiguous :: weights(:)"
        if self._interface.ranks:
            yield "integer, intent(in), target :: comm"
        yield "integer :: status"
        yield from (f"integer(c_int64_t) :: {size}" for size in self._sizes.values())
        yield from (f"{_type(x)}, allocatable, target :: {x.by_rows}{_axes(x)}" for x in self._turned())
        yield "integer(c_int8_t), allocatable, target :: workspace(:)"

    def _turned(self) -> list[_Variable]:
        return [x for x in self._arguments + self._results if x.by_rows]

    def _checks(self) -> Iterator[str]:
        for rule in self._definitions:
            extent = f"size({self._arguments[rule.leaf].name}, {rule.axis + 1}, c_int64_t)"
            shifted = extent if rule.offset == 0 else f"({extent} - ({self._dim(rule.offset)}))"
            yield f"{self._sizes[rule.name]} = {shifted if rule.scale == 1 else f'{shifted} / {rule.scale}'}"
        yield "status = wrong_shape"
        for x in self._arguments + self._results:
            if shape := x.parameter.type.shape:
                yield f"if (any(shape({x.name}, c_int64_t) /= {self._integers(shape)})) return"

    def _call(self) -> Iterator[str]:
        for x in self._turned():
            shape = x.parameter.type.shape
            if x.parameter.role == "argument":
                yield f"{x.by_rows} = {self._transposed(x.name, shape[::-1])}"
            else:
                yield f"allocate ({x.by_rows}({', '.join(map(self._dim, shape[::-1]))}))"
        yield f"allocate (workspace(c_workspace_bytes({', '.join(self._sizes.values())}) + 1))"
        inputs, outputs = ([x.by_rows or x.name for x in side] for side in (self._arguments, self._results))
        inputs += ["weights"] if self._interface.weights_file else []
        inputs += ["comm"] if self._interface.ranks else []
        values = f"[integer(c_int64_t) :: {', '.join(self._sizes.values())}]"
        yield f"status = c_entry({_addresses(inputs)}, {_addresses(outputs)}, {values}, c_loc(workspace))"
        for x in self._results:
            if x.by_rows:
                yield f"if (status == 0) {x.name} = {self._transposed(x.by_rows, x.parameter.type.shape)}"

    def _transposed(self, name: str, new_shape: Sequence[Dim]) -> str:
        order = ", ".join(map(str, range(len(new_shape), 0, -1)))
        return f"reshape({name}, {self._integers(new_shape)}, order=[{order}])"

    def _integers(self, shape: Sequence[Dim]) -> str:
        return f"[integer(c_int64_t) :: {', '.join(map(self._dim, shape))}]"

    def _dim(self, dim: Dim) -> str:
        return dims.render(dim, self._factor)

    def _factor(self, factor: str | dims.Applied) -> str:
        if isinstance(factor, str):
            return self._sizes[factor]
        left, right = (f"int({self._dim(side)}, c_int64_t)" for side in (factor.left, factor.right))
        if factor.function == "floordiv":
            return f"(({left} - modulo({left}, {right})) / {right})"
        return f"{'modulo' if factor.function == 'mod' else factor.function}({left}, {right})"


def _type(x: _Variable) -> str:
    dtype = x.parameter.type.dtype
    return _TYPES.get(dtype.name) or f"integer(c_int{dtype.bits}_t)"


def _axes(x: _Variable) -> str:
    rank = len(x.parameter.type.shape)
    return f"({', '.join(':' * rank)})" if rank else ""


def _addresses(names: Sequence[str]) -> str:
    return f"[{', '.join(f'c_loc({name})' for name in names) or 'c_null_ptr'}]"
