// The groups that kBrief's records merge across.
#pragma once

#include <type_traits>

#include "cuda/team.cuh"

namespace xent::cuda {

// A WarpGroup that takes every step whatever its mask, since branches cost more than shuffles.
struct UnbranchedGroup {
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

// All of a block's threads. A kernel may call each function once, since no barrier ends it.
struct BlockGroup {
  static constexpr int kMostWarps = kMostHoldingThreads / kWarpSize;
  UnbranchedGroup warps;

  template <class V>
  __device__ __forceinline__ V max(V value) const {
    __shared__ V board[1][kMostWarps];
    value = WarpGroup{}.max(value);
    trade(board, value);
    return warps.max(value);
  }

  template <class... V>
  __device__ __forceinline__ void sum(V&... values) const {
    __shared__ std::common_type_t<V...> board[sizeof...(V)][kMostWarps];
    WarpGroup{}.sum(values...);
    trade(board, values...);
    warps.sum(values...);
  }

  // Each warp posts its values, and each lane takes one warp's.
  template <class Board, class... V>
  __device__ __forceinline__ void trade(Board& board, V&... values) const {
    auto* line = board;
    if (threadIdx.x % kWarpSize == 0) (((*line++)[threadIdx.x / kWarpSize] = values), ...);
    __syncthreads();
    line = board;
    ((values = (*line++)[threadIdx.x & warps.mask]), ...);
  }
};

}  // namespace xent::cuda
