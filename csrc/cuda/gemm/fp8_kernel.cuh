// The FP8 GEMM of the tail with an operand.
//
// Its blocks, clusters and tiles are those of kernel.cuh. But each sum needs a second register, for
// its float32 total, so the two consumers share one tile. One adds to its totals while the
// other multiplies.
//
// A `Loop` says what differs between the two gradients (see fp8_loops.cuh).
#pragma once

#include "core/gemm/tail_product.h"
#include "cuda/device/pack.cuh"
#include "cuda/gemm/roles.cuh"
#include "cuda/gemm/tile_queue.cuh"

namespace xent::cuda {

// Together these fill the register file: 128·24 + 256·240 = 384·168.
constexpr int kFp8ProducerRegisters = 24;
constexpr int kFp8ConsumerRegisters = 240;

constexpr int kConsumerWarps = kConsumers * kWarpgroupWarps;
constexpr int kWarpRows = kGemmRows / kConsumerWarps;

template <class Product>
struct Fp8Job {
  CUtensorMap tail;
  CUtensorMap operand;
  Product product;
  TileScheduler scheduler;  // of one split
  int32_t splits;
  int32_t steps;
  int32_t steps_in_split;
};

struct alignas(1024) Fp8Shared {
  struct Stage {
    uint8_t tail[kGemmRows][gemm::kFp8Depth];
    uint8_t operand[gemm::kTileColumns][gemm::kFp8Depth];
  };
  union alignas(16) Scales {
    float exponents[kGemmRows];
    uint8_t biases[kConsumers][gemm::kFp8Depth];
  };

  Stage stages[kFp8Stages];
  Scales scales[kFp8Stages];  // a part of each stage
  Mbarrier full[kFp8Stages];
  Mbarrier empty[kFp8Stages];
  TileQueue queue;
};

// A place in the ring of stages.
struct Fp8Step {
  int stage = 0;
  unsigned phase = 0;

  __device__ __forceinline__ Fp8Step next() const {
    return stage + 1 < kFp8Stages ? Fp8Step{stage + 1, phase} : Fp8Step{0, phase ^ 1};
  }

  __device__ __forceinline__ void wait(Fp8Shared& shared) const { shared.full[stage].wait(phase); }

  // Each thread has read the scales, which TMA will overwrite, so each arrives. Each warp also
  // tells the cluster's other block, which writes half of this one's operand.
  __device__ __forceinline__ void release(Fp8Shared& shared) const {
    static_assert(kGemmCluster == 2);
    fence_for_tma();
    shared.empty[stage].arrive();
    __syncwarp();
    if (threadIdx.x % kWarpSize == 0) shared.empty[stage].arrive_at(1 - own_rank());
  }
};

// A block's tile, and the steps of it that one split takes.
struct Fp8Tile {
  int32_t first_row;
  int32_t column_tile;
  int32_t split;
  int32_t first_step;
  int32_t end_step;

  // In the queue, a tile's `column_tile` also counts the splits.
  template <class Job>
  __device__ __forceinline__ Fp8Tile(const Job& job, GemmTile queued)
      : first_row(queued.first_row + own_rank() * kGemmRows),
        column_tile(queued.column_tile % job.scheduler.column_tiles),
        split(queued.column_tile / job.scheduler.column_tiles),
        first_step(split * job.steps_in_split),
        end_step(min(first_step + job.steps_in_split, job.steps)) {}
};

// A thread's part of two rows, in wgmma's order.
struct Totals {
  static constexpr int kCount = gemm::kTileColumns / 2;
  float values[kCount] = {};

  template <int kColumns = gemm::kTileColumns>
  __device__ __forceinline__ void add(float (&sums)[kCount], float upper_scale, float lower_scale) {
    pin_registers(sums);
    XENT_UNROLL
    for (int i = 0; i < kColumns / 2; ++i)
      values[i] += sums[i] * (i % 4 < 2 ? upper_scale : lower_scale);
    pin_registers(values);
  }

