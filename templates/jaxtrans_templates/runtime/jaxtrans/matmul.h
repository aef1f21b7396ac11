// Products of row-major matrices of float, double or Complex.
#ifndef JAXTRANS_MATMUL_H
#define JAXTRANS_MATMUL_H

#include "jaxtrans/blas.h"
#include "jaxtrans/config.h"
#include "jaxtrans/threads.h"

#if defined(__AVX512F__)
#define JT_MATMUL_VECTOR_BYTES 64
#elif defined(__AVX__)
#define JT_MATMUL_VECTOR_BYTES 32
#elif defined(__SSE2__) || defined(__aarch64__)
#define JT_MATMUL_VECTOR_BYTES 16
#else
#define JT_MATMUL_VECTOR_BYTES 0
#endif

#define JT_UNROLL JT_PRAGMA(GCC unroll 16)

namespace jt {
namespace gemm {

inline constexpr int vector_bytes = JT_MATMUL_VECTOR_BYTES;
// A tile's sums, two vectors a row, fill most of the registers: 16 on x86 before AVX-512, else 32.
inline constexpr int tile_rows = vector_bytes == 64 ? 8 : 6;
inline constexpr Index pack_bytes = 32768;
inline constexpr Index line_bytes = 64;
// With a side this short, BLAS spends about as long on copying its operands as on multiplying them.
inline constexpr Index thin_side = 48;
// With wide vectors, the kernels here keep up with BLAS for longer, and beat it on power-of-two row lengths.
inline constexpr Index side_for_blas = vector_bytes >= 32 ? 128 : thin_side;
// In multiplications.
inline constexpr double work_for_blas = 64 * 64 * 64, work_for_complex_blas = 512, work_per_thread = 1 << 17;

JT_INLINE Index least(Index a, Index b) { return a < b ? a : b; }
JT_INLINE Index pieces(Index size, Index piece) { return (size + piece - 1) / piece; }

// One of the two steps is 1.
template <class T>
struct View {
  T* data;
  Index row_step, column_step;

  T& at(Index row, Index column) const { return data[row * row_step + column * column_step]; }
  View from(Index row, Index column) const { return {&at(row, column), row_step, column_step}; }
  View transposed() const { return {data, column_step, row_step}; }
};

// c[m, n] = a[m, k] b[k, n]
template <class T>
struct Product {
  Index m, n, k;
  View<const T> a, b;
  View<T> c;

  double work() const { return static_cast<double>(m) * static_cast<double>(n) * static_cast<double>(k); }
  Product transposed() const { return {n, m, k, b.transposed(), a.transposed(), c.transposed()}; }

  // The part that makes at most `rows` by `columns` of c.
  Product part(Index row, Index rows, Index column, Index columns) const {
    const Index height = least(rows, m - row), width = least(columns, n - column);
    return {height, width, k, a.from(row, 0), b.from(0, column), c.from(row, column)};
  }
};

// Gives each thread one block of c, with the blocks as square as their number allows.
template <class T>
inline void share(const Product<T>& p, void (*multiply)(const Product<T>&)) {
  constexpr Index unit = 16;
  const double useful = p.work() * (least(p.m, p.n) < 8 ? 4 : 1) / work_per_thread;
  if (useful < 2 || !threads::are_free()) return multiply(p);
  const Index threads = useful < thread_count() ? static_cast<Index>(useful) : thread_count();
  Index down = 1;
  const auto perimeter = [&](Index count) { return pieces(p.m, count) + pieces(p.n, threads / count); };
  for (Index count = 2; count <= threads; ++count) {
    if (threads % count == 0 && perimeter(count) <= perimeter(down)) down = count;
  }
  const Index rows = pieces(p.m, down * unit) * unit, columns = pieces(p.n, threads / down * unit) * unit;
  const Index across = pieces(p.n, columns), blocks = pieces(p.m, rows) * across;
  parallel_for({0, blocks}, [&](Index i) { multiply(p.part(i / across * rows, rows, i % across * columns, columns)); });
}

// BLAS is column-major, so it is asked for the transposed product.
template <class T>
inline void by_blas(const Product<T>& p) {
  const RealOf<T> one[2] = {1, 0}, zero[2] = {0, 0};
  const bool plain_a = p.a.column_step == 1 && p.a.row_step >= p.k;
  const bool plain_b = p.b.column_step == 1 && p.b.row_step >= p.n;
  blas::call<T>(blas::gemm, plain_b ? 'N' : 'T', plain_a ? 'N' : 'T', p.n, p.m, p.k, one, p.b.data,
                plain_b ? p.b.row_step : p.b.column_step, p.a.data, plain_a ? p.a.row_step : p.a.column_step, zero,
                p.c.data, p.c.row_step);
}

// For complex numbers, and for processors without vectors. Sums are made in blocks, which keeps long ones accurate.
template <class T>
inline void by_loops(const Product<T>& p) {
  constexpr Index width = 4, depth = 256;
  for (Index i = 0; i < p.m; ++i) {
    for (Index j = 0; j < p.n; j += width) {
      const Index columns = least(width, p.n - j);
      for (Index start = 0; start < p.k; start += depth) {
        T sums[width] = {};
        for (Index l = start; l < least(start + depth, p.k); ++l) {
          for (Index w = 0; w < columns; ++w) sums[w] = sums[w] + p.a.at(i, l) * p.b.at(l, j + w);
        }
        for (Index w = 0; w < columns; ++w) p.c.at(i, j + w) = start ? p.c.at(i, j + w) + sums[w] : sums[w];
      }
    }
  }
}

template <class T>
struct Kernels {
  typedef T Vector __attribute__((vector_size(vector_bytes ? vector_bytes : 16)));
  static constexpr Index lanes = sizeof(Vector) / sizeof(T), panel = 2 * lanes;
  static constexpr Index pack_size = pack_bytes / sizeof(T), line = line_bytes / sizeof(T), band = 8;

