// Factorizations and solves of many small real matrices, with one matrix in each vector lane. Each routine does what
// the one of linalg.h does for `count` matrices in a row, whose sides are at most `batched::most`. None needs scratch;
// they take up to 20 KB of each thread's stack.
#ifndef JAXTRANS_BATCHED_H
#define JAXTRANS_BATCHED_H

#include "jaxtrans/floating.h"
#include "jaxtrans/threads.h"

#define JT_LANES JT_SIMD for (Index q = 0; q < batched::lanes<T>; ++q)

namespace jt {
namespace batched {

inline constexpr Index most = 12;

template <class T>
inline constexpr Index lanes = 64 / sizeof(T);

// The matrices from `first` on that are worked on together. Lanes past the last matrix repeat it.
template <class T>
struct Group {
  Index first, count;

  void read(const T* from, Index size, T (*to)[lanes<T>]) const {
    for (Index q = 0; q < lanes<T>; ++q) {
      for (Index i = 0; i < size; ++i) to[i][q] = from[(first + min(q, count - 1)) * size + i];
    }
  }

  template <class Element>
  void write(const T (*from)[lanes<T>], Index size, Element* to) const {
    for (Index q = 0; q < count; ++q) {
      for (Index i = 0; i < size; ++i) to[(first + q) * size + i] = Element(from[i][q]);
    }
  }
};

// A choice that the compiler cannot turn into a branch or a masked store.
template <class T>
JT_INLINE T blend(bool first, T a, T b) {
  const auto mask = detail::Unsigned<T>(0) - first;
  return bit_cast<T>((detail::bits(a) & mask) | (detail::bits(b) & ~mask));
}

template <class T, class Work>
inline void in_groups(Index count, Index elements, Work work) {
  parallel_for({0, (count + lanes<T> - 1) / lanes<T>, count * elements > 1 << 14},
               [=](Index k) { work(Group<T>{k * lanes<T>, min(lanes<T>, count - k * lanes<T>)}); });
}

}  // namespace batched

template <class T>
JT_NOINLINE void cholesky_each(Index count, Index n, const T* a, T* l) {
  batched::in_groups<T>(count, n * n, [=](batched::Group<T> group) {
    T x[batched::most * batched::most][batched::lanes<T>], failure[batched::lanes<T>] = {};
    group.read(a, n * n, x);
    for (Index k = 0; k < n; ++k) {
      T* const pivot = x[k * n + k];
      JT_LANES {
        failure[q] = batched::blend(pivot[q] <= 0, nan<T>, failure[q]);
        pivot[q] = sqrt(pivot[q]);
      }
      for (Index i = k + 1; i < n; ++i) {
        JT_LANES {
          x[i * n + k][q] /= pivot[q];
          x[k * n + i][q] = 0;
        }
        for (Index j = k + 1; j <= i; ++j) JT_LANES x[i * n + j][q] -= x[i * n + k][q] * x[j * n + k][q];
      }
    }
    for (Index i = 0; i < n; ++i) {
      for (Index j = 0; j <= i; ++j) JT_LANES x[i * n + j][q] -= failure[q];
    }
    group.write(x, n * n, l);
  });
}

template <class T>
JT_NOINLINE void lu_each(Index count, Index m, Index n, const T* a, T* factors, int32_t* pivots, int32_t* permutation) {
  batched::in_groups<T>(count, m * n, [=](batched::Group<T> group) {
    // Positions are kept as floats, so that they share the lanes.
    T x[batched::most * batched::most][batched::lanes<T>], best[batched::most][batched::lanes<T>];
    T order[batched::most][batched::lanes<T>], scale[batched::lanes<T>];
    group.read(a, m * n, x);
    for (Index i = 0; i < m; ++i) JT_LANES order[i][q] = T(i);
    for (Index k = 0; k < min(m, n); ++k) {
      JT_LANES best[k][q] = T(k), scale[q] = abs(x[k * n + k][q]);
      for (Index i = k + 1; i < m; ++i) {
        const T row = T(i);
        JT_LANES {
          const T size = abs(x[i * n + k][q]), largest = scale[q];
          best[k][q] = batched::blend(size > largest, row, best[k][q]);
          scale[q] = batched::blend(size > largest, size, largest);
        }
      }
      for (Index i = k + 1; i < m; ++i) {
        const T row = T(i);
        for (Index j = 0; j <= n; ++j) {
          T *const upper = j < n ? x[k * n + j] : order[k], *const lower = j < n ? x[i * n + j] : order[i];
          JT_LANES {
            const T above = upper[q], below = lower[q];
            upper[q] = batched::blend(best[k][q] == row, below, above);
            lower[q] = batched::blend(best[k][q] == row, above, below);
          }
        }
      }
      // The column under a zero pivot stays as it is.
      JT_LANES scale[q] = batched::blend(scale[q] == 0, T(1), x[k * n + k][q]);
      for (Index i = k + 1; i < m; ++i) {
        JT_LANES x[i * n + k][q] /= scale[q];
        for (Index j = k + 1; j < n; ++j) JT_LANES x[i * n + j][q] -= x[i * n + k][q] * x[k * n + j][q];
      }
    }
    group.write(x, m * n, factors);
    group.write(best, min(m, n), pivots);
    group.write(order, m, permutation);
  });
}

template <class T>
JT_NOINLINE void triangular_solve_each(Index count, Index m, Index n, const T* a, const T* b, T* x, bool left_side,
                                       bool lower, bool transpose_a, bool /* conjugate_a */, bool unit_diagonal) {
  // On the right side, each row of x solves the transposed system.
  const bool flips = transpose_a == left_side, is_forward = lower != flips;
  const Index side = left_side ? m : n, width = left_side ? n : m, down = left_side ? n : 1, across = left_side ? 1 : n;
  batched::in_groups<T>(count, side * side + m * n, [=](batched::Group<T> group) {
    T t[batched::most * batched::most][batched::lanes<T>], y[batched::most * batched::most][batched::lanes<T>];
    group.read(a, side * side, t);
    group.read(b, m * n, y);
    for (Index done = 0; done < side; ++done) {
      const Index i = is_forward ? done : side - 1 - done, first = is_forward ? 0 : i + 1;
      for (Index c = 0; c < width; ++c) {
        T* const unknown = y[i * down + c * across];
        for (Index j = first; j < first + done; ++j) {
          const T* const factor = t[flips ? j * side + i : i * side + j];
          JT_LANES unknown[q] -= factor[q] * y[j * down + c * across][q];
        }
        if (!unit_diagonal) JT_LANES unknown[q] /= t[i * side + i][q];
      }
    }
    group.write(y, m * n, x);
  });
}

}  // namespace jt

#undef JT_LANES

#endif  // JAXTRANS_BATCHED_H
