// Binary cross-entropy on logits, a pointwise loss.
#pragma once

#include "core/pointwise.h"

namespace xent {

// With a = pos_weight·t and b = 1 − t, the loss is −a·log σ(x) − b·log σ(−x). Only exp(−|x|) is
// taken, so nothing overflows, and a confident logit keeps its tiny loss and slope.
struct BinaryLoss {
  template <class V>
  static XENT_INLINE PointResult<V> of(const Point<V>& point, V /*margin*/) {
    const V size = Math<V>::abs(point.logit);
    const V decay = Math<V>::exp(-size, splat<V>(1));
    const V positive = point.pos_weight * point.target;
    const V negative = 1 - point.target;
    const V agreeing = point.logit < 0 ? negative : positive;
    const V opposing = point.logit < 0 ? positive : negative;
    const V pull =
        Math<V>::multiply_add(-agreeing, decay, opposing) * Math<V>::reciprocal(1 + decay);
    return {add_term((positive + negative) * log1p_of_fraction(decay), opposing, size),
            point.logit < 0 ? -pull : pull};
  }
};

}  // namespace xent
