"""A Hypothesis generator of random, well-typed JAX programs.

A program is a list of (step, seed). Each step picks its operands and parameters from what exists when it is traced, so
any sublist is a program too, and shrinking works. Values are either exact (small whole numbers, in any dtype) or
smooth; only exact ones reach comparisons, sorts and indices, so rounding cannot change a result by much.
"""

import functools
import os
import random
from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np
from hypothesis import HealthCheck, settings
from hypothesis import strategies as st
from jax import lax

from support.agreement import assert_close

DTYPES = ["float32"] * 4 + ["int32", "int32", "int8", "uint8", "uint32", "bool", "float16", "bfloat16"]
SIZES = [1, 2, 2, 3, 3, 4, 5, 7, 19, 40]
LARGEST = 4000
DEEPEST = 2


def examples(quick):
    """Settings for `quick` examples, or for JAXTRANS_EXAMPLES new ones on each run."""
    asked = int(os.environ.get("JAXTRANS_EXAMPLES", 0))
    return settings(
        max_examples=asked or quick,
        derandomize=not asked,
        deadline=None,
        database=None,
        suppress_health_check=list(HealthCheck),
    )


def is_float(x):
    return jnp.issubdtype(x.dtype, jnp.floating)


def small(x, like=None):
    """Whole numbers that every dtype holds exactly."""
    dtype = (x if like is None else like).dtype
    return (jnp.clip(x, -1000, 1000) if is_float(x) else x).astype("int32").__mod__(13).astype(dtype)


def fit(x, like):
    return small(jnp.resize(x, like.shape), like) if x.dtype != like.dtype else jnp.resize(x, like.shape)


class Scope:
    def __init__(self, exact, depth=0):
        self.exact, self.smooth, self.depth, self.random = list(exact), [], depth, None

    def pick(self, rank=0, values=None):
        values = values or self.exact
        x = values[-1 - min(int(self.random.expovariate(0.4)), len(values) - 1)]
        return x.reshape(x.shape + (1,) * (rank - x.ndim)) if x.ndim < rank else x

    def number(self, rank=0):
        x = self.pick(rank)
        return x.astype("int32") if x.dtype == bool else x

    def wide(self, rank=0):
        return small(self.pick(rank)).astype(self.random.choice(["float32", "int32"]))

    def real(self, rank=0):
        return (
            self.pick(rank, self.smooth)
            if self.smooth and self.random.random() < 0.6
            else small(self.pick(rank)).astype("float32") / 7
        )

    def axis(self, x):
        return self.random.randrange(x.ndim)

    def index(self, *shape):
        return jnp.resize(small(self.pick()).astype("int32"), shape) - self.random.choice([0, 4])

    def operand_for(self, x):
        shape = [self.random.choice([size, size, 1]) for size in x.shape[self.random.randint(0, x.ndim) :]]
        return fit(self.pick(), jnp.zeros(shape, x.dtype))

    def nested(self, names=None):
        """A function from values to a scope in which a few more steps have run."""
        names = names or (list(EXACT) if self.depth < DEEPEST else list(FLAT))
        steps = [(self.random.choice(names), self.random.getrandbits(30)) for _ in range(self.random.randint(1, 4))]
        visible = list(self.exact)
        return lambda *params, smooth=(): Scope([*visible, *params], self.depth + 1).run(steps, smooth)

    def run(self, steps, smooth=()):
        self.smooth += smooth
        for name, seed in steps:
            self.random = random.Random(seed)
            results = jax.tree.leaves(STEPS[name](self))
            (self.smooth if name in SMOOTH else self.exact).extend(x for x in results if 0 < x.size <= LARGEST)
        return self


def arithmetic(s):
    x = small(s.number())
    f = s.random.choice([jnp.add, jnp.subtract, jnp.multiply, jnp.maximum, jnp.minimum, jnp.fmod])
    y = small(s.operand_for(x))
    return f(x, y + 1 if f is jnp.fmod else y)


def integer(s):
    x = small(s.pick()).astype(s.random.choice(["int32", "int8", "uint8", "uint32"])) - 5
    functions = [jnp.floor_divide, jnp.mod, jnp.bitwise_xor, jnp.bitwise_and, jnp.left_shift, jnp.right_shift]
    return small(s.random.choice(functions)(x * 37, s.operand_for(x)))


def choose(s):
    x = s.pick()
    mask = s.random.choice([jnp.less, jnp.equal, jnp.greater_equal])(x, s.operand_for(x))
    return mask, jnp.where(mask, s.operand_for(x), x)


