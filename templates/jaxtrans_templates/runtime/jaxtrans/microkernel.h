// The innermost loops of products and convolutions: a few rows of the result, summed in registers.
#ifndef JAXTRANS_MICROKERNEL_H
#define JAXTRANS_MICROKERNEL_H

#include "jaxtrans/factors.h"

namespace jt {
namespace gemm {

inline constexpr Index tile_rows = 6;

// The vectors across a tile. Its sums fill most of the registers, and eight hide the latency of an addition.
constexpr int tile_vectors(int rows) {
  return JT_VECTOR_REGISTERS > 16 || rows == 2 || rows == 3 ? 4 : rows == 1 ? 8 : 2;
}

// Terms that lie evenly in the left factor.
struct Run {
  Index offset, length;
};

// Walks over memory that is wanted soon, and asks the cache for a few `lines` of it after every few `terms`.
struct Prefetcher {
  uintptr_t run = 0;
  Index runs = 0, run_bytes = 0, step = 0, position = 0;
  Index lines = 0, terms = 1 << 20;

  JT_INLINE void advance() {
    if (runs == 0) return;
    Index at = position;
    for (const Index end = min(run_bytes, at + lines * simd::line_bytes); at < end; at += simd::line_bytes) {
      JT_PREFETCH(run + uintptr_t(at));
    }
    if ((position = at) >= run_bytes) position = 0, run += uintptr_t(step), --runs;
  }
};

template <class T>
inline Prefetcher prefetcher(const T* first, Index runs, Index length, Index step) {
  constexpr Index size = sizeof(T);
  return {reinterpret_cast<uintptr_t>(first), runs, length * size, step * size};
}

enum class Update { set, add, subtract };

// Up to `tile_rows` rows of a, times some terms of whole panels of b.
template <class T, class W>
struct Strip {
  const T* a;
  const Index* row_offsets;
  const Run *runs, *runs_end;
  Index a_step;
  const W* b;
  Index b_step, panel_step;
  View<T> c;
  Index columns;
  Update update;
  Prefetcher next;
  const Finish<T>* finish = nullptr;
};

// Stores a tile that is not made of whole vectors of c.
template <class T, class W>
JT_NOINLINE void scatter(View<const T> sums, Index rows, Index columns, Index column, const Strip<T, W>& s) {
  const T sign = s.update == Update::subtract ? -1 : 1;
  const View<T> c = s.c.from(0, column);
  const bool sets = s.update == Update::set;
  for (Index j = 0; j < columns; ++j) {
    JT_SCALAR
    for (Index i = 0; i < rows; ++i) c.at(i, j) = sets ? sums.at(i, j) : c.at(i, j) + sign * sums.at(i, j);
  }
  if (s.finish) s.finish->from(column).apply(rows, columns, c.data, c.row_step);
}

// The tile of a strip that starts at `column`.
template <int Rows, int Vectors, class T, class W>
JT_INLINE void multiply_tile(Strip<T, W>& s, Index column) {
  using Vector = simd::Vector<T>;
  constexpr Index lanes = simd::lanes<T>;
  const T* a[Rows];
  Vector sums[Rows][Vectors];
  JT_UNROLL
  for (int i = 0; i < Rows; ++i) {
    a[i] = s.a + s.row_offsets[i];
    JT_UNROLL
    for (int v = 0; v < Vectors; ++v) sums[i][v] = Vector{};
  }
  // A low strip is seldom followed by another.
  if constexpr (Rows > 3) simd::will_store<Rows, Vectors>(&s.c.at(0, column), Rows, s.c.row_step);
  const Index a_step = s.a_step, b_step = s.b_step, panel_step = s.panel_step;
  const W* const b = s.b + column / panel<T> * panel_step + column % panel<T>;
  const Index pace = s.next.terms;
  Index row = 0;
  for (const Run* run = s.runs; run != s.runs_end; ++run) {
    for (Index term = run->offset, left = run->length; left > 0; left -= pace) {
      s.next.advance();
      const Index end = row + min(left, pace) * b_step;
      do {
        Vector factors[Vectors];
        JT_UNROLL
        for (int v = 0; v < Vectors; ++v) {
          factors[v] = simd::load<T>(b + row + v * lanes / panel<T> * panel_step + v * lanes % panel<T>);
        }
        JT_UNROLL
        for (int i = 0; i < Rows; ++i) {
          JT_UNROLL
          for (int v = 0; v < Vectors; ++v) sums[i][v] += a[i][term] * factors[v];
        }
        term += a_step;
      } while ((row += b_step) != end);
    }
  }

  const View<T> c = s.c.from(0, column);
  const auto each = [&](T* to, Index step, const auto& change) JT_INLINED {
    JT_UNROLL
    for (int k = 0; k < Rows * Vectors; ++k) {
      change(sums[k / Vectors][k % Vectors], to + k / Vectors * step + k % Vectors * lanes, k % Vectors * lanes);
    }
  };
  const auto store = [](Vector& sum, T* place, Index) JT_INLINED { simd::store(place, sum); };
  if (column + Vectors * lanes > s.columns || c.column_step != 1) {
    T spilled[Rows * Vectors * lanes];
    each(spilled, Vectors * lanes, store);
    return scatter<T>({spilled, Vectors * lanes, 1}, Rows, min(Vectors * lanes, s.columns - column), column, s);
  }
  if (s.update != Update::set) {
    const T sign = s.update == Update::subtract ? -1 : 1;
    each(c.data, c.row_step, [&](Vector& sum, T* place, Index) JT_INLINED { sum = simd::load<T>(place) + sign * sum; });
  }
  if (const Finish<T>* const finish = s.finish) {
    if (const T* const bias = finish->bias) {
      each(c.data, 0, [&](Vector& sum, T*, Index j) JT_INLINED { sum += simd::load<T>(bias + column + j); });
    }
    each(c.data, 0, [&](Vector& sum, T*, Index) JT_INLINED { sum = finish->clamped(sum); });
  }
  each(c.data, c.row_step, store);
}

template <int Rows, class T, class W>
JT_NOINLINE void multiply_strip(Strip<T, W>& s) {
  constexpr int most = tile_vectors(Rows);
  constexpr Index lanes = simd::lanes<T>;
  Index j = 0;
  for (; s.columns - j > (most - 1) * lanes; j += most * lanes) multiply_tile<Rows, most>(s, j);
  if constexpr (most > 2) {
    for (; s.columns - j > lanes; j += 2 * lanes) multiply_tile<Rows, 2>(s, j);
  }
  if (j < s.columns) multiply_tile<Rows, 1>(s, j);
}

template <int Tallest, class T, class W>
JT_INLINE void multiply_strip_of(Index rows, Strip<T, W>& strip) {
  if constexpr (Tallest > 1) {
    if (rows < Tallest) return multiply_strip_of<Tallest - 1>(rows, strip);
  }
  multiply_strip<Tallest>(strip);
}

// Runs the first `rows` of the strip's `row_offsets`.
template <class T, class W>
JT_NOINLINE void multiply_rows(Strip<T, W> strip, Index rows) {
  // Narrow numbers serve few rows, and low strips are enough for those.
  constexpr Index tallest = detail::is_same<T, W> ? tile_rows : 3;
  const Index count = pieces(rows, tallest);
  if (strip.next.runs) {
    // Together, the strips ask for as much as each of them reads.
    constexpr Index lines_per_term = pieces(tile_vectors(tile_rows) * sizeof(simd::Vector<T>), simd::line_bytes);
    const bool has_long_runs = strip.next.run_bytes >= 4 * lines_per_term * simd::line_bytes;
    strip.next.lines = (has_long_runs && count < 16 ? 4 : 1) * lines_per_term;
    strip.next.terms = clamp<Index>(4, strip.next.lines / lines_per_term * count, 64);
  }
  for (Index left = count;;) {
    // The last few share what is left evenly, since a strip of under four rows is slower.
    const Index height = rows > 4 * tallest ? tallest : Index(uint32_t(rows + left - 1) / uint32_t(left));
    multiply_strip_of<tallest>(height, strip);
    if (--left == 0) return;
    rows -= height;
    strip.row_offsets += height;
    strip.c = strip.c.from(height, 0);
  }
}

}  // namespace gemm
}  // namespace jt

#endif  // JAXTRANS_MICROKERNEL_H
