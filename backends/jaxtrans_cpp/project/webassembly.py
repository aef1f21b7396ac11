"""What JavaScript and TypeScript need to know of a program. `web/runtime.mjs` reads the description."""

import json
from collections.abc import Callable, Sequence
from typing import Any

from jaxtrans import loops
from jaxtrans.emit.names import Namer
from jaxtrans.emit.templates import render
from jaxtrans.ir import Dim, Module, Tree, Type, dims, leaf_paths
from jaxtrans_cpp.codegen.interface import Interface, Parameter
from jaxtrans_cpp.codegen.spelling import C_TYPES, comment

_KEYWORDS = """arguments await break case catch class const continue debugger default delete do else enum eval export
extends false finally for function if implements import in instanceof interface let new null package private protected
public return static super switch this throw true try typeof var void while with yield""".split()
_SIZE_FUNCTIONS = {
    "floordiv": "Math.floor(({0}) / ({1}))",
    "mod": "((({0}) % ({1}) + ({1})) % ({1}))",
    "min": "Math.min({0}, {1})",
    "max": "Math.max({0}, {1})",
}
# The element of each dtype's array, where the name alone does not say it.
_ELEMENTS = {
    "bool": "Uint8",
    "int64": "BigInt64",
    "uint64": "BigUint64",
    "float16": "Uint16",
    "bfloat16": "Uint16",
    "complex64": "Float32",
    "complex128": "Float64",
}


def web_files(module: Module, interface: Interface) -> dict[str, str]:
    """Those from which the build makes `NAME.mjs` and `NAME.d.ts`."""
    signature, sizes = module.signature, loops.symbolic_sizes(module)
    description = render(
        "jaxtrans_templates",
        "web/program.mjs.jinja",
        interface=interface,
        exported=_exported(interface),
        weights=json.dumps(interface.weights_file),
        sizes=json.dumps(sizes),
        parameters=[
            f"[{json.dumps(p.name)}, {_tree(p.tree if _has_leaves(p.tree) else None)}]" for p in signature.parameters
        ],
        result=_tree(signature.result),
        inputs=[_leaf(argument, sizes) for argument in interface.arguments],
        outputs=[_leaf(result, sizes) for result in interface.results],
    )
    return {f"programs/{interface.name}.mjs": description, f"programs/{interface.name}.d.ts": _types(module, interface)}


def _has_leaves(tree: Tree) -> bool:
    return any(leaf_paths(tree))


def _exported(interface: Interface) -> str:
    """JavaScript takes an object with a method `then` for a promise."""
    return "then_function" if interface.name == "then" else interface.name


def _entries(tree: dict[Any, Tree]) -> list[tuple[str, Tree]]:
    """With each key as a string literal. Only `repr` tells 1 from "1"."""
    spell = str if len(set(map(str, tree))) == len(tree) else repr
    return [(json.dumps(spell(key)), child) for key, child in tree.items()]


def _tree(tree: Tree) -> str:
    if tree is None or isinstance(tree, int):
        return json.dumps(tree)
    if isinstance(tree, dict):
        return f"new Map([{', '.join(f'[{key}, {_tree(child)}]' for key, child in _entries(tree))}])"
    return f"[{', '.join(map(_tree, tree))}]"


def _is_scalar(type_: Type) -> bool:
    return not type_.shape and type_.dtype.name in C_TYPES


def _leaf(leaf: Parameter, sizes: Sequence[str]) -> str:
    dtype = leaf.type.dtype
    length = leaf.type.size * {"complex": 2, "float0": 0}.get(dtype.kind, 1)
    fields = {"path": leaf.path, "type": str(leaf.type), "dtype": dtype.name, "isScalar": _is_scalar(leaf.type)}
    texts = [f"{name}: {json.dumps(value)}" for name, value in fields.items() if value]
    texts.append(f"length: ({'' if isinstance(length, int) else 'sizes'}) => {_formula(length, sizes)}")
    if leaf.role == "argument" and isinstance(length, dims.Symbolic):
        factors = {factor for monomial, _ in length.terms for factor in monomial}
        if factors <= set(sizes):
            texts.append(f"tells: {sorted(k for k, size in enumerate(sizes) if size in factors)}")
    return f"{{ {', '.join(texts)} }}"


def _formula(dim: Dim, sizes: Sequence[str]) -> str:
    def factor_text(factor: dims.Factor) -> str:
        if isinstance(factor, str):
            return f"sizes[{sizes.index(factor)}]"
        return _SIZE_FUNCTIONS[factor.function].format(_formula(factor.left, sizes), _formula(factor.right, sizes))

    return dims.render(dim, factor_text)


def _types(module: Module, interface: Interface) -> str:
    signature, namer = module.signature, Namer(_KEYWORDS, ascii_only=True)
    parameters = [
        f"{namer.fresh(p.name)}: "
        + (_tree_type(p.tree, lambda k: _leaf_type(interface.arguments[k])) if _has_leaves(p.tree) else "unknown")
        for p in signature.parameters
    ]
    if sizes := loops.symbolic_sizes(module):
        parameters.append(
            f"{namer.fresh('sizes')}?: {{ {'; '.join(f'{json.dumps(size)}?: number' for size in sizes)} }}"
        )
    return render(
        "jaxtrans_templates",
        "web/program.d.ts.jinja",
        interface=interface,
        exported=_exported(interface),
        descriptions=[comment(f"{p.path}: {p.type}") for p in interface.arguments + interface.results],
        parameters=parameters,
        result=_tree_type(signature.result, lambda k: _leaf_type(interface.results[k])),
    )


def _tree_type(tree: Tree, leaf_type: Callable[[int], str]) -> str:
    if tree is None or isinstance(tree, int):
        return "null" if tree is None else leaf_type(tree)
    if isinstance(tree, dict):
        return f"{{ {'; '.join(f'{key}: {_tree_type(child, leaf_type)}' for key, child in _entries(tree))} }}"
    return f"[{', '.join(_tree_type(child, leaf_type) for child in tree)}]"


def _leaf_type(leaf: Parameter) -> str:
    dtype = leaf.type.dtype
    if dtype.kind == "float0":
        return "null"
    if not _is_scalar(leaf.type):
        return f"{_ELEMENTS.get(dtype.name, dtype.name.capitalize())}Array"
    if dtype.is_integer and dtype.bits == 64:
        return "bigint | number" if leaf.role == "argument" else "bigint"
    return "boolean" if dtype.kind == "bool" else "number"
