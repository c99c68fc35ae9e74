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
  constexpr int kShare = kMaxPartials / kMaxThreads;
  double values[kShare];
  XENT_UNROLL
  for (int i = 0; i < kShare; ++i) {
    const int index = threadIdx.x + i * kMaxThreads;
    values[i] = index < count ? partials[index] : 0;
  }
  double sum = 0;
  XENT_UNROLL
  for (int i = 0; i < kShare; ++i) sum += values[i];
  return sum;
}

// From the last row to the first, so that the walk finds its first labels in L2.
template <class Acc, int kInFlight, class Fetch>
__device__ __forceinline__ double weigh_share(const Problem& problem, const Fetch& fetch) {
  const int threads = gridDim.x * kMaxThreads;
  double weight = 0;
  XENT_NO_UNROLL
  for (int64_t last = problem.rows - 1 - (blockIdx.x * kMaxThreads + threadIdx.x); last >= 0;
       last -= kInFlight * threads) {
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

template <class Acc>
__global__ void __launch_bounds__(kMaxThreads, 1) count_labels(const __grid_constant__ Job job) {
  const Problem& problem = job.problem;
  const RowLayout& layout = problem.layout;
  join_launch_chain();
  Totals totals;
  if (layout.rank == 1 && problem.target.dtype == DType::kInt64) {
    totals.weight = weigh_share<Acc, kLabelsPerThread>(problem, [&](int64_t row) {
      return problem.target.as<int64_t>()[row * layout.axes[0].strides.target];
    });
  } else {
    totals.weight = weigh_share<Acc, kLabelsPerThread / 2>(problem, [&](int64_t row) {
      return read_integer(problem.target, layout.locate(row).target);
    });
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

__global__ void __launch_bounds__(kMaxThreads, 1) end(const __grid_constant__ Job job) {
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
