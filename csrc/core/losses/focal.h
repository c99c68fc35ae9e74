// The sigmoid focal loss, a pointwise loss.
#pragma once

#include <cfloat>

#include "core/losses/binary.h"

namespace xent {

// The loss is a·m^γ times the binary cross-entropy. Here a is the target's class weight, and
// m = t·σ(−x) + (1 − t)·σ(x) is the probability of a miss, which is never taken as 1 − p.
// `kSquares` is for the usual γ of 2, which needs no logarithm.
template <bool kSquares>
struct FocalLoss : PointwiseLoss {
  static constexpr int kNumbers = 3;  // the weights of a positive and of a negative target, and γ
  static constexpr int kGamma = 2;

  template <class V>
  static XENT_INLINE PointResult<V> of(const V* operands, const V* numbers) {
    const V logit = operands[0];
    const V positive = operands[1];
    const V negative = 1 - positive;
    const V gamma = numbers[kGamma];
    const Sigmoids<V> sigmoids(logit);
    const PointResult<V> binary = sigmoids.cross_entropy(positive, negative);

    const V agreeing = logit < 0 ? negative : positive;
    const V opposing = logit < 0 ? positive : negative;
    const V miss = agreeing * sigmoids.smaller() + opposing * sigmoids.larger;
    const V miss_slope = (negative - positive) * sigmoids.slope();
    const V factor = (numbers[0] * positive + numbers[1] * negative) * lower_power(miss, gamma);
    const V focus = factor * miss;
    return {focus * binary.loss,
            {add_term(focus * binary.slopes[0], gamma * miss_slope, factor * binary.loss)}};
  }

 private:
  // Returns miss^(γ − 1). It stays finite for a miss of 0, whose loss and slope are 0 anyway.
  template <class V>
  static XENT_INLINE V lower_power(V miss, V gamma) {
    if constexpr (kSquares) return miss;
    const V smallest = splat<V>(sizeof(typename Math<V>::Scalar) == 4 ? FLT_MIN : DBL_MIN);
    const V base = Math<V>::abs(miss) < smallest ? smallest : miss;
    return Math<V>::exp2((gamma - 1) * Math<V>::quick_log2(base));
  }
};

}  // namespace xent
