// The small kernels that run before and after the walk over a large problem's rows.
//
// `count_labels` and `begin` find the mean's denominator and choose the guess, since the walk needs
// both to scale the gradient. `check` compares the guess with the real upstream gradient, so that
// the host never has to wait for it. `end` sums the blocks' partial losses. All but `count_labels`
// are one block.
#include "core/steps.h"
#include "cuda/device/counting.cuh"
#include "cuda/device/totals.cuh"
#include "cuda/kernels/table.h"

namespace xent::cuda {
namespace {

// A thread of `end` has all its loads in flight at once, since they may have to come from DRAM.
constexpr int kPartialsPerThread = kMaxPartials / kMaxThreads;

template <class Acc>
__global__ void __launch_bounds__(kMaxThreads, 1) count_labels(const __grid_constant__ Job job) {
  const Problem& problem = job.problem;
  wait_for_prior_kernel();
  const int64_t thread = blockIdx.x * kMaxThreads + threadIdx.x;
  const int threads = gridDim.x * kMaxThreads;
  Totals totals;
  if (problem.has_plain_labels()) {
    totals.weight = sum_label_weights<Acc, kLabelsPerThread>(
        problem, thread, threads, [&](int64_t row) { return plain_label(problem, row); });
  } else {
    totals.weight =
        sum_label_weights<Acc, kLabelsPerThread / 2>(problem, thread, threads, [&](int64_t row) {
          return read_integer(problem.target, problem.layout.locate(row).target);
        });
  }
  totals = sum_over_block(totals);
  if (threadIdx.x != 0) return;
  if (gridDim.x == 1) {
    *problem.state = begin_forward(problem, totals.weight, *job.guess);
  } else {
    problem.partial_weights()[blockIdx.x] = totals.weight;
  }
}

__global__ void __launch_bounds__(kMaxThreads) begin(const __grid_constant__ Job job) {
  const Problem& problem = job.problem;
  wait_for_prior_kernel();
  const Totals totals = sum_over_block(
      {0, sum_partials<1>(problem.partial_weights(), job.plan.counting_blocks, blockDim.x)});
  if (threadIdx.x == 0) *problem.state = begin_forward(problem, totals.weight, *job.guess);
}

__global__ void check(const __grid_constant__ Job job) {
  State& state = *job.problem.state;
  wait_for_prior_kernel();
  const double upstream = job.problem.upstream.at(0);
  state = check_guess(state.factor, state.guess, upstream);
  job.guess->observe(upstream);
}

__global__ void __launch_bounds__(kMaxThreads, 1) end(const __grid_constant__ Job job) {
  const Problem& problem = job.problem;
  wait_for_prior_kernel();
  const Totals totals = sum_over_block(
      sum_partial_totals<kPartialsPerThread>(job, blockDim.x, walk_counts_labels(problem)));
  if (threadIdx.x == 0) end_forward(problem, totals.loss, totals.weight);
}

}  // namespace

const void* auxiliary_kernel(Auxiliary which, const Problem& problem) {
  switch (which) {
    case Auxiliary::kCountLabels:
      return problem.logits.dtype == DType::kFloat64
                 ? reinterpret_cast<const void*>(count_labels<double>)
                 : reinterpret_cast<const void*>(count_labels<float>);
    case Auxiliary::kBeginForward: return reinterpret_cast<const void*>(begin);
    case Auxiliary::kCheckGuess: return reinterpret_cast<const void*>(check);
    default: return reinterpret_cast<const void*>(end);
  }
}

}  // namespace xent::cuda
