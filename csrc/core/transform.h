// Maps a logit x to the z that the softmax takes: z = scale·x, and then z = cap·tanh(z / cap).
// Records hold v = z / rate, and the rate multiplies only differences of v. So a scale adds no
// rounding error to a large logit.
#pragma once

#include "core/arithmetic.h"
#include "core/problem.h"
#include "core/profile.h"

namespace xent {

template <class V, int kCount>
struct Transformed {
  V values[kCount];  // v
  V slopes[kCount];  // dz/dx, without the part that all classes share
};

template <Profile kProfile, class V>
class Transform {
 public:
  XENT_INLINE explicit Transform(const ScaleAndCap& options)
      : rate_(splat<V>(may_scale(kProfile) ? options.rate : 1)),
        steepness_(splat<V>(options.steepness)),
        options_(options) {}

  XENT_INLINE void divide_by(V temperature) { rate_ /= temperature; }

  XENT_INLINE bool caps() const { return kQuick || (may_cap(kProfile) && options_.capped); }

  XENT_INLINE V rate() const { return may_scale(kProfile) ? rate_ : splat<V>(1); }

  XENT_INLINE V shared_slope() const { return caps() ? steepness_ * rate_ * 2 : rate(); }

  // With d = exp(−2|u|): tanh |u| = (1 − d) / (1 + d), and its slope is 4·d / (1 + d)², which
  // unlike 1 − tanh² keeps its precision where the cap saturates.
  template <int kCount>
  XENT_INLINE Transformed<V, kCount> of(const V (&logits)[kCount]) const {
    Transformed<V, kCount> result;
    XENT_UNROLL
    for (int i = 0; i < kCount; ++i) {
      result.values[i] = logits[i];
      result.slopes[i] = splat<V>(1);
    }
    if (!caps()) return result;

    V decays[kCount];
    XENT_UNROLL
    for (int i = 0; i < kCount; ++i) decays[i] = Math<V>::exp(-Math<V>::abs(logits[i]), steepness_);
    V inverses[kCount];
    invert_one_plus(decays, inverses);
    XENT_UNROLL
    for (int i = 0; i < kCount; ++i) {
      V magnitude = Math<V>::multiply_add(-decays[i], inverses[i], inverses[i]);
      if constexpr (!kQuick) {
        const V u = Math<V>::abs(logits[i]) * (steepness_ / 2);
        magnitude = u < static_cast<Scalar>(kTanhSeriesLimit) ? tanh_series<Scalar>(u) : magnitude;
      }
      // The sign is copied and not multiplied in. A product could fuse with a later subtraction,
      // and equal logits would then not cancel.
      result.values[i] = Math<V>::with_sign_of(magnitude, logits[i]);
      result.slopes[i] = decays[i] * (inverses[i] * inverses[i]);
    }
    return result;
  }

  XENT_INLINE V value_of(V logit) const {
    const V logits[] = {logit};
    return of(logits).values[0];
  }

 private:
  using Scalar = typename Math<V>::Scalar;
  static constexpr bool kQuick = has_quick_cap(kProfile);

  // Two elements share one reciprocal, since a capped walk is bound by the special function unit,
  // which computes both exponentials and reciprocals. A value then depends on its neighbour in the
  // last bit, so a profile that counts peaks cannot do this.
  template <int kCount>
  static XENT_INLINE void invert_one_plus(const V (&values)[kCount], V (&inverses)[kCount]) {
    if constexpr (kProfile == Profile::kCapped && kCount % 2 == 0) {
      XENT_UNROLL
      for (int i = 0; i < kCount; i += 2) {
        const V second = 1 + values[i + 1];
        const V both = Math<V>::reciprocal(Math<V>::multiply_add(values[i], second, second));
        inverses[i] = both * second;
        inverses[i + 1] = Math<V>::multiply_add(values[i], both, both);
      }
    } else {
      XENT_UNROLL
      for (int i = 0; i < kCount; ++i) inverses[i] = Math<V>::reciprocal(1 + values[i]);
    }
  }

  V rate_;
  V steepness_;
  const ScaleAndCap& options_;
};

}  // namespace xent
