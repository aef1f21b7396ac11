"""The attributes of ops. `ops.py` says which op has which, and what the op means."""

from dataclasses import dataclass
from typing import Literal, TypeAlias

from jaxtrans.ir.dims import Dim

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
    axis: int


@dataclass(frozen=True, slots=True)
class Axes:
    axes: Ints


@dataclass(frozen=True, slots=True)
class Exponent:
    exponent: int


@dataclass(frozen=True, slots=True)
class FloatFormat:
    exponent_bits: int
    mantissa_bits: int


@dataclass(frozen=True, slots=True)
class Size:
    size: Dim


@dataclass(frozen=True, slots=True)
class Slice:
    starts: Dims
    stops: Dims
    strides: Ints


@dataclass(frozen=True, slots=True)
class Pad:
    """`low` and `high` may be negative, which crops."""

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
    axis: int
    bounds: Bounds
    wrap: bool = False
    """Whether a negative index first has the axis's size added, as in Python."""
    fill: bool | int | float | complex | None = None


@dataclass(frozen=True, slots=True)
class Put:
    """`bounds` is never `promise`."""

    axis: int
    bounds: Bounds
    wrap: bool = False
    combine: Combine = "set"
    unique: bool = False
    """The user's promise that no place is written twice."""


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
    axis: int
    reverse: bool


@dataclass(frozen=True, slots=True)
class Sort:
    axis: int
    num_keys: int
    is_stable: bool


@dataclass(frozen=True, slots=True)
class TopK:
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
    left_side: bool
    lower: bool
    transpose_a: bool
    conjugate_a: bool
    unit_diagonal: bool


@dataclass(frozen=True, slots=True)
class TridiagonalSolve:
    perturb_singular: bool


@dataclass(frozen=True, slots=True)
class Qr:
    full_matrices: bool
    pivoting: bool


@dataclass(frozen=True, slots=True)
class Svd:
    full_matrices: bool
    compute_uv: bool
    algorithm: str | None = None
    """The name of a `lax.linalg.SvdAlgorithm`, for a backend with `traces_jax`."""


@dataclass(frozen=True, slots=True)
class Triangle:
    lower: bool


@dataclass(frozen=True, slots=True)
class Eig:
    compute_left_eigenvectors: bool
    compute_right_eigenvectors: bool
    enable_eigvec_derivs: bool = False


@dataclass(frozen=True, slots=True)
class Schur:
    compute_schur_vectors: bool


@dataclass(frozen=True, slots=True)
class Ormqr:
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
    reverse: bool = False
    """Whether the counter runs from stop - 1 down to start."""


@dataclass(frozen=True, slots=True)
class Scan:
    length: Dim
    carries: int
    reverse: bool = False
    unroll: int = 1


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
    combine: Reduction = "sum"


@dataclass(frozen=True, slots=True)
class AllGather(Collective):
    axis: int = 0
    tiled: bool = False
    invariant: bool = False


@dataclass(frozen=True, slots=True)
class ReduceScatter(Collective):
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
    pairs: tuple[tuple[int, int], ...] = ()


@dataclass(frozen=True, slots=True)
class Broadcast(Collective):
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
    messages: tuple[str, ...]


@dataclass(frozen=True, slots=True)
class Print:
    """`texts` has one more entry than the op has inputs; `formats` has each input's `str.format` suffix (`:.2f`)."""

    texts: tuple[str, ...]
    formats: tuple[str, ...]
    ordered: bool = False


@dataclass(frozen=True, slots=True)
class Refusal:
    what: str
