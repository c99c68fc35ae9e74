// Every tuning number of the planner. The figures in the comments were measured on an H100. One
// without a unit is a time divided by that of a copy of the logits.
#pragma once

#include <cstdint>

#include "cuda/plan.h"

namespace xent::cuda {

constexpr int64_t kSectorBytes = 32;
constexpr int64_t kBankBytes = 4;
constexpr int64_t kAllBanksBytes = kWarpSize * kBankBytes;

// The bytes of a row that one thread should get. A thread spends hundreds of instructions on a row
// before its first element, so more is better, up to what shared memory allows. A row that is only
// summed needs no shared memory. Teams within one block do 1 to 3% better with half as much.
constexpr int64_t kBytesPerThread = 256;
constexpr int64_t kBytesPerSummingThread = 2048;

// A divergence spends more on each row and is bound by arithmetic, so a thread gets the most that
// leaves enough warps. On 151936 bfloat16, 16 blocks of 128 threads are 20% faster than of 256.
constexpr int64_t kBytesPerDivergenceThread = 448;
constexpr int kWidestDivergenceTeam = 2048;  // over all its blocks

// float64 is bound by arithmetic, so a thread gets the most that still lets three blocks fit a
// multiprocessor. On 193 classes, 8 lanes take 1.3 and 16 take 1.5.
constexpr int64_t kBytesPerFloat64Thread = 288;

// With few rows the GPU has idle threads, so each gets less of a row and finishes sooner.
constexpr int64_t kBytesPerIdleThread = 64;
constexpr int64_t kBusyThreadsPerMultiprocessor = 224;

// A problem of this many threads gets one block, which needs no second launch for its sum.
constexpr int kThreadsInLoneBlock = 512;

// Several blocks should fit a multiprocessor, so that some load while others store. Even one staged
// block beats reading twice: 1.20 against 1.53 on rows of 1 MiB.
constexpr int kStagedBlocks = 3;
constexpr int kFewestOtherBlocks = 2;

// A staged block issues no loads while it sums, merges and writes, and three blocks do not cover
// that at an H200's bandwidth. So each prefetches a later row into L2. There, rows of 128256
// bfloat16 take 1.10 without it, 1.06 at 4 to 8 MiB ahead, and 1.29 at 16, where lines are evicted
// before their use.
constexpr int kL2BytesPerPrefetchedByte = 10;

// Shorter rows are bound by their instructions, and are not prefetched. On an H200 a prefetch costs
// rows of 520 bfloat16 1 to 3%, and saves rows of 1000 3%.
constexpr int64_t kPrefetchedRowBytes = 1536;

// The block size for teams within a warp. Rows of 1000 bfloat16 take 1.13, against 1.14 with half
// as many threads.
constexpr int kBlockThreads = 256;
constexpr int kWidestTeam = 512;

// A narrower team's accesses straddle cache lines. On rows of 1000 bfloat16, 16 lanes take 1.13 and
// 8 take 1.25.
constexpr int64_t kCoalescingLanes = 16;

// Rows up to this long are still in L1 for a second read, which then costs less than staging: 1.70
// against 1.79 on 32 bfloat16. With smoothing or probability targets it costs more.
constexpr int64_t kRereadRowBytes = 512;

// Rows up to this long go in tiles, since their unaligned ends would idle much of a team: 1.20
// against 1.36 on 300 bfloat16. The limit is lower for a problem that fits L2, where a tile's
// barriers cost more.
constexpr int64_t kShortRowBytes = 1024;
constexpr int64_t kShortRowBytesInCache = 128;

// Small tiles are best: this size is 2% faster than twice it. Tiles of columns do take twice it, to
// give each thread a row and to copy longer runs: 150 classes take 1.15 against 1.21.
constexpr int64_t kTileBytes = 24 << 10;
constexpr int kTileThreads = 128;
constexpr int64_t kBytesPerTileThread = kTileBytes / kTileThreads;
constexpr int64_t kRowBytesOfTwoTileThreads = 2 * kBytesPerTileThread;
constexpr int kMostRowsPerThread = 16;

// A tile stays within one line of rows, and costs as much as copying 1.5 KiB however few they are.
constexpr int64_t kShortestTiledLineBytes = 2048;

// On a narrow inner axis, extra lanes coalesce the accesses. Each needs this many classes to be
// worth its merge.
constexpr int kClassesPerCoalescingLane = 16;

// Sizes the grid of a backward pass that checks a guess. After a right guess, each wave of blocks
// costs a microsecond just to exit. After a wrong one, one wave of looping blocks takes 1.62, and
// this many take 1.59.
constexpr int64_t kBytesPerWave = int64_t{400} << 20;

// Counting up to this many labels is bound by latency, so one block is as quick as many and saves a
// launch.
constexpr int64_t kLabelsForOneBlock = int64_t{kLabelsPerThread} * kMaxThreads;

// Each block of kRegisterLoss counts all the labels, which limits the rows. On 10 classes, 4096
// rows take 9.6 µs against 10.7 in two passes, but 16384 rows take 12.3 against 11.3.
constexpr int64_t kMaxRegisterLossRows = 4096;

// A row that needs more threads than this is split over a cluster: 32000 classes take 9.7 µs,
// against 10.8 with 512 threads. Two such blocks also fit a multiprocessor, so 16 clusters of 8 run
// in one wave.
constexpr int kRegisterTeam = 256;
constexpr int kMinRegisterThreads = 128;

// Up to this size a softmax is bound by latency, and kRegisterSoftmax has a microsecond less of it
// than the other kernels.
constexpr int64_t kSmallSoftmaxElements = 3 << 20;

// Up to this many partial sums, the walk's last block adds them sooner than another launch would.
constexpr int kPartialsForOneWarp = 512;

}  // namespace xent::cuda
