// What the pointwise losses share. A pointwise loss type has one function, `of(point, margin)`,
// which returns one element's loss and its derivative. The types are in losses/.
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

// Applies the weights, the ignored target and the upstream gradient to a pointwise loss.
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
