// How a walk learns what to do about the output. In a small problem each block works that out for
// itself, which costs less than a launch before the walk.
#pragma once

#include "core/label.h"
#include "core/steps.h"
#include "cuda/totals.cuh"

namespace xent::cuda {

// One of `threads` threads' share of the kept rows' weight. It goes from the last row to the first,
// so that a long walk finds its first labels in L2.
template <class Acc, int kInFlight, class Fetch>
__device__ __forceinline__ double weigh_share(const Problem& problem, int thread, int threads,
                                              const Fetch& fetch) {
  double weight = 0;
  XENT_NO_UNROLL
  for (int64_t last = problem.rows - 1 - thread; last >= 0; last -= kInFlight * threads) {
    int64_t labels[kInFlight];
    XENT_UNROLL
    for (int i = 0; i < kInFlight; ++i) {
      const int64_t row = last - i * threads;
      labels[i] = row >= 0 ? fetch(row) : problem.ignore_index;
    }
    XENT_UNROLL
    for (const int64_t label : labels) weight += interpret_label<Acc>(problem, label).weight;
  }
  return weight;
}

template <class Acc, int kPlainInFlight, int kOthersInFlight>
__device__ __forceinline__ double weigh_labels(const Problem& problem, int thread, int threads) {
  const RowLayout& layout = problem.layout;
  if (layout.rank == 1 && problem.target.dtype == DType::kInt64) {
    return weigh_share<Acc, kPlainInFlight>(problem, thread, threads, [&](int64_t row) {
      return problem.target.as<int64_t>()[row * layout.axes[0].strides.target];
    });
  }
  return weigh_share<Acc, kOthersInFlight>(problem, thread, threads, [&](int64_t row) {
    return read_integer(problem.target, layout.locate(row).target);
  });
}

// Another stream may change the guess between two blocks' reads, so each notes its own. A walk that
// begins itself has no partial weights, and their room is free.
__device__ __forceinline__ double* guesses_of_blocks(const Problem& problem) {
  return problem.partial_weights();
}

// For every pass but kGradientUnlessGuessed. The whole block must call it, once.
template <class Acc>
__device__ __forceinline__ Output<Acc> open_output(const Job& job) {
  const Problem& problem = job.problem;
  if (!job.plan.begins_itself) return Output<Acc>::of(problem);
  const GuessSlot slot = *job.guess;
  Totals totals;
  if (problem.mean_needs_labels()) {
    totals = sum_over_block({0, weigh_labels<Acc, 4, 1>(problem, threadIdx.x, blockDim.x)});
  }
  if (threadIdx.x == 0) {
    const State state = state_of_block() = begin_forward(problem, totals.weight, slot);
    guesses_of_blocks(problem)[blockIdx.x] = state.guess;
    if (blockIdx.x == 0) *problem.state = {state.factor, kNoGuess};
  }
  __syncthreads();
  return Output<Acc>::of(state_of_block());
}

// For kGradientUnlessGuessed. The whole cluster must call it, and gets one answer.
template <class Acc, Span kSpan>
__device__ __forceinline__ Output<Acc> reopen_output(const Job& job, const Team<kSpan>& team) {
  const Problem& problem = job.problem;
  if (!job.plan.begins_itself) return Output<Acc>::of(*problem.state);
  double* guesses = guesses_of_blocks(problem) + blockIdx.x - team.rank();
  GuessSlot slot = *job.guess;
  const double guess = guesses[threadIdx.x & (team.blocks() - 1)];
  const double factor = problem.state->factor;
  const double upstream = problem.upstream.at(0);
  State state = check_guess(factor, guess, upstream);
  state.writes_output = __syncthreads_or(state.writes_output);
  if (team.blocks() > 1) cluster_sync();
  if (threadIdx.x == 0) {
    guesses[team.rank()] = state.guess;
    slot.observe(upstream);
    if (blockIdx.x == 0) *job.guess = slot;
  }
  return Output<Acc>::of(state);
}

template <class Acc, Span kSpan>
__device__ __forceinline__ Output<Acc> output_of_walk(const Job& job, const Team<kSpan>& team) {
  return job.problem.pass == Pass::kGradientUnlessGuessed ? reopen_output<Acc>(job, team)
                                                          : open_output<Acc>(job);
}

}  // namespace xent::cuda