def rearrange(s):
    x = s.pick(1)
    axis, order = s.axis(x), s.random.sample(range(x.ndim), x.ndim)
    return s.random.choice(
        [
            lambda: x.transpose(order),
            lambda: jnp.flip(x, axis),
            lambda: x.reshape([x.shape[k] for k in order]),
            lambda: x.reshape(x.shape[0], -1),
            lambda: jnp.roll(x, 2, axis),
            lambda: jnp.repeat(x, 2, axis),
            lambda: (
                jnp.broadcast_to(jnp.expand_dims(x, axis), (*x.shape[:axis], 3, *x.shape[axis:])) if x.ndim < 4 else x
            ),
            lambda: jnp.concatenate([x, fit(s.pick(), x)], axis),
            lambda: jnp.stack([fit(s.pick(), x), x], axis) if x.ndim < 4 else x,
        ]
    )()


def static_index(s, x):
    def one(size):
        start = s.random.randrange(size)
        return s.random.choice([start, slice(None), slice(start, None), slice(start + 1), slice(start, None, -2)])

    return tuple(map(one, x.shape))


def mixed_index(s, x):
    index, shape = list(static_index(s, x)), s.random.choice([(), (), (3,), (2, 2)])
    for axis in s.random.sample(range(x.ndim), s.random.randint(1, min(x.ndim, 2))):
        index[axis] = s.index(*shape)
    return tuple(index)


def read(s):
    x = s.pick(1)
    if s.random.random() < 0.4:
        return x[static_index(s, x)]
    return x.at[mixed_index(s, x)].get(**s.random.choice([{}, {"mode": "clip"}, {"mode": "fill", "fill_value": 1}]))


def write(s):
    x = s.number(1)
    index = s.random.choice([static_index, mixed_index, mixed_index])(s, x)
    may_repeat = any(np.ndim(each) for each in index if not isinstance(each, slice))
    method = s.random.choice(["add", "max", "min"] + ["set"] * 3 * (not may_repeat))
    return getattr(x.at[index], method)(small(s.operand_for(x[index])), mode=s.random.choice(["drop", "clip"]))


def window(s):
    x = s.pick(1)
    sizes = [s.random.randint(1, size) for size in x.shape]
    part = lax.dynamic_slice(x, [s.index() for _ in sizes], sizes)
    return part, lax.dynamic_update_slice(x, s.random.choice([part, fit(s.pick(), part)]), [s.index() for _ in sizes])


def pad(s):
    x = s.pick(1)
    config = [
        (s.random.randint(-(size > 1), 2), s.random.randint(0, 2), s.random.choice([0, 0, 1])) for size in x.shape
    ]
    return lax.pad(x, fit(s.pick(), jnp.zeros((), x.dtype)), config)


def reduce(s):
    x = s.wide(1)
    axes = s.random.sample(range(x.ndim), s.random.randint(1, x.ndim))
    f = s.random.choice([jnp.sum, jnp.sum, jnp.max, jnp.min, jnp.any])
    return f(x, axes, keepdims=s.random.random() < 0.5)


def along_axis(s):
    x = s.wide(1)
    f = s.random.choice([jnp.cumsum, lax.cummax, jnp.sort, jnp.argsort, jnp.argmax, jnp.argmin])
    return f(x, axis=s.axis(x))


def product(s):
    x = s.wide(2)
    inner, *others = s.random.sample(range(x.ndim), x.ndim)
    batch = others[: s.random.randint(0, 1)]
    shape = [x.shape[inner], *(x.shape[k] for k in batch), s.random.choice(SIZES)]
    order = s.random.sample(range(len(shape)), len(shape))
    y = small(fit(s.pick(), jnp.zeros([shape[k] for k in order], x.dtype)))
    return small(lax.dot_general(x, y, (([inner], [order.index(0)]), (batch, [order.index(1)] * len(batch)))))


def carried(s, body, carries, *extra):
    inner = body(*extra, *carries)
    return [fit(inner.pick(), like) for like in carries]


def branch(s):
    likes = [s.pick(), s.pick()]
    branches = [functools.partial(carried, s, s.nested(), likes) for _ in range(s.random.randint(2, 3))]
    return lax.cond(s.index() > 3, *branches) if len(branches) == 2 else lax.switch(s.index(), branches)


