// The planner. tuning.h has its numbers, and says how the figures in the comments were measured.
#include "cuda/host/planner.h"

#include <algorithm>
#include <optional>
#include <stdexcept>

#include "cuda/host/geometry.h"
#include "cuda/host/tuning.h"

namespace xent::cuda {
namespace {

bool fits_cache(const Problem& problem) {
  return problem.rows * problem.classes * bytes_per_class(problem) < kCachedBytes;
}

// Returns the first power of two from `least` on that reaches `wanted`, but at most `most`.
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
    if (overrides_.kernel == Kernel::kRegisterLoss) return register_loss();
    if (overrides_.kernel == Kernel::kRegisterSoftmax) return register_softmax();
    if (overrides_.kernel) return contiguous(*overrides_.kernel, 1);

    std::optional<Plan> plan;
    if (gives_log_probs() && !may_write()) {
      plan = in_fixed_order();
    } else if (problem_.function != Function::kCrossEntropy) {
      plan = register_softmax();
      if (plan && !register_softmax_pays(*plan)) plan.reset();
    } else if (fits_cache() && problem_.rows <= kMaxRegisterLossRows && !overrides_.as_if_large) {
      plan = register_loss();
    }
    if (!plan && suits_tiles()) plan = tiled();
    const bool rereads_from_l1 =
        row_bytes() <= kRereadRowBytes &&
        (profile_of(problem_) == Profile::kLabel || profile_of(problem_) == Profile::kSoftmax);
    // Log-probabilities are staged only in rows that take whole blocks.
    const bool lacks_kernel = gives_log_probs() && row_bytes() <= kWarpSize * kBytesPerThread;
    const bool stages = may_write() && !fits_cache() && !rereads_from_l1 && !lacks_kernel;
    for (int blocks = kStagedBlocks; blocks > 0 && stages && !plan; --blocks) {
      plan = contiguous(Kernel::kStaged, blocks);
    }
    if (!plan) plan = contiguous(Kernel::kStreamed, 1);
    if (!plan) plan = narrow_columns();
    return plan ? plan : strided();
  }

 private:
  // A divergence always reads its rows again, and has one plan for every pass.
  bool may_write() const { return problem_.pass != Pass::kLoss || problem_.is_divergence(); }
  int64_t logit_bytes() const { return size_of(problem_.logits.dtype); }
  int64_t row_bytes() const { return problem_.classes * bytes_per_class(problem_); }
  bool gives_log_probs() const { return problem_.extras.gives_log_probs; }
  bool is_float64() const { return problem_.logits.dtype == DType::kFloat64; }
  bool fits_cache() const { return cuda::fits_cache(problem_); }
  int largest_cluster() const { return std::min(device_.largest_cluster, kMaxCluster); }
  const Axis& inner() const { return problem_.layout.axes[0]; }

  // Whether a tile would have bank conflicts. Rows that are a multiple of 32 bytes have them: 2.8
  // against 2.0 on 16 bfloat16. So have wide teams on 16-bit rows of nearly a multiple of 128
  // bytes: 1.6 against 1.3.
  bool rows_would_share_banks() const {
    const int64_t bytes = problem_.classes * logit_bytes();
    const bool wide_on_16_bit = bytes > kRowBytesOfTwoTileThreads && logit_bytes() < kBankBytes;
    const bool nearly_whole = (bytes + kBankBytes) % kAllBanksBytes <= 2 * kBankBytes;
    return bytes % kSectorBytes == 0 || (wide_on_16_bit && nearly_whole);
  }

  // Rows that are a multiple of 128 bytes all start in the same bank, and more lanes spread the
  // accesses: 16 float64 take 2.7 with one lane, and 1.8 with two.
  int lanes_to_spread_banks() const {
    const int64_t bytes = problem_.classes * logit_bytes();
    if (bytes % kAllBanksBytes != 0) return 1;
    return bytes > kAllBanksBytes ? 4 : 2;
  }

  // float64 takes tiles in spite of bank conflicts, since it is bound by arithmetic and tiles do
  // the least.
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

