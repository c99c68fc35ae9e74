// The arguments of the GEMM's main loop, and its shared memory.
#pragma once

#include <cuda.h>

#include "core/dtype.h"
#include "cuda/gemm/tile_queue.cuh"

namespace xent::cuda {

struct GemmJob {
  CUtensorMap input;
  CUtensorMap linear_weight;
  const BFloat16* bias;  // may be null
  int32_t hidden;
  int32_t classes;

  TileScheduler scheduler;
  const int32_t* listed_count;  // replaces the scheduler's `row_tiles`, if it has a list
  int32_t* tiles_taken;         // a counter that starts at 0
};

// TMA's swizzle repeats every 1024 bytes, and each matrix here is a multiple of that.
struct alignas(1024) GemmShared {
  struct Stage {
    BFloat16 input[kGemmRows][kGemmDepth];
    BFloat16 linear_weight[kGemmClasses][kGemmDepth];
  };

  Stage stages[kGemmStages];
  Mbarrier full[kGemmStages];   // a stage has been loaded
  Mbarrier empty[kGemmStages];  // both blocks of the cluster have multiplied it
  TileQueue queue;
};

template <class Epilogue>
struct KernelShared {
  GemmShared main_loop;
  typename Epilogue::Shared epilogue;
};

}  // namespace xent::cuda
