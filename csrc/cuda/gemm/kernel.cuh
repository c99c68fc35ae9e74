// The Hopper GEMM of a linear layer. It gives each tile of logits to an epilogue, in registers.
//
// Each block has three warpgroups. One thread of the first issues every TMA load, and the other two
// warpgroups take the block's tiles in turn. A consumer holds a whole 128×192 tile in registers,
// and runs its epilogue while the other consumer has the tensor cores.
//
// The grid is persistent, and clusters take their tiles from a counter. So where another kernel
// holds some of the SMs, the clusters that do run share the work. A tile's results do not depend on
// which cluster computes it.
//
// An `Epilogue` has the types `Arguments` and `Shared`, a constructor from those and the warp's
// number among the consumers', `run(sums, first_row, class_tile)`, and `finish()`.
#pragma once

#include "cuda/gemm/main_loop.cuh"
#include "cuda/gemm/roles.cuh"

namespace xent::cuda {

// Together these fill the register file: 128·40 + 256·232 = 384·168.
constexpr int kProducerRegisters = 40;
constexpr int kConsumerRegisters = 232;

// The producer of a cluster's first block. Its first tile is the cluster's own number.
__device__ __forceinline__ void take_and_load(const GemmJob& job, GemmShared& shared,
                                              const TileScheduler& scheduler) {
  Step step{0};
  unsigned turn = 0;
  for (int index = own_cluster(); index < scheduler.tiles(); ++turn) {
    const GemmTile tile = scheduler[index];
    shared.queue.push(turn, tile);
    const int taken = atomicAdd(job.tiles_taken, 1);  // the loads hide its latency
    load_tile(job, shared, tile, 0, step);
    index = gridDim.x / kGemmCluster + taken;
  }
  for (int mark = 0; mark < kConsumers; ++mark) {
    shared.queue.push(turn + mark, TileQueue::end_mark(mark));
  }
}

__device__ __forceinline__ void follow_and_load(const GemmJob& job, GemmShared& shared) {
  Step step{0};
  for (unsigned turn = 0;; ++turn) {
    const GemmTile tile = shared.queue.wait(turn);
    if (TileQueue::is_end(tile)) return;
    load_tile(job, shared, tile, own_rank(), step);
  }
}

template <class Epilogue>
__device__ __forceinline__ void consume(const GemmJob& job, GemmShared& shared,
                                        const Epilogue& epilogue, int consumer) {
  const int steps = ceil_div(job.hidden, kGemmDepth);
  for (unsigned turn = consumer;; turn += kConsumers) {
    const GemmTile tile = shared.queue.wait(turn);
    if (TileQueue::is_end(tile)) {
      // The last tile has passed the turn on too, and no arrival may be left at a barrier.
      if (tile.column_tile == 0) wait_for_turn(consumer);
      break;
    }
    Accumulators sums;
    sums.start(job, tile.column_tile);
    if (turn > 0) wait_for_turn(consumer);
    multiply_tile(shared, {turn * steps}, steps, sums, [&] { pass_turn(consumer); });
    epilogue.run(sums, tile.first_row + own_rank() * kGemmRows, tile.column_tile);
  }
  epilogue.finish();
}

template <class Epilogue>
__global__ void __cluster_dims__(kGemmCluster, 1, 1) __launch_bounds__(kGemmThreads, 1)
    linear_gemm(const __grid_constant__ GemmJob job,
                const __grid_constant__ typename Epilogue::Arguments arguments) {
  extern __shared__ GemmShared gemm_shared[];
  auto& shared = reinterpret_cast<KernelShared<Epilogue>&>(gemm_shared[0]);
  TileScheduler scheduler = job.scheduler;
  if (scheduler.listed != nullptr) scheduler.row_tiles = *job.listed_count;
  if (own_cluster() >= scheduler.tiles()) return;

  if (threadIdx.x == 0) init_pipeline(shared.main_loop);
  cluster_sync();
  const int warp = consumer_warp();
  if (warp < 0) {
    release_registers<kProducerRegisters>();
    if (threadIdx.x == 0 && own_rank() == 0) take_and_load(job, shared.main_loop, scheduler);
    if (threadIdx.x == 0 && own_rank() != 0) follow_and_load(job, shared.main_loop);
  } else {
    claim_registers<kConsumerRegisters>();
    const Epilogue epilogue(arguments, shared.epilogue, warp);
    consume(job, shared.main_loop, epilogue, warp / kWarpgroupWarps);
  }
  __syncwarp();
  cluster_sync();  // the other block may still arrive at this one's barriers
}

}  // namespace xent::cuda
