"""Every primitive that has a rule, and those that are refused on purpose. All others go to `foreign`."""

from jaxtrans.frontend.rules import (
    calls,
    control,
    effects,
    elementwise,
    indexing,
    linalg,
    mpi,
    parallel,
    random,
    reductions,
    shapes,
)
from jaxtrans.frontend.rules.rule import CannotTranslateError, Results, Rule, Step

REFUSED = {
    "calls back into Python or native code": " ".join(effects.HOST_CALLS),
    "has no fixed result; use jax.random": "rng_uniform",
    "runs on a GPU only": """scaled_matmul coo_spmm coo_spmv csr_spmm csr_spmv
        dot_product_attention_bwd dot_product_attention_fwd
        dot_product_attention_fp8_bwd dot_product_attention_fp8_fwd dot_product_attention_bwd_wrapper
        dot_product_attention_fwd_wrapper dot_product_attention_fp8_bwd_wrapper
        dot_product_attention_fp8_fwd_wrapper""",
    "runs on a TPU only": "dynamic_update_slice_async_start dynamic_update_slice_async_done",
    "is a product with block scales or structured sparsity": "dot_general_ext",
    "is a collective that JAX cannot run on a CPU": """all_gather_start all_gather_done all_gather_reduced_start
        all_to_all_start all_to_all_done pbroadcast_start pbroadcast_done pbroadcast_dynamic ppermute_start
        ppermute_done psum_start psum_done psum_invariant_start reduce_scatter_start reduce_scatter_done psend precv
        unreduced_psum_start unreduced_reduce_scatter_start ragged_all_to_all""",
    "is internal to JAX, and no public function leaves it in a program": """create_linear custom_jvp_call_jaxpr
        custom_lin call_hi_primitive_linearized select_and_scatter shape_assertion to_edtype from_edtype core_map
        unreachable""",
    "holds Python objects that change": "new_box box_get box_set new_log log_extend log_read",
}
"""By reason, the primitives that have no translation."""


def _refusal(reason: str) -> Rule:
    def rule(step: Step, **_: object) -> Results:
        raise CannotTranslateError(f"{step.eqn.primitive.name}, which {reason}")

    return rule


RULES: dict[str, Rule] = {
    **{name: _refusal(reason) for reason, names in REFUSED.items() for name in names.split()},
    **calls.RULES,
    **control.RULES,
    **effects.RULES,
    **elementwise.RULES,
    **indexing.RULES,
    **linalg.RULES,
    **mpi.RULES,
    **parallel.RULES,
    **random.RULES,
    **reductions.RULES,
    **shapes.RULES,
}
