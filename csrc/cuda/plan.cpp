// The tuning numbers of the GPU code. The figures beside them are an H100's, as ratios to a copy.
#include "cuda/plan.h"

#include <algorithm>
#include <optional>
#include <stdexcept>

#include "cuda/geometry.h"

namespace xent::cuda {
namespace {

constexpr int64_t kSectorBytes = 32;
constexpr int64_t kBankBytes = 4;
constexpr int64_t kAllBanksBytes = kWarpSize * kBankBytes;

// A thread spends hundreds of instructions on a row before its first element, so it should have
// much of the row to itself. Shared memory limits how much; a row that is only summed has no limit.
// Teams up to a block's size do 1 to 3% better with half as much.
constexpr int64_t kBytesPerThread = 256;
constexpr int64_t kBytesPerSummingThread = 2048;

// float64 is bound by arithmetic, so its threads take all that lets three blocks fit: on 193
// classes, 8 lanes take 1.3 and 16 take 1.5.
constexpr int64_t kBytesPerFloat64Thread = 288;

// When rows are few the GPU is idle anyway, and only the time to the last thread counts.
constexpr int64_t kBytesPerIdleThread = 64;
constexpr int64_t kBusyThreadsPerMultiprocessor = 224;

// A problem of this many threads gets one block, which needs no second launch for its sum.
constexpr int kThreadsInLoneBlock = 512;

// Several blocks should fit a multiprocessor, so that some load while others store. Even one beats
// reading twice: 1.20 against 1.53 on rows of 1 MiB.
constexpr int kStagedBlocks = 3;
constexpr int kFewestOtherBlocks = 2;

// For teams within a warp; on rows of 1000 bfloat16, 1.13 against 1.14 with half as many.
constexpr int kBlockThreads = 256;
constexpr int kWidestTeam = 512;

// A narrow team's accesses straddle cache lines: on those rows, 16 lanes take 1.13 and 8 take 1.25.
constexpr int64_t kCoalescingLanes = 16;

// Rows up to this long are still in L1 for a second read, which then costs less than staging: 1.70
// against 1.79 on 32 bfloat16. With smoothing or probability targets it costs more.
constexpr int64_t kRereadRowBytes = 512;

// Rows up to this long waste too much of a team on their loose ends, and go in tiles: 1.20 against
// 1.36 on 300 bfloat16. In a problem that L2 holds, a tile's barriers cost more than that.
constexpr int64_t kShortRowBytes = 1024;
constexpr int64_t kShortRowBytesInCache = 128;

// A tile does best small: 2% faster than at twice the size. Columns take that size to give each
// thread a row, and so get long runs: 150 classes take 1.15, against 1.21.
constexpr int64_t kTileBytes = 24 << 10;
constexpr int kTileThreads = 128;
constexpr int64_t kBytesPerTileThread = kTileBytes / kTileThreads;
constexpr int64_t kRowBytesOfTwoTileThreads = 2 * kBytesPerTileThread;
constexpr int kMostRowsPerThread = 16;

// A tile stays within one line of rows, and costs as much as copying 1.5 KiB however few they are.
constexpr int64_t kShortestTiledLineBytes = 2048;

// Lanes that only coalesce a narrow inner axis must have this many classes each to pay.
constexpr int kClassesPerCoalescingLane = 16;

// After a right guess, each wave of backward's blocks costs a microsecond to return. After none,
// few waves of looping blocks are slower than many: 1.62 with one, and 1.59 with this.
constexpr int64_t kBytesPerWave = int64_t{400} << 20;

// Counting is bound by latency up to here, so one block is as quick as many and saves a launch.
constexpr int64_t kLabelsForOneBlock = int64_t{kLabelsPerThread} * kMaxThreads;

// Each block of kHeld counts all the labels. On 10 classes, 4096 rows take 9.6 µs against 10.7 in
// two passes, and 16384 rows 12.3 against 11.3.
constexpr int64_t kMostHeldRows = 4096;

// A longer row is split over a cluster: 32000 classes take 9.7 µs, against 10.8 with 512 threads.
// Two such blocks also fit a multiprocessor, without which 16 clusters of 8 run in two waves.
constexpr int kHoldingTeam = 256;
constexpr int kFewestHoldingThreads = 128;

// Up to here a softmax is bound by latency, of which kBrief has a microsecond less than the others.
constexpr int64_t kFewBriefElements = 3 << 20;

// The walk's last block adds up this many sooner than another launch would.
constexpr int kPartialsForOneWarp = 512;

bool fits_cache(const Problem& problem) {
  return problem.rows * problem.classes * bytes_per_class(problem) < kCachedBytes;
}

// The first power of two from `least` on that reaches `wanted`, or else `most`.
int fit(int64_t wanted, int least, int most) {
  int power = least;
  while (power < most && power < wanted) power *= 2;
  return power;
}

class Planner {
 public:
  Planner(const Problem& problem, const Device& device, const Overrides& overrides)
      : problem_(problem), device_(device), overrides_(overrides) {}

