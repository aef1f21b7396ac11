// Elementary functions of float and double that vectorize, and are right over the whole range.
//
// Special cases are selected last, from values that are already computed: in a SIMD loop that is a blend, and in scalar
// code a predictable branch that adds no latency. A product that must be exact has short factors, so no result depends
// on whether the compiler fuses a * b + c.
#ifndef JAXTRANS_MATH_H
#define JAXTRANS_MATH_H

#include "jaxtrans/coefficients.h"
#include "jaxtrans/config.h"
#include "jaxtrans/scalar.h"

namespace jt {

// The compiler's builtins need no <math.h>, which takes longer to compile than a small kernel.
#define JT_BUILTIN(name, builtin)                                    \
  JT_INLINE float name(float x) { return __builtin_##builtin##f(x); } \
  JT_INLINE double name(double x) { return __builtin_##builtin(x); }
JT_BUILTIN(sqrt, sqrt)
JT_BUILTIN(cbrt, cbrt)
JT_BUILTIN(asinh, asinh)
JT_BUILTIN(acosh, acosh)
JT_BUILTIN(atanh, atanh)
JT_BUILTIN(floor, floor)
JT_BUILTIN(ceil, ceil)
JT_BUILTIN(trunc, trunc)
JT_BUILTIN(round_even, rint)
#undef JT_BUILTIN

JT_INLINE float copysign(float x, float sign) { return __builtin_copysignf(x, sign); }
JT_INLINE double copysign(double x, double sign) { return __builtin_copysign(x, sign); }
JT_INLINE float hypot(float x, float y) { return __builtin_hypotf(x, y); }
JT_INLINE double hypot(double x, double y) { return __builtin_hypot(x, y); }
JT_INLINE float nextafter(float x, float toward) { return __builtin_nextafterf(x, toward); }
JT_INLINE double nextafter(double x, double toward) { return __builtin_nextafter(x, toward); }
JT_INLINE float fma(float a, float b, float c) { return __builtin_fmaf(a, b, c); }
JT_INLINE double fma(double a, double b, double c) { return __builtin_fma(a, b, c); }

template <class T>
JT_INLINE bool is_nan(T x) { return x != x; }

template <class T>
JT_INLINE bool is_finite(T x) { return abs(x) < inf<T>; }

template <class T>
JT_INLINE T rsqrt(T x) { return 1 / sqrt(x); }

namespace detail {

template <class T>
constexpr T by_type(double for_float, double for_double) { return T(sizeof(T) == 4 ? for_float : for_double); }

template <class T>
inline constexpr T epsilon = by_type<T>(0x1p-23, 0x1p-52);
// Adding this rounds a small number to an integer, and leaves that integer in the low bits of the sum.
template <class T>
inline constexpr T rounder = by_type<T>(0x1.8p23, 0x1.8p52);
template <class T>
inline constexpr T ln2 = T(0.6931471805599453);
template <class T>
inline constexpr T log2e = T(1.4426950408889634);
// exp is 0 below the first and infinite above the second, with room to spare for exp(x) / 2.
template <class T>
inline constexpr T exp_low = by_type<T>(-105, -746);
template <class T>
inline constexpr T exp_high = by_type<T>(90, 711);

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

// For |r| <= ln(2) / 2.
template <class T>
JT_INLINE T expm1_reduced(T r) { return r + r * r * polynomial(r, Coefficients<T>::exp); }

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
  return scaled_exp(x - k * Coefficients<T>::ln2[0] - k * Coefficients<T>::ln2[1], shifted);
}

// exp(high + low), for a sum between exp_low and exp_high that has more bits than T holds.
template <class T>
JT_INLINE T exp_of_sum(T high, T low) {
  constexpr T offset = rounder<T> + 2 * exponent_bias<T>;
  const T shifted = (high + low) * log2e<T> + offset, k = shifted - offset;
  return scaled_exp((high - k * Coefficients<T>::ln2[0]) + (low - k * Coefficients<T>::ln2[1]), shifted);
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
  return s * (f - square * polynomial(square, Coefficients<T>::log));
}

template <class T>
JT_INLINE T log_of_parts(T exponent, T f) {
  return exponent * Coefficients<T>::ln2[0] + ((exponent * Coefficients<T>::ln2[1] + f) - log_deficit(f));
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
                  parts.exponent * Coefficients<T>::ln2[1] +
                  cube * square * polynomial(square, Coefficients<T>::log_tail) + 2 * rest;
  const T whole = parts.exponent * Coefficients<T>::ln2[0], high = leading(whole + 2 * s + cubic + small);
  return {high, whole - high + 2 * s + cubic + small};
}

// An angle as quadrant * pi/2 + rest, with |rest| <= pi/4. Only the two low bits of `quadrant` count.
template <class T>
struct Angle {
  T rest;
  Unsigned<T> quadrant;
};

JT_INLINE double less_nearest_integer(double x) { return x - round_even(x); }

// For x >= 0. Scalar code takes one side of the branch; a SIMD loop computes both, without a table or a call.
template <class = void>
JT_INLINE Angle<float> reduce_angle(float x) {
  using C = Coefficients<float>;
  if (__builtin_expect(x < 128, 1)) {
    const float shifted = x * 0.63661977f + rounder<float>, k = shifted - rounder<float>;
    return {x - k * C::quarter_turn[0] - k * C::quarter_turn[1] - k * C::quarter_turn[2], bits(shifted)};
  }
  // Each product is exact, so whole turns can be dropped as they appear.
  const double wide = x;
  double turns = less_nearest_integer(wide * C::turns[0]);
  turns = less_nearest_integer(turns + wide * C::turns[1]);
  turns = less_nearest_integer(turns + wide * C::turns[2]);
  turns = less_nearest_integer(turns + wide * C::turns[3]);
  const double last = wide * C::turns[4], k = round_even(4 * (turns + last));
  const double rest = turns - 0.25 * k + last + wide * C::turns[5];
  return {float(rest * 6.283185307179586), bits(float(k) + rounder<float>)};
}

// For x >= 0. The exponent picks the 212 bits of 1/(2 pi) that matter; the ones before them only add whole turns.
template <class = void>
JT_INLINE Angle<double> reduce_angle(double x) {
  const int row = max(int(bits(x) >> 52) - (1023 + 52), 0) >> 5;
  const double scaled = x * power_of_two<double>(uint64_t(1023 - 32 * row));
  const auto& table = Coefficients<double>::turns;
  const double c0 = table[4 * row], c1 = table[4 * row + 1], c2 = table[4 * row + 2], c3 = table[4 * row + 3];
  const double product = fma(scaled, c0, 0.0), error = fma(scaled, c0, -product);
  const double turns = less_nearest_integer(product);
  const double shifted = (turns + fma(scaled, c1, error)) + rounder<double> / 4;
  const double head = turns - (shifted - rounder<double> / 4) + error;
  const double rest = fma(scaled, c3, fma(scaled, c2, fma(scaled, c1, head)));
  const double radians = fma(rest, 4 * Coefficients<double>::half_pi[0], rest * (4 * Coefficients<double>::half_pi[1]));
  return {x < 0.75 ? x : radians, bits(shifted)};
}

// Without a fused multiply-add in hardware, the C library reduces a double faster.
#if defined(__FP_FAST_FMA) || defined(__FMA__) || defined(__aarch64__)
template <class T>
inline constexpr bool reduces_inline = true;
#else
template <class T>
inline constexpr bool reduces_inline = sizeof(T) == 4;
#endif

template <class T>
struct SineCosine {
  T sine, cosine;
};

// The compiler shares this between the sin and the cos of one value.
template <class T>
JT_INLINE SineCosine<T> sine_cosine(T x) {
  if constexpr (reduces_inline<T>) {
    const Angle<T> angle = reduce_angle(abs(x));
    const T square = angle.rest * angle.rest, sine = odd_series(angle.rest, square, Coefficients<T>::sin);
    const T cosine = 1 + square * polynomial(square, Coefficients<T>::cos);
    const Unsigned<T> half_turn = angle.quadrant << (width<T> - 2), odd = angle.quadrant << (width<T> - 1);
    return {flip_sign(odd ? cosine : sine, half_turn ^ bits(x)), flip_sign(odd ? sine : cosine, half_turn ^ odd)};
  } else {
    return {__builtin_sin(x), __builtin_cos(x)};
  }
}

// quarters * pi/2 + x, for 0, 1 or 2 quarters.
template <class T>
JT_INLINE T add_quarter_turns(T quarters, T x) {
  return quarters * Coefficients<T>::half_pi[0] + (quarters * Coefficients<T>::half_pi[1] + x);
}

// asin(x) up to x = 1/2, and above it acos(x) / 2.
template <class T>
JT_INLINE T folded_asin(T x) {
  const T square = x > T(0.5) ? T(0.5) - T(0.5) * x : x * x, root = sqrt(square);
  return odd_series(x > T(0.5) ? root : x, square, Coefficients<T>::asin);
}

}  // namespace detail

// Halves round away from zero.
template <class T>
JT_INLINE T round(T x) { return trunc(x + copysign(T(0.5) - detail::epsilon<T> / 4, x)); }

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
  const T reduced = expm1_reduced(x - k * Coefficients<T>::ln2[0] - k * Coefficients<T>::ln2[1]);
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

template <class T>
JT_INLINE T pow(T x, T y) {
  using namespace detail;
  const T base = abs(x), y_high = leading(y);
  const Sum<T> logarithm = long_log(base);
  const T in_range = exp_of_sum(y_high * logarithm.high, (y - y_high) * logarithm.high + y * logarithm.low);
  const T estimate = y * log_limits(base, logarithm.high);
  T power = exp_limits(estimate, is_nan(estimate) ? estimate : in_range);
  power = base == 1 || y == 0 ? T(1) : power;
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
  // expm1(2|x|) in short: it cannot overflow, and tanh flattens faster than the error of a one-piece ln(2) grows.
  constexpr T offset = rounder<T> + exponent_bias<T>;
  const T size = abs(x), shifted = size * (2 * log2e<T>) + offset, scale = power_of_two<T>(bits(shifted));
  const T grown = scale * expm1_reduced(2 * size - (shifted - offset) * ln2<T>) + (scale - 1);
  const T y = grown / (grown + 2);
  return flip_sign(size > 20 ? T(1) : y, bits(x));
}

template <class T>
JT_INLINE T sinh(T x) {
  using namespace detail;
  const T size = abs(x), half = exp_in_range<-1>(size), small = odd_series(size, x * x, Coefficients<T>::sinh);
  const T large = size > exp_high<T> ? inf<T> : half - T(0.25) / half;
  return flip_sign(size < 1 ? small : large, bits(x));
}

template <class T>
JT_INLINE T cosh(T x) {
  const T size = abs(x), half = detail::exp_in_range<-1>(size);
  return size > detail::exp_high<T> ? inf<T> : half + T(0.25) / half;
}

template <class T>
JT_INLINE T sin(T x) { return detail::sine_cosine(x).sine; }

template <class T>
JT_INLINE T cos(T x) { return detail::sine_cosine(x).cosine; }

template <class T>
JT_INLINE T tan(T x) {
  const detail::SineCosine<T> both = detail::sine_cosine(x);
  return both.sine / both.cosine;
}

template <class T>
JT_INLINE T atan(T x) {
  using namespace detail;
  const T size = abs(x), ratio = size > 1 ? 1 / size : size;
  const T angle = odd_series(ratio, ratio * ratio, Coefficients<T>::atan);
  return flip_sign(size > 1 ? add_quarter_turns(T(1), -angle) : angle, bits(x));
}

template <class T>
JT_INLINE T atan2(T y, T x) {
  using namespace detail;
  const T rise = abs(y), run = abs(x);
  const bool steep = rise > run;
  const T quotient = (steep ? run : rise) / (steep ? rise : run);
  const T ratio = rise == run ? sign(rise) : quotient;  // 0/0 and inf/inf have an angle too
  const T angle = flip_sign(odd_series(ratio, ratio * ratio, Coefficients<T>::atan), bits(x));
  const T flat_quarters = 1 - copysign(T(1), x);
  return copysign(add_quarter_turns(steep ? T(1) : flat_quarters, steep ? -angle : angle), y);
}

template <class T>
JT_INLINE T asin(T x) {
  const T size = abs(x), folded = detail::folded_asin(size);
  return copysign(size > T(0.5) ? detail::add_quarter_turns(T(1), -2 * folded) : folded, x);
}

template <class T>
JT_INLINE T acos(T x) {
  const T size = abs(x), folded = copysign(detail::folded_asin(size), x), end_quarters = 1 - copysign(T(1), x);
  return detail::add_quarter_turns(size > T(0.5) ? end_quarters : T(1), size > T(0.5) ? 2 * folded : -folded);
}

template <class T>
JT_INLINE T erf(T x) {
  using namespace detail;
  const T size = abs(x), small = size + size * polynomial(x * x, Coefficients<T>::erf);
  const T tail = exp_in_range(polynomial(size - 1, Coefficients<T>::erf_tail));
  const T large = size > by_type<T>(4, 6) ? T(1) : 1 - tail;
  return flip_sign(size < 1 ? small : large, bits(x));
}

template <class T>
JT_INLINE T erfc(T x) {
  using namespace detail;
  const T size = abs(x), high = leading(size), gauss = exp_of_sum(-high * high, (high - size) * (high + size));
  const T factor = (1 + polynomial((size - 3) / (size + 3), Coefficients<T>::erfc)) / (1 + 2 * size);
  const T tail = size > by_type<T>(10.1, 27.3) ? T(0) : gauss * factor;
  return x < 0 ? 2 - tail : tail;
}

}  // namespace jt

#endif  // JAXTRANS_MATH_H
