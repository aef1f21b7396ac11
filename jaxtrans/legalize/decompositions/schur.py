"""The Schur form and general eigenvectors, by shifted QR steps. Each function takes one matrix.

Balancing, shifts and deflation are LAPACK's, since they decide the order of the eigenvalues.
"""

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxtrans.legalize.decompositions.householder import reflect_columns, reflect_rows, reflector
from jaxtrans.legalize.decompositions.matrices import (
    adjoint,
    column_norms,
    diagonal,
    first_largest,
    magnitude,
    nan_if,
    phase,
    positions,
    repeat,
    safe_scale,
    squared,
    swap,
)

MAX_STEPS_PER_ROW = 30
MAX_BALANCING_SWEEPS = 100
# After this many steps without a new eigenvalue, one step takes an arbitrary shift, to break a cycle.
STEPS_BEFORE_ODD_SHIFT = 10


def schur(a: Array, *, compute_schur_vectors: bool) -> tuple[Array, ...]:
    if a.size == 0:
        return (a, a) if compute_schur_vectors else (a,)
    scale = safe_scale(a)
    order, _ = _isolate_eigenvalues(a)
    form, vectors, failed = _schur_form(a[order][:, order] / scale)
    form, vectors = nan_if(failed, form * scale), nan_if(failed, _restore_rows(vectors, order))
    return (form, vectors) if compute_schur_vectors else (form,)


def eig(
    a: Array, *, compute_left_eigenvectors: bool, compute_right_eigenvectors: bool, enable_eigvec_derivs: bool = False
) -> tuple[Array, ...]:
    dtype = jnp.result_type(a.dtype, jnp.complex64)
    if a.size == 0:
        return jnp.zeros(0, dtype), *(
            a.astype(dtype) for is_wanted in (compute_left_eigenvectors, compute_right_eigenvectors) if is_wanted
        )
    is_real = not jnp.iscomplexobj(a)
    scale = safe_scale(a)
    order, is_coupled = _isolate_eigenvalues(a)
    balanced, weights = _balance(a[order][:, order] / scale, is_coupled)
    form, basis, failed = _schur_form(balanced)
    values, form, basis = _split_pairs(form, basis) if is_real else (diagonal(form), form, basis)
    sides = []
    if compute_left_eigenvectors:
        flipped = _triangular_eigenvectors(adjoint(form)[::-1, ::-1], jnp.conj(values)[::-1])
        sides.append(basis @ flipped[::-1, ::-1] / weights[:, None])
    if compute_right_eigenvectors:
        sides.append(basis @ _triangular_eigenvectors(form, values) * weights[:, None])
    sides = [_normalize(_restore_rows(vectors, order), values, is_real) for vectors in sides]
    return tuple(nan_if(failed, x) for x in (values * scale, *sides))


def _restore_rows(a: Array, order: Array) -> Array:
    return a[lax.sort_key_val(order, positions(order.shape[0]))[1]]


