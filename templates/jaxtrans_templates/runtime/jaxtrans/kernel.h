// What every emitted function uses: its workspace, whole-array moves and small powers.
#ifndef JAXTRANS_KERNEL_H
#define JAXTRANS_KERNEL_H

#include "jaxtrans/config.h"
#include "jaxtrans/scalar.h"

namespace jt {

// The array that starts `offset` bytes into a workspace.
template <class T>
JT_INLINE T* at(void* bytes, Index offset) {
  return static_cast<T*>(static_cast<void*>(static_cast<char*>(bytes) + offset));
}

template <class T>
JT_INLINE void copy(T* target, const T* source, Index count) {
  if (count > 0) JT_BUILTIN(memcpy)(target, source, size_t(count) * sizeof(T));
}

template <class T>
JT_INLINE void swap(T*& a, T*& b) {
  T* const old = a;
  a = b;
  b = old;
}

template <class T>
JT_INLINE T square(T x) {
  if constexpr (detail::is_float<T> || detail::is_class<T>) return x * x;
  else return wrapping_mul(x, x);
}

// A real or complex number to a fixed power, by the same products as in JAX.
template <int Exponent, class T>
JT_INLINE T power([[maybe_unused]] T x) {
  if constexpr (Exponent < 0) return T(1) / power<-Exponent>(x);
  else if constexpr (Exponent == 0) return T(1);
  else if constexpr (Exponent == 1) return x;
  else if constexpr (Exponent % 2 == 0) return power<Exponent / 2>(x * x);
  else return x * power<Exponent / 2>(x * x);
}

// pow(x, Halves / 2.0) for an odd number of halves.
template <int Halves, class T>
JT_INLINE T root_power(T x) {
  const T base = x == -inf<T> ? inf<T> : x + 0;
  const T root = sizeof(T) == 4 ? T(JT_BUILTIN(sqrtf)(float(base))) : T(JT_BUILTIN(sqrt)(base));
  const T whole = power<(Halves < 0 ? -Halves : Halves) / 2>(base) * root;
  return Halves < 0 ? 1 / whole : whole;
}

}  // namespace jt

#endif  // JAXTRANS_KERNEL_H
