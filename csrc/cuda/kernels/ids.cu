// The kernels for several ids in each row. A warp chooses a row's label, or takes the softmax over
// its ids. In the other steps each id has a thread.
#include "cuda/kernels/ids.h"

#include <algorithm>

#include "cuda/device/row_warp.cuh"
#include "cuda/host/runtime.cuh"

namespace xent::cuda {
namespace {

constexpr int64_t kMostBlocks = 1 << 20;

// Calls `visit(row, place)` for this warp's or this thread's share of `count` places in each row.
template <int kThreadsEach, class Visit>
__device__ __forceinline__ void for_each_place(const IdsProblem& problem, int64_t count,
                                               const Visit& visit) {
  constexpr int64_t kPerBlock = kRowKernelThreads / kThreadsEach;
  for (int64_t at = blockIdx.x * kPerBlock + threadIdx.x / kThreadsEach;
       at < problem.loss.rows * count; at += gridDim.x * kPerBlock) {
    const int64_t row = at / count;
    visit(row, at - row * count);
  }
}

__global__ void __launch_bounds__(kRowKernelThreads)
    choose_labels(const __grid_constant__ IdsProblem problem) {
  for_each_place<kWarpSize>(problem, 1,
                            [&](int64_t row, int64_t) { choose_label(problem, row, RowWarp{}); });
}

template <class Acc>
__global__ void __launch_bounds__(kRowKernelThreads)
    softmax_over_ids(const __grid_constant__ IdSoftmaxProblem problem) {
  const RowWarp warp{};
  if (warp.row() < problem.loss.rows) IdSoftmax<Acc, RowWarp>(problem, warp.row(), warp).run();
}

template <class Acc>
__global__ void __launch_bounds__(kRowKernelThreads)
    each_id(const __grid_constant__ IdsProblem problem) {
  for_each_place<1>(problem, problem.count,
                    [&](int64_t row, int64_t place) { Id<Acc>(problem, row, place).run(); });
}

}  // namespace

void run_ids(const IdsProblem& problem, void* stream) {
  const auto launch = [&](void (*kernel)(IdsProblem), int64_t threads_per_row) {
    const auto blocks = ceil_div<int64_t>(problem.loss.rows * threads_per_row, kRowKernelThreads);
    if (blocks == 0) return;
    launch_with(problem, kernel, static_cast<unsigned>(std::min(blocks, kMostBlocks)),
                kRowKernelThreads, stream);
  };
  if (problem.step == IdStep::kChooseLabels) return launch(choose_labels, kWarpSize);
  const bool is_float64 = problem.loss.logits.dtype == DType::kFloat64;
  launch(is_float64 ? each_id<double> : each_id<float>, problem.count);
}

void run_ids(const IdSoftmaxProblem& problem, void* stream) {
  if (problem.loss.rows == 0) return;
  const bool is_float64 = problem.loss.logits.dtype == DType::kFloat64;
  launch_with(problem, is_float64 ? softmax_over_ids<double> : softmax_over_ids<float>,
              ceil_div<int64_t>(problem.loss.rows, kRowsPerBlock), kRowKernelThreads, stream);
}

}  // namespace xent::cuda