  static JT_INLINE Vector load(const T* from) {
    Vector vector;
    __builtin_memcpy(&vector, from, sizeof vector);
    return vector;
  }

  static JT_INLINE void store(T* to, Vector vector) { __builtin_memcpy(to, &vector, sizeof vector); }

  // Walks over a block that is needed next, and asks the cache for one line a step.
  struct Prefetcher {
    const T* run = nullptr;
    Index runs = 0, length = 0, step = 0, position = 0;

    Prefetcher() = default;
    Prefetcher(View<const T> block, Index rows, Index columns) : run(block.data) {
      const bool by_rows = block.column_step == 1;
      runs = by_rows ? rows : columns;
      length = by_rows ? columns : rows;
      step = by_rows ? block.row_step : block.column_step;
    }

    JT_INLINE void advance() {
      if (runs == 0) return;
      __builtin_prefetch(run + position, 0, 2);
      if ((position += line) < length) return;
      position = 0;
      if (--runs) run += step;
    }
  };

  // Sets, or adds to, a part of c of at most `Rows` rows and `Width` vectors. The rows of b are whole vectors.
  template <int Rows, int Width>
  static JT_NOINLINE void tile(const Product<T>& p, bool adds, Prefetcher& next) {
    const T* a[Rows];
    Vector sums[Rows][Width];
    JT_UNROLL
    for (int i = 0; i < Rows; ++i) {
      a[i] = &p.a.at(least(i, p.m - 1), 0);
      JT_UNROLL
      for (int w = 0; w < Width; ++w) sums[i][w] = Vector{};
    }
    const T* b = p.b.data;
    const Index step = p.a.column_step, b_step = p.b.row_step;
    for (Index l = 0, row = 0, left = p.k; left > 0; left -= 4) {
      next.advance();
      const Index end = row + least(left, 4) * b_step;
      do {
        JT_UNROLL
        for (int i = 0; i < Rows; ++i) {
          JT_UNROLL
          for (int w = 0; w < Width; ++w) sums[i][w] += a[i][l] * load(b + row + w * lanes);
        }
        l += step;
      } while ((row += b_step) != end);
    }
    const View<T> c = p.c;
    const Index rows = p.m, columns = p.n;
    const bool is_whole = columns == Width * lanes && c.column_step == 1;
    T spilled[Rows][Width * lanes];
    JT_UNROLL
    for (int i = 0; i < Rows; ++i) {
      if (i >= rows) break;
      T* const row = is_whole ? &c.at(i, 0) : spilled[i];
      JT_UNROLL
      for (int w = 0; w < Width; ++w) {
        store(row + w * lanes, adds && is_whole ? load(row + w * lanes) + sums[i][w] : sums[i][w]);
      }
    }
    if (!is_whole) scatter(spilled[0], Width * lanes, p, adds);
  }

