// Maps a pointwise Function to its loss type.
#pragma once

#include "core/losses/binary.h"
#include "core/losses/focal.h"
#include "core/losses/hinge.h"

namespace xent {

// Gives each element 1. Its sum is the denominator of a mean that ignores some targets.
struct Count : PointwiseLoss {
  static constexpr bool kMayIgnore = true;

  template <class V>
  static XENT_INLINE PointResult<V> of(const V* /*operands*/, const V* /*numbers*/) {
    return {splat<V>(1), {}};
  }
};

// Calls `visit` with a value of the problem's loss type, which must not be a user's.
template <class Visit>
inline auto with_pointwise_loss(const Problem& problem, const Visit& visit) {
  const Function function = problem.function;
  if (function == Function::kBinary) return visit(BinaryLoss{});
  if (function == Function::kFocal) {
    const bool squares = problem.pointwise.numbers[FocalLoss<true>::kGamma] == 2;
    return squares ? visit(FocalLoss<true>{}) : visit(FocalLoss<false>{});
  }
  return function == Function::kHinge ? visit(HingeLoss{}) : visit(Count{});
}

}  // namespace xent
