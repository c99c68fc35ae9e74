// Which part a thread has in a GEMM's cluster, and how its two consumers share the tensor cores.
#pragma once

#include "cuda/device/hopper_ptx.cuh"
#include "cuda/gemm/plan.h"

namespace xent::cuda {

__device__ __forceinline__ int own_cluster() { return blockIdx.x / kGemmCluster; }
__device__ __forceinline__ int own_rank() { return blockIdx.x % kGemmCluster; }

// Returns the warp's number among the consumers', which is negative for a producer's. The shuffle
// tells the compiler that it is the same for all the threads of a warp.
__device__ __forceinline__ int consumer_warp() {
  return __shfl_sync(~0U, threadIdx.x / kWarpSize, 0) - kWarpgroupWarps;
}

// Consumer i waits for its turn at this named barrier plus i. Barrier 0 is __syncthreads's.
constexpr int kFirstTurnBarrier = 1;
constexpr int kConsumerThreads = kConsumers * kWarpgroupThreads;

__device__ __forceinline__ void wait_for_turn(int consumer) {
  named_barrier_wait<kConsumerThreads>(kFirstTurnBarrier + consumer);
}

__device__ __forceinline__ void pass_turn(int consumer) {
  named_barrier_arrive<kConsumerThreads>(kFirstTurnBarrier + 1 - consumer);
}

}  // namespace xent::cuda
