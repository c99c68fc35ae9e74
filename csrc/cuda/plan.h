// How a problem is laid over a GPU. Planning is a pure function, and needs no GPU or CUDA header.
#pragma once

#include <cstdint>
#include <optional>
#include <string>

#include "core/problem.h"
#include "core/profile.h"

namespace xent::cuda {

constexpr int kWarpSize = 32;
constexpr int kPackBytes = 16;
constexpr int kMaxThreads = 1024;
constexpr int kMaxCluster = 8;
constexpr int kStaticSharedBytes = 640;  // the most of any kernel, rounded up to lines

// The most elements for each thread that kHeld is compiled for, and the block with room for them.
constexpr int kFewHeld = 4;
constexpr int kHeldAcrossWarps = 16;
constexpr int kHeldWithinWarp = 32;
constexpr int kHeldPacks = 16;
constexpr int kMostHoldingThreads = 512;

// A thread of kBrief has up to this many units: packs, or else `kFewHeld` single elements each.
constexpr int kBriefUnits = 4;

// The threads of kStaged or kStreamed that a multiprocessor has registers for. With any fewer
// registers, float64, a cap and the stats spill in their inner loops, and staging leaves no L1 for
// that.
XENT_INLINE constexpr int resident_threads(bool staged, int element_bytes, Profile profile) {
  const bool heavy = element_bytes == 8 || may_cap(profile) || may_keep_stats(profile);
  return staged && heavy ? 768 : kMaxThreads;
}

// A block of a pointwise kernel, and how many packs of each array a thread loads at once. Strides
// and weights take the registers that a second pack would.
constexpr int kPointThreads = 256;
XENT_INLINE constexpr int packs_in_flight(bool plain) { return plain ? 2 : 1; }

// Labels that one thread of the counting kernel has in flight.
constexpr int kLabelsPerThread = 8;

enum class Kernel : uint8_t {
  kStaged,       // contiguous rows, held in shared memory between the sum and the gradient
  kStreamed,     // contiguous rows, read once for the sum and again for any gradient
  kTiled,        // many rows at once through shared memory: short rows, or an inner class axis
  kStrided,      // any strides and any profile
  kHeld,         // small problems with labels: contiguous rows, held in registers
  kBrief,        // a softmax of contiguous rows, held in registers
  kPlainPoints,  // a pointwise loss without weights, on contiguous arrays of one type
  kPoints,       // any pointwise loss
};

constexpr const char* kKernelNames[] = {"staged", "streamed", "tiled",        "strided",
                                        "held",   "brief",    "plain_points", "points"};

struct Device {
  int multiprocessors = 0;
  int shared_bytes_per_multiprocessor = 0;
  int shared_bytes_per_block = 0;
  // Both need the hardware, and code compiled for it.
  bool has_clusters = false;
  bool overlaps_launches = false;
};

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
  int member_bits = 0;  // how many those are
  int warps = 0;        // that a team has members in, in one block
  int cluster_bits = 0;
};

struct Plan {
  Pass pass = Pass::kLoss;  // the problem's own, unless a guess would cost more than it saves
  Kernel kernel = Kernel::kStrided;
  Profile profile = Profile::kGeneral;

  // A row's team is `lanes` threads in each of `cluster` blocks. All three are powers of two.
  int threads = kWarpSize;
  int lanes = 1;
  int cluster = 1;
  bool columns = false;   // neighbouring threads take neighbouring rows, not classes
  bool in_packs = false;  // whether kBrief loads whole packs
  TeamShape team;

  int slice = 0;               // classes for each block of a cluster (kStaged, kStreamed, kHeld)
  int held = 0;                // elements for each thread (kHeld, kBrief)
  int alignment = 0;           // bytes; a team's 16-byte accesses start at a multiple of this
  int tile_rows = 0;           // rows that a block takes at a time
  int64_t tiles_per_line = 0;  // along the innermost axis (kTiled); or packs (kPoints)
  int run_lane_bits = 0;       // log2 of the threads that copy one run of a tile (kTiled)

  Stage logits;
  Stage target;
  int shared_bytes = 0;

  int64_t steps = 0;  // how many times `tile_rows` rows are taken, over all blocks
  int clusters = 0;   // the grid; each loops over its share of the steps
  // If not 0, the grid is at most this many times the clusters that run at once.
  int most_waves = 0;

  bool ends_itself = false;  // the last cluster adds up the loss, in place of another launch
  int counting_blocks = 1;
  bool overlaps_launches = false;

  bool blocks_loop() const { return kernel != Kernel::kHeld && kernel != Kernel::kBrief; }
  bool within_warp() const { return lanes <= kWarpSize && cluster == 1; }
};

// Choices made for the planner, by tests and by tuning. Those that cannot hold are dropped whole.
struct Overrides {
  std::optional<Kernel> kernel;
  std::optional<int> threads;
  std::optional<int> lanes;
  std::optional<int> cluster;
  std::optional<int> tile_rows;
  std::optional<int> max_clusters;
  bool before_hopper = false;  // plan as for a GPU without clusters
  bool as_if_large = false;    // guess, and give each step its own launch
};

// Bytes of logits and targets up to which a second read comes from L2.
constexpr int64_t kCachedBytes = int64_t{16} << 20;

Plan make_plan(Problem problem, Device device, const Overrides& overrides = {});

std::string to_string(const Plan& plan);

}  // namespace xent::cuda
