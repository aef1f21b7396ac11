// How the factors of a product lie in memory, and how the right one is packed into panels for the microkernel.
#ifndef JAXTRANS_FACTORS_H
#define JAXTRANS_FACTORS_H

#include "jaxtrans/config.h"
#include "jaxtrans/simd.h"
#include "jaxtrans/threads.h"

namespace jt {

// `count` positions that lie `step` elements apart.
struct Axis {
  Index count, step;

  Axis() = default;
  constexpr Axis(int64_t count, int64_t step) : count(Index(count)), step(Index(step)) {}
};

// One index that runs over up to four axes, the outermost first.
class Axes {
 public:
  Axes(Axis axis) : axes_{axis}, rank_(1) {}

  template <int Rank>
  Axes(const Axis (&axes)[Rank]) : rank_(Rank) {
    for (int k = 0; k < Rank; ++k) axes_[k] = axes[k];
  }

  bool is_single() const { return rank_ == 1; }
  Axis inner() const { return axes_[rank_ - 1]; }

  Index size() const {
    Index size = 1;
    for (int k = 0; k < rank_; ++k) size *= axes_[k].count;
    return size;
  }

  // Calls `visit(offset, length)` for each run along the inner axis that these positions have.
  template <class Visit>
  JT_INLINE void for_runs(Index first, Index count, const Visit& visit) const {
    if (rank_ == 1) return visit(first * axes_[0].step, count);
    const Axis run = inner();
    for (Index outer = first / run.count, start = first % run.count; count > 0; ++outer, start = 0) {
      Index offset = start * run.step, rest = outer;
      for (int k = rank_ - 2; k > 0; rest /= axes_[k--].count) offset += rest % axes_[k].count * axes_[k].step;
      const Index length = min(count, run.count - start);
      visit(offset + rest * axes_[0].step, length);
      count -= length;
    }
  }

 private:
  Axis axes_[4];
  int rank_;
};

// What a kernel does to its sums before it stores them: it adds each column's bias, and keeps them from `low` to
// `high`. NaN stays NaN.
template <class T>
struct Finish {
  const T* bias = nullptr;
  T low = -inf<T>, high = inf<T>;

  Finish() = default;
  Finish(const T* bias, T low = -inf<T>, T high = inf<T>) : bias(bias), low(low), high(high) {}
  Finish(T low, T high = inf<T>) : low(low), high(high) {}

  bool does_anything() const { return bias || low > -inf<T> || high < inf<T>; }
  Finish from(Index column) const { return {bias ? bias + column : nullptr, low, high}; }

  // For a number, or a vector of them.
  template <class V>
  JT_INLINE V clamped(V sum) const {
    const V lows = low - V{}, highs = high - V{};
    sum = lows > sum ? lows : sum;
    return highs < sum ? highs : sum;
  }

  template <class V>
  JT_INLINE V operator()(V sum, Index column) const { return clamped(bias ? sum + simd::read<V>(bias + column) : sum); }

  // For the paths that have stored their sums already.
  JT_NOINLINE void apply(Index rows, Index columns, T* y, Index step) const {
    for (Index i = 0; i < rows && does_anything(); ++i) {
      for (Index j = 0; j < columns; ++j) y[i * step + j] = (*this)(y[i * step + j], j);
    }
  }
};

namespace gemm {

constexpr Index pieces(Index size, Index piece) { return (size + piece - 1) / piece; }
constexpr Index rounded_up(Index size, Index unit) { return pieces(size, unit) * unit; }

// One of the two steps is 1.
template <class T>
struct View {
  T* data;
  Index row_step, column_step;

  T& at(Index row, Index column) const { return data[row * row_step + column * column_step]; }
  View from(Index row, Index column) const { return {&at(row, column), row_step, column_step}; }
  View transposed() const { return {data, column_step, row_step}; }
};

// The columns of a panel. A row of one fills a cache line on every processor, so packed weights suit them all.
template <class T>
inline constexpr Index panel = simd::line_bytes / sizeof(T);

// The element (i, l) is at the sum of the offsets of row i and of term l. So a convolution's patches need no copy.
template <class T>
struct Left {
  const T* data;
  Axes rows, terms;
};

// Where `packed` is not null, it has the same elements panel after panel, and `data` is not read.
template <class W>
struct Right {
  const W* data;
  Axes terms;
  Axis columns;
  const W* packed = nullptr;
};

template <class To, class From>
JT_INLINE void copy_row(const From* from, To* to, Index width) {
  if constexpr (detail::is_same<To, From>) {
    JT_BUILTIN(memcpy)(to, from, size_t(width) * sizeof(To));
  } else {
    for (Index j = 0; j < width; j += simd::lanes<To>) simd::store(to + j, simd::load<To>(from + j));
  }
}

// Copies the first `columns` of some rows into one panel, with zeros after them.
template <Index Width, class To, class From>
JT_NOINLINE void copy_panel(View<const From> from, Index rows, Index columns, To* JT_RESTRICT to) {
  Index done = 0;
  if constexpr (detail::is_same<To, From> && detail::is_float<To>) {
    constexpr Index side = simd::square_side<To>;
    for (; from.row_step == 1 && columns == Width && done + side <= rows; done += side) {
      JT_UNROLL
      for (Index j = 0; j < Width; j += side) {
        simd::transpose(&from.at(done, j), from.column_step, to + done * Width + j, Width);
      }
    }
  }
  if (columns < Width) JT_BUILTIN(memset)(static_cast<void*>(to), 0, size_t(rows * Width) * sizeof(To));
  for (Index l = done; l < rows; ++l) {
    JT_SCALAR
    for (Index j = 0; j < columns; ++j) to[l * Width + j] = To(from.at(l, j));
  }
}

// Copies `depth` rows of some columns of b into panels of `Width`, one after the other.
template <Index Width, class To, class From>
JT_NOINLINE void copy_panels(const Right<From>& b, Index row, Index depth, Index column, Index columns,
                             To* JT_RESTRICT to) {
  const Index whole = b.columns.step == 1 ? columns / Width * Width : 0, step = b.terms.inner().step;
  b.terms.for_runs(row, depth, [&](Index offset, Index rows) {
    const View<const From> run = {b.data + offset + column * b.columns.step, step, b.columns.step};
    for (Index l = 0; l < rows && whole; ++l) {
      for (Index j = 0; j < whole; j += Width) copy_row(run.data + l * step + j, to + j * depth + l * Width, Width);
    }
    for (Index j = whole; j < columns; j += Width) {
      copy_panel<Width>(run.from(0, j), rows, min(Width, columns - j), to + j * depth);
    }
    to += rows * Width;
  });
}

// What numbers of the type W are multiplied as.
template <class W>
using Widened = detail::Choose<detail::is_same<W, double>, double, float>;

template <class W>
JT_NOINLINE void pack(const Right<W>& b, W* packed) {
  constexpr Index width = panel<Widened<W>>, group = 4 * width;
  const Index k = b.terms.size(), n = b.columns.count;
  parallel_for({0, pieces(n, group), k * n > 1 << 16}, [&](Index i) {
    copy_panels<width>(b, 0, k, i * group, min(group, n - i * group), packed + i * group * k);
  });
}

}  // namespace gemm

// Lays out the right factor of later products as the microkernel reads it. `packed` has room for its terms times its
// columns, once those are rounded up to a multiple of 16, or of 8 for doubles.
template <class W, int Rank>
inline void pack(const Axis (&terms)[Rank], Axis columns, const W* b, W* packed) {
  gemm::pack<W>({b, terms, columns}, packed);
}

}  // namespace jt

#endif  // JAXTRANS_FACTORS_H
