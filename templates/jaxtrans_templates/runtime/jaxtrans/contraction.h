// Cuts a product or a convolution into blocks for the threads, for each cache, and for the microkernel.
#ifndef JAXTRANS_CONTRACTION_H
#define JAXTRANS_CONTRACTION_H

#include "jaxtrans/microkernel.h"
#include "jaxtrans/threads.h"

namespace jt {
namespace gemm {

// In multiplications.
inline constexpr double work_per_thread = 1 << 17;
// Of the right factor, what stays in the first-level cache; of the left one, what stays in the second.
inline constexpr Index panels_bytes = 1 << 15, block_rows = 192, block_depth = 256;
inline constexpr Index most_runs = 24;

// c[m, n] = a[m, k] b[k, n]
template <class T, class W = T>
struct Contraction {
  Index m, n, k;
  Left<T> a;
  Right<W> b;
  View<T> c;
  Update update = Update::set;
  // Only for a real c whose rows are contiguous.
  const Finish<T>* finish = nullptr;
};

// A part of the result.
struct Block {
  Index row, rows, column, columns;
};

// Runs `multiply(block, scratch)` on threads. Each gets a block as square as their number allows, which is cut further
// where that costs nothing, so that a thread can take over from a slower one.
template <class Multiply>
inline void share(Index m, Index n, Index k, Block least, Scratch scratch, const Multiply& multiply) {
  constexpr Index unit = 16, most_cuts = 4;
  const double useful = double(m) * double(n) * double(k) * (min(m, n) < 8 ? 4 : 1) / work_per_thread;
  if (useful < 2 || !threads::are_free()) return multiply(Block{0, m, 0, n}, scratch.memory);
  const Index threads = useful < thread_count() ? static_cast<Index>(useful) : thread_count();
  Index down = 1;
  // Where two threads write one row, each prefetches the other's lines. That costs as much as reading 1,024 numbers.
  const auto reads = [&](Index count) {
    return pieces(m, count) * (k + (count < threads ? 1024 : 0)) + pieces(n, threads / count) * k;
  };
  for (Index count = 2; count <= threads; ++count) {
    if (threads % count == 0 && reads(count) <= reads(down)) down = count;
  }
  Index across = threads / down;
  const Index cuts = useful < double(16 * threads) ? 1 : most_cuts;
  if (down > 1) down *= clamp<Index>(1, m / down / least.rows, cuts);
  else across *= clamp<Index>(1, n / across / least.columns, cuts);
  const Index row_unit = m < 8 * unit * down ? 2 : 4 * tile_rows, column_unit = n < 8 * unit * across ? unit : 4 * unit;
  const Index row_units = pieces(m, row_unit), column_units = pieces(n, column_unit);
  parallel_for({0, down * across}, scratch, [&](Index i, void* own) {
    const auto top = [&](Index y) { return min(m, y * row_units / down * row_unit); };
    const auto left = [&](Index x) { return min(n, x * column_units / across * column_unit); };
    const Index y = i / across, x = i % across;
    const Block block = {top(y), top(y + 1) - top(y), left(x), left(x + 1) - left(x)};
    if (block.rows > 0 && block.columns > 0) multiply(block, own);
  });
}

// For complex numbers, and for processors without vectors. Sums are made in blocks, which keeps long ones accurate.
template <class T, class W>
inline void by_loops(const Contraction<T, W>& p, Block block) {
  constexpr Index width = 4;
  const Index a_step = p.a.terms.inner().step, end = block.column + block.columns;
  const auto add_terms = [&](const T* a, Index first, Index count, Index j, Index columns, T* sums) {
    const auto add = [&](const W* b, Index row_step, Index column_step, Index rows) {
      for (Index l = 0; l < rows; ++l) {
        for (Index w = 0; w < columns; ++w) sums[w] = sums[w] + a[l * a_step] * T(b[l * row_step + w * column_step]);
      }
    };
    if (p.b.packed) return add(p.b.packed + (j / panel<T> * p.k + first) * panel<T> + j % panel<T>, panel<T>, 1, count);
    p.b.terms.for_runs(first, count, [&](Index offset, Index rows) {
      add(p.b.data + offset + j * p.b.columns.step, p.b.terms.inner().step, p.b.columns.step, rows);
      a += rows * a_step;
    });
  };
  for (Index i = block.row; i < block.row + block.rows; ++i) {
    const T* row = p.a.data;
    p.a.rows.for_runs(i, 1, [&](Index offset, Index) { row += offset; });
    for (Index j = block.column; j < end; j += width) {
      const Index columns = min(width, end - j);
      for (Index w = 0; w < columns; ++w) p.c.at(i, j + w) = T{};
      for (Index start = 0; start < p.k; start += block_depth) {
        T sums[width] = {};
        Index first = start;
        p.a.terms.for_runs(start, min(block_depth, p.k - start), [&](Index offset, Index count) {
          add_terms(row + offset, first, count, j, columns, sums);
          first += count;
        });
        for (Index w = 0; w < columns; ++w) p.c.at(i, j + w) = p.c.at(i, j + w) + sums[w];
      }
    }
  }
}

// Some rows and terms of the left factor, where the microkernel finds them.
template <class T>
struct LeftBlock {
  const T* data;
  Index rows, step, run_count;
  Index row_offsets[block_rows];
  Run runs[most_runs];

