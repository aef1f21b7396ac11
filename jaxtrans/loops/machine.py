"""The machine that loops are tuned for: a desktop CPU with 256-bit vectors and a few cores.

These numbers steer speed, code size and the order in which a long sum is rounded, and nothing else. They are read at
each use, so that tests can shrink them and send small arrays down the paths of large ones. Work is counted in simple
operations, such as one addition or one load.
"""

# Hardware

VECTOR_LANES = 8
"""Elements. The float32s in one vector, and so the shortest loop that fills one."""
CACHE_LINE = 64
"""Bytes. Buffers start on one, and threads never share one."""
PAGE = 1 << 12
"""Bytes. Buffers that lie a multiple of it apart compete for the same lines of the cache."""
L1_CACHE = 1 << 15
"""Bytes. A buffer this large evicts everything else, so it is overwritten in place or borrows an output's memory."""
L2_CACHE = 1 << 18
"""Bytes that a tile can count on in a core's own cache, beside what streams through."""
L3_CACHE = 1 << 21
"""Bytes. One core's share of the last cache. Traffic beyond it costs three times as much."""
STREAM_RUN = 512
"""Bytes. Memory that is read in runs this long costs twice as much, as prefetching starts anew for each."""
CORES = 2
"""The fewest that a machine is taken to have. Results must not depend on how many it really has."""

# The cost model

BYTE_COST = 1
"""Work of moving a byte between a core and the shared cache."""
PRODUCT_SPEED = 4
"""Multiplications of a matrix product in the time of one simple operation, as they need no loads of their own."""
SCALAR_COST = 16
"""Work of one element of a loop that cannot run in vector lanes, such as a scatter."""
TILE_COST = 2000
"""Work of starting a tile's loops and calls."""
FUNCTION_COST = 24
"""Work of an elementary function, which is a polynomial of about ten terms after a range reduction."""
DIVISION_COST = 6
"""Work of a division or a square root, which is about their reciprocal throughput."""
SORT_COST = 100
"""Work for each element of a sorted row: a radix sort makes several passes that do not vectorize."""
FFT_COST = 50
"""Work for each point of a Fourier transform: five operations in each of about ten stages."""
TYPICAL_TRIPS = 100
"""Iterations. What a loop counts as whose end only the data knows."""

# Threads

THREAD_WORK = 200_000
"""Work from which a loop runs on threads: about ten microseconds, several times what waking them takes."""
SHARD_WORK = 50_000
"""Work from which the shards of a map run on threads. It is that of one shard, and there are several."""
THREAD_COPY = 1 << 20
"""Bytes from which a copy runs on threads. Below that, one core's cache holds it."""
THREAD_SCRATCH = 1 << 25
"""Bytes that each thread of a loop may need for itself. Beyond this, many cores would multiply a program's memory."""
THREAD_TRIPS = 8
"""Iterations. Fewer share out unevenly, so an inner loop or a large product gets the threads instead."""
SELF_THREADED_PRODUCT = 1 << 22
"""Multiplications from which the library shares one matrix product out among threads by itself."""

# Which values are stored

MOST_SCALARS = 16
"""Elements. An array up to this size is taken apart into variables, about as many as there are registers."""
RECOMPUTE_COST = 4
"""Work. A value this cheap is computed again at each use, which beats a store and a load."""
MOST_INLINED_COST = 400
"""Work. A more expensive element is stored whatever its uses, which bounds the size of a loop's body."""
MOST_INLINED_DEPTH = 40
"""Nested ops. A deeper element is stored, which bounds the compiler's own recursion."""
LAZY_CONCATENATION = 256
"""Elements from which a concatenation stays a view. Each of its users then has its loops split."""
MOST_LAZY_PARTS = 4
"""Parts of such a view. With more, the split loops grow larger than a copy is slow."""
MOST_LAZY_TAPS = 9
"""Slices of one large padded array. With more it is stored, for the same reason."""
MOST_SPLIT_STATEMENTS = 2500
"""Statements that splitting one loop may give, as each piece copies its body."""

