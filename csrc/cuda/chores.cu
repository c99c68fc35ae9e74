// The small kernels that run before and after the walk over the rows.
#include "core/label.h"
#include "core/steps.h"
#include "cuda/kernels.h"
#include "cuda/totals.cuh"

namespace xent::cuda {
namespace {

// Static, since the first call may come under graph capture, where nothing can be allocated.
__device__ GuessSlot guesses[kGuessSlots];

// All of a thread's loads are in flight at once: by now they may have to come from DRAM.
__device__ __forceinline__ double sum_share(const double* partials, int count) {
  double values[kMaxPartials / kMaxThreads];
  int index = threadIdx.x;
  XENT_UNROLL
  for (double& value : values) {
    value = index < count ? partials[index] : 0;
    index += kMaxThreads;
  }
  double sum = 0;
  XENT_UNROLL
  for (const double value : values) sum += value;
  return sum;
}

template <class Acc>
__global__ void __launch_bounds__(kMaxThreads) count_labels(const __grid_constant__ Job job) {
  const Problem& problem = job.problem;
  join_launch_chain();
  const int64_t threads = int64_t{gridDim.x} * blockDim.x;
  Totals totals;
  for (int64_t first = blockIdx.x * blockDim.x + threadIdx.x; first < problem.rows;
       first += kLabelsPerThread * threads) {
    int64_t labels[kLabelsPerThread];
    XENT_UNROLL
    for (int i = 0; i < kLabelsPerThread; ++i) {
      const int64_t row = first + i * threads;
      labels[i] = row < problem.rows
                      ? read_integer(problem.target, problem.layout.locate(row).target)
                      : problem.ignore_index;
    }
    XENT_UNROLL
    for (const int64_t label : labels) totals.weight += interpret_label<Acc>(problem, label).weight;
  }
  totals = sum_over_block(totals);
  if (threadIdx.x != 0) return;
  if (gridDim.x == 1) {
    begin_forward(problem, totals.weight, guesses[guess_slot_of(problem)]);
  } else {
    problem.partial_weights()[blockIdx.x] = totals.weight;
  }
}

__global__ void __launch_bounds__(kMaxThreads) begin(const __grid_constant__ Job job) {
  join_launch_chain();
  const Totals totals =
      sum_over_block({0, sum_share(job.problem.partial_weights(), job.plan.counting_blocks)});
  if (threadIdx.x != 0) return;
  begin_forward(job.problem, totals.weight, guesses[guess_slot_of(job.problem)]);
}

__global__ void check(const __grid_constant__ Job job) {
  join_launch_chain();
  check_guess(job.problem, guesses[guess_slot_of(job.problem)]);
}

__global__ void __launch_bounds__(kMaxThreads) end(const __grid_constant__ Job job) {
  const Problem& problem = job.problem;
  join_launch_chain();
  Totals totals{sum_share(problem.partial_losses(), job.plan.clusters)};
  if (problem.pass == Pass::kLoss)
    totals.weight = sum_share(problem.partial_weights(), job.plan.clusters);
  totals = sum_over_block(totals);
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