  JT_NOINLINE LeftBlock(const Left<T>& a, Index row, Index rows, Index term, Index depth)
      : data(a.data), rows(rows), step(a.terms.inner().step), run_count(0) {
    Index* next = row_offsets;
    a.rows.for_runs(row, rows, [&](Index offset, Index count) {
      JT_SCALAR
      for (Index i = 0; i < count; ++i) next[i] = offset + i * a.rows.inner().step;
      next += count;
    });
    a.terms.for_runs(term, depth, [&](Index offset, Index count) { runs[run_count++] = {offset, count}; });
  }

  // Terms that lie far apart compete for the same lines of the cache, so neighbouring rows are copied together.
  JT_NOINLINE void gather(Index depth, T* JT_RESTRICT to) {
    constexpr Index width = 2 * tile_rows;
    for (Index i = 0; i < rows; i += width) {
      const Index count = min(width, rows - i), *const offsets = row_offsets + i;
      bool is_even = count == width;
      for (Index r = 0; r < count; ++r) is_even &= offsets[r] == offsets[0] + r;
      T* next = to + i * depth;
      for (Index k = 0; k < run_count; ++k) {
        for (Index l = 0; l < runs[k].length; ++l, next += width) {
          const T* const term = data + (runs[k].offset + l * step + offsets[0]);
          JT_PREFETCH(reinterpret_cast<uintptr_t>(term) + 2 * simd::line_bytes);
          if (is_even) copy_row(term, next, width);
          for (Index r = 0; r < count && !is_even; ++r) next[r] = term[offsets[r] - offsets[0]];
        }
      }
      for (Index r = 0; r < count; ++r) row_offsets[i + r] = i * depth + r;
    }
    data = to, step = width, runs[0] = {0, depth}, run_count = 1;
  }
};

template <class T, class W>
class Blocks {
 public:
  explicit Blocks(const Contraction<T, W>& p)
      : p_(p), depth_(depth_of(p)), width_(max<Index>(1, room / (depth_ * tile_width)) * tile_width) {}

  // With `scratch`, a left factor whose terms are not neighbours is gathered there.
  void multiply(Block block, void* scratch) const {
    const Index height = rounded_up(pieces(block.rows, pieces(block.rows, block_rows)), tile_rows);
    for (Index i = block.row, end = block.row + block.rows; i < end; i += height) {
      for (Index l = 0; l < p_.k; l += depth_) {
        const Index depth = min(depth_, p_.k - l);
        LeftBlock<T> a(p_.a, i, min(height, end - i), l, depth);
        if (scratch && depth <= block_depth && p_.n >= 64) a.gather(depth, static_cast<T*>(scratch));
        const Update update = l > 0 && p_.update == Update::set ? Update::add : p_.update;
        multiply(a, {l, depth, block.column, block.column + block.columns, p_.c.from(i, 0), update});
      }
    }
  }

 private:
  static constexpr Index room = panels_bytes / sizeof(T);
  static constexpr Index tile_width = max<Index>(panel<T>, tile_vectors(tile_rows) * simd::lanes<T>);

