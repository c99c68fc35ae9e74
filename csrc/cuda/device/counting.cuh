// The mean's denominator: the sum of the kept rows' class weights.
#pragma once

#include "core/label.h"

namespace xent::cuda {

// Returns this thread's part of the sum, among `threads` threads. It goes from the last row to the
// first, so that the walk that follows finds its first labels in L2.
template <class Acc, int kInFlight, class Index, class Fetch>
__device__ __forceinline__ double sum_label_weights(const Problem& problem, Index thread,
                                                    int threads, const Fetch& fetch) {
  double weight = 0;
  XENT_NO_UNROLL
  for (Index last = problem.rows - 1 - thread; last >= 0; last -= kInFlight * threads) {
    int64_t labels[kInFlight];
    XENT_UNROLL
    for (int i = 0; i < kInFlight; ++i) {
      const Index row = last - i * threads;
      labels[i] = row >= 0 ? fetch(row) : problem.ignore_index;
    }
    XENT_UNROLL
    for (const int64_t label : labels) weight += interpret_label<Acc>(problem, label).weight;
  }
  return weight;
}

// Reads a row's label, in a problem that `has_plain_labels`.
__device__ __forceinline__ int64_t plain_label(const Problem& problem, int64_t row) {
  return problem.target.as<int64_t>()[row * problem.layout.axes[0].strides.target];
}

}  // namespace xent::cuda
