// The small kernels that run before and after the walk over the rows.
#include "core/steps.h"
#include "cuda/counting.cuh"
#include "cuda/kernels.h"
#include "cuda/totals.cuh"

namespace xent::cuda {
namespace {

// All of a thread's loads are in flight at once: by now they may have to come from DRAM.
constexpr int kPartialsPerThread = kMaxPartials / kMaxThreads;

template <class Acc>
__global__ void __launch_bounds__(kMaxThreads, 1) count_labels(const __grid_constant__ Job job) {
  const Problem& problem = job.problem;
  join_launch_chain();
  const int64_t thread = blockIdx.x * kMaxThreads + threadIdx.x;
  const int threads = gridDim.x * kMaxThreads;
  Totals totals;
  if (problem.has_plain_labels()) {
    totals.weight = weigh_share<Acc, kLabelsPerThread>(
        problem, thread, threads, [&](int64_t row) { return plain_label(problem, row); });
  } else {
    totals.weight =
        weigh_share<Acc, kLabelsPerThread / 2>(problem, thread, threads, [&](int64_t row) {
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
  join_launch_chain();
  const Totals totals = sum_over_block(
      {0, sum_share<1>(problem.partial_weights(), job.plan.counting_blocks, blockDim.x)});
  if (threadIdx.x == 0) *problem.state = begin_forward(problem, totals.weight, *job.guess);
}

__global__ void check(const __grid_constant__ Job job) {
  State& state = *job.problem.state;
  join_launch_chain();
  const double upstream = job.problem.upstream.at(0);
  state = check_guess(state.factor, state.guess, upstream);
  job.guess->observe(upstream);
}

__global__ void __launch_bounds__(kMaxThreads, 1) end(const __grid_constant__ Job job) {
  const Problem& problem = job.problem;
  join_launch_chain();
  const Totals totals = sum_over_block(
      share_of_partials<kPartialsPerThread>(job, blockDim.x, walk_counts_labels(problem)));
  if (threadIdx.x == 0) end_forward(problem, totals.loss, totals.weight);
}

}  // namespace

const void* chore_kernel(Chore chore, const Problem& problem) {
  switch (chore) {
    case Chore::kCountLabels:
      return problem.logits.dtype == DType::kFloat64
                 ? reinterpret_cast<const void*>(count_labels<double>)
                 : reinterpret_cast<const void*>(count_labels<float>);
    case Chore::kBeginForward: return reinterpret_cast<const void*>(begin);
    case Chore::kCheckGuess: return reinterpret_cast<const void*>(check);
    default: return reinterpret_cast<const void*>(end);
  }
}

}  // namespace xent::cuda
