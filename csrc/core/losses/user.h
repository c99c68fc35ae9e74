// The loss type of a pointwise loss that a user has written in Python.
#pragma once

#include "core/dual.h"
#include "core/pointwise.h"

namespace xent {

// `Functor` is generated code. It has `kOperands`, `kNumbers`, and `of(operands, numbers)` on dual
// numbers. The slopes are those by the operands `kVariables`, in that order.
template <class Functor, int... kVariables>
struct UserLoss : PointwiseLoss {
  static constexpr int kOperands = Functor::kOperands;
  static constexpr int kNumbers = Functor::kNumbers;
  static constexpr int kSlopes = sizeof...(kVariables);

  // The functor runs once for each variable, and the compiler shares the values among those runs.
  template <class V>
  static XENT_INLINE PointResult<V, kSlopes> of(const V* operands, const V* numbers) {
    PointResult<V, kSlopes> result{};
    int slope = 0;
    ((result.slopes[slope++] = differentiate<kVariables>(operands, numbers, result.loss)), ...);
    return result;
  }

 private:
  template <int kVariable, class V>
  static XENT_INLINE V differentiate(const V* operands, const V* numbers, V& loss) {
    dual::Dual<V> duals[kOperands];
    XENT_UNROLL
    for (int i = 0; i < kOperands; ++i) duals[i] = {operands[i], V{1}, i == kVariable};
    const dual::Dual<V> result = Functor::of(duals, numbers);
    loss = result.value;
    return result.depends ? result.slope : 0;
  }
};

}  // namespace xent
