"""The ops of the IR, each with all that passes need to know of it.

An op means what the `jax.lax` function of its name means, unless a comment or `attrs` says more.
"""

import enum
from dataclasses import KW_ONLY, dataclass, replace
from typing import Any

from jaxtrans.ir import attrs as a
from jaxtrans.ir import kernels
from jaxtrans.ir.control import is_control_flow
from jaxtrans.ir.meaning import axes, costs, type_rules
from jaxtrans.ir.nodes import Op, Value


class Algebra(enum.Enum):
    """What an op does to its data inputs, for any fixed indices."""

    IDENTITY = enum.auto()
    """Each output is the input in its place."""
    VIEW = enum.auto()
    """Each element is one of the only input's, at a place that strides give."""
    MOVE = enum.auto()
    """Each element is one of the data inputs', or the fill value."""
    LINEAR = enum.auto()
    BILINEAR = enum.auto()
    GENERAL = enum.auto()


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
    _: KW_ONLY
    type_rule: type_rules.TypeRule
    axes: axes.AxesRule
    algebra: Algebra
    cost: costs.CostRule
    """Without that of its regions, which `ir.work` adds."""
    indices: range = range(0)
    """The positions of the inputs that only say where data goes. The others are its data."""
    is_dense: bool = False
    """Whether an output element may depend on all input elements that its `axes` do not keep apart, as in a sort."""
    is_exact: bool = False
    """Whether it never rounds, although its algebra does not show that."""
    element_cost: int = 1
    """Of an elementwise op on scalars."""


def _each(names: str, kind: OpKind) -> dict[str, OpKind]:
    return dict.fromkeys(names.split(), kind)


def _from(first: int) -> range:
    """The positions of any number of inputs, from this one on."""
    return range(first, 1 << 30)


def _elementwise(
    arity: int,
    attrs: type | None = None,
    *,
    type_rule: type_rules.TypeRule = type_rules.same_dtype,
    algebra: Algebra = Algebra.GENERAL,
    cost: int = 1,
) -> OpKind:
    return OpKind(
        attrs,
        arity,
        elementwise=True,
        type_rule=type_rule,
        axes=axes.broadcasting,
        algebra=algebra,
        cost=costs.per_output(cost),
        element_cost=cost,
    )


def _view(attrs: type | None, type_rule: type_rules.TypeRule, axes: axes.AxesRule) -> OpKind:
    return OpKind(attrs, 1, type_rule=type_rule, axes=axes, algebra=Algebra.VIEW, cost=costs.free)


def _move(
    attrs: type | None,
    arity: int | None,
    type_rule: type_rules.TypeRule,
    axes: axes.AxesRule,
    cost: costs.CostRule,
    indices: range = range(0),
) -> OpKind:
    return OpKind(attrs, arity, type_rule=type_rule, axes=axes, algebra=Algebra.MOVE, cost=cost, indices=indices)


def _array_op(
    attrs: type | None,
    arity: int | None,
    type_rule: type_rules.TypeRule,
    axes: axes.AxesRule,
    cost: costs.CostRule,
    algebra: Algebra = Algebra.GENERAL,
) -> OpKind:
    return OpKind(attrs, arity, type_rule=type_rule, axes=axes, algebra=algebra, cost=cost)


def _dense(kind: OpKind) -> OpKind:
    return replace(kind, is_dense=True)


def _exact(kind: OpKind) -> OpKind:
    return replace(kind, is_exact=True)


def _linear(kind: OpKind) -> OpKind:
    return replace(kind, algebra=Algebra.LINEAR)


def _on_matrices(attrs: type | None, arity: int, type_rule: type_rules.TypeRule = type_rules.factorization) -> OpKind:
    return _dense(_array_op(attrs, arity, type_rule, axes.batch_of_matrices, costs.factorization))


def _opaque(
    attrs: type | None, arity: int | None, type_rule: type_rules.TypeRule, cost: costs.CostRule = costs.free
) -> OpKind:
    """An op that cannot be cut along any axis, and has no algebra."""
    return _array_op(attrs, arity, type_rule, axes.none, cost)


def _effect(kind: OpKind) -> OpKind:
    return replace(kind, has_effect=True)


def _identity(attrs: type | None, arity: int | None) -> OpKind:
    return replace(_opaque(attrs, arity, type_rules.like_each_input), algebra=Algebra.IDENTITY)


