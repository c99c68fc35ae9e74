// The hinge loss max(0, margin − x·t), a pointwise loss.
#pragma once

#include "core/pointwise.h"

namespace xent {

struct HingeLoss {
  template <class V>
  static XENT_INLINE PointResult<V> of(const Point<V>& point, V margin) {
    const V shortfall = Math<V>::multiply_add(-point.logit, point.target, margin);
    return {shortfall <= 0 ? V{} : shortfall, shortfall <= 0 ? V{} : -point.target};
  }
};

}  // namespace xent
