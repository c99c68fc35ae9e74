// The functions that the formulas need. A formula's type V is a float, a double, or a SIMD vector
// of either, for which the CPU code specialises Math.
#pragma once

#include <cfloat>
#include <cmath>
#include <type_traits>

#include "core/portability.h"

namespace xent {

template <class V>
struct Math {
  using Scalar = V;

  static XENT_INLINE V max(V a, V b) { return std::fmax(a, b); }
  static XENT_INLINE V log(V x) { return std::log(x); }
  static XENT_INLINE V log1p(V x) { return std::log1p(x); }

  // For a divisor between 1 and 2^126, to 2 ulp.
  static XENT_INLINE V divide(V dividend, V divisor) {
#ifdef __CUDA_ARCH__
    if constexpr (std::is_same_v<V, float>) return __fdividef(dividend, divisor);
#endif
    return dividend / divisor;
  }

  // For x <= 0. Exactly 1 at 0; results below the normal range may be 0.
  static XENT_INLINE V exp(V x) {
#ifdef __CUDA_ARCH__
    if constexpr (std::is_same_v<V, float>) {
      float result;
      asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(result) : "f"(x * 1.44269504F));
      return result;
    }
#endif
    return std::exp(x);
  }
};

template <class V, class Number>
XENT_INLINE V splat(Number value) {
  return static_cast<typename Math<V>::Scalar>(value) - V{};
}

template <class V>
XENT_INLINE V lowest() {
  return splat<V>(std::is_same_v<typename Math<V>::Scalar, float> ? -FLT_MAX : -DBL_MAX);
}

// A term without mass is absent, even where its value is infinite.
template <class V>
XENT_INLINE V add_term(V sum, V mass, V value) {
  return mass == 0 ? sum : sum + mass * value;
}

}  // namespace xent
