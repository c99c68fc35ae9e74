// Sums over rows, in an order that the plan fixes and in double precision.
#pragma once

#include "core/problem.h"
#include "core/steps.h"
#include "cuda/team.cuh"

namespace xent::cuda {

struct Totals {
  double loss = 0;
  double weight = 0;
};

// The sum is in thread 0 alone.
__device__ __forceinline__ Totals sum_over_block(Totals totals) {
  __shared__ double losses[kMaxThreads / kWarpSize];
  __shared__ double weights[kMaxThreads / kWarpSize];
  WarpGroup{}.sum(totals.loss, totals.weight);
  if (threadIdx.x % kWarpSize == 0) {
    losses[threadIdx.x / kWarpSize] = totals.loss;
    weights[threadIdx.x / kWarpSize] = totals.weight;
  }
  __syncthreads();
  if (threadIdx.x >= kWarpSize) return {};
  const bool posted = threadIdx.x < blockDim.x / kWarpSize;
  totals = posted ? Totals{losses[threadIdx.x], weights[threadIdx.x]} : Totals{};
  WarpGroup{}.sum(totals.loss, totals.weight);
  return totals;
}

// Ends a walk. A lone cluster finishes the loss itself, which spares small problems a launch.
template <Span kSpan>
__device__ __forceinline__ void publish(const Problem& problem, const Plan& plan,
                                        const Team<kSpan>& team, Totals totals) {
  if (!problem.sums_loss() || team.rank() != 0) return;
  if (team.per_block() > 1) totals = sum_over_block(totals);
  if (threadIdx.x != 0) return;
  if (plan.clusters == 1) {
    end_forward(problem, totals.loss, totals.weight);
  } else {
    problem.partial_losses()[team.cluster()] = totals.loss;
    problem.partial_weights()[team.cluster()] = totals.weight;
  }
}

}  // namespace xent::cuda
