"""Prints the main function, which takes and returns the user's trees."""

import textwrap
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any

from jaxtrans.emit.python import displays, mpi
from jaxtrans.emit.python.expressions import Expr, named, sequence
from jaxtrans.emit.python.holders import Holder, children, leaves
from jaxtrans.emit.python.printer import Printer, indented
from jaxtrans.ir import DType, Value, sizes

_WIDTH = 80
_COUNTERS = ("i", "j", "k")


def main_definition(p: Printer) -> str:
    """The text of the main function."""
    module, trees = p.file.module, p.file.trees
    names = [p.block.namer.fresh(holder.name) for holder in trees.parameters]
    if module.ranks:
        p.block.namer.reserve(module.ranks.parameter)
    documentation = receive_arguments(p, names, trees.result)
    p.print_ops()
    result = p.packed(trees.result)
    is_bare = isinstance(trees.result, tuple) and len(trees.result) > 1 and result.startswith("(")
    p.write(f"return {result[1:-1] if is_bare else result}")
    statements, above = p.finish(p.block), p.main_decorators()
    if ranks := module.ranks:
        names.append(f"{ranks.parameter}=MPI.COMM_WORLD")
        statements, above = mpi.guarded(ranks, statements), [mpi.ON_IMPORT, *above]
    return "\n".join([*above, indented(f"def {module.main.name}({', '.join(names)}):", [documentation, *statements])])


def receive_arguments(p: Printer, names: Sequence[str], result: Any) -> str:
    """Converts and checks the first parameters, which have these `names`. Gives the docstring."""
    holders = dict(zip(names, p.file.trees.parameters))
    p.block.statements += p.main_start(names)
    # By the text of a tree's types: the constant that holds them, if they are too many for a line.
    constants: dict[str, str] = {}
    _convert_arrays(p, {name: holder.tree for name, holder in holders.items() if isinstance(holder.tree, Value)})
    for name, holder in holders.items():
        if any(path and (p.uses[x] or not x.type.is_static) for path, x in leaves(holder.tree)):
            _convert_tree(p, name, holder, constants)
    for holder in p.file.trees.weights:
        p.write(f"{p.target([holder])} = {p.weights_tree(Expr(f'WEIGHTS[{holder.name!r}]'))}")
    bind_sizes(p)
    _check_shapes(p, holders)

    def described(tree: Any) -> str:
        return constants.get(_types(p, tree)) or _text(tree, lambda x: str(x.type))

    return _docstring(
        [f"{name}: {described(holder.tree)}" for name, holder in holders.items()],
        _abridged(result, described),
        p.file.module.notes,
    )


def _abridged(tree: Any, described: Callable[[Any], str]) -> str:
    """A result often has trees like those of the arguments."""
    parts = [described(part) for part in tree] if isinstance(tree, tuple) else []
    return min([described(tree), *[sequence(parts)] * bool(parts)], key=len)


def _text(tree: Any, leaf_text: Callable[[Value], str]) -> str:
    def node(part: Any) -> displays.Node:
        if (parts := children(part)) is None:
            return displays.Part("None" if part is None else leaf_text(part))
        return displays.Display(type(part), tuple((key, node(child)) for key, child in parts))

    return displays.text(node(tree), _COUNTERS)


def _types(p: Printer, tree: Any) -> str:
    """As `_checked` takes them."""

    def leaf_text(x: Value) -> str:
        shape = x.shape if x.type.is_static else ["..."]
        return "None" if x.dtype.kind in ("key", "float0") else sequence([p.dtype(x.dtype), *shape])

    return _text(tree, leaf_text)


def _docstring(given: list[str], result: str, notes: Sequence[str]) -> str:
    text = f"{', '.join(given) or '()'} -> {result}"
    if len(text) > _WIDTH or notes:
        wrapped = [
            textwrap.fill(line, _WIDTH, subsequent_indent="    ", break_on_hyphens=False)
            for line in (*given, f"-> {result}")
        ]
        text = "\n".join([*wrapped, *(["", *notes] if notes else []), ""])
    return '"""' + text.replace("\\", "\\\\").replace('"', '\\"') + '"""'


def _convert_arrays(p: Printer, params: dict[str, Value]) -> None:
    groups: defaultdict[DType, list[str]] = defaultdict(list)
    for name, param in params.items():
        if p.uses[param] or not param.type.is_static:
            p.exprs[param] = named(name)
            p.block.variables[name] = param
            groups[param.dtype] += [name] * (param.dtype.kind not in ("key", "float0"))
    for dtype, group in groups.items():
        if group:
            p.write(f"{', '.join(group)} = {p.cast(dtype, *group)}")


def _convert_tree(p: Printer, name: str, holder: Holder, constants: dict[str, str]) -> None:
    types = _types(p, holder.tree)
    if len(types) > _WIDTH // 2 and types not in constants:
        constants[types] = p.file.namer.reserve(p.block.namer.fresh(f"{name}_types".upper()))
        p.file.globals.append(f"{constants[types]} = {types}")
    if (converted := p.cast_tree(name, constants.get(types, types))).text != name:
        p.write(f"{name} = {converted}")
    p.unpack(holder, name)


def bind_sizes(p: Printer) -> None:
    """Gives each symbolic size a variable."""
    for rule in sizes.definitions([param.type for param in p.function.body.params]):
        size = p.measured(rule)
        name = p.size_names[rule.name] = p.size_names.get(rule.name) or p.block.namer.fresh(rule.name)
        p.write(f"{name} = {size}")


def _check_shapes(p: Printer, holders: dict[str, Holder]) -> None:
    """Sizes are fixed in the code, as in a mean's divisor, so another shape could broadcast to a wrong answer."""
    fixed: defaultdict[str, list[str]] = defaultdict(list)
    for name, holder in holders.items():
        for path, param in leaves(holder.tree):
            shape, label = p.shape(param.shape), name + "".join(f"[{key!r}]" for key in path)
            if param.dtype.kind == "float0" or (path and param.type.is_static and param.dtype.kind != "key"):
                continue
            if param not in p.exprs:
                fixed[shape] += [f"np.shape({name})"] * bool(param.shape and not path)
            elif not param.type.is_static:
                wanted = f"must have {shape} = {{{shape}}}"
                message = (
                    f'{label!r} f" {wanted}"' if path else f'f"{name} has the shape {{{name}.shape}}, but {wanted}"'
                )
                p.write(indented(f"if {p.expr(param)}.shape != {shape}:", [f"raise ValueError({message})"]))
            elif p.file.module.ranks:
                p.write(f"_require_shape({label!r}, {p.expr(param)}, {shape})")
            else:
                fixed[shape].append(f"{p.expr(param)}.shape")
    # A function of scalars alone has no size in it, and may be given arrays.
    if any(given for shape, given in fixed.items() if shape != "()" or any(x.shape for x in p.function.body.params)):
        p.write(f"assert {' and '.join(' == '.join([*given, shape]) for shape, given in fixed.items() if given)}")
