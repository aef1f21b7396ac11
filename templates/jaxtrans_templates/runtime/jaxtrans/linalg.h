// Factorizations and solves of one row-major matrix of float, double or Complex, with the results of jax.lax.linalg.
// Results overlap neither the inputs nor each other, unless a comment allows it. `scratch` is aligned for T, and its
// size is given in elements of T, with k = min(m, n). A failure gives NaN.
#ifndef JAXTRANS_LINALG_H
#define JAXTRANS_LINALG_H

#include "jaxtrans/blas.h"
#include "jaxtrans/blocked.h"
#include "jaxtrans/config.h"
#include "jaxtrans/dense.h"
#include "jaxtrans/threads.h"
#include "jaxtrans/tridiagonal.h"

namespace jt {
namespace dense {

// Up to this size, LAPACK's set-up costs more than the portable loops do.
inline constexpr Index small_side = 12;
// LAPACK's blocked routines want this many elements of work space for each column.
inline constexpr Index block_side = 32;

// Runs a routine, on BLAS's own threads only if the matrix is large and no parallel loop is at work.
template <class T, class... Arguments>
inline void run(blas::Routine routine, Index elements, Arguments... arguments) {
  const bool may_thread = !threads::are_built_in || threads::are_free();
  if (elements >= 256 * 256 && may_thread) return blas::call<T>(routine, arguments...);
  const blas::SingleThreaded guard;
  blas::call<T>(routine, arguments...);
}

// The same for LAPACK, whose last argument is its status. True if it succeeds.
template <class T, class... Arguments>
inline bool run_lapack(blas::Routine routine, Index elements, Arguments... arguments) {
  int status = 0;
  run<T>(routine, elements, arguments..., &status);
  return status == 0;
}

// Hands out consecutive parts of the scratch.
template <class T>
struct Arena {
  T* next;

