// Maps a pointwise Function to its loss type.
#pragma once

#include "core/losses/binary.h"
#include "core/losses/hinge.h"

namespace xent {

// Gives each element 1. Its sum is the denominator of a mean that ignores some targets.
struct Count {
  template <class V>
  static XENT_INLINE PointResult<V> of(const Point<V>& /*point*/, V /*margin*/) {
    return {splat<V>(1), V{}};
  }
};

// Calls `visit` with a value of the function's loss type.
template <class Visit>
inline auto with_pointwise_loss(Function function, const Visit& visit) {
  if (function == Function::kBinary) return visit(BinaryLoss{});
  return function == Function::kHinge ? visit(HingeLoss{}) : visit(Count{});
}

}  // namespace xent
