// The GEMM kernel's one argument, and its shared memory.
#pragma once

#include <cuda.h>

#include "core/gemm/problem.h"
#include "cuda/device/ptx.cuh"
#include "cuda/gemm/plan.h"

namespace xent::cuda {

struct GemmJob {
  CUtensorMap input;
  CUtensorMap linear_weight;
  CUtensorMap tile;
  gemm::GemmProblem problem;
  GemmPlan plan;
  bool repeats = false;  // whether it takes only `problem.rows_to_repeat`
};

// TMA's swizzle repeats every 1024 bytes, and each matrix here is a multiple of that.
struct alignas(1024) GemmShared {
  struct Stage {
    BFloat16 input[kGemmRows][kGemmDepth];
    BFloat16 linear_weight[kGemmClasses][kGemmDepth];
  };
  using Box = BFloat16[kStoreRows][kStoreClasses];

  Stage stages[kGemmStages];
  Box store_boxes[kConsumers * kWarpgroupWarps][kStoreBoxes];
  Mbarrier full[kGemmStages];   // a stage has been loaded
  Mbarrier empty[kGemmStages];  // both blocks of the cluster have multiplied it
};

// Returns the kernel for a plan. It takes a GemmJob.
const void* gemm_kernel(const GemmPlan& plan);

}  // namespace xent::cuda
