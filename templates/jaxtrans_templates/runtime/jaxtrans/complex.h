// Complex numbers, laid out as NumPy's. Branch cuts follow the sign of a zero part, as in C.
#ifndef JAXTRANS_COMPLEX_H
#define JAXTRANS_COMPLEX_H

#include "jaxtrans/config.h"
#include "jaxtrans/math.h"
#include "jaxtrans/scalar.h"

namespace jt {

template <class T>
struct Complex {
  T re, im;

  Complex() = default;
  constexpr JT_INLINE Complex(T real, T imaginary = 0) : re(real), im(imaginary) {}
  template <class Other>
  constexpr JT_INLINE explicit Complex(Complex<Other> z) : re(T(z.re)), im(T(z.im)) {}

  friend JT_INLINE bool operator==(Complex a, Complex b) { return (a.re == b.re) & (a.im == b.im); }
  friend JT_INLINE bool operator!=(Complex a, Complex b) { return !(a == b); }
  friend JT_INLINE Complex operator-(Complex z) { return {-z.re, -z.im}; }
  friend JT_INLINE Complex operator+(Complex a, Complex b) { return {a.re + b.re, a.im + b.im}; }
  friend JT_INLINE Complex operator-(Complex a, Complex b) { return {a.re - b.re, a.im - b.im}; }
  friend JT_INLINE Complex operator*(Complex a, T b) { return {a.re * b, a.im * b}; }
  friend JT_INLINE Complex operator*(T a, Complex b) { return b * a; }
  friend JT_INLINE Complex operator/(Complex a, T b) { return {a.re / b, a.im / b}; }
  friend JT_INLINE Complex operator*(Complex a, Complex b) {
    return {a.re * b.re - a.im * b.im, a.re * b.im + a.im * b.re};
  }

  // Smith's method: dividing through by b's larger part avoids the overflow of |b|^2.
  friend JT_INLINE Complex operator/(Complex a, Complex b) {
    const bool tall = abs(b.re) < abs(b.im);
    const Complex top = choose(tall, {a.im, -a.re}, a), bottom = choose(tall, {b.im, -b.re}, b);
    const T ratio = bottom.im / bottom.re, scale = bottom.re + bottom.im * ratio;
    const Complex quotient = Complex(top.re + top.im * ratio, top.im - top.re * ratio) / scale;
    return choose(is_nan(quotient.re) & is_nan(quotient.im), limit_of_quotient(a, b), quotient);
  }

  // Part by part, since g++ cannot vectorize a choice between structs.
  static JT_INLINE Complex choose(bool first, Complex a, Complex b) {
    return {first ? a.re : b.re, first ? a.im : b.im};
  }

  JT_INLINE Complex& operator+=(Complex z) { return *this = *this + z; }
  JT_INLINE Complex& operator-=(Complex z) { return *this = *this - z; }
  JT_INLINE Complex& operator*=(Complex z) { return *this = *this * z; }
  JT_INLINE Complex& operator/=(Complex z) { return *this = *this / z; }

 private:
  JT_INLINE bool finite() const { return is_finite(re) & is_finite(im); }
  JT_INLINE bool infinite() const { return (abs(re) == inf<T>) | (abs(im) == inf<T>); }
  static JT_INLINE T direction(T part) { return copysign(abs(part) == inf<T> ? T(1) : T(0), part); }