  static JT_NOINLINE void scatter(const T* sums, Index width, const Product<T>& p, bool adds) {
    const View<T> c = p.c;
    for (Index j = 0; j < p.n; ++j) {
      for (Index i = 0; i < least(p.m, tile_rows); ++i) c.at(i, j) = (adds ? c.at(i, j) : 0) + sums[i * width + j];
    }
  }

  static JT_INLINE Index packed_width(Index columns) { return columns > lanes ? panel : lanes; }

  // Copies b into panels of two vectors' width, one after the other. The last is padded with zeros.
  static JT_NOINLINE void pack(View<const T> b, Index depth, Index columns, T* JT_RESTRICT to) {
    const Index copied = b.column_step == 1 ? columns / panel * panel : 0;
    for (Index l = 0; l < depth; ++l) {
      for (Index j = 0; j < copied; j += panel) {
        __builtin_memcpy(to + j * depth + l * panel, &b.at(l, j), panel * sizeof(T));
      }
    }
    for (Index j = copied; j < columns; j += panel) {
      const Index used = least(panel, columns - j), width = packed_width(used);
      T* const start = to + j * depth;
      if (used < width) __builtin_memset(start, 0, static_cast<size_t>(depth * width) * sizeof(T));
      for (Index first = 0; first < depth; first += line) {
        const Index end = least(first + line, depth);
        for (Index w = 0; w < used; ++w) {
          for (Index l = first; l < end; ++l) start[l * width + w] = b.at(l, j + w);
        }
      }
    }
  }

  static JT_INLINE void negate(Index count, T* x) {
    for (Index i = 0; i < count; i += lanes) store(x + i, -load(x + i));
  }

  // Only b is copied, a block at a time; a is read where it lies.
  static JT_NOINLINE void packed_block(const Product<T>& p, bool subtracts) {
    alignas(64) T packed[pack_size];
    // Under few rows of a, the time goes into reading b, which is fastest in long runs.
    const bool streams_b = p.m <= thin_side && p.n > thin_side && p.b.column_step == 1;
    const Index most = streams_b ? 64 : p.n <= panel ? pack_size / packed_width(p.n) : pack_size / (2 * panel);
    const Index depth = pieces(p.k, pieces(p.k, most));
    const Index stride = p.n <= panel ? p.n : pack_size / depth / panel * panel;
    for (Index l = 0; l < p.k; l += depth) {
      const Index k = least(depth, p.k - l);
      for (Index j = 0; j < p.n; j += stride) {
        const Index n = least(stride, p.n - j);
        pack(p.b.from(l, j), k, n, packed);
        if (subtracts) negate(k * pieces(n, lanes) * lanes, packed);
        const Index next_j = j + n < p.n ? j + n : 0, next_l = next_j ? l : l + k;
        Prefetcher next;
        if (next_l < p.k) next = {p.b.from(next_l, next_j), least(depth, p.k - next_l), least(stride, p.n - next_j)};
        for (Index i = 0; i < p.m; i += tile_rows) {
          const Index m = least(tile_rows, p.m - i), below = least(tile_rows, p.m - i - m);
          if (p.n <= thin_side && below) next = {p.a.from(i + m, l), below, k};
          for (Index w = 0; w < n; w += panel) {
            const View<const T> b = {packed + w * k, packed_width(n - w), 1};
            const Product<T> part = {m, least(panel, n - w), k, p.a.from(i, l), b, p.c.from(i, j + w)};
            if (part.n > lanes) {
              (m > 4 ? tile<tile_rows, 2> : tile<4, 2>)(part, subtracts || l > 0, next);
            } else {
              tile<tile_rows, 1>(part, subtracts || l > 0, next);
            }
          }
        }
      }
    }
  }

  // For a small b with rows of whole vectors, which the first-level cache holds as it is.
  static void unpacked(const Product<T>& p) {
    Prefetcher none;
    for (Index i = 0, m; i < p.m; i += m) {
      m = p.m - i == 7 || p.m - i == 8 ? (tile_rows < 8 ? 4 : p.m - i) : least(tile_rows, p.m - i);
      for (Index j = 0; j < p.n; j += panel) {
        const Product<T> part = p.part(i, m, j, panel);
        (part.n <= lanes ? tile<tile_rows, 1> : m > 4 ? tile<tile_rows, 2> : tile<4, 2>)(part, false, none);
      }
    }
  }

