"""Exact random programs that carry state: they update parts of their arguments, and donate some of those."""

import random

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from support.exact_programs import _SAME_SHAPE, SMALL_MACHINE, Kind, Steps, guess, tame

SHAPES = [(6, 9), (3, 2, 9), (4, 2, 5, 8), (2, 33), (5, 3, 17)]


class Updates(Steps):
    """Each public method makes an array of `x`'s shape, and leaves in the pool what may be read long after."""

    def _nested(self, *known):
        """A function that changes an array. It does the same each time that it is traced."""
        seed, pool = self.random.random(), [*self.pool[-2:], *known]

        def change(x, *extra):
            steps = Updates(seed, [*pool, *map(jnp.atleast_1d, extra), x], self.kind, self.depth + 1)
            new = steps.change(x)
            return new, tame(steps._any().sum()) if steps.random.random() < 0.5 else steps._any().ravel()[-1]

        return change

    def _keep(self, *arrays):
        self.pool += [jnp.atleast_1d(x) for x in arrays if self.random.random() < 0.3]

    def _part_changed(self, part):
        new, seen = self._nested()(part)
        self._keep(part, new, seen)
        return new

    def _index(self, x):
        known = self.random.randrange(min(guess(x.shape[0]), 4))
        return self.random.choice([known, known, self._number(), self._number() % 2])

    def change(self, x):
        of_parts = _OF_PARTS * (x.ndim > 1)
        choices = [Updates.set_element] * 3 + [self.random.choice(_SAME_SHAPE)]
        new = self._try(self.random.choice(choices + (_AROUND + 2 * of_parts) * (self.depth < 3)), x)
        self._keep(x, new)
        return new

    def set_element(self, x):
        """With `x[i, :, j]` among them."""
        index = [self.random.choice([slice(None), self._number(), 1]) for _ in x.shape[1:]] + [self._number()]
        at = x.at[tuple(index)]
        return self.random.choice([at.set, at.set, at.add])(self._like(*x[tuple(index)].shape) + 1)

    def write_back(self, x):
        i = self._index(x)
        new = self._part_changed(x[i])
        i = self._index(x) if self.random.random() < 0.1 else i
        x = self.change(x) if self.random.random() < 0.1 else x
        return self._one_of(lambda: x.at[i].set(new), lambda: lax.dynamic_update_index_in_dim(x, new, i, 0))

    def write_back_two(self, x):
        """The two may be one."""
        i, j = self._index(x), self._index(x)
        first, second = self._part_changed(x[i]), self._part_changed(x[j])
        return lax.dynamic_update_index_in_dim(lax.dynamic_update_index_in_dim(x, first, i, 0), second, j, 0)

    def restack(self, x):
        rows = [self._part_changed(row) if self.random.random() < 0.7 else row for row in x[:3]]
        rows = rows[::-1] if self.random.random() < 0.1 else rows
        return jnp.stack([*rows, *x[3:]])

    def layers(self, x):
        layer, signal, rows = self._nested(), self._any().ravel()[0], []
        for row in x:
            new, signal = layer(row, signal)
            rows.append(new)
        self._keep(signal, rows[0])
        return jnp.stack(rows)

    def scan_rows(self, x):
        layer, reverse = self._nested(*[x] * (self.random.random() < 0.2)), self.random.random() < 0.3
        signal, new = lax.scan(lambda seen, row: layer(row, seen)[::-1], self._any().ravel()[0], x, reverse=reverse)
        self._keep(signal)
        return new

    def loop_over_rows(self, x):
        layer = self._nested()

        def body(i, state):
            new, seen = layer(state[0][i], state[1])
            return state[0].at[i].set(new), seen

        new, signal = lax.fori_loop(0, x.shape[0], body, (x, self._any().ravel()[0]))
        self._keep(signal)
        return new

    def each_row(self, x):
        return jax.vmap(self._nested())(x)[0]

    def in_loop(self, x):
        step = self._nested()
        return lax.fori_loop(0, self._number() % 4, lambda _, state: step(*state), (x, self._any().ravel()[0]))[0]

    def in_branch(self, x):
        other = self._nested() if self.random.random() < 0.5 else lambda x: (x, x.ravel()[0])
        new, signal = lax.cond(self._number() > 1, self._nested(), other, x)
        self._keep(signal)
        return new

    def in_calls(self, x):
        function = jax.jit(self._nested())
        first, signal = function(x, self._any().ravel()[0])
        return function(first if self.random.random() < 0.8 else x, signal)[0]


_OF_PARTS = [
    getattr(Updates, name)
    for name in "write_back write_back_two restack layers scan_rows loop_over_rows each_row".split()
]
_AROUND = [Updates.in_loop, Updates.in_branch, Updates.in_calls]


class DonatingProgram:
    """It takes a list of arrays of one shape, and one more. `donated` has the positions of those that it donates."""

    def __init__(self, seed):
        choose, generator = random.Random(seed), np.random.default_rng(seed)
        dtype, is_symbolic = choose.choice(["int32", "int32", "float32", "complex64"]), choose.random() < 0.15
        self.kind, self._seed = Kind(dtype, None, is_symbolic, False, 1500), seed
        self.machine = {k: v for k, v in SMALL_MACHINE.items() if choose.random() < 0.6} | {"large_array": 1}
        shape = choose.choice(SHAPES)
        if is_symbolic:
            shape = (*shape[:-1], *jax.export.symbolic_shape("n", constraints=["n >= 4"]))
        state = jax.ShapeDtypeStruct(shape, dtype)
        self.types = [[state] * choose.choice([1, 2, 4]), state]
        self.arguments = jax.tree.map(
            lambda x: generator.integers(-4, 5, tuple(map(guess, x.shape))).astype(dtype), self.types
        )
        self.sizes = [guess(shape[-1])] * is_symbolic
        self.donated = choose.choice([(0,), (0, 1), (0, 1), (1,), ()])

    def function(self, states, other):
        maker = Updates(self._seed, [*states, other], self.kind)
        if maker.random.random() < 0.4:
            layer, signal, new = maker._nested(), other.ravel()[0], []
            for state in states:
                state, signal = layer(state, signal)
                new.append(state)
        else:
            new = [maker.change(state) for state in states[:2]] + states[2:]
        new.append(maker._one_of(lambda: other, lambda: maker.change(other), lambda: new[0]))
        if maker.random.random() < 0.3:
            maker.random.shuffle(new)
        return new, [maker.random.choice(maker.pool) for _ in range(maker.random.randrange(3))]

    def expected(self, function):
        """Without XLA's fusion, which miscompiles some shifts in place."""
        function = jax.jit(jax.export.export(function)(*self.types).call) if self.kind.is_symbolic else function
        options = {"xla_backend_optimization_level": 0, "xla_disable_hlo_passes": "fusion,algsimp"}
        return function.lower(*self.arguments).compile(options)(*self.arguments)
