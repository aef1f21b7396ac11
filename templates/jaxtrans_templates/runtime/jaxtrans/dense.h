// Portable factorizations for linalg.h, used where there is no LAPACK. Unless a comment says otherwise they work in
// place on column-major matrices without gaps, and leave the results that LAPACK's routine of that name leaves.
#ifndef JAXTRANS_DENSE_H
#define JAXTRANS_DENSE_H

#include "jaxtrans/blas.h"
#include "jaxtrans/floating.h"

namespace jt {
namespace dense {

// Jacobi's method converges quadratically, usually within ten sweeps.
inline constexpr int max_sweeps = 100;

using detail::epsilon;
template <class R>
inline constexpr R smallest = detail::by_type<R>(0x1p-126, 0x1p-1022);

JT_INLINE Index least(Index a, Index b) { return a < b ? a : b; }
JT_INLINE float root(float x) { return JT_BUILTIN(sqrtf)(x); }
JT_INLINE double root(double x) { return JT_BUILTIN(sqrt)(x); }

// The same few operations for real and complex elements.
template <class R>
JT_INLINE R re(R x) { return x; }
template <class R>
JT_INLINE R re(Complex<R> x) { return x.re; }
template <class R>
JT_INLINE R im(R) { return 0; }
template <class R>
JT_INLINE R im(Complex<R> x) { return x.im; }

template <class T>
JT_INLINE T number(RealOf<T> real, [[maybe_unused]] RealOf<T> imaginary = 0) {
  if constexpr (Element<T>::is_complex) return T{real, imaginary};
  else return real;
}

template <class T>
JT_INLINE T conjugate(T x) { return number<T>(re(x), -im(x)); }
template <class T>
JT_INLINE T times(T x, RealOf<T> factor) { return number<T>(re(x) * factor, im(x) * factor); }
template <class T>
JT_INLINE T over(T x, RealOf<T> divisor) { return number<T>(re(x) / divisor, im(x) / divisor); }
template <class T>
JT_INLINE RealOf<T> squared_norm(T x) { return re(x) * re(x) + im(x) * im(x); }
template <class T>
JT_INLINE RealOf<T> size(T x) { return (re(x) < 0 ? -re(x) : re(x)) + (im(x) < 0 ? -im(x) : im(x)); }

template <class T>
JT_INLINE void exchange(Index count, T* x, T* y, Index step = 1) {
  for (Index i = 0; i < count; ++i) {
    const T kept = x[i * step];
    x[i * step] = y[i * step];
    y[i * step] = kept;
  }
}

template <class T>
inline void fill_nan(Index count, T* x) {
  for (Index i = 0; i < count; ++i) x[i] = number<T>(nan<RealOf<T>>, nan<RealOf<T>>);
}

template <class T>
inline bool all_finite(Index count, const T* x) {
  bool finite = true;
  for (Index i = 0; i < count; ++i) finite &= is_finite(re(x[i])) && is_finite(im(x[i]));
  return finite;
}

// to[j][i] = from[i][j], for `from` of `rows` contiguous rows.
template <class T>
inline void transpose(Index rows, Index columns, const T* JT_RESTRICT from, T* JT_RESTRICT to) {
  constexpr Index band = 8;
  for (Index first = 0; first < rows; first += band) {
    for (Index j = 0; j < columns; ++j) {
      for (Index i = first; i < least(first + band, rows); ++i) to[j * rows + i] = from[i * columns + j];
    }
  }
}

// The sum of conj(x[i]) y[i]. Separate partial sums let it be vectorized.
template <class T>
inline T dot(Index count, const T* x, const T* y) {
  constexpr Index lanes = 8;
  T sum = {};
  Index i = 0;
  if (count >= lanes) {
    T sums[lanes] = {};
    for (; i + lanes <= count; i += lanes) {
      for (Index w = 0; w < lanes; ++w) sums[w] = sums[w] + conjugate(x[i + w]) * y[i + w];
    }
    for (const T part : sums) sum = sum + part;
  }
  for (; i < count; ++i) sum = sum + conjugate(x[i]) * y[i];
  return sum;
}

template <class T>
JT_INLINE void subtract_multiple(Index count, T factor, const T* JT_RESTRICT x, T* JT_RESTRICT y) {
  for (Index i = 0; i < count; ++i) y[i] = y[i] - factor * x[i];
}

// Within a factor of two of the largest magnitude; NaN if there is one.
template <class T>
inline RealOf<T> largest(Index count, const T* x) {
  RealOf<T> most = 0;
  for (Index i = 0; i < count; ++i) {
    const RealOf<T> parts[] = {size(re(x[i])), size(im(x[i]))};
    for (const RealOf<T> part : parts) most = part > most || part != part ? part : most;
  }
  return most;
}

// The Euclidean norm, free of overflow and underflow.
template <class T>
inline RealOf<T> norm(Index count, const T* x) {
  const RealOf<T> scale = largest(count, x);
  if (scale == 0) return 0;
  RealOf<T> sum = 0, lost = 0;
  for (Index i = 0; i < count; ++i) {
    const RealOf<T> term = squared_norm(over(x[i], scale)) - lost, next = sum + term;
    lost = (next - sum) - term;
    sum = next;
  }
  return scale * root(sum);
}

// Divides by the largest magnitude, so that squares neither overflow nor vanish, and returns it.
template <class T>
inline RealOf<T> normalize(Index count, T* x) {
  const RealOf<T> scale = largest(count, x);
  for (Index i = 0; i < count && scale > 0; ++i) x[i] = over(x[i], scale);
  return scale;
}

template <class T>
inline void set_identity(Index n, T* a) {
  for (Index i = 0; i < n * n; ++i) a[i] = T{};
  for (Index i = 0; i < n; ++i) a[i * n + i] = number<T>(1);
}

// The lower triangle of a matrix whose rows lie `step` apart. False if it is not positive definite.
template <class T>
inline bool potrf(Index n, T* a, Index step) {
  for (Index j = 0; j < n; ++j) {
    T* const row = a + j * step;
    const RealOf<T> rest = re(row[j]) - re(dot(j, row, row));
    if (rest <= 0) return false;
    const RealOf<T> diagonal = root(rest);
    row[j] = number<T>(diagonal);
    for (Index i = j + 1; i < n; ++i) a[i * step + j] = over(a[i * step + j] - dot(j, row, a + i * step), diagonal);
  }
  return true;
}

// The columns lie `step` apart.
template <class T>
inline void getrf(Index m, Index n, T* a, Index step, int32_t* pivots) {
  for (Index j = 0; j < least(m, n); ++j) {
    T* const column = a + j * step;
    Index best = j;
    for (Index i = j + 1; i < m; ++i) best = size(column[i]) > size(column[best]) ? i : best;
    pivots[j] = static_cast<int32_t>(best + 1);
    exchange(n, a + j, a + best, step);
    const T pivot = column[j];
    for (Index i = j + 1; i < m && size(pivot) != 0; ++i) column[i] = column[i] / pivot;
    for (Index c = j + 1; c < n; ++c) {
      subtract_multiple(m - j - 1, a[c * step + j], column + j + 1, a + c * step + j + 1);
    }
  }
}

// Multiplies `columns` columns, from their row j down, by 1 - tau v v^H. v[j] counts as 1.
template <class T>
inline void reflect(Index m, Index j, const T* v, T tau, Index columns, T* a) {
  for (Index c = 0; c < columns && size(tau) != 0; ++c) {
    T* const column = a + c * m;
    const T factor = tau * (column[j] + dot(m - j - 1, v + j + 1, column + j + 1));
    column[j] = column[j] - factor;
    subtract_multiple(m - j - 1, factor, v + j + 1, column + j + 1);
  }
}

// As larfg: gives the tau of the reflection that leaves only a real v[0], and keeps its vector in the rest of v.
template <class T>
inline T make_reflection(Index count, T* v) {
  if (largest(count - 1, v + 1) == 0 && im(v[0]) == 0) return T{};
  const RealOf<T> scale = normalize(count, v), length = norm(count, v);
  const RealOf<T> beta = copysign(RealOf<T>(1), re(v[0])) < 0 ? length : -length;
  const T head = v[0] - number<T>(beta);
  for (Index i = 1; i < count; ++i) v[i] = v[i] / head;
  v[0] = number<T>(beta * scale);
  return over(head, -beta);
}

template <class T>
inline void geqrf(Index m, Index n, T* a, T* taus) {
  for (Index j = 0; j < least(m, n); ++j) {
    T* const v = a + j * m;
    taus[j] = make_reflection(m - j, v + j);
    reflect(m, j, v, conjugate(taus[j]), n - j - 1, v + m);
  }
}

template <class T>
inline void ungqr(Index m, Index n, Index k, T* a, const T* taus) {
  for (Index j = n - 1; j >= 0; --j) {
    T* const v = a + j * m;
    const T tau = j < k ? taus[j] : T{};
    reflect(m, j, v, tau, n - j - 1, v + m);
    for (Index i = 0; i < m; ++i) v[i] = i > j && j < k ? T{} - tau * v[i] : T{};
    v[j] = number<T>(1) - tau;
  }
}

// The plane rotation that makes the Hermitian matrix {{first, off}, {conj(off), second}} diagonal.
template <class T>
struct Rotation {
  using Real = RealOf<T>;

