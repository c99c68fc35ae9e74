// The kernels around the GEMM, which do the steps of core/gemm/rows.h. All but `rewrite_rows` give
// each row a warp, and move only the input or a few values for each row.
#pragma once

#include "core/gemm/exact_entries.h"
#include "core/gemm/rows.h"
#include "cuda/device/branchless_groups.cuh"
#include "cuda/device/row_warp.cuh"
#include "cuda/gemm/schedule.cuh"

namespace xent::cuda {

static_assert(gemm::kAlignment % kBFloat16PackSize == 0);
static_assert(gemm::kGroupClasses == kWarpSize * gemm::kTileClasses);

// Runs before a forward GEMM.
__global__ void __launch_bounds__(kRowKernelThreads)
    guess_shifts(const __grid_constant__ gemm::GemmProblem problem) {
  const int64_t row = RowWarp::row();
  if (row >= problem.loss.rows) return;
  const Label<float> label = label_of_row(problem.loss, row);
  float shift = 0;
  if (label.kept() && problem.loss.classes > 0) {
    const int64_t index = gemm::shifting_class(label);
    const float product =
        RowWarp::dot(problem.input + row * problem.hidden,
                     problem.linear_weight + index * problem.hidden, problem.hidden);
    shift = gemm::first_shift(problem, row, label, product);
  }
  if (RowWarp::rank() == 0) problem.shifts[row] = shift;
}

// Runs after a forward GEMM.
__global__ void __launch_bounds__(kRowKernelThreads)
    merge_rows(const __grid_constant__ gemm::GemmProblem problem) {
  const int64_t row = RowWarp::row();
  if (row < problem.loss.rows && gemm::merge_row(problem, row, RowWarp{}))
    Schedule(problem).repeat(row);
}

// The one pass over the tile, for the entropy's gradient and for smoothing with class weights.
// Each row has a block.
template <bool kChecksLogs>
__global__ void __launch_bounds__(kRowKernelThreads)
    rewrite_rows(const __grid_constant__ gemm::GemmProblem problem) {
  constexpr int kStride = kRowKernelThreads * kBFloat16PackSize;
  constexpr int kLoadsInFlight = 4;
  const int64_t row = blockIdx.x;
  const Label<float> label = label_of_row(problem.loss, row);
  if (!label.kept()) return;
  const gemm::RowGradient gradient(problem, row, label);
  const auto factors = gradient.factors();
  BFloat16* entries = problem.tile + row * problem.pitch;
  float excess = 0;
  for (int first = threadIdx.x * kBFloat16PackSize; first < problem.pitch;
       first += kLoadsInFlight * kStride) {
    BFloat16Pack packs[kLoadsInFlight];
    XENT_UNROLL
    for (int load = 0; load < kLoadsInFlight; ++load) {
      const int at = first + load * kStride;
      if (at < problem.pitch) packs[load].load_aligned(entries + at);
    }
    XENT_UNROLL
    for (int load = 0; load < kLoadsInFlight; ++load) {
      const int at = first + load * kStride;
      if (at >= problem.pitch) break;
      float values[kBFloat16PackSize];
      XENT_UNROLL
      for (int i = 0; i < kBFloat16PackSize; ++i) values[i] = packs[load][i];
      excess += gradient.rewrite(factors, at, values);
      BFloat16Pack::rounded(values).store_aligned(entries + at);
    }
  }
  if constexpr (kChecksLogs) {
    BlockGroup{{kRowKernelThreads / kWarpSize - 1}}.sum(excess);
    if (threadIdx.x == 0 && excess > 0) Schedule(problem).repeat(row);
  }
}

// The last kernel of a backward pass.
__global__ void __launch_bounds__(kRowKernelThreads)
    finish_rows(const __grid_constant__ gemm::GemmProblem problem) {
  const int64_t row = RowWarp::row();
  if (row >= problem.loss.rows) return;
  const Label<float> label = label_of_row(problem.loss, row);
  gemm::RowScale scale;
  if (RowWarp::rank() == 0) {
    if (label.kept()) scale = gemm::RowGradient(problem, row, label).finish();
    scale.write(problem, row);
  }
  __syncwarp();  // an id's entry must land after the label's
  scale.scale = __shfl_sync(~0U, scale.scale, 0);
  if (label.kept()) gemm::write_id_entries(problem, row, scale.scale, RowWarp{});
}

// The same for the FP8 backward pass.
__global__ void __launch_bounds__(kRowKernelThreads)
    split_rows(const __grid_constant__ gemm::GemmProblem problem) {
  if (RowWarp::row() < problem.loss.rows) gemm::split_row(problem, RowWarp::row(), RowWarp{});
}

}  // namespace xent::cuda
