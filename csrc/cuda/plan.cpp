// Every tuning number of the GPU code is here. The measurements are from an H100.
#include "cuda/plan.h"

#include <algorithm>
#include <optional>

#include "cuda/geometry.h"

namespace xent::cuda {
namespace {

// Each thread pays some 600 instructions a row, so it should have much of the row to itself.
constexpr int64_t kBytesPerThread = 256;

// When rows are few the GPU is idle anyway, and only the time to the last thread counts.
constexpr int64_t kBytesPerIdleThread = 32;

// Registers allow this many threads on a multiprocessor.
constexpr int64_t kResidentThreads = 1024;

// Several blocks must fit a multiprocessor, so that some load while others store.
constexpr int kStagedBlocks = 3;
constexpr int kFewestStagedBlocks = 2;

constexpr int kBlockThreads = 256;
constexpr int kWidestTeam = 512;

// Rows up to this long waste too much of a team on their loose ends.
constexpr int64_t kShortRowBytes = 256;

constexpr int64_t kTileBytes = 32 << 10;

// An inner axis shorter than a memory sector gives columns nothing to coalesce.
constexpr int64_t kShortestColumnRunBytes = 32;

// Counting is bound by latency up to here, so one block is as quick as many and saves a launch.
constexpr int64_t kLabelsForOneBlock = int64_t{2} * kLabelsPerThread * kMaxThreads;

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
    if (overrides_.kernel) return plan_for(*overrides_.kernel, 1);
    std::optional<Plan> plan;
    if (has_inner_class_axis() || has_short_rows()) plan = tiled();
    if (!plan && problem_.pass != Pass::kLoss) plan = contiguous(Kernel::kStaged, kStagedBlocks);
    if (!plan && problem_.pass != Pass::kLoss) {
      plan = contiguous(Kernel::kStaged, kFewestStagedBlocks);
    }
    if (!plan) plan = contiguous(Kernel::kStreamed, 1);
    return plan ? plan : strided();
  }

 private:
  std::optional<Plan> plan_for(Kernel kernel, int blocks) const {
    if (kernel == Kernel::kTiled) return tiled();
    return kernel == Kernel::kStrided ? strided() : contiguous(kernel, blocks);
  }

  int64_t logit_bytes() const { return size_of(problem_.logits.dtype); }
  int64_t row_bytes() const { return problem_.classes * bytes_per_class(problem_); }
  int largest_cluster() const { return device_.has_clusters ? kMaxCluster : 1; }
  const Axis& inner() const { return problem_.layout.axes[0]; }

  bool has_short_rows() const { return problem_.classes * logit_bytes() <= kShortRowBytes; }

  bool has_inner_class_axis() const {
    return inner().strides.logits < problem_.logits.class_stride &&
           inner().size * logit_bytes() >= kShortestColumnRunBytes;
  }

  // Threads for each row, over all its blocks.
  int64_t team_size() const {
    const int64_t to_fill_device =
        device_.multiprocessors * kResidentThreads / std::max<int64_t>(problem_.rows, 1) / 2;
    return std::max(ceil_div(row_bytes(), kBytesPerThread),
                    std::min(to_fill_device, ceil_div(row_bytes(), kBytesPerIdleThread)));
  }

  // A row is split over blocks only to put idle multiprocessors to work.
  int cluster_for_few_rows(int64_t teams, int64_t threads_per_block) const {
    const int64_t idle = teams > 0 ? device_.multiprocessors / teams : 0;
    return fit(std::min(idle / 2 + 1, team_size() / threads_per_block), 1, largest_cluster());
  }

  // A problem that one block can hold gets one, which then needs no second launch for its sum.
  int threads_for(int lanes) const {
    const int64_t all = problem_.rows * lanes;
    const int threads = all <= kMaxThreads ? fit(all, kWarpSize, kMaxThreads) : kBlockThreads;
    return std::max(lanes, overrides_.threads.value_or(threads));
  }

