"""Prints the main function, which takes and returns the user's trees."""

from collections import defaultdict
from typing import Any

from jaxtrans.emit.python import mpi
from jaxtrans.emit.python.expressions import named, sequence
from jaxtrans.emit.python.printer import FunctionPrinter, indented
from jaxtrans.ir import DType, Module, Tree, leaf_paths, sizes

_WIDTH = 80


def main_definition(p: FunctionPrinter, module: Module) -> str:
    """The text of the main function."""
    signature = module.signature
    names = [p.block.namer.fresh(parameter.name) for parameter in signature.parameters]
    if module.ranks:
        p.block.namer.reserve(module.ranks.parameter)
    p.block.statements += [_docstring(module, names), *p.main_checks()]
    _convert_arguments(p, module, names)
    _bind_sizes(p, module)
    _check_shapes(p, module, names)
    p.print_ops()
    result = tree_text(signature.result, list(map(str, p.main_results())))
    is_bare = isinstance(signature.result, tuple) and len(signature.result) > 1
    p.write(f"return {result[1:-1] if is_bare else result}")
    (docstring, *statements), above = p.finish(p.block), p.main_decorators()
    if ranks := module.ranks:
        names.append(f"{ranks.parameter}=MPI.COMM_WORLD")
        statements, above = mpi.guarded(ranks, statements), [mpi.ON_IMPORT, *above]
    return "\n".join([*above, indented(f"def {module.main.name}({', '.join(names)}):", [docstring, *statements])])


def tree_text(tree: Tree, leaves: list[str]) -> str:
    """A display of `tree` with the given text at each leaf."""
    if isinstance(tree, int):
        return leaves[tree]
    if isinstance(tree, dict):
        return "{" + ", ".join(f"{_key_text(key)}: {tree_text(child, leaves)}" for key, child in tree.items()) + "}"
    if tree is None:
        return "None"
    children = [tree_text(child, leaves) for child in tree]
    return sequence(children) if isinstance(tree, tuple) else f"[{', '.join(children)}]"


def _key_text(key: Any) -> str:
    if isinstance(key, tuple):
        return sequence([_key_text(part) for part in key])
    return f'float("{key}")' if isinstance(key, float) and repr(key)[-1].isalpha() else repr(key)


def _docstring(module: Module, names: list[str]) -> str:
    body, signature = module.main.body, module.signature
    params, results = ([str(value.type) for value in values] for values in (body.params, body.results))
    given = [f"{name}: {tree_text(parameter.tree, params)}" for name, parameter in zip(names, signature.parameters)]
    returned = f"-> {tree_text(signature.result, results)}"
    text = f"{', '.join(given) or '()'} {returned}"
    if len(text) > _WIDTH or module.notes:
        text = "\n".join([*given, returned, *(["", *module.notes] if module.notes else []), ""])
    return '"""' + text.replace("\\", "\\\\").replace('"', '\\"') + '"""'


def _convert_arguments(p: FunctionPrinter, module: Module, names: list[str]) -> None:
    params = module.main.body.params
    whole: defaultdict[DType, list[str]] = defaultdict(list)
    nested = []
    for name, parameter in zip(names, module.signature.parameters):
        for position, path in leaf_paths(parameter.tree):
            param = params[position]
            is_converted = param.dtype.kind not in ("key", "float0")
            if not p.uses[param] and param.type.is_static:
                continue
            if path:
                place = name + "".join(f"[{_key_text(key)}]" for key in path)
                nested.append(f"{p.name(param)} = {f'{p.dtype(param.dtype)}({place})' if is_converted else place}")
                continue
            p.exprs[param] = named(name)
            p.block.variables[name] = param
            if is_converted:
                whole[param.dtype].append(name)
    for dtype, group in whole.items():
        converted = f"map({p.dtype(dtype)}, {sequence(group)})" if len(group) > 1 else f"{p.dtype(dtype)}({group[0]})"
        p.write(f"{', '.join(group)} = {converted}")
    p.block.statements += nested


def _bind_sizes(p: FunctionPrinter, module: Module) -> None:
    for rule in sizes.definitions([param.type for param in module.main.body.params]):
        size = p.measured(rule)
        name = p.size_names[rule.name] = p.block.namer.fresh(rule.name)
        p.write(f"{name} = {size}")


def _check_shapes(p: FunctionPrinter, module: Module, names: list[str]) -> None:
    """Sizes are fixed in the code, as in a mean's divisor, so another shape could broadcast to a wrong answer."""
    fixed: defaultdict[str, list[str]] = defaultdict(list)
    for param in (param for param in module.main.body.params if param in p.exprs and param.dtype.kind != "float0"):
        name, shape = p.expr(param).text, p.shape(param.shape)
        if not param.type.is_static:
            message = f'f"{name} has the shape {{{name}.shape}}, but must have {shape} = {{{shape}}}"'
            p.write(indented(f"if {name}.shape != {shape}:", [f"raise ValueError({message})"]))
        elif module.ranks:
            p.write(f'_require_shape("{name}", {name}, {shape})')
        else:
            fixed[shape].append(f"{name}.shape")
    for name, parameter in zip(names, module.signature.parameters):
        whole = module.main.body.params[parameter.tree] if isinstance(parameter.tree, int) else None
        if whole and whole.shape and whole not in p.exprs:
            fixed[p.shape(whole.shape)].append(f"np.shape({name})")
    # A function of scalars alone has no size in it, and may be given arrays.
    if fixed.keys() - {"()"}:
        p.write(f"assert {' and '.join(' == '.join([*given, shape]) for shape, given in fixed.items())}")
