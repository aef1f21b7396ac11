"""The machine that loops are tuned for. It is a value in `Target`, and `lower` makes it the `current_machine`."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass


@dataclass(frozen=True)
class Machine:
    """The defaults are for a desktop CPU with 256-bit vectors and a few cores.

    These numbers steer speed, code size and the order in which a long sum is rounded, and nothing else. So a machine
    with tiny ones sends small arrays down the paths of large ones. Work is in the units of `ir/meaning/costs.py`.
    """

    # Hardware

    vector_lanes: int = 8
    """Elements. The float32s in one vector, and so the shortest loop that fills one."""
    cache_line: int = 64
    """Bytes. Buffers start on one, and threads never share one."""
    page: int = 1 << 12
    """Bytes. Buffers that lie a multiple of it apart compete for the same lines of the cache."""
    l1_cache: int = 1 << 15
    """Bytes. A buffer this large evicts everything else, so it is overwritten in place or borrows an output's
    memory."""
    l2_cache: int = 1 << 18
    """Bytes that a tile can count on in a core's own cache, beside what streams through."""
    l3_cache: int = 1 << 21
    """Bytes. One core's share of the last cache. Traffic beyond it costs three times as much."""
    stream_run: int = 512
    """Bytes. Memory that is read in runs this long costs twice as much, as prefetching starts anew for each."""
    cores: int = 2
    """The fewest that a machine is taken to have. Results must not depend on how many it really has."""

    # The cost model

    byte_cost: int = 1
    """Work of moving a byte between a core and the shared cache."""
    tile_cost: int = 2000
    """Work of starting a tile's loops and calls."""

    # Threads

    thread_work: int = 200_000
    """Work from which a loop runs on threads: about ten microseconds, several times what waking them takes."""
    shard_work: int = 50_000
    """Work from which the shards of a map run on threads. It is that of one shard, and there are several."""
    thread_copy: int = 1 << 20
    """Bytes from which a copy runs on threads. Below that, one core's cache holds it."""
    thread_scratch: int = 1 << 25
    """Bytes that each thread of a loop may need for itself. Beyond this, many cores would multiply a program's
    memory."""
    thread_trips: int = 8
    """Iterations. Fewer may share out unevenly, and then an inner loop or a large product gets the threads instead."""

    # Which values are stored

    most_scalars: int = 16
    """Elements. An array up to this size is taken apart into variables, about as many as there are registers."""
    recompute_cost: int = 4
    """Work. A value this cheap is computed again at each use, which beats a store and a load."""
    most_inlined_cost: int = 400
    """Work. A more expensive element is stored whatever its uses, which bounds the size of a loop's body."""
    most_inlined_depth: int = 40
    """Nested ops. A deeper element is stored, which bounds the compiler's own recursion."""
    lazy_concatenation: int = 256
    """Elements from which a concatenation stays a view. Each of its users then has its loops split."""
    most_lazy_parts: int = 4
    """Parts of such a view. With more, the split loops grow larger than a copy is slow."""
    most_lazy_taps: int = 9
    """Slices of one large padded array. With more it is stored, for the same reason."""
    most_split_statements: int = 2500
    """Statements that splitting one loop may give, as each piece copies its body."""

    table_elements: int = 1 << 14
    """Elements that a program's constants may have once its index tables are among them. More would need a file."""

    most_terms: int = 40_000
    """Scalar ops that taking arrays apart may give, to leave out known zeros. The C++ compiler needs a second for
    2,000."""

    # Loop transformations

    least_tiling_gain: float = 0.05
    """A share of a group's cost. A smaller gain is within the error of the model, and not worth longer code."""
    most_grouped_ops: int = 1500
    """Ops from the first of a tiled group to the last, which keeps the search for groups linear."""
    least_blanked: int = 128
    """Columns from which a tile looks for those that its mask blanks, if it has an eighth as many rows."""
    sparse_update: int = 8
    """A ratio. An update of zeros with this many times fewer elements is added in place, rather than made first."""
    short_loop: int = 4
    """Iterations. An inner loop up to this length is unrolled, so that the loop around it vectorizes."""
    widest_struct: int = 12
    """Elements. If a loop carries many rows of such a length, which fills no vector, then loops over a row are
    short."""
    least_structs: int = 256
    """Rows from which that gains more than the longer code costs."""
    most_unrolled_statements: int = 240
    """Statements that unrolling a loop may give, before the instruction cache and the compiler suffer."""
    most_unrolled_terms: int = 128
    """Elements. A reduction of a small array up to this size becomes straight-line code."""
    small_nest: int = 1024
    """Iterations. Such a nest is in the cache anyway, and gains more from one flat loop than from fusing row by row."""
    short_row: int = 32
    """Elements. In a shorter row, much of an expensive function would fall into the scalar remainder."""
    fusion_window: int = 48
    """Statements back that a loop looks for another to fuse with, which keeps fusion linear."""
    most_fused_statements: int = 2000
    """Statements in a fused loop. The C++ compiler's time grows faster than a body does."""
    scalar_share: int = 32
    """A ratio. Expensive work loses its vector lanes when it is fused with a nest, so that must have this much more."""
    row_bytes: int = 1 << 14
    """Bytes. A fused loop keeps rows up to this size on the stack, in half of the first-level cache."""
    tile_side: int = 16
    """Elements. A tile's row of float32s is one cache line."""
    least_tiled_side: int = 128
    """Elements. The lines that a shorter column touches stay in the first-level cache without tiles."""
    layout_gain: int = 4
    """A ratio: the strided accesses that a structure of arrays must save for each one that it adds."""
    row_block: int = 1024
    """Elements. A longer reduction along a row is made in blocks, for accuracy and for threads."""
    column_block: int = 256
    """Rows. The same down a column, where no vector lanes share the terms, so that errors add up sooner."""
    longest_plain_run: int = 64
    """Elements. A longer running float32 sum is kept in float64, or else compensated."""

    # Calls

    library_product: int = 4096
    """Multiplications from which the library's matrix product makes up for its call and its packing."""
    library_vector_product: int = 16384
    """The same for a matrix and a vector, which plain loops do nearly as well."""
    least_packed_side: int = 400
    """Rows, columns and terms from which a product packs its right factor once, and not for each block of rows."""
    largest_inline_matrix: int = 4
    """Rows. Up to this size, a factorization in straight-line code beats the library."""
    longest_routine_map: int = 4096
    """Elements. Such an array stays in the cache and on one thread, so `sin_each` loses nothing to a fused loop."""
    shared_function_ops: int = 8
    """Ops from which a function that is called several times stays a function, for shorter code."""
    shared_array_function_ops: int = 200
    """The same for one that takes or returns a large array, since loops do not fuse across a call."""
    least_outlined_repeats: int = 16
    """Copies of one loop, on different arrays, from which they become calls of one procedure."""
    large_array: int = 1024
    """Elements. Beyond this, an extra pass over an array takes longer than the call."""

    # Memory

    least_swapped: int = 1024
    """Bytes. A smaller loop carry is copied rather than swapped, so that its address stays fixed."""
    largest_stack_buffer: int = 1 << 12
    """Bytes. Up to one page, a buffer goes on the stack, where the C++ compiler knows that nothing aliases it."""


_DEFAULT = Machine()
_current = ContextVar("machine", default=_DEFAULT)


def current_machine() -> Machine:
    """That of the lowering which is under way in this thread. Nearly every rule and pass consults it."""
    return _current.get()


@contextmanager
def tuning_for(machine: Machine) -> Iterator[None]:
    token = _current.set(machine)
    try:
        yield
    finally:
        _current.reset(token)
