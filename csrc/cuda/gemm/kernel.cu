// The Hopper GEMM of a linear layer, whose epilogue stores exponentials and never a logit.
//
// Each block has three warpgroups. One thread of the first issues every TMA load, and the other two
// warpgroups take the block's tiles in turn. A consumer holds a whole 128×192 tile in registers,
// and computes its exponentials while the other consumer has the tensor cores. So the loss costs
// no time beyond the GEMM's. Nothing is accumulated atomically, and every run gives the same bits.
#include "cuda/gemm/epilogue.cuh"
#include "cuda/gemm/job.cuh"
#include "cuda/gemm/main_loop.cuh"
#include "cuda/gemm/scheduler.h"

namespace xent::cuda {
namespace {

// Together these fill the register file: 128·40 + 256·232 = 384·168.
constexpr int kProducerRegisters = 40;
constexpr int kConsumerRegisters = 232;

// Consumer i waits for its turn at this named barrier plus i. Barrier 0 is __syncthreads's.
constexpr int kFirstTurnBarrier = 1;
constexpr int kConsumerThreads = kConsumers * kWarpgroupThreads;

__device__ __forceinline__ int own_cluster() { return blockIdx.x / kGemmCluster; }
__device__ __forceinline__ int own_rank() { return blockIdx.x % kGemmCluster; }

__device__ __forceinline__ void produce(const GemmJob& job, GemmShared& shared,
                                        const TileScheduler& scheduler) {
  Step step{0};
  for (int index = own_cluster(); index < scheduler.tiles(); index += job.plan.clusters) {
    load_tile(job, shared, scheduler[index], own_rank(), step);
  }
}

template <class Epilogue>
__device__ __forceinline__ void consume(const GemmJob& job, GemmShared& shared,
                                        const TileScheduler& scheduler, int warp) {
  const int consumer = warp / kWarpgroupWarps;
  const int steps = steps_per_tile(job);
  const Epilogue epilogue(job, shared, warp);
  for (int turn = consumer;; turn += kConsumers) {
    const int index = own_cluster() + turn * job.plan.clusters;
    if (index >= scheduler.tiles()) break;
    const GemmTile tile = scheduler[index];
    Accumulators sums;
    sums.start(job.problem, Epilogue::classes_of(tile.class_tile));
    if (turn > 0) named_barrier_wait<kConsumerThreads>(kFirstTurnBarrier + consumer);
    multiply_tile(shared, {static_cast<uint32_t>(turn) * steps}, steps, sums, [&] {
      if (index + job.plan.clusters >= scheduler.tiles()) return;
      named_barrier_arrive<kConsumerThreads>(kFirstTurnBarrier + 1 - consumer);
    });
    epilogue.run(sums, tile.first_row + own_rank() * kGemmRows, tile.class_tile);
  }
  epilogue.finish();
}

template <class Epilogue>
__global__ void __cluster_dims__(kGemmCluster, 1, 1) __launch_bounds__(kGemmThreads, 1)
    linear_gemm(const __grid_constant__ GemmJob job) {
  extern __shared__ GemmShared gemm_shared[];
  GemmShared& shared = gemm_shared[0];
  const gemm::GemmProblem& problem = job.problem;
  const auto rows = job.repeats ? *problem.rows_to_repeat : gemm::RowRange{0, problem.rows()};
  const TileScheduler scheduler(rows, problem.class_tiles(), job.plan.group);
  if (own_cluster() >= scheduler.tiles()) return;

  if (threadIdx.x == 0) init_pipeline(shared);
  cluster_sync();
  // The shuffle tells the compiler that this is the same for all the threads of a warp.
  const int warp = __shfl_sync(~0U, threadIdx.x / kWarpSize, 0);
  if (warp < kWarpgroupWarps) {
    release_registers<kProducerRegisters>();
    if (threadIdx.x == 0) produce(job, shared, scheduler);
  } else {
    claim_registers<kConsumerRegisters>();
    consume<Epilogue>(job, shared, scheduler, warp - kWarpgroupWarps);
  }
  __syncwarp();
  cluster_sync();  // the other block may still arrive at this one's barriers
}

template <Profile kProfile, bool kStoresGradient = false>
const void* instance() {
  return reinterpret_cast<const void*>(linear_gemm<Epilogue<kProfile, kStoresGradient>>);
}

}  // namespace

const void* gemm_kernel(const GemmPlan& plan) {
  if (plan.stores_gradient) {
    return plan.profile == Profile::kStats ? instance<Profile::kStats, true>()
                                           : instance<Profile::kFull, true>();
  }
  switch (plan.profile) {
    case Profile::kScaled: return instance<Profile::kScaled>();
    case Profile::kCapped: return instance<Profile::kCapped>();
    case Profile::kStats: return instance<Profile::kStats>();
    case Profile::kLogProbs: return instance<Profile::kLogProbs>();
    case Profile::kCappedLogProbs: return instance<Profile::kCappedLogProbs>();
    case Profile::kSmoothed: return instance<Profile::kSmoothed>();
    default: return instance<Profile::kFull>();
  }
}

}  // namespace xent::cuda
