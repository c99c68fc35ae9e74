// The shape of the Hopper GEMM, and its launch for one problem. This is plain C++, so it is tested
// on any machine.
#pragma once

#include <cstdint>
#include <string>

#include "core/gemm/problem.h"
#include "core/profile.h"
#include "cuda/host/planner.h"

namespace xent::cuda {

// A block multiplies 128 rows by 192 classes, 64 hidden units at a step. On an H100 that is as fast
// as cuBLAS, with the epilogue included. Tiles of 128 classes take up to a third longer, and tiles
// of 256 leave no registers for a second tile in flight.
constexpr int kGemmRows = 128;
constexpr int kGemmClasses = gemm::kTileClasses;
constexpr int kGemmDepth = 64;
constexpr int kGemmStages = 4;

// The blocks of a cluster take neighbouring rows, and share each load of the weight.
constexpr int kGemmCluster = 2;
static_assert(kGemmCluster * kGemmRows == gemm::kTileRows);

// One producer warpgroup loads, and two consumers take turns at the tensor cores.
constexpr int kWarpgroupWarps = 4;
constexpr int kWarpgroupThreads = kWarpgroupWarps * kWarpSize;
constexpr int kConsumers = 2;
constexpr int kGemmThreads = (1 + kConsumers) * kWarpgroupThreads;

// The FP8 products have tiles of the same shape, of which each consumer takes half.
constexpr int kFp8Stages = 5;

// What the epilogue stores, if anything.
enum class Stored : uint8_t { kExponentials, kGradient, kTail, kLogits };

struct GemmPlan {
  Profile profile = Profile::kScaled;  // of the epilogue
  Stored stored = Stored::kExponentials;
  int clusters = 0;
  int group = 0;  // the row tiles that go through the classes together

  void choose_epilogue(const gemm::GemmProblem& problem);
};

// Of the overrides, only `max_clusters` applies.
GemmPlan make_gemm_plan(const gemm::GemmProblem& problem, int multiprocessors,
                        const Overrides& overrides = {});

std::string to_string(const GemmPlan& plan);

// An FP8 product's summed axis is cut into `splits`, so that a few tiles can fill the GPU.
struct ProductPlan {
  int clusters = 0;
  int group = 0;
  int splits = 1;
  int steps_in_split = 0;
};

// A split is a multiple of `least_steps`.
ProductPlan make_product_plan(int64_t tiles, int steps, int least_steps, int multiprocessors,
                              const Overrides& overrides = {});

}  // namespace xent::cuda
