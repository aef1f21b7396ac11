// sin, cos, tan and their inverses.
#ifndef JAXTRANS_TRIGONOMETRIC_H
#define JAXTRANS_TRIGONOMETRIC_H

#include "jaxtrans/coefficients.h"
#include "jaxtrans/config.h"
#include "jaxtrans/floating.h"
#include "jaxtrans/scalar.h"

namespace jt {
namespace detail {

// An angle as quadrant * pi/2 + rest, with |rest| <= pi/4. Only the two low bits of `quadrant` count.
template <class T>
struct Angle {
  T rest;
  Unsigned<T> quadrant;
};

JT_INLINE double less_nearest_integer(double x) { return x - round_even(x); }

template <class T>
inline constexpr T small_angle = by_type<T>(128, 0x1p20);

JT_INLINE Angle<float> reduce_small_angle(float x) {
  const auto& known = coefficients<float>();
  const float shifted = x * 0.63661977f + rounder<float>, k = shifted - rounder<float>;
  return {x - k * known.quarter_turn[0] - k * known.quarter_turn[1] - k * known.quarter_turn[2], bits(shifted)};
}

JT_INLINE Angle<double> reduce_small_angle(double x) {
  const auto& known = coefficients<double>();
  const double shifted = x * 0.6366197723675814 + rounder<double>, k = rounder<double> - shifted;
  return {fma(k, known.half_pi[2], fma(k, known.half_pi[1], fma(k, known.half_pi[0], x))), bits(shifted)};
}

// For x >= 0. Scalar code takes one side of the branch; a SIMD loop computes both, without a table or a call.
template <class = void>
JT_INLINE Angle<float> reduce_angle(float x) {
  const auto& known = coefficients<float>();
  if (JT_LIKELY(x < small_angle<float>)) return reduce_small_angle(x);
  // Each product is exact, so whole turns can be dropped as they appear.
  const double wide = x;
  double turns = less_nearest_integer(wide * known.turns[0]);
  turns = less_nearest_integer(turns + wide * known.turns[1]);
  turns = less_nearest_integer(turns + wide * known.turns[2]);
  turns = less_nearest_integer(turns + wide * known.turns[3]);
  const double last = wide * known.turns[4], k = round_even(4 * (turns + last));
  const double rest = turns - 0.25 * k + last + wide * known.turns[5];
  return {float(rest * 6.283185307179586), bits(float(k) + rounder<float>)};
}

// For x >= 0. The exponent picks the 212 bits of 1/(2 pi) that matter; the ones before them only add whole turns.
template <class = void>
JT_INLINE Angle<double> reduce_angle(double x) {
  const auto& known = coefficients<double>();
  const uint64_t row = uint64_t(max(bit_cast<int64_t>(x) - bit_cast<int64_t>(0x1p52), int64_t(0))) >> (52 + 5);
  const double c0 = known.turns[4 * row], c1 = known.turns[4 * row + 1];
  const double c2 = known.turns[4 * row + 2], c3 = known.turns[4 * row + 3];
  // The four add less than 1. Testing them keeps their loads ahead of the branch, which a loop needs to vectorize.
  if (JT_LIKELY(x + (c0 + c1) + (c2 + c3) < small_angle<double>)) return reduce_small_angle(x);
  const double scaled = x * power_of_two<double>(1023 - 32 * row);
  // Written as an fma, the rounded product cannot be fused into a later sum.
  const double product = fma(scaled, c0, 0.0), error = fma(scaled, c0, -product);
  const double turns = less_nearest_integer(product);
  const double shifted = (turns + fma(scaled, c1, error)) + rounder<double> / 4;
  const double head = turns - (shifted - rounder<double> / 4) + error;
  const double rest = fma(scaled, c3, fma(scaled, c2, fma(scaled, c1, head)));
  return {fma(rest, 4 * known.half_pi[0], rest * (4 * known.half_pi[1])), bits(shifted)};
}

// Without a fused multiply-add in hardware, the C library reduces a double faster.
template <class T>
inline constexpr bool reduces_inline = JT_FUSES || sizeof(T) == 4;

template <class T>
struct SineCosine {
  T sine, cosine;
};

// The compiler shares this between the sin and the cos of one value.
template <bool IsSmall = false, class T>
JT_INLINE SineCosine<T> sine_cosine(T x) {
  if constexpr (reduces_inline<T>) {
    const Angle<T> angle = IsSmall ? reduce_small_angle(abs(x)) : reduce_angle(abs(x));
    const T square = angle.rest * angle.rest, sine = odd_series(angle.rest, square, coefficients<T>().sin);
    const T cosine = 1 + square * polynomial(square, coefficients<T>().cos);
    const Unsigned<T> half_turn = angle.quadrant << (width<T> - 2), odd = angle.quadrant << (width<T> - 1);
    return {flip_sign(odd ? cosine : sine, half_turn ^ bits(x)), flip_sign(odd ? sine : cosine, half_turn ^ odd)};
  } else {
    return {JT_BUILTIN(sin)(x), JT_BUILTIN(cos)(x)};
  }
}

// Vector lanes cannot branch, so all take the short path, and are done again if any angle was large.
template <bool IsSine, class T>
inline void of_each_angle(Index count, const T* JT_RESTRICT x, T* JT_RESTRICT y) {
  Unsigned<T> any_large = 0;
  for (Index i = 0; i < count; ++i) {
    const SineCosine<T> both = sine_cosine<true>(x[i]);
    y[i] = IsSine ? both.sine : both.cosine;
    any_large |= abs(x[i]) < small_angle<T> ? 0 : 1;
  }
  if (!any_large) return;
  for (Index i = 0; i < count; ++i) {
    const SineCosine<T> both = sine_cosine(x[i]);
    y[i] = IsSine ? both.sine : both.cosine;
  }
}

// quarters * pi/2 + x, for 0, 1 or 2 quarters.
template <class T>
JT_INLINE T add_quarter_turns(T quarters, T x) {
  return quarters * coefficients<T>().half_pi[0] + (quarters * coefficients<T>().half_pi[1] + x);
}

// asin(x) up to x = 1/2, and above it acos(x) / 2.
template <class T>
JT_INLINE T folded_asin(T x) {
  const T square = x > T(0.5) ? T(0.5) - T(0.5) * x : x * x, root = sqrt(square);
  return odd_series(x > T(0.5) ? root : x, square, coefficients<T>().asin);
}

}  // namespace detail

template <class T>
JT_INLINE T sin(T x) { return detail::sine_cosine(x).sine; }

template <class T>
JT_INLINE T cos(T x) { return detail::sine_cosine(x).cosine; }

// Of whole arrays, which do not overlap.
template <class T>
inline void sin_each(Index count, const T* x, T* y) { detail::of_each_angle<true>(count, x, y); }

template <class T>
inline void cos_each(Index count, const T* x, T* y) { detail::of_each_angle<false>(count, x, y); }

template <class T>
JT_INLINE T tan(T x) {
  const detail::SineCosine<T> both = detail::sine_cosine(x);
  return both.sine / both.cosine;
}

template <class T>
JT_INLINE T atan(T x) {
  using namespace detail;
  const T size = abs(x), ratio = size > 1 ? 1 / size : size;
  const T angle = odd_series(ratio, ratio * ratio, coefficients<T>().atan);
  return flip_sign(size > 1 ? add_quarter_turns(T(1), -angle) : angle, bits(x));
}

template <class T>
JT_INLINE T atan2(T y, T x) {
  using namespace detail;
  const T rise = abs(y), run = abs(x);
  const bool steep = rise > run;
  const T small = steep ? run : rise, ratio = small / bit_cast<T>(bits(small) ^ bits(rise) ^ bits(run));
  const T series = odd_series(ratio, ratio * ratio, coefficients<T>().atan);
  const T diagonal = rise == 0 ? T(0) : coefficients<T>().half_pi[0] / 2;  // 0/0 and inf/inf have an angle too
  const T angle = flip_sign(rise == run ? diagonal : series, bits(x));
  const T flat = add_quarter_turns(1 - copysign(T(1), x), angle);
  return copysign(steep ? add_quarter_turns(T(1), -angle) : flat, y);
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

}  // namespace jt

#endif  // JAXTRANS_TRIGONOMETRIC_H
