// The kernels for several ids in each row. A warp chooses a row's label, or makes an id's logit
// from a hidden state. In the other steps each id has a thread.
#include "cuda/kernels/ids.h"

#include <algorithm>

#include "core/gemm/problem.h"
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

__global__ void __launch_bounds__(kRowKernelThreads)
    multiply_ids(const __grid_constant__ IdsProblem problem) {
  for_each_place<kWarpSize>(problem, problem.count, [&](int64_t row, int64_t place) {
    const Id<float> id(problem, row, place);
    if (id.index() < 0) return;
    const BFloat16* weight = problem.linear_weight + int64_t{id.index()} * problem.hidden;
    const float product =
        RowWarp::dot(problem.input + row * problem.hidden, weight, problem.hidden);
    if (RowWarp::rank() == 0) id.set_logit(product + gemm::bias_of(problem.bias, id.index()));
  });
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
  if (problem.linear_weight != nullptr) return launch(multiply_ids, problem.count * kWarpSize);
  const bool is_float64 = problem.loss.logits.dtype == DType::kFloat64;
  launch(is_float64 ? each_id<double> : each_id<float>, problem.count);
}

}  // namespace xent::cuda
