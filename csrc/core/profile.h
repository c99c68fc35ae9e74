// A profile names the loss type that a problem's kernel is compiled for. Options that cost
// something for each element need a profile of their own. Options that cost something once a row
// are run-time values, in every profile but the plainest.
#pragma once

#include <cstdint>

#include "core/loss.h"
#include "core/problem.h"

namespace xent {

enum class Profile : uint8_t {
  kSoftmax,          // no target
  kSoftmaxBackward,  // an upstream gradient in the target's place
  kForwardKl,        // these three have a teacher's logits for a target, and one scale for both
  kReverseKl,
  kMixture,
  kAnyDivergence,     // any of them with any scales, caps and stats, decided at run time
  kLabel,             // all of a row's target mass lies on its label
  kScaled,            // kLabel with a logit scale, z-loss and sample weights
  kCapped,            // kScaled under a small softcap, on 16-bit floats
  kStats,             // kScaled with the entropy and the argmax
  kLogProbs,          // kScaled with the stats or without, to the same bits
  kCappedLogProbs,    // kLogProbs under kCapped's cap
  kOnlySmoothed,      // kLabel with label smoothing
  kSmoothed,          // kScaled with label smoothing
  kSmoothedWeighted,  // kSmoothed with class weights
  kDense,             // probability targets, in the logits' type or its accumulator's
  kFull,              // any mix of the above, decided at run time
  kGeneral,           // kFull with any target type, any derivative, or probabilities as input
};

// What a divergence's kernel allows beside its one kind. kAnyDivergence allows all of it, and a
// gradient through the stats.
enum class DivergenceOptionSet : uint8_t {
  kNone,
  kStats,  // the stats, a scale for each model, and a teacher of another dtype
  kCaps,   // the first two of those, and a cap on either model
};

// The largest cap for kCapped, whose tanh has no series and is off by up to 2^-24 near 0. Up to
// this cap, that moves z by at most two float32 ulps of a z of 16.
constexpr double kLargestQuickCap = 64;

XENT_INLINE constexpr bool is_softmax(Profile profile) { return profile < Profile::kForwardKl; }

XENT_INLINE constexpr bool is_divergence(Profile profile) {
  return !is_softmax(profile) && profile < Profile::kLabel;
}

XENT_INLINE constexpr bool is_for_log_probs(Profile profile) {
  return profile == Profile::kLogProbs || profile == Profile::kCappedLogProbs;
}

XENT_INLINE constexpr bool has_quick_cap(Profile profile) {
  return profile == Profile::kCapped || profile == Profile::kCappedLogProbs;
}

XENT_INLINE constexpr bool may_scale(Profile profile) {
  return profile > Profile::kLabel && profile != Profile::kOnlySmoothed;
}

XENT_INLINE constexpr bool may_cap(Profile profile) {
  return has_quick_cap(profile) || profile == Profile::kAnyDivergence || profile >= Profile::kFull;
}

XENT_INLINE constexpr bool may_keep_stats(Profile profile) {
  return profile == Profile::kStats || is_for_log_probs(profile) ||
         profile == Profile::kAnyDivergence || profile >= Profile::kFull;
}

XENT_INLINE constexpr bool spreads_mass(Profile profile) {
  return profile >= Profile::kOnlySmoothed;
}

XENT_INLINE Profile kind_of_divergence(const Problem& problem) {
  if (problem.divergence.beta == 0) return Profile::kForwardKl;
  return problem.divergence.beta == 1 ? Profile::kReverseKl : Profile::kMixture;
}

XENT_INLINE Profile profile_of_divergence(const Problem& problem) {
  const Extras& student = problem.extras;
  const ScaleAndCap& teacher = problem.divergence.teacher;
  const bool has_options =
      student.capped || teacher.capped || student.rate != teacher.rate || student.keeps_stats;
  return has_options ? Profile::kAnyDivergence : kind_of_divergence(problem);
}

XENT_INLINE DivergenceOptionSet options_of_divergence(const Problem& problem) {
  if (problem.extras.capped || problem.divergence.teacher.capped) return DivergenceOptionSet::kCaps;
  const bool is_plain = profile_of_divergence(problem) != Profile::kAnyDivergence &&
                        problem.target.dtype == problem.logits.dtype;
  return is_plain ? DivergenceOptionSet::kNone : DivergenceOptionSet::kStats;
}

// A row's own temperature may raise the cap by any factor, so it rules out the quick one.
XENT_INLINE Profile profile_under_cap(const Problem& problem) {
  const Extras& extras = problem.extras;
  const bool quick = size_of(problem.logits.dtype) == 2 && extras.rate <= kLargestQuickCap &&
                     extras.rows.temperature == nullptr;
  if (quick && extras.gives_log_probs) return Profile::kCappedLogProbs;
  return quick && !extras.keeps_stats ? Profile::kCapped : Profile::kFull;
}

// Returns the profile that does the least work for the problem, which must not be pointwise.
XENT_INLINE Profile profile_of(const Problem& problem) {
  const Extras& extras = problem.extras;
  if (problem.is_divergence()) return profile_of_divergence(problem);
  if (problem.function != Function::kCrossEntropy) {
    return problem.has_dense_target() ? Profile::kSoftmaxBackward : Profile::kSoftmax;
  }
  const DType logits = problem.logits.dtype;
  const DType target = problem.target.dtype;
  const bool odd_target =
      is_floating(target) && target != logits && target != accumulator_of(logits);
  if (odd_target || !problem.from_logits || problem.derivative != Derivative::kLogits) {
    return Profile::kGeneral;
  }
  const bool plain = extras.rate == 1 && extras.z_loss == 0 &&
                     extras.rows.sample_weight == nullptr && extras.rows.bare_loss == nullptr &&
                     extras.rows.row_scales == nullptr && !problem.is_slice();
  if (spreads_mass(problem)) {
    if (extras.capped || extras.keeps_stats) return Profile::kFull;
    if (!problem.has_labels()) return Profile::kDense;
    if (problem.weight != nullptr) return Profile::kSmoothedWeighted;
    return plain ? Profile::kOnlySmoothed : Profile::kSmoothed;
  }
  if (extras.capped) return profile_under_cap(problem);
  if (extras.gives_log_probs) return Profile::kLogProbs;
  if (extras.keeps_stats) return Profile::kStats;
  return plain ? Profile::kLabel : Profile::kScaled;
}

}  // namespace xent