_ONE_PASS = costs.per_input(1)
_REDUCTION = _dense(_array_op(a.Axes, 1, type_rules.reduction, axes.reduction, _ONE_PASS))
_WINDOW = _array_op(a.Window, 1, type_rules.window, axes.window, costs.window)
_CUMULATIVE = _array_op(a.Cumulative, 1, type_rules.like_first_input, axes.all_but_its_axis, costs.cumulative)

# Only the loop layer makes and sees these.
LOOP_LAYER_OPS: dict[str, OpKind] = {
    # Its right factor is narrower than the result.
    "widening_dot": _array_op(a.Dot, 2, type_rules.dot, axes.dot, costs.dot),
    "pack": _opaque(kernels.Packing, 1, type_rules.of_rank(1), costs.per_output(1)),
    "packed_dot": _array_op(
        kernels.PackedDot, None, kernels.packed_dot_type, kernels.packed_dot_axes, kernels.packed_dot_cost
    ),
    "convolve": _array_op(
        kernels.Convolve, None, kernels.convolution_type, kernels.convolve_axes, kernels.convolve_cost
    ),
    "correlate": _array_op(
        kernels.Convolve, 2, kernels.correlation_type, kernels.correlation_axes, kernels.convolve_cost
    ),
    "depthwise": _array_op(
        kernels.Convolve, None, kernels.convolution_type, kernels.convolve_axes, kernels.depthwise_cost
    ),
    "winograd": _array_op(
        kernels.Winograd, None, kernels.convolution_type, kernels.winograd_axes, kernels.winograd_cost
    ),
    # It puts its operand in memory, row by row.
    "copy": _dense(_array_op(None, 1, type_rules.like_first_input, axes.broadcasting, _ONE_PASS)),
    # extent(count) gives the name in its attribute that value, for the rest of its region.
    "extent": _effect(_opaque(a.Size, 1, type_rules.no_outputs)),
    "lanes": _opaque(a.Lanes, None, type_rules.lanes),
    "tiles": _opaque(a.Tiles, None, type_rules.tiles),
}

