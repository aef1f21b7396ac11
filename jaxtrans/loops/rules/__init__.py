"""The rule that lowers each op."""

from jaxtrans.loops.lowering import Rule
from jaxtrans.loops.rules import (
    control,
    convolutions,
    elementwise,
    indexing,
    parallel,
    products,
    reductions,
    routines,
    sorting,
    tiles,
    views,
)

RULES: dict[str, Rule] = {
    name: rule
    for group in (
        control,
        convolutions,
        elementwise,
        indexing,
        parallel,
        products,
        reductions,
        routines,
        sorting,
        tiles,
        views,
    )
    for name, rule in group.RULES.items()
}
