// All that is particular to a compiler or a processor. Where __GNUC__ is not defined, or JAXTRANS_STANDARD is, the
// runtime and the programs are standard C++17 with no extension at all. A compiler for GPUs gets that form too.
#ifndef JAXTRANS_COMPILER_H
#define JAXTRANS_COMPILER_H

#include <stddef.h>
#include <stdint.h>

#if defined(__CUDACC__) || defined(__HIPCC__)
#define JT_GPU 1
#define JT_DEVICE __host__ __device__
#else
#define JT_GPU 0
#define JT_DEVICE
#endif

#if defined(__GNUC__) && !defined(JAXTRANS_STANDARD) && !JT_GPU
#define JT_GNU 1
#else
#define JT_GNU 0
#endif

// The math functions, and every test for NaN or inf, need each operation to round as it is written.
#if defined(__FAST_MATH__) || defined(__ASSOCIATIVE_MATH__) || defined(__RECIPROCAL_MATH__) || \
    defined(__NO_SIGNED_ZEROS__) || defined(_M_FP_FAST) || (defined(__FINITE_MATH_ONLY__) && __FINITE_MATH_ONLY__)
#error "-ffast-math, -Ofast, /fp:fast and their parts change this code's results: add -fno-fast-math after them"
#endif
#if defined(__FLT_EVAL_METHOD__) && (__FLT_EVAL_METHOD__ == 2 || __FLT_EVAL_METHOD__ < 0)
#error "x87 arithmetic changes this code's results: compile with -msse2 -mfpmath=sse"
#endif
static_assert(sizeof(1.0) == 8, "-fsingle-precision-constant changes this code's results");

#if JT_GNU

// A call that stays a call keeps its loop from being vectorized, so inlining is forced.
#define JT_INLINE inline __attribute__((always_inline))
#define JT_INLINED __attribute__((always_inline))  // For a lambda.
#define JT_NOINLINE __attribute__((noinline))
#ifdef _WIN32
// One dllexport would keep the linker from exporting everything else.
#define JT_EXPORTED __attribute__((used))
#else
#define JT_EXPORTED __attribute__((used, visibility("default")))
#endif
#ifdef __ELF__
#define JT_WEAK __attribute__((weak))
#endif
#define JT_RESTRICT __restrict__
#define JT_PRAGMA(...) _Pragma(#__VA_ARGS__)
#define JT_UNROLL JT_PRAGMA(GCC unroll 16)
// A function of the C library. Builtins need no <math.h>, which takes longer to compile than a small kernel.
#define JT_BUILTIN(name) __builtin_##name
#define JT_INFINITY __builtin_inff()
#define JT_NAN __builtin_nanf("")
#define JT_LIKELY(condition) __builtin_expect(condition, true)
#define JT_PREFETCH(address) __builtin_prefetch(reinterpret_cast<const void*>(address), 0, 2)
#ifdef __PRFCHW__
#define JT_PREFETCH_TO_WRITE(address) __builtin_prefetch(reinterpret_cast<const void*>(address), 1)
#else
// The builtin would fetch the line to read it, which is slower than doing nothing.
#define JT_PREFETCH_TO_WRITE(address) void(address)
#endif
// Memory is not moved across it, whatever its type.
#define JT_BARRIER() __asm__ volatile("" ::: "memory")
#define JT_VECTOR_OF(bytes) __attribute__((vector_size(bytes)))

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

#ifdef __clang__
#define JT_UNOPTIMIZED
#define JT_INDEPENDENT JT_SIMD
// Clang has no macros for the parts of -ffast-math, but it can switch them off.
#if __clang_major__ >= 11
#pragma clang diagnostic push
#pragma clang diagnostic ignored "-Wignored-pragmas"
#pragma float_control(precise, on)
#pragma clang fp reassociate(off)
#pragma clang diagnostic pop
#endif
// JT_SIMD is a hint: a loop that stays scalar is still right.
#pragma clang diagnostic ignored "-Wpass-failed"
// SIMD loops join conditions with & and |, which make no branches.
#if __has_warning("-Wbitwise-instead-of-logical")
#pragma clang diagnostic ignored "-Wbitwise-instead-of-logical"
#endif
#else
// For a function that only passes very many parameters on. g++ would take a time that grows as their square.
#define JT_UNOPTIMIZED __attribute__((optimize("O0")))
// For a loop on structs, which g++ keeps in memory under `omp simd`.
#define JT_INDEPENDENT JT_PRAGMA(GCC ivdep)
#endif

#else

#include <math.h>
#include <string.h>

#include <atomic>

