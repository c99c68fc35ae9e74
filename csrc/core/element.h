// What passes between a walk and a row's formula.
#pragma once

#include <cmath>

#include "core/arithmetic.h"

namespace xent {

// One class of one row. Labels leave `target` at 0: their one-hot share enters once a row.
// Padding, and the label of a row that has none, have a logit and a floor of −inf, and no weight.
template <class V>
struct Element {
  V logit;
  V target;
  V weight;
  V floor;  // added after a cap, which would give a logit of −inf a term

  // Unlike +0, adding −0 costs no instruction.
  static XENT_INLINE Element of(V logit) { return {logit, V{}, splat<V>(1), -V{}}; }

  template <class Mask>
  static XENT_INLINE V floor_if(Mask is_there) {
    return is_there ? V{} : splat<V>(-INFINITY);
  }
};

// The gradients that arrive for a row's results. The loss's includes the sample weight.
template <class V>
struct Upstream {
  V loss;
  V logsumexp;
  V entropy;
};

// What a row's outputs need, once its record is complete.
template <class V>
struct Summary {
  V max;
  V rest;  // the sum of the terms, less 1
  V log_sum;
  V mass;
  V scale;
  V scale_over_sum;
  V lift;        // the part of a term's factor that comes through the logsumexp
  V tilt;        // and through the entropy, for each unit of v above `mean_shift`
  V mean_shift;  // Σ p·(v − max)
};

}  // namespace xent