OPS: dict[str, OpKind] = {
    # `round` takes halves away from zero.
    **_each("sign floor ceil round round_even", _exact(_elementwise(1))),
    **_each("square not clz population_count bessel_i0e bessel_i1e", _elementwise(1)),
    **_each("sqrt rsqrt", _elementwise(1, cost=costs.DIVISION_COST)),
    **_each(
        """cbrt exp exp2 expm1 log log2 log1p logistic sin cos tan asin acos atan sinh cosh tanh asinh acosh atanh erf
        erfc erf_inv lgamma digamma""",
        _elementwise(1, cost=costs.FUNCTION_COST),
    ),
    **_each("neg conj", _exact(_elementwise(1, algebra=Algebra.LINEAR))),
    **_each("real imag", _exact(_elementwise(1, type_rule=type_rules.other_dtype, algebra=Algebra.LINEAR))),
    "abs": _exact(_elementwise(1, type_rule=type_rules.other_dtype)),
    # `convert` goes to the output's dtype; float to integer saturates.
    "convert": _elementwise(1, type_rule=type_rules.other_dtype),
    "is_finite": _elementwise(1, type_rule=type_rules.predicate),
    "stop_gradient": _elementwise(1, algebra=Algebra.IDENTITY),
    "integer_pow": _elementwise(1, a.Exponent),
    "reduce_precision": _elementwise(1, a.FloatFormat),
    **_each("add sub", _elementwise(2, algebra=Algebra.LINEAR)),
    "complex": _exact(_elementwise(2, type_rule=type_rules.other_dtype, algebra=Algebra.LINEAR)),
    "mul": _elementwise(2, algebra=Algebra.BILINEAR),
    **_each("div rem", _elementwise(2, cost=costs.DIVISION_COST)),
    # The exponent may be an integer.
    "pow": _elementwise(2, type_rule=type_rules.power, cost=costs.FUNCTION_COST),
    "atan2": _elementwise(2, cost=costs.FUNCTION_COST),
    **_each("max min", _exact(_elementwise(2))),
    **_each(
        """nextafter and or xor mulhi shift_left shift_right_logical shift_right_arithmetic igamma igammac
        igamma_grad_a polygamma zeta""",
        _elementwise(2),
    ),
    **_each("eq ne lt le gt ge", _elementwise(2, type_rule=type_rules.predicate)),
    # where(condition, if_true, if_false), clamp(low, x, high), betainc(a, b, x), fma(a, b, c)
    "where": replace(_elementwise(3, type_rule=type_rules.where, algebra=Algebra.MOVE), indices=range(1)),
    "clamp": _exact(_elementwise(3)),
    **_each("betainc fma", _elementwise(3)),
    # threefry2x32(key0, key1, x0, x1) has two outputs.
    "threefry2x32": _elementwise(4),
    "rng_bit_generator": _opaque(a.RandomBlock, 1, type_rules.random_block, _ONE_PASS),
    # These take the shape or dtype to make from their output. `broadcast` is NumPy's broadcast_to, `iota` counts
    # from 0, `eye` is the 2-D identity, and `empty` is an array that is wholly written before it is read.
    "reshape": _view(None, type_rules.reshape, axes.reshape),
    "broadcast": _view(None, type_rules.broadcast, axes.broadcasting),
    "bitcast": _array_op(None, 1, type_rules.bitcast, axes.bitcast, _ONE_PASS),
    "iota": _opaque(None, 0, type_rules.of_rank(1)),
    "eye": _opaque(None, 0, type_rules.of_rank(2)),
    "empty": _array_op(None, 0, type_rules.declared_elsewhere, axes.broadcasting, costs.free),
    "dimension": _opaque(a.Size, 0, type_rules.integer_scalar),
    # Between typed keys and their uint32 data. Only a backend with `traces_jax` sees keys.
    "key_data": _opaque(None, 1, type_rules.key_data),
    "wrap_key": _opaque(None, 1, type_rules.wrap_key),
    "transpose": _view(a.Axes, type_rules.transpose, axes.transpose),
    "rev": _view(a.Axes, type_rules.like_first_input, axes.all_but_its_axes),
    "slice": _view(a.Slice, type_rules.slice_, axes.slice_),
    "concatenate": _move(a.Axis, None, type_rules.concatenate, axes.all_but_its_axis, _ONE_PASS),
    "stack": _move(a.Axis, None, type_rules.stack, axes.stack, costs.per_output(1)),
    "pad": _move(a.Pad, 2, type_rules.pad, axes.pad, _ONE_PASS),
    # dynamic_slice(x, *starts) and update_slice(x, update, *starts). Starts are integer scalars, and the update has
    # x's rank.
    "dynamic_slice": _move(a.DynamicSlice, None, type_rules.dynamic_slice, axes.all_but_its_axes, costs.free, _from(1)),
    "update_slice": _move(
        a.UpdateSlice, None, type_rules.update_slice, axes.all_but_its_axes, costs.updated_slice, _from(2)
    ),
    # `put` writes in order, and its updates broadcast.
    "take": _move(a.Take, None, type_rules.take, axes.take, costs.take, _from(1)),
    "put": _move(a.Put, None, type_rules.put, axes.put, costs.put, _from(2)),
    "gather": _move(a.Gather, 2, type_rules.gather, axes.none, costs.per_output(2), range(1, 2)),
    "scatter": _move(a.Scatter, 3, type_rules.like_first_input, axes.none, costs.scatter, range(1, 2)),
    "reduce_sum": _linear(_REDUCTION),
    **_each("reduce_max reduce_min", _exact(_REDUCTION)),
    **_each("reduce_prod reduce_and reduce_or reduce_xor", _REDUCTION),
    **_each("argmax argmin", _dense(_array_op(a.Axis, 1, type_rules.search, axes.search, _ONE_PASS))),
    # reduce(*operands, *initial) and reduce_window(...) have a region from two lists of scalars to one.
    "reduce": _array_op(a.Axes, None, type_rules.general_reduction, axes.general_reduction, _ONE_PASS),
    "reduce_window": replace(_WINDOW, arity=None),
    "window_sum": _linear(_WINDOW),
    **_each("window_max window_min", _exact(_WINDOW)),
    # select_and_scatter_add(source, operand) and select_and_gather_add(tangents, operand)
    "select_and_scatter_add": _array_op(
        a.WindowChoice, 2, type_rules.like_last_input, axes.window, costs.window_choice
    ),
    "select_and_gather_add": _array_op(a.WindowChoice, 2, type_rules.window_choice, axes.window, costs.window_choice),
    "cumsum": _linear(_CUMULATIVE),
    **_each("cummax cummin", _exact(_CUMULATIVE)),
    **_each("cumprod cumlogsumexp", _CUMULATIVE),
    "sort": _exact(
        _dense(
            _array_op(a.Sort, None, type_rules.like_each_input, axes.all_but_its_axis, costs.per_input(costs.SORT_COST))
        )
    ),
    "top_k": _exact(_dense(_array_op(a.TopK, 1, type_rules.top_k, axes.all_but_its_axis, _ONE_PASS))),
    # The operands and the result of `dot` and `conv` have one dtype, unless the backend has `traces_jax`.
    "dot": _array_op(a.Dot, 2, type_rules.dot, axes.dot, costs.dot, Algebra.BILINEAR),
    "conv": _array_op(a.Conv, 2, type_rules.conv, axes.conv, costs.conv, Algebra.BILINEAR),
    "fft": _dense(_array_op(a.Fft, 1, type_rules.fft, axes.fft, costs.per_input(costs.FFT_COST), Algebra.LINEAR)),
    # Linear algebra, on any leading batch axes, with the outputs of JAX's primitives in their order:
    # lu -> (lu, pivots, permutation); qr -> (q, r[, p]); svd -> (s[, u, vt]); eigh -> (vectors, values), ascending.
    # `cholesky` and `eigh` read one triangle only (`cholesky` the lower, and its result is always zero above).
    "cholesky": _on_matrices(None, 1, type_rules.like_first_input),
    **_each("lu geqrf hessenberg", _on_matrices(None, 1)),
    **_each("householder_product cholesky_update", _on_matrices(None, 2, type_rules.like_first_input)),
    "geqp3": _on_matrices(None, 2),
    "lu_pivots_to_permutation": _dense(_array_op(a.Size, 1, type_rules.permutation, axes.batch_of_vectors, _ONE_PASS)),
    "triangular_solve": _on_matrices(a.TriangularSolve, 2, type_rules.like_last_input),
    "tridiagonal_solve": _dense(
        _array_op(
            a.TridiagonalSolve,
            4,
            type_rules.like_last_input,
            axes.batch_of_vectors,
            costs.per_output(costs.SCALAR_COST),
        )
    ),
    "ormqr": _on_matrices(a.Ormqr, 3, type_rules.like_last_input),
    "qr": _on_matrices(a.Qr, 1),
    "svd": _on_matrices(a.Svd, 1),
    **_each("eigh tridiagonal", _on_matrices(a.Triangle, 1)),
    "eig": _on_matrices(a.Eig, 1),
    "schur": _on_matrices(a.Schur, 1),
    # A region may use the values of the regions around it.
    # cond(index) runs one of its regions, which have no parameters. The index is a bool or an integer, clamped.
    "cond": replace(_opaque(None, 1, type_rules.cond), indices=range(1)),
    # while(*carries) has the regions (test, body), both with the carries as parameters.
    "while": _opaque(None, None, type_rules.loop),
    "for": replace(_opaque(a.For, None, type_rules.loop), indices=range(2)),
    "scan": _opaque(a.Scan, None, type_rules.loop),
    # A Python loop of the user's. Passes get the flat ops.
    "repeat": _opaque(a.Repeat, None, type_rules.repeat),
    **LOOP_LAYER_OPS,
    "call": _opaque(a.Call, None, type_rules.declared_elsewhere),
    # A scan without carries, whose steps may run at the same time.
    "parallel_for": _opaque(a.Scan, None, type_rules.parallel_for),
    # The region of a `shard_map` maps one device's shards of the inputs to its shards of the outputs. The collectives
    # occur only inside one. A backend that lacks `shard_map` sees neither, but `parallel_for` and array ops instead.
    "shard_map": _opaque(a.ShardMap, None, type_rules.shard_map),
    "axis_index": _opaque(a.Collective, 0, type_rules.integer_scalar),
    "pvary": _identity(a.Collective, 1),
    "all_reduce": _opaque(a.AllReduce, 1, type_rules.like_first_input, _ONE_PASS),
    "all_gather": _opaque(a.AllGather, 1, type_rules.same_dtype_in_any_shape, _ONE_PASS),
    "reduce_scatter": _opaque(a.ReduceScatter, 1, type_rules.same_dtype_in_any_shape, _ONE_PASS),
    "all_to_all": _opaque(a.AllToAll, 1, type_rules.same_dtype_in_any_shape, _ONE_PASS),
    "ppermute": _opaque(a.Permute, 1, type_rules.like_first_input, _ONE_PASS),
    "pbroadcast": _opaque(a.Broadcast, 1, type_rules.like_first_input, _ONE_PASS),
    "sharding_constraint": _identity(a.Sharding, 1),
    # MPI's calls, in a module that has `ranks`. An array with a part for each rank has these along its first axis, and
    # what only the root gets is empty elsewhere. mpi_send(x, target), mpi_recv(source) and mpi_sendrecv(x, target,
    # source) take ranks, `NO_RANK` or `ANY_RANK` as scalars; what no message fills is zero.
    "mpi_rank": _opaque(None, 0, type_rules.integer_scalar),
    **_each(
        """mpi_allreduce mpi_reduce mpi_reduce_scatter mpi_scan mpi_allgather mpi_gather mpi_scatter mpi_alltoall
        mpi_bcast mpi_send mpi_recv mpi_sendrecv mpi_barrier""",
        _effect(_opaque(a.Exchange, None, type_rules.declared_elsewhere, _ONE_PASS)),
    ),
    # Only for the paths that a backend lists in `idioms`.
    "library": _opaque(a.Library, None, type_rules.declared_elsewhere, _ONE_PASS),
    # unsigned_zeros(x) is x, in which a zero may have either sign. A sparse derivative's entries pass through it.
    "unsigned_zeros": _identity(None, 1),
    "optimization_barrier": _identity(None, None),
    "check": _effect(_opaque(a.Messages, 2, type_rules.no_outputs)),
    "print": _effect(_opaque(a.Print, None, type_rules.no_outputs)),
    # No backend sees these two. guard(failed, index, *values) passes the values on, and becomes a `check` if any is
    # used. `unsupported` stands for something that has no translation, and is reported if it is not dead.
    "guard": _opaque(a.Messages, None, type_rules.guard),
    "unsupported": _opaque(a.Refusal, None, type_rules.declared_elsewhere),
    "unsupported_effect": _effect(_opaque(a.Refusal, None, type_rules.declared_elsewhere)),
}