def loop(s):
    body, carries = s.nested(), [s.pick() for _ in range(s.random.randint(1, 3))]
    stop = s.random.choice([3, s.index() % 4])
    if s.random.random() < 0.6:
        return lax.fori_loop(0, stop, lambda i, state: carried(s, body, state, i), carries)
    test = s.nested()

    def goes_on(state):
        return (state[0] * 2 < stop) & (small(test(*state[1]).pick()).ravel()[0] != 5)

    return lax.while_loop(goes_on, lambda state: (state[0] + 1, carried(s, body, state[1])), (0, carries))


def scan(s):
    body, carries = s.nested(), [s.pick() for _ in range(s.random.randint(1, 2))]

    def step(state, row):
        inner = body(row, *state)
        return [fit(inner.pick(), like) for like in state], inner.pick()

    return lax.scan(step, carries, s.pick(1)[:4], reverse=s.random.random() < 0.3)


def mapped(s):
    body, x = s.nested(), s.pick(1)
    return jax.vmap(lambda row: body(row).exact[-1], s.axis(x))(x[tuple(slice(4) for _ in x.shape)])


def called(s):
    body, x = s.nested(), s.pick()
    helper = jax.jit(lambda x: body(x).exact[-1])
    return helper(x), helper(fit(s.pick(), x))


def curve(s):
    functions = [jnp.tanh, jnp.sin, jnp.cos, jax.nn.sigmoid, jax.nn.softplus, jax.nn.gelu, jnp.arctan, lax.erf]
    return s.random.choice([*functions, lambda x: jnp.sqrt(1 + x * x), lambda x: jnp.exp(-x * x)])(s.real())


def blend(s):
    x = s.real()
    y = jnp.resize(s.real(), x.shape[s.random.randint(0, x.ndim) :])
    return s.random.choice([x + y, x - y, jnp.tanh(x * y), x / (2 + y * y)])


def mix(s):
    x = s.real(2)
    axis = s.axis(x)
    return s.random.choice(
        [
            lambda: jax.nn.softmax(x, axis),
            lambda: x - x.mean(axis, keepdims=True),
            lambda: jnp.tanh(x @ jnp.resize(s.real(), (x.shape[-1], 3)) / x.shape[-1]),
            lambda: x[mixed_index(s, x)],
            lambda: x[static_index(s, x)],
            lambda: lax.scan(lambda c, row: (jnp.tanh(c + row),) * 2, x[0], x)[1],
        ]
    )()


def derivative(s):
    body, x = s.nested(["curve", "blend", "mix"]), s.real()

    def loss(x):
        return jnp.mean(body(smooth=[x]).smooth[-1])

    return jax.grad(loss)(x) if s.random.random() < 0.7 else jax.jvp(loss, (x,), (jnp.cos(x),))


def table(*steps):
    return {step.__name__: step for step in steps}


FLAT = table(arithmetic, integer, choose, rearrange, read, write, window, pad, reduce, along_axis, product)
FLAT["convert"] = lambda s: small(s.pick()).astype(s.random.choice(DTYPES))
EXACT = FLAT | table(branch, loop, scan, mapped, called)
SMOOTH = table(curve, blend, mix, derivative)
STEPS = EXACT | SMOOTH


@dataclass(frozen=True)
class RandomProgram:
    steps: list
    seed: int

    @property
    def arguments(self):
        pick, values = random.Random(self.seed), np.random.default_rng(self.seed)
        shapes = [[pick.choice(SIZES[:-2] if axis else SIZES) for axis in range(pick.randint(0, 3))] for _ in range(3)]
        return [values.integers(0, 9, shape).astype(jnp.dtype(pick.choice(DTYPES))) for shape in shapes]

    def function(self, a, b, c):
        scope = Scope(map(jnp.asarray, (a, b, c))).run(self.steps)
        return scope.exact[-1], scope.exact[3:-1:3], scope.smooth[-2:]

    def assert_matches(self, run):
        """`run(a, b, c)` gives JAX's results, and leaves its arguments alone."""
        arguments = self.arguments
        got, want = run(*arguments), jax.jit(self.function)(*self.arguments)
        assert_close(got, want, 1e-4, 2e-5)
        for after, before in zip(arguments, self.arguments):
            assert after.tobytes() == before.tobytes()


seeds = st.integers(0, 2**30)
programs = st.builds(
    RandomProgram, st.lists(st.tuples(st.sampled_from(list(STEPS)), seeds), min_size=4, max_size=12), seeds
)