  static JT_INLINE Complex limit_of_quotient(Complex a, Complex b) {
    const bool grows = a.infinite() & b.finite(), vanishes = a.finite() & b.infinite();
    const Complex top = choose(grows, {direction(a.re), direction(a.im)}, a);
    const Complex bottom = choose(vanishes, {direction(b.re), direction(-b.im)}, {b.re, -b.im});
    const T size = grows ? inf<T> : vanishes ? T(0) : nan<T>;
    return choose(b == Complex(0), a * copysign(inf<T>, b.re), top * bottom * size);
  }
};

template <class T>
JT_INLINE Complex<T> select(bool first, Complex<T> a, Complex<T> b) { return Complex<T>::choose(first, a, b); }

namespace detail {

template <class T>
JT_INLINE Complex<T> times_i(Complex<T> z) { return {-z.im, z.re}; }

template <class T>
JT_INLINE Complex<T> over_i(Complex<T> z) { return {z.im, -z.re}; }

// A zero factor wins over an infinite size, so that a real argument keeps a real result.
template <class T>
JT_INLINE T scale_part(T size, T factor) { return factor == 0 ? factor * copysign(T(1), size) : size * factor; }

// exp(x) (re + i im) * weight, where exp(x) alone may overflow.
template <class T>
JT_INLINE Complex<T> times_exp(T x, T re, T im, T weight = 1) {
  const bool large = x > 80;
  const T first = exp(large ? x / 2 : x), second = large ? first * weight : weight;
  return {scale_part(second, scale_part(first, re)), scale_part(second, scale_part(first, im))};
}

// cosh(x) a + i sinh(x) b.
template <class T>
inline JT_DEVICE Complex<T> hyperbolic_mix(T x, T a, T b) {
  if (abs(x) > 80) return times_exp(abs(x), a, x < 0 ? -b : b, T(0.5));
  return {scale_part(cosh(x), a), x == 0 && is_nan(b) ? x : scale_part(sinh(x), b)};
}

}  // namespace detail

template <class T>
JT_INLINE Complex<T> conj(Complex<T> z) { return {z.re, -z.im}; }

template <class T>
JT_INLINE T abs(Complex<T> z) { return hypot(z.re, z.im); }

template <class T>
JT_INLINE Complex<T> sign(Complex<T> z) { return select<T>(z == Complex<T>(0), 0, z / abs(z)); }

template <class T>
JT_INLINE Complex<T> exp(Complex<T> z) {
  const Complex<T> without_angle = select<T>(z.re < 0, 0, {z.re, nan<T>});
  return select((abs(z.re) == inf<T>) & !is_finite(z.im), without_angle, detail::times_exp(z.re, cos(z.im), sin(z.im)));
}

template <class T>
inline JT_DEVICE Complex<T> expm1(Complex<T> z) {
  if (!(abs(z.re) < 1)) return exp(z) - Complex<T>(1);
  const T grown = expm1(z.re), half_sine = sin(z.im / 2);
  return {grown * cos(z.im) - 2 * half_sine * half_sine, (grown + 1) * sin(z.im)};
}

template <class T>
JT_INLINE Complex<T> log(Complex<T> z) {
  const T large = max(abs(z.re), abs(z.im)), small = min(abs(z.re), abs(z.im)), ratio = small / large;
  const bool near_one = (large > T(0.5)) & (large < 2);
  const T excess = near_one ? (large - 1) * (large + 1) + small * small : ratio * ratio;
  const T usual = log(near_one ? T(1) : large) + log1p(excess) / 2, size = abs(z);
  return {large == 0 ? -inf<T> : is_finite(large) ? usual : size, atan2(z.im, z.re)};
}

template <class T>
inline JT_DEVICE Complex<T> log1p(Complex<T> z) {
  if (!(abs(z.re) < T(0.5) && abs(z.im) < T(0.5))) return log(Complex<T>(1 + z.re, z.im));
  return {log1p(z.re * (2 + z.re) + z.im * z.im) / 2, atan2(z.im, 1 + z.re)};
}

template <class T>
JT_INLINE Complex<T> sqrt(Complex<T> z) {
  // Scaling by an even power of two keeps the sum below clear of overflow and of subnormals.
  const T root_scale = ((abs(z.re) > 1) | (abs(z.im) > 1)) ? T(0.5) : T(0x1p30);
  const Complex<T> scaled = z * (root_scale * root_scale);
  const T large = sqrt((abs(scaled.re) + abs(scaled)) / 2) / root_scale, small = abs(z.im) / (2 * large);
  const Complex<T> root = select<T>(z.re < 0, {small, copysign(large, z.im)}, {large, copysign(small, z.im)});
  return select<T>(abs(z.im) == inf<T>, {inf<T>, z.im}, select<T>(z == Complex<T>(0), {0, z.im}, root));
}

template <class T>
inline JT_DEVICE Complex<T> rsqrt(Complex<T> z) { return Complex<T>(1) / sqrt(z); }

template <class T>
inline JT_DEVICE Complex<T> pow(Complex<T> base, Complex<T> exponent) {
  if (exponent == Complex<T>(0) || base == Complex<T>(1)) return 1;
  if (base == Complex<T>(0) && exponent.re > 0) return 0;
  return exp(exponent * log(base));
}

template <class T>
inline JT_DEVICE Complex<T> cosh(Complex<T> z) { return detail::hyperbolic_mix(z.re, cos(z.im), sin(z.im)); }

template <class T>
inline JT_DEVICE Complex<T> sinh(Complex<T> z) {
  const Complex<T> swapped = detail::hyperbolic_mix(z.re, sin(z.im), cos(z.im));
  return {swapped.im, swapped.re};
}

template <class T>
inline JT_DEVICE Complex<T> tanh(Complex<T> z) {
  if (abs(z.re) == inf<T>) return copysign(T(1), z.re);
  if (z.im == 0) return {tanh(z.re), z.im};
  const T sine = sin(z.im), cosine = cos(z.im);
  if (abs(z.re) > 20) return {is_nan(sine) ? sine : copysign(T(1), z.re), 4 * sine * cosine * exp(-2 * abs(z.re))};
  const T stretch = sinh(z.re);
  return Complex<T>(stretch * cosh(z.re), sine * cosine) / (stretch * stretch + cosine * cosine);
}

template <class T>
inline JT_DEVICE Complex<T> sin(Complex<T> z) { return detail::over_i(sinh(detail::times_i(z))); }

template <class T>
inline JT_DEVICE Complex<T> cos(Complex<T> z) { return cosh(detail::times_i(z)); }

template <class T>
inline JT_DEVICE Complex<T> tan(Complex<T> z) { return detail::over_i(tanh(detail::times_i(z))); }

template <class T>
inline JT_DEVICE Complex<T> logistic(Complex<T> z) { return Complex<T>(1) / (Complex<T>(1) + exp(-z)); }

}  // namespace jt

#endif  // JAXTRANS_COMPLEX_H
