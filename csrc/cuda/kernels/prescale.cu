// The kernel that chooses a gradient prescale. Each token's factor depends on the largest bound of
// all, so one block takes every token. That costs far less than the GEMMs on the same tokens.
#include "cuda/kernels/prescale.h"

#include "cuda/device/team.cuh"
#include "cuda/host/runtime.cuh"

namespace xent::cuda {
namespace {

struct WholeBlock {
  static __device__ __forceinline__ int size() { return kMaxThreads; }
  static __device__ __forceinline__ int rank() { return threadIdx.x; }

  static __device__ __forceinline__ double max(double value) {
    __shared__ double of_warps[kMaxThreads / kWarpSize];
    value = WarpGroup{}.max(value);
    __syncthreads();  // an earlier call may still be reading the buffer
    if (threadIdx.x % kWarpSize == 0) of_warps[threadIdx.x / kWarpSize] = value;
    __syncthreads();
    return WarpGroup{}.max(of_warps[threadIdx.x % kWarpSize]);
  }
};

__global__ void __launch_bounds__(kMaxThreads)
    prescale(const __grid_constant__ PrescaleProblem problem) {
  Prescale(problem).choose(WholeBlock{});
}

}  // namespace

void choose_prescale(const PrescaleProblem& problem, void* stream) {
  launch_with(problem, prescale, 1, kMaxThreads, stream);
}

}  // namespace xent::cuda
