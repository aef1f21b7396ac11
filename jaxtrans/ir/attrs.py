"""The attributes of ops. Each class says what its ops take and mean; `ops.py` says which op has which."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple, TypeAlias, TypeVar

from jaxtrans.ir.dims import Dim

_T = TypeVar("_T")

Ints: TypeAlias = tuple[int, ...]
Dims: TypeAlias = tuple[Dim, ...]

Combine: TypeAlias = Literal["set", "add", "sub", "mul", "min", "max"]

Bounds: TypeAlias = Literal["inside", "clip", "promise", "drop"]
"""What an index out of range does.

`inside`: it is proven never to happen. `clip`: it moves to the nearest valid place. `promise`: it reads like `clip`,
but its derivative is that of `drop`. `drop`: a read gives the fill value and a write is left out.
"""


@dataclass(frozen=True, slots=True)
class Axis:
    """`concatenate(*parts)` and `stack(*parts)` join along `axis`; `argmax(x)` and `argmin(x)` search along it."""

    axis: int


@dataclass(frozen=True, slots=True)
class Axes:
    """`transpose(x)` makes `axes[k]` axis k. `rev(x)` reverses these axes, and the reductions remove them."""

    axes: Ints


@dataclass(frozen=True, slots=True)
class Exponent:
    """`integer_pow(x)` is `x ** exponent`."""

    exponent: int


@dataclass(frozen=True, slots=True)
class FloatFormat:
    """`reduce_precision(x)` rounds to a float of this format, and keeps the dtype."""

    exponent_bits: int
    mantissa_bits: int


@dataclass(frozen=True, slots=True)
class Size:
    """`dimension()` is this size as an integer; `lu_pivots_to_permutation(pivots)` has this length."""

    size: Dim


@dataclass(frozen=True, slots=True)
class Slice:
    """`slice(x)` is `x[start:stop:stride]` on each axis, all within range."""

    starts: Dims
    stops: Dims
    strides: Ints


@dataclass(frozen=True, slots=True)
class Pad:
    """`pad(x, fill)` puts `fill` before, after and between the elements. A negative `low` or `high` crops."""

    low: Dims
    high: Dims
    interior: Ints


@dataclass(frozen=True, slots=True)
class DynamicSlice:
    """One start and one size for each of `axes`; other axes are taken whole. `bounds` is `inside` or `clip`."""

    axes: Ints
    sizes: Dims
    bounds: Bounds = "clip"
    wrap: bool = False
    """Whether a negative start first has the axis's size added, as in Python."""


@dataclass(frozen=True, slots=True)
class UpdateSlice:
    """As `DynamicSlice`; the sizes are the update's."""

    axes: Ints
    bounds: Bounds = "clip"
    wrap: bool = False
    combine: Combine = "set"


@dataclass(frozen=True, slots=True)
class Take:
    """`take(x, *indices)` is `x[:, ..., i, j]` with `i` at `axis`. The indices broadcast against each other."""

    axis: int
    bounds: Bounds
    wrap: bool = False
    """Whether a negative index first has the axis's size added, as in Python."""
    fill: bool | int | float | complex | None = None


@dataclass(frozen=True, slots=True)
class Put:
    """`put(x, updates, *indices)` is a copy of `x`, changed where `take` would read. `bounds` is never `promise`."""

    axis: int
    bounds: Bounds
    wrap: bool = False
    combine: Combine = "set"
    unique: bool = False
    """The user's promise of distinct indices. Only JAX is told of it, as they may clip or wrap to one place."""
    in_runs: bool = False
    """A hint that equal indices follow each other. No result depends on it."""


@dataclass(frozen=True, slots=True)
class Gather:
    """As `lax.GatherDimensionNumbers`."""

    offset_dims: Ints
    collapsed_slice_dims: Ints
    start_index_map: Ints
    operand_batching_dims: Ints
    start_indices_batching_dims: Ints
    slice_sizes: Dims
    bounds: Bounds
    fill: bool | int | float | complex | None


@dataclass(frozen=True, slots=True)
class Scatter:
    """As `lax.ScatterDimensionNumbers`. With `apply`, the op's region maps (old, update) to the new element."""

    update_window_dims: Ints
    inserted_window_dims: Ints
    scatter_dims_to_operand_dims: Ints
    operand_batching_dims: Ints
    scatter_indices_batching_dims: Ints
    bounds: Bounds
    combine: Combine | Literal["apply"]
    unique: bool


@dataclass(frozen=True, slots=True)
class Cumulative:
    """The running reduction of `x` along `axis`, from its end if `reverse`. Each element includes itself."""

    axis: int
    reverse: bool


@dataclass(frozen=True, slots=True)
class Sort:
    """`sort(*operands)` reorders them all along `axis`, by the first `num_keys` in turn. NaN comes last."""

    axis: int
    num_keys: int
    is_stable: bool


@dataclass(frozen=True, slots=True)
class TopK:
    """`top_k(x)` gives the `k` largest elements along `axis`, in falling order, and their indices."""

    k: Dim
    axis: int