  std::optional<Plan> contiguous(Kernel kernel, int blocks_per_multiprocessor) const {
    const int64_t room = device_.shared_bytes_per_multiprocessor / blocks_per_multiprocessor;
    int cluster = cluster_for_few_rows(problem_.rows, kWidestTeam);
    for (; cluster <= largest_cluster(); cluster *= 2) {
      Plan plan;
      plan.kernel = kernel;
      plan.cluster = overrides_.cluster.value_or(cluster);
      // A row that is read twice needs a wide team, so that few are in the cache at a time.
      const bool rereads = kernel == Kernel::kStreamed && problem_.pass != Pass::kLoss;
      plan.lanes = overrides_.lanes.value_or(fit(ceil_div<int64_t>(team_size(), plan.cluster), 1,
                                                 rereads ? kMaxThreads : kWidestTeam));
      const bool within_warp = plan.lanes <= kWarpSize && plan.cluster == 1;
      if (!within_warp) plan.lanes = std::max(plan.lanes, kWarpSize);
      plan.threads = within_warp ? threads_for(plan.lanes) : plan.lanes;
      if (lay_out(plan, problem_, device_) && footprint(plan) <= room) return plan;
    }
    return std::nullopt;
  }

  std::optional<Plan> tiled() const {
    Plan plan;
    plan.kernel = Kernel::kTiled;
    plan.columns = problem_.logits.class_stride != 1;
    const int fewest_rows = plan.columns ? kWarpSize : 1;
    const int64_t rows_that_fit = kTileBytes / std::max<int64_t>(row_bytes(), 1);
    const int64_t rows_to_fill_device =
        std::max<int64_t>(problem_.rows / device_.multiprocessors / 4, kBlockThreads);
    plan.tile_rows = overrides_.tile_rows.value_or(
        fit(std::min({rows_that_fit * 3 / 4, rows_to_fill_device, inner().size}), fewest_rows,
            8 * kBlockThreads));
    const int lanes = fit(std::min<int64_t>(team_size(), kBlockThreads), 1, kBlockThreads);
    plan.lanes = overrides_.lanes.value_or(plan.columns ? std::min(lanes, 16) : 1);
    plan.threads =
        overrides_.threads.value_or(fit(int64_t{plan.tile_rows} * plan.lanes, kWarpSize,
                                        std::max(kBlockThreads, plan.lanes * fewest_rows)));
    const bool fits =
        lay_out(plan, problem_, device_) &&
        footprint(plan) * kFewestStagedBlocks <= device_.shared_bytes_per_multiprocessor;
    return fits ? std::optional(plan) : std::nullopt;
  }

  std::optional<Plan> strided() const {
    Plan plan;
    plan.kernel = Kernel::kStrided;
    plan.columns = has_inner_class_axis();
    const int neighbours = plan.columns ? fit(inner().size, 1, kWarpSize) : 1;
    const int widest = plan.columns ? kMaxThreads / neighbours : kWidestTeam;
    plan.cluster = overrides_.cluster.value_or(
        cluster_for_few_rows(ceil_div<int64_t>(problem_.rows, neighbours), widest));
    // Lanes along the classes are what coalesces a row that is not a column.
    const int64_t lanes = std::max<int64_t>(team_size() / plan.cluster,
                                            plan.columns ? 1 : std::min(problem_.classes / 4, 32));
    // Wide teams of columns may need more shared memory for their records than there is.
    for (int most = widest; most > 0; most /= 2) {
      plan.lanes = overrides_.lanes.value_or(fit(lanes, 1, most));
      plan.threads =
          std::max(threads_for(plan.lanes), std::min(plan.lanes * neighbours, kMaxThreads));
      if (lay_out(plan, problem_, device_) && (plan.shared_bytes <= kTileBytes || most == 1))
        return plan;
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
  return static_cast<int>(std::min<int64_t>(ceil_div<int64_t>(problem.rows, kMaxThreads),
                                            int64_t{2} * device.multiprocessors));
}

}  // namespace

Plan make_plan(const Problem& problem, Device device, const Overrides& overrides) {
  if (overrides.before_hopper) device.has_clusters = device.overlaps_launches = false;
  std::optional<Plan> forced = Planner(problem, device, overrides).best();
  Plan plan = forced ? *forced
                     : Planner(problem, device, {})
                           .best()
                           .value();  // NOLINT(bugprone-unchecked-optional-access)

  const int most = std::clamp(overrides.max_clusters.value_or(kMaxPartials), 1, kMaxPartials);
  plan.clusters = static_cast<int>(std::clamp<int64_t>(plan.steps, 1, most));
  // After a right guess every block returns at once, and each wave of them costs a microsecond.
  plan.resident_grid = problem.pass == Pass::kGradientUnlessGuessed;
  plan.counting_blocks = counting_blocks(problem, device);
  plan.overlaps_launches = device.overlaps_launches;
  return plan;
}

}  // namespace xent::cuda
