"""Random programs on small whole numbers, whose results are exact whatever the order of a sum.

They strain the loop layer: views, pieces, updates, reductions, library calls, and loops that share their arrays. A seed
chooses the steps, the dtype, NaNs, a symbolic size, vmap or grad, and how far the machine's thresholds are shrunk.
"""

import contextlib
import random
from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxtrans.ir import dims

SIDES = (1, 2, 3, 4, 5, 8, 9, 17, 33)
SYMBOLIC_LENGTH = 11
# With these, arrays of a few dozen elements take the paths of large ones.
SMALL_MACHINE = {
    **dict.fromkeys(["l1_cache", "page", "thread_copy", "largest_stack_buffer", "row_bytes"], 64),
    **dict.fromkeys(["thread_work", "most_inlined_cost"], 40),
    **dict.fromkeys(["library_product", "library_vector_product", "least_swapped", "lazy_concatenation"], 8),
    **dict.fromkeys(["small_nest", "row_block", "column_block", "longest_plain_run", "most_scalars"], 4),
    **dict.fromkeys(["largest_inline_matrix", "shared_function_ops", "tile_side", "thread_trips"], 2),
    "least_tiled_side": 5,
    "layout_gain": 0,
    **dict.fromkeys(["l2_cache", "sparse_update", "least_structs"], 2),
}


def _wrapped(x):
    if jnp.iscomplexobj(x):
        return lax.complex(_wrapped(x.real), _wrapped(x.imag))
    whole = jnp.round(x)
    return whole - 8 * jnp.round(whole / 8)


_tamed = jax.custom_vjp(_wrapped)
_tamed.defvjp(lambda x: (_wrapped(x), None), lambda _, cotangent: (_wrapped(cotangent),))


def tame(x):
    """Rounds floats, and their cotangents, to small whole numbers again. Integers wrap around by themselves."""
    return x if x.dtype == jnp.int32 else _tamed(x)


def guess(size):
    return dims.substitute(dims.parse(str(size)), {"n": SYMBOLIC_LENGTH})


def ordered(x):
    """Extremes and sorting need real numbers, and their gradients divide by the number of ties."""
    return lax.stop_gradient(x.real)


