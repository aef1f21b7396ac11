// The 16-bit floating types. They only store: kernels compute in float and round where JAX rounds.
#ifndef JAXTRANS_HALF_H
#define JAXTRANS_HALF_H

#include "jaxtrans/config.h"
#include "jaxtrans/scalar.h"

namespace jt {

// The bits of a narrow float, from which a table of them is made at compile time.
struct Code {
  uint16_t bits;
};

namespace detail {

// Rounds an inexact value to the neighbour with an odd last bit, so that rounding it again to fewer bits gives what
// rounding once would.
JT_INLINE float round_to_odd(double x) {
  const float nearest = float(x);
  const uint32_t toward_zero = bits(nearest) - (abs(double(nearest)) > abs(x));
  return bit_cast<float>(toward_zero | (double(nearest) != x));
}

JT_INLINE uint32_t shift_right_to_even(uint32_t x, int count) {
  return (x + ((uint32_t(1) << (count - 1)) - 1) + (x >> count & 1)) >> count;
}

struct HalfFormat {
  static constexpr uint32_t rebias = uint32_t(127 - 15) << 23;

  static JT_INLINE uint32_t encode(float x) {
    const float size = abs(x);
    // The last bit of a float near 1/2 is worth the smallest subnormal half.
    const uint32_t subnormal = bits(size + 0.5f) - bits(0.5f);
    const uint32_t normal = min<uint32_t>(shift_right_to_even(bits(size) - rebias, 13), 0x7c00);
    const uint32_t number = size < 0x1p-14f ? subnormal : normal;
    return (bits(x) >> 16 & 0x8000) | (x != x ? 0x7e00 : number);
  }

  static JT_INLINE float decode(uint32_t code) {
    const uint32_t size = code & 0x7fff, normal = (size << 13) + (size >= 0x7c00 ? 2 * rebias : rebias);
    const uint32_t subnormal = bits(bit_cast<float>(bits(0.5f) + size) - 0.5f);
    return bit_cast<float>((code & 0x8000) << 16 | (size < 0x400 ? subnormal : normal));
  }
};

struct Bfloat16Format {
  static JT_INLINE uint32_t encode(float x) { return x != x ? bits(x) >> 16 | 0x40 : shift_right_to_even(bits(x), 16); }
  static JT_INLINE float decode(uint32_t code) { return bit_cast<float>(code << 16); }
};

// Conversions are explicit, and round to nearest even.
template <class Format>
struct Float16 {
  uint16_t code;

  Float16() = default;
  constexpr JT_INLINE Float16(Code given) : code(given.bits) {}
  JT_INLINE explicit Float16(float x) : code(uint16_t(Format::encode(x))) {}
  JT_INLINE explicit Float16(double x) : Float16(round_to_odd(x)) {}
  JT_INLINE explicit operator float() const { return Format::decode(code); }
  JT_INLINE explicit operator double() const { return Format::decode(code); }
};

}  // namespace detail

using half = detail::Float16<detail::HalfFormat>;
using bfloat16 = detail::Float16<detail::Bfloat16Format>;

// The nearest value that the 16-bit type holds.
JT_INLINE float round_half(float x) { return detail::HalfFormat::decode(detail::HalfFormat::encode(x)); }
JT_INLINE float round_half(double x) { return round_half(detail::round_to_odd(x)); }
JT_INLINE float round_bfloat16(float x) { return detail::Bfloat16Format::decode(detail::Bfloat16Format::encode(x)); }
JT_INLINE float round_bfloat16(double x) { return round_bfloat16(detail::round_to_odd(x)); }

}  // namespace jt

#endif  // JAXTRANS_HALF_H
