"""Random programs that strain the loop layer: views, pieces, updates, reductions and loops that share their arrays.

They compute in int32, which wraps, so that every result is exact whatever the order of a sum.
"""

import random

import jax.numpy as jnp
import numpy as np
from jax import lax

SIDES = (1, 2, 3, 4, 5, 8, 9, 17, 33, 70)
MOST_ELEMENTS = 30_000


class Steps:
    """Each public method makes a new array from `x`, and may use any earlier one."""

    def __init__(self, seed, pool, depth=0):
        self.random, self.pool, self.depth = random.Random(seed), list(pool), depth

    def _any(self):
        return self.random.choice(self.pool[-4:] if self.random.random() < 0.6 else self.pool)

    def _like(self, shape):
        """An earlier array, made to fit."""
        same = [x for x in self.pool if x.shape == tuple(shape)]
        if same and self.random.random() < 0.8:
            return self.random.choice(same)
        other = self._any()
        if other.ndim == len(shape):
            edges = [self.random.randint(min(0, new - old), max(0, new - old)) for new, old in zip(shape, other.shape)]
            return lax.pad(other, 3, [(e, new - old - e, 0) for e, new, old in zip(edges, shape, other.shape)])
        return jnp.resize(other, tuple(shape))

    def _axis(self, x):
        return self.random.randrange(x.ndim)

    def _number(self):
        return self._any().ravel()[0] % 11 - 3

    def _inner(self, arrays):
        """A function that runs more steps on a loop's carries. It does the same each time that it is traced."""
        seed = self.random.random()

        def body(carries, *extra):
            steps = Steps(seed, [*self.pool[-2:], *carries, *(jnp.atleast_1d(x) for x in extra)], self.depth + 1)
            changed = [steps.random.choice(_SAME_SHAPE)(steps, x) for x in carries]
            steps.pool += changed
            steps._run(2)
            return tuple(new if steps.random.random() < 0.6 else steps._like(new.shape) for new in changed)

        return body

    def _run(self, count):
        for _ in range(count):
            step = self.random.choice(_SIMPLE + (_CONTROL if self.depth < 2 else []))
            x = jnp.atleast_1d(step(self, self._any()))
            if 0 < x.size <= MOST_ELEMENTS and x.ndim <= 4:
                self.pool.append(x)

    def arithmetic(self, x):
        y = self._like(x.shape)
        return self.random.choice([x + y, x * y + 1, jnp.maximum(x, y), jnp.where(x > y, x - 1, y * 3), x // 7 ^ y])

    def dear(self, x):
        return (x * x + 3) * (x - 5) * (x ^ 9) + x // 3

    def centre(self, x):
        return x - self.random.choice([jnp.sum, jnp.max])(x, axis=self._axis(x), keepdims=True)

    def flip(self, x):
        return jnp.flip(x, self._axis(x))

    def roll(self, x):
        return jnp.roll(x, self.random.randint(1, 3), self._axis(x)) + x

    def cumulate(self, x):
        return self.random.choice([lax.cumsum, lax.cummax])(x, self._axis(x), self.random.random() < 0.5)

    def sort(self, x):
        return self.random.choice([jnp.sort, jnp.argsort])(x, axis=self._axis(x))

    def update(self, x):
        shape = [self.random.choice([size, max(size - 1, 1), self.random.randint(1, size)]) for size in x.shape]
        part = lax.slice(x, [0] * x.ndim, shape) * 2 if self.random.random() < 0.5 else self._like(shape)
        return lax.dynamic_update_slice(x, part, [self.random.choice([1, self._number()]) for _ in shape])

    def scatter(self, x):
        places = self._like((self.random.choice(SIDES[:6]),)) % (len(x) + 3) - 2
        return self.random.choice([x.at[places].add, x.at[places].max])(self._like((len(places), *x.shape[1:])))

    def set_row(self, x):
        return x.at[self._number()].set(x[self._number()] + 1)

    def transpose(self, x):
        return x.transpose(self.random.sample(range(x.ndim), x.ndim))

    def reshape(self, x):
        rows = self.random.choice([size for size in SIDES if x.size % size == 0])
        return x.reshape(self.random.choice([(-1,), (rows, -1), (-1, rows), (-1, 1, rows)]))

    def slice(self, x):
        starts = [self.random.randrange(min(size, 3)) for size in x.shape]
        return lax.slice(x, starts, x.shape, [self.random.choice([1, 1, 2]) for _ in starts])

    def window(self, x):
        return lax.dynamic_slice_in_dim(x, self._number(), self.random.randint(1, len(x)))

    def pad(self, x):
        edges = [
            (self.random.randint(-(n > 1), 2), self.random.randint(0, 2), self.random.random() < 0.2) for n in x.shape
        ]
        return lax.pad(x, self._number(), [tuple(map(int, edge)) for edge in edges])

    def concatenate(self, x):
        return jnp.concatenate([x, *(self._like(x.shape) for _ in range(self.random.randint(1, 4)))], self._axis(x))

    def gather(self, x):
        places = self._like((self.random.choice(SIDES),)) % 40 - 5
        return jnp.take(x, places, self._axis(x), mode=self.random.choice(["clip", "fill"]))

    def outer(self, x):
        return x[..., None] * self._like((self.random.choice(SIDES),))

    def reduce(self, x):
        axes = tuple(self.random.sample(range(x.ndim), self.random.randint(1, x.ndim)))
        return self.random.choice([x.sum(axes), x.min(axes), x.argmax(axes[0]), (x > 0).all(axes).astype(jnp.int32)])

    def product(self, x):
        axis = self._axis(x)
        shape, side = [x.shape[axis], self.random.choice(SIDES)], self.random.randrange(2)
        return jnp.tensordot(x, self._like(shape[::-1] if side else shape), ([axis], [side]))

    def repeat(self, x):
        carries = (x, self._like(x.shape), self._any())
        body = self._inner(carries)
        results = lax.fori_loop(0, self.random.choice([3, self._number() % 4]), lambda i, c: body(c, i), carries)
        self.pool += results[1:]
        return results[0]

    def scan(self, x):
        carries = (x, self._any())
        body, rows = self._inner(carries), self._like((3, 5))
        (x, y), history = lax.scan(
            lambda c, row: (body(c, row), c[1]), carries, rows, reverse=self.random.random() < 0.5
        )
        self.pool += [y, history.reshape(-1, *y.shape[1:])] if history.size <= MOST_ELEMENTS else [y]
        return x

    def iterate(self, x):
        body = self._inner((x,))
        return lax.while_loop(lambda s: (s[0] < 3) & (s[1].sum() != 7), lambda s: (s[0] + 1, *body(s[1:])), (0, x))[1]

    def branch(self, x):
        carries = (x, self._like(x.shape))
        x, y = lax.switch(self._number() % 3, [self._inner(carries), self._inner(carries), lambda c: c[::-1]], carries)
        self.pool.append(y)
        return x


_SAME_SHAPE = [
    Steps.arithmetic,
    Steps.dear,
    Steps.centre,
    Steps.flip,
    Steps.roll,
    Steps.update,
    Steps.update,
    Steps.scatter,
    Steps.set_row,
]
_CONTROL = [Steps.repeat, Steps.scan, Steps.iterate, Steps.branch]
_SIMPLE = [
    step for name, step in vars(Steps).items() if not name.startswith("_") and step not in _CONTROL
] + _SAME_SHAPE


def random_program(seed, steps=10):
    """A function and its arguments."""
    choose = random.Random(seed)
    shape = choose.choice(
        [(5000,), (130, 70), *([[choose.choice(SIDES) for _ in range(rank)] for rank in (1, 2, 2, 2)])]
    )
    shapes = [shape, shape, [choose.choice(SIDES[:7]) for _ in range(3)]]
    arguments = [np.random.default_rng([seed, k]).integers(-9, 9, size, np.int32) for k, size in enumerate(shapes)]

    def program(*arrays):
        maker = Steps(seed, arrays)
        maker._run(steps)
        return [*maker.pool[-3:], maker.random.choice(maker.pool)]

    return program, arguments
