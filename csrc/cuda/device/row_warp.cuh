// A warp that works alone on one row, in the small kernels before and after a walk or a GEMM.
#pragma once

#include "cuda/device/pack.cuh"
#include "cuda/device/team.cuh"

namespace xent::cuda {

constexpr int kRowKernelThreads = 256;
constexpr int kRowsPerBlock = kRowKernelThreads / kWarpSize;

using BFloat16Pack = Pack<BFloat16>;
constexpr int kBFloat16PackSize = kPackSize<BFloat16>;

struct RowWarp : WarpGroup {
  static __device__ __forceinline__ int size() { return kWarpSize; }
  static __device__ __forceinline__ int rank() { return threadIdx.x % kWarpSize; }
  static __device__ __forceinline__ int64_t row() {
    return int64_t{blockIdx.x} * kRowsPerBlock + threadIdx.x / kWarpSize;
  }

  static __device__ __forceinline__ uint32_t ballot(bool condition) {
    return __ballot_sync(~0U, condition);
  }
  static __device__ __forceinline__ void sync() { __syncwarp(); }

  static __device__ __forceinline__ float dot(const BFloat16* left, const BFloat16* right,
                                              int length) {
    float sum = 0;
#pragma unroll 4
    for (int at = rank() * kBFloat16PackSize; at < length; at += kWarpSize * kBFloat16PackSize) {
      BFloat16Pack of_left, of_right;
      of_left.load_aligned(left + at);
      of_right.load_aligned(right + at);
      XENT_UNROLL
      for (int i = 0; i < kBFloat16PackSize; ++i) sum += of_left[i] * of_right[i];
    }
    RowWarp{}.sum(sum);
    return sum;
  }
};

}  // namespace xent::cuda