MPI_OPS = tuple(name for name in OPS if name.startswith("mpi_"))
REDUCTIONS = {"sum": "add", "prod": "mul", **{name: name for name in ("max", "min", "and", "or", "xor")}}
"""The op that each `reduce_` op and each running one applies."""
PRODUCTS = frozenset(["dot", "conv", "widening_dot", "packed_dot", "convolve", "correlate", "depthwise", "winograd"])
COMPARISONS = frozenset(["eq", "ne", "lt", "le", "gt", "ge"])


def names_with(*algebras: Algebra) -> frozenset[str]:
    """The ops whose kind has one of these."""
    return frozenset(name for name, kind in OPS.items() if kind.algebra in algebras)


_COPYING = (Algebra.IDENTITY, Algebra.VIEW, Algebra.MOVE)
VIEWS = names_with(Algebra.VIEW)
MOVES = frozenset(name for name in names_with(Algebra.VIEW, Algebra.MOVE) if not OPS[name].elementwise)
"""They change where elements lie. An update among them may also combine the old and the new one."""


def combiner(op: Op[Any]) -> str:
    """How an update joins the old and the new element. It is "set" for every other op that moves data."""
    return op.attrs.combine if isinstance(op.attrs, a.Put | a.UpdateSlice | a.Scatter) else "set"