  std::optional<Plan> best() const {
    if (overrides_.kernel == Kernel::kTiled) return tiled();
    if (overrides_.kernel == Kernel::kStrided) return strided();
    if (overrides_.kernel == Kernel::kHeld) return held();
    if (overrides_.kernel == Kernel::kBrief) return brief();
    if (overrides_.kernel) return contiguous(*overrides_.kernel, 1);

    std::optional<Plan> plan;
    if (problem_.function != Function::kCrossEntropy) {
      plan = brief();
      if (plan && !pays(*plan)) plan.reset();
    } else if (fits_cache() && problem_.rows <= kMostHeldRows && !overrides_.as_if_large) {
      plan = held();
    }
    if (!plan && suits_tiles()) plan = tiled();
    const bool rereads_from_l1 =
        row_bytes() <= kRereadRowBytes &&
        (profile_of(problem_) == Profile::kLabel || profile_of(problem_) == Profile::kSoftmax);
    const bool stages = may_write() && !fits_cache() && !rereads_from_l1;
    for (int blocks = kStagedBlocks; blocks > 0 && stages && !plan; --blocks) {
      plan = contiguous(Kernel::kStaged, blocks);
    }
    if (!plan) plan = contiguous(Kernel::kStreamed, 1);
    if (!plan) plan = narrow_columns();
    return plan ? plan : strided();
  }

 private:
  bool may_write() const { return problem_.pass != Pass::kLoss; }
  int64_t logit_bytes() const { return size_of(problem_.logits.dtype); }
  int64_t row_bytes() const { return problem_.classes * bytes_per_class(problem_); }
  bool is_float64() const { return problem_.logits.dtype == DType::kFloat64; }
  bool fits_cache() const { return cuda::fits_cache(problem_); }
  int largest_cluster() const { return device_.has_clusters ? kMaxCluster : 1; }
  const Axis& inner() const { return problem_.layout.axes[0]; }

  // Neighbouring rows of a tile meet in the same banks when they are whole sectors: 2.8 against 2.0
  // on 16 bfloat16. So do wide teams of halves on nearly whole rounds of banks: 1.6 against 1.3.
  bool rows_would_share_banks() const {
    const int64_t bytes = problem_.classes * logit_bytes();
    const bool wide_on_halves = bytes > kRowBytesOfTwoTileThreads && logit_bytes() < kBankBytes;
    const bool nearly_whole = (bytes + kBankBytes) % kAllBanksBytes <= 2 * kBankBytes;
    return bytes % kSectorBytes == 0 || (wide_on_halves && nearly_whole);
  }

  // Rows that are whole rounds of banks all start in the same one: 2.7 on 16 float64 with one lane,
  // and 1.8 with two.
  int lanes_to_spread_banks() const {
    const int64_t bytes = problem_.classes * logit_bytes();
    if (bytes % kAllBanksBytes != 0) return 1;
    return bytes > kAllBanksBytes ? 4 : 2;
  }

  // float64 is bound by arithmetic, of which tiles do least, whatever the banks.
  bool has_short_rows() const {
    const int64_t longest =
        problem_.has_dense_target() ? kRowBytesOfTwoTileThreads : kShortRowBytes;
    if (row_bytes() > (fits_cache() ? kShortRowBytesInCache : longest)) return false;
    return is_float64() || !rows_would_share_banks();
  }

