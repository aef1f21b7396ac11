"""A second C interface, with a struct for each tree and a named constant for each size."""

from collections.abc import Sequence

from jaxtrans.emit.names import Namer, identifier
from jaxtrans.emit.templates import render
from jaxtrans.ir import Module, Tree, leaf_paths
from jaxtrans_cpp.codegen.interface import Interface, Parameter
from jaxtrans_cpp.codegen.spelling import comment, fresh, new_namer
from jaxtrans_cpp.codegen.statements import wrapped


def _has_leaves(tree: Tree) -> bool:
    return any(leaf_paths(tree))


class _Structs:
    """Of the arguments, or of the results."""

    def __init__(self, leaves: Sequence[Parameter]) -> None:
        self._leaves = leaves
        self.places: dict[int, str] = {}
        """The C expression of each leaf."""

    def declaration(self, tree: Tree, name: str, place: str) -> list[str]:
        """The lines that declare `name`, which is at `place`, to hold `tree`."""
        if isinstance(tree, int):
            self.places[tree], leaf = place, self._leaves[tree]
            return [f"{leaf.c_type} {name}; /* {comment(str(leaf.type))} */"]
        if isinstance(tree, list | tuple) and all(map(_has_leaves, tree)):
            items = [self.declaration(item, f"{name}[{len(tree)}]", f"{place}[{k}]") for k, item in enumerate(tree)]
            bare = [[line.partition(" /*")[0] for line in item] for item in items]
            if all(item == bare[0] for item in bare):
                return items[0] if all(item == items[0] for item in items) else bare[0]
        return ["struct {", *self.members(tree, f"{place}."), f"}} {name};"]

    def members(self, tree: Tree, prefix: str) -> list[str]:
        assert isinstance(tree, dict | list | tuple)
        children, namer = tree.items() if isinstance(tree, dict) else enumerate(tree), new_namer()
        lines = []
        for key, child in children:
            if _has_leaves(child):
                name = fresh(namer, f"item_{key}" if str(key)[:1].isdigit() else str(key))
                lines += [f"  {line}" for line in self.declaration(child, name, prefix + name)]
        return lines


def structs_header(module: Module, interface: Interface) -> str:
    """The text of `NAME_structs.h`."""
    function, signature, namer = interface.function, module.signature, new_namer()
    for name in (interface.symbol, *interface.sizes):
        namer.reserve(name)
    arguments, results = _Structs(interface.arguments), _Structs(interface.results)
    trees = [*((p.name, p.tree, arguments, interface.arguments) for p in signature.parameters)]
    parameters, structs = [], {}
    for hint, tree, own, leaves in [*trees, ("result", signature.result, results, interface.results)]:
        name = fresh(namer, hint)
        if isinstance(tree, int):
            own.places[tree] = name
            parameters.append(f"{leaves[tree].c_type} {name}")
        elif _has_leaves(tree):
            structs[f"{function}_{name}_tree"] = own.members(tree, f"{name}->")
            parameters.append(f"const {function}_{name}_tree* {name}")
    rest = {
        **dict.fromkeys(interface.sizes, "int64_t"),
        **({"weights": "const void*"} if interface.weights_file else {}),
    }
    rest |= {"workspace": "void*", **({"comm": "MPI_Comm"} if interface.ranks else {})}
    parameters += [f"{c_type} {name}" for name, c_type in rest.items()]
    passed = [own.places[k] for own in (arguments, results) for k in sorted(own.places)]
    return render(
        "jaxtrans_templates",
        "project/structs.h.jinja",
        interface=interface,
        constants=_constants(interface),
        structs=structs,
        lines=[
            *wrapped(f"static inline int {function}_structs({', '.join(parameters)}) {{"),
            *wrapped(f"return {interface.symbol}({', '.join([*passed, *rest])});", "  "),
            "}",
        ],
    )


def _constants(interface: Interface) -> dict[str, int]:
    constants, namer = dict[str, int](), Namer((), ascii_only=True)
    for leaf in (leaf for leaf in interface.arguments + interface.results if leaf.type.shape):
        stem = namer.fresh(identifier(f"{interface.function}_{leaf.path}", ascii_only=True).upper())
        sizes = {"SIZE": leaf.type.size, **{f"SHAPE_{axis}": size for axis, size in enumerate(leaf.type.shape)}}
        constants |= {f"{stem}_{name}": size for name, size in sizes.items() if isinstance(size, int)}
    return constants