@dataclass(frozen=True, slots=True)
class Dot:
    """The result has the batch axes, then the left operand's free axes, then the right one's."""

    lhs_contracting: Ints
    rhs_contracting: Ints
    lhs_batch: Ints = ()
    rhs_batch: Ints = ()
    precision: tuple[str, str] | str | None = None
    """Names of `lax.Precision` members, or of one `lax.DotAlgorithmPreset`. On a CPU, precision changes nothing."""


@dataclass(frozen=True, slots=True)
class Conv:
    """As `lax.conv_general_dilated`; the three specs are those of `lax.ConvDimensionNumbers`."""

    strides: Ints
    padding: tuple[tuple[Dim, Dim], ...]
    lhs_dilation: Ints
    rhs_dilation: Ints
    lhs_spec: Ints
    rhs_spec: Ints
    out_spec: Ints
    feature_groups: int
    batch_groups: int
    precision: tuple[str, str] | str | None = None


@dataclass(frozen=True, slots=True)
class Window:
    """As `lax.reduce_window`."""

    sizes: Dims
    strides: Ints
    padding: tuple[tuple[Dim, Dim], ...]
    base_dilation: Ints
    window_dilation: Ints


@dataclass(frozen=True, slots=True)
class WindowChoice:
    """A `Window` from which the first `largest`, or else smallest, element is chosen."""

    window: Window
    largest: bool


@dataclass(frozen=True, slots=True)
class Fft:
    """A transform over the last `len(lengths)` axes."""

    kind: Literal["fft", "ifft", "rfft", "irfft"]
    lengths: Dims


@dataclass(frozen=True, slots=True)
class TriangularSolve:
    """`triangular_solve(a, b)` is the x with `op(a) @ x = b` if `left_side`, else with `x @ op(a) = b`."""

    left_side: bool
    lower: bool
    transpose_a: bool
    conjugate_a: bool
    unit_diagonal: bool


@dataclass(frozen=True, slots=True)
class TridiagonalSolve:
    """`tridiagonal_solve(below, diagonal, above, b)`. `perturb_singular` nudges a pivot that is zero."""

    perturb_singular: bool


@dataclass(frozen=True, slots=True)
class Qr:
    """`qr(a)` gives `(q, r)`, and with `pivoting` the order of the columns."""

    full_matrices: bool
    pivoting: bool


@dataclass(frozen=True, slots=True)
class Svd:
    """`svd(a)` gives `s`, in falling order, and with `compute_uv` also `u` and `vt`."""

    full_matrices: bool
    compute_uv: bool
    algorithm: str | None = None
    """The name of a `lax.linalg.SvdAlgorithm`, for a backend with `traces_jax`."""


@dataclass(frozen=True, slots=True)
class Triangle:
    """The half of a Hermitian matrix that `eigh(a)` and `tridiagonal(a)` read."""

    lower: bool


@dataclass(frozen=True, slots=True)
class Eig:
    """`eig(a)` gives the eigenvalues, and then the left and the right vectors that are asked for."""

    compute_left_eigenvectors: bool
    compute_right_eigenvectors: bool
    enable_eigvec_derivs: bool = False


@dataclass(frozen=True, slots=True)
class Schur:
    """`schur(a)` gives `t`, and if asked the `z` with `a = z @ t @ z.conj().T`."""

    compute_schur_vectors: bool


@dataclass(frozen=True, slots=True)
class Ormqr:
    """`ormqr(a, taus, c)` multiplies `c`, from the `left` or the right, by the Q that `geqrf` left in `a`."""

    left: bool
    transpose: bool


@dataclass(frozen=True, slots=True)
class RandomBlock:
    """As `lax.rng_bit_generator`; `algorithm` names a member of `lax.RandomAlgorithm`."""

    shape: Dims
    dtype: str
    algorithm: str


@dataclass(frozen=True, slots=True)
class For:
    """`for(start, stop, *carries)` runs its region `(counter, *carries) -> carries`, and gives the last carries."""

    reverse: bool = False
    """Whether the counter runs from stop - 1 down to start."""


@dataclass(frozen=True, slots=True)
class Scan:
    """`scan(*carries, *xs)` runs its region `(*carries, *rows) -> (*carries, *new_rows)`, and stacks the new rows."""

    length: Dim
    carries: int
    reverse: bool = False
    unroll: int = 1


@dataclass(frozen=True, slots=True)
class Repeat:
    """A scan over lists. `repeat(*carries, *lists)` runs its region `(*carries, *items) -> (*carries, *new_items)`.

    A list is `length` separate values in a row, among the inputs and among the outputs.
    """

    length: int
    carries: int
    reverse: bool = False
    any_shape: bool = False
    """Whether the steps differ in shape. The region is then that of the largest; it has only elementwise ops and
    reductions to a scalar, on scalars and on arrays of its step's one shape."""

    def lists(self, values: Sequence[_T]) -> list[Sequence[_T]]:
        """Those among the op's inputs, or among its outputs."""
        return [values[start : start + self.length] for start in range(self.carries, len(values), self.length)]


class LanePlace(NamedTuple):
    """Where the lanes of one scalar lie."""

    array: int
    """The number of an input or an output."""
    first: int
    step: int


