// The GEMM with the loss's epilogue, as its launches see it.
#pragma once

#include "core/gemm/problem.h"
#include "cuda/gemm/job.cuh"

namespace xent::cuda {

// A warp stores its results through shared memory of its own, in a row of boxes of this shape.
constexpr int kStoreRows = 16;
constexpr int kStoreClasses = 64;
constexpr int kStoreBoxes = kGemmClasses / kStoreClasses;

// What the loss's epilogues share, whatever their profile.
struct LossEpilogueTypes {
  struct Arguments {
    CUtensorMap tile;
    gemm::GemmProblem problem;
  };
  using Box = BFloat16[kStoreRows][kStoreClasses];
  struct Shared {
    Box boxes[kConsumers * kWarpgroupWarps][kStoreBoxes];
  };
};

// Returns the kernel for a plan. It takes a GemmJob and the `Arguments`.
const void* loss_kernel(const GemmPlan& plan);
const void* logits_kernel(Profile profile);  // the one for Stored::kLogits

}  // namespace xent::cuda