  // Some terms of the columns from `first` to `end`.
  struct Part {
    Index term, depth, first, end;
    View<T> c;
    Update update;
  };

  // It follows from the whole product, so that rounding does not depend on the threads.
  static Index depth_of(const Contraction<T, W>& p) {
    Index most = p.n <= panel<T> ? room / panel<T> : min(block_depth, room / tile_width);
    if (p.b.packed && p.m <= tile_rows) most = 4 * block_depth;
    // Under few rows, the time goes into reading b, which is fastest in long runs.
    if (!p.b.packed && p.b.columns.step == 1 && p.m <= 8 * tile_rows && p.n > 64) most = 64;
    if (!p.a.terms.is_single()) most = min(most, (most_runs - 2) * p.a.terms.inner().count);
    return p.k <= most ? p.k : pieces(p.k, pieces(p.k, most));
  }

  void multiply(const LeftBlock<T>& a, Part part) const {
    // Narrow numbers are widened in registers, unless many strips would each do so.
    if (detail::is_same<T, W> || p_.m <= 2 * tile_rows) {
      if (p_.b.packed) return from_packed(a, part);
      if (is_read_in_place(part)) part.first = in_place(a, part);
    }
    if (part.first < part.end) from_copies(a, part);
  }

  template <class Stored>
  void run(const LeftBlock<T>& a, const Stored* b, Index b_step, Index panel_step, const Part& part, Index column,
           Index columns, Prefetcher next) const {
    const bool finishes = p_.finish && part.term + part.depth == p_.k;
    const Finish<T> finish = finishes ? p_.finish->from(column) : Finish<T>();
    multiply_rows<T, Stored>({a.data, a.row_offsets, a.runs, a.runs + a.run_count, a.step, b, b_step, panel_step,
                              part.c.from(0, column), columns, part.update, next, finishes ? &finish : nullptr},
                             a.rows);
  }

  const W* packed_at(Index term, Index column) const { return p_.b.packed + column * p_.k + term * panel<T>; }

  void from_packed(const LeftBlock<T>& a, const Part& part) const {
    // A lone strip reads several panels at once, and the processor foresees that well enough.
    const bool is_lone = a.rows <= tile_rows;
    const Index width = is_lone ? part.end - part.first : max(tile_width, width_ / 2 / tile_width * tile_width);
    for (Index j = part.first; j < part.end; j += width) {
      const Prefetcher next = is_lone ? Prefetcher() : after(part, j, width);
      run(a, packed_at(part.term, j), panel<T>, p_.k * panel<T>, part, j, min(width, part.end - j), next);
    }
  }

  // Whether b is read where it lies: by few strips, or because the first-level cache holds it as it is.
  bool is_read_in_place(const Part& part) const {
    const Index step = p_.b.terms.inner().step;
    const bool has_rows = p_.b.terms.is_single() && p_.b.columns.step == 1 && step > 0;
    return has_rows && (p_.n % simd::lanes<T> == 0 || p_.n > 256) &&
           (p_.m <= 4 * tile_rows || part.depth * step <= room);
  }

  // Gives the first of the columns that are left, which do not fill a vector.
  Index in_place(const LeftBlock<T>& a, const Part& part) const {
    const Index step = p_.b.terms.inner().step, end = part.end - (part.end - part.first) % simd::lanes<T>;
    for (Index j = part.first; j < end; j += width_) {
      run(a, p_.b.data + part.term * step + j, step, panel<T>, part, j, min(width_, end - j), after(part, j, width_));
    }
    return end;
  }

  JT_NOINLINE void from_copies(const LeftBlock<T>& a, const Part& part) const {
    alignas(64) T panels[room];
    for (Index j = part.first; j < part.end; j += width_) {
      const Index columns = min(width_, part.end - j);
      for (Index w = 0; p_.b.packed && w < columns; w += panel<T>) {
        copy_row(packed_at(part.term, j + w), panels + w * part.depth, part.depth * panel<T>);
      }
      if (!p_.b.packed) copy_panels<panel<T>>(p_.b, part.term, part.depth, j, columns, panels);
      run<T>(a, panels, panel<T>, part.depth * panel<T>, part, j, columns, after(part, j, width_));
    }
  }

