// What the GEMM's epilogue computes for a top-k. Each class tile is one segment of segments.h.
#pragma once

#include <cmath>
#include <cstdint>

#include "core/gemm/problem.h"
#include "core/segments.h"

namespace xent::gemm {

// Writes the partial record of a row's class tile, if `writes`. Each member of the group holds
// `kCount` logits, of which those from `count` on lie past the last class and must be −inf.
template <Profile kProfile, int kCount, class LogitAt, class Group>
XENT_INLINE void store_segment(const GemmProblem& problem, int64_t row, int32_t class_tile,
                               const LogitAt& logit_at, int count, const Group& group,
                               bool writes) {
  const auto element_at = [&](int i) XENT_INLINE_LAMBDA {
    return Element<float>{logit_at(i), 0, 1, Element<float>::floor_if(i < count)};
  };
  const auto formula = formula_of_row<kProfile>(problem.loss, row);
  auto record =
      sum_segment<kCount>(formula, largest_logit<kCount>(element_at), element_at, nullptr, group);
  if (!writes) return;
  // NOLINTNEXTLINE(misc-const-correctness): it misses the write in a template's lambda.
  float* values =
      problem.scratch + (row * problem.class_tiles() + class_tile) * segment_values(false);
  for_each_segment_value(false, record, [&](float value) XENT_INLINE_LAMBDA { *values++ = value; });
}

}  // namespace xent::gemm