MOST_TERMS = 40_000
"""Scalar ops that taking arrays apart may give, to leave out known zeros. The C++ compiler needs a second for 2,000."""

# Loop transformations

LEAST_TILING_GAIN = 0.05
"""A share of a group's cost. A smaller gain is within the error of the model, and not worth longer code."""
MOST_GROUPED_OPS = 1500
"""Ops from the first of a tiled group to the last, which keeps the search for groups linear."""
SPARSE_UPDATE = 8
"""A ratio. An update of zeros with this many times fewer elements is added in place, rather than made first."""
SHORT_LOOP = 4
"""Iterations. An inner loop up to this length is unrolled, so that the loop around it vectorizes."""
WIDEST_STRUCT = 12
"""Elements. If a loop carries many rows of such a length, which fills no vector, then loops over a row are short."""
LEAST_STRUCTS = 256
"""Rows from which that gains more than the longer code costs."""
MOST_UNROLLED_STATEMENTS = 240
"""Statements that unrolling a loop may give, before the instruction cache and the compiler suffer."""
MOST_UNROLLED_TERMS = 128
"""Elements. A reduction of a small array up to this size becomes straight-line code."""
SMALL_NEST = 1024
"""Iterations. Such a nest is in the cache anyway, and gains more from one flat loop than from fusing row by row."""
SHORT_ROW = 32
"""Elements. In a shorter row, much of an expensive function would fall into the scalar remainder."""
FUSION_WINDOW = 48
"""Statements back that a loop looks for another to fuse with, which keeps fusion linear."""
MOST_FUSED_STATEMENTS = 2000
"""Statements in a fused loop. The C++ compiler's time grows faster than a body does."""
SCALAR_SHARE = 32
"""A ratio. Expensive work loses its vector lanes when it is fused with a nest, so that must have this much more."""
ROW_BYTES = 1 << 14
"""Bytes. A fused loop keeps rows up to this size on the stack, in half of the first-level cache."""
TILE_SIDE = 16
"""Elements. A tile's row of float32s is one cache line."""
LEAST_TILED_SIDE = 128
"""Elements. The lines that a shorter column touches stay in the first-level cache without tiles."""
LAYOUT_GAIN = 4
"""A ratio: the strided accesses that a structure of arrays must save for each one that it adds."""
ROW_BLOCK = 1024
"""Elements. A longer reduction along a row is made in blocks, for accuracy and for threads."""
COLUMN_BLOCK = 256
"""Rows. The same down a column, where no vector lanes share the terms, so that errors add up sooner."""
LONGEST_PLAIN_RUN = 64
"""Elements. A longer running float32 sum is kept in float64, or else compensated."""

# Calls

LIBRARY_PRODUCT = 4096
"""Multiplications from which the library's matrix product makes up for its call and its packing."""
LIBRARY_VECTOR_PRODUCT = 16384
"""The same for a matrix and a vector, which plain loops do nearly as well."""
LARGEST_INLINE_MATRIX = 4
"""Rows. Up to this size, a factorization in straight-line code beats the library."""
LONGEST_ROUTINE_MAP = 4096
"""Elements. Such an array stays in the cache and on one thread, so `sin_each` loses nothing to a fused loop."""
SHARED_FUNCTION_OPS = 8
"""Ops from which a function that is called several times stays a function, for shorter code."""
SHARED_ARRAY_FUNCTION_OPS = 200
"""The same for one that takes or returns a large array, since loops do not fuse across a call."""
LEAST_OUTLINED_REPEATS = 16
"""Copies of one loop, on different arrays, from which they become calls of one procedure."""
LARGE_ARRAY = 1024
"""Elements. Beyond this, an extra pass over an array takes longer than the call."""

# Memory

LEAST_SWAPPED = 1024
"""Bytes. A smaller loop carry is copied rather than swapped, so that its address stays fixed."""
LARGEST_STACK_BUFFER = 1 << 12
"""Bytes. Up to one page, a buffer goes on the stack, where the C++ compiler knows that nothing aliases it."""
