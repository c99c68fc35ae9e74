// A row that is never at hand whole is walked in slices of its classes, from first to last. Each
// forward pass adds to what the row has come to, and gives the results as if the row ended there.
// A backward pass sums nothing, and works from what the last forward pass left.
#pragma once

#include <cstdint>
#include <cstring>

#include "core/problem.h"
#include "core/record.h"

namespace xent {

// Accumulators for each row, in `Extras::carries`.
constexpr int kCarryValues = 9;

template <Profile kProfile, class V>
struct Carry {
  using Acc = typename Math<V>::Scalar;
  using RowRecord = Record<kProfile, V>;

  RowRecord record;
  V label_logit;

  // Turns what one slice came to into what the row has. In a vector, every lane holds the same.
  XENT_INLINE void join(const Problem& problem, int64_t position, bool has_label, V rate) {
    if (problem.extras.carries == nullptr) return;
    Acc* values = static_cast<Acc*>(problem.extras.carries) + position * kCarryValues;
    if (!problem.computes_loss()) return load(values);
    if (problem.extras.first_class > 0) {
      Carry earlier{RowRecord::empty(), V{}};
      earlier.load(values);
      record.merge(earlier.record, rate);
      if (!has_label) label_logit = earlier.label_logit;
    }
    for_each_value([&](const V& value)
                       XENT_INLINE_LAMBDA { memcpy(values++, &value, sizeof(Acc)); });
  }

 private:
  // Each has its place in every profile, since the slices of a row may take different kernels.
  template <class Visit>
  XENT_INLINE void for_each_value(const Visit& visit) {
    const auto each = [&](auto&... values) XENT_INLINE_LAMBDA { (visit(values), ...); };
    each(label_logit, record.max, record.rest, record.peaks, record.mass, record.dot);
    if constexpr (RowRecord::kHasStats) {
      each(record.moment, record.leader.logit, record.leader.precedence);
    }
  }

  XENT_INLINE void load(const Acc* values) {
    for_each_value([&](V& value) XENT_INLINE_LAMBDA { value = splat<V>(*values++); });
    if constexpr (!RowRecord::kCountsPeaks) {
      record.rest += record.peaks;
      record.peaks = V{};
    }
  }
};

}  // namespace xent
