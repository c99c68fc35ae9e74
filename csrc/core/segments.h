// The record of a row without some of its classes: a list of ids, or the row's top k.
//
// A row is cut into segments, and each is summed into a partial record under its own max. So the
// classes that remain keep their precision however far they lie below the others, and leaving a
// class out changes only its own segment.
//
// A `Group` is as in gemm/rows.h, or the lanes of a SIMD vector.
#pragma once

#include <cmath>
#include <cstdint>
#include <type_traits>

#include "core/gemm/tile.h"
#include "core/sorted_ids.h"
#include "core/summed_row.h"

namespace xent {

// A segment is as wide as the GEMM's tile, so that its epilogue can write the partial records.
constexpr int kSegmentClasses = gemm::kTileClasses;

// The values of a partial record: the largest logit, the max and two sums, then what the stats add.
XENT_INLINE constexpr int segment_values(bool keeps_stats) { return keeps_stats ? 6 : 4; }

struct SegmentProblem {
  Problem loss;              // a slice with labels, whose classes are adjacent
  void* partials = nullptr;  // rows × segments × values, of the accumulator type
  bool has_partials = false;

  // It leaves out either these, or the top k.
  SortedIds left_out;
  int32_t k = 0;
  int64_t* top_indices = nullptr;  // these two are rows × k, with the largest first
  void* top_logits = nullptr;

  XENT_INLINE int32_t segments() const { return ceil_div(loss.classes, kSegmentClasses); }

  template <class Acc>
  XENT_INLINE Acc* partial(int64_t position, int32_t segment) const {
    return static_cast<Acc*>(partials) +
           (position * segments() + segment) * segment_values(loss.extras.keeps_stats);
  }
};

// Calls `visit` with each value of a partial record, in the order in which they are stored.
template <class RowRecord, class Visit>
XENT_INLINE void for_each_segment_value(bool keeps_stats, RowRecord& record, const Visit& visit) {
  const auto each = [&](auto&... values) XENT_INLINE_LAMBDA { (visit(values), ...); };
  each(record.argmax.logit, record.max, record.rest, record.peaks);
  if (keeps_stats) each(record.moment, record.argmax.precedence);
}

template <int kCount, class ElementAt>
XENT_INLINE auto largest_logit(const ElementAt& element_at) {
  using V = decltype(element_at(0).logit);
  V largest = splat<V>(-INFINITY);
  XENT_UNROLL
  for (int i = 0; i < kCount; ++i) largest = Math<V>::max(element_at(i).logit, largest);
  return largest;
}

// Returns a segment's partial record. Each member of the group holds `kCount` of its elements, in
// rising order of their classes, and gives the largest of their logits. A top-k passes nullptr for
// `class_of`. It needs no stats, and counts no peaks, since the row's max is never in its rest.
template <int kCount, class RowFormula, class V, class ElementAt, class ClassOf, class Group>
XENT_INLINE auto sum_segment(const RowFormula& formula, V own_largest, const ElementAt& element_at,
                             [[maybe_unused]] const ClassOf& class_of, const Group& group) {
  constexpr int kBatch = kCount % 8 == 0 ? 8 : 4;
  const V largest = group.max(own_largest);

  auto record = RowFormula::RowRecord::empty();
  record.max = Math<V>::max(formula.value_of(largest), lowest<V>());
  XENT_UNROLL
  for (int first = 0; first < kCount; first += kBatch) {
    Element<V> batch[kBatch];
    XENT_UNROLL
    for (int i = 0; i < kBatch; ++i) batch[i] = element_at(first + i);
    if constexpr (std::is_null_pointer_v<ClassOf>) {
      formula.add_without_stats(record, batch);
    } else {
      formula.add(
          record, batch, [](auto& /*terms*/) XENT_INLINE_LAMBDA {},
          [&](int i) XENT_INLINE_LAMBDA { return class_of(first + i); });
    }
  }
  if constexpr (std::is_null_pointer_v<ClassOf>) {
    group.sum(record.rest);
  } else {
    record.add_sums_across(group);
  }
  record.argmax.logit = largest;
  return record;
}

// Merges a row's other slices and its partial records into its slice record.
template <class Acc, class Group>
XENT_INLINE void merge_segments(const SegmentProblem& problem, int64_t row, const Group& group) {
  const Problem& loss = problem.loss;
  const Offsets offsets = loss.layout.locate(row);
  const auto formula = formula_of_row<Profile::kFull, Acc>(loss, offsets.position);
  using RowRecord = typename decltype(formula)::RowRecord;
  SliceRecord<RowRecord, Acc> whole{RowRecord::empty(), -INFINITY};
  const int32_t segments = read_label<Acc>(loss, offsets).kept() ? problem.segments() : 0;
  for (int32_t segment = group.rank(); segment < segments; segment += group.size()) {
    RowRecord partial = RowRecord::empty();
    const Acc* values = problem.partial<Acc>(offsets.position, segment);
    for_each_segment_value(loss.extras.keeps_stats, partial,
                           [&](Acc& value) XENT_INLINE_LAMBDA { value = *values++; });
    whole.record.merge(partial, formula.rate());
  }
  whole.record.merge_across(group, formula.rate());
  if (group.rank() == 0) whole.join(loss, offsets.position, formula.rate());
}

}  // namespace xent
