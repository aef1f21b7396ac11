// Checks complex arithmetic and functions against std::complex<long double>.
#include <complex>
#include <limits>
#include <random>
#include <vector>

#include "expect.h"
#include "jaxtrans/complex.h"

namespace {

using Exact = std::complex<long double>;

template <class T>
bool near(jt::Complex<T> got, Exact want, long double epsilons = 6) {
  using Limits = std::numeric_limits<T>;
  if (!(std::abs(want) < Limits::max())) return !std::isfinite(std::hypot(got.re, got.im));
  const long double unit = Limits::epsilon() * std::abs(want) + Limits::denorm_min();
  return std::abs(Exact(got.re, got.im) - want) <= epsilons * unit;
}

template <class T>
bool same(jt::Complex<T> z, double re, double im) { return identical(z.re, T(re)) && identical(z.im, T(im)); }

template <class T>
void check_values(jt::Complex<T> z, jt::Complex<T> w) {
  const Exact a(z.re, z.im), b(w.re, w.im), one = 1;
  EXPECT(near(z + w, a + b) && near(z - w, a - b) && near(z / w, a / b) && near(jt::conj(z), std::conj(a)));
  EXPECT(near<T>(jt::abs(z), std::abs(a)) && near(jt::sign(z), a / std::abs(a)));
  EXPECT(near(jt::sqrt(z), std::sqrt(a)) && near(jt::rsqrt(z), one / std::sqrt(a)));
  EXPECT(near(jt::log(z), std::log(a)));
  if (std::abs(a) > 700) return;
  EXPECT(near(jt::exp(z), std::exp(a)));
  EXPECT(near(jt::sin(z), std::sin(a)) && near(jt::cos(z), std::cos(a)) && near(jt::tan(z), std::tan(a), 8));
  EXPECT(near(jt::sinh(z), std::sinh(a)) && near(jt::cosh(z), std::cosh(a)) && near(jt::tanh(z), std::tanh(a), 8));
  if (std::abs(a) > 2 || std::abs(b) > 2) return;
  EXPECT(near(z * w, a * b) && near(jt::logistic(z), one / (one + std::exp(-a))));
  EXPECT(near(jt::expm1(z), 2.0L * std::exp(a / 2.0L) * std::sinh(a / 2.0L)));
  EXPECT(near(jt::log1p(z), 2.0L * std::atanh(a / (2.0L + a))));
  EXPECT(near(jt::pow(z, w), std::exp(b * std::log(a)), 6 + 3 * std::abs(b * std::log(a))));
}

template <class T>
void check() {
  using Z = jt::Complex<T>;
  static_assert(sizeof(Z) == 2 * sizeof(T));
  std::mt19937_64 random(1);
  const auto draw = [&](int spread) {
    const auto part = [&] {
      const int exponent = int(random() % (2 * spread)) - spread;
      return T(std::ldexp(std::uniform_real_distribution<double>(-1, 1)(random), exponent));
    };
    return Z{part(), part()};
  };
  for (int spread : {2, 10, std::numeric_limits<T>::max_exponent - 2}) {
    for (int i = 0; i < 4000; ++i) check_values(draw(spread), draw(spread));
  }

  const T inf = jt::inf<T>, huge = std::numeric_limits<T>::max(), tiny = std::numeric_limits<T>::denorm_min();
  EXPECT(same(Z(1, 1) / Z(0), inf, inf) && same(Z(1, 1) / Z(inf, inf), 0, 0) && same(Z(0) / Z(0), NAN, NAN));
  EXPECT(same(jt::sqrt(Z(-4, 0)), 0, 2) && same(jt::sqrt(Z(-4, -T(0))), 0, -2) && same(jt::sqrt(Z(-inf, 1)), 0, inf));
  for (T x : {huge, tiny}) {
    EXPECT(near(jt::sqrt(Z(x, x)), std::sqrt(Exact(x, x))) && near(jt::log(Z(x, x)), std::log(Exact(x, x))));
  }
  EXPECT(same(jt::log(Z(0)), -inf, 0) && same(jt::log(Z(-1, -T(0))), 0, -M_PI) && same(jt::sign(Z(0)), 0, 0));
  EXPECT(same(jt::exp(Z(inf)), inf, 0) && same(jt::exp(Z(1000)), inf, 0) && same(jt::exp(Z(-inf, inf)), 0, 0));
  EXPECT(same(jt::pow(Z(0), Z(0)), 1, 0) && same(jt::pow(Z(0), Z(2)), 0, 0) && same(jt::tanh(Z(1000)), 1, 0));
  EXPECT(Z(1, 2) == Z(1, 2) && Z(1, 2) != Z(1, 3) && Z(jt::nan<T>) != Z(jt::nan<T>));
}

}  // namespace

int main() {
  check<float>();
  check<double>();
  return exit_status();
}