  // Sets c to the product, or subtracts the product from it. The blocks are sized so that the second-level cache keeps
  // what is used again.
  static void update(const Product<T>& p, bool subtracts) {
    const Index rows = p.n <= thin_side || p.k <= thin_side ? p.m : 240, columns = 1024;
    for (Index j = 0; j < p.n; j += columns) {
      for (Index i = 0; i < p.m; i += rows) packed_block(p.part(i, rows, j, columns), subtracts);
    }
  }

  static void packed(const Product<T>& p) { update(p, false); }

  // For a few columns of b, when the rows of a and the columns of b are contiguous: four dot products at a time.
  static JT_NOINLINE void dots(const Product<T>& p) {
    constexpr int rows = 4;
    constexpr Index depth = 256 * lanes;
    for (Index i = 0; i < p.m; i += rows) {
      for (Index start = 0; start < p.k; start += depth) {
        const Index end = least(start + depth, p.k), whole = end / lanes * lanes;
        const T* a[rows];
        for (int r = 0; r < rows; ++r) a[r] = &p.a.at(least(i + r, p.m - 1), 0);
        for (Index j = 0; j < p.n; ++j) {
          const T* const b = &p.b.at(0, j);
          Vector sums[rows] = {};
          for (Index l = start; l < whole; l += lanes) {
            JT_UNROLL
            for (int r = 0; r < rows; ++r) sums[r] += load(a[r] + l) * load(b + l);
          }
          T parts[rows][lanes];
          JT_UNROLL
          for (int r = 0; r < rows; ++r) store(parts[r], sums[r]);
          for (Index r = 0; r < least(rows, p.m - i); ++r) {
            T sum = 0;
            for (Index l = whole; l < end; ++l) sum += a[r][l] * b[l];
            for (Index w = 0; w < lanes / 2; ++w) sum += parts[r][w] + parts[r][w + lanes / 2];
            p.c.at(i + r, j) = start ? p.c.at(i + r, j) + sum : sum;
          }
        }
      }
    }
  }

  // Adds `Rows` rows of a times a band of b to the sums, two vectors at a time, and asks the cache for the next band.
  template <int Rows>
  static JT_NOINLINE void add_band(const T (*a)[band], const T* b, Index step, Index n, T* sums, Index width,
                                   Index ahead) {
    for (Index j = 0; j < n; j += panel) {
      Vector parts[Rows][2];
      JT_UNROLL
      for (int i = 0; i < 2 * Rows; ++i) parts[i / 2][i % 2] = load(sums + i / 2 * width + j + i % 2 * lanes);
      JT_PRAGMA(GCC unroll 2)
      for (int l = 0; l < band; ++l) {
        const T* const row = b + l * step + j;
        for (Index w = 0; w < panel; w += line) __builtin_prefetch(row + w + ahead, 0, 2);
        const Vector left = load(row), right = load(row + lanes);
        JT_UNROLL
        for (int i = 0; i < Rows; ++i) {
          parts[i][0] += a[i][l] * left;
          parts[i][1] += a[i][l] * right;
        }
      }
      JT_UNROLL
      for (int i = 0; i < 2 * Rows; ++i) store(sums + i / 2 * width + j + i % 2 * lanes, parts[i / 2][i % 2]);
    }
  }

  // For a few rows of a, when the rows of b are contiguous. b is read once, where it lies, in long runs.
  static JT_NOINLINE void row_sums(const Product<T>& p) {
    constexpr Index depth = 256;
    alignas(64) T sums[pack_size];
    const Index step = p.b.row_step, most = pack_size / p.m / panel * panel;
    const Index width = pieces(p.n, pieces(p.n, most) * panel) * panel;
    for (Index j = 0; j < p.n; j += width) {
      const Index n = least(width, p.n - j), whole = n / panel * panel;
      for (Index start = 0; start < p.k; start += depth) {
        const Index end = least(start + depth, p.k);
        __builtin_memset(sums, 0, static_cast<size_t>(p.m * width) * sizeof(T));
        for (Index l = start; l < end; l += band) {
          const Index count = least(band, end - l), done = count == band ? whole : 0;
          const T* const b = &p.b.at(l, j);
          for (Index i = 0, rows; i < p.m; i += rows) {
            rows = p.m - i >= 4 ? 4 : least(2, p.m - i);
            T a[4][band];
            for (Index r = 0; r < rows; ++r) {
              for (Index q = 0; q < count; ++q) a[r][q] = p.a.at(i + r, l + q);
            }
            const auto add = rows == 4 ? add_band<4> : rows == 2 ? add_band<2> : add_band<1>;
            add(a, b, step, done, sums + i * width, width, l + 2 * band <= p.k ? band * step : 0);
            for (Index r = 0; r < rows && done < n; ++r) {
              for (Index q = 0; q < count; ++q) {
                for (Index w = done; w < n; ++w) sums[(i + r) * width + w] += a[r][q] * b[q * step + w];
              }
            }
          }
        }
        for (Index i = 0; i < p.m; ++i) {
          const T* const row = sums + i * width;
          for (Index w = 0; w < n; ++w) p.c.at(i, j + w) = start ? p.c.at(i, j + w) + row[w] : row[w];
        }
      }
    }
  }

