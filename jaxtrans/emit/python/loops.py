"""Python's own loops: their carries, and the loops of the user's source."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from jaxtrans.emit.python import displays
from jaxtrans.emit.python.expressions import Expr, Precedence, call, method, named
from jaxtrans.emit.python.holders import Holder, mapped
from jaxtrans.emit.python.printer import Printer, indented
from jaxtrans.ir import Constant, Op, Region, Value
from jaxtrans.ir import attrs as a
from jaxtrans.ir.progressions import progression

_LARGEST_TABLE_ROW = 16


def assign_all(p: Printer, names: Sequence[str], exprs: Sequence[Expr]) -> None:
    """Assigns as if all at once."""
    changes = {name: expr for name, expr in zip(names, exprs) if name != "_" and expr != named(name)}
    assigned: set[str] = set()
    for name, expr in changes.items():
        if assigned & expr.reads:
            p.write(f"{', '.join(changes)} = {', '.join(map(str, changes.values()))}")
            return
        assigned.add(name)
    for name, expr in changes.items():
        p.write(f"{name} = {expr}")


def _suits(loop: Op[Any], variable: str, carry_name: str | None) -> bool:
    """Whether the variable of a carry's first value is right for the later ones too."""
    is_backward = loop.span is not None and loop.span.backward
    return carry_name in (None, variable) and variable.startswith("d_") == is_backward


def start_carries(p: Printer, op: Op[Any], first: int, params: Sequence[Value]) -> list[str]:
    """Variables for the carries, which start as the inputs from `first` on, and which also hold the loop's results."""
    names, statements = [], []
    for place, (param, output) in enumerate(zip(params, op.outputs), first):
        initial, is_copied = op.inputs[place], p.is_copied(op, place)
        is_free, is_unfilled, expr = p.is_last_use(initial), p.inlined(initial, "empty"), p.expr(initial)
        if is_free and _suits(op, expr.text, output.name or param.name):
            names.append(expr.text)
            p.rebind(expr.text, output)
            statements += [f"{expr} = {method(expr, p.copy_method)}"] if is_copied else []
            continue
        names.append(p.name(output, param.name or ("rows" if is_unfilled else "carry")))
        statements.append(f"{names[-1]} = {method(expr, p.copy_method) if is_copied else expr}")
    p.flush()
    for statement in statements:
        p.write(statement)
    return names


def enter_carries(p: Printer, region: Region, params: Sequence[Value], names: Sequence[str]) -> None:
    """In the open block of a loop's body."""
    p.exprs.update(zip(params, map(named, names)))
    p.block.carries.update(zip(names, params))
    p.block.next_carries.update(zip(region.results, names))


def repeat(p: Printer, op: Op[a.Repeat]) -> None:
    """The rule for a loop of the user's."""
    (body,), count, trees = op.regions, op.attrs.carries, p.file.trees
    like = trees.mapped_like.get(op)
    if like is not None and not count and len(body.results) == 1:
        return _tree_map(p, op, like)
    unit, carries = trees.units[body], start_carries(p, op, 0, body.params[:count])
    sources = (
        [p.packer.text(mapped(items.__getitem__, like), exact=True) for items in op.attrs.lists(op.inputs)]
        if like
        else []
    )
    items = _Items(p, op) if like is None else None
    lists = [p.block.namer.fresh(holder.name) for holder in trees.received[op]]
    for name in lists:
        p.write(f"{name} = []")
    with p.inside(body) as block:
        if items:
            header = items.enter()
        else:
            leaves = [f"_leaves({source})" for source in sources]
            targets = ", ".join(p.name(param, "leaf") for param in unit.params)
            header = f"for {targets} in {call('zip', *leaves) if len(leaves) > 1 else leaves[0]}:"
        enter_carries(p, body, body.params[:count], carries)
        p.print_ops()
        for name, made in zip(lists, p.returned_trees(unit)):
            p.write(f"{name}.insert(0, {made})" if op.attrs.reverse else f"{name}.append({made})")
        assign_all(p, carries, p.results(body, range(count)))
    for name, holder in zip(lists, trees.received[op]):
        p.packer.bind(holder, name)
    p.write(indented(header, p.finish(block)))
    for name in lists if like is not None else ():
        p.write(f"{name} = _like({sources[0]}, {name})")
    return None


