// Passes each tile that a cluster takes from one of its threads to all the others.
#pragma once

#include <algorithm>

#include "cuda/device/ptx.cuh"
#include "cuda/gemm/plan.h"
#include "cuda/gemm/scheduler.h"

namespace xent::cuda {

// A block's tiles are numbered by their turn. After the last, each consumer gets an end mark, whose
// `column_tile` counts the earlier marks.
class TileQueue {
 public:
  static __device__ __forceinline__ GemmTile end_mark(int count) { return {-1, count}; }
  static __device__ __forceinline__ bool is_end(GemmTile tile) { return tile.first_row < 0; }

  __device__ __forceinline__ void init() {
    for (Mbarrier& full : full_) full.init();
  }

  __device__ __forceinline__ void push(unsigned turn, GemmTile tile) {
    const unsigned slot = turn % kSlots;
    XENT_UNROLL
    for (int rank = 0; rank < kGemmCluster; ++rank) {
      full_[slot].arrive_and_expect_at(rank, sizeof tile);
      full_[slot].store_async(rank, &tiles_[slot], bit_cast<double>(tile));
    }
  }

  __device__ __forceinline__ GemmTile wait(unsigned turn) {
    full_[turn % kSlots].wait(turn / kSlots);
    return bit_cast<GemmTile>(tiles_[turn % kSlots]);
  }

 private:
  // No barrier frees a slot. The pushing thread also loads the stages, so it cannot lead the
  // consumers by more tiles than there are stages, and then pushes at most the two end marks.
  static constexpr unsigned kSlots = 8;
  static_assert(kSlots > std::max(kGemmStages, kFp8Stages) + kConsumers);

  double tiles_[kSlots];  // the bits of each
  Mbarrier full_[kSlots];
};

}  // namespace xent::cuda
