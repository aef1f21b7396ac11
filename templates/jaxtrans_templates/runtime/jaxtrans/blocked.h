// Large real solves and factorizations without LAPACK. Each splits its matrix in two, again and again, so that nearly
// all of the work is done by the kernels of matmul.h.
#ifndef JAXTRANS_BLOCKED_H
#define JAXTRANS_BLOCKED_H

#include "jaxtrans/dense.h"
#include "jaxtrans/matmul.h"
#include "jaxtrans/threads.h"

namespace jt {
namespace blocked {

using gemm::pieces;
using gemm::View;

// A build that has LAPACK does not spend time on compiling these.
template <class T>
inline constexpr bool serves = gemm::has_microkernel<T> && !blas::is_expected;

// Up to `least_side` the loops of dense.h are faster. A matrix of `leaf_side` is not split any further.
inline constexpr Index least_side = 32, leaf_side = 16;
// The rows or columns that a thread takes at a time. It is fixed, so rounding does not depend on the threads.
inline constexpr Index strip = 96;

JT_INLINE Index first_half(Index n) { return pieces(n / 2, leaf_side) * leaf_side; }

template <class T>
JT_INLINE View<const T> read_only(View<T> x) { return {x.data, x.row_step, x.column_step}; }

// Calls `body(first, count)` for each strip of `size`. `work` counts the multiplications of all.
template <class Body>
inline void for_strips(Index size, double work, const Body& body) {
  parallel_for({0, pieces(size, strip), work > 2 * gemm::work_per_thread},
               [&](Index i) { body(i * strip, min(strip, size - i * strip)); });
}

// c -= a b
template <class T>
inline void subtract(const gemm::Product<T>& p) {
  if (p.work() == 0) return;
  const auto update = (p.c.column_step == 1 ? p : p.transposed()).as_contraction(gemm::Update::subtract);
  gemm::multiply_block(update, {0, update.m, 0, update.n});
}

template <class T>
struct Triangle {
  Index n;
  View<const T> a;
  bool lower, unit_diagonal;

  Triangle part(Index first, Index count) const { return {count, a.from(first, first), lower, unit_diagonal}; }
};

// The columns of x are copied into vector lanes, however they are stored.
template <class T>
JT_NOINLINE void solve_leaf(const Triangle<T>& t, Index width, View<T> x) {
  constexpr Index lanes = 32;
  for (Index first = 0; first < width; first += lanes) {
    const Index count = min(lanes, width - first);
    T rows[leaf_side][lanes];
    for (Index done = 0; done < t.n; ++done) {
      const Index i = t.lower ? done : t.n - 1 - done, known = t.lower ? 0 : i + 1;
      T row[lanes] = {};
      for (Index w = 0; w < count; ++w) row[w] = x.at(i, first + w);
      for (Index j = known; j < known + done; ++j) dense::subtract_multiple(lanes, t.a.at(i, j), rows[j], row);
      const T diagonal = t.unit_diagonal ? 1 : t.a.at(i, i);
      for (Index w = 0; w < lanes; ++w) rows[i][w] = row[w] / diagonal;
      for (Index w = 0; w < count; ++w) x.at(i, first + w) = rows[i][w];
    }
  }
}

template <class T>
JT_NOINLINE void solve_strip(const Triangle<T>& t, Index width, View<T> x) {
  if (t.n <= leaf_side) return solve_leaf(t, width, x);
  const Index early = first_half(t.n), late = t.n - early;
  const Index early_row = t.lower ? 0 : late, late_row = t.lower ? early : 0;
  solve_strip(t.part(early_row, early), width, x.from(early_row, 0));
  subtract<T>(
      {late, width, early, t.a.from(late_row, early_row), read_only(x.from(early_row, 0)), x.from(late_row, 0)});
  solve_strip(t.part(late_row, late), width, x.from(late_row, 0));
}

// For one contiguous vector. The triangle is read in the order in which it is stored.
template <class T>
inline void solve_vector(const Triangle<T>& t, T* x) {
  const bool by_rows = t.a.column_step == 1;
  for (Index done = 0; done < t.n; ++done) {
    const Index i = t.lower ? done : t.n - 1 - done, left = t.n - 1 - done;
    const Index known = t.lower ? 0 : i + 1, unknown = t.lower ? i + 1 : 0;
    if (by_rows && done) x[i] -= dense::dot(done, &t.a.at(i, known), x + known);
    if (!t.unit_diagonal) x[i] /= t.a.at(i, i);
    if (!by_rows && left) dense::subtract_multiple(left, x[i], &t.a.at(unknown, i), x + unknown);
  }
}

// Solves t x = x in place, for `width` columns.
template <class T>
inline void solve(const Triangle<T>& t, Index width, View<T> x) {
  if (width == 1 && x.row_step == 1) return solve_vector(t, x.data);
  for_strips(width, double(t.n) * double(t.n) * double(width) / 2,
             [&](Index first, Index count) { solve_strip(t, count, x.from(0, first)); });
}

// As dense::potrf, on rows that lie `step` apart. It overwrites less than a strip above the diagonal.
template <class T>
JT_NOINLINE bool potrf(Index n, T* data, Index step) {
  if (n <= leaf_side) return dense::potrf(n, data, step);
  const Index early = first_half(n), late = n - early;
  const View<T> a = {data, step, 1}, below = a.from(early, 0), rest = a.from(early, early);
  if (!potrf(early, data, step)) return false;
  solve<T>({early, read_only(a), true, false}, late, below.transposed());
  for_strips(late, double(late) * double(late) * double(early) / 2, [&](Index first, Index count) {
    const View<const T> rows = read_only(below.from(first, 0));
    subtract<T>({late - first, count, early, rows, rows.transposed(), rest.from(first, first)});
  });
  return potrf(late, rest.data, step);
}

// For rows without gaps. The upper triangle is left zero.
template <class T>
inline bool potrf(Index n, T* a) {
  const bool done = potrf(n, a, n);
  for (Index i = 0; i < n; ++i) {
    for (Index j = i + 1; j < min(i + strip, n); ++j) a[i * n + j] = 0;
  }
  return done;
}

// Exchanges rows `first` up to `end` with their pivots, in `n` columns.
template <class T>
inline void exchange_rows(Index n, View<T> a, const int32_t* pivots, Index first, Index end) {
  for (Index j = 0; j < n; ++j) {
    for (Index i = first; i < end; ++i) dense::exchange(1, &a.at(i, j), &a.at(pivots[i] - 1, j));
  }
}

// As dense::getrf, on columns that lie `step` apart.
template <class T>
JT_NOINLINE void getrf(Index m, Index n, T* data, Index step, int32_t* pivots) {
  const Index k = min(m, n);
  if (k <= leaf_side) return dense::getrf(m, n, data, step, pivots);
  const Index early = first_half(k);
  const View<T> a = {data, 1, step};
  getrf(m, early, data, step, pivots);
  for_strips(n - early, double(m) * double(n - early) * double(early), [&](Index first, Index count) {
    const View<T> right = a.from(0, early + first);
    exchange_rows(count, right, pivots, 0, early);
    solve_strip<T>({early, read_only(a), true, true}, count, right);
    subtract<T>({m - early, count, early, read_only(a.from(early, 0)), read_only(right), right.from(early, 0)});
  });
  getrf(m - early, n - early, &a.at(early, early), step, pivots + early);
  for (Index i = early; i < k; ++i) pivots[i] += static_cast<int32_t>(early);
  exchange_rows(early, a, pivots, early, k);
}

}  // namespace blocked
}  // namespace jt

#endif  // JAXTRANS_BLOCKED_H
