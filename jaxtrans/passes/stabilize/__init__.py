"""Opt-in rewrites of programs that give NaN or inf, or lose their digits, where the mathematics has an answer."""

from jaxtrans.ir import Module, rewrite
from jaxtrans.passes.stabilize.formulas import FormulaRebuilder
from jaxtrans.passes.stabilize.masks import MaskRebuilder
from jaxtrans.passes.stabilize.rewrites import Rewrite
from jaxtrans.simplify.inline import inline_calls
from jaxtrans.simplify.simplifier import MaskKeeper, simplify

__all__ = ["Rewrite", "stabilize"]


def stabilize(module: Module) -> tuple[Module, list[Rewrite]]:
    """`module` with stable formulas and guards, and what was changed. It should have been built by a `MaskKeeper`."""
    marked = MaskRebuilder(FormulaRebuilder(inline_calls(module, lambda _: True, MaskKeeper)).run()).run()
    made = list({str(op.attrs): op.attrs for op in marked.walk() if isinstance(op.attrs, Rewrite)}.values())
    unmarked = rewrite(marked, lambda _, op: op.inputs if isinstance(op.attrs, Rewrite) else None) if made else module
    return simplify(unmarked), made
