// Measures each math function against the C library at higher precision, in a SIMD loop and one value at a time.
// Usage: test_math [--long | --exhaustive] [NAME...]. JAXTRANS_EXHAUSTIVE in the environment sets --exhaustive.
#include "jaxtrans/math.h"

#include <algorithm>
#include <cstdlib>
#include <limits>
#include <random>
#include <set>
#include <string>
#include <type_traits>
#include <vector>

#include "expect.h"

namespace {

bool exhaustive = std::getenv("JAXTRANS_EXHAUSTIVE");
bool long_run = false;
std::set<std::string> chosen;
constexpr int batch = 1 << 15;

template <class T>
using Limits = std::numeric_limits<T>;
template <class T>
using Exact = std::conditional_t<sizeof(T) == 4, double, long double>;
// Where long double is only a double, the reference has an error of its own.
template <class T>
constexpr double reference_error = Limits<Exact<T>>::digits > Limits<T>::digits ? 0 : 2;

template <class T>
double ulps(T got, Exact<T> want) {
  if (identical(got, T(want)) && (!std::isfinite(got) || got == 0)) return 0;
  if (std::isnan(got) || std::isnan(want) || std::isinf(want) || want == 0) return INFINITY;
  if (std::signbit(got) != std::signbit(want)) return INFINITY;
  const Exact<T> value = std::isinf(got) ? std::copysign(std::ldexp(Exact<T>(1), Limits<T>::max_exponent), want) : got;
  const int exponent = std::max(std::ilogb(want), Limits<T>::min_exponent - 1);
  return double(std::ldexp(std::abs(value - want), Limits<T>::digits - 1 - exponent));
}

// Zeros, ends of ranges, seams between formulas, and the numbers nearest to a multiple of pi/2, with their neighbours.
template <class T>
std::vector<T> landmarks() {
  std::vector<T> values = {Limits<T>::quiet_NaN()};
  for (T x : std::initializer_list<T>{
           0, T(0.5), T(0.75), 1, T(1.5), 2, T(2.5), 3, 4, 6, 20, 40, 89, 90, 105, 128, 150, 710, 711, 746, 1024, 1075,
           0x1p23, 0x1p24, 0x1p52, 0x1p53, 0x1p84, T(1.5707963267948966), T(3.141592653589793), T(252.89820861816406),
           T(16367173 * 0x1p72), T(sizeof(T) == 8 ? 6381956970095103 * 0x1p797 : 1), Limits<T>::epsilon() / 4,
           Limits<T>::min(), Limits<T>::max(), std::log(Limits<T>::max())}) {
    const T below = std::nextafter(x, T(0)), above = std::nextafter(x, jt::inf<T>);
    values.insert(values.end(), {below, x, above, -below, -x, -above});
  }
  return values;
}

template <class T>
T draw(std::mt19937_64& random) {
  const double unit = std::uniform_real_distribution<double>(-1, 1)(random);
  switch (random() % 5) {
    case 0: return jt::bit_cast<T>(jt::detail::Unsigned<T>(random()));
    case 1: return T(std::ldexp(unit, int(random() % 12)));
    case 2: return T(2 * unit);
    case 3: return T(1 + std::ldexp(unit, -int(random() % Limits<T>::digits)));
    default: return T(std::round(std::ldexp(unit, int(random() % 40))) * 1.5707963267948966192L);
  }
}

template <class T>
struct Subject {
  const char* name;
  int arity;
  void (*loop)(const T*, const T*, T*, int);
  T (*one)(T, T);
  Exact<T> (*reference)(Exact<T>, Exact<T>);
};

template <class T>
struct Worst {
  double error = 0;
  T x = 0, y = 0;

