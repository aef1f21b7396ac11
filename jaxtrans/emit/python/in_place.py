"""Prints updates in place, and the copies that keep them safe, as `buffers` has planned them."""

import functools
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any

from jaxtrans.emit.python.buffers import Memory, Plan, plan_buffers
from jaxtrans.emit.python.expressions import Expr, Precedence, call, method
from jaxtrans.emit.python.holders import leaves
from jaxtrans.emit.python.printer import Printer, Rule
from jaxtrans.ir import Op, Region


class InPlacePrinter(Printer, ABC):
    """For a library whose arrays can be changed. Its helpers have `_donated(tree, *other_arguments)`."""

    parameters: Sequence[str] = ()
    """Those of the main function."""

    @property
    @abstractmethod
    def memory(self) -> Memory:
        """How the library's arrays share memory."""

    @functools.cached_property
    def plan(self) -> Plan:
        return plan_buffers(self.file.module, self.function, self.memory)

    def is_copied(self, owner: Op[Any] | Region, place: int) -> bool:
        return (owner, place) in (self.plan.copied_results if isinstance(owner, Region) else self.plan.copied_inputs)

    def main_start(self, parameters: Sequence[str]) -> list[str]:
        self.parameters = parameters
        return []

    def received(self, name: str, checked: Expr) -> Expr:
        """A donated argument is copied after all if it is read-only, or overlaps another."""
        module, holder = self.file.module, self.file.trees.parameters[self.parameters.index(name)]
        donated = {module.main.body.params[position] for position in module.aliases.values()}
        if donated.isdisjoint(leaf for _, leaf in leaves(holder.tree)):
            return checked
        return call("_donated", checked, *(other for other in self.parameters if other != name))

    def writable(self, op: Op[Any]) -> str:
        """The variable of an update's result, holding the operand's elements. Read all other inputs first."""
        x = op.inputs[0]
        is_in_place, is_pending, expr = op in self.plan.in_place, x in self.block.pending, self.expr(x)
        is_variable = not is_pending and expr.precedence is Precedence.NAME
        if is_in_place and (self.uses[x] > 1 or x in self.plan.views):
            self.flush()
        if is_in_place and is_variable:
            self.rebind(expr.text, op.output)
            return expr.text
        name = self.name(op.output, x.name or "updated")
        self.write(f"{name} = {expr if is_in_place else method(expr, self.copy_method)}")
        return name


def viewing(rule: Rule) -> Rule:
    """The rule for a view, which is a copy instead if it outlives an update of its base."""

    def copying(p: InPlacePrinter, op: Op[Any]) -> Expr | None:
        expr = rule(p, op)
        return method(expr, p.copy_method) if expr and op.output in p.plan.copied_views else expr

    return copying
