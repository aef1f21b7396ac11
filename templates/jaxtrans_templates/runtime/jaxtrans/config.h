// What the compiler must do, its attributes, basic types, and OpenMP hints, which vanish in a build without OpenMP.
#ifndef JAXTRANS_CONFIG_H
#define JAXTRANS_CONFIG_H

#include <stddef.h>
#include <stdint.h>

#ifdef _OPENMP
#include <omp.h>
#endif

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

// -fopenmp-simd does not define _OPENMP. Clang accepts `omp simd` in every mode, and g++ then knows this attribute.
#if defined(_OPENMP) || defined(__clang__) || __has_cpp_attribute(omp::directive)
#define JT_SCALAR JT_PRAGMA(omp simd simdlen(1))
#define JT_SIMD JT_PRAGMA(omp simd)
#define JT_SIMD_WITH(...) JT_PRAGMA(omp simd __VA_ARGS__)
#else
#define JT_SCALAR
#define JT_SIMD JT_PRAGMA(GCC ivdep)
#define JT_SIMD_WITH(...)
#endif

// For a loop on structs, which g++ keeps in memory under `omp simd`.
#ifdef __clang__
#define JT_INDEPENDENT JT_SIMD
#else
#define JT_INDEPENDENT JT_PRAGMA(GCC ivdep)
#endif

// For code written by hand: an OpenMP loop whose threads are in the `jt::ThreadState` of the one that starts them.
#ifdef _OPENMP
#define JT_THREADS_IF(...)                                \
  if (const auto jt_state = jt::ThreadState::now(); true) \
    JT_PRAGMA(omp parallel if (__VA_ARGS__))              \
  if (const jt::Adopted jt_adopted(jt_state); true)
#define JT_PARALLEL_FOR_IF(...) JT_THREADS_IF(__VA_ARGS__) JT_PRAGMA(omp for schedule(static) nowait)
#define JT_PARALLEL_SIMD_IF(...) JT_THREADS_IF(__VA_ARGS__) JT_PRAGMA(omp for simd schedule(static) nowait)
#else
#define JT_PARALLEL_FOR_IF(...)
#define JT_PARALLEL_SIMD_IF(...) JT_SIMD
#endif
#define JT_PARALLEL_FOR JT_PARALLEL_FOR_IF(true)
#define JT_PARALLEL_SIMD JT_PARALLEL_SIMD_IF(true)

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

// This thread's number within the innermost OpenMP loop.
inline int thread_index() {
#ifdef _OPENMP
  return omp_get_thread_num();
#else
  return 0;
#endif
}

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
JT_INLINE bool interrupted() {
  if (__builtin_expect(!stop_flag || !*stop_flag, true)) return false;
  *stop_flag = 2;
  return true;
}
#else
inline void jaxtrans_watch(volatile int*) {}
constexpr bool interrupted() { return false; }
#endif

// What each thread has of its own, and all threads of one call must agree on.
struct ThreadState {
  uint64_t mode;
  volatile int* flag;

  static ThreadState now() {
#ifdef JAXTRANS_INTERRUPTIBLE
    return {float_mode(), stop_flag};
#else
    return {float_mode(), nullptr};
#endif
  }
};

// Gives this thread a state until the end of the scope.
class Adopted {
 public:
  explicit Adopted(ThreadState state) : own_(ThreadState::now()), differs_(state.mode != own_.mode) { set(state); }
  Adopted(const Adopted&) = delete;
  ~Adopted() { set(own_); }

 private:
  void set(ThreadState state) const {
    if (differs_) set_float_mode(state.mode);
#ifdef JAXTRANS_INTERRUPTIBLE
    stop_flag = state.flag;
#endif
  }

  const ThreadState own_;
  const bool differs_;
};

// Until the end of the scope, this thread rounds to nearest and keeps subnormals, whatever XLA or a library has set.
class DefaultFloatMode {
 public:
  DefaultFloatMode() {
    if (own_) set_float_mode(0);
  }
  DefaultFloatMode(const DefaultFloatMode&) = delete;
  ~DefaultFloatMode() {
    if (own_) set_float_mode(own_);
  }

 private:
  const uint64_t own_ = float_mode();
};

}  // namespace jt

#endif  // JAXTRANS_CONFIG_H