  void measure(const Subject<T>& f, const std::vector<T>& xs, const std::vector<T>& ys) {
    std::vector<T> results(xs.size());
    f.loop(xs.data(), ys.data(), results.data(), int(xs.size()));
    for (size_t i = 0; i < xs.size(); ++i) {
      const Exact<T> want = f.reference(xs[i], ys[i]);
      const T alone = f.one(xs[i], ys[i]);
      const double found = std::max(ulps(results[i], want), identical(alone, results[i]) ? 0 : ulps(alone, want));
      if (found > error) *this = {found, xs[i], ys[i]};
    }
  }
};

template <class T>
void check(const Subject<T>& f, double allowed) {
  if (!chosen.empty() && !chosen.count(f.name)) return;
  Worst<T> worst;
  const std::vector<T> marks = landmarks<T>();
  for (T y : f.arity == 2 ? marks : std::vector<T>{0}) worst.measure(f, marks, std::vector<T>(marks.size(), y));
  std::mt19937_64 random(1);
  std::vector<T> xs(batch), ys(batch);
  const bool every_float = exhaustive && sizeof(T) == 4 && f.arity == 1;
  for (uint32_t round = 0; round < (every_float ? 1 << 17 : exhaustive || long_run ? 128 : 1); ++round) {
    for (int i = 0; i < batch; ++i) {
      xs[i] = every_float ? jt::bit_cast<float>(round * batch + i) : draw<T>(random);
      if (f.arity == 1) continue;
      // Every other pair spreads x^y over the whole range of T.
      const double span = std::uniform_real_distribution<double>(-1.1, 1.1)(random) * Limits<T>::max_exponent;
      ys[i] = i % 2 ? draw<T>(random) : T(span / std::log2(std::abs(xs[i])));
    }
    worst.measure(f, xs, ys);
  }
  const bool passed = worst.error <= allowed + reference_error<T>;
  std::printf("%-10s %-6s %5.2f ULP at %.17g", f.name, sizeof(T) == 4 ? "float" : "double", worst.error, worst.x);
  if (f.arity == 2) std::printf(", %.17g", worst.y);
  std::puts(passed ? "" : "  FAILED");
  failed_expectations += !passed;
}

#define CHECK(name, arity, ours, theirs, allowed)                          \
  check<T>({name, arity,                                                   \
            [](const T* xs, const T* ys, T* results, int n) {              \
              JT_SIMD for (int i = 0; i < n; ++i) {                        \
                [[maybe_unused]] const T x = xs[i], y = ys[i];             \
                results[i] = ours;                                         \
              }                                                            \
            },                                                             \
            [](T x, [[maybe_unused]] T y) { return ours; },                \
            [](Exact<T> x, [[maybe_unused]] Exact<T> y) { return Exact<T>(theirs); }}, \
           allowed)
#define UNARY(name, allowed) CHECK(#name, 1, jt::name(x), std::name(x), allowed)
#define BINARY(name, allowed) CHECK(#name, 2, jt::name(x, y), std::name(x, y), allowed)

template <class T>
T first_of(void (*each)(jt::Index, const T*, T*), T x) {
  T xs[19] = {x}, ys[19];
  each(19, xs, ys);
  return ys[0];
}

template <class T>
void check_all() {
  UNARY(exp, 1.5);
  UNARY(exp2, 1.5);
  UNARY(expm1, 2.5);
  UNARY(log, 1.5);
  UNARY(log2, 2);
  UNARY(log1p, 2);
  UNARY(tanh, 3.5);
  UNARY(sinh, 2.5);
  UNARY(cosh, 2);
  UNARY(asinh, 2.5);
  UNARY(acosh, 2.5);
  UNARY(atanh, 2.5);
  UNARY(cbrt, 1.5);
  BINARY(hypot, 1.5);
  CHECK("rem", 2, jt::rem(x, y), std::fmod(T(x), T(y)), 0);
  if constexpr (jt::detail::reduces_inline<T>) {
    UNARY(sin, 3);
    UNARY(cos, 3);
    UNARY(tan, 5);
    CHECK("sin_each", 1, first_of(jt::sin_each<T>, x), std::sin(x), 3);
    CHECK("cos_each", 1, first_of(jt::cos_each<T>, x), std::cos(x), 3);
  } else {
    // These are the C library's, whose error is its own: glibc 2.36 is 8 ULP off at the hardest argument.
    CHECK("sin", 1, jt::sin(x), std::sin(T(x)), 0);
    CHECK("cos", 1, jt::cos(x), std::cos(T(x)), 0);
    CHECK("tan", 1, jt::tan(x), std::sin(T(x)) / std::cos(T(x)), 0);
  }
  UNARY(asin, 2.5);
  UNARY(acos, 2);
  UNARY(atan, 2.5);
  UNARY(erf, sizeof(T) == 4 ? 6 : 2);
  UNARY(erfc, 5);
  BINARY(pow, 2.5);
  BINARY(atan2, 3);
  CHECK("logistic", 1, jt::logistic(x), 1 / (1 + std::exp(-x)), 3);
  CHECK("rsqrt", 1, jt::rsqrt(x), 1 / std::sqrt(x), 1.5);
  UNARY(sqrt, 0.5);
  UNARY(floor, 0);
  UNARY(ceil, 0);
  UNARY(round, 0);
  CHECK("round_even", 1, jt::round_even(x), std::nearbyint(x), 0);
}

template <class T>
void check_wrappers() {
  EXPECT(jt::hypot(T(3), T(4)) == 5);
  for (int root = -100; root <= 100; ++root) EXPECT(jt::cbrt(T(root * root * root)) == T(root));
  EXPECT(jt::nextafter(T(0), T(-1)) == -Limits<T>::denorm_min());
  const T step = Limits<T>::epsilon();
  EXPECT(jt::fma(1 + step, 1 - step, T(-1)) == -step * step);
  for (T x : landmarks<T>()) EXPECT(jt::is_finite(x) == std::isfinite(x) && jt::is_nan(x) == std::isnan(x));
  // Programs rely on these being exact.
  EXPECT(jt::exp(T(0)) == 1 && jt::cos(T(0)) == 1 && jt::cosh(T(0)) == 1 && jt::erfc(T(0)) == 1);
  EXPECT(jt::logistic(T(0)) == T(0.5) && jt::tanh(T(19.5)) == 1 && jt::erf(T(5.99)) == 1);
  for (int e = Limits<T>::min_exponent - Limits<T>::digits; e < Limits<T>::max_exponent; ++e) {
    const T power = std::ldexp(T(1), e);
    EXPECT(jt::exp2(T(e)) == power && jt::log2(power) == T(e) && jt::pow(T(2), T(e)) == power);
  }
}

}  // namespace

int main(int count, char** arguments) {
  chosen.insert(arguments + 1, arguments + count);
  exhaustive |= chosen.erase("--exhaustive");
  long_run = chosen.erase("--long");
  check_all<float>();
  check_all<double>();
  check_wrappers<float>();
  check_wrappers<double>();
  return exit_status();
}