  // The fewest lanes for a row. Wider teams cost more for each row's merge, and narrower ones more
  // for each access.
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
    return kernel == Kernel::kStreamed && may_write() && !fits_cache() && !gives_log_probs() &&
           row_bytes() >= kMaxThreads * kBytesPerThread / 2;
  }

  int contiguous_lanes(Kernel kernel, int cluster, int blocks) const {
    if (rereads_long_rows(kernel)) return kMaxThreads;
    const auto lanes_at = [&](int64_t bytes) {
      return ceil_div<int64_t>(team_size(bytes), cluster);
    };
    const int fewest = cluster > 1 ? kWarpSize : coalescing_lanes();
    if (!may_write()) return fit(lanes_at(kBytesPerSummingThread), fewest, kWidestTeam);
    if (problem_.is_divergence() && kernel == Kernel::kStaged) {
      return fit(lanes_at(kBytesPerDivergenceThread), fewest,
                 std::min(kWidestTeam, kWidestDivergenceTeam / cluster));
    }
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
    // A divergence stages two rows, so it may need more than the portable number of blocks.
    const int largest = problem_.is_divergence() ? device_.largest_cluster : largest_cluster();
    for (int cluster = smallest; cluster <= largest; cluster *= 2) {
      Plan plan;
      plan.kernel = kernel;
      plan.cluster = overrides_.cluster.value_or(cluster);
      plan.lanes = overrides_.lanes.value_or(contiguous_lanes(kernel, plan.cluster, blocks));
      plan.threads = plan.within_warp() ? threads_for(plan.lanes) : plan.lanes;
      for (const bool holds_pack : {overrides_.holds_pack, true}) {
        plan.holds_pack = holds_pack;
        if (lay_out(plan, problem_, device_) && fit_together(plan, blocks)) return plan;
      }
    }
    return std::nullopt;
  }

  // Nothing here may depend on the rows or on the device, since the team fixes the order of the
  // sums.
  std::optional<Plan> in_fixed_order() const {
    Plan plan;
    plan.kernel = Kernel::kStreamed;
    plan.lanes =
        fit(ceil_div(row_bytes(), kBytesPerSummingThread), coalescing_lanes(), kWidestTeam);
    plan.threads = plan.within_warp() ? threads_for(plan.lanes) : plan.lanes;
    if (lay_out(plan, problem_, device_)) return plan;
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

  // Tiles of columns copy runs of two sectors, or of one if that does not fit. On 1000 classes even
  // one takes 1.6, against 2.4 for kStrided.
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

  int team_for(int each) const { return fit(ceil_div(problem_.classes, each), 1, 1 << 30); }

  // Fewer elements for each thread shorten its latency, until the threads fill the device or
  // outgrow a single block. On 1000 classes, the best is 4 elements for 64 rows, 16 for 4 rows and
  // for 256, and 32 for 1024.
  int elements_per_thread() const {
    if (team_for(kFewPerThread) <= kWarpSize) return kFewPerThread;
    const int64_t with_few = problem_.rows * team_for(kFewPerThread);
    const int64_t with_more = problem_.rows * team_for(kPerThreadAcrossWarps);
    const int64_t busy = device_.multiprocessors * kBusyThreadsPerMultiprocessor;
    if (with_more > busy) return kPerThreadWithinWarp;
    const bool for_lone_block =
        with_few > kThreadsInLoneBlock && with_more <= kThreadsInLoneBlock / 2;
    const bool too_wide = team_for(kFewPerThread) > kRegisterTeam * largest_cluster();
    return for_lone_block || too_wide || with_few > busy ? kPerThreadAcrossWarps : kFewPerThread;
  }

  std::optional<Plan> register_loss() const {
    const int in_packs = team_for(elements_in_pack_fragment(problem_));
    const int in_elements = team_for(kPerThreadAcrossWarps);
    const auto plan = register_loss(team_for(elements_per_thread()), in_packs, kRegisterTeam);
    return plan ? plan : register_loss(in_elements, in_elements, kMaxRegisterThreads);
  }

  std::optional<Plan> register_loss(int team, int smallest_team, int most_lanes) const {
    Plan plan;
    plan.kernel = Kernel::kRegisterLoss;
    const int64_t rows = std::max<int64_t>(problem_.rows, 1);
    const int64_t for_idle =
        std::min<int64_t>(team / kRegisterTeam, device_.multiprocessors / rows / 2 + 1);
    const int64_t for_room = ceil_div(smallest_team, most_lanes);
    plan.cluster =
        overrides_.cluster.value_or(fit(std::max(for_idle, for_room), 1, largest_cluster()));
    plan.lanes = overrides_.lanes.value_or(fit(team / plan.cluster, 1, most_lanes));
    const int64_t wanted =
        std::max(rows * plan.lanes / device_.multiprocessors, rows / kLabelsPerThread);
    const int threads =
        block_threads(plan.lanes, fit(wanted, kMinRegisterThreads, kMaxRegisterThreads));
    plan.threads =
        std::max(plan.lanes, overrides_.threads.value_or(plan.cluster > 1 ? 0 : threads));
    if (lay_out(plan, problem_, device_)) return plan;
    return std::nullopt;
  }

  std::optional<Plan> register_softmax() const {
    Plan plan;
    plan.kernel = Kernel::kRegisterSoftmax;
    const int unit = softmax_unit(problem_);
    const bool idle = problem_.rows * std::min(team_for(unit), kWarpSize) <=
                      device_.multiprocessors * kBusyThreadsPerMultiprocessor;
    // Forward merges twice, so it pays to give a thread two units: 1.25 against 1.45 on 136
    // bfloat16.
    const int wanted = team_for(idle || problem_.has_dense_target() ? unit : 2 * unit);
    plan.lanes = overrides_.lanes.value_or(
        std::max(std::min(wanted, kWarpSize), team_for(kSoftmaxUnits * unit)));
    // With one unit for each thread, small blocks would finish faster than the GPU can start them.
    const bool light = !idle && plan.lanes >= team_for(unit);
    const int threads = overrides_.threads.value_or(light ? kBlockThreads : kMinRegisterThreads);
    plan.threads = plan.within_warp() ? threads : plan.lanes;
    if (lay_out(plan, problem_, device_)) return plan;
    return std::nullopt;
  }

  // kRegisterSoftmax computes on its padding too. Memory time hides that in a backward pass, and
  // mostly in float32, but a forward pass on 264 bfloat16 takes 1.3 against 1.05. It is also slow
  // on 16-bit floats that it loads one by one: 1.7 against 1.1 on 19 classes.
  bool register_softmax_pays(const Plan& plan) const {
    const int64_t padded = int64_t{plan.lanes} * plan.per_thread;
    if (padded * problem_.rows <= kSmallSoftmaxElements) return true;
    if (logit_bytes() == 2 && !plan.in_packs) {
      return problem_.has_dense_target() && plan.within_warp() && !suits_tiles();
    }
    if (problem_.has_dense_target() || row_bytes() <= kShortRowBytesInCache) return true;
    const bool little_padding = 3 * padded < 4 * int64_t{problem_.classes};
    if (logit_bytes() == 4) return little_padding || plan.lanes <= kMinRegisterThreads;
    return little_padding && (plan.within_warp() || (is_float64() && plan.in_packs));
  }

  int strided_cluster(int rows_per_block, int lanes) const {
    const auto teams = ceil_div<int64_t>(problem_.rows, rows_per_block);
    return gives_log_probs() ? 1 : cluster_for_few(teams, lanes);
  }

  // For an inner axis of less than a sector. A warp's accesses are coalesced only if it takes all
  // the columns: 1.35 against 2.7 on 128 classes of 4 float32.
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
    plan.cluster = strided_cluster(neighbours, plan.lanes);
    if (plan.lanes > 1 && lay_out(plan, problem_, device_)) return plan;
    return std::nullopt;
  }

  std::optional<Plan> strided() const {
    Plan plan;
    plan.kernel = Kernel::kStrided;
    plan.columns = has_inner_class_axis();
    const int neighbours = plan.columns ? fit(inner().size, 1, kWarpSize) : 1;
    const int widest = plan.columns ? kMaxThreads / neighbours : kWidestTeam;
    const int cluster = strided_cluster(neighbours, widest);
    // Unless the rows are columns, only lanes along the classes coalesce the accesses.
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

// A prefetch pays only if rows start in their order, and clusters that loop drift apart: on an H100
// 65536×32000 takes 1.18 with it and 1.04 without. A loss that reads all the class weights for each
// row gets slower too: 2.07 against 1.64 on an H200.
int rows_prefetched_ahead(const Problem& problem, const Plan& plan, const Device& device) {
  const int64_t row_bytes = problem.classes * bytes_per_class(problem);
  const bool may_loop = plan.clusters < plan.steps || plan.most_waves > 0;
  if (plan.kernel != Kernel::kStaged || may_loop) return 0;
  if (plan.profile == Profile::kSmoothedWeighted || row_bytes < kPrefetchedRowBytes) return 0;
  return static_cast<int>(device.l2_bytes / kL2BytesPerPrefetchedByte / row_bytes);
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

// Returns what both `real` and any forced device have. Its cluster size is a power of two.
Device usable_part(const Device& real, const Overrides& overrides) {
  const Device forced = overrides.device.value_or(real);
  const int cluster = std::min({real.largest_cluster, forced.largest_cluster, kLargeCluster});
  return {std::min(real.multiprocessors, forced.multiprocessors),
          std::min(real.shared_bytes_per_multiprocessor, forced.shared_bytes_per_multiprocessor),
          std::min(real.shared_bytes_per_block, forced.shared_bytes_per_block),
          fit(cluster / 2 + 1, 1, kLargeCluster),
          real.overlaps_launches && forced.overlaps_launches,
          std::min(real.l2_bytes, forced.l2_bytes)};
}

}  // namespace

Plan make_plan(Problem problem, Device device, const Overrides& overrides) {
  device = usable_part(device, overrides);
  Plan plan = choose(problem, device, overrides);
  // In a problem that fits L2, only kRegisterLoss guesses. The other kernels need more launches for
  // it, which cost more than a second read.
  const bool forced = overrides.kernel || overrides.as_if_large;
  if (plan.kernel != Kernel::kRegisterLoss && fits_cache(problem) && !forced) {
    if (problem.pass == Pass::kLossAndGuess) problem.pass = Pass::kLoss;
    if (problem.pass == Pass::kGradientUnlessGuessed) problem.pass = Pass::kGradient;
    if (problem.pass == Pass::kLoss) plan = choose(problem, device, overrides);
  }
  // kRegisterLoss always counts the labels first, so it runs kLoss as a guess with no output.
  const bool counts_first = plan.kernel == Kernel::kRegisterLoss && problem.pass == Pass::kLoss;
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
  plan.reduces_in_kernel = plan.clusters <= kPartialsForOneWarp && !overrides.as_if_large;
  plan.rows_ahead = rows_prefetched_ahead(problem, plan, device);
  plan.overlaps_launches = device.overlaps_launches;
  return plan;
}

}  // namespace xent::cuda
