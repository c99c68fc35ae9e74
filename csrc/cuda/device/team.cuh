// A team is the threads that share one row: part of a warp, several warps, or the blocks of a
// cluster. This file maps threads to teams, and merges a team's records.
#pragma once

#include "core/arithmetic.h"
#include "cuda/device/ptx.cuh"
#include "cuda/device/staging.cuh"
#include "cuda/plan.h"

namespace xent::cuda {

// The threads of a warp whose indices differ only in the bits of `mask`. Every member gets the same
// result, since each step's operation is commutative.
struct WarpGroup {
  int mask = kWarpSize - 1;

  template <class V>
  __device__ __forceinline__ V max(V value) const {
    for_each_bit([&](int bit) { value = Math<V>::max(__shfl_xor_sync(~0U, value, bit), value); });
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

// What is known at compile time of a team's size. What is not known costs every warp branches on
// every row.
enum class Span : uint8_t {
  kThread,
  kWarp,   // neighbouring threads of one warp
  kBlock,  // a whole block, and the others of its cluster
  kAny,
};

// All the threads of a cluster must call `open`, `merge` and `close` together.
template <Span kSpan>
class Team {
 public:
  __device__ __forceinline__ explicit Team(const Plan& plan) : plan_(plan) {}

  __device__ __forceinline__ int lanes() const { return kSpan == Span::kThread ? 1 : plan_.lanes; }
  __device__ __forceinline__ int blocks() const { return kSpan <= Span::kWarp ? 1 : plan_.cluster; }
  __device__ __forceinline__ int rank() const { return blockIdx.x & (blocks() - 1); }
  __device__ __forceinline__ bool leads() const { return lane() == 0 && rank() == 0; }

  __device__ __forceinline__ unsigned cluster() const {
    return kSpan <= Span::kWarp ? blockIdx.x : blockIdx.x >> shape().cluster_bits;
  }

  __device__ __forceinline__ int per_block() const {
    return kSpan == Span::kBlock ? 1 : shape().per_block;
  }

  // Which of the block's teams this thread is in.
  __device__ __forceinline__ int index() const {
    if constexpr (kSpan == Span::kThread) return threadIdx.x;
    return (threadIdx.x >> shape().index_shift) & (per_block() - 1);
  }

  __device__ __forceinline__ int lane() const {
    if constexpr (kSpan == Span::kBlock) return threadIdx.x;
    return (threadIdx.x >> (kSpan == Span::kWarp ? 0 : shape().lane_shift)) & (lanes() - 1);
  }

  // Initialises the mbarriers. No block may store to another before that one has done so.
  __device__ __forceinline__ void open() const {
    if (blocks() == 1) return;
    if (threadIdx.x < 2) mbarriers()[threadIdx.x].init();
    cluster_arrive();
  }

  __device__ __forceinline__ void close() const {
    if (blocks() > 1 && exchanges_ == 0) cluster_wait();
  }

  // A barrier among the team's threads in this block.
  __device__ __forceinline__ void sync() const {
    if (spans_warps()) {
      __syncthreads();
    } else {
      __syncwarp();
    }
  }

  // Whether a condition on the row holds for any team that merges in step with this one.
  __device__ __forceinline__ bool any(bool condition) const {
    if (kSpan == Span::kBlock || per_block() == 1) return condition;
    return spans_warps() || blocks() > 1 ? __syncthreads_or(condition) : __any_sync(~0U, condition);
  }

  // Gives every thread the whole row's record. When it returns, the team has finished reading the
  // row. `rate` is passed on to the record's merges, if they take one.
  template <class RowRecord, class... Rate>
  __device__ __forceinline__ void merge(RowRecord& record, Rate... rate) {
    if (kSpan != Span::kBlock && lanes() == 1 && blocks() == 1) return;
    const WarpGroup group{kSpan == Span::kBlock ? kWarpSize - 1 : shape().warp_mask};
    record.merge_across(group, rate...);
    if (spans_warps() || blocks() > 1) {
      exchange(record, rate...);
      record.merge_across(group, rate...);
    } else {
      __syncwarp();
    }
  }

 private:
  __device__ __forceinline__ const TeamShape& shape() const { return plan_.team; }

  __device__ __forceinline__ bool spans_warps() const {
    return kSpan == Span::kBlock || (kSpan == Span::kAny && shape().warps > 1);
  }

  static __device__ __forceinline__ Mbarrier* mbarriers() {
    return reinterpret_cast<Mbarrier*>(shared_memory());
  }

  // Each warp stores its record to the shared memory of every block of the team. The warp's lanes
  // then divide the stored records among themselves.
  template <class RowRecord, class... Rate>
  __device__ __forceinline__ void exchange(RowRecord& record, Rate... rate) {
    const int member_bits = kSpan == Span::kBlock ? 5 : shape().member_bits;
    const int members = 1 << member_bits;
    const int member = lane() & (members - 1);
    const int records = shape().warps * blocks();
    // Two buffers alternate, so that a fast warp's next store cannot overwrite one still being
    // read.
    const int turn = exchanges_ & 1;
    auto* buffer =
        reinterpret_cast<RowRecord*>(mbarriers() + 2) + turn * records * per_block() + index();
    RowRecord& own = buffer[(rank() * shape().warps + (lane() >> member_bits)) * per_block()];

    if (blocks() == 1) {
      if (member == 0) for_each_field(own, record, [](auto& slot, auto value) { slot = value; });
      __syncthreads();
    } else {
      Mbarrier& mbarrier = mbarriers()[turn];
      if (exchanges_ == 0) cluster_wait();
      int bytes = 0;
      for_each_field(own, record, [&](auto&, auto value) { bytes += sizeof value; });
      if (threadIdx.x == 0) mbarrier.arrive_and_expect(records * per_block() * bytes);
      XENT_NO_UNROLL
      for (int to = member; to < blocks(); to += members) {
        for_each_field(own, record,
                       [&](auto& slot, auto value) { mbarrier.store_async(to, &slot, value); });
      }
      mbarrier.wait(exchanges_ >> 1);
    }
    ++exchanges_;

    const auto read_record = [&](int source) {
      RowRecord stored = RowRecord::empty();
      for_each_field(stored, buffer[source * per_block()], [](auto& to, auto from) { to = from; });
      return stored;
    };
    record = member < records ? read_record(member) : RowRecord::empty();
    XENT_NO_UNROLL
    for (int source = member + members; source < records; source += members) {
      record.merge(read_record(source), rate...);
    }
  }

  template <class RowRecord, class Visit>
  static __device__ __forceinline__ void for_each_field(RowRecord& to, RowRecord& from,
                                                        const Visit& visit) {
    to.with_fields([&](auto&... slots) {
      from.with_fields([&](auto&... values) { (visit(slots, values), ...); });
    });
  }

  const Plan& plan_;
  unsigned exchanges_ = 0;
};

}  // namespace xent::cuda
