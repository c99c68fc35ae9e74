// A slice is a range of a row's classes: one tile of a linear layer's logits, or one rank's shard.
//
// A forward pass over a slice merges its record with those of the other slices that it is given,
// stores the result, and computes the loss from that. So the pass that sees the last slice gives
// the whole row's loss. A backward pass sums nothing, and reads the stored record.
#pragma once

#include <cstdint>
#include <cstring>

#include "core/problem.h"
#include "core/record.h"

namespace xent {

// The size of a stored SliceRecord, in values of the accumulator type.
constexpr int kSliceRecordValues = 9;

template <class RowRecord, class V>
struct SliceRecord {
  using Acc = typename Math<V>::Scalar;

  RowRecord record;
  V label_logit;  // −inf where the label is in another slice

  // Turns this slice's record into the whole row's. If V is a vector, all its lanes are equal.
  XENT_INLINE void join(const Problem& problem, int64_t position, V rate) {
    if (problem.extras.slice_records == nullptr) return;
    if (!problem.computes_loss()) return load(problem, position);
    merge_others(problem, position, rate);
    store(problem, position);
  }

  XENT_INLINE void load(const Problem& problem, int64_t position) {
    load(stored(problem, position));
  }

  XENT_INLINE void store(const Problem& problem, int64_t position) {
    store(stored(problem, position));
  }

  XENT_INLINE void store(Acc* values) {
    for_each_value([&](const V& value)
                       XENT_INLINE_LAMBDA { memcpy(values++, &value, sizeof(Acc)); });
  }

  XENT_INLINE void merge_others(const Problem& problem, int64_t position, V rate) {
    const Extras& extras = problem.extras;
    XENT_NO_UNROLL
    for (int slice = 0; slice < extras.other_slices; ++slice) {
      SliceRecord other{RowRecord::empty(), V{}};
      other.load(static_cast<const Acc*>(extras.other_slice_records) +
                 (slice * problem.rows + position) * kSliceRecordValues);
      record.merge(other.record, rate);
      label_logit = label_logit == splat<V>(-INFINITY) ? other.label_logit : label_logit;
    }
  }

 private:
  static XENT_INLINE Acc* stored(const Problem& problem, int64_t position) {
    return static_cast<Acc*>(problem.extras.slice_records) + position * kSliceRecordValues;
  }

  // Each value has the same position for every loss type, since the slices of one row may take
  // different kernels.
  template <class Visit>
  XENT_INLINE void for_each_value(const Visit& visit) {
    const auto each = [&](auto&... values) XENT_INLINE_LAMBDA { (visit(values), ...); };
    each(label_logit, record.max, record.rest, record.peaks, record.mass, record.dot);
    if constexpr (RowRecord::kHasStats) {
      each(record.moment, record.argmax.logit, record.argmax.precedence);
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