def _isolate_eigenvalues(a: Array) -> tuple[Array, Array]:
    """An order of rows and columns that makes `a` triangular outside one block, and a mask of that block."""
    n = a.shape[0]
    index = positions(n)
    is_linked = (a != 0) & (index[:, None] != index)

    def isolate(_: Array, state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        order, low, high = state
        in_block = (index >= low) & (index <= high)
        links = is_linked[order][:, order] & in_block & in_block[:, None]
        free_row = jnp.max(jnp.where(in_block & ~jnp.any(links, axis=1), index, -1))
        free_column = jnp.min(jnp.where(in_block & ~jnp.any(links, axis=0), index, n))
        moves_row = free_row >= 0
        moves_column = ~moves_row & (free_column < n)
        source = jnp.where(moves_row, free_row, jnp.where(moves_column, free_column, low))
        return swap(order, source, jnp.where(moves_row, high, low)), low + moves_column, high - moves_row

    order, low, high = repeat(n, isolate, (index, jnp.int32(0), jnp.int32(n - 1)))
    return order, (index >= low) & (index <= high)


def _balance(a: Array, is_coupled: Array) -> tuple[Array, Array]:
    """a * weights / weights[:, None], with powers of two that make each row about as long as its column."""
    n = a.shape[0]

    def balance_row(k: Array, state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        a, weights, has_changed = state
        column = column_norms(jnp.where(is_coupled, a[:, k], 0))
        row = column_norms(jnp.where(is_coupled, a[k], 0))
        factor = 2 ** jnp.ceil((jnp.log2(row / column) - 1) / 2)
        helps = is_coupled[k] & (column * factor + row / factor < 0.95 * (column + row))
        factor = jnp.where(helps, factor, 1)
        a = a.at[k].set(a[k] / factor)
        return a.at[:, k].set(a[:, k] * factor), weights.at[k].set(weights[k] * factor), has_changed | helps

    def sweep(state: tuple[Array, Array, Array, Array]) -> tuple[Array, Array, Array, Array]:
        a, weights, _, sweeps = state
        return *repeat(n, balance_row, (a, weights, jnp.bool_(False))), sweeps + 1

    start = (a, jnp.ones(n, a.real.dtype), jnp.bool_(True), jnp.int32(0))
    a, weights, _, _ = lax.while_loop(lambda state: state[2] & (state[3] < MAX_BALANCING_SWEEPS), sweep, start)
    return a, weights


def _schur_form(a: Array) -> tuple[Array, Array, Array]:
    """(form, basis, failed) with a = basis @ form @ basis^H."""
    n = a.shape[0]
    is_finite = jnp.all(jnp.isfinite(a))
    if n == 1:
        return a, jnp.ones_like(a), ~is_finite
    packed, taus = lax.linalg.hessenberg(a)
    basis = jnp.eye(n, dtype=a.dtype).at[1:, 1:].set(lax.linalg.householder_product(packed[1:, :-1], taus))
    max_steps = MAX_STEPS_PER_ROW * max(n, 10)

    def iterate(state: tuple[Array, Array, Array, Array]) -> tuple[Array, Array, Array, Array]:
        h, basis, high, steps = state
        low = _block_start(h, high)
        h = h.at[low, jnp.maximum(low - 1, 0)].set(jnp.where(low > 0, 0, h[0, 0]))

        def shifted_step() -> tuple[Array, Array, Array, Array]:
            return *_chase_bulge(h, basis, low, high, steps + 1), high, steps + 1

        def accept_one() -> tuple[Array, Array, Array, Array]:
            return h, basis, low - 1, jnp.int32(0)

        def accept_two() -> tuple[Array, Array, Array, Array]:
            return *_standardize_block(h, basis, low), low - 1, jnp.int32(0)

        actions = [accept_one, shifted_step] if jnp.iscomplexobj(a) else [accept_one, accept_two, shifted_step]
        result: tuple[Array, Array, Array, Array] = lax.switch(high - low, actions)
        return result

    # A border of zeros lets the last reflector of a step be as wide as the others.
    start = (jnp.pad(jnp.triu(packed, -1), (0, 1)), jnp.pad(basis, (0, 1)), jnp.int32(n - 1), jnp.int32(0))
    h, basis, high, _ = lax.while_loop(
        lambda state: is_finite & (state[2] > 0) & (state[3] < max_steps), iterate, start
    )
    return h[:n, :n], basis[:n, :n], high > 0


def _block_start(h: Array, high: Array) -> Array:
    """The last row up to `high` whose subdiagonal entry is negligible, by the test of Ahues and Tisseur; else 0."""
    precision = np.finfo(h.dtype)
    floor = precision.tiny / precision.eps * h.shape[0]
    main, below, above = diagonal(h), magnitude(diagonal(h, -1)), magnitude(diagonal(h, 1))
    size, gap = magnitude(main[1:]), magnitude(main[:-1] - main[1:])
    nearby = magnitude(main[:-1]) + size
    padded = jnp.pad(below, 1)
    nearby = jnp.where(nearby == 0, padded[:-2] + padded[2:], nearby)
    total = jnp.maximum(below, above) + jnp.maximum(size, gap)
    is_harmless = below * (above / total) <= jnp.maximum(floor, precision.eps * size * (gap / total))
    is_negligible = (below <= floor) | ((below <= precision.eps * nearby) & is_harmless)
    rows = positions(below.shape[0]) + 1
    return jnp.max(jnp.where(is_negligible & (rows <= high), rows, 0))


def _block(h: Array, k: Array) -> Array:
    return lax.dynamic_slice(h, (k, k), (2, 2))


def _shift(h: Array, low: Array, high: Array, steps: Array) -> Array:
    """The complex eigenvalue of the block's last 2x2 corner that is nearer to its last entry."""
    corner = _block(h, high - 1)
    size = jnp.sum(magnitude(corner))
    (a, b), (c, d) = (corner / size).astype(jnp.result_type(h.dtype, jnp.complex64))
    gap = (a - d) / 2
    root = jnp.sqrt(gap**2 + b * c)
    divisor = gap + jnp.where((jnp.conj(gap) * root).real < 0, -root, root)
    nearest = size * (d - jnp.where(divisor == 0, 0, b * c / divisor))

    at_end = steps % (2 * STEPS_BEFORE_ODD_SHIFT) == 0
    row = jnp.where(at_end, high, low + 1)
    entry = jnp.where(at_end, h[high, high], h[low, low])
    if jnp.iscomplexobj(h):
        odd = entry + 0.75 * abs(h[row, row - 1])
    else:
        neighbor = jnp.where(at_end, high - 1, low + 2)
        odd = entry + complex(0.75, 0.4375**0.5) * (abs(h[row, row - 1]) + abs(h[neighbor, neighbor - 1]))
    return jnp.where(steps % STEPS_BEFORE_ODD_SHIFT == 0, odd, nearest)


def _chase_bulge(h: Array, basis: Array, low: Array, high: Array, steps: Array) -> tuple[Array, Array]:
    """One implicit QR step on rows `low` to `high`. A real matrix takes a shift and its conjugate together."""
    shift = _shift(h, low, high, steps)
    (a, b), (c, d) = _block(h, low)
    if jnp.iscomplexobj(h):
        first_column = jnp.stack([a - shift, c])
    else:
        offset = a - shift.real
        size = abs(offset) + abs(shift.imag) + abs(c)
        head = c / size * b + offset * (offset / size) + shift.imag * (shift.imag / size)
        first_column = jnp.stack([head, c / size * (a + d - 2 * shift.real), c / size * h[low + 2, low + 1]])
    width = first_column.shape[0]
    columns = positions(h.shape[0])

    def push_down(k: Array, state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        h, basis, bulge = state
        v, tau, _ = reflector(bulge, 0)
        rows = reflect_rows(lax.dynamic_slice_in_dim(h, k, width), v, jnp.conj(tau))
        rows = jnp.where((positions(width)[:, None] > 0) & (columns < k), 0, rows)
        h = lax.dynamic_update_slice_in_dim(h, rows, k, 0)
        h, basis = (
            lax.dynamic_update_slice_in_dim(x, reflect_columns(lax.dynamic_slice_in_dim(x, k, width, 1), v, tau), k, 1)
            for x in (h, basis)
        )
        return h, basis, lax.dynamic_slice(h, (k + 1, k), (width, 1))[:, 0]

    h, basis, _ = lax.fori_loop(low, high, push_down, (h, basis, first_column))
    return h, basis


def _rotation_towards(x: Array, y: Array) -> Array:
    cos, sin = jnp.stack([x, y]) / jnp.hypot(x, y)
    return jnp.stack([jnp.stack([cos, -sin]), jnp.stack([sin, cos])])


def _standardize_block(h: Array, basis: Array, k: Array) -> tuple[Array, Array]:
    """Makes a real 2x2 block triangular or, if its eigenvalues are complex, makes its diagonal entries equal."""
    identity = jnp.eye(2, dtype=h.dtype)
    block = _block(h, k)
    (a, b), (c, d) = block
    size = jnp.max(abs(block))
    gap = (a - d) / 2
    is_uneven_pair = (gap / size * gap + b / size * c < 0) & (gap != 0)
    skew = b + c
    levelling = _rotation_towards(jnp.hypot(skew, a - d) + abs(skew), (d - a) * phase(skew))
    levelling = jnp.where(is_uneven_pair, levelling, identity)
    block = jnp.where(is_uneven_pair & (identity == 1), (a + d) / 2, levelling.T @ block @ levelling)

    # Rounding may have made the eigenvalues real.
    (a, b), (c, d) = block
    gap = (a - d) / 2
    discriminant = gap / size * gap + b / size * c
    splits = (discriminant >= 0) & (c != 0)
    offset = jnp.where(b == 0, 0, gap + phase(gap) * jnp.sqrt(discriminant * size))
    second = jnp.where(offset == 0, a, d - b / offset * c)
    triangle = jnp.stack([jnp.stack([d + offset, b - c]), jnp.stack([jnp.zeros_like(c), second])])
    rotation = levelling @ jnp.where(splits, _rotation_towards(offset, c), identity)

    h = lax.dynamic_update_slice_in_dim(h, rotation.T @ lax.dynamic_slice_in_dim(h, k, 2), k, 0)
    h, basis = (
        lax.dynamic_update_slice_in_dim(x, lax.dynamic_slice_in_dim(x, k, 2, 1) @ rotation, k, 1) for x in (h, basis)
    )
    return lax.dynamic_update_slice(h, jnp.where(splits, triangle, block), (k, k)), basis


def _split_pairs(form: Array, basis: Array) -> tuple[Array, Array, Array]:
    """From a real Schur form: the eigenvalues, and a complex form and basis in which the 2x2 blocks are triangular."""
    index = positions(form.shape[0])
    is_pair = diagonal(form, -1) != 0
    below, above = jnp.sqrt(abs(diagonal(form, -1))), jnp.sqrt(abs(diagonal(form, 1)))
    frequency = jnp.where(is_pair, below * above, 0)
    values = lax.complex(diagonal(form), jnp.pad(frequency, (0, 1)) - jnp.pad(frequency, (1, 0)))
    length = jnp.hypot(below, above)
    # (cos, i sin) is the block's eigenvector, whose larger entry is positive.
    sign = phase(diagonal(form, 1))
    cos = jnp.where(is_pair, jnp.where(above >= below, 1, sign) * above / length, 0)
    sin = jnp.pad(jnp.where(is_pair, jnp.where(above >= below, sign, 1) * below / length, 0), (0, 1))
    cos = jnp.where(values.imag == 0, 1, jnp.pad(cos, (0, 1)) + jnp.pad(cos, (1, 0)))
    beside = jnp.where(index[:, None] == index + 1, sin, 0)
    rotation = lax.complex(jnp.where(index[:, None] == index, cos, 0), beside + beside.T)
    return values, adjoint(rotation) @ form @ rotation, basis @ rotation


def _triangular_eigenvectors(form: Array, values: Array) -> Array:
    """Back substitution for all vectors at once. Instead of overflowing, a vector is scaled down."""
    n = form.shape[0]
    index = positions(n)
    precision = np.finfo(form.dtype)
    least_gap = jnp.maximum(precision.eps * magnitude(values), precision.tiny / precision.eps)

    def solve_row(step: Array, vectors: Array) -> Array:
        k = n - 1 - step
        known = jnp.where(index > k, form[k], 0) @ vectors
        gap = values[k] - values
        gap = jnp.where(magnitude(gap) < least_gap, least_gap, gap)
        size = jnp.maximum(abs(known), abs(gap))
        row = jnp.where(index == k, 1, -known / size * jnp.conj(phase(gap)))
        return (vectors * (abs(gap) / size)).at[k].set(row)

    return repeat(n, solve_row, jnp.zeros_like(form))


def _normalize(vectors: Array, values: Array, is_real: bool) -> Array:
    """Unit columns whose largest entry is real. Those of a real matrix are real, or come in conjugate pairs."""
    index = positions(vectors.shape[0])
    vectors /= column_norms(vectors)
    is_largest = index[:, None] == first_largest(squared(vectors))
    largest = jnp.sum(jnp.where(is_largest, vectors, 0), axis=0)
    turned = vectors * jnp.conj(phase(largest))
    turned = jnp.where(is_largest, turned.real, turned)
    if not is_real:
        return turned
    turned *= phase(largest.real)
    return jnp.where(
        values.imag == 0, vectors.real, jnp.where(values.imag > 0, turned, jnp.conj(jnp.roll(turned, 1, 1)))
    )
