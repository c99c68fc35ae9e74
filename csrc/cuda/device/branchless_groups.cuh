// All-reduces over part of a warp and over a block, for the register softmax. A record merges
// across either.
#pragma once

#include <type_traits>

#include "cuda/device/team.cuh"

namespace xent::cuda {

// Like WarpGroup, but it takes all five shuffles whatever the mask, since branches cost more.
struct BranchlessGroup {
  int mask;

  template <class V>
  __device__ __forceinline__ V max(V value) const {
    WarpGroup{}.for_each_bit(
        [&](int bit) { value = Math<V>::max(__shfl_xor_sync(~0U, value, bit & mask), value); });
    return value;
  }

  template <class... V>
  __device__ __forceinline__ void sum(V&... values) const {
    WarpGroup{}.for_each_bit([&](int bit) {
      const auto add = [&](auto& own, auto other) { own += mask & bit ? other : 0; };
      (add(values, __shfl_xor_sync(~0U, values, bit)), ...);
    });
  }
};

// All of a block's threads. A kernel may call each function only once, since no barrier guards the
// buffer against a second write.
struct BlockGroup {
  static constexpr int kMostWarps = kMaxRegisterThreads / kWarpSize;
  BranchlessGroup warps;

  template <class V>
  __device__ __forceinline__ V max(V value) const {
    __shared__ V buffer[1][kMostWarps];
    value = WarpGroup{}.max(value);
    exchange(buffer, value);
    return warps.max(value);
  }

  template <class... V>
  __device__ __forceinline__ void sum(V&... values) const {
    __shared__ std::common_type_t<V...> buffer[sizeof...(V)][kMostWarps];
    WarpGroup{}.sum(values...);
    exchange(buffer, values...);
    warps.sum(values...);
  }

  // Each warp writes its values to shared memory, and each lane reads one warp's.
  template <class Buffer, class... V>
  __device__ __forceinline__ void exchange(Buffer& buffer, V&... values) const {
    auto* line = buffer;
    if (threadIdx.x % kWarpSize == 0) (((*line++)[threadIdx.x / kWarpSize] = values), ...);
    __syncthreads();
    line = buffer;
    ((values = (*line++)[threadIdx.x & warps.mask]), ...);
  }
};

}  // namespace xent::cuda
