"""Opt-in rewrites of programs that give NaN or inf, or lose their digits, where the mathematics has an answer."""

from jaxtrans.ir import Module, rewrite
from jaxtrans.passes.stabilize.formulas import FormulaRebuilder
from jaxtrans.passes.stabilize.masks import MaskRebuilder
from jaxtrans.passes.stabilize.poles import PoleRebuilder
from jaxtrans.passes.stabilize.repeated_values import with_limits
from jaxtrans.passes.stabilize.rewrites import Rewrite
from jaxtrans.simplify.inline import inline_calls
from jaxtrans.simplify.simplifier import MaskKeeper, simplify

__all__ = ["Rewrite", "stabilize"]


def stabilize(module: Module) -> tuple[Module, list[Rewrite]]:
    """`module` with stable formulas and guards, and what was changed. It should have been built by a `MaskKeeper`."""
    marked = inline_calls(module, lambda _: True, MaskKeeper)
    for rebuilder in (FormulaRebuilder, MaskRebuilder, PoleRebuilder):
        marked = rebuilder(marked).run()
    made = [op.attrs for op in marked.walk() if isinstance(op.attrs, Rewrite)]
    unmarked = simplify(rewrite(marked, lambda _, op: op.inputs if isinstance(op.attrs, Rewrite) else None))
    mended, limits = with_limits(unmarked)
    return (simplify(mended), [*made, *limits]) if made or limits else (simplify(module), [])