class Steps:
    """Each public method makes a new array from `x`, and may use any earlier one."""

    def __init__(self, seed, pool, kind, depth=0):
        self.random, self.pool, self.kind, self.depth = random.Random(seed), list(pool), kind, depth

    def _one_of(self, *makers):
        return self.random.choice(makers)()

    def _any(self):
        return self.random.choice(self.pool[-4:] if self.random.random() < 0.6 else self.pool)

    def _like(self, *shape):
        """An earlier array, made to fit."""
        same = [x for x in self.pool if x.shape == shape]
        if same and self.random.random() < 0.8:
            return self.random.choice(same)
        other = self._any()
        if other.ndim != len(shape):
            other = other.reshape(*[1] * (len(shape) - 1), -1)
        elif self.random.random() < 0.5:
            return lax.pad(other, other.dtype.type(3), [(new - old, 0, 0) for new, old in zip(shape, other.shape)])
        places = [jnp.arange(new) % old for new, old in zip(shape, other.shape)]
        return other[jnp.ix_(*places)] if shape else other.ravel()[0]

    def _axis(self, x):
        return self.random.randrange(x.ndim)

    def _side(self):
        return self.random.choice(SIDES)

    def _part(self, size):
        return self.random.choice([size, jax.core.max_dim(size - 1, 1), (size + 1) // 2, 1])

    def _integers(self, *shape):
        return self._like(*shape).real.astype(jnp.int32)

    def _number(self):
        return self._any().ravel()[0].real.astype(jnp.int32) % 11 - 3

    def _floats(self, x):
        """Libraries differ in how far they spread a NaN."""
        x = x.astype(jnp.float32) if x.dtype == jnp.int32 else x
        return tame(jnp.where((x == x) & (abs(x) < 1000), x, 1))

    def _fixed(self, x):
        """JAX can neither export an FFT along a symbolic axis, nor transpose a strided convolution."""
        return self._like(*map(guess, x.shape)) if self.kind.is_symbolic else x

    def _inner(self):
        """A function that runs more steps on a loop's carries. It does the same each time that it is traced."""
        seed = self.random.random()

        def body(carries, *extra):
            given = [jnp.atleast_1d(x).astype(self.kind.dtype) for x in extra]
            steps = Steps(seed, [*self.pool[-2:], *carries, *given], self.kind, self.depth + 1)
            changed = [steps._try(steps.random.choice(_SAME_SHAPE), x) for x in carries]
            steps.pool += changed
            steps._run(1)
            return tuple(new if steps.random.random() < 0.7 else steps._like(*new.shape) for new in changed)

        return body

    def _try(self, step, x):
        """JAX refuses some steps on a symbolic size."""
        refusals = (TypeError, ValueError, NotImplementedError, jax.errors.InconclusiveDimensionOperation)
        with contextlib.suppress(*refusals * self.kind.is_symbolic):
            return jnp.atleast_1d(step(self, x)).astype(self.kind.dtype)
        return x

    def _run(self, count):
        for _ in range(count):
            x = self._try(self.random.choice(_SIMPLE + _CONTROL * (self.depth < 2)), self._any())
            if 0 < guess(x.size) <= self.kind.most_elements and x.ndim <= 4:
                self.pool.append(x)

    def arithmetic(self, x):
        y = self._like(*x.shape)
        return self._one_of(
            lambda: x + y,
            lambda: tame(tame(x) * tame(y) + 1),
            lambda: jnp.maximum(x.real, y.real),
            lambda: jnp.where(x.real > y.real, x - 1, -y),
        )

    def expensive(self, x):
        x = tame(x)
        return tame((x * x + 3) * (x - 5) * (x + 1) + (jnp.round(4 * jnp.cos(ordered(x) % 5)).astype(x.dtype)))

    def centre(self, x):
        axis = self._axis(x)
        return x - self._one_of(lambda: tame(x.sum(axis, keepdims=True)), lambda: ordered(x).max(axis, keepdims=True))

    def flip(self, x):
        return jnp.flip(x, self._axis(x))

    def roll(self, x):
        return jnp.roll(x, self.random.randint(1, 3), self._axis(x)) + x

    def stencil(self, x):
        for axis in (self._axis(x), self._axis(x)):
            x = jnp.diff(tame(x * x + 1), axis=axis) if guess(x.shape[axis]) > 4 else x
        return x

    def segment_sum(self, x):
        count = self._side()
        return tame(jax.ops.segment_sum(tame(x * x), self._integers(x.shape[0]) % (count + 1), count))

    def divide(self, x):
        divisor = self.random.choice([1, 2, 3, 8])
        return self._integers(*x.shape) // divisor + self._integers(*x.shape) % divisor

    def shift(self, x):
        """The update overlaps its source."""
        before = (slice(None),) * self._axis(x)
        target, source = self.random.sample([(*before, slice(1, None)), (*before, slice(None, -1))], 2)
        return self.random.choice([x.at[target].set, x.at[target].add])(x[source])

    def cumulate(self, x):
        along = self._axis(x), self.random.random() < 0.5
        return self._one_of(lambda: tame(lax.cumsum(x, *along)), lambda: lax.cummax(ordered(x), *along))

    def sort(self, x):
        return self.random.choice([jnp.sort, jnp.argsort])(ordered(x), axis=self._axis(x))

    def update(self, x):
        shape = [self._part(size) for size in x.shape]
        part = -lax.slice(x, [0] * x.ndim, shape) if self.random.random() < 0.5 else self._like(*shape)
        starts = [self._one_of(lambda: jnp.int32(1), self._number) for _ in shape]
        return lax.dynamic_update_slice(x, part, starts)

    def scatter(self, x):
        places = self._integers(self.random.choice(SIDES[:6])) % (guess(x.shape[0]) + 3) - 2
        new = self._like(len(places), *x.shape[1:])
        return self._one_of(lambda: tame(x.at[places].add(new)), lambda: ordered(x).at[places].max(ordered(new)))

    def set_row(self, x):
        return x.at[self._number()].set(x[self._number()] + 1)

    def revisit(self, x):
        """Indices that may or may not be equal."""
        first, second = self._number() % 2, self._number() % 2
        return x.ravel().at[jnp.stack([first, second, first])].add(self._like(3), mode="clip").reshape(x.shape)

    def transpose(self, x):
        return x.transpose(self.random.sample(range(x.ndim), x.ndim))

    def mirror(self, x):
        grid = self._like(*self.random.choices(SIDES[4:], k=2))
        self.pool.append(grid)
        return lax.cumsum(tame(grid), 0).T - self._like(*grid.shape[::-1])

    def reshape(self, x):
        rows = self.random.choice([size for size in SIDES if x.size % size == 0])
        return x.reshape(self.random.choice([(-1,), (rows, -1), (-1, rows), (-1, 1, rows)]))

    def slice(self, x):
        starts = [self.random.randrange(min(guess(size), 3)) for size in x.shape]
        return lax.slice(x, starts, x.shape, [self.random.choice([1, 1, 2]) for _ in starts])

    def window(self, x):
        return lax.dynamic_slice_in_dim(x, self._number(), self._part(x.shape[0]))

    def pad(self, x):
        pick = self.random.randint
        edges = [(pick(-(guess(n) > 1), 2), pick(0, 2), int(self.random.random() < 0.2)) for n in x.shape]
        return lax.pad(x, self._number().astype(x.dtype), edges)

    def concatenate(self, x):
        return jnp.concatenate([x, *(self._like(*x.shape) for _ in range(self.random.randint(1, 4)))], self._axis(x))

    def gather(self, x):
        places = self._integers(self._side()) * 3
        return jnp.take(x, places, self._axis(x), mode=self.random.choice(["clip", "fill"]), fill_value=7)

    def outer(self, x):
        return tame(tame(x)[..., None] * tame(self._like(self._side())))

    def distances(self, x):
        points = tame(self._like(self.random.choice(SIDES[-3:]), self.random.randint(2, 4)))
        return tame(((points[:, None] - points) ** 2).sum(-1).sum(1))

    def reduce(self, x):
        axes, keys = tuple(self.random.sample(range(x.ndim), self.random.randint(1, x.ndim))), ordered(x)
        return self._one_of(
            lambda: tame(x.sum(axes)),
            lambda: keys.min(axes),
            lambda: keys.argmax(axes[0]),
            lambda: (keys > 0).all(axes),
        )

    def product(self, x):
        axis, side = self._axis(x), self.random.randrange(2)
        other = tame(self._like(*[x.shape[axis], self._side()][:: -1 if side else 1]))
        if x.ndim > 1 and self.random.random() < 0.3:
            return tame(jnp.einsum("...ij,...kj->...ik", tame(x), tame(self._like(*x.shape))))
        return tame(jnp.tensordot(tame(x), other, ([axis], [side])))

    def convolve(self, x):
        rank, pick, x = min(x.ndim, 2), self.random.randint, self._fixed(x)
        image = self._floats(x).reshape(1, -1, *x.shape[-rank:])
        kernel = self._floats(self._like(pick(1, 3), image.shape[1], *(pick(1, 3) for _ in range(rank))))
        strides, padding = [pick(1, 2) for _ in range(rank)], [(pick(1, 2), pick(1, 2)) for _ in range(rank)]
        return tame(lax.conv_general_dilated(image, kernel, strides, padding, [pick(1, 2) for _ in range(rank)]))[0]

    def correlate(self, x):
        """A circular convolution of whole numbers is whole."""
        x = self._floats(self._fixed(x))
        y, axis, fft = self._floats(self._like(*x.shape)), self._axis(x), jnp.fft
        if jnp.iscomplexobj(x):
            return tame(fft.ifft(fft.fft(x, axis=axis) * fft.fft(y, axis=axis), axis=axis))
        return tame(fft.irfft(fft.rfft(x, axis=axis) * fft.rfft(y, axis=axis), x.shape[axis], axis))

    def solve(self, x):
        """The matrices have the determinant 1, so their inverses are whole too."""
        side = self.random.choice(SIDES[1:6])
        below = jnp.sign(ordered(self._floats(self._like(side - 1))))
        b = self._floats(self._like(side, self._side()))
        lower = (jnp.eye(side, dtype=below.dtype) + jnp.diag(below, -1)).astype(b.dtype)
        square = lower @ lower.T

        def rebuilt(*factors):
            return jnp.linalg.multi_dot(factors[:1] + tuple(map(_as_matrix, factors[1:]))) @ b

        return tame(
            self._one_of(
                lambda: jnp.linalg.solve(square[::-1], b),
                lambda: jax.scipy.linalg.solve_triangular(lower, b, lower=True, trans=self.random.randrange(2)),
                lambda: jnp.linalg.cholesky(square) @ b,
                lambda: rebuilt(*jnp.linalg.qr(square)),
                lambda: rebuilt(*jnp.linalg.svd(lower)),
                lambda: (lambda w, v: rebuilt(v, w, v.conj().T))(*jnp.linalg.eigh(square)),
            )
        )

    def repeat(self, x):
        carries, body = (x, self._like(*x.shape), self._any()), self._inner()
        count = 3 if self.kind.transformation == "grad" or self.random.random() < 0.5 else self._number() % 4
        results = lax.fori_loop(0, count, lambda i, c: body(c, i), carries)
        self.pool += results[1:]
        return results[0]

    def scan(self, x):
        body, rows, reverse = self._inner(), self._like(3, 5), self.random.random() < 0.5
        (x, y), history = lax.scan(lambda c, row: (body(c, row), c[1]), (x, self._any()), rows, reverse=reverse)
        self.pool += [y, history.reshape(-1, *y.shape[1:])] if guess(history.size) <= self.kind.most_elements else [y]
        return x

    def iterate(self, x):
        if self.kind.transformation == "grad":
            return self.repeat(x)
        body = self._inner()
        return lax.while_loop(lambda s: (s[0] < 3) & (s[1].sum() != 7), lambda s: (s[0] + 1, *body(s[1:])), (0, x))[1]

    def count_down(self, x):
        """Each row takes a number of steps of its own."""

        def row(values):
            steps = values.ravel()[0].real.astype(jnp.int32) % 5
            return lax.while_loop(lambda s: s[0] > 0, lambda s: (s[0] - 1, tame(s[1] * 3 + 1)), (steps, values))[1]

        return jax.vmap(row)(lax.stop_gradient(x))

    def branch(self, x):
        branches = [self._inner(), self._inner(), lambda c: c[::-1]]
        x, y = lax.switch(self._number() % 3, branches, (x, self._like(*x.shape)))
        self.pool.append(y)
        return x

    def call(self, x):
        function = jax.jit(self._inner())
        return function(function((x,)))[0]


def _as_matrix(factor):
    return jnp.diag(factor) if factor.ndim == 1 else factor


_SAME_SHAPE = [
    getattr(Steps, name)
    for name in "arithmetic expensive centre flip roll shift update scatter set_row revisit".split()
]
_CONTROL = [Steps.repeat, Steps.scan, Steps.iterate, Steps.branch, Steps.call]
_SIMPLE = [step for name, step in vars(Steps).items() if not name.startswith("_") and step not in _CONTROL]


@dataclass(frozen=True)
class Kind:
    dtype: str
    transformation: str | None
    is_symbolic: bool
    has_nans: bool
    most_elements: int


class ExactProgram:
    def __init__(self, seed):
        choose = random.Random(seed)
        dtype = choose.choice(["int32", "int32", "float32", "float32", "float64", "complex64"])
        transformation = choose.choice([None, None, "vmap", *["grad"] * 2 * dtype.startswith("float")])
        has_nans = dtype.startswith("float") and transformation != "grad" and choose.random() < 0.5
        is_large = choose.random() < 0.1
        self.kind = Kind(dtype, transformation, choose.random() < 0.15, has_nans, 30_000 if is_large else 1500)
        self.machine = {} if is_large else {k: v for k, v in SMALL_MACHINE.items() if choose.random() < 0.75}
        shape = [choose.choice(SIDES[1:]) for _ in range(choose.choice([1, 2, 2, 2]))]
        shape = choose.choice([[5000], [130, 135]]) if is_large else shape
        declared = [*jax.export.symbolic_shape("n", constraints=["n >= 4"]), *shape[1:]]
        shapes = [declared if self.kind.is_symbolic else shape] * 2 + [[choose.choice(SIDES[:6]) for _ in range(3)]]
        self._axes = [0, choose.choice([0, None]), choose.choice([0, None])] if transformation == "vmap" else [None] * 3
        batch, self._seed, self._steps = choose.choice([3, 9]), seed, choose.randint(2, 5)
        self.types = [
            jax.ShapeDtypeStruct((*[batch] * (axis == 0), *shape), dtype) for axis, shape in zip(self._axes, shapes)
        ]
        self.sizes = [SYMBOLIC_LENGTH] * self.kind.is_symbolic
        self.arguments = [self._numbers(np.random.default_rng([seed, k]), x.shape) for k, x in enumerate(self.types)]

    def _numbers(self, generator, shape):
        real, imaginary = generator.integers(-4, 5, (2, *map(guess, shape)))
        numbers = (real + 1j * imaginary if self.kind.dtype == "complex64" else real).astype(self.kind.dtype)
        if self.kind.has_nans:
            numbers.flat[generator.integers(numbers.size)] = np.nan
        return numbers

    def _forward(self, *arrays):
        maker = Steps(self._seed, arrays, self.kind)
        maker._run(self._steps)
        return [*maker.pool[-3:], maker.random.choice(maker.pool)]

    def function(self, *arrays):
        if self.kind.transformation == "grad":
            results, pull_back = jax.vjp(self._forward, *arrays)
            return results[-1], pull_back([tame(y) + 1 for y in results])
        return (jax.vmap(self._forward, self._axes) if self.kind.transformation else self._forward)(*arrays)

    def expected(self, function, **options):
        function = jax.jit(jax.export.export(function)(*self.types).call) if self.kind.is_symbolic else function
        compiled = function.lower(*self.arguments).compile({"xla_backend_optimization_level": 0, **options})
        return compiled(*self.arguments)