  bool has_inner_class_axis() const {
    return inner().strides.logits < problem_.logits.class_stride &&
           inner().size * logit_bytes() >= kSectorBytes;
  }

  bool suits_tiles() const {
    if (problem_.layout.rank > 1 && inner().size * row_bytes() < kShortestTiledLineBytes) {
      return false;
    }
    return has_inner_class_axis() || has_short_rows();
  }

  bool fit_together(const Plan& plan, int blocks) const {
    return footprint(plan) * blocks <= device_.shared_bytes_per_multiprocessor;
  }

  // Threads for each row, over all its blocks.
  int64_t team_size(int64_t bytes_per_thread) const {
    const int64_t to_fill_device = device_.multiprocessors * kBusyThreadsPerMultiprocessor /
                                   std::max<int64_t>(problem_.rows, 1);
    return std::max(ceil_div(row_bytes(), bytes_per_thread),
                    std::min(to_fill_device, ceil_div(row_bytes(), kBytesPerIdleThread)));
  }

  // Splitting a row over blocks puts idle multiprocessors to work.
  int cluster_for_few(int64_t teams, int64_t threads_per_block) const {
    const int64_t idle = teams > 0 ? device_.multiprocessors / teams : 0;
    const int64_t useful = team_size(kBytesPerThread) / threads_per_block;
    return fit(std::min(idle / 2 + 1, useful), 1, largest_cluster());
  }

  int block_threads(int lanes, int usual) const {
    const int64_t all = problem_.rows * lanes;
    return all <= kThreadsInLoneBlock ? fit(all, kWarpSize, kThreadsInLoneBlock) : usual;
  }

  int threads_for(int lanes) const {
    return std::max(lanes, overrides_.threads.value_or(block_threads(lanes, kBlockThreads)));
  }

  // Wider teams cost more for each row, and narrower ones for each access. They balance here.
  int coalescing_lanes() const {
    const int64_t unit = may_write() ? kSectorBytes : 2 * kSectorBytes;
    int lanes = 1;
    while (lanes < kCoalescingLanes && unit * lanes * lanes < problem_.classes * logit_bytes()) {
      lanes *= 2;
    }
    return lanes;
  }

  // A long row that is read twice needs the widest team, so that few are in L2 at a time.
  bool rereads_long_rows(Kernel kernel) const {
    return kernel == Kernel::kStreamed && may_write() && !fits_cache() &&
           row_bytes() >= kMaxThreads * kBytesPerThread / 2;
  }

  int contiguous_lanes(Kernel kernel, int cluster, int blocks) const {
    if (rereads_long_rows(kernel)) return kMaxThreads;
    const auto lanes_at = [&](int64_t bytes) {
      return ceil_div<int64_t>(team_size(bytes), cluster);
    };
    const int fewest = cluster > 1 ? kWarpSize : coalescing_lanes();
    if (!may_write()) return fit(lanes_at(kBytesPerSummingThread), fewest, kWidestTeam);
    if (is_float64() && kernel == Kernel::kStaged) {
      return fit(lanes_at(kBytesPerFloat64Thread), fewest,
                 blocks > 1 ? kBlockThreads : kWidestTeam);
    }
    const int64_t within_block = std::min<int64_t>(lanes_at(kBytesPerThread / 2), kBlockThreads);
    return fit(std::max(lanes_at(kBytesPerThread), within_block), fewest, kWidestTeam);
  }

  std::optional<Plan> contiguous(Kernel kernel, int blocks) const {
    const int smallest = rereads_long_rows(kernel)
                             ? largest_cluster()
                             : cluster_for_few(problem_.rows, kBlockThreads / 2);
    for (int cluster = smallest; cluster <= largest_cluster(); cluster *= 2) {
      Plan plan;
      plan.kernel = kernel;
      plan.cluster = overrides_.cluster.value_or(cluster);
      plan.lanes = overrides_.lanes.value_or(contiguous_lanes(kernel, plan.cluster, blocks));
      plan.threads = plan.within_warp() ? threads_for(plan.lanes) : plan.lanes;
      if (lay_out(plan, problem_, device_) && fit_together(plan, blocks)) return plan;
    }
    return std::nullopt;
  }

