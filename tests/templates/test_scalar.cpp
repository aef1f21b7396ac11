// Checks the integer operations against 128-bit arithmetic, and the float ones on their special values.
#include <algorithm>
#include <limits>
#include <random>
#include <type_traits>
#include <vector>

#include "expect.h"
#include "jaxtrans/scalar.h"

namespace {

template <class T>
using Limits = std::numeric_limits<T>;
using Big = __int128;

template <class Int>
std::vector<Int> integers() {
  std::vector<Int> values = {Limits<Int>::min(), Int(Limits<Int>::min() + 1), Limits<Int>::max()};
  for (int x : {-2, -1, 0, 1, 2, 3, 7, 8, 9, 15, 16, 31, 32, 33, 63, 64, 65}) values.push_back(Int(x));
  std::mt19937_64 random(1);
  for (int i = 0; i < 40; ++i) values.push_back(Int(random()));
  return values;
}

template <class Int>
JT_NOINLINE void check_pair(Int a, Int b) {
  using Unsigned = std::make_unsigned_t<Int>;
  constexpr int width = 8 * sizeof(Int);
  const auto product = __uint128_t(Big(a)) * __uint128_t(Big(b));
  EXPECT(jt::wrapping_add(a, b) == Int(Big(a) + b) && jt::wrapping_sub(a, b) == Int(Big(a) - b));
  EXPECT(jt::wrapping_mul(a, b) == Int(product) && jt::mulhi(a, b) == Int(product >> width));
  EXPECT(jt::div(a, b) == Int(b ? Big(a) / b : -1) && jt::rem(a, b) == Int(b ? Big(a) % b : a));
  EXPECT(jt::max(a, b) == std::max(a, b) && jt::min(a, b) == std::min(a, b));
  const int amount = int(std::min<Big>(Unsigned(b), width));
  EXPECT(jt::shift_left(a, b) == Int(__uint128_t(a) << amount));
  EXPECT(jt::shift_right_logical(a, b) == Int(Big(Unsigned(a)) >> amount));
  EXPECT(jt::shift_right_arithmetic(a, b) == Int(Big(std::make_signed_t<Int>(a)) >> amount));
}

template <class Int>
void check_integers() {
  constexpr int width = 8 * sizeof(Int);
  for (Int a : integers<Int>()) {
    for (Int b : integers<Int>()) check_pair(a, b);
    const Big big = a;
    EXPECT(jt::wrapping_neg(a) == Int(-big) && jt::abs(a) == Int(big < 0 ? -big : big));
    EXPECT(jt::sign(a) == Int((big > 0) - (big < 0)) && jt::index_clamp(a, 300) == std::clamp<Big>(big, 0, 300));
    int ones = 0, leading_zeros = width;
    for (int bit = 0; bit < width; ++bit) {
      if (big >> bit & 1) ++ones, leading_zeros = width - 1 - bit;
    }
    EXPECT(jt::popcount(a) == Int(ones) && jt::clz(a) == Int(leading_zeros));
    __uint128_t power = 1;
    for (int exponent = 0; exponent < 70; ++exponent, power *= big) EXPECT(jt::ipow(a, exponent) == Int(power));
    EXPECT(jt::ipow(a, -3) == (big == 1 || big == -1 ? a : 0));
  }
}

template <class T>
std::vector<T> floats() {
  std::vector<T> values;
  for (T x : {T(0), Limits<T>::denorm_min(), T(0.9), T(1), T(2.5), Limits<T>::max(), jt::inf<T>, jt::nan<T>}) {
    values.insert(values.end(), {x, -x});
  }
  for (int e : {7, 8, 15, 16, 31, 32, 63, 64}) {
    const T x = std::ldexp(T(1), e);
    values.insert(values.end(), {x, -x, std::nextafter(x, T(0)), -std::nextafter(x, T(0)), -x - 1});
  }
  return values;
}

template <class Int, class T>
void check_saturate(T x) {
  const Big whole = std::isnan(x) ? 0 : Big(std::clamp<T>(x, -0x1p70, 0x1p70));
  EXPECT(jt::saturate<Int>(x) == std::clamp<Big>(whole, Limits<Int>::min(), Limits<Int>::max()));
}

template <class T, class... Ints>
void check_floats() {
  for (T a : floats<T>()) {
    (check_saturate<Ints>(a), ...);
    EXPECT(identical(jt::sign(a), a == 0 || a != a ? a : std::copysign(T(1), a)));
    for (T b : floats<T>()) {
      const bool unordered = std::isunordered(a, b), a_first = a < b || (a == b && std::signbit(a));
      const T low = unordered ? jt::nan<T> : a_first ? a : b, high = unordered ? jt::nan<T> : a_first ? b : a;
      EXPECT(identical(jt::min(a, b), low) && identical(jt::max(a, b), high));
      EXPECT(identical(jt::from_key(jt::min(jt::min_key(a), jt::min_key(b))), low));
      EXPECT(identical(jt::from_key(jt::max(jt::max_key(a), jt::max_key(b))), high));
    }
  }
  EXPECT(jt::clamp<T>(0, 5, 1) == 1 && jt::clamp<T>(3, 0, 1) == 1 && std::isnan(jt::clamp<T>(0, jt::nan<T>, 1)));
  EXPECT(jt::ipow(T(-2), 5) == -32 && jt::ipow(T(2), -3) == T(0.125) && jt::ipow(jt::nan<T>, 0) == 1);
  EXPECT(jt::ipow(T(-1), Limits<int>::min()) == 1);

  const auto as_half = [](double x) { return jt::reduce_precision(T(x), 5, 10); };
  EXPECT(as_half(2049) == 2048 && as_half(2051) == 2052 && as_half(-65519) == -65504 && as_half(65520) == jt::inf<T>);
  EXPECT(as_half(0x1p-14) == T(0x1p-14) && identical(as_half(-0x1p-15), T(-0.0)) && std::isnan(as_half(NAN)));
  EXPECT(jt::reduce_precision(T(0.1), 11, 52) == T(0.1) && jt::reduce_precision(T(5), 8, 0) == 4);
}

void check_key_reduction() {
  for (int place : {0, 500, 1002}) {
    std::vector<float> row(1003, -1.0f);
    row[place] = -jt::nan<float>;
    jt::Key<float> top = jt::max_key(-jt::inf<float>);
    JT_SIMD_WITH(reduction(max : top))
    for (int i = 0; i < 1003; ++i) top = jt::max(top, jt::max_key(row[i]));
    EXPECT(std::isnan(jt::from_key(top)));
  }
}

template <class... Ints>
void check_all() {
  (check_integers<Ints>(), ...);
  check_floats<float, Ints...>();
  check_floats<double, Ints...>();
}

}  // namespace

int main() {
  check_all<int8_t, int16_t, int32_t, int64_t, uint8_t, uint16_t, uint32_t, uint64_t>();
  check_key_reduction();
  for (jt::Index a = -7; a <= 7; ++a) {
    for (jt::Index b : {-3, -1, 1, 3}) {
      EXPECT(jt::floor_div(a, b) == std::floor(double(a) / b) && jt::floor_div(a, b) * b + jt::floor_mod(a, b) == a);
    }
  }
  return exit_status();
}
