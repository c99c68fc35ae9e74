// Sums over rows, in an order that the plan fixes and in double precision.
#pragma once

#include "core/problem.h"
#include "core/steps.h"
#include "cuda/kernels.h"
#include "cuda/team.cuh"

namespace xent::cuda {

struct Totals {
  double loss = 0;
  double weight = 0;
};

// Where a walk that begins itself keeps what another would read from `Problem::state`.
__device__ __forceinline__ State& state_of_block() {
  __shared__ State state;
  return state;
}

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

// This thread's share, among `threads`. The order of the sum does not depend on `kInFlight`.
template <int kInFlight>
__device__ __forceinline__ double sum_share(const double* partials, int count, int threads) {
  double sum = 0;
  XENT_NO_UNROLL
  for (int first = threadIdx.x; first < count; first += kInFlight * threads) {
    double values[kInFlight];
    XENT_UNROLL
    for (int i = 0; i < kInFlight; ++i) {
      values[i] = first + i * threads < count ? __ldcg(partials + first + i * threads) : 0;
    }
    XENT_UNROLL
    for (const double value : values) sum += value;
  }
  return sum;
}

template <int kInFlight>
__device__ __forceinline__ Totals share_of_partials(const Job& job, int threads) {
  const Problem& problem = job.problem;
  Totals totals{sum_share<kInFlight>(problem.partial_losses(), job.plan.clusters, threads)};
  if (problem.pass == Pass::kLoss && problem.mean_needs_labels()) {
    totals.weight = sum_share<kInFlight>(problem.partial_weights(), job.plan.clusters, threads);
  }
  return totals;
}

// Ends a walk: leaves this cluster's sums, or if it is the last to end, the loss.
template <Span kSpan>
__device__ __forceinline__ void publish(const Job& job, const Team<kSpan>& team, Totals totals) {
  const Problem& problem = job.problem;
  if (!problem.sums_loss() || team.rank() != 0) return;
  if (team.per_block() > 1) totals = sum_over_block(totals);
  if (threadIdx.x >= kWarpSize) return;
  if (job.plan.clusters > 1) {
    bool last = false;
    if (threadIdx.x == 0) {
      problem.partial_losses()[team.cluster()] = totals.loss;
      if (problem.pass == Pass::kLoss) problem.partial_weights()[team.cluster()] = totals.weight;
      last = job.arrivals != nullptr && arrives_last(job.arrivals, job.plan.clusters);
    }
    __syncwarp();
    if (!__any_sync(~0U, last)) return;
    totals = share_of_partials<4>(job, kWarpSize);
    WarpGroup{}.sum(totals.loss, totals.weight);
  }
  if (threadIdx.x != 0) return;
  const double factor = problem.pass == Pass::kLoss ? settle_factor(problem, totals.weight)
                        : job.plan.begins_itself    ? state_of_block().factor
                                                    : problem.state->factor;
  end_forward(problem, totals.loss, factor);
}

}  // namespace xent::cuda
