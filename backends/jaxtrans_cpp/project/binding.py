"""The pybind11 module of a saved project. It takes and returns the same trees as a saved Python file."""

from collections.abc import Iterator
from typing import Any

from jaxtrans.emit.templates import render
from jaxtrans.ir import Dim, Module, Shape, Tree, dims, leaf_paths, sizes
from jaxtrans_cpp.codegen.expressions import Expressions
from jaxtrans_cpp.codegen.interface import Interface
from jaxtrans_cpp.codegen.spelling import fresh, new_namer
from jaxtrans_cpp.codegen.spelling import string as cpp_string
from jaxtrans_cpp.codegen.statements import wrapped

_OWN_NAMES = """py Input inputs outputs output result dict call extent require_items require_keys require_sizes
Donations donations Weights own_module""".split()
# Stands for the length of an axis in the formula of a size. No size has this name.
_EXTENT = "#"


def string(text: str) -> str:
    """A literal in which Mako finds nothing to run, as cppimport renders the file with that."""
    return cpp_string(text).replace("$", "\\044").replace("%", "\\045")


def binding_source(module: Module, interface: Interface) -> str:
    """The text of `NAME_python.cpp`."""
    namer, signature, function = new_namer(), module.signature, f"::{interface.function}"
    for name in _OWN_NAMES:
        namer.reserve(name)
    parameters = [fresh(namer, parameter.name) for parameter in signature.parameters]
    definitions = sizes.definitions([argument.type for argument in interface.arguments])
    size_names: dict[Any, str] = {definition.name: fresh(namer, definition.name) for definition in definitions}

    def size(dim: Dim) -> str:
        return Expressions(size_names, {}).index(dim).text

    def shape(dimensions: Shape) -> str:
        return f"{{{', '.join(map(size, dimensions))}}}"

    lines = [
        line
        for name, parameter in zip(parameters, signature.parameters)
        for line in _structure_checks(parameter.tree, name, parameter.name)
    ]
    lines.append("const std::vector<Input> inputs = {")
    paths, shapes = dict(leaf_paths(signature.arguments)), []
    for position, argument in enumerate(interface.arguments):
        first, *keys = paths[position]
        value = parameters[first] + "".join(f"[{_key(key)}]" for key in keys)
        if argument.type.dtype.kind == "float0":
            value = "py::bool_(false)"
        texts = ", ".join(map(string, (argument.path, str(argument.type), _dtype_name(argument.type.dtype.name))))
        lines.append(f"    {{{value}, {texts}}},")
        is_empty = argument.type.dtype.kind == "float0"
        shapes.append(shape(() if is_empty else argument.type.shape))
    lines.append("};")
    for rule in definitions:
        size_names[_EXTENT] = f"inputs[{rule.leaf}].extent({rule.axis})"
        lines.append(f"const jt::Index {size_names[rule.name]} = {size(rule.formula(dims.variable(_EXTENT)))};")
        lines.append(f"inputs[{rule.leaf}].require({size_names[rule.name]} >= 1);")
    values = ", ".join(size_names[rule.name] for rule in definitions)
    if definitions:
        labels = string(", ".join(rule.name for rule in definitions))
        lines.append(f"require_sizes({function}_check_sizes({values}), {function}_message, {labels}, {{{values}}});")
    lines += [f"inputs[{position}].require_shape({wanted});" for position, wanted in enumerate(shapes)]
    pointers = [f"inputs[{position}].data()" for position in range(len(shapes))]
    types = [f'"{_dtype_name(r.type.dtype.name)}", {shape(r.type.shape)}' for r in interface.results]
    outputs = [f"output({type_})" for type_ in types]
    for result, given in module.aliases.items():
        outputs[result] = f"donations.output({given}, {types[result]})"
    if module.aliases:
        lines.append("const Donations donations(inputs);")
    if interface.weights_file:
        companions = (f"{function}_{name}" for name in ("read_weights", "message", "prepared_bytes", "prepare"))
        arguments = ", ".join([string(interface.weights_file), *companions])
        lines.append(f"static Weights weights({arguments});")
        pointers.append("weights.data()")
    declared = [f"py::object {name}" for name in parameters]
    if interface.ranks:
        declared.append("py::object comm")
        handle = fresh(namer, "handle")
        lines.append('if (comm.is_none()) comm = py::module_::import("mpi4py.MPI").attr("COMM_WORLD");')
        lines.append(f'const MPI_Fint {handle} = comm.attr("py2f")().cast<MPI_Fint>();')
        pointers.append(f"&{handle}")
    lines += [
        f"std::vector<py::array> outputs = {{{', '.join(outputs)}}};",
        f"call({function}_entry, {function}_message, {function}_workspace_bytes({values}),",
        f"     {{{', '.join(pointers)}}}, outputs, {{{values}}}{', true' if module.aliases else ''});",
        f"return {_tree(signature.result)};",
    ]
    return render(
        "jaxtrans_templates",
        "project/python.cpp.jinja",
        interface=interface,
        includes=interface.headers,
        head="\n".join(wrapped(f"py::object run({', '.join(declared)}) {{")),
        lines=[part for line in lines for part in wrapped(line, "  ")],
        keywords=[string(parameter.name) for parameter in signature.parameters],
    )


def _structure_checks(tree: Tree, value: str, label: str) -> Iterator[str]:
    """The statements that refuse a `value` whose containers are not those of `tree`, the outer ones first."""
    if tree is None or isinstance(tree, int) or not any(leaf_paths(tree)):
        return
    if isinstance(tree, dict):
        yield f"require_keys({value}, {string(label)}, py::make_tuple({', '.join(map(_key, tree))}));"
    else:
        yield f"require_items({value}, {string(label)}, {len(tree)});"
    for key, child in tree.items() if isinstance(tree, dict) else enumerate(tree):
        yield from _structure_checks(child, f"{value}[{_key(key)}]", f"{label}[{key!r}]")


def _dtype_name(name: str) -> str:
    """A float0 has no bytes and is never touched."""
    return "bool" if name == "float0" else name


def _key(key: object) -> str:
    """A dict's key, or a position, as a Python object."""
    if isinstance(key, str):
        return f"py::str({string(key)}, {len(key.encode('utf-8', 'replace'))})"
    if isinstance(key, tuple):
        return f"py::make_tuple({', '.join(map(_key, key))})"
    if key is None or isinstance(key, bool):
        return "py::none()" if key is None else f"py::bool_({str(key).lower()})"
    if isinstance(key, int) and abs(key) < 2**31:
        return f"py::int_({key})"
    return f'py::{"int_" if isinstance(key, int) else "float_"}(py::object(py::str("{key!r}")))'


def _tree(tree: Tree) -> str:
    if tree is None or isinstance(tree, int):
        return "py::none()" if tree is None else f"result(outputs[{tree}])"
    if isinstance(tree, dict):
        pairs = [f"py::make_tuple({_key(key)}, {_tree(child)})" for key, child in tree.items()]
        return f"dict(py::make_tuple({', '.join(pairs)}))"
    items = f"py::make_tuple({', '.join(map(_tree, tree))})"
    return f"py::list({items})" if isinstance(tree, list) else items
