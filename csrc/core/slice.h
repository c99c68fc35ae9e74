// A row that is never at hand whole, as in tiles of a product or on several ranks, is walked in
// slices of its classes. A forward pass joins its slice with what others came to, keeps the result,
// and gives the loss as if that were the whole row. A backward pass sums nothing, and works from
// what the last forward pass kept.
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
  V label_logit;  // −inf where the label is in another slice

  // Turns what one slice came to into what the row has. In a vector, every lane holds the same.
  XENT_INLINE void join(const Problem& problem, int64_t position, V rate) {
    const Extras& extras = problem.extras;
    if (extras.carries == nullptr) return;
    Acc* values = static_cast<Acc*>(extras.carries) + position * kCarryValues;
    if (!problem.computes_loss()) return load(values);
    XENT_NO_UNROLL
    for (int slice = 0; slice < extras.other_slices; ++slice) {
      Carry other{RowRecord::empty(), V{}};
      other.load(static_cast<const Acc*>(extras.other_carries) +
                 (slice * problem.rows + position) * kCarryValues);
      record.merge(other.record, rate);
      label_logit = label_logit == splat<V>(-INFINITY) ? other.label_logit : label_logit;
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
