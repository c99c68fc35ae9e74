// The closed list of per-element work that kernels are compiled for.
// Whatever costs once a row is a run-time value, which only the plainest go without.
#pragma once

#include <cstdint>

#include "core/problem.h"

namespace xent {

enum class Profile : uint8_t {
  kSoftmax,           // no target
  kSoftmaxBackward,   // an upstream gradient in the target's place
  kLabel,             // all of a row's target mass lies on its label
  kScaled,            // and a logit scale, z-loss and sample weights
  kCapped,            // kScaled under a small softcap, on halves
  kStats,             // kScaled with the entropy and the argmax
  kOnlySmoothed,      // kLabel with an equal share of the mass on every class
  kSmoothed,          // kScaled with that share
  kSmoothedWeighted,  // or a share that follows the class weights
  kDense,             // probability targets, in the logits' type or its accumulator's
  kFull,              // any mix of the above, decided at run time
  kGeneral,           // and any type of target, any derivative, and probabilities as the input
};

// Without its series, tanh is off by up to 2^-24 near 0. Up to this cap, that moves z by at most
// two float32 ulps of a z of 16.
constexpr double kLargestQuickCap = 64;

XENT_INLINE constexpr bool is_softmax(Profile profile) { return profile < Profile::kLabel; }

XENT_INLINE constexpr bool may_scale(Profile profile) {
  return profile > Profile::kLabel && profile != Profile::kOnlySmoothed;
}

XENT_INLINE constexpr bool may_cap(Profile profile) {
  return profile == Profile::kCapped || profile >= Profile::kFull;
}

XENT_INLINE constexpr bool may_keep_stats(Profile profile) {
  return profile == Profile::kStats || profile >= Profile::kFull;
}

XENT_INLINE constexpr bool spreads_mass(Profile profile) {
  return profile >= Profile::kOnlySmoothed;
}

XENT_INLINE constexpr bool may_read_weights(Profile profile) {
  return profile >= Profile::kSmoothedWeighted;
}

XENT_INLINE constexpr bool may_read_targets(Profile profile) {
  return profile >= Profile::kDense || profile == Profile::kSoftmaxBackward;
}

XENT_INLINE constexpr bool may_have_labels(Profile profile) {
  return profile != Profile::kDense && !is_softmax(profile);
}

// Whether any class but the label has mass.
XENT_INLINE bool spreads_mass(const Problem& problem) {
  return !problem.has_labels() || problem.smoothing != 0;
}

template <Profile kProfile>
XENT_INLINE bool reads_weights(const Problem& problem) {
  return kProfile == Profile::kSmoothedWeighted ||
         (may_read_weights(kProfile) && problem.weight != nullptr &&
          (kProfile == Profile::kDense || spreads_mass(problem)));
}

template <Profile kProfile>
XENT_INLINE bool reads_targets(const Problem& problem) {
  return may_read_targets(kProfile) && (!may_have_labels(kProfile) || !problem.has_labels());
}

template <Profile kProfile>
XENT_INLINE bool reads_labels(const Problem& problem) {
  return may_have_labels(kProfile) && !reads_targets<kProfile>(problem);
}

// The one that does the least work. A pointwise problem has none.
XENT_INLINE Profile profile_of(const Problem& problem) {
  if (problem.function != Function::kCrossEntropy) {
    return problem.has_dense_target() ? Profile::kSoftmaxBackward : Profile::kSoftmax;
  }
  const Extras& extras = problem.extras;
  const DType logits = problem.logits.dtype;
  const DType target = problem.target.dtype;
  const bool odd_target =
      is_floating(target) && target != logits && target != accumulator_of(logits);
  if (odd_target || !problem.from_logits || problem.derivative != Derivative::kLogits) {
    return Profile::kGeneral;
  }
  const bool plain = extras.rate == 1 && extras.z_loss == 0 &&
                     extras.rows.sample_weight == nullptr && !problem.is_slice();
  if (spreads_mass(problem)) {
    if (extras.capped || extras.keeps_stats) return Profile::kFull;
    if (!problem.has_labels()) return Profile::kDense;
    if (problem.weight != nullptr) return Profile::kSmoothedWeighted;
    return plain ? Profile::kOnlySmoothed : Profile::kSmoothed;
  }
  if (extras.capped) {
    const bool quick = size_of(logits) == 2 && extras.rate <= kLargestQuickCap;
    return quick && !extras.keeps_stats ? Profile::kCapped : Profile::kFull;
  }
  if (extras.keeps_stats) return Profile::kStats;
  return plain ? Profile::kLabel : Profile::kScaled;
}

}  // namespace xent
