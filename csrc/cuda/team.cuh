// The threads that share a row: part of a warp, several warps, or the blocks of a cluster.
#pragma once

#include "cuda/plan.h"
#include "cuda/ptx.cuh"
#include "cuda/staging.cuh"

namespace xent::cuda {

// The threads of a warp whose indices differ only in the bits of `mask`. Every member gets the same
// result, since each step's operation is commutative.
struct WarpGroup {
  int mask = kWarpSize - 1;

  template <class V>
  __device__ __forceinline__ V max(V value) const {
    for_each_bit([&](int bit) { value = fmax(value, __shfl_xor_sync(~0U, value, bit)); });
    return value;
  }

  template <class... V>
  __device__ __forceinline__ void sum(V&... values) const {
    for_each_bit([&](int bit) { ((values += __shfl_xor_sync(~0U, values, bit)), ...); });
  }

  template <class Visit>
  __device__ __forceinline__ void for_each_bit(const Visit& visit) const {
    XENT_UNROLL
    for (int bit = 1; bit < kWarpSize; bit *= 2) {
      if (mask & bit) visit(bit);
    }
  }
};

// All the threads of a cluster must construct a Team, and call `merge` equally often, at least
// once.
class Team {
 public:
  __device__ __forceinline__ explicit Team(const Plan& plan) : plan_(plan) {
    // No block may write to another's shared memory before that one has started.
    if (plan.cluster > 1) cluster_arrive_relaxed();
  }

  __device__ __forceinline__ int per_block() const { return shape().per_block; }
  __device__ __forceinline__ int rank() const { return blockIdx.x & (plan_.cluster - 1); }
  __device__ __forceinline__ int cluster() const { return blockIdx.x >> shape().cluster_bits; }
  __device__ __forceinline__ bool leads() const { return lane() == 0 && rank() == 0; }

  // Which of the block's teams this thread is in.
  __device__ __forceinline__ int index() const {
    return (threadIdx.x >> shape().index_shift) & (per_block() - 1);
  }

  __device__ __forceinline__ int lane() const {
    return (threadIdx.x >> shape().lane_shift) & (plan_.lanes - 1);
  }

  // Among the team's threads in this block.
  __device__ __forceinline__ void sync() const {
    if (spans_warps()) {
      __syncthreads();
    } else {
      __syncwarp();
    }
  }

  // Leaves the whole row's record in every thread. It is also a barrier: what the team read before
  // may be overwritten after.
  template <class RowRecord>
  __device__ __forceinline__ void merge(RowRecord& record) {
    if (plan_.lanes == 1 && plan_.cluster == 1) return;
    const WarpGroup group{shape().warp_mask};
    record.merge_across(group);
    if (spans_warps() || plan_.cluster > 1) {
      record = exchange(record);
      record.merge_across(group);
    } else {
      __syncwarp();
    }
  }

 private:
  __device__ __forceinline__ const TeamShape& shape() const { return plan_.team; }
  __device__ __forceinline__ bool spans_warps() const { return shape().warps > 1; }

  // Each warp posts its record to every block; its `members` then share out the team's records.
  template <class RowRecord>
  __device__ __forceinline__ RowRecord exchange(const RowRecord& record) {
    const int warps = shape().warps;
    const int members = 1 << shape().member_bits;
    const int member = lane() & (members - 1);
    const int posts = warps * plan_.cluster;
    // Two boards take turns, so that a fast warp's next post cannot reach one still being read.
    auto* board = reinterpret_cast<RowRecord*>(shared_memory()) +
                  (exchanges_ & 1) * posts * per_block() + index();
    RowRecord* post = board + (rank() * warps + (lane() >> shape().member_bits)) * per_block();

    if (plan_.cluster > 1) {
      if (exchanges_ == 0) cluster_wait();
      XENT_NO_UNROLL
      for (int to = member; to < plan_.cluster; to += members) *in_block(post, to) = record;
      cluster_arrive();
      cluster_wait();
    } else {
      if (member == 0) *post = record;
      __syncthreads();
    }
    ++exchanges_;

    RowRecord merged = member < posts ? board[member * per_block()] : RowRecord::empty();
    XENT_NO_UNROLL
    for (int i = member + members; i < posts; i += members) merged.merge(board[i * per_block()]);
    return merged;
  }

  const Plan& plan_;
  unsigned exchanges_ = 0;
};

}  // namespace xent::cuda
