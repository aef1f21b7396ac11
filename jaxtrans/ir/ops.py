"""The ops of the IR.

An op means what the `jax.lax` function of its name means, unless a comment or `attrs` says more.
"""

from dataclasses import dataclass

from jaxtrans.ir import attrs as a


@dataclass(frozen=True)
class OpKind:
    """What all ops of one name share."""

    attrs: type | None = None
    arity: int | None = None
    """The number of inputs, if it is fixed."""
    elementwise: bool = False
    """Inputs broadcast against each other as in NumPy, and every output has the broadcast shape."""
    has_effect: bool = False
    """It runs, in order, even if nothing uses its outputs."""


def _each(names: str, kind: OpKind) -> dict[str, OpKind]:
    return dict.fromkeys(names.split(), kind)


OPS: dict[str, OpKind] = {
    # `round` takes halves away from zero. `convert` goes to the output's dtype; float to integer saturates.
    **_each(
        """abs neg sign floor ceil round round_even square sqrt rsqrt cbrt exp exp2 expm1 log log2 log1p logistic
        sin cos tan asin acos atan sinh cosh tanh asinh acosh atanh erf erfc erf_inv lgamma digamma bessel_i0e
        bessel_i1e is_finite not clz population_count real imag conj convert stop_gradient""",
        OpKind(arity=1, elementwise=True),
    ),
    "integer_pow": OpKind(a.Exponent, 1, elementwise=True),
    "reduce_precision": OpKind(a.FloatFormat, 1, elementwise=True),
    # Both inputs have one dtype, except that the exponent of `pow` may be an integer.
    **_each(
        """add sub mul div rem pow max min atan2 nextafter complex and or xor mulhi shift_left shift_right_logical
        shift_right_arithmetic eq ne lt le gt ge igamma igammac igamma_grad_a polygamma zeta""",
        OpKind(arity=2, elementwise=True),
    ),
    # where(condition, if_true, if_false), clamp(low, x, high), betainc(a, b, x), fma(a, b, c)
    **_each("where clamp betainc fma", OpKind(arity=3, elementwise=True)),
    # threefry2x32(key0, key1, x0, x1) has two outputs.
    "threefry2x32": OpKind(arity=4, elementwise=True),
    "rng_bit_generator": OpKind(a.RandomBlock, 1),
    # These take the shape or dtype to make from their output. `broadcast` is NumPy's broadcast_to, `iota` counts
    # from 0, `eye` is the 2-D identity, and `empty` is an array that is wholly written before it is read.
    **_each("reshape broadcast bitcast", OpKind(arity=1)),
    **_each("iota eye empty", OpKind(arity=0)),
    "dimension": OpKind(a.Size, 0),
    # Between typed keys and their uint32 data. Only a backend with `traces_jax` sees keys.
    **_each("key_data wrap_key", OpKind(arity=1)),
    **_each("transpose rev", OpKind(a.Axes, 1)),
    **_each("concatenate stack", OpKind(a.Axis)),
    "slice": OpKind(a.Slice, 1),
    "pad": OpKind(a.Pad, 2),
    # dynamic_slice(x, *starts) and update_slice(x, update, *starts). Starts are integer scalars, and the update has
    # x's rank.
    "dynamic_slice": OpKind(a.DynamicSlice),
    "update_slice": OpKind(a.UpdateSlice),
    # `put` writes in order, and its updates broadcast.
    "take": OpKind(a.Take),
    "put": OpKind(a.Put),
    "gather": OpKind(a.Gather, 2),
    "scatter": OpKind(a.Scatter, 3),
    **_each("reduce_sum reduce_prod reduce_max reduce_min reduce_and reduce_or reduce_xor", OpKind(a.Axes, 1)),
    **_each("argmax argmin", OpKind(a.Axis, 1)),
    # reduce(*operands, *initial) and reduce_window(...) have a region from two lists of scalars to one.
    "reduce": OpKind(a.Axes),
    "reduce_window": OpKind(a.Window),
    **_each("window_sum window_max window_min", OpKind(a.Window, 1)),
    # select_and_scatter_add(source, operand) and select_and_gather_add(tangents, operand)
    **_each("select_and_scatter_add select_and_gather_add", OpKind(a.WindowChoice, 2)),
    **_each("cumsum cumprod cummax cummin cumlogsumexp", OpKind(a.Cumulative, 1)),
    "sort": OpKind(a.Sort),
    "top_k": OpKind(a.TopK, 1),
    # The operands and the result of `dot` and `conv` have one dtype, unless the backend has `traces_jax`.
    "dot": OpKind(a.Dot, 2),
    "conv": OpKind(a.Conv, 2),
    "fft": OpKind(a.Fft, 1),
    # Linear algebra, on any leading batch axes, with the outputs of JAX's primitives in their order:
    # lu -> (lu, pivots, permutation); qr -> (q, r[, p]); svd -> (s[, u, vt]); eigh -> (vectors, values), ascending.
    # `cholesky` and `eigh` read one triangle only (`cholesky` the lower, and its result is always zero above).
    **_each("cholesky lu geqrf hessenberg", OpKind(arity=1)),
    **_each("householder_product cholesky_update geqp3", OpKind(arity=2)),
    "lu_pivots_to_permutation": OpKind(a.Size, 1),
    "triangular_solve": OpKind(a.TriangularSolve, 2),
    "tridiagonal_solve": OpKind(a.TridiagonalSolve, 4),
    "ormqr": OpKind(a.Ormqr, 3),
    "qr": OpKind(a.Qr, 1),
    "svd": OpKind(a.Svd, 1),
    **_each("eigh tridiagonal", OpKind(a.Triangle, 1)),
    "eig": OpKind(a.Eig, 1),
    "schur": OpKind(a.Schur, 1),
    # A region may use the values of the regions around it.
    # cond(index) runs one of its regions, which have no parameters. The index is a bool or an integer, clamped.
    "cond": OpKind(arity=1),
    # while(*carries) has the regions (test, body), both with the carries as parameters.
    "while": OpKind(),
    "for": OpKind(a.For),
    "scan": OpKind(a.Scan),
    # A Python loop of the user's. Backends of interface version 1 get a `for` instead, and passes get the flat ops.
    "repeat": OpKind(a.Repeat),
    # Only the loop layer makes and sees these two.
    "lanes": OpKind(a.Lanes),
    "tiles": OpKind(a.Tiles),
    "call": OpKind(a.Call),
    # A scan without carries, whose steps may run at the same time.
    "parallel_for": OpKind(a.Scan),
    # The region of a `shard_map` maps one device's shards of the inputs to its shards of the outputs. The collectives
    # occur only inside one. A backend that lacks `shard_map` sees neither, but `parallel_for` and array ops instead.
    "shard_map": OpKind(a.ShardMap),
    "axis_index": OpKind(a.Collective, 0),
    "pvary": OpKind(a.Collective, 1),
    "all_reduce": OpKind(a.AllReduce, 1),
    "all_gather": OpKind(a.AllGather, 1),
    "reduce_scatter": OpKind(a.ReduceScatter, 1),
    "all_to_all": OpKind(a.AllToAll, 1),
    "ppermute": OpKind(a.Permute, 1),
    "pbroadcast": OpKind(a.Broadcast, 1),
    "sharding_constraint": OpKind(a.Sharding, 1),
    # MPI's calls, in a module that has `ranks`. An array with a part for each rank has these along its first axis, and
    # what only the root gets is empty elsewhere. mpi_send(x, target), mpi_recv(source) and mpi_sendrecv(x, target,
    # source) take ranks, `NO_RANK` or `ANY_RANK` as scalars; what no message fills is zero.
    "mpi_rank": OpKind(arity=0),
    **_each(
        """mpi_allreduce mpi_reduce mpi_reduce_scatter mpi_scan mpi_allgather mpi_gather mpi_scatter mpi_alltoall
        mpi_bcast mpi_send mpi_recv mpi_sendrecv mpi_barrier""",
        OpKind(a.Exchange, has_effect=True),
    ),
    # Only for the paths that a backend lists in `idioms`.
    "library": OpKind(a.Library),
    "optimization_barrier": OpKind(),
    "check": OpKind(a.Messages, 2, has_effect=True),
    "print": OpKind(a.Print, has_effect=True),
    # No backend sees these two. guard(failed, index, *values) passes the values on, and becomes a `check` if any is
    # used. `unsupported` stands for something that has no translation, and is reported if it is not dead.
    "guard": OpKind(a.Messages),
    "unsupported": OpKind(a.Refusal),
    "unsupported_effect": OpKind(a.Refusal, has_effect=True),
}

MPI_OPS = tuple(name for name in OPS if name.startswith("mpi_"))
REDUCTIONS = {"sum": "add", "prod": "mul", **{name: name for name in ("max", "min", "and", "or", "xor")}}
"""The op that each `reduce_` op and each running one applies."""
COMPARISONS = frozenset(["eq", "ne", "lt", "le", "gt", "ge"])
