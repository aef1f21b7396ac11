"""What solvers want beside the function: its pattern, and the C interface of CasADi and acados."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from jaxtrans import loops
from jaxtrans.emit.templates import render
from jaxtrans.errors import TranspileError, UnsupportedError
from jaxtrans.ir import Module, Pattern
from jaxtrans_cpp.codegen.constants import array_definition
from jaxtrans_cpp.codegen.interface import Interface, Parameter

INTEGERS = {"casadi": "casadi_int", "acados": "int"}
"""The options that add the interface, and the C type of its integers."""


def chosen(options: Mapping[str, object]) -> str | None:
    """The solver whose interface the options ask for."""
    if options["casadi"] and options["acados"]:
        raise TranspileError("choose one of the options casadi and acados: their functions have the same names")
    return next((solver for solver in INTEGERS if options[solver]), None)


def _integers(head: str, numbers: Any) -> str:
    """C has no empty arrays."""
    return array_definition(head, list(map(str, np.asarray(numbers).tolist())) or ["0"])


def pattern_arrays(function: str, pattern: Pattern) -> str:
    """Triplets and CSC, for the header."""
    sizes = {"row_count": pattern.shape[0], "column_count": pattern.shape[1], "entry_count": len(pattern.rows)}
    arrays = {"rows": pattern.rows, "columns": pattern.columns, "column_starts": pattern.column_starts}
    lines = [f"enum {{ {function}_{name} = {size} }};" for name, size in sizes.items()]
    return "\n".join([*lines, *(_integers(f"static const int32_t {function}_{name}", x) for name, x in arrays.items())])


def declarations(solver: str, function: str) -> str:
    """The prototypes of the solver's interface, for the header."""
    return _render("cpp/casadi.h.jinja", solver, function=function)


def definitions(solver: str, module: Module, interface: Interface, program: loops.Program) -> str:
    """A matrix keeps its shape, and any other array is a column. All elements are doubles."""
    parameters = interface.arguments + interface.results
    if interface.sizes or interface.ranks:
        raise UnsupportedError("CasADi's interface needs fixed sizes, and has no place for an MPI communicator")
    for parameter in (parameter for parameter in parameters if parameter.element == "void"):
        raise UnsupportedError(f"{parameter.path} is {parameter.type}, which CasADi's interface cannot hold")
    ports: list[dict[str, Any]] = []
    room = 0
    for parameter in parameters:
        is_matrix = len(parameter.type.shape) == 2
        height, width = parameter.type.shape if is_matrix else (parameter.type.size, 1)
        sparsity = [height, width, 1]
        if module.pattern and parameter.role == "result":
            sparsity = [*module.pattern.shape, *module.pattern.column_starts, *module.pattern.rows]
        ports.append({"of": parameter, "rows": height, "columns": width, "offset": room, "sparsity": sparsity})
        room += _doubles(parameter)
    for number, port in enumerate(ports):
        port["table"] = _integers(f"const {INTEGERS[solver]} sparsity_{number}", port["sparsity"])
    count = len(interface.arguments)
    context = {"arguments": ports[:count], "results": ports[count:], "room": room}
    work = room + (program.main.workspace_bytes + 7) // 8 + 2
    return _render("cpp/casadi.cpp.jinja", solver, function=interface.function, work=work, **context)


def _render(template: str, solver: str, **context: Any) -> str:
    memory = "void*" if solver == "acados" else "int"
    return render("jaxtrans_templates", template, solver=solver, integer=INTEGERS[solver], memory=memory, **context)


def _doubles(parameter: Parameter) -> Any:
    return parameter.type.size + parameter.type.size % 2
