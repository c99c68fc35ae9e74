// Reduces the rows' losses and weights, in double precision and in an order that the plan fixes. It
// uses no floating-point atomics, so the result is deterministic.
#pragma once

#include "core/problem.h"
#include "core/steps.h"
#include "cuda/device/team.cuh"
#include "cuda/job.h"

namespace xent::cuda {

struct Totals {
  double loss = 0;
  double weight = 0;
};

// Only the first warp gets the sum, unless `kForAll`.
template <bool kForAll = false>
__device__ __forceinline__ Totals sum_over_block(Totals totals) {
  __shared__ double losses[kMaxThreads / kWarpSize];
  __shared__ double weights[kMaxThreads / kWarpSize];
  const unsigned lane = threadIdx.x % kWarpSize;
  WarpGroup{}.sum(totals.loss, totals.weight);
  if (lane == 0) {
    losses[threadIdx.x / kWarpSize] = totals.loss;
    weights[threadIdx.x / kWarpSize] = totals.weight;
  }
  __syncthreads();
  if (!kForAll && threadIdx.x >= kWarpSize) return {};
  totals = lane < blockDim.x / kWarpSize ? Totals{losses[lane], weights[lane]} : Totals{};
  WarpGroup{}.sum(totals.loss, totals.weight);
  return totals;
}

// Returns this thread's part of the sum, among `threads` threads. The order of the additions does
// not depend on `kInFlight`.
template <int kInFlight>
__device__ __forceinline__ double sum_partials(const double* partials, int count, int threads) {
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
__device__ __forceinline__ Totals sum_partial_totals(const Job& job, int threads, bool weights) {
  const Problem& problem = job.problem;
  Totals totals{sum_partials<kInFlight>(problem.partial_losses(), job.plan.clusters, threads)};
  if (weights) {
    totals.weight = sum_partials<kInFlight>(problem.partial_weights(), job.plan.clusters, threads);
  }
  return totals;
}

// Whether the walk is the first to see the labels that the mean's denominator comes from.
__device__ __forceinline__ bool walk_counts_labels(const Problem& problem) {
  return problem.pass == Pass::kLoss && problem.mean_needs_labels();
}

// Stores a cluster's totals, which thread 0 holds. Returns true in that thread if this cluster is
// the one to write the loss. `totals` then holds the totals of all clusters.
__device__ __forceinline__ bool submit_totals(const Job& job, unsigned cluster, Totals& totals,
                                              bool weights) {
  const Problem& problem = job.problem;
  if (threadIdx.x >= kWarpSize) return false;
  if (job.plan.clusters > 1) {
    bool last = false;
    if (threadIdx.x == 0) {
      problem.partial_losses()[cluster] = totals.loss;
      if (weights) problem.partial_weights()[cluster] = totals.weight;
      last = job.arrivals != nullptr && arrives_last(job.arrivals, job.plan.clusters);
    }
    __syncwarp();
    if (!__any_sync(~0U, last)) return false;
    totals = sum_partial_totals<4>(job, kWarpSize, weights);
    WarpGroup{}.sum(totals.loss, totals.weight);
  }
  return threadIdx.x == 0;
}

// Every thread calls this at the end of a walk.
template <Span kSpan>
__device__ __forceinline__ void reduce_loss(const Job& job, const Team<kSpan>& team,
                                            Totals totals) {
  const Problem& problem = job.problem;
  if (!problem.sums_loss() || team.rank() != 0) return;
  if (team.per_block() > 1) totals = sum_over_block(totals);
  if (submit_totals(job, team.cluster(), totals, walk_counts_labels(problem))) {
    end_forward(problem, totals.loss, totals.weight);
  }
}

}  // namespace xent::cuda
