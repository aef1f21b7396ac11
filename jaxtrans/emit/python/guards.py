"""Prints the statements with which the main function converts its arguments, and refuses wrong ones.

    n = _symbolic_size("x", x, "(n, 3)", axis=0)
    x = _checked("x", x, np.float32, (n, 3))
    params = _checked_tree("params", params, PARAMS_TYPES)

Sizes are fixed in the code, as in a mean's divisor, so another shape could broadcast to a wrong answer.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from jaxtrans.emit.python import displays
from jaxtrans.emit.python.expressions import call, named, sequence
from jaxtrans.emit.python.holders import Holder, Path, children, leaves
from jaxtrans.emit.python.printer import Printer, indented
from jaxtrans.ir import Value, dims, sizes

_LONGEST_INLINED_TABLE = 40
_COUNTERS = ("i", "j", "k")


class TypeTables:
    """The types of the arguments that are trees, each leaf as (dtype, *shape)."""

    def __init__(self, p: Printer) -> None:
        self._p = p
        self._names: dict[str, str] = {}

    def expression(self, name: str, tree: Any) -> str:
        """The table for the argument `name`. A long one becomes a constant, unless it depends on the call."""
        text = self._text(tree)
        if len(text) > _LONGEST_INLINED_TABLE and _is_static(tree) and text not in self._names:
            self._names[text] = self._p.file.namer.reserve(self._p.block.namer.fresh(f"{name}_types".upper()))
            self._p.file.globals.append(f"{self._names[text]} = {text}")
        return self._names.get(text, text)

    def name_of(self, tree: Any) -> str | None:
        """The constant that has the types of `tree`, if there is one."""
        return self._names.get(self._text(tree)) if _is_static(tree) else None

    def _text(self, tree: Any) -> str:
        def leaf_text(x: Value) -> str:
            return sequence([self._p.dtype(x.dtype), *map(self._p.dim, x.shape)]) if _holds_numbers(x) else "None"

        return tree_text(tree, leaf_text, _COUNTERS if _is_static(tree) else self._p.packer.counters)


def tree_text(tree: Any, leaf_text: Callable[[Value], str], counters: Sequence[str] = _COUNTERS) -> str:
    """The containers of `tree` around the text of each leaf."""

    def node(part: Any) -> displays.Node:
        if (parts := children(part)) is None:
            return displays.Part("None" if part is None else leaf_text(part))
        return displays.Display(type(part), tuple((key, node(child)) for key, child in parts))

    return displays.text(node(tree), counters)


def check_arguments(p: Printer, holders: Mapping[str, Holder]) -> TypeTables:
    """Makes the symbolic sizes and the leaves of the parameters readable. `holders` has those by their names."""
    labels = {x: _label(name, path) for name, holder in holders.items() for path, x in leaves(holder.tree)}
    _measure_sizes(p, labels)
    tables = TypeTables(p)
    for name, holder in holders.items():
        if isinstance(holder.tree, Value):
            _check_array(p, name, holder.tree)
        elif any(leaves(holder.tree)):
            _check_tree(p, name, holder, tables)
    return tables


def _label(name: str, path: Path) -> str:
    """A leaf, as an expression and in messages."""
    return displays.text(displays.Part(name, path), ())


def _holds_numbers(x: Value) -> bool:
    return x.dtype.kind not in ("key", "float0")


def _is_static(tree: Any) -> bool:
    return all(x.type.is_static for _, x in leaves(tree))


def _measure_sizes(p: Printer, labels: Mapping[Value, str]) -> None:
    """Gives each symbolic size a variable, and checks the constraints on them."""
    params = list(labels)
    rules = sizes.definitions([param.type for param in params])
    for rule in rules:
        param, name = params[rule.leaf], p.block.namer.fresh(rule.name)
        size = call(
            "_symbolic_size",
            repr(labels[param]),
            labels[param],
            repr(sequence(list(param.shape))),
            axis=rule.axis,
            offset=None if rule.offset == 0 else p.dim(rule.offset),
            scale=None if rule.scale == 1 else rule.scale,
        )
        p.size_names[rule.name] = name
        p.write(f"{name} = {size}")
    origins = {rule.name: labels[params[rule.leaf]] for rule in rules}
    for constraint in p.file.module.signature.constraints:
        _check_constraint(p, constraint, origins)


def _check_constraint(p: Printer, constraint: sizes.Constraint, origins: Mapping[str, str]) -> None:
    """`origins` has the argument that each size is taken from."""
    variables = dims.variables(constraint.difference)
    if not variables or not origins.keys() >= set(variables):
        return
    found = " and ".join(f"{name} = {{{p.size_names[name]}}} in {_escaped(origins[name])}" for name in variables)
    message = f"this function needs {_escaped(constraint.text)}, but {found}"
    is_broken = f"{p.dim(constraint.difference)} {'!=' if constraint.is_equality else '<'} 0"
    p.write(indented(f"if {is_broken}:", [f"raise ValueError(f{message!r})"]))


def _escaped(text: str) -> str:
    """As plain text in an f-string."""
    return text.replace("{", "{{").replace("}", "}}")


def _check_array(p: Printer, name: str, param: Value) -> None:
    p.exprs[param] = named(name)
    p.block.variables[name] = param
    if _holds_numbers(param):
        checked = p.received(name, p.cast_argument(name, param.dtype, p.shape(param.shape)))
        p.write(f"{name} = {checked}" if p.uses[param] else checked.text)
    elif param.dtype.kind == "key":
        _check_keys(p, name, param)


def _check_keys(p: Printer, label: str, param: Value) -> None:
    p.write(call("_shaped", repr(label), label, p.shape(param.shape)).text)


def _check_tree(p: Printer, name: str, holder: Holder, tables: TypeTables) -> None:
    checked = p.received(name, p.cast_tree(name, tables.expression(name, holder.tree)))
    is_used = any(p.uses[x] for _, x in leaves(holder.tree))
    if checked.text != name:
        p.write(f"{name} = {checked}" if is_used else checked.text)
    for path, param in leaves(holder.tree):
        if param.dtype.kind == "key":
            _check_keys(p, _label(name, path), param)
    if is_used:
        p.unpack(holder, name)
