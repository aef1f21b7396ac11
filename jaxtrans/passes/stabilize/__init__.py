"""Opt-in rewrites of programs that give NaN or inf, or lose their digits, where the mathematics has an answer."""

from collections.abc import Sequence
from typing import Any

from jaxtrans.ir import Module, rewrite
from jaxtrans.passes.rewrites import Rewrite
from jaxtrans.passes.stabilize.formulas import FormulaRebuilder
from jaxtrans.passes.stabilize.masks import MaskRebuilder
from jaxtrans.passes.stabilize.poles import PoleRebuilder
from jaxtrans.passes.stabilize.rebuilding import Rebuilder
from jaxtrans.passes.stabilize.repeated_values import with_limits
from jaxtrans.passes.stabilize.sigmoids import with_exact_sigmoid_differences
from jaxtrans.simplify.inline import inline_calls
from jaxtrans.simplify.simplifier import MaskKeeper, simplify

__all__ = ["guard_masks", "stabilize"]


def stabilize(module: Module) -> tuple[Module, list[Rewrite]]:
    """`module` with stable formulas and guards, and what was changed. It should have been built by a `MaskKeeper`."""
    rebuilt, made = _rebuilt(
        with_exact_sigmoid_differences(_inlined(module)), [FormulaRebuilder, MaskRebuilder, PoleRebuilder]
    )
    mended, limits = with_limits(rebuilt)
    return simplify(mended if made or limits else module), [*made, *limits]


def guard_masks(module: Module) -> tuple[Module, list[Rewrite]]:
    """The part of `stabilize` that mends masked NaNs."""
    return _rebuilt(_inlined(module), [MaskRebuilder])


def _inlined(module: Module) -> Module:
    return inline_calls(module, lambda _: True, MaskKeeper)


def _rebuilt(module: Module, rebuilders: Sequence[type[Rebuilder[Any]]]) -> tuple[Module, list[Rewrite]]:
    marked = module
    for rebuilder in rebuilders:
        marked = rebuilder(marked).run()
    made = [op.attrs for op in marked.walk() if isinstance(op.attrs, Rewrite)]
    return simplify(rewrite(marked, lambda _, op: op.inputs if isinstance(op.attrs, Rewrite) else None)), made