  template <class Part = T>
  Part* take(Index count) {
    T* const part = next;
    next += count;
    return reinterpret_cast<Part*>(part);
  }
};

template <class T>
inline void conjugate_all(Index count, T* x) {
  for (Index i = 0; i < count && Element<T>::is_complex; ++i) x[i] = conjugate(x[i]);
}

// Solves t x = x in place, for t(i, j) = a[i * row_step + j * column_step] and x of n rows of `width` elements.
template <class T>
inline void substitute(Index n, const T* a, Index row_step, Index column_step, bool lower, bool unit_diagonal,
                       Index width, T* x) {
  for (Index done = 0; done < n; ++done) {
    const Index i = lower ? done : n - 1 - done, first = lower ? 0 : i + 1;
    const T* const t = a + i * row_step;
    T* const row = x + i * width;
    if (width == 1) {
      T rest = *row;
      for (Index j = first; j < first + done; ++j) rest = rest - t[j * column_step] * x[j];
      *row = rest;
    } else {
      for (Index j = first; j < first + done; ++j) subtract_multiple(width, t[j * column_step], x + j * width, row);
    }
    for (Index w = 0; w < width && !unit_diagonal; ++w) row[w] = row[w] / t[i * column_step];
  }
}

// The next three choose among LAPACK, the blocked routines and plain loops.
template <class T>
inline bool factor_cholesky(Index n, T* l) {
  if (n > small_side && blas::takes<T>(blas::potrf, n)) return run_lapack<T>(blas::potrf, n * n, 'U', n, l, n);
  if constexpr (blocked::serves<T>) {
    if (n > blocked::least_side) return blocked::potrf(n, l);
  }
  return potrf(n, l, n);
}

template <class T>
inline void factor_lu(Index m, Index n, T* columns, int32_t* pivots) {
  if (least(m, n) > small_side && blas::takes<T>(blas::getrf, m, n)) {
    run_lapack<T>(blas::getrf, m * n, m, n, columns, m, pivots);
    return;
  }
  if constexpr (blocked::serves<T>) {
    if (least(m, n) > blocked::least_side) return blocked::getrf(m, n, columns, m, pivots);
  }
  getrf(m, n, columns, m, pivots);
}

template <class T>
inline void solve_in_place(Index m, Index n, const T* a, T* x, bool left_side, bool lower, bool transpose_a,
                           bool unit_diagonal) {
  const Index side = left_side ? m : n;
  if (side > small_side && blas::takes<T>(blas::trsm, m, n)) {
    const RealOf<T> one[2] = {1, 0};
    return run<T>(blas::trsm, m * n, left_side ? 'R' : 'L', lower ? 'U' : 'L', transpose_a ? 'T' : 'N',
                  unit_diagonal ? 'U' : 'N', n, m, one, a, side, x, n);
  }
  // On the right side, each row of x solves the transposed system.
  const bool flips = transpose_a == left_side;
  const Index row_step = flips ? 1 : side, column_step = flips ? side : 1;
  if constexpr (blocked::serves<T>) {
    const blocked::Triangle<T> triangle = {side, {a, row_step, column_step}, lower != flips, unit_diagonal};
    const gemm::View<T> rows = {x, n, 1};
    if (side > small_side) return blocked::solve(triangle, left_side ? n : m, left_side ? rows : rows.transposed());
  }
  for (Index i = 0; i < (left_side ? 1 : m); ++i) {
    substitute(side, a, row_step, column_step, lower != flips, unit_diagonal, left_side ? n : 1, x + i * n);
  }
}

}  // namespace dense

// l[n, n] with l l^H = a, from the lower triangle of a; zero above the diagonal, else NaN unless a is positive
// definite. l may be a. No scratch.
template <class T>
JT_NOINLINE void cholesky(Index n, const T* a, T* l) {
  using namespace dense;
  for (Index i = 0; i < n; ++i) {
    for (Index j = 0; j < n; ++j) l[i * n + j] = j <= i ? a[i * n + j] : T{};
  }
  const bool done = factor_cholesky(n, l);
  for (Index i = 0; i < n && !done; ++i) fill_nan(i + 1, l + i * n);
}

// factors[m, n], pivots[k] and permutation[m], with a[permutation] = l u. factors may be a. Scratch: m n.
template <class T>
JT_NOINLINE void lu(Index m, Index n, const T* a, T* factors, int32_t* pivots, int32_t* permutation, void* scratch) {
  using namespace dense;
  T* const columns = static_cast<T*>(scratch);
  transpose(m, n, a, columns);
  factor_lu(m, n, columns, pivots);
  transpose(n, m, columns, factors);
  for (Index i = 0; i < m; ++i) permutation[i] = static_cast<int32_t>(i);
  for (Index i = 0; i < least(m, n); ++i) {
    // Among NaNs, some BLAS find a pivot past the last row.
    pivots[i] = static_cast<int32_t>(least(pivots[i], m) - 1);
    exchange(1, permutation + i, permutation + pivots[i]);
  }
}

// x[m, n] with op(a) x = b if `left_side` (a is [m, m]), else x op(a) = b (a is [n, n]). x may be b. No scratch.
template <class T>
JT_NOINLINE void triangular_solve(Index m, Index n, const T* a, const T* b, T* x, bool left_side, bool lower,
                                  bool transpose_a, bool conjugate_a, bool unit_diagonal) {
  using namespace dense;
  for (Index i = 0; i < m * n; ++i) x[i] = conjugate_a ? conjugate(b[i]) : b[i];
  solve_in_place(m, n, a, x, left_side, lower, transpose_a, unit_diagonal);
  if (conjugate_a) conjugate_all(m * n, x);
}

// factors[m, n] holds r, and below it the Householder vectors that go with taus[k]. factors may be a.
// Scratch: m n + 32 n.
template <class T>
JT_NOINLINE void geqrf(Index m, Index n, const T* a, T* factors, T* taus, void* scratch) {
  using namespace dense;
  T* const columns = static_cast<T*>(scratch);
  transpose(m, n, a, columns);
  if (least(m, n) > small_side && blas::takes<T>(blas::geqrf, m, block_side * n)) {
    run_lapack<T>(blas::geqrf, m * n, m, n, columns, m, taus, columns + m * n, block_side * n);
  } else {
    dense::geqrf(m, n, columns, taus);
  }
  transpose(n, m, columns, factors);
}

// q[m, n], the first n columns of the product of the `count` reflections in a[m, n] and taus; count <= n <= m.
// q may be a. Scratch: m n + 32 n.
template <class T>
JT_NOINLINE void householder_product(Index m, Index n, Index count, const T* a, const T* taus, T* q, void* scratch) {
  using namespace dense;
  T* const columns = static_cast<T*>(scratch);
  transpose(m, n, a, columns);
  if (n > small_side && blas::takes<T>(blas::ungqr, m, block_side * n)) {
    run_lapack<T>(blas::ungqr, m * n, m, n, count, columns, m, taus, columns + m * n, block_side * n);
  } else {
    ungqr(m, n, count, columns, taus);
  }
  transpose(n, m, columns, q);
}

// Ascending values[n], and their vectors as the columns of vectors[n, n], from one triangle of a Hermitian a.
// Without LAPACK a vector may differ from JAX's by its sign, or phase. Scratch: 5 n n + 50 n + 8.
template <class T>
JT_NOINLINE void eigh(Index n, const T* a, bool lower, T* vectors, RealOf<T>* values, void* scratch) {
  using namespace dense;
  Arena<T> arena = {static_cast<T*>(scratch)};
  T* const columns = arena.take(n * n);
  const Index work_size = 2 * n * n + 40 * n + 1, real_size = 2 * n * n + 5 * n + 1, integer_size = 5 * n + 3;
  T* const work = arena.take(work_size);
  bool done;
  if (blas::takes<T>(blas::heevd, n, work_size)) {
    int* const integers = arena.template take<int>(integer_size);
    const char job = vectors ? 'V' : 'N', triangle = lower ? 'L' : 'U';
    transpose(n, n, a, columns);
    if constexpr (Element<T>::is_complex) {
      done = run_lapack<T>(blas::heevd, n * n, job, triangle, n, columns, n, values, work, work_size,
                           arena.take(real_size), real_size, integers, integer_size);
    } else {
      done = run_lapack<T>(blas::heevd, n * n, job, triangle, n, columns, n, values, work, work_size, integers,
                           integer_size);
    }
  } else {
    for (Index j = 0; j < n; ++j) {
      for (Index i = 0; i < n; ++i) work[j * n + i] = (i > j) == lower ? a[i * n + j] : conjugate(a[j * n + i]);
      work[j * n + j] = number<T>(re(a[j * n + j]));
    }
    done = eigen(n, work, vectors ? columns : nullptr, values, work + n * n);
  }
  if (vectors) done ? transpose(n, n, columns, vectors) : fill_nan(n * n, vectors);
  if (!done) fill_nan(n, values);
}

// The values alone, in a third of the time. Scratch: as for eigh.
template <class T>
inline void eigenvalues(Index n, const T* a, bool lower, RealOf<T>* values, void* scratch) {
  eigh<T>(n, a, lower, nullptr, values, scratch);
}

namespace dense {

// u is [m, p] and vh is [q, n]; p = q = 0 asks for the values alone.
template <class T>
JT_NOINLINE void svd(Index m, Index n, Index p, Index q, const T* a, RealOf<T>* values, T* u, T* vh, void* scratch) {
  const Index k = least(m, n), work_size = 4 * k * k + 200 * k + block_side * (p + q) + m + n;
  Arena<T> arena = {static_cast<T*>(scratch)};
  bool done = all_finite(m * n, a);
  if (done && blas::takes<T>(blas::gesdd, m, n, work_size)) {
    T *const columns = arena.take(m * n), *const left = arena.take(m * p), *const right = arena.take(q * n);
    T* const work = arena.take(work_size);
    int* const integers = arena.template take<int>(8 * k);
    const char job = p == 0 ? 'N' : p == m && q == n && m != n ? 'A' : 'S';
    const Index right_step = q ? q : 1;
    transpose(m, n, a, columns);
    if constexpr (Element<T>::is_complex) {
      done = run_lapack<T>(blas::gesdd, m * n, job, m, n, columns, m, values, left, m, right, right_step, work,
                           work_size, arena.take(m * n + 3 * k * k + 4 * k), integers);
    } else {
      done = run_lapack<T>(blas::gesdd, m * n, job, m, n, columns, m, values, left, m, right, right_step, work,
                           work_size, integers);
    }
    transpose(p, m, left, u);
    transpose(n, q, right, vh);
  } else if (done) {
    // Read by columns, a wide a is its own tall transpose: a^T = x s y^H gives a = conj(y) s x^T.
    const bool is_tall = m >= n;
    T *const x = arena.take(m * n + m * p + q * n), *const y = arena.take(k * k);
    if (is_tall) transpose(m, n, a, x);
    for (Index i = 0; i < m * n && !is_tall; ++i) x[i] = a[i];
    done = singular(m + n - k, k, x, values, is_tall ? p : q, y, arena.take(2 * k));
    if (p + q > 0) conjugate_all(k * k, y);
    transpose(p, m, is_tall ? x : y, u);
    for (Index i = 0; i < q * n; ++i) vh[i] = (is_tall ? y : x)[i];
  }
  if (done) return;
  fill_nan(k, values);
  fill_nan(m * p, u);
  fill_nan(q * n, vh);
}

}  // namespace dense

// Descending values[k], u[m, p] and vh[q, n] with a = u diag(values) vh, where p = m and q = n if `full_matrices`,
// else p = q = k. Without LAPACK a pair of vectors may differ from JAX's by its sign, or phase.
// Scratch: 2 m n + m p + q n + 7 k k + 212 k + 32 (p + q) + m + n.
template <class T>
inline void svd(Index m, Index n, const T* a, bool full_matrices, RealOf<T>* values, T* u, T* vh, void* scratch) {
  const Index k = dense::least(m, n);
  dense::svd(m, n, full_matrices ? m : k, full_matrices ? n : k, a, values, u, vh, scratch);
}

// Descending values[k]. Scratch: as for svd, with p = q = 0.
template <class T>
inline void singular_values(Index m, Index n, const T* a, RealOf<T>* values, void* scratch) {
  dense::svd<T>(m, n, 0, 0, a, values, nullptr, nullptr, scratch);
}

}  // namespace jt

#endif  // JAXTRANS_LINALG_H