  Rotation(Real first, Real second, T off) {
    const Real length = Element<T>::is_complex ? norm(1, &off) : size(off), half_gap = (second - first) / 2;
    const Real scale = size(half_gap) + length, x = size(half_gap) / scale, y = length / scale;
    const Real tangent = (half_gap < 0 ? -y : y) / (x + root(x * x + y * y));
    const Real secant = root(1 + tangent * tangent);
    shift = tangent * length;
    versine = tangent * tangent / (secant * (1 + secant));
    sine = times(over(off, length), tangent / secant);
  }

  // Written as a correction, since a cosine that rounds to 1 would make every small rotation lengthen the vectors.
  void apply(Index count, T* JT_RESTRICT x, T* JT_RESTRICT y) const {
    const T s = sine;
    const Real v = versine;
    for (Index i = 0; i < count; ++i) {
      const T old_x = x[i], old_y = y[i];
      x[i] = old_x - (conjugate(s) * old_y + times(old_x, v));
      y[i] = old_y + (s * old_x - times(old_y, v));
    }
  }

  Real shift, versine;  // shift moves from the first diagonal element to the second
  T sine;
};

// Sorts n values, and calls `moved(i, j)` for each exchange.
template <class R, class Moved>
inline void sort_values(Index n, R* values, bool ascending, Moved moved) {
  for (Index i = 0; i < n; ++i) {
    Index best = i;
    for (Index j = i + 1; j < n; ++j) {
      if (ascending ? values[j] < values[best] : values[j] > values[best]) best = j;
    }
    exchange(1, values + i, values + best);
    moved(i, best);
  }
}

// One-sided Jacobi on a[m, n] with m >= n, so that a = u diag(values) v^H. u replaces a, and has `u_columns` columns:
// n to m of them, or 0 if only the values are wanted. `taus` is room for 2 n elements. False if it does not converge.
template <class T>
inline bool singular(Index m, Index n, T* a, RealOf<T>* values, Index u_columns, T* v, T* taus) {
  using Real = RealOf<T>;
  const Real scale = normalize(m * n, a), tolerance = epsilon<Real> * root(static_cast<Real>(m));
  const Real negligible = smallest<Real> / epsilon<Real>;
  const Index v_rows = u_columns ? n : 0;
  set_identity(v_rows, v);
  bool rotated = true;
  for (int sweep = 0; sweep < max_sweeps && rotated; ++sweep) {
    rotated = false;
    for (Index p = 0; p < n; ++p) {
      for (Index q = p + 1; q < n; ++q) {
        T *const x = a + p * m, *const y = a + q * m;
        const Real xx = re(dot(m, x, x)), yy = re(dot(m, y, y));
        const T xy = dot(m, x, y);
        if (xx < negligible || yy < negligible || size(xy) <= 2 * tolerance * root(xx) * root(yy)) continue;
        rotated = true;
        const Rotation<T> rotation(xx, yy, xy);
        rotation.apply(m, x, y);
        rotation.apply(v_rows, v + p * v_rows, v + q * v_rows);
      }
    }
  }
  for (Index j = 0; j < n; ++j) values[j] = norm(m, a + j * m) * scale;
  sort_values(n, values, false, [&](Index i, Index j) {
    exchange(m, a + i * m, a + j * m);
    exchange(v_rows, v + i * v_rows, v + j * v_rows);
  });
  if (u_columns) {
    // QR makes the columns unit vectors, and completes them where the rank or n falls short.
    T* const signs = taus + n;
    geqrf(m, n, a, taus);
    for (Index j = 0; j < n; ++j) signs[j] = number<T>(re(a[j * m + j]) < 0 ? -1 : 1);
    ungqr(m, u_columns, n, a, taus);
    for (Index i = 0; i < m * n; ++i) a[i] = a[i] * signs[i / m];
  }
  return !rotated;
}

}  // namespace dense
}  // namespace jt

#endif  // JAXTRANS_DENSE_H
