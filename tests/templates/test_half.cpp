// Checks every 16-bit value, and the rounding on both sides of every midpoint between two of them.
#include <initializer_list>

#include "expect.h"
#include "jaxtrans/half.h"

namespace {

template <class Small, int MantissaBits, class Round>
void check(Round round) {
  static_assert(sizeof(Small) == 2);
  constexpr int infinity = 0x7fff >> MantissaBits << MantissaBits, bias = infinity >> (MantissaBits + 1);
  const auto value_of = [](int code) {
    const int exponent = code >> MantissaBits, mantissa = code % (1 << MantissaBits);
    return std::ldexp(mantissa + (exponent ? 1 << MantissaBits : 0), (exponent ? exponent : 1) - bias - MantissaBits);
  };
  const auto rounds_to = [&](auto x, int code) {
    const float stored = float(jt::bit_cast<Small>(uint16_t(code)));
    return Small(x).code == code && Small(-x).code == (code | 0x8000) && identical(round(-x), -stored);
  };
  for (int code = 0; code < infinity; ++code) {
    const double value = value_of(code), middle = (value + value_of(code + 1)) / 2;
    EXPECT(double(jt::bit_cast<Small>(uint16_t(code))) == value);
    const auto check_from = [&](auto zero) {
      using T = decltype(zero);
      EXPECT(rounds_to(T(value), code) && rounds_to(T(middle), code + code % 2));
      EXPECT(rounds_to(std::nextafter(T(middle), zero), code));
      EXPECT(rounds_to(std::nextafter(T(middle), jt::inf<T>), code + 1));
    };
    check_from(0.0f);
    check_from(0.0);
  }
  EXPECT(float(jt::bit_cast<Small>(uint16_t(infinity))) == jt::inf<float>);
  for (int code = infinity + 1; code < 0x8000; ++code) EXPECT(std::isnan(float(jt::bit_cast<Small>(uint16_t(code)))));
  EXPECT(rounds_to(jt::inf<float>, infinity) && rounds_to(1e300, infinity) && rounds_to(1e-300, 0));
  for (uint32_t nan : {0x7f800001u, 0x7fffffffu, 0xffffffffu}) EXPECT(std::isnan(round(jt::bit_cast<float>(nan))));
  EXPECT(std::isnan(float(Small(jt::nan<double>))));
}

}  // namespace

int main() {
  check<jt::half, 10>([](auto x) { return jt::round_half(x); });
  check<jt::bfloat16, 7>([](auto x) { return jt::round_bfloat16(x); });
  return exit_status();
}
