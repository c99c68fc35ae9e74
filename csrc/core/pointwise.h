// Losses that take each element by itself. Each is a functor from a point to its loss and slope.
#pragma once

#include "core/arithmetic.h"
#include "core/problem.h"

namespace xent {

template <class V>
struct Point {
  V logit;
  V target;
  V pos_weight;
};

template <class V>
struct PointResult {
  V loss;
  V slope;
};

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

struct HingeLoss {
  template <class V>
  static XENT_INLINE PointResult<V> of(const Point<V>& point, V margin) {
    const V shortfall = Math<V>::multiply_add(-point.logit, point.target, margin);
    return {shortfall <= 0 ? V{} : shortfall, shortfall <= 0 ? V{} : -point.target};
  }
};

// Its sum is the denominator of a mean that ignores some targets.
struct Count {
  template <class V>
  static XENT_INLINE PointResult<V> of(const Point<V>& /*point*/, V /*margin*/) {
    return {splat<V>(1), V{}};
  }
};

// Returns `visit(functor)`.
template <class Visit>
inline auto with_pointwise_loss(Function function, const Visit& visit) {
  if (function == Function::kBinary) return visit(BinaryLoss{});
  return function == Function::kHinge ? visit(HingeLoss{}) : visit(Count{});
}

// What all the losses share: weights, ignored targets and the upstream gradient.
template <class Loss, class V>
class PointwiseFormula {
 public:
  XENT_INLINE PointwiseFormula(const Pointwise& options, typename Math<V>::Scalar scale)
      : margin_(splat<V>(options.margin)),
        ignored_(splat<V>(options.ignored)),
        scale_(splat<V>(scale)) {}

  XENT_INLINE PointResult<V> operator()(const Point<V>& point, V weight) const {
    const PointResult<V> bare = Loss::of(point, margin_);
    return {point.target == ignored_ ? V{} : bare.loss * weight,
            point.target == ignored_ ? V{} : bare.slope * (weight * scale_)};
  }

 private:
  V margin_;
  V ignored_;
  V scale_;
};

}  // namespace xent
