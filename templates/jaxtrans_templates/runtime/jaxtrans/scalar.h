// Integer and bit-level operations with JAX's results for every input, and no undefined behaviour.
#ifndef JAXTRANS_SCALAR_H
#define JAXTRANS_SCALAR_H

#include "jaxtrans/config.h"

namespace jt {
namespace detail {

// These few traits stand in for <type_traits> and <limits>, which take longer to compile than a small kernel.
template <size_t Bytes>
struct Integers;
template <>
struct Integers<1> { using Signed = int8_t; using Unsigned = uint8_t; };
template <>
struct Integers<2> { using Signed = int16_t; using Unsigned = uint16_t; };
template <>
struct Integers<4> { using Signed = int32_t; using Unsigned = uint32_t; };
template <>
struct Integers<8> { using Signed = int64_t; using Unsigned = uint64_t; };

template <class T>
using Signed = typename Integers<sizeof(T)>::Signed;
template <class T>
using Unsigned = typename Integers<sizeof(T)>::Unsigned;
// An unsigned type that C++ does not promote to int, where a product could overflow.
template <class T>
using Word = typename Integers<sizeof(T) <= 4 ? 4 : 8>::Unsigned;

template <class A, class B>
inline constexpr bool is_same = false;
template <class A>
inline constexpr bool is_same<A, A> = true;

template <bool First, class A, class B>
struct Choice { using Type = A; };
template <class A, class B>
struct Choice<false, A, B> { using Type = B; };
template <bool First, class A, class B>
using Choose = typename Choice<First, A, B>::Type;
// T, in a parameter from which it is not deduced.
template <class T>
using Same = Choose<true, T, T>;

template <class T>
inline constexpr bool is_float = is_same<T, float> || is_same<T, double>;

// Whether it is one of the runtime's own numbers: a complex one, or a 16-bit float.
template <class T, class = void>
inline constexpr bool is_class = false;
template <class T>
inline constexpr bool is_class<T, Choose<true, void, int T::*>> = true;

template <class T>
inline constexpr bool is_signed = T(-1) < T(0);
template <class T>
inline constexpr unsigned width = 8 * sizeof(T);
template <class T>
inline constexpr Unsigned<T> sign_bit = Unsigned<T>(1) << (width<T> - 1);
template <class Int>
inline constexpr Int lowest = is_signed<Int> ? Int(sign_bit<Int>) : Int(0);
template <class Int>
inline constexpr Int highest = Int(~lowest<Int>);

template <class Float>
inline constexpr int mantissa_bits = sizeof(Float) == 4 ? 23 : 52;
template <class Float>
inline constexpr int exponent_bias = sizeof(Float) == 4 ? 127 : 1023;

}  // namespace detail

template <class To, class From>
JT_INLINE To bit_cast(From from) {
  static_assert(sizeof(To) == sizeof(From), "bit_cast needs types of one size");
  To to;
  JT_BUILTIN(memcpy)(static_cast<void*>(&to), &from, sizeof to);
  return to;
}

// x where the mask is -1, and 0.0 where it is 0, without a branch.
template <class Float, class Int>
JT_INLINE Float masked(Float x, Int mask) { return bit_cast<Float>(Int(bit_cast<Int>(x) & mask)); }

namespace detail {

template <class T>
JT_INLINE Unsigned<T> bits(T x) { return bit_cast<Unsigned<T>>(x); }

// Turns a float's sign and magnitude into two's complement, with -0 just below +0, and back.
template <class Int>
JT_INLINE Int flip_negative(Int x) { return x ^ Int(Unsigned<Int>(x >> (width<Int> - 1)) >> 1); }

}  // namespace detail

template <class Int>
JT_INLINE Int wrapping_add(Int a, Int b) { return Int(detail::Word<Int>(a) + detail::Word<Int>(b)); }

template <class Int>
JT_INLINE Int wrapping_sub(Int a, Int b) { return Int(detail::Word<Int>(a) - detail::Word<Int>(b)); }

template <class Int>
JT_INLINE Int wrapping_mul(Int a, Int b) { return Int(detail::Word<Int>(a) * detail::Word<Int>(b)); }

template <class Int>
JT_INLINE Int wrapping_neg(Int x) { return wrapping_sub(Int(0), x); }

// The upper half of the full product.
template <class Int>
JT_INLINE Int mulhi(Int a, Int b) {
  if constexpr (sizeof(Int) < 8) {
    return Int(uint64_t(a) * uint64_t(b) >> detail::width<Int>);
  } else {
    const uint64_t a_low = uint32_t(a), a_high = uint64_t(a) >> 32, b_low = uint32_t(b), b_high = uint64_t(b) >> 32;
    const uint64_t middle = a_high * b_low + (a_low * b_low >> 32);
    uint64_t high = a_high * b_high + (middle >> 32) + ((a_low * b_high + uint32_t(middle)) >> 32);
    if constexpr (detail::is_signed<Int>) high -= uint64_t(a < 0 ? b : 0) + uint64_t(b < 0 ? a : 0);
    return Int(high);
  }
}

JT_INLINE float abs(float x) { return JT_BUILTIN(fabsf)(x); }
JT_INLINE double abs(double x) { return JT_BUILTIN(fabs)(x); }

template <class Int>
JT_INLINE Int abs(Int x) { return x > Int(0) || !detail::is_signed<Int> ? x : wrapping_neg(x); }

// -1 or 1; a zero or a NaN is returned as it is.
template <class T>
JT_INLINE T sign(T x) { return x > T(0) ? T(1) : T(0) > x ? T(-1) : x; }

// Rounds toward zero. x / 0 has all bits set, and the lowest value / -1 is itself.
template <class Int>
JT_INLINE Int div(Int a, Int b) {
  if (b == 0) return Int(-1);
  return detail::is_signed<Int> && b == Int(-1) ? wrapping_neg(a) : Int(a / b);
}

// Has the sign of a. For integers, x % 0 is x.
template <class Int>
JT_INLINE Int rem(Int a, Int b) {
  if (b == 0) return a;
  return detail::is_signed<Int> && b == Int(-1) ? Int(0) : Int(a % b);
}

// The C library takes the remainder bit by bit. While the quotient is exact as a float, one fma gives the same.
#if JT_FUSES
#define JT_REMAINDER(T, suffix)                                                         \
  inline JT_DEVICE T rem(T a, T b) {                                                    \
    const T size = abs(a), step = abs(b), count = JT_BUILTIN(trunc##suffix)(size / step); \
    if (!(count < T(0x1p22) && step < inf<T>)) return JT_BUILTIN(fmod##suffix)(a, b);     \
    const T rest = JT_BUILTIN(fma##suffix)(-count, step, size);                           \
    return JT_BUILTIN(copysign##suffix)(rest < 0 ? rest + step : rest, a);                \
  }
#else
#define JT_REMAINDER(T, suffix)                                                         \
  JT_INLINE T rem(T a, T b) { return JT_BUILTIN(fmod##suffix)(a, b); }
#endif
JT_REMAINDER(float, f)
JT_REMAINDER(double, )
#undef JT_REMAINDER

// In all three shifts a negative amount counts as a huge one.
template <class Int>
JT_INLINE Int shift_left(Int x, Int amount) {
  return detail::bits(amount) < detail::width<Int> ? Int(detail::Word<Int>(x) << amount) : Int(0);
}

template <class Int>
JT_INLINE Int shift_right_logical(Int x, Int amount) {
  return detail::bits(amount) < detail::width<Int> ? Int(detail::bits(x) >> amount) : Int(0);
}

// Copies the top bit, of an unsigned type too.
template <class Int>
JT_INLINE Int shift_right_arithmetic(Int x, Int amount) {
  constexpr detail::Unsigned<Int> most = detail::width<Int> - 1;
  return Int(detail::Signed<Int>(x) >> (detail::bits(amount) < most ? detail::bits(amount) : most));
}

template <class Int>
JT_INLINE Int clz(Int x) {
  return Int(x == 0 ? detail::width<Int> : leading_zeros(detail::bits(x)) - (64 - detail::width<Int>));
}

template <class Int>
JT_INLINE Int popcount(Int x) { return Int(set_bits(detail::bits(x))); }

// For floats, NaN wins and -0 < +0. The two selections differ only on a tie or a NaN, and or-ing their bits keeps both
// a NaN and a minus sign.
template <class T>
constexpr JT_INLINE T min(T a, T b) {
  if constexpr (detail::is_float<T>) {
    return bit_cast<T>(detail::bits(a < b ? a : b) | detail::bits(b < a ? b : a));
  } else {
    return a < b ? a : b;
  }
}

template <class T>
constexpr JT_INLINE T max(T a, T b) {
  if constexpr (detail::is_float<T>) {
    return -min(-a, -b);
  } else {
    return a > b ? a : b;
  }
}

// In the order of lax.clamp's arguments; `high` wins over `low`.
template <class T>
JT_INLINE T clamp(T low, T x, T high) { return min(max(x, low), high); }

// An index of any integer type, moved into [0, last].
template <class Int>
JT_INLINE Index index_clamp(Int index, Index last) {
  if constexpr (sizeof(Int) < sizeof(Index)) {
    return clamp<Index>(0, index, last);
  } else {
    return Index(clamp<Int>(0, index, Int(last)));
  }
}

// Python's // and % on sizes. The divisor is not zero.
constexpr JT_INLINE Index floor_div(Index a, Index b) { return a / b - (a % b != 0 && (a < 0) != (b < 0)); }
constexpr JT_INLINE Index floor_mod(Index a, Index b) { return a % b + (a % b != 0 && (a < 0) != (b < 0) ? b : 0); }

// Rounds toward zero and stops at the ends of Int's range. NaN gives 0.
template <class Int, class Float>
JT_INLINE Int saturate(Float x) {
  constexpr Float low = Float(detail::lowest<Int>), past_high = Float(detail::highest<Int> / 2 + 1) * 2;
  // With branches here, g++ would give the ends loads of their own, and a table lookup would lose its vector lanes.
  using Bits = detail::Unsigned<Float>;
  const Int inside = Int(bit_cast<Float>(Bits(detail::bits(x) & (Bits(0) - Bits((x > low) & (x < past_high))))));
  const Int is_high = wrapping_neg(Int(x >= past_high)), is_low = wrapping_neg(Int(x <= low));
  return Int(inside | (detail::highest<Int> & is_high) | (detail::lowest<Int> & is_low));
}

// base to an integer power, by squaring. An integer base wraps, and its negative powers round toward zero.
template <class T, class Int>
JT_INLINE T ipow(T base, Int exponent) {
  const auto times = [](T a, T b) {
    if constexpr (detail::is_float<T>) return a * b;
    else return wrapping_mul(a, b);
  };
  T power = 1, square = base;
  for (auto rest = detail::bits(abs(exponent)); rest != 0; rest >>= 1) {
    if (rest & 1) power = times(power, square);
    square = times(square, square);
  }
  if (exponent >= Int(1) || exponent == 0) return power;
  if constexpr (detail::is_float<T>) return 1 / power;
  else return abs(base) == 1 ? power : T(0);
}

// Rounds to nearest even in a narrower format. With fewer exponent bits, that format has no subnormals.
template <class Float>
JT_INLINE Float reduce_precision(Float x, int exponent_bits, int mantissa_bits) {
  using Bits = detail::Unsigned<Float>;
  constexpr int own_mantissa_bits = detail::mantissa_bits<Float>, bias = detail::exponent_bias<Float>;
  Bits magnitude = detail::bits(abs(x));
  if (mantissa_bits < own_mantissa_bits) {
    const int dropped = own_mantissa_bits - mantissa_bits;
    magnitude += (Bits(1) << (dropped - 1)) - 1 + (magnitude >> dropped & 1);
    magnitude = magnitude >> dropped << dropped;
  }
  if (exponent_bits < int(detail::width<Float>) - 1 - own_mantissa_bits) {
    const int reach = (1 << (exponent_bits - 1)) - 1;
    const Bits exponent = magnitude >> own_mantissa_bits;
    magnitude = exponent > Bits(bias + reach) ? detail::bits(inf<Float>) : magnitude;
    magnitude = exponent <= Bits(bias - reach) ? 0 : magnitude;
  }
  return x != x ? x : bit_cast<Float>(magnitude | (detail::bits(x) & detail::sign_bit<Float>));
}

// Integers in the order of the floats, so that a float max or min can be an integer `omp simd reduction`:
//   Key<float> top = max_key(-inf<float>);  ...  top = max(top, max_key(x[i]));  ...  from_key(top)
template <class Float>
using Key = detail::Signed<Float>;

// NaN is above everything.
template <class Float>
JT_INLINE Key<Float> max_key(Float x) {
  const Key<Float> is_nan = -Key<Float>(x != x);
  return detail::flip_negative(bit_cast<Key<Float>>(x) & ~(is_nan & detail::lowest<Key<Float>>));
}

// NaN is below everything.
template <class Float>
JT_INLINE Key<Float> min_key(Float x) {
  const Key<Float> is_nan = -Key<Float>(x != x);
  return detail::flip_negative(bit_cast<Key<Float>>(x) | is_nan);
}

JT_INLINE float from_key(Key<float> key) { return bit_cast<float>(detail::flip_negative(key)); }
JT_INLINE double from_key(Key<double> key) { return bit_cast<double>(detail::flip_negative(key)); }

}  // namespace jt

#endif  // JAXTRANS_SCALAR_H
