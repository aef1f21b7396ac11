"""Every primitive that has a rule, and those that are refused on purpose. All others go to `foreign`."""

from jaxtrans.frontend import (
    rules_calls,
    rules_control,
    rules_effects,
    rules_elementwise,
    rules_indexing,
    rules_linalg,
    rules_random,
    rules_reductions,
    rules_shapes,
)
from jaxtrans.frontend.rules import Rule

RULES: dict[str, Rule] = {
    **rules_calls.RULES,
    **rules_control.RULES,
    **rules_effects.RULES,
    **rules_elementwise.RULES,
    **rules_indexing.RULES,
    **rules_linalg.RULES,
    **rules_random.RULES,
    **rules_reductions.RULES,
    **rules_shapes.RULES,
}
