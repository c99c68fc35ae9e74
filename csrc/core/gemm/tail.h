// The softmax's tail in FP8, as the GEMM stores it for the FP8 backward pass. The tail is all of a
// row's exponentials but those of the label and the largest few.
//
// Each exponential is one e5m2 byte. The bytes of one row in one class tile share a power-of-two
// scale. e4m3 would be more precise, but its narrow range loses the gradients of rare classes.
#pragma once

#include <cmath>
#include <cstdint>

#include "core/arithmetic.h"
#include "core/fp8.h"
#include "core/gemm/tile.h"

namespace xent::gemm {

// A class tile's largest byte is at most 2 to this power, and more than a quarter of that.
constexpr int kTopExponent = 15;
constexpr float kLargestByte = 1 << kTopExponent;

// The K of one step of the backward GEMMs, in bytes. Three steps cover two class tiles.
constexpr int kFp8Depth = 128;
constexpr int kTailPitchMultiple = 2 * kTileClasses;

// In wgmma's results four threads share a row, and each holds two of every eight columns. Suppose
// each thread stores its part of `kSpan` columns contiguously. This returns the column that is then
// stored at `place`.
template <int kSpan>
XENT_INLINE constexpr int32_t column_at(int32_t place) {
  constexpr int kShare = kSpan / kFragmentsPerRow;
  const int32_t within = place & (kShare - 1);
  return (place & -kSpan) + within / 2 * 8 + (place & (kSpan - 1)) / kShare * 2 + within % 2;
}

// The tail's classes are stored in the order of `column_at`, so that a thread stores 16 bytes at a
// time.
constexpr int kClassSpan = 64;

XENT_INLINE constexpr int32_t class_at(int32_t place) { return column_at<kClassSpan>(place); }

XENT_INLINE constexpr int32_t place_of_class(int32_t index) {
  const int32_t within = index & (kClassSpan - 1);
  return index - within + within % 8 / 2 * (kClassSpan / kFragmentsPerRow) + within / 8 * 2 +
         within % 2;
}

// The power-of-two scale for a row's exponentials, given that the largest is exp(rate·max).
//
// Each row's bytes are also dithered by a factor between ½ and 1. Without that, tokens with the
// same context would round alike, and their errors would add up in the weight's gradient.
struct TailExponent {
  float exponent;
  float to_byte;  // turns exp(z − max) into the value of its byte

  XENT_INLINE TailExponent(int64_t row, float max, float rate) {
    constexpr uint32_t kGoldenRatio = 0x9e3779b9;  // its multiples spread evenly
    const float dither = static_cast<float>(static_cast<uint32_t>(row) * kGoldenRatio) * 0x1p-32F;
    const float binary_rate = rate * Exponential<float>::kLog2E;
    exponent = std::ceil(Math<float>::rounded_product(max, binary_rate));
    // The fraction lies in (−1, 0], unless the product is too large to have one.
    const float fraction = Math<float>::multiply_add(max, binary_rate, -exponent);
    to_byte =
        Math<float>::exp2(std::fmin(std::fmax(fraction, -2.0F), 0.0F) + (kTopExponent - dither));
  }
};

// The factors that backward computes for each row. A byte's gradient is byte·`of_tile`·the row's
// scale.
struct alignas(8) TailRow {
  float exponent = INFINITY;  // the TailExponent of the whole row's max
  float factor = 0;           // not negative

  XENT_INLINE float of_tile(float tile_exponent) const {
    return Math<float>::exp2(tile_exponent - exponent) * factor;
  }
};

struct Tail {
  int32_t rows = 0;
  int32_t classes = 0;
  // rows × pitch. The bytes are 0 for the label, exact entries, ignored rows and past the last
  // class.
  uint8_t* bytes = nullptr;
  float* exponents = nullptr;  // class tiles × padded rows; −inf for an ignored row
  TailRow* of_rows = nullptr;  // backward only

  XENT_INLINE int32_t class_tiles() const { return ceil_div(classes, kTileClasses); }
  XENT_INLINE int32_t places() const { return class_tiles() * kTileClasses; }
  XENT_INLINE int32_t pitch() const { return round_up(classes, kTailPitchMultiple); }
  XENT_INLINE int32_t padded_rows() const { return round_up(rows, kTileRows); }

  XENT_INLINE uint8_t* bytes_of(int64_t row) const { return bytes + row * pitch(); }

  XENT_INLINE float* exponents_of(int64_t class_tile) const {
    return exponents + class_tile * padded_rows();
  }
};

constexpr int64_t tail_exponents(int64_t rows, int64_t classes) {
  return ceil_div<int64_t>(classes, kTileClasses) * round_up<int64_t>(rows, kTileRows);
}

}  // namespace xent::gemm
