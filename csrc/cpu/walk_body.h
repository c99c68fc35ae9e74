// Chooses the walk. Include it once, after defining XENT_ISA and XENT_VECTOR_BYTES.
#pragma once

#include "cpu/simd.h"

#include "core/losses/cross_entropy.h"
#include "core/losses/divergence.h"
#include "core/losses/pointwise_losses.h"
#include "core/losses/softmax.h"
#include "cpu/across_rows.h"
#include "cpu/along_classes.h"
#include "cpu/along_pairs.h"
#include "cpu/along_points.h"
#include "cpu/along_segments.h"
#include "cpu/register_softmax.h"

namespace xent::cpu::XENT_ISA {

// Below this many classes, the work done once a row outweighs gathering rows into lanes.
template <class Loss>
constexpr int kShortRow = Loss::kUsesMax ? 64 : 16;

template <class Loss>
bool suits_panels(const Problem& problem) {
  const Axis& inner = problem.layout.axes[0];
  const bool inner_class_axis = inner.strides.logits < problem.logits.class_stride;
  return problem.classes > 0 && !problem.is_slice() && inner.size >= 4 &&
         (inner_class_axis || problem.classes < kShortRow<Loss>);
}

template <class Loss, class Acc>
double walk_as(const Problem& problem, int64_t first, int64_t end) {
  if constexpr (std::is_same_v<Loss, Softmax> || std::is_same_v<Loss, SoftmaxBackward>) {
    if (try_register_softmax<Loss>(problem, first, end)) return 0;
  }
  if (suits_panels<Loss>(problem)) return AcrossRows<Loss, Acc>(problem).walk(first, end);
  if constexpr (Loss::kOutputIsScaledTerm) {
    if (problem.classes <= kMostKeptTerms && problem.function != Function::kLogSoftmax) {
      return AlongClasses<Loss, Acc, true>(problem).walk(first, end);
    }
  }
  return AlongClasses<Loss, Acc>(problem).walk(first, end);
}

// A branch for each vector costs a CPU little, so cross-entropy is compiled for only three
// profiles, and a divergence for one.
template <class Acc>
double walk_in(const Problem& problem, int64_t first, int64_t end) {
  if (problem.is_pointwise()) {
    return with_pointwise_loss(problem, [&](auto loss) {
      return AlongPoints<decltype(loss), Acc>(problem).walk(first, end);
    });
  }
  if (problem.is_divergence()) {
    return AlongPairs<Divergence<Profile::kAnyDivergence>, Acc>(problem).walk(first, end);
  }
  switch (profile_of(problem)) {
    case Profile::kLogProbs:
      return AlongClasses<CrossEntropy<Profile::kLogProbs>, Acc>(problem).walk(first, end);
    case Profile::kSoftmax: return walk_as<Softmax, Acc>(problem, first, end);
    case Profile::kSoftmaxBackward: return walk_as<SoftmaxBackward, Acc>(problem, first, end);
    case Profile::kLabel: return walk_as<CrossEntropy<Profile::kLabel>, Acc>(problem, first, end);
    default: return walk_as<CrossEntropy<Profile::kGeneral>, Acc>(problem, first, end);
  }
}

// NOLINTNEXTLINE(misc-definitions-in-headers): each instruction set's namespace gets one.
double walk(const Problem& problem, int64_t first, int64_t end) {
  return problem.logits.dtype == DType::kFloat64 ? walk_in<double>(problem, first, end)
                                                 : walk_in<float>(problem, first, end);
}

// NOLINTNEXTLINE(misc-definitions-in-headers)
void walk_segments(const SegmentProblem& problem, int64_t row, bool repeats) {
  problem.loss.logits.dtype == DType::kFloat64 ? walk_segments_in<double>(problem, row, repeats)
                                               : walk_segments_in<float>(problem, row, repeats);
}

}  // namespace xent::cpu::XENT_ISA
