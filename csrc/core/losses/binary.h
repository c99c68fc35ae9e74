// Binary cross-entropy on logits, a pointwise loss.
#pragma once

#include "core/pointwise.h"

namespace xent {

// The sigmoid of a logit x and of −x, from exp(−|x|) alone. So nothing overflows, and the smaller
// of the two keeps its relative accuracy.
template <class V>
struct Sigmoids {
  XENT_INLINE explicit Sigmoids(V x)
      : logit(x),
        decay(Math<V>::exp(-Math<V>::abs(x), splat<V>(1))),
        larger(Math<V>::reciprocal(1 + decay)) {}

  XENT_INLINE V smaller() const { return decay * larger; }
  XENT_INLINE V slope() const { return smaller() * larger; }  // of σ(x)

  // Returns −positive·log σ(x) − negative·log σ(−x), and its derivative.
  XENT_INLINE PointResult<V> cross_entropy(V positive, V negative) const {
    const V agreeing = logit < 0 ? negative : positive;
    const V opposing = logit < 0 ? positive : negative;
    const V pull = Math<V>::multiply_add(-agreeing, decay, opposing) * larger;
    const V tail = (positive + negative) * log1p_of_fraction(decay);
    return {add_term(tail, opposing, Math<V>::abs(logit)), {logit < 0 ? -pull : pull}};
  }

  V logit;
  V decay;
  V larger;
};

// The operands are the logit, the target and `pos_weight`.
struct BinaryLoss : PointwiseLoss {
  static constexpr int kOperands = 3;
  static constexpr bool kMayIgnore = true;

  template <class V>
  static XENT_INLINE PointResult<V> of(const V* operands, const V* /*numbers*/) {
    const V target = operands[1];
    return Sigmoids<V>(operands[0]).cross_entropy(operands[2] * target, 1 - target);
  }
};

}  // namespace xent
