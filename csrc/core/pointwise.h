// What the pointwise losses share. The loss types are in losses/.
#pragma once

#include "core/arithmetic.h"
#include "core/problem.h"

namespace xent {

template <class V, int kSlopes = 1>
struct PointResult {
  V loss;
  V slopes[kSlopes];
};

// A pointwise loss type has one function, `of(operands, numbers)`, which returns one element's loss
// and its derivatives. It derives from this, and hides the values that do not fit it.
struct PointwiseLoss {
  static constexpr int kOperands = 2;  // one that has no array is 1
  static constexpr int kNumbers = 0;
  static constexpr int kSlopes = 1;
  static constexpr bool kMayIgnore = false;  // whether `Pointwise::ignored` applies
};

// Applies the weight, the ignored target and the upstream gradient to a pointwise loss.
template <class Loss, class V>
class PointwiseFormula {
 public:
  using Result = PointResult<V, Loss::kSlopes>;

  XENT_INLINE PointwiseFormula(const Pointwise& options, typename Math<V>::Scalar scale)
      : ignored_(splat<V>(options.ignored)), scale_(splat<V>(scale)) {
    for (int i = 0; i < Loss::kNumbers; ++i) numbers_[i] = splat<V>(options.numbers[i]);
  }

  XENT_INLINE Result operator()(const V* operands, V weight) const {
    Result result = Loss::of(operands, numbers_);
    result.loss = unless_ignored(result.loss * weight, operands);
    for (V& slope : result.slopes) slope = unless_ignored(slope * (weight * scale_), operands);
    return result;
  }

 private:
  XENT_INLINE V unless_ignored(V value, [[maybe_unused]] const V* operands) const {
    if constexpr (Loss::kMayIgnore) value = operands[1] == ignored_ ? V{} : value;
    return value;
  }

  V ignored_;
  V scale_;
  V numbers_[Loss::kNumbers + 1] = {};  // an array may not be empty
};

}  // namespace xent
