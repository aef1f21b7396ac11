// What the compiler must do, its attributes and SIMD hints, basic types, and the state of a thread.
#ifndef JAXTRANS_CONFIG_H
#define JAXTRANS_CONFIG_H

#include <stddef.h>
#include <stdint.h>

// The math functions, and every test for NaN or inf, need each operation to round as it is written.
#if defined(__FAST_MATH__) || __FINITE_MATH_ONLY__ || defined(__ASSOCIATIVE_MATH__) || defined(__RECIPROCAL_MATH__) || \
    defined(__NO_SIGNED_ZEROS__)
#error "-ffast-math, -Ofast and their parts change this code's results: add -fno-fast-math after them"
#endif
#if __FLT_EVAL_METHOD__ == 2 || __FLT_EVAL_METHOD__ < 0
#error "x87 arithmetic changes this code's results: compile with -msse2 -mfpmath=sse"
#endif
static_assert(sizeof(1.0) == 8, "-fsingle-precision-constant changes this code's results");
// Clang has no macros for the parts of -ffast-math, but it can switch them off.
#if __clang_major__ >= 11
#pragma clang diagnostic push
#pragma clang diagnostic ignored "-Wignored-pragmas"
#pragma float_control(precise, on)
#pragma clang fp reassociate(off)
#pragma clang diagnostic pop
#endif

// A call that stays a call keeps its loop from being vectorized, so inlining is forced.
#define JT_INLINE inline __attribute__((always_inline))
#define JT_INLINED __attribute__((always_inline))  // For a lambda.
#define JT_NOINLINE __attribute__((noinline))
#define JT_RESTRICT __restrict__
#define JT_PRAGMA(...) _Pragma(#__VA_ARGS__)

// The hints need -fopenmp-simd, which links no library and defines no macro. Clang accepts them in every mode, and
// g++ 12 shows the flag by an attribute. An older g++ has to be told, with JAXTRANS_OPENMP_SIMD.
#if defined(JAXTRANS_OPENMP_SIMD) || defined(_OPENMP) || defined(__clang__) || __has_cpp_attribute(omp::directive)
#define JT_SCALAR JT_PRAGMA(omp simd simdlen(1))
#define JT_SIMD JT_PRAGMA(omp simd)
#define JT_SIMD_WITH(...) JT_PRAGMA(omp simd __VA_ARGS__)
#else
#define JT_SCALAR
#define JT_SIMD JT_PRAGMA(GCC ivdep)
#define JT_SIMD_WITH(...)
#endif

// For a function that only passes very many parameters on. g++ would take a time that grows as their square.
#if defined(__GNUC__) && !defined(__clang__)
#define JT_UNOPTIMIZED __attribute__((optimize("O0")))
#else
#define JT_UNOPTIMIZED
#endif

// For a loop on structs, which g++ keeps in memory under `omp simd`.
#ifdef __clang__
#define JT_INDEPENDENT JT_SIMD
#else
#define JT_INDEPENDENT JT_PRAGMA(GCC ivdep)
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

// The processor's rounding mode, and whether it flushes subnormals. 0 is IEEE 754's default.
#if defined(__x86_64__)
inline constexpr uint32_t mode_bits = 0xe040;
inline uint64_t float_mode() { return __builtin_ia32_stmxcsr() & mode_bits; }
inline void set_float_mode(uint64_t mode) {
  const uint32_t control = (__builtin_ia32_stmxcsr() & ~mode_bits) | uint32_t(mode);
  __asm__ volatile("ldmxcsr %0" : : "m"(control) : "memory");
}
#elif defined(__aarch64__)
inline uint64_t float_mode() {
  uint64_t mode;
  __asm__ volatile("mrs %0, fpcr" : "=r"(mode));
  return mode;
}
inline void set_float_mode(uint64_t mode) { __asm__ volatile("msr fpcr, %0" : : "r"(mode) : "memory"); }
#else
inline uint64_t float_mode() { return 0; }
inline void set_float_mode(uint64_t) {}
#endif

// A caller in Python sets its flag to 1 at Ctrl-C. Every while loop then ends, and sets it to 2: the results are void.
#ifdef JAXTRANS_INTERRUPTIBLE
inline thread_local volatile int* stop_flag = nullptr;
extern "C" inline __attribute__((used)) void jaxtrans_watch(volatile int* flag) { stop_flag = flag; }
inline volatile int* watched_flag() { return stop_flag; }
JT_INLINE bool interrupted() {
  if (__builtin_expect(!stop_flag || !*stop_flag, true)) return false;
  *stop_flag = 2;
  return true;
}
#else
inline void jaxtrans_watch(volatile int*) {}
inline volatile int* watched_flag() { return nullptr; }
constexpr bool interrupted() { return false; }
#endif

// Gives this thread a mode until the end of the scope.
class FloatMode {
 public:
  explicit FloatMode(uint64_t mode) : own_(float_mode()), differs_(mode != own_) {
    if (differs_) set_float_mode(mode);
  }
  FloatMode(const FloatMode&) = delete;
  ~FloatMode() {
    if (differs_) set_float_mode(own_);
  }

 private:
  const uint64_t own_;
  const bool differs_;
};

// Until the end of the scope, this thread rounds to nearest and keeps subnormals, whatever XLA or a library has set.
struct DefaultFloatMode : FloatMode {
  DefaultFloatMode() : FloatMode(0) {}
};

}  // namespace jt

#endif  // JAXTRANS_CONFIG_H
