// The two 8-bit floats. Rounding is to the nearest, and saturates at the largest finite value.
#pragma once

#include <cmath>
#include <cstdint>

#include "core/dtype.h"

namespace xent {

template <int kMantissaBits, int kBias, int kLargestCode>
struct Fp8 {
  static constexpr int kCodesInBinade = 1 << kMantissaBits;

  // These two are for the host, where they stand in for a GPU's instructions.
  static float widen(uint8_t byte) {
    const int code = byte & 0x7f;
    const int exponent = code >> kMantissaBits;
    const int digits = code % kCodesInBinade + (exponent > 0 ? kCodesInBinade : 0);
    const int shift = (exponent > 0 ? exponent : 1) - kBias - kMantissaBits;
    const float size = code > kLargestCode ? NAN : std::ldexp(static_cast<float>(digits), shift);
    return byte == code ? size : -size;
  }

  static uint8_t round(float value) {
    if (std::isnan(value)) return 0x7f;
    const float size = std::fmin(std::fabs(value), widen(kLargestCode));
    const int exponent = std::ilogb(std::fmax(size, widen(kCodesInBinade)));
    const auto digits = std::lrint(std::ldexp(size, kMantissaBits - exponent));
    const auto code = (exponent + kBias - 1) * kCodesInBinade + static_cast<int>(digits);
    return static_cast<uint8_t>(code | (std::signbit(value) ? 0x80 : 0));
  }
};

using E4M3 = Fp8<3, 7, 0x7e>;
using E5M2 = Fp8<2, 15, 0x7b>;

constexpr float kLargestE4M3 = 448;

// The mean of a rounded value over the value, where the logarithms are spread evenly.
constexpr float kMeanRoundingE4M3 = 0.999298F;
constexpr float kMeanRoundingE5M2 = 0.997219F;

// An e5m2 is the upper byte of a float16.
XENT_INLINE float widen_e5m2(uint32_t bytes, int index) {
  return widen(Half{static_cast<uint16_t>((bytes >> 8 * index & 0xff) << 8)});
}

// Returns the largest e5m2 that is not above `value`, which must be in its range and not negative.
XENT_INLINE uint32_t e5m2_below(float value) {
  constexpr float kLeastNormal = 0x1p-14F;
  if (value < kLeastNormal)
    return static_cast<uint32_t>(value * (E5M2::kCodesInBinade / kLeastNormal));
  return (bit_cast<uint32_t>(value) >> 21) - (127 - 15) * E5M2::kCodesInBinade;
}

}  // namespace xent
