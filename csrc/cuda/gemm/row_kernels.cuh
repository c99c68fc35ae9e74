// The kernels around the GEMM, which do the steps of core/gemm/rows.h. All but `rewrite_rows` give
// each row a warp, and move only the input or a few values for each row.
#pragma once

#include <climits>

#include "core/gemm/rows.h"
#include "cuda/device/branchless_groups.cuh"
#include "cuda/device/row_warp.cuh"

namespace xent::cuda {

static_assert(gemm::kAlignment % kBFloat16PackSize == 0);
static_assert(gemm::kGroupClasses == kWarpSize * gemm::kTileClasses);

__device__ __forceinline__ void repeat_no_row(const gemm::GemmProblem& problem) {
  *problem.rows_to_repeat = {INT_MAX, 0};
}

__device__ __forceinline__ void repeat_row(const gemm::GemmProblem& problem, int64_t row) {
  atomicMin(&problem.rows_to_repeat->first, static_cast<int32_t>(row));
  atomicMax(&problem.rows_to_repeat->end, static_cast<int32_t>(row + 1));
}

// Runs before a forward GEMM.
__global__ void __launch_bounds__(kRowKernelThreads)
    guess_shifts(const __grid_constant__ gemm::GemmProblem problem) {
  const int64_t row = RowWarp::row();
  if (row >= problem.loss.rows) return;
  if (row == 0 && RowWarp::rank() == 0) repeat_no_row(problem);
  const Label<float> label = gemm::label_of(problem, row);
  float shift = 0;
  if (label.kept() && problem.loss.classes > 0) {
    const int64_t index = gemm::shifting_class(label);
    const float product =
        dot_product(problem.input + row * problem.hidden,
                    problem.linear_weight + index * problem.hidden, problem.hidden);
    shift = gemm::first_shift(problem, row, label, product);
  }
  if (RowWarp::rank() == 0) problem.shifts[row] = shift;
}

// Runs after a forward GEMM.
__global__ void __launch_bounds__(kRowKernelThreads)
    merge_rows(const __grid_constant__ gemm::GemmProblem problem) {
  const int64_t row = RowWarp::row();
  if (row < problem.loss.rows && gemm::merge_row(problem, row, RowWarp{})) repeat_row(problem, row);
}

// One thread runs this before a `rewrite_rows` that checks its logs.
__global__ void clear_rows_to_repeat(const __grid_constant__ gemm::GemmProblem problem) {
  repeat_no_row(problem);
}

// The one pass over the tile, for smoothing and for the entropy's gradient. Each row has a block.
template <bool kChecksLogs>
__global__ void __launch_bounds__(kRowKernelThreads)
    rewrite_rows(const __grid_constant__ gemm::GemmProblem problem) {
  constexpr int kStride = kRowKernelThreads * kBFloat16PackSize;
  constexpr int kLoadsInFlight = 4;
  const int64_t row = blockIdx.x;
  const Label<float> label = gemm::label_of(problem, row);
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
    if (threadIdx.x == 0 && excess > 0) repeat_row(problem, row);
  }
}

// The last kernel of a backward pass.
__global__ void __launch_bounds__(kRowKernelThreads)
    finish_rows(const __grid_constant__ gemm::GemmProblem problem) {
  const int64_t row = RowWarp::row();
  if (row >= problem.loss.rows) return;
  const Label<float> label = gemm::label_of(problem, row);
  float scale = 0;
  if (RowWarp::rank() == 0) {
    if (label.kept()) scale = gemm::RowGradient(problem, row, label).finish();
    gemm::write_row_scale(problem, row, scale);
  }
  __syncwarp();  // an id's entry must land after the label's
  scale = __shfl_sync(~0U, scale, 0);
  if (label.kept()) gemm::write_id_entries(problem, row, scale, RowWarp{});
  if (problem.scaled_input == nullptr) return;

  const BFloat16* __restrict__ input = problem.input + row * problem.hidden;
  BFloat16* __restrict__ scaled = problem.scaled_input + row * problem.hidden;
#pragma unroll 4
  for (int at = RowWarp::rank() * kBFloat16PackSize; at < problem.hidden;
       at += kWarpSize * kBFloat16PackSize) {
    BFloat16Pack pack;
    pack.load_aligned(input + at);
    float values[kBFloat16PackSize];
    XENT_UNROLL
    for (int i = 0; i < kBFloat16PackSize; ++i) values[i] = label.kept() ? scale * pack[i] : 0;
    // Not a streaming store, since the next GEMM reads this many times.
    *reinterpret_cast<uint4*>(scaled + at) = bit_cast<uint4>(BFloat16Pack::rounded(values).words);
  }
}

}  // namespace xent::cuda
