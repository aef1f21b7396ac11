// exp, log, pow, and the functions built on them.
#ifndef JAXTRANS_EXPONENTIAL_H
#define JAXTRANS_EXPONENTIAL_H

#include "jaxtrans/coefficients.h"
#include "jaxtrans/config.h"
#include "jaxtrans/floating.h"
#include "jaxtrans/scalar.h"

namespace jt {
namespace detail {

template <class T>
inline constexpr T ln2 = T(0.6931471805599453);
template <class T>
inline constexpr T log2e = T(1.4426950408889634);
// exp is 0 below the first and infinite above the second, with room to spare for exp(x) / 2.
template <class T>
inline constexpr T exp_low = by_type<T>(-105, -746);
template <class T>
inline constexpr T exp_high = by_type<T>(90, 711);

// For |r| <= ln(2) / 2.
template <class T>
JT_INLINE T expm1_reduced(T r) { return r + r * r * polynomial(r, coefficients<T>().exp); }

// 2^k exp(r), where the low bits of `shifted` hold k plus twice the bias. Two factors reach subnormals and infinity.
template <class T>
JT_INLINE T scaled_exp(T r, T shifted) {
  const Unsigned<T> both = bits(shifted), half = both >> 1;
  const T first = power_of_two<T>(half);
  return (first + first * expm1_reduced(r)) * power_of_two<T>(both - half);
}

// 2^Shift exp(x), for x between exp_low and exp_high.
template <int Shift = 0, class T>
JT_INLINE T exp_in_range(T x) {
  constexpr T offset = rounder<T> + (2 * exponent_bias<T> + Shift);
  const T shifted = x * log2e<T> + offset, k = shifted - offset;
  return scaled_exp(x - k * coefficients<T>().ln2[0] - k * coefficients<T>().ln2[1], shifted);
}

// exp(high + low), for a sum between exp_low and exp_high that has more bits than T holds.
template <class T>
JT_INLINE T exp_of_sum(T high, T low) {
  constexpr T offset = rounder<T> + 2 * exponent_bias<T>;
  const T shifted = (high + low) * log2e<T> + offset, k = shifted - offset;
  return scaled_exp((high - k * coefficients<T>().ln2[0]) + (low - k * coefficients<T>().ln2[1]), shifted);
}

template <class T>
JT_INLINE T exp_limits(T x, T in_range) {
  const T bounded_above = x > exp_high<T> ? inf<T> : in_range;
  return x < exp_low<T> ? T(0) : bounded_above;
}

// A positive number as 2^exponent (1 + fraction), where 1 + fraction lies between sqrt(1/2) and sqrt(2).
template <class T>
struct Split {
  T exponent, fraction;
  Unsigned<T> biased_exponent;
};

template <class T>
JT_INLINE Split<T> split_normal(T x) {
  const Unsigned<T> start = bits(T(0.7071067811865476)), moved = bits(x) + (bits(T(1)) - start);
  const Unsigned<T> biased = moved >> mantissa_bits<T>, mantissa = moved & ((Unsigned<T>(1) << mantissa_bits<T>) - 1);
  const T exponent = bit_cast<T>(bits(rounder<T>) | biased) - (rounder<T> + exponent_bias<T>);
  return {exponent, bit_cast<T>(mantissa + start) - 1, biased};
}

template <class T>
JT_INLINE Split<T> split(T x) {
  const bool subnormal = x < by_type<T>(0x1p-126, 0x1p-1022);
  Split<T> parts = split_normal(subnormal ? x / epsilon<T> : x);
  parts.exponent -= subnormal ? T(mantissa_bits<T>) : T(0);
  return parts;
}

// f - log(1 + f), from log(1 + f) = 2 atanh(f / (2 + f)).
template <class T>
JT_INLINE T log_deficit(T f) {
  const T s = f / (2 + f), square = s * s;
  return s * (f - square * polynomial(square, coefficients<T>().log));
}

template <class T>
JT_INLINE T log_of_parts(T exponent, T f) {
  return exponent * coefficients<T>().ln2[0] + ((exponent * coefficients<T>().ln2[1] + f) - log_deficit(f));
}

template <class T>
JT_INLINE T log_limits(T x, T in_range) {
  const T not_positive = x == 0 ? -inf<T> : nan<T>;
  const T positive = x < inf<T> ? in_range : x;
  return x > 0 ? positive : not_positive;
}

template <class T>
struct Sum {
  T high, low;
};

// log(x) to about ten bits more than T holds, for pow. `high` has half of T's bits.
template <class T>
JT_INLINE Sum<T> long_log(T x) {
  const Split<T> parts = split(x);
  // log(1 + f) = 2 atanh(s) + 2 atanh(rest), with s so short that its cube is exact.
  const T f = parts.fraction, f_high = leading(f), s = leading<T, (mantissa_bits<T> + 1) / 3>(f / (2 + f));
  const T rest = (f - 2 * s - s * f_high - s * (f - f_high)) / (2 + f - s * f);
  const T square = s * s, cube = square * s, cubic = leading(cube * T(2.0 / 3));
  const T small = (2 * cube - 3 * cubic + 2 * rest * rest * rest) * T(1.0 / 3) +
                  parts.exponent * coefficients<T>().ln2[1] +
                  cube * square * polynomial(square, coefficients<T>().log_tail) + 2 * rest;
  const T whole = parts.exponent * coefficients<T>().ln2[0], high = leading(whole + 2 * s + cubic + small);
  return {high, whole - high + 2 * s + cubic + small};
}

}  // namespace detail

template <class T>
JT_INLINE T exp(T x) { return detail::exp_limits(x, detail::exp_in_range(x)); }

template <class T>
JT_INLINE T exp2(T x) {
  using namespace detail;
  constexpr T offset = rounder<T> + 2 * exponent_bias<T>;
  const T shifted = x + offset;
  return exp_limits(x * ln2<T>, scaled_exp((x - (shifted - offset)) * ln2<T>, shifted));
}

template <class T>
JT_INLINE T expm1(T x) {
  using namespace detail;
  constexpr T offset = rounder<T> + (exponent_bias<T> - 1);
  const T shifted = x * log2e<T> + offset, k = shifted - offset, half_scale = power_of_two<T>(bits(shifted));
  const T reduced = expm1_reduced(x - k * coefficients<T>().ln2[0] - k * coefficients<T>().ln2[1]);
  T y = 2 * (half_scale * reduced + (half_scale - T(0.5)));
  y = x > by_type<T>(89, 710) ? inf<T> : y;
  y = x < -40 ? T(-1) : y;
  return abs(x) < epsilon<T> / 4 ? x : y;
}

template <class T>
JT_INLINE T log(T x) {
  const detail::Split<T> parts = detail::split(x);
  return detail::log_limits(x, detail::log_of_parts(parts.exponent, parts.fraction));
}

template <class T>
JT_INLINE T log2(T x) {
  using namespace detail;
  const Split<T> parts = split(x);
  return log_limits(x, parts.exponent + (parts.fraction - log_deficit(parts.fraction)) * log2e<T>);
}

template <class T>
JT_INLINE T log1p(T x) {
  using namespace detail;
  const T sum = 1 + x, lost = x - (sum - 1);
  const Split<T> parts = split_normal(sum);
  const T twice_scale = power_of_two<T>(2 * exponent_bias<T> + 1 - parts.biased_exponent);
  const T y = log_limits(sum, log_of_parts(parts.exponent, parts.fraction + T(0.5) * lost * twice_scale));
  return abs(x) < epsilon<T> / 4 ? x : y;
}

namespace detail {

// asinh and acosh are log1p(moderate), and log(2 x) where x is so large that its square could overflow.
template <class T>
JT_INLINE T log1p_or_log_of_twice(T x, T moderate) {
  const bool large = x > 1 / epsilon<T>;
  return log1p(large ? x : moderate) + (large ? ln2<T> : T(0));
}

}  // namespace detail

template <class T>
JT_INLINE T pow(T x, T y) {
  using namespace detail;
  const T base = abs(x), y_high = leading(y);
  const Sum<T> logarithm = long_log(base);
  const T in_range = exp_of_sum(y_high * logarithm.high, (y - y_high) * logarithm.high + y * logarithm.low);
  const T estimate = y * log_limits(base, logarithm.high);
  T power = exp_limits(estimate, is_nan(estimate) ? estimate : in_range);
  power = ((base == 1) | (y == 0)) ? T(1) : power;
  const T whole = trunc(y), odd = whole == y ? abs(y - 2 * trunc(y / 2)) : T(0);
  power = flip_sign(power, bits(odd == 1 ? x : T(0)));
  return ((x < 0) & (x > -inf<T>) & (whole != y)) ? nan<T> : power;
}

template <class T>
JT_INLINE T logistic(T x) {
  const T exponent = -abs(x), in_range = detail::exp_in_range(exponent);
  const T small = exponent < detail::exp_low<T> ? T(0) : in_range;
  return (x < 0 ? small : T(1)) / (1 + small);
}

template <class T>
JT_INLINE T tanh(T x) {
  using namespace detail;
  // With |x| = k ln(2)/2 + r and c = r coth(r), exp(2|x|) = 2^k (c + r) / (c - r). tanh flattens faster than the error
  // of a one-piece ln(2) grows.
  constexpr T offset = rounder<T> + (exponent_bias<T> - 1);
  const T size = abs(x), shifted = size * (2 * log2e<T>) + offset, r = size - (shifted - offset) * (ln2<T> / 2);
  const T c = 1 + r * r * polynomial(r * r, coefficients<T>().coth), growth = power_of_two<T>(bits(shifted)) - T(0.5);
  const T y = (growth * (c + r) + r) / (growth * (c + r) + c);
  return flip_sign(size > 20 ? T(1) : y, bits(x));
}

template <class T>
JT_INLINE T sinh(T x) {
  using namespace detail;
  const T size = abs(x), half = exp_in_range<-1>(size), small = odd_series(size, x * x, coefficients<T>().sinh);
  const T large = size > exp_high<T> ? inf<T> : half - T(0.25) / half;
  return flip_sign(size < 1 ? small : large, bits(x));
}

template <class T>
JT_INLINE T cosh(T x) {
  const T size = abs(x), half = detail::exp_in_range<-1>(size);
  return size > detail::exp_high<T> ? inf<T> : half + T(0.25) / half;
}

template <class T>
JT_INLINE T asinh(T x) {
  const T size = abs(x), moderate = size + size * size / (1 + sqrt(1 + size * size));
  return detail::flip_sign(detail::log1p_or_log_of_twice(size, moderate), detail::bits(x));
}

template <class T>
JT_INLINE T acosh(T x) {
  const T y = detail::log1p_or_log_of_twice(x, (x - 1) + sqrt((x - 1) * (x + 1)));
  return x < 1 ? nan<T> : y;
}

template <class T>
JT_INLINE T atanh(T x) { return detail::flip_sign(log1p(2 * abs(x) / (1 - abs(x))) / 2, detail::bits(x)); }

// One step of Newton's method mends the error of the logarithm.
template <class T>
JT_INLINE T cbrt(T x) {
  const T size = abs(x), rough = exp2(log2(size) * T(1.0 / 3));
  const T root = rough + (size / rough / rough - rough) * T(1.0 / 3);
  return ((size > 0) & (size < inf<T>)) ? copysign(root, x) : x;
}

template <class T>
JT_INLINE T erf(T x) {
  using namespace detail;
  const auto& known = coefficients<T>();
  const T size = abs(x), square = x * x;
  if constexpr (sizeof(T) == 4) {
    const T y = size * polynomial(square, known.erf_numerator) / polynomial(square, known.erf_denominator);
    return flip_sign(((size > T(3.92)) | (y > 1)) ? T(1) : y, bits(x));
  } else {
    const T small = size + size * polynomial(square, known.erf),
            tail = exp_in_range(polynomial(size - 1, known.erf_tail));
    const T large = size > 6 ? T(1) : 1 - tail;
    return flip_sign(size < 1 ? small : large, bits(x));
  }
}

template <class T>
JT_INLINE T erfc(T x) {
  using namespace detail;
  const T size = abs(x), high = leading(size), gauss = exp_of_sum(-high * high, (high - size) * (high + size));
  const T factor = (1 + polynomial(2 * (size / (size + 3)) - 1, coefficients<T>().erfc)) / (1 + 2 * size);
  const T tail = size > by_type<T>(10.1, 27.3) ? T(0) : gauss * factor;
  return x < 0 ? 2 - tail : tail;
}

}  // namespace jt

#endif  // JAXTRANS_EXPONENTIAL_H
