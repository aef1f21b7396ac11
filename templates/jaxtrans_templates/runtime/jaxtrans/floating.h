// Rounding, roots and the other thin float operations, and the tools that the elementary functions share.
#ifndef JAXTRANS_FLOATING_H
#define JAXTRANS_FLOATING_H

#include "jaxtrans/config.h"
#include "jaxtrans/scalar.h"

namespace jt {

#define JT_FROM_LIBRARY(name, function)                                  \
  JT_INLINE float name(float x) { return JT_BUILTIN(function##f)(x); } \
  JT_INLINE double name(double x) { return JT_BUILTIN(function)(x); }
JT_FROM_LIBRARY(sqrt, sqrt)
JT_FROM_LIBRARY(floor, floor)
JT_FROM_LIBRARY(ceil, ceil)
JT_FROM_LIBRARY(trunc, trunc)
JT_FROM_LIBRARY(round_even, rint)
#undef JT_FROM_LIBRARY

JT_INLINE float copysign(float x, float sign) { return JT_BUILTIN(copysignf)(x, sign); }
JT_INLINE double copysign(double x, double sign) { return JT_BUILTIN(copysign)(x, sign); }
JT_INLINE float nextafter(float x, float toward) { return JT_BUILTIN(nextafterf)(x, toward); }
JT_INLINE double nextafter(double x, double toward) { return JT_BUILTIN(nextafter)(x, toward); }
JT_INLINE float fma(float a, float b, float c) { return JT_BUILTIN(fmaf)(a, b, c); }
JT_INLINE double fma(double a, double b, double c) { return JT_BUILTIN(fma)(a, b, c); }

template <class T>
JT_INLINE bool is_nan(T x) { return x != x; }

template <class T>
JT_INLINE bool is_finite(T x) { return abs(x) < inf<T>; }

template <class T>
JT_INLINE T rsqrt(T x) { return 1 / sqrt(x); }

namespace detail {

template <class T>
constexpr JT_INLINE T by_type(double for_float, double for_double) {
  return T(sizeof(T) == 4 ? for_float : for_double);
}

template <class T>
inline constexpr T epsilon = by_type<T>(0x1p-23, 0x1p-52);
// Adding this rounds a small number to an integer, and leaves that integer in the low bits of the sum.
template <class T>
inline constexpr T rounder = by_type<T>(0x1.8p23, 0x1.8p52);
// Horner's rule on pairs of terms, which halves the latency for one more product.
template <int First = 0, class T, int N>
JT_INLINE T polynomial(T x, const T (&c)[N]) {
  if constexpr (First + 1 == N) return c[First];
  else if constexpr (First + 2 == N) return c[First] + c[First + 1] * x;
  else return polynomial<First + 2>(x, c) * (x * x) + (c[First] + c[First + 1] * x);
}

template <class T, int N>
JT_INLINE T odd_series(T x, T square, const T (&c)[N]) { return x + x * square * polynomial(square, c); }

// x cut to its first `Count` significant bits. With the default, the product of two such numbers is exact.
template <class T, int Count = (mantissa_bits<T> + 1) / 2>
JT_INLINE T leading(T x) { return bit_cast<T>(bits(x) & ~Unsigned<T>(0) << (mantissa_bits<T> + 1 - Count)); }

// x, negated if the top bit of `sign` is set.
template <class T>
JT_INLINE T flip_sign(T x, Unsigned<T> sign) { return bit_cast<T>(bits(x) ^ (sign & sign_bit<T>)); }

template <class T>
JT_INLINE T power_of_two(Unsigned<T> biased_exponent) { return bit_cast<T>(biased_exponent << mantissa_bits<T>); }

}  // namespace detail

// Scaling by a power of two keeps the squares clear of overflow and of subnormals. Infinity wins over NaN.
template <class T>
JT_INLINE T hypot(T x, T y) {
  using detail::by_type;
  constexpr T shrink = by_type<T>(0x1p-70, 0x1p-600), grow = by_type<T>(0x1p100, 0x1p600);
  const T size = abs(x) + abs(y);
  const bool large = size > by_type<T>(0x1p60, 0x1p500), small = size < by_type<T>(0x1p-48, 0x1p-450);
  const T scale = large ? shrink : small ? grow : T(1), undo = large ? 1 / shrink : small ? 1 / grow : T(1);
  const T length = sqrt((x * scale) * (x * scale) + (y * scale) * (y * scale)) * undo;
  return ((abs(x) == inf<T>) | (abs(y) == inf<T>)) ? inf<T> : length;
}

// Halves round away from zero.
template <class T>
JT_INLINE T round(T x) { return trunc(x + copysign(T(0.5) - detail::epsilon<T> / 4, x)); }

}  // namespace jt

#endif  // JAXTRANS_FLOATING_H
