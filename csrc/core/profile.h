// The closed list of per-element work that kernels are compiled for.
// Whatever costs once a row is a run-time value and needs no profile.
#pragma once

#include <cstdint>

#include "core/problem.h"

namespace xent {

enum class Profile : uint8_t {
  kLabel,             // all of a row's target mass lies on its label
  kSmoothed,          // and an equal share on every class
  kSmoothedWeighted,  // and a share that follows the class weights
  kDense,             // probability targets, in the logits' type or its accumulator's
  kGeneral,           // anything, decided at run time
};

XENT_INLINE constexpr bool spreads_mass(Profile profile) { return profile != Profile::kLabel; }

XENT_INLINE constexpr bool may_read_weights(Profile profile) {
  return profile >= Profile::kSmoothedWeighted;
}

XENT_INLINE constexpr bool may_read_targets(Profile profile) { return profile >= Profile::kDense; }

XENT_INLINE constexpr bool may_have_labels(Profile profile) { return profile != Profile::kDense; }

template <Profile kProfile>
XENT_INLINE bool reads_weights(const Problem& problem) {
  return kProfile == Profile::kSmoothedWeighted ||
         (may_read_weights(kProfile) && problem.weight != nullptr);
}

template <Profile kProfile>
XENT_INLINE bool reads_targets(const Problem& problem) {
  return kProfile == Profile::kDense || (may_read_targets(kProfile) && !problem.has_labels());
}

XENT_INLINE Profile profile_of(const Problem& problem) {
  if (!problem.from_logits || problem.derivative != Derivative::kLogits) return Profile::kGeneral;
  if (problem.has_labels()) {
    if (problem.smoothing == 0) return Profile::kLabel;
    return problem.weight != nullptr ? Profile::kSmoothedWeighted : Profile::kSmoothed;
  }
  const DType logits = problem.logits.dtype;
  const DType target = problem.target.dtype;
  return target == logits || target == accumulator_of(logits) ? Profile::kDense : Profile::kGeneral;
}

}  // namespace xent
