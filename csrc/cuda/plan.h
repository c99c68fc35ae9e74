// The Plan: which kernel takes a problem, and how its rows are laid over threads, blocks and shared
// memory. The host's planner makes it, and the kernels read it.
#pragma once

#include <cstdint>

#include "core/problem.h"
#include "core/profile.h"

namespace xent::cuda {

constexpr int kWarpSize = 32;
constexpr int kPackBytes = 16;
constexpr int kMaxThreads = 1024;
constexpr int kMaxCluster = 8;           // the portable size
constexpr int kLargeCluster = 16;        // which only a divergence takes
constexpr int kStaticSharedBytes = 640;  // the most that any kernel has, rounded up to 128

// The elements for each thread that kRegisterLoss is compiled for, and the largest block that has
// registers for them.
constexpr int kFewPerThread = 4;
constexpr int kPerThreadAcrossWarps = 16;
constexpr int kPerThreadWithinWarp = 32;
constexpr int kPacksPerThread = 16;
constexpr int kMaxRegisterThreads = 512;

// A thread of kRegisterSoftmax holds up to this many units. A unit is one pack or, in rows that are
// not whole packs, `kFewPerThread` single elements.
constexpr int kSoftmaxUnits = 4;

// The threads of kStaged or kStreamed that a multiprocessor has registers for. At 1024 threads,
// float64, a cap, the stats and a divergence spill in their inner loops. Staging leaves no L1 to
// spill to, and neither does the stream of a fixed-order sum.
XENT_INLINE constexpr int resident_threads(bool fills_l1, int element_bytes, bool has_many_values) {
  const bool heavy = element_bytes == 8 || has_many_values;
  return fills_l1 && heavy ? 768 : kMaxThreads;
}

// The threads in a block of a pointwise kernel, and the packs of each array that a thread loads at
// once. In the general kernel, strides and weights need the registers of the second pack.
constexpr int kPointThreads = 256;
XENT_INLINE constexpr int packs_in_flight(bool plain) { return plain ? 2 : 1; }

// Labels that one thread of the counting kernel has in flight.
constexpr int kLabelsPerThread = 8;

enum class Kernel : uint8_t {
  kStaged,           // contiguous rows, kept in shared memory from the sum to the gradient
  kStreamed,         // contiguous rows, read once for the sum and again for any gradient
  kTiled,            // short rows or an inner class axis, in tiles through shared memory
  kStrided,          // any strides and any profile
  kRegisterLoss,     // small problems with labels: contiguous rows, held in registers
  kRegisterSoftmax,  // a softmax of contiguous rows, held in registers
  kPlainPoints,      // a pointwise loss without weights, on contiguous arrays of one type
  kPoints,           // any pointwise loss
};

constexpr const char* kKernelNames[] = {"staged",       "streamed",      "tiled",
                                        "strided",      "register_loss", "register_softmax",
                                        "plain_points", "points"};

// One array's place in a block's shared memory.
struct Stage {
  int offset = 0;  // in bytes
  int pitch = 0;   // in elements: between rows (kStaged), or between classes (kTiled columns)
};

// How a thread's index divides into its team and its lane, worked out once on the host.
struct TeamShape {
  int per_block = 0;
  int index_shift = 0;
  int lane_shift = 0;
  int warp_mask = 0;    // the bits that tell a team's members within a warp apart
  int member_bits = 0;  // the number of bits in `warp_mask`
  int warps = 0;        // the warps of one block that a team has members in
  int cluster_bits = 0;
};

struct Plan {
  Pass pass = Pass::kLoss;  // the problem's, unless a guess would cost more than it saves
  Kernel kernel = Kernel::kStrided;
  Profile profile = Profile::kGeneral;

  // A row's team is `lanes` threads in each of `cluster` blocks. All three are powers of two.
  int threads = kWarpSize;
  int lanes = 1;
  int cluster = 1;
  bool columns = false;   // neighbouring threads take neighbouring rows, not classes
  bool in_packs = false;  // whether kRegisterSoftmax loads whole packs
  // Whether each thread of kStaged keeps its last pack of both rows in registers. That lets rows
  // fit a smaller cluster, which idles fewer multiprocessors. Only a tuned divergence can.
  bool holds_pack = false;
  TeamShape team;

  int slice = 0;       // classes for each block of a cluster (kStaged, kStreamed, kRegisterLoss)
  int staged = 0;      // how many of those kStaged copies to shared memory
  int rows_ahead = 0;  // how far ahead kStaged prefetches into L2, or 0
  int per_thread = 0;  // elements for each thread (kRegisterLoss, kRegisterSoftmax)
  int alignment = 0;   // bytes; a team's 16-byte accesses start at a multiple of this
  int tile_rows = 0;   // rows that a block takes at a time
  int64_t tiles_per_line = 0;  // along the innermost axis (kTiled); or packs (kPoints)
  int run_lane_bits = 0;       // log2 of the threads that copy one run of a tile (kTiled)

  Stage logits;
  Stage target;
  int shared_bytes = 0;

  int64_t steps = 0;  // how many times `tile_rows` rows are taken, over all blocks
  int clusters = 0;   // the grid's size; each cluster loops over its share of the steps
  // If not 0, the grid is at most this many times the clusters that run at once.
  int most_waves = 0;

  bool reduces_in_kernel = false;  // the last cluster sums the loss, which saves a launch
  int counting_blocks = 1;
  bool overlaps_launches = false;  // programmatic dependent launch

  // Applies `most_waves`, once the kernel is known.
  void limit_waves(int resident_clusters) {
    const int most = resident_clusters > 0 ? most_waves * resident_clusters : 1;
    clusters = most < clusters ? most : clusters;  // NVRTC has no std::min
  }

  bool blocks_loop() const {
    return kernel != Kernel::kRegisterLoss && kernel != Kernel::kRegisterSoftmax;
  }
  bool within_warp() const { return lanes <= kWarpSize && cluster == 1; }
};

}  // namespace xent::cuda
