// Vectors of float or double, and loads that widen narrow numbers. Without vector types, a vector is one number.
#ifndef JAXTRANS_SIMD_H
#define JAXTRANS_SIMD_H

#include "jaxtrans/config.h"
#include "jaxtrans/half.h"

namespace jt {
namespace simd {

inline constexpr int vector_bytes = JAXTRANS_VECTOR_BYTES;
inline constexpr Index line_bytes = 64;

template <class T, int Bytes>
struct Sized {
  typedef T Vector JT_VECTOR_OF(Bytes);
};

template <class T>
struct Sized<T, 0> {
  using Vector = T;
};

template <class T>
using Vector = typename Sized<T, vector_bytes>::Vector;

template <class T>
inline constexpr Index lanes = sizeof(Vector<T>) / sizeof(T);

template <class V, class T>
JT_INLINE V read(const T* from) {
  V vector;
  JT_BUILTIN(memcpy)(&vector, from, sizeof vector);
  return vector;
}

template <class T, class V>
JT_INLINE void store(T* to, V vector) { JT_BUILTIN(memcpy)(to, &vector, sizeof vector); }

// Announces stores of `Vectors` vectors to `Rows` rows, from row `first` on; these need not exist. Buffers are reused,
// so another core may hold their lines, and to take each from it at the store would stall the processor.
template <int Rows, int Vectors, class T>
JT_INLINE void will_store(const T* rows, Index first, Index step) {
  JT_UNROLL
  for (int i = 0; i < Rows; ++i) {
    const uintptr_t row = reinterpret_cast<uintptr_t>(rows) + uintptr_t(first + i) * uintptr_t(step) * sizeof(T);
    JT_UNROLL
    for (size_t byte = 0; byte < Vectors * sizeof(Vector<T>); byte += line_bytes) JT_PREFETCH_TO_WRITE(row + byte);
  }
}

// A vector of T from as many numbers of any type.
template <class T, class Stored>
JT_INLINE Vector<T> load(const Stored* from) {
  if constexpr (detail::is_same<T, Stored>) return read<Vector<T>>(from);
#ifdef JT_WIDEN
  if constexpr (detail::is_same<T, float> && sizeof(Stored) <= 2) {
    struct Bytes { char bytes[sizeof(Stored) * lanes<T>]; };
    const Bytes& narrow = *reinterpret_cast<const Bytes*>(from);
    Vector<T> wide;
    if constexpr (detail::is_same<Stored, half>) JT_WIDEN("vcvtph2ps %1, %0", narrow, wide);
    else if constexpr (detail::is_same<Stored, bfloat16>)
      JT_WIDEN("vpmovzxwd %1, %0; vpslld $16, %0, %0", narrow, wide);
    else if constexpr (detail::is_same<Stored, int8_t>) JT_WIDEN("vpmovsxbd %1, %0; vcvtdq2ps %0, %0", narrow, wide);
    else if constexpr (detail::is_same<Stored, uint8_t>) JT_WIDEN("vpmovzxbd %1, %0; vcvtdq2ps %0, %0", narrow, wide);
    else static_assert(sizeof(Stored) == 0, "there is no instruction for this type");
    return wide;
  }
#endif
  T numbers[lanes<T>];
  for (Index i = 0; i < lanes<T>; ++i) numbers[i] = T(from[i]);
  return read<Vector<T>>(numbers);
}

template <class T>
JT_INLINE Vector<T> abs(Vector<T> vector) {
  using Bits = Vector<detail::Unsigned<T>>;
  return bit_cast<Vector<T>>(Bits(bit_cast<Bits>(vector) & ~detail::sign_bit<T>));
}

template <class T, int Bytes = vector_bytes>
JT_INLINE T total(typename Sized<T, Bytes>::Vector vector) {
  if constexpr (Bytes == 0) {
    return vector;
  } else if constexpr (Bytes == 2 * sizeof(T)) {
    return vector[0] + vector[1];
  } else if constexpr (Bytes == 16) {
    return (vector[0] + vector[2]) + (vector[1] + vector[3]);
  } else {
    typename Sized<T, Bytes / 2>::Vector halves[2];
    store(halves, vector);
    return total<T, Bytes / 2>(halves[0] + halves[1]);
  }
}

// The side of the squares that `transpose` takes: what fits 16 bytes, since wider shuffles gain nothing.
template <class T>
inline constexpr Index square_side = vector_bytes ? 16 / sizeof(T) : 1;

template <class T>
JT_INLINE void transpose(const T* from, Index from_step, T* to, Index to_step) {
  using V = typename Sized<T, vector_bytes ? 16 : 0>::Vector;
  const V a = read<V>(from);
  if constexpr (square_side<T> == 1) {
    store(to, a);
  } else if constexpr (square_side<T> == 2) {
    const V b = read<V>(from + from_step);
    store(to, V{a[0], b[0]});
    store(to + to_step, V{a[1], b[1]});
  } else {
    const V b = read<V>(from + from_step), c = read<V>(from + 2 * from_step), d = read<V>(from + 3 * from_step);
    const V low_ac = {a[0], c[0], a[1], c[1]}, high_ac = {a[2], c[2], a[3], c[3]};
    const V low_bd = {b[0], d[0], b[1], d[1]}, high_bd = {b[2], d[2], b[3], d[3]};
    store(to, V{low_ac[0], low_bd[0], low_ac[1], low_bd[1]});
    store(to + to_step, V{low_ac[2], low_bd[2], low_ac[3], low_bd[3]});
    store(to + 2 * to_step, V{high_ac[0], high_bd[0], high_ac[1], high_bd[1]});
    store(to + 3 * to_step, V{high_ac[2], high_bd[2], high_ac[3], high_bd[3]});
  }
}

}  // namespace simd
}  // namespace jt

#endif  // JAXTRANS_SIMD_H