  // `half` is 0 for the upper row.
  __device__ __forceinline__ void store(const gemm::ProductSums& to, const Fp8Tile& tile,
                                        int64_t row, int half) const {
    if (row >= to.rows) return;
    const int first = tile.column_tile * gemm::kTileColumns + threadIdx.x % 4 * 4;
    const bool has_rank_one = to.left != nullptr && tile.split == 0;
    const float left = has_rank_one ? to.left[row] : 0;
    XENT_UNROLL
    for (int span = 0; span < gemm::kTileColumns / gemm::kOperandSpan; ++span) {
      const int unit = first + span * gemm::kOperandSpan;
      if (unit >= to.hidden) break;
      float four[4];
      XENT_UNROLL
      for (int i = 0; i < 4; ++i) four[i] = values[8 * span + i / 2 * 4 + 2 * half + i % 2];
      if (has_rank_one) {
        XENT_UNROLL
        for (int i = 0; i < 4; ++i) four[i] += left * __ldg(to.right + unit + i);
      }
      const int64_t at = row * to.hidden + unit;
      if (to.sums.dtype == DType::kBFloat16) {
        *reinterpret_cast<uint2*>(to.sums.as<BFloat16>() + at) = {
            round_to_pair<BFloat16>(four[0], four[1]), round_to_pair<BFloat16>(four[2], four[3])};
      } else if (to.adds || tile.split > 0) {
        add_to_global(to.sums.as<float>() + at, four);
      } else {
        *reinterpret_cast<float4*>(to.sums.as<float>() + at) = bit_cast<float4>(four);
      }
    }
  }
};

// The first block takes every tile from the counter, so a cluster that starts late holds none.
template <class Loop, class Job>
__device__ __forceinline__ void produce(const Job& job, Fp8Shared& shared) {
  constexpr int kShare = gemm::kTileColumns / kGemmCluster;
  constexpr uint16_t kAllBlocks = (1 << kGemmCluster) - 1;
  Fp8Step step;
  for (unsigned turn = 0;; ++turn) {
    if (own_rank() == 0) {
      const int index = atomicAdd(job.product.schedule, 1);
      const int split = index / job.scheduler.tiles();
      GemmTile taken = job.scheduler[index % job.scheduler.tiles()];
      taken.column_tile += split * job.scheduler.column_tiles;
      shared.queue.push(turn, split < job.splits ? taken : TileQueue::end_mark(0));
    }
    const GemmTile queued = shared.queue.wait(turn);
    if (TileQueue::is_end(queued)) return;
    const Fp8Tile tile(job, queued);
    const int first_unit = tile.column_tile * gemm::kTileColumns + own_rank() * kShare;
    XENT_NO_UNROLL
    for (int number = tile.first_step; number < tile.end_step; ++number, step = step.next()) {
      Mbarrier& full = shared.full[step.stage];
      shared.empty[step.stage].wait(step.phase ^ 1);  // a new barrier counts as past phase −1
      full.arrive_and_expect(sizeof(Fp8Shared::Stage) + Loop::kScaleBytes);
      Loop::load(job, shared, step.stage, tile.first_row, number * gemm::kFp8Depth);
      tma_multicast(shared.stages[step.stage].operand[own_rank() * kShare], job.operand, first_unit,
                    number * gemm::kFp8Depth, full, kAllBlocks);
    }
  }
}

// A tile's splits add to its sums in their order, so that the bits do not vary. The earlier split
// was taken first, by a cluster that is running, so the wait ends.
template <class Loop, class Job>
__device__ __forceinline__ void store_in_order(const Job& job, const Fp8Tile& tile,
                                               const Totals& totals, int warp) {
  const int row_tile = tile.first_row / gemm::kTileRows;
  int32_t* warps_done =
      job.product.schedule + 1 + row_tile * job.scheduler.column_tiles + tile.column_tile;
  if (tile.split > 0) {
    while (load_acquire(warps_done) < tile.split * kGemmCluster * kConsumerWarps) __nanosleep(64);
  }
  XENT_UNROLL
  for (int half = 0; half < 2; ++half) {
    totals.store(job.product, tile, Loop::row_of(tile.first_row + warp * kWarpRows, half), half);
  }
  if (tile.split + 1 == job.splits) return;
  __threadfence();
  __syncwarp();
  if (threadIdx.x % kWarpSize == 0) atomicAdd(warps_done, 1);
}

template <class Loop>
__global__ void __cluster_dims__(kGemmCluster, 1, 1) __launch_bounds__(kGemmThreads, 1)
    fp8_gemm(const __grid_constant__ Fp8Job<typename Loop::Product> job) {
  extern __shared__ Fp8Shared fp8_shared[];
  Fp8Shared& shared = fp8_shared[0];
  if (threadIdx.x == 0) {
    for (Mbarrier& full : shared.full) full.init();
    for (Mbarrier& empty : shared.empty) empty.init((kWarpSize + 1) * kConsumerWarps);
    shared.queue.init();
  }
  cluster_sync();
  const int warp = consumer_warp();
  if (warp < 0) {
    release_registers<kFp8ProducerRegisters>();
    if (threadIdx.x == 0) produce<Loop>(job, shared);
  } else {
    claim_registers<kFp8ConsumerRegisters>();
    const int consumer = warp / kWarpgroupWarps;
    if (Loop::kTakesTurns && consumer == 1) pass_turn(consumer);
    Fp8Step step;
    for (unsigned turn = 0;; ++turn) {
      const GemmTile queued = shared.queue.wait(turn);
      if (TileQueue::is_end(queued)) break;
      const Fp8Tile tile(job, queued);
      Totals totals;
      Loop::multiply(job, shared, tile, warp, step, totals);
      store_in_order<Loop>(job, tile, totals, warp);
    }
    if (Loop::kTakesTurns && consumer == 0)
      wait_for_turn(consumer);  // no arrival may be left at a barrier
  }
  __syncwarp();
  cluster_sync();  // the other block may still arrive at this one's barriers
}

}  // namespace xent::cuda
