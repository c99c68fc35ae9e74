// Writes the partial records of one row's segments, with a vector's lanes along their classes.
#pragma once

#include "core/top_k.h"
#include "cpu/convert.h"

namespace xent::cpu::XENT_ISA {

// With `repeats`, it takes only the segments that hold the top k, and leaves those classes out.
template <Profile kProfile, class Acc>
void walk_segments_as(const SegmentProblem& problem, int64_t row, bool repeats) {
  using V = Vector<Acc>;
  constexpr int kWidth = kLanes<Acc>;
  const Problem& loss = problem.loss;
  const Offsets offsets = loss.layout.locate(row);
  if (!read_label<Acc>(loss, offsets).kept()) return;
  const auto formula = tempered_formula<kProfile, V>(loss, offsets.position);
  alignas(64) Acc logits[kSegmentClasses];
  alignas(64) Acc floors[kSegmentClasses];
  const auto leave_out = [&](int32_t index)
                             XENT_INLINE_LAMBDA { logits[index] = floors[index] = -INFINITY; };

  for (int32_t i = 0; i < (repeats ? segments_to_repeat(problem) : problem.segments()); ++i) {
    const int32_t segment = repeats ? segment_to_repeat(problem, offsets.position, i) : i;
    const int32_t first = segment * kSegmentClasses;
    const int32_t length = std::min(kSegmentClasses, loss.classes - first);
    const int32_t first_class = loss.extras.first_class + first;
    gather<Acc>({loss.logits, offsets.logits + first, 1, length}, logits);
    if constexpr (may_cap(kProfile)) memset(floors, 0, sizeof floors);
    for (int32_t index = length; index < kSegmentClasses; ++index) leave_out(index);
    problem.left_out.for_each_within(offsets.position, first_class, length, leave_out);
    if (repeats) {
      const auto last = last_of_top<Acc>(problem, offsets.position);
      for (int32_t index = 0; index < length; ++index) {
        const bool stays = last.beats(Candidate<Acc>::of(logits[index], first + index));
        logits[index] = stays ? logits[index] : -INFINITY;
        if constexpr (may_cap(kProfile)) floors[index] = stays ? floors[index] : -INFINITY;
      }
    }

    const auto element_at = [&](int at) XENT_INLINE_LAMBDA {
      auto element = Element<V>::of(load(logits + at * kWidth));
      if constexpr (may_cap(kProfile)) element.floor = load(floors + at * kWidth);
      return element;
    };
    const auto class_of = [&](int at) XENT_INLINE_LAMBDA {
      return count_from<Acc>(first_class + at * kWidth);
    };
    auto record =
        sum_segment<kSegmentClasses / kWidth>(formula, element_at, class_of, Lanes<Acc>{});
    // NOLINTNEXTLINE(misc-const-correctness): it misses the write in a template's lambda.
    Acc* values = problem.partial<Acc>(offsets.position, segment);
    for_each_segment_value(loss, record, [&](V value) XENT_INLINE_LAMBDA { *values++ = value[0]; });
  }
}

template <class Acc>
void walk_segments_in(const SegmentProblem& problem, int64_t row, bool repeats) {
  problem.loss.extras.capped ? walk_segments_as<Profile::kFull, Acc>(problem, row, repeats)
                             : walk_segments_as<Profile::kLogProbs, Acc>(problem, row, repeats);
}

}  // namespace xent::cpu::XENT_ISA
