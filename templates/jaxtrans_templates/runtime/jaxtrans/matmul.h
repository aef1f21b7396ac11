// Products of row-major matrices of float, double or Complex. With float, the right one may be of narrower numbers.
#ifndef JAXTRANS_MATMUL_H
#define JAXTRANS_MATMUL_H

#include "jaxtrans/blas.h"
#include "jaxtrans/contraction.h"
#include "jaxtrans/thin_products.h"

namespace jt {
namespace gemm {

// With a side this short, copying the large factor takes about as long as multiplying it.
inline constexpr Index thin_side = 48;
// In multiplications.
inline constexpr double work_for_blas = 512;

template <class T, class W>
inline void share(const Product<T, W>& p, void (*multiply)(const Product<T, W>&)) {
  share(p.m, p.n, p.k, {0, p.m, 0, p.n}, {}, [&](Block block, void*) { multiply(p.part(block)); });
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

// False unless there is a BLAS, and the product is large enough for it.
template <class T>
inline bool tries_blas(const Product<T>& p) {
  if (p.work() <= work_for_blas || !blas::takes<T>(blas::gemm, p.m, p.n, p.k, p.a.row_step, p.a.column_step,
                                                   p.b.row_step, p.b.column_step, p.c.row_step)) {
    return false;
  }
  // A BLAS whose threads cannot be turned off gets the whole product.
  if (!blas::SingleThreaded::is_possible() || !threads::are_built_in) return by_blas(p), true;
  const blas::SingleThreaded guard;
  return share(p, by_blas<T>), true;
}

// False unless a has few rows, and b lies as one of the thin products needs it.
template <class T, class W>
inline bool tries_thin(const Product<T, W>& p) {
  constexpr Index lanes = simd::lanes<T>;
  const bool has_columns = p.a.column_step == 1 && p.b.row_step == 1;
  if (has_columns && ((p.m <= 4 && p.k >= 2 * lanes) || (p.m <= 12 && p.k >= 32 * lanes))) {
    return share(p, dots<T, W>), true;
  }
  const bool has_rows = p.b.column_step == 1 && p.n >= lanes && p.k >= 4;
  if (has_rows && p.m <= most_summed_rows) return row_sums(p), true;
  return false;
}

// False unless the product is so small that planning it would take as long.
template <class T>
JT_INLINE bool tries_small(const Product<T>& p) {
  constexpr Index most = 32;
  if (p.m > most || p.k > 2 * most || p.b.row_step > 2 * most || p.b.column_step != 1 || p.n % simd::lanes<T>) {
    return false;
  }
  Index offsets[most];
  for (Index i = 0; i < p.m; ++i) offsets[i] = i * p.a.row_step;
  const Run run = {0, p.k};
  multiply_rows<T, T>(
      {p.a.data, offsets, &run, &run + 1, p.a.column_step, p.b.data, p.b.row_step, panel<T>, p.c, p.n, Update::set, {}},
      p.m);
  return true;
}

template <class T, class W>
JT_NOINLINE void multiply(const Product<T, W>& p, void* scratch) {
  if (p.work() == 0) return contract(p.as_contraction(), nullptr);
  if constexpr (!has_microkernel<T>) {
    if constexpr (detail::is_same<T, W>) {
      if (tries_blas(p)) return;
    }
  } else if constexpr (detail::is_same<T, W>) {
    const Product<T> wide = p.m <= p.n ? p : p.transposed();
    if (tries_small(p) || tries_thin(wide)) return;
    if (wide.m <= thin_side && wide.m < p.k && wide.n > thin_side && wide.n * p.k > panels_bytes) {
      // The large factor is read in the order in which it is stored, and is never transposed.
      return contract((wide.b.column_step == 1 ? wide : wide.transposed()).as_contraction(), nullptr);
    }
  } else if (tries_thin(p)) {
    return;
  }
  contract(p.as_contraction(), p.a.column_step == 1 ? nullptr : scratch);
}

template <class T>
JT_INLINE View<const T> factor(const T* data, Index step, bool is_transposed) {
  return is_transposed ? View<const T>{data, 1, step} : View<const T>{data, step, 1};
}

}  // namespace gemm

// c[m, n] = op(a) op(b). a is stored as [m, k], or as [k, m] if `transpose_a`; b as [k, n], or as [n, k] if
// `transpose_b`. lda, ldb and ldc are the distances between stored rows, at least a row's length. c overlaps neither.
// It takes under 48 KB of each thread's stack (under 1 KB on a processor without vectors), and starts threads when
// that pays, unless it is called from a parallel loop. A large transposed a is faster with `scratch` for 192 by 256
// numbers.
template <class T, class W>
inline void matmul(Index m, Index n, Index k, const T* a, Index lda, bool transpose_a, const W* b, Index ldb,
                   bool transpose_b, T* c, Index ldc, void* scratch = nullptr) {
  gemm::multiply<T, W>({m, n, k, gemm::factor(a, lda, transpose_a), gemm::factor(b, ldb, transpose_b), {c, ldc, 1}},
                       scratch);
}

// The same for real numbers. `packed` is null, or is what `pack` made of op(b), and then b is not read.
template <class T, class W>
inline void matmul_packed(Index m, Index n, Index k, const T* a, Index lda, bool transpose_a, const W* b, Index ldb,
                          bool transpose_b, const detail::Same<W>* packed, T* c, Index ldc,
                          detail::Same<Finish<T>> finish = {}, void* scratch = nullptr) {
  const gemm::Product<T, W> p = {m,          n, k, gemm::factor(a, lda, transpose_a), gemm::factor(b, ldb, transpose_b),
                                 {c, ldc, 1}};
  if (!packed) return gemm::multiply(p, scratch), finish.apply(m, n, c, ldc);
  gemm::Contraction<T, W> contraction = p.as_contraction();
  contraction.b.packed = packed, contraction.finish = finish.does_anything() ? &finish : nullptr;
  gemm::contract(contraction, scratch);
}

}  // namespace jt

#endif  // JAXTRANS_MATMUL_H
