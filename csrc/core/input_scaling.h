// Multiplies each token's hidden state by its row's scale. The gradient of the logits is
// scale·tile, so the weight's is tileᵀ·(scale·input).
#pragma once

#include <cfloat>
#include <cstdint>

#include "core/arithmetic.h"
#include "core/dtype.h"

namespace xent {

// For the bias, each token's input is a 1. Its product is written as this many parts, which add up
// to it more exactly than one 16-bit float could. A GEMM wants no fewer columns.
constexpr int kScaleParts = 8;

struct InputScaling {
  int64_t rows = 0;
  int64_t result_rows = 0;  // the rest are zeros
  int32_t columns = 0;
  DType dtype = DType::kBFloat16;
  const void* input = nullptr;  // null for the bias
  const float* row_scales = nullptr;
  void* result = nullptr;

  // Float16 is too narrow for the products, so all of a sum's are divided by one power of two.
  const Half* sizes = nullptr;          // the largest magnitude in each row of the input
  const float* last_divisor = nullptr;  // that of the sum's earlier tiles, if it has any
  float* divisors = nullptr;            // gets this tile's, and then the last one over that

  // Every block finds the same value. The `Group` is its threads.
  template <class Group>
  XENT_INLINE float choose_divisor(const Group& group) const {
    if (divisors == nullptr) return 1;
    float largest = 0x1p-110F;
    for (int64_t row = group.rank(); row < rows; row += group.size()) {
      const float product = row_scales[row] * (sizes != nullptr ? widen(sizes[row]) : 1);
      // This ignores a NaN, as fmax would. GCC 12 for aarch64 crashes when it vectorises fmax here.
      largest = product > largest ? product : largest;
    }
    largest = group.max(largest);
    // A change costs a pass over the sums, so a new divisor leaves room for four times as much.
    constexpr float kLargestFloat16 = 65504;
    if (last_divisor != nullptr && largest <= *last_divisor * kLargestFloat16) return *last_divisor;
    return power_of_two_below(largest) * 0x1p-13F;
  }

  XENT_INLINE void write_divisors(float divisor) const {
    if (divisors == nullptr) return;
    divisors[0] = divisor;
    divisors[1] = last_divisor != nullptr ? *last_divisor / divisor : 1;
  }

  // Returns 0 for a row that must not be read: an ignored one may hold NaN.
  XENT_INLINE float factor(int64_t row, float divisor) const {
    const float factor = row < rows ? row_scales[row] / divisor : 0;
    return divisors != nullptr && factor > FLT_MAX ? FLT_MAX : factor;  // of a row of zeros
  }

  template <class T>
  static XENT_INLINE void write_parts(T* parts, float factor) {
    write(parts, 0, factor);
    write(parts, 1, factor - widen(parts[0]));
    for (int i = 2; i < kScaleParts; ++i) parts[i] = {};
  }
};

}  // namespace xent