def fill_value(op: Op[Any]) -> Any:
    """What a read gives for an index that is out of range; None for an op that never fills."""
    return op.attrs.fill if isinstance(op.attrs, a.Take | a.Gather) and op.attrs.bounds == "drop" else None


def algebra_of(op: Op[Any]) -> Algebra:
    """That of its kind, unless it is an update that combines."""
    if combiner(op) == "set":
        return OPS[op.name].algebra
    return Algebra.LINEAR if combiner(op) in ("add", "sub") else Algebra.GENERAL


def rounds(op: Op[Any]) -> bool:
    """Whether its results may have rounding errors of its own making. Those of a branch or a loop are its ops'."""
    if is_control_flow(op) or not any(y.dtype.is_inexact for y in op.outputs):
        return False
    return not OPS[op.name].is_exact and algebra_of(op) not in _COPYING


def depends_on_format(op: Op[Any]) -> bool:
    """Whether it would mean something else for wider floats, or shows their type to the world outside."""
    if isinstance(op.attrs, a.Library):
        return op.attrs.path.startswith("jax.random.")
    return OPS[op.name].has_effect or op.name in ("bitcast", "nextafter", "reduce_precision", "unsupported")


def data_positions(op: Op[Any]) -> list[int]:
    """Those of the inputs that are no indices."""
    return [position for position in range(len(op.inputs)) if position not in OPS[op.name].indices]


def data_inputs(op: Op[Any]) -> list[Value]:
    return [op.inputs[position] for position in data_positions(op)]


def copied_inputs(op: Op[Any]) -> list[Value]:
    """The inputs whose elements it hands on, if it does nothing else to them but convert them."""
    return data_inputs(op) if algebra_of(op) in _COPYING or op.name == "convert" else []


def index_inputs(op: Op[Any]) -> list[Value]:
    return [x for position, x in enumerate(op.inputs) if position in OPS[op.name].indices]
