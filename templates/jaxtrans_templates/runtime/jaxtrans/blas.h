// Access to BLAS and LAPACK. With JAXTRANS_LINK_BLAS both are linked; with JAXTRANS_CONNECT_BLAS whoever loads the
// library hands them over; with neither, every routine of the runtime uses its portable code.
#ifndef JAXTRANS_BLAS_H
#define JAXTRANS_BLAS_H

#include "jaxtrans/config.h"

#define JT_BLAS_ROUTINES(X)                 \
  X(gemm, sgemm, dgemm, cgemm, zgemm)       \
  X(trsm, strsm, dtrsm, ctrsm, ztrsm)       \
  X(potrf, spotrf, dpotrf, cpotrf, zpotrf)  \
  X(getrf, sgetrf, dgetrf, cgetrf, zgetrf)  \
  X(geqrf, sgeqrf, dgeqrf, cgeqrf, zgeqrf)  \
  X(ungqr, sorgqr, dorgqr, cungqr, zungqr)  \
  X(heevd, ssyevd, dsyevd, cheevd, zheevd)  \
  X(gesdd, sgesdd, dgesdd, cgesdd, zgesdd)

namespace jt {

template <class T>
struct Complex;

template <class T>
struct Element {
  using Real = T;
  static constexpr bool is_complex = false;
};

template <class T>
struct Element<Complex<T>> {
  using Real = T;
  static constexpr bool is_complex = true;
};

// The type of the parts of a complex T, or a real T itself.
template <class T>
using RealOf = typename Element<T>::Real;

namespace blas {

using Function = void (*)();

#define JT_X(name, s, d, c, z) name,
enum Routine { JT_BLAS_ROUTINES(JT_X) routine_count };
#undef JT_X

// The routines by element type, and OpenBLAS's thread controls. What is missing is null.
struct Library {
  Function routines[routine_count][4];
  int (*get_threads)();
  void (*set_threads)(int);
};

#if defined(JAXTRANS_LINK_BLAS)

#define JT_X(name, s, d, c, z) void s##_(), d##_(), c##_(), z##_();
extern "C" {
JT_BLAS_ROUTINES(JT_X)
}
#undef JT_X

#define JT_X(name, s, d, c, z) {s##_, d##_, c##_, z##_},
#ifdef JT_WEAK
extern "C" JT_WEAK int openblas_get_num_threads();
extern "C" JT_WEAK void openblas_set_num_threads(int);
inline const Library library = {{JT_BLAS_ROUTINES(JT_X)}, openblas_get_num_threads, openblas_set_num_threads};
#else
inline const Library library = {{JT_BLAS_ROUTINES(JT_X)}, nullptr, nullptr};
#endif
#undef JT_X

#elif defined(JAXTRANS_CONNECT_BLAS)

inline Library library = {};

// `find` gives the address of a routine such as "sgemm", or null. Call this before any other thread uses the library.
extern "C" JT_EXPORTED inline void jaxtrans_connect_blas(void* (*find)(const char*)) {
#define JT_X(name, s, d, c, z) {#s, #d, #c, #z},
  static const char names[routine_count][4][8] = {JT_BLAS_ROUTINES(JT_X)};
#undef JT_X
  for (int i = 0; i < 4 * routine_count; ++i) {
    library.routines[i / 4][i % 4] = reinterpret_cast<Function>(find(names[i / 4][i % 4]));
  }
  library.get_threads = reinterpret_cast<int (*)()>(find("openblas_get_num_threads"));
  library.set_threads = reinterpret_cast<void (*)(int)>(find("openblas_set_num_threads"));
}

#else

inline const Library library = {};

#endif

#if defined(JAXTRANS_LINK_BLAS) || defined(JAXTRANS_CONNECT_BLAS)
inline constexpr bool is_expected = true;
#else
inline constexpr bool is_expected = false;
#endif

template <class T>
JT_INLINE Function address(Routine routine) {
  return library.routines[routine][(Element<T>::is_complex ? 2 : 0) + (sizeof(RealOf<T>) == sizeof(double) ? 1 : 0)];
}

// Whether `routine` is there, and every size is positive and fits its 32-bit integers.
template <class T, class... Sizes>
JT_INLINE bool takes(Routine routine, Sizes... sizes) {
  return address<T>(routine) && ((sizes > 0 && sizes <= INT32_MAX) && ...);
}

// Fortran takes everything by address: a pointer is passed on, a char is an option, and an Index becomes an int.
class Argument {
 public:
  Argument(const void* pointer) : pointer_(pointer) {}
  Argument(char option) : option_(option), pointer_(&option_) {}
  Argument(Index size) : size_(static_cast<int>(size)), pointer_(&size_) {}
  Argument(const Argument&) = delete;

  const void* address() const { return pointer_; }

 private:
  char option_ = 0;
  int size_ = 0;
  const void* pointer_;
};

template <class>
using Address = const void*;

template <class T, class... Arguments>
inline void call(Routine routine, Arguments... arguments) {
  reinterpret_cast<void (*)(Address<Arguments>...)>(address<T>(routine))(Argument(arguments).address()...);
}

// Keeps OpenBLAS on the calling thread while any such guard lives. The setting is the whole process's, and only one
// that was lowered here is put back, so the guards of several libraries may overlap in any order.
class SingleThreaded {
 public:
  static bool is_possible() { return library.get_threads != nullptr && library.set_threads != nullptr; }

  SingleThreaded() {
    if (!is_possible() || (guards_ += 1) > 1) return;
    const int threads = library.get_threads();
    if (threads == 1) return;
    library.set_threads(1);
    lowered_from_ = threads;
  }

  SingleThreaded(const SingleThreaded&) = delete;

  ~SingleThreaded() {
    if (!is_possible() || (guards_ -= 1) > 0) return;
    if (const int threads = lowered_from_.exchange(0)) library.set_threads(threads);
  }

 private:
  static inline Atomic<int> guards_{0}, lowered_from_{0};
};

}  // namespace blas
}  // namespace jt

#undef JT_BLAS_ROUTINES

#endif  // JAXTRANS_BLAS_H