@dataclass(frozen=True, slots=True)
class Lanes:
    """`lanes(*arrays)` runs its region, from scalars to scalars, once for each lane. The `writes` cover the outputs."""

    count: int
    reads: tuple[LanePlace, ...]
    writes: tuple[LanePlace, ...]


class TileWindow(NamedTuple):
    """The part of an array that a tile reads or writes."""

    axis: int
    scale: Dim
    """The elements along the axis for each one of the range."""
    offset: int = 0


@dataclass(frozen=True, slots=True)
class Tiles:
    """`tiles(*arrays)` cuts a range of `length` into `count` tiles, and runs its region on a window of each array.

    The region's first parameter says where its tile starts. An output that has no window in `writes` stacks the results
    of all tiles.
    """

    length: Dim
    count: Dim
    size: int
    extent: Dim
    """The length of a tile: `size`, or a name for what is at most that."""
    reads: tuple[TileWindow, ...]
    writes: tuple[TileWindow | None, ...]


Mesh: TypeAlias = tuple[tuple[str, int], ...]
"""The name and the size of each axis of a grid of devices."""

Spec: TypeAlias = tuple[tuple[str, ...], ...]
"""For an array's first axes, the mesh axes that each is cut along, as in a `PartitionSpec`."""

Reduction: TypeAlias = Literal["sum", "prod", "max", "min", "and", "or", "xor"]


@dataclass(frozen=True, slots=True)
class ShardMap:
    """The region runs once for each device along `axes`, which are some of the mesh's."""

    mesh: Mesh
    axes: tuple[str, ...]
    in_specs: tuple[Spec, ...]
    out_specs: tuple[Spec, ...]
    tracks_variance: bool = False
    """JAX's `check_vma`. Only then does the region hold `pvary` ops."""
    is_pmap: bool = False
    """Whether the user sees a shard without its device axis, which has size 1."""


@dataclass(frozen=True, slots=True)
class Sharding:
    """`sharding_constraint(x)` is `x`, with a wish for where it lies."""

    mesh: Mesh
    spec: Spec
    unconstrained: Ints = ()


@dataclass(frozen=True, slots=True)
class Collective:
    """The devices along `axes` work together; with `groups`, only those whose indices are in one group."""

    axes: tuple[str, ...]
    groups: tuple[Ints, ...] | None = None


@dataclass(frozen=True, slots=True)
class AllReduce(Collective):
    """Each device gets the elementwise combination of all their `x`."""

    combine: Reduction = "sum"


@dataclass(frozen=True, slots=True)
class AllGather(Collective):
    """Each device gets all their `x`, stacked at `axis`, or concatenated there if `tiled`."""

    axis: int = 0
    tiled: bool = False
    invariant: bool = False


@dataclass(frozen=True, slots=True)
class ReduceScatter(Collective):
    """An `AllReduce` of which each device keeps its own part along `axis`."""

    combine: Reduction = "sum"
    axis: int = 0
    tiled: bool = False


@dataclass(frozen=True, slots=True)
class AllToAll(Collective):
    """As `lax.all_to_all` with `tiled=True`."""

    split_axis: int = 0
    concat_axis: int = 0


@dataclass(frozen=True, slots=True)
class Permute(Collective):
    """`ppermute(x)` sends along each `(source, target)` pair. A device that is no target gets zeros."""

    pairs: tuple[tuple[int, int], ...] = ()


@dataclass(frozen=True, slots=True)
class Broadcast(Collective):
    """`pbroadcast(x)` gives each device the `x` of `source`."""

    source: int = 0


NO_RANK, ANY_RANK = -1, -2


@dataclass(frozen=True, slots=True)
class Exchange:
    """A call of MPI among all ranks, or else among the one of `groups` that holds this rank."""

    groups: tuple[Ints, ...] | None = None
    combine: Reduction | None = None
    root: int | None = None
    """A position in the group."""
    send_tag: int | None = None
    receive_tag: int | None = None
    """None takes any tag."""


@dataclass(frozen=True, slots=True)
class Call:
    """`call(*arguments)` gives the results of one of the module's functions."""

    function: str
    """A key of `Module.functions`."""


@dataclass(frozen=True, slots=True)
class Library:
    """A call `path(*inputs, **keywords)` of a public JAX function. A keyword may hold a `DType` or a shape."""

    path: str
    keywords: tuple[tuple[str, object], ...] = ()
    input_keywords: tuple[str, ...] = ()
    """The keywords by which the last inputs are passed."""


@dataclass(frozen=True, slots=True)
class Messages:
    """`check(failed, index)` and `guard(failed, index, *values)` raise `messages[index]` if `failed`."""

    messages: tuple[str, ...]


@dataclass(frozen=True, slots=True)
class Print:
    """`texts` has one more entry than the op has inputs; `formats` has each input's `str.format` suffix (`:.2f`)."""

    texts: tuple[str, ...]
    formats: tuple[str, ...]
    ordered: bool = False


@dataclass(frozen=True, slots=True)
class Refusal:
    """What has no translation, in words for the user."""

    what: str
