// Chooses the walk. Include it once, after defining XENT_ISA and XENT_VECTOR_BYTES.
#pragma once

#include "cpu/simd.h"

#include "cpu/across_rows.h"
#include "cpu/along_classes.h"
#include "cpu/along_points.h"
#include "cpu/brief_rows.h"

namespace xent::cpu::XENT_ISA {

// Below this many classes, the work done once a row outweighs gathering rows into lanes.
constexpr int short_row(Profile profile) { return profile == Profile::kSoftmaxBackward ? 16 : 64; }

inline bool suits_panels(const Problem& problem, Profile profile) {
  const Axis& inner = problem.layout.axes[0];
  const bool inner_class_axis = inner.strides.logits < problem.logits.class_stride;
  return problem.classes > 0 && !problem.is_slice() && inner.size >= 4 &&
         (inner_class_axis || problem.classes < short_row(profile));
}

template <Profile kProfile, class Acc>
double walk_as(const Problem& problem, int64_t first, int64_t end) {
  if (walk_brief_rows<kProfile>(problem, first, end)) return 0;
  if (suits_panels(problem, kProfile)) return AcrossRows<kProfile, Acc>(problem).walk(first, end);
  if constexpr (kProfile == Profile::kLabel || kProfile == Profile::kSoftmax) {
    if (problem.classes <= kMostKeptTerms && problem.function != Function::kLogSoftmax) {
      return AlongClasses<kProfile, Acc, true>(problem).walk(first, end);
    }
  }
  return AlongClasses<kProfile, Acc>(problem).walk(first, end);
}

// A branch for each vector costs a CPU little, so of the loss only the plain profile is compiled
// apart.
template <class Acc>
double walk_in(const Problem& problem, int64_t first, int64_t end) {
  if (problem.is_pointwise()) {
    return with_pointwise_loss(problem.function, [&](auto loss) {
      return AlongPoints<decltype(loss), Acc>(problem).walk(first, end);
    });
  }
  switch (profile_of(problem)) {
    case Profile::kSoftmax: return walk_as<Profile::kSoftmax, Acc>(problem, first, end);
    case Profile::kSoftmaxBackward:
      return walk_as<Profile::kSoftmaxBackward, Acc>(problem, first, end);
    case Profile::kLabel: return walk_as<Profile::kLabel, Acc>(problem, first, end);
    default: return walk_as<Profile::kGeneral, Acc>(problem, first, end);
  }
}

// NOLINTNEXTLINE(misc-definitions-in-headers): each instruction set's namespace gets one.
double walk(const Problem& problem, int64_t first, int64_t end) {
  return problem.logits.dtype == DType::kFloat64 ? walk_in<double>(problem, first, end)
                                                 : walk_in<float>(problem, first, end);
}

}  // namespace xent::cpu::XENT_ISA
