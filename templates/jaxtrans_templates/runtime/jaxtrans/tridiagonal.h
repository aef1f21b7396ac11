// Eigenvalues and vectors of a Hermitian matrix without LAPACK: reflections make it tridiagonal, and implicit QL steps
// with Wilkinson's shift make that diagonal. Matrices are column-major and without gaps.
#ifndef JAXTRANS_TRIDIAGONAL_H
#define JAXTRANS_TRIDIAGONAL_H

#include "jaxtrans/dense.h"

namespace jt {
namespace dense {

// Leaves the real `diagonal` and `off`-diagonal of q^H a q, and q's reflections below a's subdiagonal and in `taus`.
// a holds both triangles. `work` is room for 2 n elements.
template <class T>
inline void tridiagonalize(Index n, T* a, RealOf<T>* diagonal, RealOf<T>* off, T* taus, T* work) {
  // Loops start at a multiple of this, with zeros in v and w, so that they have one incomplete vector at most.
  constexpr Index lanes = 64 / sizeof(T);
  T* JT_RESTRICT const v = work;
  T* JT_RESTRICT const w = work + n;
  for (Index j = 0; j + 1 < n; ++j) {
    T* const column = a + j * n;
    const Index next = j + 1, first = next / lanes * lanes, count = n - first;
    const T tau = taus[j] = make_reflection(n - next, column + next);
    diagonal[j] = re(column[j]);
    off[j] = re(column[next]);
    if (size(tau) == 0) continue;
    for (Index i = first; i < n; ++i) v[i] = i > next ? column[i] : number<T>(i == next ? 1 : 0);
    for (Index i = first; i < n; ++i) w[i] = T{};
    for (Index c = next; c < n; ++c) subtract_multiple(count, T{} - tau * v[c], a + c * n + first, w + first);
    for (Index i = first; i < next; ++i) w[i] = T{};
    subtract_multiple(count, times(tau * dot(count, w + first, v + first), RealOf<T>(0.5)), v + first, w + first);
    for (Index c = next; c < n; ++c) {
      T* JT_RESTRICT const other = a + c * n;
      const T by_v = conjugate(w[c]), by_w = conjugate(v[c]);
      for (Index i = first; i < n; ++i) other[i] = other[i] - (v[i] * by_v + w[i] * by_w);
    }
  }
  diagonal[n - 1] = re(a[n * n - 1]);
  off[n - 1] = 0;
}

// One QL step on the rows `first` to `last`, between which no off-diagonal element is negligible. Each rotation is also
// applied to two columns of `vectors`, which have `rows` elements.
template <class T, class Real = RealOf<T>>
inline void ql_step(Index first, Index last, Real* diagonal, Real* off, Index rows, T* vectors) {
  const auto hypot = [](Real x, Real y) {
    const Real squares = x * x + y * y, both[] = {x, y};
    return squares > smallest<Real> / epsilon<Real> && squares < inf<Real> ? root(squares) : norm(2, both);
  };
  const Real slope = (diagonal[first + 1] - diagonal[first]) / (2 * off[first]), secant = hypot(slope, 1);
  const Real shift = diagonal[first] - off[first] / (slope < 0 ? slope - secant : slope + secant);
  Real pivot = diagonal[last] - shift, sine = 1, cosine = 1, moved = 0;
  for (Index i = last - 1; i >= first; --i) {
    const Real bulge = sine * off[i], kept = cosine * off[i], length = hypot(bulge, pivot);
    off[i + 1] = length;
    sine = length == 0 ? 0 : bulge / length;
    cosine = length == 0 ? 1 : pivot / length;
    const Real lower = diagonal[i + 1] - moved, mixed = (diagonal[i] - lower) * sine + 2 * cosine * kept;
    moved = sine * mixed;
    diagonal[i + 1] = lower + moved;
    pivot = cosine * mixed - kept;
    T* JT_RESTRICT const x = vectors + i * rows;
    T* JT_RESTRICT const y = x + rows;
    for (Index k = 0; k < rows; ++k) {
      const T old_x = x[k], old_y = y[k];
      x[k] = times(old_x, cosine) - times(old_y, sine);
      y[k] = times(old_x, sine) + times(old_y, cosine);
    }
  }
  diagonal[first] -= moved;
  off[first] = pivot;
  off[last] = 0;
}

// For a matrix whose largest elements are near 1. False if it does not converge.
template <class T, class Real = RealOf<T>>
inline bool diagonalize(Index n, Real* diagonal, Real* off, Index rows, T* vectors) {
  const auto is_negligible = [&](Index i) {
    return size(off[i]) <= epsilon<Real> / 2 * (size(diagonal[i]) + size(diagonal[i + 1])) + root(smallest<Real>);
  };
  // Small eigenvalues keep their digits if the steps end where the elements are small.
  if (size(diagonal[0]) > size(diagonal[n - 1])) {
    for (Index i = 0; i < n / 2; ++i) {
      exchange(1, diagonal + i, diagonal + n - 1 - i);
      exchange(rows, vectors + i * rows, vectors + (n - 1 - i) * rows);
    }
    for (Index i = 0; i < (n - 1) / 2; ++i) exchange(1, off + i, off + n - 2 - i);
  }
  // An eigenvalue takes two steps on average.
  Index steps_left = 30 * n;
  for (Index first = 0; first + 1 < n;) {
    Index last = first;
    while (last + 1 < n && !is_negligible(last)) ++last;
    if (last == first) ++first;
    else if (steps_left-- == 0) return false;
    else ql_step(first, last, diagonal, off, rows, vectors);
  }
  return true;
}

// Ascending values and, unless `vectors` is null, their vectors. a holds both triangles, and is destroyed. `work` is
// room for 4 n elements. False if a is not finite, or the steps do not converge.
template <class T>
inline bool eigen(Index n, T* a, T* vectors, RealOf<T>* values, T* work) {
  using Real = RealOf<T>;
  if (!all_finite(n * n, a)) return false;
  if (n == 0) return true;
  T* const taus = work;
  Real* const off = reinterpret_cast<Real*>(work + n);
  const Real scale = normalize(n * n, a);
  tridiagonalize(n, a, values, off, taus, work + 2 * n);
  const Index rows = vectors ? n : 0;
  set_identity(rows, vectors);
  for (Index j = rows - 2; j >= 0; --j) reflect(n, j + 1, a + j * n, taus[j], n - j - 1, vectors + (j + 1) * n);
  if (!diagonalize(n, values, off, rows, vectors)) return false;
  for (Index i = 0; i < n; ++i) values[i] *= scale;
  sort_values(n, values, true, [&](Index i, Index j) { exchange(rows, vectors + i * rows, vectors + j * rows); });
  return true;
}

}  // namespace dense
}  // namespace jt

#endif  // JAXTRANS_TRIDIAGONAL_H
