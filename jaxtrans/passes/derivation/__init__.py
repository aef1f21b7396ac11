"""Rewrites a derivative as a person would have derived it, for targets whose source is read rather than compiled.

Results stay the same up to the order of sums, and the sign of a zero that nothing was added to.
"""

from collections.abc import Callable
from typing import Any

from jaxtrans.ir import Module, Op
from jaxtrans.passes.derivation.contributions import with_own_contributions
from jaxtrans.passes.derivation.entries import with_entries_listed
from jaxtrans.passes.derivation.factors import with_factors_beside_their_uses
from jaxtrans.passes.derivation.residuals import with_cheap_residuals_recomputed
from jaxtrans.passes.derivation.updates import with_updates
from jaxtrans.passes.structure.landmarks import landmarks
from jaxtrans.spmd.meshes import is_parallel


def as_derived(module: Module, supports: Callable[[Op[Any]], bool], *, drop_zeros: bool, keeps_padding: bool) -> Module:
    """A program for several devices or ranks stays as it is."""
    if module.ranks or any(map(is_parallel, module.walk())):
        return module
    module = with_entries_listed(module, drop_zeros)
    if not any(op.span and op.span.backward for op in module.walk()):
        return module
    routines = {routine for routine in landmarks(module) if routine.owner == "user"}
    module = with_own_contributions(module, routines)
    if not keeps_padding:
        module = with_updates(module, supports, routines)
    return with_factors_beside_their_uses(with_cheap_residuals_recomputed(module))
