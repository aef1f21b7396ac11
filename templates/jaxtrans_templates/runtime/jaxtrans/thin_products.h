// Products with very few rows or columns. They read the large factor once, where it lies, at the speed of memory.
#ifndef JAXTRANS_THIN_PRODUCTS_H
#define JAXTRANS_THIN_PRODUCTS_H

#include "jaxtrans/contraction.h"

namespace jt {
namespace gemm {

// c[m, n] = a[m, k] b[k, n]
template <class T, class W = T>
struct Product {
  Index m, n, k;
  View<const T> a;
  View<const W> b;
  View<T> c;

  double work() const { return static_cast<double>(m) * static_cast<double>(n) * static_cast<double>(k); }
  Product transposed() const { return {n, m, k, b.transposed(), a.transposed(), c.transposed()}; }

  Product part(Block block) const {
    return {block.rows,           block.columns,           k,
            a.from(block.row, 0), b.from(0, block.column), c.from(block.row, block.column)};
  }

  Contraction<T, W> as_contraction(Update update = Update::set) const {
    const Left<T> left = {a.data, Axis(m, a.row_step), Axis(k, a.column_step)};
    return {m, n, k, left, {b.data, Axis(k, b.row_step), Axis(n, b.column_step)}, c, update};
  }
};

// The columns of b that are read at a time.
inline constexpr int streams = 4;

// The terms from `start` to `end` of `Rows` rows of a, times those of the columns `first`, `first + apart` and so on.
template <int Rows, class T, class W>
JT_INLINE void dot_rows(const Product<T, W>& p, Index row, Index first, Index apart, Index start, Index end) {
  const Index whole = end / simd::lanes<T> * simd::lanes<T>;
  const T* a[Rows];
  const W* b[streams];
  for (Index i = 0; i < Rows; ++i) a[i] = &p.a.at(row + i, 0);
  for (Index r = 0; r < streams; ++r) b[r] = &p.b.at(0, min(first + r * apart, p.n - 1));
  simd::Vector<T> sums[Rows][streams] = {};
  for (Index l = start; l < whole; l += simd::lanes<T>) {
    JT_UNROLL
    for (int r = 0; r < streams; ++r) {
      const simd::Vector<T> factor = simd::load<T>(b[r] + l);
      JT_UNROLL
      for (int i = 0; i < Rows; ++i) sums[i][r] += simd::load<T>(a[i] + l) * factor;
    }
  }
  T totals[Rows][streams];
  JT_UNROLL
  for (int k = 0; k < Rows * streams; ++k) {
    totals[k / streams][k % streams] = simd::total<T>(sums[k / streams][k % streams]);
  }
  for (Index r = 0; r < streams && first + r * apart < p.n; ++r) {
    for (Index i = 0; i < Rows; ++i) {
      for (Index l = whole; l < end; ++l) totals[i][r] += a[i][l] * T(b[r][l]);
      T& result = p.c.at(row + i, first + r * apart);
      result = start ? result + totals[i][r] : totals[i][r];
    }
  }
}

// For a few rows of a, when those and the columns of b are contiguous. Each stream goes on with the column after its
// own.
template <class T, class W>
JT_NOINLINE void dots(const Product<T, W>& p) {
  constexpr Index depth = 256 * simd::lanes<T>;
  const Index apart = pieces(p.n, streams);
  for (Index j = 0; j < apart; ++j) {
    for (Index start = 0; start < p.k; start += depth) {
      const Index end = min(start + depth, p.k);
      Index i = 0;
      for (; i + 2 <= p.m; i += 2) dot_rows<2>(p, i, j, apart, start, end);
      if (i < p.m) dot_rows<1>(p, i, j, apart, start, end);
    }
  }
}

// The rows of b that are read at a time.
inline constexpr Index band = 8, most_summed_rows = 3;

// Adds `Rows` rows of a times a band of b to the sums, two vectors at a time, and asks the cache for the next band.
template <int Rows, class T, class W>
JT_NOINLINE void add_band(const T (*a)[band], const W* b, Index step, Index n, T* sums, Index width) {
  constexpr Index lanes = simd::lanes<T>;
  for (Index j = 0; j < n; j += 2 * lanes) {
    simd::Vector<T> parts[Rows][2];
    JT_UNROLL
    for (int i = 0; i < 2 * Rows; ++i) parts[i / 2][i % 2] = simd::load<T>(sums + i / 2 * width + j + i % 2 * lanes);
    JT_UNROLL
    for (int l = 0; l < band; ++l) {
      const W* const row = b + l * step + j;
      for (Index w = 0; w < 2 * lanes; w += simd::line_bytes / Index(sizeof(W))) {
        JT_PREFETCH(reinterpret_cast<uintptr_t>(row + w) + uintptr_t(band * step) * sizeof(W));
      }
      const simd::Vector<T> left = simd::load<T>(row), right = simd::load<T>(row + lanes);
      JT_UNROLL
      for (int i = 0; i < Rows; ++i) {
        parts[i][0] += a[i][l] * left;
        parts[i][1] += a[i][l] * right;
      }
    }
    JT_UNROLL
    for (int i = 0; i < 2 * Rows; ++i) simd::store(sums + i / 2 * width + j + i % 2 * lanes, parts[i / 2][i % 2]);
  }
}

// Sets the sums, whose rows lie `width` apart, to the product of the terms from `start` to `end`.
template <class T, class W>
JT_NOINLINE void sum_bands(const Product<T, W>& p, Index start, Index end, T* sums, Index width) {
  const Index step = p.b.row_step, whole = p.n / (2 * simd::lanes<T>) * (2 * simd::lanes<T>);
  JT_BUILTIN(memset)(sums, 0, static_cast<size_t>(p.m * width) * sizeof(T));
  for (Index l = start; l < end; l += band) {
    const Index count = min(band, end - l), done = count == band ? whole : 0;
    const W* const b = &p.b.at(l, 0);
    T a[most_summed_rows][band];
    for (Index i = 0; i < p.m; ++i) {
      for (Index q = 0; q < count; ++q) a[i][q] = p.a.at(i, l + q);
    }
    (p.m == 3 ? add_band<3, T, W> : p.m == 2 ? add_band<2, T, W> : add_band<1, T, W>)(a, b, step, done, sums, width);
    for (Index i = 0; i < p.m && done < p.n; ++i) {
      for (Index q = 0; q < count; ++q) {
        for (Index w = done; w < p.n; ++w) sums[i * width + w] += a[i][q] * T(b[q * step + w]);
      }
    }
  }
}

// For a few rows of a, when the rows of b are contiguous. Threads share out short rows, and parts of long ones.
template <class T, class W>
JT_NOINLINE void row_sums(const Product<T, W>& p) {
  constexpr Index room = panels_bytes / sizeof(T), unit = 2 * panel<T>;
  const Index row_width = rounded_up(p.n, unit), most_parts = room / (p.m * row_width);
  const auto add_to_result = [](const Product<T, W>& part, const T* sums, Index width, bool is_first) {
    for (Index i = 0; i < part.m; ++i) {
      for (Index j = 0; j < part.n; ++j) {
        part.c.at(i, j) = is_first ? sums[i * width + j] : part.c.at(i, j) + sums[i * width + j];
      }
    }
  };
  if (most_parts >= 4 && p.k >= 2 * block_depth && p.work() > 2 * work_per_thread) {
    [&]() JT_NOINLINE {
      alignas(64) T sums[room];
      const Index parts = most_parts >= 8 ? 8 : 4, size = p.m * row_width;
      const Index depth = min(4 * block_depth, rounded_up(pieces(p.k, parts), band));
      for (Index start = 0; start < p.k; start += parts * depth) {
        const Index count = min(parts, pieces(p.k - start, depth));
        parallel_for({0, count}, [&](Index i) {
          sum_bands(p, start + i * depth, min(p.k, start + (i + 1) * depth), sums + i * size, row_width);
        });
        for (Index i = 0; i < count; ++i) add_to_result(p, sums + i * size, row_width, start + i == 0);
      }
    }();
    return;
  }
  share(p.m, p.n, p.k, {0, p.m, 0, p.n}, {}, [&](Block block, void*) JT_NOINLINE {
    alignas(64) T sums[room];
    const Index width = rounded_up(pieces(block.columns, pieces(block.columns, room / p.m / unit * unit)), unit);
    for (Index j = 0; j < block.columns; j += width) {
      const Product<T, W> part = p.part({block.row, block.rows, block.column + j, min(width, block.columns - j)});
      for (Index start = 0; start < p.k; start += block_depth) {
        sum_bands(part, start, min(start + block_depth, p.k), sums, width);
        add_to_result(part, sums, width, start == 0);
      }
    }
  });
}

}  // namespace gemm
}  // namespace jt

#endif  // JAXTRANS_THIN_PRODUCTS_H
