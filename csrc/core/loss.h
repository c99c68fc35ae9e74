// What a loss type is. Every kernel and CPU walk over rows is a template on one, and knows no more
// of a loss than this. Each header in losses/ defines such a type.
//
// A loss type derives from LossTraits, sets the traits that apply to it, and names its formula:
// `template <class V> using Formula`. V is a float, a double or a SIMD vector. A walk uses the
// formula in this order:
//   1. `absorb` adds a batch of Elements to a `RowRecord`. `make_room_for` and `add` are its two
//      steps, for a walk that finds the max first.
//   2. The record's `merge` and `merge_across` join the parts of a row.
//   3. `summarise` turns the row's record into a Summary.
//   4. `loss` gives the row's loss, and `outputs` and `label_output` give its gradient.
#pragma once

#include "core/problem.h"

namespace xent {

// What a loss type may ask of a walk. A walk compiles out whatever is false.
struct LossTraits {
  // The arrays that it reads beside the logits.
  static constexpr bool kMayHaveLabels = false;
  static constexpr bool kMayReadTargets = false;  // a second array with the logits' shape
  static constexpr bool kMayReadWeights = false;  // every class's weight, and not only the label's
  static constexpr bool kAlwaysReadsWeights = false;
  static constexpr bool kMayUseRowArrays = false;  // sample weights and stats
  // The targets are a second row of logits. Such a formula has steps of its own (see divergence.h).
  static constexpr bool kComparesRows = false;

  // The sums in its record, beside the sum of the exponentials (see record.h).
  static constexpr bool kUsesMax = true;
  static constexpr bool kCountsPeaks = false;
  static constexpr bool kSpreadsMass = false;  // classes other than the label have target mass
  static constexpr bool kMayKeepStats = false;

  // A logit of −inf may have a term, so padding needs Element::floor.
  static constexpr bool kMayCap = false;
  // Each output but the label's is the element's exponential times one factor for the row.
  static constexpr bool kOutputIsScaledTerm = false;
  // It branches on its options at run time, which leaves fewer registers for loads in flight.
  static constexpr bool kHasRunTimeOptions = false;
  // A CPU walk may give it slices. On a GPU that is a property of the kernel's Variant.
  static constexpr bool kMayTakeSlices = false;
  // It may write derivatives whose dtype is not the logits'.
  static constexpr bool kIsGeneral = false;
};

template <class Loss, class V>
using Formula = typename Loss::template Formula<V>;

// Whether any class but the label has target mass.
XENT_INLINE bool spreads_mass(const Problem& problem) {
  return !problem.has_labels() || problem.smoothing != 0;
}

template <class Loss>
XENT_INLINE bool reads_weights(const Problem& problem) {
  return Loss::kAlwaysReadsWeights || (Loss::kMayReadWeights && problem.weight != nullptr &&
                                       (!Loss::kMayHaveLabels || spreads_mass(problem)));
}

template <class Loss>
XENT_INLINE bool reads_targets(const Problem& problem) {
  return Loss::kMayReadTargets && (!Loss::kMayHaveLabels || !problem.has_labels());
}

template <class Loss>
XENT_INLINE bool reads_labels(const Problem& problem) {
  return Loss::kMayHaveLabels && !reads_targets<Loss>(problem);
}

}  // namespace xent
