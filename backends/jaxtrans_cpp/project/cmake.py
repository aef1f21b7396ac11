"""What turns a program's sources into a CMake project."""

import dataclasses

from jaxtrans.backend import Output
from jaxtrans.emit.templates import render
from jaxtrans.ir import Module
from jaxtrans_cpp.codegen.interface import Interface
from jaxtrans_cpp.project.binding import binding_source
from jaxtrans_cpp.project.fortran import fortran_module, has_fortran_module
from jaxtrans_cpp.project.structs import structs_header
from jaxtrans_cpp.project.webassembly import web_files
from jaxtrans_templates import TEMPLATES

# These are the same for every program, so several programs can share a folder.
_COPIED = {
    "CMakeLists.txt": "project/CMakeLists.txt",
    "jaxtrans/library.cmake": "cmake/library.cmake",
    "jaxtrans/install.cmake": "cmake/install.cmake",
    "jaxtrans/variants.cmake": "cmake/variants.cmake",
    "jaxtrans/rename_variants.cmake": "cmake/rename_variants.cmake",
    "jaxtrans/weights.cmake": "cmake/weights.cmake",
    "jaxtrans/weights_array.cmake": "cmake/weights_array.cmake",
    "jaxtrans/webassembly.cmake": "cmake/webassembly.cmake",
    "jaxtrans/runtime.mjs": "web/runtime.mjs",
    "jaxtrans/overlap.h": "caller/overlap.h",
    "jaxtrans/dispatch.h": "project/dispatch.h",
    "jaxtrans/compiler_flags.txt": "cmake/compiler_flags.txt",
    "jaxtrans/interrupt.h": "caller/interrupt.h",
    "jaxtrans/buffer.h": "caller/pool.h",
    "jaxtrans/binding.h": "project/binding.h",
    "jaxtrans/example.h": "project/example.h",
}


def with_project(output: Output, module: Module, interface: Interface) -> Output:
    """`output` with its build scripts, its modules for other languages, and the files that link its weights in."""
    name = interface.name
    files = {path: (TEMPLATES / template).read_text(encoding="utf-8") for path, template in _COPIED.items()}
    options = " WEIGHTS" if interface.weights_file else ""
    if interface.ranks:
        options += f" RANKS {interface.ranks.size}"
    files[f"programs/{name}.cmake"] = f"_jaxtrans_add_program({name}{options})\n"
    files[f"{name}_python.cpp"] = binding_source(module, interface)
    for suffix in ("h", "cpp") if interface.weights_file else ():
        template = f"project/weights.{suffix}.jinja"
        files[f"{name}_weights.{suffix}"] = render("jaxtrans_templates", template, interface=interface)
    if not interface.ranks:
        files |= web_files(module, interface)
    if has_fortran_module(interface):
        files[f"{name}.f90"] = fortran_module(interface)
    if not interface.is_plain:
        files[f"{name}_structs.h"] = structs_header(module, interface)
    has_bfloat16 = any(x.type.dtype.name == "bfloat16" for x in interface.arguments + interface.results)
    requirements = ("numpy", *(["ml-dtypes"] if has_bfloat16 else []), *(["mpi4py>=4"] if interface.ranks else []))
    return dataclasses.replace(output, project_files=files, requirements=requirements)