def _tree_map(p: Printer, op: Op[a.Repeat], like: Any) -> None:
    (body,), (holder,) = op.regions, p.file.trees.received[op]
    sources = [p.packer.text(mapped(items.__getitem__, like), exact=True) for items in op.attrs.lists(op.inputs)]
    with p.inside(body) as block:
        parameters = ", ".join(p.name(param, "leaf") for param in body.params)
        p.print_ops()
        (result,) = p.results(body)
    function = f"lambda {parameters}: {result}"
    if block.statements:
        function = p.block.namer.fresh(f"{holder.name}_leaf")
        p.write(indented(f"def {function}({parameters}):", [*p.finish(block), f"return {result}"]))
    p.write(f"{p.packer.bind(holder, p.block.namer.fresh(holder.name))} = {call('_tree_map', function, *sources)}")


class _Items:
    """How the steps of a loop come by the items of its lists: by a formula, from a table, or by an index or a key."""

    def __init__(self, p: Printer, op: Op[a.Repeat]) -> None:
        """Writes what has to come before the loop."""
        self._p, self._op, unit = p, op, p.file.trees.units[op.regions[0]]
        self._counter = p.block.namer.child().fresh(next(iter(p.packer.counters), "i"))
        columns = dict(zip(unit.parameters, zip(*(unit.arguments(inputs) for _, inputs, _ in unit.runs))))
        tables = {holder: column for holder, column in columns.items() if all(map(_suits_table, column))}
        nodes = {
            holder: [p.packer.node(tree, False) for tree in column]
            for holder, column in columns.items()
            if holder not in tables
        }
        counts = [
            *map(displays.varying_numbers, nodes.values()),
            *(_whole_numbers(column) for column in tables.values()),
        ]
        first = next((n[0] for n in counts if n and n == list(range(n[0], n[0] + op.attrs.length))), 0)
        self._numbers = range(first, first + op.attrs.length)
        self._exprs = {holder: self._constant(column) for holder, column in tables.items()}
        self._exprs |= {holder: self._indexed(holder, columns[holder], each) for holder, each in nodes.items()}

    def _constant(self, column: Sequence[Constant]) -> Expr:
        if (formula := progression(column, self._numbers.start)) is None:
            table = self._p.variable(
                Constant(np.stack([item.array for item in column]), name=column[0].name or "steps")
            )
            return Expr(f"{table.atom}[{displays.linear(1, self._counter, -self._numbers.start)}]")
        text, ends = displays.linear(formula[0], self._counter, formula[1]), sorted(x.array.item() for x in column)
        level = Precedence.NAME if text == self._counter else Precedence.SUM if formula[1] else Precedence.PRODUCT
        return Expr(text, level, True, (ends[0], ends[-1]) if column[0].dtype.is_integer else None)

    def _indexed(self, holder: Holder, column: Sequence[Any], nodes: Sequence[displays.Node]) -> Expr:
        p = self._p
        text = displays.common_text(
            nodes, self._numbers, self._counter, [c for c in p.packer.counters if c != self._counter]
        )
        if text is None:
            name = p.block.namer.fresh(
                f"{holder.tree.name or 'item'}_list" if isinstance(holder.tree, Value) else f"{holder.name}_list"
            )
            p.write(f"{name} = {p.packer.text(list(column))}")
            text = f"{name}[{displays.linear(1, self._counter, -self._numbers.start)}]"
        return Expr(text)

    def enter(self) -> str:
        """Binds the items in the open block, and gives the loop's header."""
        p = self._p
        p.block.namer.reserve(self._counter)
        for holder, expr in self._exprs.items():
            value = holder.tree
            if isinstance(value, Value) and (p.uses[value] == 1 or expr.precedence is Precedence.NAME):
                p.exprs[value] = replace(expr, reads=frozenset([self._counter]))
            elif isinstance(value, Value):
                p.write(f"{p.name(value, 'item')} = {expr}")
                p.exprs[value] = named(p.exprs[value].text, is_weak=expr.is_weak, limits=expr.limits)
            elif p.file.trees.is_only_passed_on(holder):
                p.packer.bind(holder, expr.text)
            else:
                p.write(f"{p.target([holder])} = {expr}")
        steps = displays.counting(self._numbers[:: -1 if self._op.attrs.reverse else 1])
        return f"for {self._counter if self._exprs else '_'} in {steps}:"


def _suits_table(item: Any) -> bool:
    return isinstance(item, Constant) and item.array.size <= _LARGEST_TABLE_ROW


def _whole_numbers(column: Sequence[Constant]) -> list[int] | None:
    return [int(item.array) for item in column] if column[0].dtype.is_integer and not column[0].shape else None
