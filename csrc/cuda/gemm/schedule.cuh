// What one pass's launches of the GEMM share in global memory. It is zeroed before the first.
//
// The second launch repeats only the row tiles that a kernel between the two has listed. In
// forward, one of their rows had a shift too far from its max. In backward, its exponentials were
// too coarse for the entropy's gradient.
#pragma once

#include "core/gemm/problem.h"

namespace xent::cuda {

struct Schedule {
  int32_t* tiles_taken;  // a counter for each launch
  int32_t* listed_count;
  int32_t* is_listed;  // for each row tile
  int32_t* listed;

  XENT_INLINE explicit Schedule(const gemm::GemmProblem& problem)
      : tiles_taken(problem.schedule),
        listed_count(problem.schedule + 2),
        is_listed(problem.schedule + 4),
        listed(is_listed + ceil_div(problem.rows(), gemm::kTileRows)) {}

  // The list's order varies from run to run, but no result depends on it.
  __device__ __forceinline__ void repeat(int64_t row) const {
    const auto tile = static_cast<int32_t>(row / gemm::kTileRows);
    if (atomicExch(is_listed + tile, 1) == 0) listed[atomicAdd(listed_count, 1)] = tile;
  }
};

}  // namespace xent::cuda