  // Over the block of b that comes after the one at this column.
  JT_NOINLINE Prefetcher after(const Part& part, Index column, Index width) const {
    const bool is_last = column + width >= part.end;
    const Index l = is_last ? part.term + part.depth : part.term, j = is_last ? part.first : column + width;
    if (l == p_.k) return {};
    const Index depth = min(depth_, p_.k - l), columns = min(width, part.end - j);
    if (p_.b.packed) return prefetcher(packed_at(l, j), pieces(columns, panel<T>), depth * panel<T>, p_.k * panel<T>);
    if (!p_.b.terms.is_single()) return {};
    const View<const W> b = {p_.b.data, p_.b.terms.inner().step, p_.b.columns.step};
    return b.column_step == 1 ? prefetcher(&b.at(l, j), depth, columns, b.row_step)
                              : prefetcher(&b.at(l, j), columns, depth, b.column_step);
  }

  const Contraction<T, W>& p_;
  const Index depth_, width_;
};

template <class T>
inline constexpr bool has_microkernel = simd::vector_bytes > 0 && detail::is_float<T>;

// On this thread. `scratch` is null, or has room for `block_rows` by `block_depth` numbers.
template <class T, class W>
JT_NOINLINE void multiply_block(const Contraction<T, W>& p, Block block, [[maybe_unused]] void* scratch = nullptr) {
  if constexpr (has_microkernel<T>) {
    if (p.k > 0) return Blocks<T, W>(p).multiply(block, scratch);
    for (Index i = 0; i < block.rows * block.columns; ++i) {
      p.c.at(block.row + i / block.columns, block.column + i % block.columns) = 0;
    }
  } else {
    by_loops(p, block);
  }
  if constexpr (detail::is_float<T>) {
    if (p.finish) {
      p.finish->from(block.column).apply(block.rows, block.columns, &p.c.at(block.row, block.column), p.c.row_step);
    }
  }
}

template <class T, class W>
JT_NOINLINE void contract(const Contraction<T, W>& p, void* scratch) {
  if (p.m == 0 || p.n == 0) return;
  const Block least = {0, p.b.packed ? 8 * tile_rows : block_rows, 0,
                       scratch || (!p.b.packed && p.m <= 8 * tile_rows) ? p.n : 64};
  const Scratch own = {scratch, scratch ? block_rows * block_depth * Index(sizeof(T)) : 0};
  share(p.m, p.n, p.k, least, own,
        [&](Block block, void* memory) { multiply_block(p, block, scratch ? memory : nullptr); });
}

}  // namespace gemm

// As `convolve`. `packed` is null, or has from `offset` on what `pack` made of the kernel.
template <class T, class W, int Pixels, int Window, int Taps>
inline void convolve_packed(const Axis (&pixels)[Pixels], const Axis (&window)[Window], const T* x,
                            const Axis (&taps)[Taps], Axis features, const W* kernel, const detail::Same<W>* packed,
                            Index offset, T* y, Index y_step, detail::Same<Finish<T>> finish = {},
                            void* scratch = nullptr) {
  const gemm::Left<T> a = {x, pixels, window};
  const gemm::Right<W> b = {kernel, taps, features, packed ? packed + offset : nullptr};
  gemm::contract<T, W>({a.rows.size(), features.count, a.terms.size(), a, b, {y, y_step, 1}, gemm::Update::set,
                        finish.does_anything() ? &finish : nullptr}, scratch);
}

// y[pixel, feature] is the sum of x[pixel + window] * kernel[taps, feature]. The axes say where each index leads, so
// any layout, stride and dilation is read where it lies. The pixels of y lie `y_step` apart. `scratch` is as for
// `matmul`, and helps where the terms of a window are not neighbours.
template <class T, class W, int Pixels, int Window, int Taps>
inline void convolve(const Axis (&pixels)[Pixels], const Axis (&window)[Window], const T* x, const Axis (&taps)[Taps],
                     Axis features, const W* kernel, T* y, Index y_step, detail::Same<Finish<T>> finish = {},
                     void* scratch = nullptr) {
  convolve_packed(pixels, window, x, taps, features, kernel, nullptr, 0, y, y_step, finish, scratch);
}

}  // namespace jt

#endif  // JAXTRANS_CONTRACTION_H