  int64_t tile_rows_wanted(bool columns) const {
    const auto that_fit = [&](int64_t bytes) {
      return bytes / std::max<int64_t>(row_bytes(), 1) / 2 + 1;
    };
    const int64_t for_columns = std::min<int64_t>(that_fit(2 * kTileBytes), kTileThreads);
    const int64_t to_fill_device =
        std::max<int64_t>(problem_.rows * kTileThreads / device_.multiprocessors / kMaxThreads,
                          block_threads(1, kTileThreads));
    return std::min(
        {std::max(that_fit(kTileBytes), columns ? for_columns : 1), to_fill_device, inner().size});
  }

  // A column's runs are two sectors long, or else one: 1.6 against 2.4 strided, on 1000 classes.
  std::optional<Plan> tiled() const {
    const std::optional<Plan> plan = tiled(2 * kSectorBytes);
    return plan ? plan : tiled(kSectorBytes);
  }

  std::optional<Plan> tiled(int64_t run_bytes) const {
    Plan plan;
    plan.kernel = Kernel::kTiled;
    plan.columns = problem_.logits.class_stride != 1;
    const int fewest_rows =
        plan.columns ? fit(std::min(run_bytes / logit_bytes(), inner().size), 1, kWarpSize) : 1;
    const int fewest_lanes = plan.columns ? 1 : lanes_to_spread_banks();
    const int most_rows =
        fewest_lanes > 1 ? kTileThreads / fewest_lanes : kMostRowsPerThread * kTileThreads;
    plan.tile_rows =
        overrides_.tile_rows.value_or(fit(tile_rows_wanted(plan.columns), fewest_rows, most_rows));
    // Rows share threads only in a tile too small to give each thread its own.
    const int most_lanes = plan.tile_rows < kTileThreads ? kWidestTeam / plan.tile_rows : 1;
    plan.lanes =
        overrides_.lanes.value_or(fit(team_size(kBytesPerTileThread), fewest_lanes, most_lanes));
    const int most_threads = plan.lanes > 1 ? kWidestTeam : block_threads(1, kTileThreads);
    plan.threads = overrides_.threads.value_or(
        fit(int64_t{plan.tile_rows} * plan.lanes, kWarpSize, most_threads));
    if (lay_out(plan, problem_, device_) && fit_together(plan, kFewestOtherBlocks)) return plan;
    return std::nullopt;
  }

  int holding_team(int each) const { return fit(ceil_div(problem_.classes, each), 1, 1 << 30); }

  // Few elements for each thread make its chain short, until the threads fill the device or outgrow
  // a lone block. On 1000 classes, 4 are best for 64 rows, 16 for 4 and for 256, and 32 for 1024.
  int elements_to_hold() const {
    if (holding_team(kFewHeld) <= kWarpSize) return kFewHeld;
    const int64_t with_few = problem_.rows * holding_team(kFewHeld);
    const int64_t with_more = problem_.rows * holding_team(kHeldAcrossWarps);
    const int64_t busy = device_.multiprocessors * kBusyThreadsPerMultiprocessor;
    if (with_more > busy) return kHeldWithinWarp;
    const bool for_lone_block =
        with_few > kThreadsInLoneBlock && with_more <= kThreadsInLoneBlock / 2;
    const bool too_wide = holding_team(kFewHeld) > kHoldingTeam * largest_cluster();
    return for_lone_block || too_wide || with_few > busy ? kHeldAcrossWarps : kFewHeld;
  }

  std::optional<Plan> held() const {
    const int in_packs = holding_team(elements_in_held_packs(problem_));
    const int in_elements = holding_team(kHeldAcrossWarps);
    const auto plan = held(holding_team(elements_to_hold()), in_packs, kHoldingTeam);
    return plan ? plan : held(in_elements, in_elements, kMostHoldingThreads);
  }

