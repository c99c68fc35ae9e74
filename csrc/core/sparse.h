// A few entries in each row of the logits' gradient, and what they add to a linear layer's
// gradients. Each sum has a fixed order.
#pragma once

#include <cstdint>

#include "core/dtype.h"

namespace xent {

struct SparseRows {
  int32_t rows = 0;
  int32_t slots = 0;  // in each row
  int32_t classes = 0;
  // These two are rows × slots. An empty slot's class is `classes`, so that it sorts last.
  int32_t* ids = nullptr;
  float* values = nullptr;

  XENT_INLINE int64_t size() const { return int64_t{rows} * slots; }
};

// sums += entries · weight
struct SparseInputGradient {
  SparseRows entries;
  int32_t hidden = 0;
  const BFloat16* linear_weight = nullptr;
  float* sums = nullptr;
};

// Where one class fills a chunk of this many sorted entries, a GPU sums that chunk in advance. So
// a frequent class does not leave all its work to one warp.
constexpr int kSparseChunk = 128;

// sums += entriesᵀ · (row_scales · input)
struct SparseWeightGradient {
  SparseRows entries;              // its ids are sorted, and its values are not
  const int64_t* order = nullptr;  // the slot that each id came from
  int32_t hidden = 0;
  const BFloat16* input = nullptr;
  const float* row_scales = nullptr;
  AnyArray sums;                // float32 or bfloat16
  float* chunk_sums = nullptr;  // scratch, with a row for each whole chunk
};

}  // namespace xent