  static void multiply(const Product<T>& p) {
    const Product<T> wide = p.m <= p.n ? p : p.transposed();
    const bool has_rows = wide.b.column_step == 1 && wide.n > 1;
    const bool streams = wide.n >= 8 * panel && wide.n * p.k > 16 * pack_size;
    if (wide.m <= 4 && wide.a.column_step == 1 && wide.b.row_step == 1 && p.k >= 2 * lanes) {
      share(wide.transposed(), dots);
    } else if (has_rows && p.k >= 4 && wide.n >= lanes && (wide.m < 4 || (wide.m <= 12 && streams))) {
      share(wide, row_sums);
    } else if (p.b.column_step == 1 && p.n % lanes == 0 && p.k <= 256 && p.k * p.b.row_step <= pack_size &&
               p.b.row_step >= p.n) {
      share(p, unpacked);
    } else if (wide.m <= thin_side && wide.m < p.k && wide.n > thin_side) {
      // The large operand is read in the order in which it is stored, and is never transposed.
      share(has_rows ? wide : wide.transposed(), packed);
    } else {
      share(p, packed);
    }
  }
};

template <class T>
JT_NOINLINE void multiply(const Product<T>& p) {
  constexpr bool has_kernels = vector_bytes > 0 && !Element<T>::is_complex;
  if (p.m == 0 || p.n == 0) return;
  if (p.k == 0) {
    for (Index i = 0; i < p.m * p.n; ++i) p.c.at(i / p.n, i % p.n) = T{};
    return;
  }
  const bool is_large = has_kernels ? least(least(p.m, p.n), p.k) > side_for_blas && p.work() > work_for_blas
                                    : p.work() > work_for_complex_blas;
  if (is_large && blas::takes<T>(blas::gemm, p.m, p.n, p.k, p.a.row_step, p.a.column_step, p.b.row_step,
                                 p.b.column_step, p.c.row_step)) {
    // A BLAS whose threads cannot be turned off gets the whole product instead.
    if (!blas::SingleThreaded::is_possible() || !threads::are_built_in) return by_blas(p);
    const blas::SingleThreaded guard;
    share(p, by_blas<T>);
  } else if constexpr (has_kernels) {
    Kernels<T>::multiply(p);
  } else {
    share(p, by_loops<T>);
  }
}

}  // namespace gemm

// c[m, n] = op(a) op(b). a is stored as [m, k], or as [k, m] if `transpose_a`; b as [k, n], or as [n, k] if
// `transpose_b`. lda, ldb and ldc are the distances between stored rows, at least a row's length. c overlaps neither.
// It needs no scratch, and under 36 KB of each thread's stack (under 1 KB on a processor without vectors).
// It starts threads when that pays, unless it is called from a parallel loop.
template <class T>
inline void matmul(Index m, Index n, Index k, const T* a, Index lda, bool transpose_a, const T* b, Index ldb,
                   bool transpose_b, T* c, Index ldc) {
  const gemm::View<const T> stored_a = {a, lda, 1}, stored_b = {b, ldb, 1};
  gemm::multiply<T>({m, n, k, transpose_a ? stored_a.transposed() : stored_a,
                     transpose_b ? stored_b.transposed() : stored_b, {c, ldc, 1}});
}

}  // namespace jt

#undef JT_MATMUL_VECTOR_BYTES
#undef JT_UNROLL

#endif  // JAXTRANS_MATMUL_H