#if JT_GPU
#define JT_NOINLINE __noinline__
#define JT_RESTRICT __restrict__
#else
#define JT_NOINLINE
#define JT_RESTRICT
#endif
#define JT_INLINE inline JT_DEVICE
#define JT_INLINED
#define JT_EXPORTED
#define JT_UNROLL
#define JT_BUILTIN(name) ::name
#define JT_INFINITY INFINITY
#define JT_NAN NAN
#define JT_LIKELY(condition) (condition)
#define JT_PREFETCH(address) void(address)
#define JT_PREFETCH_TO_WRITE(address) void(address)
#define JT_BARRIER() std::atomic_signal_fence(std::memory_order_seq_cst)
#define JT_VECTOR_OF(bytes)
#define JT_SCALAR
#define JT_SIMD
#define JT_SIMD_WITH(...)
#define JT_UNOPTIMIZED
#define JT_INDEPENDENT

#endif

// Between these two, a call that only the host can make is an error. nvcc would only warn, and drop the kernel's body.
#ifdef __NVCC_DIAG_PRAGMA_SUPPORT__
#define JT_BEGIN_DEVICE_CODE _Pragma("nv_diagnostic push") _Pragma("nv_diag_error 20011, 20013, 20014, 20015")
#define JT_END_DEVICE_CODE _Pragma("nv_diagnostic pop")
#else
#define JT_BEGIN_DEVICE_CODE
#define JT_END_DEVICE_CODE
#endif

#if defined(__FP_FAST_FMA) || defined(__FMA__) || defined(__aarch64__) || defined(__CUDA_ARCH__) || \
    defined(__HIP_DEVICE_COMPILE__)
#define JT_FUSES 1  // The processor has a fused multiply-add.
#else
#define JT_FUSES 0
#endif

// The width of the vectors in products, or 0 for plain loops. Any power of two from 16 to 64 gives right results.
#ifndef JAXTRANS_VECTOR_BYTES
#if JT_GNU && defined(__AVX512F__)
#define JAXTRANS_VECTOR_BYTES 64
#elif JT_GNU && defined(__AVX__)
#define JAXTRANS_VECTOR_BYTES 32
#elif JT_GNU && (defined(__SSE2__) || defined(__aarch64__) || defined(__wasm_simd128__))
#define JAXTRANS_VECTOR_BYTES 16
#else
#define JAXTRANS_VECTOR_BYTES 0
#endif
// Compilers do not find these instructions by themselves, and <immintrin.h> takes long to compile.
#if JT_GNU && defined(__AVX2__)
#define JT_WIDEN(instructions, from, to) __asm__(instructions : "=v"(to) : "m"(from))
#endif
#endif

#if JAXTRANS_VECTOR_BYTES == 64 || defined(__aarch64__)
#define JT_VECTOR_REGISTERS 32
#else
#define JT_VECTOR_REGISTERS 16
#endif

namespace jt {

// The processor's rounding mode, and whether it flushes subnormals. 0 is IEEE 754's default.
#if JT_GNU && defined(__x86_64__)
inline constexpr uint32_t mode_bits = 0xe040;
inline uint64_t float_mode() { return __builtin_ia32_stmxcsr() & mode_bits; }
inline void set_float_mode(uint64_t mode) {
  const uint32_t control = (__builtin_ia32_stmxcsr() & ~mode_bits) | uint32_t(mode);
  __asm__ volatile("ldmxcsr %0" : : "m"(control) : "memory");
}
#elif JT_GNU && defined(__aarch64__)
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

// `leading_zeros` is not asked about 0.
#if JT_GNU
JT_INLINE int leading_zeros(uint64_t x) { return __builtin_clzll(x); }
JT_INLINE int set_bits(uint64_t x) { return __builtin_popcountll(x); }
#else
JT_INLINE int leading_zeros(uint64_t x) {
  int count = 0;
  for (; !(x >> 63); x <<= 1) ++count;
  return count;
}
JT_INLINE int set_bits(uint64_t x) {
  int count = 0;
  for (; x; x &= x - 1) ++count;
  return count;
}
#endif

#if JT_GNU
// A part of std::atomic, whose header takes longer to compile than a small kernel.
template <class T>
class Atomic {
 public:
  constexpr Atomic(T value) : value_(value) {}
  Atomic(const Atomic&) = delete;

  operator T() const { return __atomic_load_n(&value_, __ATOMIC_SEQ_CST); }
  void operator=(T value) { __atomic_store_n(&value_, value, __ATOMIC_SEQ_CST); }
  T operator+=(T step) { return __atomic_add_fetch(&value_, step, __ATOMIC_SEQ_CST); }
  T operator-=(T step) { return __atomic_sub_fetch(&value_, step, __ATOMIC_SEQ_CST); }
  T exchange(T value) { return __atomic_exchange_n(&value_, value, __ATOMIC_SEQ_CST); }
  bool compare_exchange_weak(T& seen, T value) {
    return __atomic_compare_exchange_n(&value_, &seen, value, true, __ATOMIC_SEQ_CST, __ATOMIC_SEQ_CST);
  }

 private:
  alignas(sizeof(T)) T value_;
};
#else
template <class T>
using Atomic = std::atomic<T>;
#endif

}  // namespace jt

#endif  // JAXTRANS_COMPILER_H
