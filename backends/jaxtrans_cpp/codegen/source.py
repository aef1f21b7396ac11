"""Puts a program's files together."""

import re
from dataclasses import dataclass, replace

from jaxtrans import loops
from jaxtrans.backend import Output
from jaxtrans.emit.templates import render
from jaxtrans.ir import Module
from jaxtrans.weights_file import WeightsFile
from jaxtrans_cpp.codegen import device, runtime, solvers
from jaxtrans_cpp.codegen.functions import Writer
from jaxtrans_cpp.codegen.interface import Interface
from jaxtrans_cpp.codegen.spelling import comment, string


@dataclass(frozen=True)
class Source:
    output: Output
    interface: Interface


def write(
    module: Module,
    program: loops.Program,
    solver: str | None = None,
    is_column_major: bool = False,
    is_for_device: bool = False,
) -> Source:
    """The files of `program`, which is `module` lowered."""
    writer = device.DeviceWriter(module, program) if is_for_device else Writer(module, program, solver is not None)
    interface = replace(writer.interface, is_column_major=is_column_major, is_for_device=is_for_device)
    helpers = [*(["\n".join(writer.tables)] if writer.tables else []), *writer.procedures]
    includes = runtime.includes(program, bool(module.ranks))
    includes += [*(["jaxtrans/casadi.h"] if solver else []), *(["jaxtrans/weights.h"] if writer.has_weights else [])]
    own_headers = {f"{interface.name}.h": _c_header(module, program, writer, interface, solver)}
    code = {"includes": includes, "helpers": helpers, **writer.definitions()}
    if isinstance(writer, device.DeviceWriter):
        includes.append("jaxtrans/launch.h")
        own_headers[device.header_name(module)] = writer.header(code)
        code = {"includes": [device.header_name(module)], "helpers": [], **writer.forwarding_definitions()}
    source = render(
        "jaxtrans_templates",
        "cpp/program.cpp.jinja",
        interface=interface,
        messages=list(map(string, writer.messages)),
        entry=writer.entry(),
        casadi=solvers.definitions(solver, module, interface, program) if solver else "",
        weights_table=writer.weights_table,
        weights=writer.stored.file,
        prepare=writer.prepare() if writer.has_weights else "",
        layout=writer.layout,
        **code,
    )
    weights = {interface.weights_file: writer.stored.file} if interface.weights_file else {}
    side_files: dict[str, str | WeightsFile] = {**own_headers, **runtime.as_saved(includes), **weights}
    standalone = _standalone(source, own_headers, runtime.collect(includes))
    return Source(Output(source, side_files, standalone=standalone, weights_file=interface.weights_file), interface)


def _c_header(module: Module, program: loops.Program, writer: Writer, interface: Interface, solver: str | None) -> str:
    parameters = interface.arguments + interface.results
    width = max((len(p.name) for p in parameters), default=0)
    return render(
        "jaxtrans_templates",
        "cpp/program.h.jinja",
        interface=interface,
        prototype=writer.prototype(),
        prototype_on_world=writer.prototype(" = MPI_COMM_WORLD"),
        notes=list(map(comment, module.notes)),
        descriptions=[
            comment(f"{p.name:{width}}  {p.type}{'' if p.path == p.name else f', {p.path}'}") for p in parameters
        ],
        constraints=[comment(constraint.text) for constraint in module.signature.constraints],
        in_place=[(interface.results[k].name, interface.arguments[given].name) for k, given in module.aliases.items()],
        stack_bytes=program.main.stack_bytes,
        pattern=solvers.pattern_arrays(interface.function, module.pattern) if module.pattern else "",
        solver_declarations=solvers.declarations(solver, interface.function) if solver else "",
    )


def _standalone(source: str, own_headers: dict[str, str], runtime_headers: dict[str, str]) -> str:
    """All files as one text."""
    for name in own_headers:
        source = source.replace(f'#include "{name}"\n', "", 1)
    c_header, *others = own_headers.values()
    own_code = re.sub(r"\n{3,}", "\n\n", runtime.without_includes("\n".join([*others, source])))
    return "\n".join([c_header, *map(runtime.without_includes, runtime_headers.values()), own_code])