  std::optional<Plan> held(int team, int smallest_team, int most_lanes) const {
    Plan plan;
    plan.kernel = Kernel::kHeld;
    const int64_t rows = std::max<int64_t>(problem_.rows, 1);
    const int64_t for_idle =
        std::min<int64_t>(team / kHoldingTeam, device_.multiprocessors / rows / 2 + 1);
    const int64_t for_room = ceil_div(smallest_team, most_lanes);
    plan.cluster =
        overrides_.cluster.value_or(fit(std::max(for_idle, for_room), 1, largest_cluster()));
    plan.lanes = overrides_.lanes.value_or(fit(team / plan.cluster, 1, most_lanes));
    const int64_t wanted =
        std::max(rows * plan.lanes / device_.multiprocessors, rows / kLabelsPerThread);
    const int threads =
        block_threads(plan.lanes, fit(wanted, kFewestHoldingThreads, kMostHoldingThreads));
    plan.threads =
        std::max(plan.lanes, overrides_.threads.value_or(plan.cluster > 1 ? 0 : threads));
    if (lay_out(plan, problem_, device_)) return plan;
    return std::nullopt;
  }

  std::optional<Plan> brief() const {
    Plan plan;
    plan.kernel = Kernel::kBrief;
    const int unit = brief_unit(problem_);
    const bool idle = problem_.rows * std::min(holding_team(unit), kWarpSize) <=
                      device_.multiprocessors * kBusyThreadsPerMultiprocessor;
    // Forward's two merges need a second unit to pay for them: 1.25 against 1.45 on 136 bfloat16.
    const int wanted = holding_team(idle || problem_.has_dense_target() ? unit : 2 * unit);
    plan.lanes = overrides_.lanes.value_or(
        std::max(std::min(wanted, kWarpSize), holding_team(kBriefUnits * unit)));
    // Small blocks of threads with one unit each end sooner than they can be started.
    const bool light = !idle && plan.lanes >= holding_team(unit);
    const int threads = overrides_.threads.value_or(light ? kBlockThreads : kFewestHoldingThreads);
    plan.threads = plan.within_warp() ? threads : plan.lanes;
    if (lay_out(plan, problem_, device_)) return plan;
    return std::nullopt;
  }

  // kBrief works on its padding too. That hides behind the memory's time in a backward pass, and
  // mostly in float32, but 264 bfloat16 take 1.3 against 1.05. Halves that it loads one by one are
  // slow too: 1.7 against 1.1 on 19.
  bool pays(const Plan& brief) const {
    const int64_t padded = int64_t{brief.lanes} * brief.held;
    if (padded * problem_.rows <= kFewBriefElements) return true;
    if (logit_bytes() == 2 && !brief.in_packs) {
      return problem_.has_dense_target() && brief.within_warp() && !suits_tiles();
    }
    if (problem_.has_dense_target() || row_bytes() <= kShortRowBytesInCache) return true;
    const bool little_padding = 3 * padded < 4 * int64_t{problem_.classes};
    if (logit_bytes() == 4) return little_padding || brief.lanes <= kFewestHoldingThreads;
    return little_padding && (brief.within_warp() || (is_float64() && brief.in_packs));
  }

  // Under a sector's worth of columns, a warp's accesses are whole only if it takes them all: 1.35
  // against 2.7 on 128 classes of 4 float32.
  std::optional<Plan> narrow_columns() const {
    if (inner().strides.logits >= problem_.logits.class_stride || has_inner_class_axis()) {
      return std::nullopt;
    }
    const int neighbours = fit(inner().size, 1, kWarpSize);
    Plan plan;
    plan.columns = true;
    const int64_t lanes = std::max<int64_t>(
        team_size(kBytesPerThread / 2),
        std::min(kWarpSize / neighbours, problem_.classes / kClassesPerCoalescingLane));
    plan.lanes = fit(lanes, 1, kMaxThreads / neighbours);
    plan.threads = std::max(plan.lanes * neighbours, kWarpSize);
    plan.cluster = cluster_for_few(ceil_div<int64_t>(problem_.rows, neighbours), plan.lanes);
    if (plan.lanes > 1 && lay_out(plan, problem_, device_)) return plan;
    return std::nullopt;
  }

