// Compiler attributes, OpenMP hints and basic types. The hints vanish in a build without OpenMP.
#ifndef JAXTRANS_CONFIG_H
#define JAXTRANS_CONFIG_H

#include <stddef.h>
#include <stdint.h>

#ifdef _OPENMP
#include <omp.h>
#endif

// A call that stays a call keeps its loop from being vectorized, so inlining is forced.
#define JT_INLINE inline __attribute__((always_inline))
#define JT_NOINLINE __attribute__((noinline))
#define JT_RESTRICT __restrict__
#define JT_PRAGMA(...) _Pragma(#__VA_ARGS__)

// Clang accepts `omp simd` silently in every mode, which serves -fopenmp-simd, where _OPENMP is not defined.
#if defined(_OPENMP) || defined(__clang__)
#define JT_SIMD JT_PRAGMA(omp simd)
#define JT_SIMD_WITH(...) JT_PRAGMA(omp simd __VA_ARGS__)
#else
#define JT_SIMD JT_PRAGMA(GCC ivdep)
#define JT_SIMD_WITH(...)
#endif

// For a loop on structs, which g++ keeps in memory under `omp simd`.
#ifdef __clang__
#define JT_INDEPENDENT JT_SIMD
#else
#define JT_INDEPENDENT JT_PRAGMA(GCC ivdep)
#endif

#ifdef _OPENMP
#define JT_PARALLEL_FOR JT_PRAGMA(omp parallel for schedule(static))
#define JT_PARALLEL_FOR_IF(...) JT_PRAGMA(omp parallel for schedule(static) if (__VA_ARGS__))
#define JT_PARALLEL_SIMD JT_PRAGMA(omp parallel for simd schedule(static))
#define JT_SHARED_SIMD JT_PRAGMA(omp for simd schedule(static) nowait)
#define JT_PARALLEL_SIMD_IF(...) JT_PRAGMA(omp parallel for simd schedule(static) if (parallel : __VA_ARGS__))
#else
#define JT_PARALLEL_FOR
#define JT_PARALLEL_FOR_IF(...)
#define JT_PARALLEL_SIMD JT_SIMD
#define JT_SHARED_SIMD JT_SIMD
#define JT_PARALLEL_SIMD_IF(...) JT_SIMD
#endif

#ifdef __clang__
// JT_SIMD is a hint: a loop that stays scalar is still right.
#pragma clang diagnostic ignored "-Wpass-failed"
// SIMD loops join conditions with & and |, which make no branches.
#if __has_warning("-Wbitwise-instead-of-logical")
#pragma clang diagnostic ignored "-Wbitwise-instead-of-logical"
#endif
#endif

namespace jt {

using Index = ptrdiff_t;

template <class T>
inline constexpr T inf = static_cast<T>(__builtin_inff());

template <class T>
inline constexpr T nan = static_cast<T>(__builtin_nanf(""));

// The most threads that a parallel loop started here can have.
inline int thread_count() {
#ifdef _OPENMP
  return omp_get_max_threads();
#else
  return 1;
#endif
}

// This thread's number within the innermost parallel loop.
inline int thread_index() {
#ifdef _OPENMP
  return omp_get_thread_num();
#else
  return 0;
#endif
}

}  // namespace jt

#endif  // JAXTRANS_CONFIG_H
