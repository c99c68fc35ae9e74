// The GEMM's pipeline. One thread loads the steps of a block's tiles into a ring of stages, and the
// warpgroup whose turn it is multiplies them.
#pragma once

#include "cuda/device/hopper_ptx.cuh"
#include "cuda/gemm/job.cuh"

namespace xent::cuda {

// A warpgroup's tile is two wgmma results, one above the other. In each, a thread holds a fragment
// of two rows that lie 8 apart.
struct Accumulators {
  static constexpr int kHalves = kGemmRows / kWgmmaRows;
  static constexpr int kRows = 2 * kHalves;

  float halves[kHalves][2 * gemm::kFragmentSize];

  static __device__ __forceinline__ gemm::FragmentClasses classes_of(int class_tile) {
    return {class_tile, static_cast<int>(threadIdx.x % gemm::kFragmentsPerRow)};
  }

  __device__ __forceinline__ float& at(int row, int position) {
    return halves[row / 2][position / 2 * 4 + row % 2 * 2 + position % 2];
  }

  // For a loop that is not unrolled, and so cannot index registers.
  __device__ __forceinline__ void drop_first_half() {
    XENT_UNROLL
    for (int i = 0; i < 2 * gemm::kFragmentSize; ++i) halves[0][i] = halves[1][i];
  }

  __device__ __forceinline__ void pin() {
    XENT_UNROLL
    for (auto& half : halves) pin_registers(half);
  }

  // The sums start from the bias, which so costs the epilogue no register.
  __device__ __forceinline__ void start(const GemmJob& job, int class_tile) {
    const gemm::FragmentClasses classes = classes_of(class_tile);
    const int count = job.bias != nullptr ? classes.count_below(job.classes) : 0;
    XENT_UNROLL
    for (int i = 0; i < gemm::kFragmentSize; ++i) {
      const float bias = i < count ? widen(job.bias[classes[i]]) : 0;
      XENT_UNROLL
      for (int row = 0; row < kRows; ++row) at(row, i) = bias;
    }
    pin();
  }
};

// Numbers a block's steps, over all its tiles. It may wrap round, since the stages divide 2³¹.
struct Step {
  uint32_t number;

  __device__ __forceinline__ int stage() const { return number % kGemmStages; }
  __device__ __forceinline__ unsigned phase() const { return number / kGemmStages; }
};

// One thread calls this, before a `cluster_sync`.
__device__ __forceinline__ void init_pipeline(GemmShared& shared) {
  for (int stage = 0; stage < kGemmStages; ++stage) {
    shared.full[stage].init();
    shared.empty[stage].init(kGemmCluster * kWarpgroupWarps);
  }
  shared.queue.init();
}

// Block `rank` loads its own rows of the input, and its share of the weight for the whole cluster.
__device__ __forceinline__ void load_tile(const GemmJob& job, GemmShared& shared, GemmTile tile,
                                          int rank, Step& step) {
  constexpr int kShare = kGemmClasses / kGemmCluster;
  constexpr uint16_t kAllBlocks = (1 << kGemmCluster) - 1;
  for (int depth = 0; depth < job.hidden; depth += kGemmDepth, ++step.number) {
    GemmShared::Stage& stage = shared.stages[step.stage()];
    Mbarrier& full = shared.full[step.stage()];
    shared.empty[step.stage()].wait(step.phase() - 1);  // a new barrier counts as past phase −1
    full.arrive_and_expect(sizeof stage);
    tma_load(stage.input, job.input, tile.first_row + rank * kGemmRows, depth, full);
    tma_multicast(stage.linear_weight[rank * kShare], job.linear_weight,
                  tile.column_tile * kGemmClasses + rank * kShare, depth, full, kAllBlocks);
  }
}

// Each warp tells every block of the cluster, since they all write to this block's stage.
__device__ __forceinline__ void release_stage(GemmShared& shared, Step step) {
  const int lane = threadIdx.x % kWarpSize;
  if (lane < kGemmCluster) shared.empty[step.stage()].arrive_at(lane);
}

// Multiplies the tile that starts at `step`. Calls `on_issued` once its last wgmma is queued.
template <class OnIssued>
__device__ __forceinline__ void multiply_tile(GemmShared& shared, Step step, int steps,
                                              Accumulators& sums, const OnIssued& on_issued) {
  constexpr int kDepthBytes = kWgmmaDepth * sizeof(BFloat16);
  constexpr int kHalfBytes = kWgmmaRows * kGemmDepth * sizeof(BFloat16);
  XENT_NO_UNROLL
  for (int done = 0; done < steps; ++done, ++step.number) {
    const uint64_t input = wgmma_descriptor(shared.stages[step.stage()].input);
    const uint64_t weight = wgmma_descriptor(shared.stages[step.stage()].linear_weight);
    shared.full[step.stage()].wait(step.phase());
    wgmma_fence();
    XENT_UNROLL
    for (int k = 0; k < kGemmDepth / kWgmmaDepth; ++k) {
      XENT_UNROLL
      for (int half = 0; half < Accumulators::kHalves; ++half) {
        wgmma(sums.halves[half], advance_descriptor(input, half * kHalfBytes + k * kDepthBytes),
              advance_descriptor(weight, k * kDepthBytes));
      }
    }
    wgmma_commit();
    // One step stays in flight, so that the tensor cores never wait for this thread.
    wgmma_wait<1>();
    if (done > 0) release_stage(shared, {step.number - 1});
  }
  on_issued();
  wgmma_wait<0>();
  release_stage(shared, {step.number - 1});
  sums.pin();
}

}  // namespace xent::cuda