  std::optional<Plan> strided() const {
    Plan plan;
    plan.kernel = Kernel::kStrided;
    plan.columns = has_inner_class_axis();
    const int neighbours = plan.columns ? fit(inner().size, 1, kWarpSize) : 1;
    const int widest = plan.columns ? kMaxThreads / neighbours : kWidestTeam;
    const int cluster = cluster_for_few(ceil_div<int64_t>(problem_.rows, neighbours), widest);
    // Lanes along the classes are what coalesces a row that is not a column.
    const int64_t lanes =
        std::max<int64_t>(team_size(kBytesPerThread) / cluster,
                          plan.columns ? 1 : std::min(problem_.classes / 4, kWarpSize));
    // Wide teams of columns may need more shared memory for their records than is worth having.
    for (int most = widest; most > 0; most /= 2) {
      plan.cluster = overrides_.cluster.value_or(std::min(cluster, most));
      plan.lanes = overrides_.lanes.value_or(fit(lanes, 1, most));
      plan.threads =
          std::max(threads_for(plan.lanes), std::min(plan.lanes * neighbours, kMaxThreads));
      if (lay_out(plan, problem_, device_) && fit_together(plan, kFewestOtherBlocks)) return plan;
    }
    return std::nullopt;
  }

  const Problem& problem_;
  const Device& device_;
  const Overrides& overrides_;
};

int counting_blocks(const Problem& problem, const Device& device) {
  if (!problem.mean_needs_labels()) return 0;
  if (problem.rows <= kLabelsForOneBlock) return 1;
  return static_cast<int>(
      std::min<int64_t>(ceil_div<int64_t>(problem.rows, kMaxThreads), device.multiprocessors));
}

Plan choose(const Problem& problem, const Device& device, const Overrides& overrides) {
  if (problem.is_pointwise()) return lay_out_points(problem);
  std::optional<Plan> best = Planner(problem, device, overrides).best();
  if (!best) {
    Overrides none;
    none.as_if_large = overrides.as_if_large;
    best = Planner(problem, device, none).best();
  }
  if (!best) throw std::logic_error("softmax_xent found no kernel for this input");
  return *best;
}

}  // namespace

Plan make_plan(Problem problem, Device device, const Overrides& overrides) {
  if (overrides.before_hopper) device.has_clusters = device.overlaps_launches = false;
  Plan plan = choose(problem, device, overrides);
  // Only kHeld guesses without more launches, and those cost more than a second read from L2.
  const bool forced = overrides.kernel || overrides.as_if_large;
  if (plan.kernel != Kernel::kHeld && fits_cache(problem) && !forced) {
    if (problem.pass == Pass::kLossAndGuess) problem.pass = Pass::kLoss;
    if (problem.pass == Pass::kGradientUnlessGuessed) problem.pass = Pass::kGradient;
    if (problem.pass == Pass::kLoss) plan = choose(problem, device, overrides);
  }
  // kHeld counts the labels first in any case, and with no output it writes none.
  const bool counts_first = plan.kernel == Kernel::kHeld && problem.pass == Pass::kLoss;
  plan.pass = counts_first ? Pass::kLossAndGuess : problem.pass;

  if (!plan.blocks_loop()) {
    plan.clusters = static_cast<int>(plan.steps);
  } else {
    const int most = std::clamp(overrides.max_clusters.value_or(kMaxPartials), 1, kMaxPartials);
    plan.clusters = static_cast<int>(std::clamp<int64_t>(plan.steps, 1, most));
    plan.counting_blocks = counting_blocks(problem, device);
    if (problem.pass == Pass::kGradientUnlessGuessed) {
      const int64_t waves =
          problem.rows * problem.classes * bytes_per_class(problem) / kBytesPerWave;
      plan.most_waves = static_cast<int>(std::clamp<int64_t>(waves, 1, kMaxPartials));
    }
  }
  plan.ends_itself = plan.clusters <= kPartialsForOneWarp && !overrides.as_if_large;
  plan.overlaps_launches = device.overlaps_launches;
  return plan;
}

}  // namespace xent::cuda
