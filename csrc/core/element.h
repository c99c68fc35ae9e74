// The values that pass between a walk and a loss's formula.
#pragma once

#include <cmath>

#include "core/arithmetic.h"

namespace xent {

// One class of one row. With labels, `target` stays 0, since the formula adds the label's one-hot
// mass once a row. Padding has a logit and a floor of −inf, and a weight of 0. So has the label of
// a row that has none.
template <class V>
struct Element {
  V logit;
  V target;
  V weight;
  V floor;  // 0 or −inf; added after the cap, which makes a logit of −inf finite

  // The floor is −0 since adding that, unlike +0, compiles to nothing.
  static XENT_INLINE Element of(V logit) { return {logit, V{}, splat<V>(1), -V{}}; }

  template <class Mask>
  static XENT_INLINE V floor_if(Mask is_there) {
    return is_there ? V{} : splat<V>(-INFINITY);
  }
};

// The upstream gradients of a row's results. The loss's is already multiplied by the sample weight.
template <class V>
struct Upstream {
  V loss;
  V logsumexp;
  V entropy;
};

template <class V, class Scalar>
XENT_INLINE Upstream<V> splat_each(const Upstream<Scalar>& upstream) {
  return {splat<V>(upstream.loss), splat<V>(upstream.logsumexp), splat<V>(upstream.entropy)};
}

// What a row's outputs need, once its record is complete.
template <class V>
struct Summary {
  V max;
  V rest;              // the sum of the terms, less 1
  V log_sum;           // log(1 + rest)
  V mass;              // Σ q
  V scale;             // the loss's upstream gradient, times the transform's slope
  V scale_over_sum;    // scale / (1 + rest)
  V logsumexp_factor;  // what the logsumexp's gradient adds to each term's factor
  V entropy_factor;    // what the entropy's gradient adds, for each unit of v − max above
                       // `mean_shift`
  V mean_shift;        // Σ p·(v − max)

  // Divides the outputs by the power of two that takes their `bound` to just below float16's
  // largest, and returns it. So they round as they would in a wider range. V is of floats.
  XENT_INLINE V fit_to_float16(V bound) {
    const V divisor = power_of_two_below(bound) * 0x1p-14F;
    const V factor = 1 / divisor;
    scale *= factor;
    scale_over_sum *= factor;
    logsumexp_factor *= factor;
    entropy_factor *= factor;
    return divisor;
  }
};

}  // namespace xent
