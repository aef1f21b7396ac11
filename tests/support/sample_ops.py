"""Ops of every kind on random inputs, as the frontend makes them of small functions."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxtrans.frontend.tracing import trace
from jaxtrans.frontend.translate import translate
from jaxtrans.interpreter.evaluate import Evaluator, read
from jaxtrans.ir import Op


class Sample(NamedTuple):
    op: Op
    inputs: list
    evaluator: Evaluator

    def run(self, inputs, op=None):
        return [np.asarray(y) for y in self.evaluator.op(op or self.op, [jnp.asarray(x) for x in inputs], {})]


def elementwise(x, y, i, square):
    z = lax.complex(x, y)
    return (
        -x,
        x + y[0],
        x - y,
        x * y[:, :1],
        x / 3,
        jnp.conj(z),
        (z * z).real,
        (z * z).imag,
        jnp.where(x > y, x, y[0]),
        jnp.exp(x),
    )


def views(x, y, i, square):
    stacked, bits = jnp.stack([x, y], 1), lax.bitcast_convert_type(x, np.int32)
    return x.reshape(-1, 2, 4), x.T, x[:, ::-1], x[1:, :, ::2], jnp.broadcast_to(x[:, :1], x.shape), stacked, bits


def moves(x, y, i, square):
    padded = lax.pad(x, y[0, 0, 0], [(0, 0, 0), (1, 2, 1), (0, 0, 0)])
    window = lax.dynamic_slice_in_dim(x, i[0, 0], 2, 1), lax.dynamic_update_slice_in_dim(x, y[:, :2], i[0, 0], 1)
    return jnp.concatenate([x, y], 1), padded, window, lax.optimization_barrier((x, y)), lax.stop_gradient(x)


def indexing(x, y, i, square):
    rows = y[:, i]
    windows = jax.vmap(lambda start: lax.dynamic_slice(x, (start, start, 0), (2, 2, 4)))(i[0])
    numbers = lax.ScatterDimensionNumbers((1, 2, 3), (), (0,))
    scattered = lax.scatter_add(x, i[0, :, None], windows, numbers)
    return rows, x[i[0], i[1]], x.at[:, i].add(rows), x.at[i[0]].set(y[0]), x.at[i[0]].max(y[0]), windows, scattered


def reductions(x, y, i, square):
    plain = [x.sum((0, 2)), x.prod(1), x.max(1), x.min(0), x.argmax(1), x.argmin(2), (x > 0).all(1), (x > 0).any(0)]
    general = lax.reduce((x, y), (0.0, 1.0), lambda p, q: (p[0] + q[0], lax.max(p[1], q[1])), (1,))
    running = [each(x, 1) for each in (lax.cumsum, lax.cumprod, lax.cummax, lax.cummin, lax.cumlogsumexp)]
    return plain, general, running, lax.reduce_xor(i, (0,)), lax.sort((x, y), 1), lax.top_k(x, 2)


def windows(x, y, i, square):
    def pool(x, start, combine):
        return lax.reduce_window(x, start, combine, (1, 2, 1), (1, 2, 1), "SAME")

    def largest(x):
        return pool(x, -np.inf, lax.max)

    others = pool(x, 0.0, lax.add), pool(x, np.inf, lax.min), pool(x, 1.0, lambda p, q: p * q + 0)
    return others, jax.jvp(largest, [x], [y]), jax.grad(lambda x: jnp.vdot(largest(x), largest(y)))(x)


def products(x, y, i, square):
    image = lax.conv_general_dilated(x, y[:2, :, :2], (1,), "SAME")
    return jnp.einsum("bik,bjk->bij", x, y), x @ square[0], image, jnp.fft.rfft(x), jnp.fft.fft2(x)


def matrices(x, y, i, square):
    linalg, positive = lax.linalg, square @ square.mT + 4 * jnp.eye(4)
    reflectors, taus = jnp.linalg.qr(square, mode="raw")
    diagonals = square[:, 0] / 9, positive[:, 0] ** 2 + 9, square[:, 1] / 9
    return (
        (linalg.cholesky(positive), linalg.lu(positive), linalg.qr(square), linalg.svd(square), linalg.eigh(positive)),
        (linalg.triangular_solve(positive, square), linalg.tridiagonal_solve(*diagonals, square)),
        (linalg.householder_product(reflectors, taus), linalg.ormqr(reflectors, taus, square)),
        (linalg.hessenberg(square), linalg.tridiagonal(positive), linalg.eig(square), linalg.schur(square)),
        (linalg.lu_pivots_to_permutation(i, 4), linalg.cholesky_update(positive[0], square[0, 0])),
    )


FUNCTIONS = [elementwise, views, moves, indexing, reductions, windows, products, matrices]


def samples(function, seed):
    """Each op of the function, with the inputs that it gets. The seed chooses sizes and numbers."""
    rng = np.random.default_rng(seed)
    shape = (2 * rng.integers(2, 4), 2 * rng.integers(2, 4), 4)
    floats = [rng.normal(size=each).astype(np.float32) for each in (shape, shape, (2, 4, 4))]
    arguments = [*floats[:2], rng.integers(4, size=(2, 4), dtype=np.int32), floats[2]]
    traced = trace(function, arguments)
    module = translate(traced.jaxpr, traced.name, traced.signature, traces_jax=True, idioms=frozenset())
    evaluator, found = Evaluator(module, ()), []

    def run(region, arrays):
        values = dict(zip(region.params, arrays))
        for op in region.ops:
            found.append(Sample(op, list(map(np.asarray, read(op.inputs, values))), evaluator))
            inputs = found[-1].inputs
            values |= zip(
                op.outputs, run(module.callee(op).body, inputs) if op.name == "call" else found[-1].run(inputs)
            )
        return read(region.results, values)

    run(module.main.body, arguments)
    return found
