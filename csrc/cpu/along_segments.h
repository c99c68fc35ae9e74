// Writes the partial records of one row's segments, with a vector's lanes along their classes.
#pragma once

#include "core/top_k.h"
#include "cpu/convert.h"

namespace xent::cpu::XENT_ISA {

// One segment's logits, in the accumulator type.
template <class Acc, bool kMayCap>
class SegmentBuffer {
 public:
  XENT_INLINE explicit SegmentBuffer(const Run& run) {
    gather(run, logits_);
    if constexpr (kMayCap) memset(floors_, 0, sizeof floors_);
    for (int32_t index = run.length; index < kSegmentClasses; ++index) leave_out(index);
  }

  XENT_INLINE void leave_out(int32_t index) { logits_[index] = floors_[index] = -INFINITY; }

  // It does not branch, so that it vectorises. `first` is the segment's first class.
  XENT_INLINE void leave_out_top(Candidate<Acc> last, int32_t first) {
    for (int32_t index = 0; index < kSegmentClasses; ++index) {
      const bool stays = last.beats(Candidate<Acc>::of(logits_[index], first + index));
      logits_[index] = stays ? logits_[index] : -INFINITY;
      if constexpr (kMayCap) floors_[index] = stays ? floors_[index] : -INFINITY;
    }
  }

  XENT_INLINE Element<Vector<Acc>> vector_at(int at) const {
    auto element = Element<Vector<Acc>>::of(load(logits_ + at * kLanes<Acc>));
    if constexpr (kMayCap) element.floor = load(floors_ + at * kLanes<Acc>);
    return element;
  }

 private:
  alignas(64) Acc logits_[kSegmentClasses];
  alignas(64) Acc floors_[kSegmentClasses];
};

// With `repeats`, it takes only the segments that hold the top k, and leaves those classes out.
template <Profile kProfile, class Acc>
void walk_segments_as(const SegmentProblem& problem, int64_t row, bool repeats) {
  using V = Vector<Acc>;
  const Problem& loss = problem.loss;
  const Offsets offsets = loss.layout.locate(row);
  if (!read_label<Acc>(loss, offsets).kept()) return;
  const auto formula = formula_of_row<kProfile, V>(loss, offsets.position);
  for (int32_t i = 0; i < (repeats ? segments_to_repeat(problem) : problem.segments()); ++i) {
    const int32_t segment = repeats ? segment_to_repeat(problem, offsets.position, i) : i;
    const int32_t first = segment * kSegmentClasses;
    const int32_t length = std::min(kSegmentClasses, loss.classes - first);
    const int32_t first_class = loss.extras.first_class + first;
    SegmentBuffer<Acc, may_cap(kProfile)> buffer({loss.logits, offsets.logits + first, 1, length});
    problem.left_out.for_each_within(offsets.position, first_class, length,
                                     [&](int32_t index)
                                         XENT_INLINE_LAMBDA { buffer.leave_out(index); });
    if (repeats) buffer.leave_out_top(last_of_top<Acc>(problem, offsets.position), first);

    const auto element_at = [&](int at) XENT_INLINE_LAMBDA { return buffer.vector_at(at); };
    const auto class_of = [&](int at) XENT_INLINE_LAMBDA {
      return count_from<Acc>(first_class + at * kLanes<Acc>);
    };
    constexpr int kCount = kSegmentClasses / kLanes<Acc>;
    auto record = sum_segment<kCount>(formula, largest_logit<kCount>(element_at), element_at,
                                      class_of, Lanes<Acc>{});
    // NOLINTNEXTLINE(misc-const-correctness): it misses the write in a template's lambda.
    Acc* values = problem.partial<Acc>(offsets.position, segment);
    for_each_segment_value(loss.extras.keeps_stats, record,
                           [&](V value) XENT_INLINE_LAMBDA { *values++ = value[0]; });
  }
}

template <class Acc>
void walk_segments_in(const SegmentProblem& problem, int64_t row, bool repeats) {
  problem.loss.extras.capped ? walk_segments_as<Profile::kFull, Acc>(problem, row, repeats)
                             : walk_segments_as<Profile::kLogProbs, Acc>(problem, row, repeats);
}

}  // namespace xent::cpu::XENT_ISA
