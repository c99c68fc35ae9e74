// The hinge loss max(0, margin − x·t), a pointwise loss.
#pragma once

#include "core/pointwise.h"

namespace xent {

struct HingeLoss : PointwiseLoss {
  static constexpr int kNumbers = 1;  // the margin

  template <class V>
  static XENT_INLINE PointResult<V> of(const V* operands, const V* numbers) {
    const V target = operands[1];
    const V shortfall = Math<V>::multiply_add(-operands[0], target, numbers[0]);
    return {shortfall <= 0 ? V{} : shortfall, {shortfall <= 0 ? V{} : -target}};
  }
};

}  // namespace xent
