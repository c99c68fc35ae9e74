#include "cuda/gemm/plan.h"

#include <algorithm>
#include <stdexcept>

#include "core/gemm/fragment.h"

namespace xent::cuda {
namespace {

// A group's rows of the input stay in L2 while the whole weight streams past them once.
constexpr int64_t kGroupBytes = int64_t{16} << 20;
// Larger groups were no faster on an H100, even where they fit.
constexpr int64_t kLargestGroup = 8;

// The scheduler counts tiles in 32 bits, and steps past the last.
constexpr int64_t kMostTiles = int64_t{1} << 30;

// Adding an FP8 product's tile to its sums takes about as long as this many steps.
constexpr int kStoreSteps = 8;
constexpr int kMostSplits = 16;

constexpr const char* kStoredNames[] = {"", " gradient", " tail", " logits"};

const char* name_of_epilogue(const GemmPlan& plan) {
  switch (plan.profile) {
    case Profile::kScaled: return "plain";
    case Profile::kCapped: return "capped";
    case Profile::kStats: return "stats";
    case Profile::kLogProbs: return "log_probs";
    case Profile::kCappedLogProbs: return "capped_log_probs";
    case Profile::kSmoothed: return "smoothed";
    default: return "full";
  }
}

}  // namespace

void GemmPlan::choose_epilogue(const gemm::GemmProblem& problem) {
  stored = problem.source == gemm::Source::kExact ? Stored::kGradient : Stored::kExponentials;
  if (problem.has_tail()) stored = Stored::kTail;
  if (problem.logits != nullptr) stored = Stored::kLogits;
  profile = gemm::epilogue_profile(problem);
}

GemmPlan make_gemm_plan(const gemm::GemmProblem& problem, int multiprocessors,
                        const Overrides& overrides) {
  const int64_t tiles =
      ceil_div<int64_t>(problem.loss.rows, gemm::kTileRows) * problem.class_tiles();
  if (tiles > kMostTiles) throw std::invalid_argument("softmax_xent: a GEMM has too many tiles");
  const int most = std::max(1, overrides.max_clusters.value_or(multiprocessors / kGemmCluster));
  const int64_t row_tile_bytes =
      int64_t{problem.hidden} * gemm::kTileRows * size_of(DType::kBFloat16);

  GemmPlan plan;
  plan.choose_epilogue(problem);
  plan.clusters = static_cast<int>(std::min<int64_t>(tiles, most));
  plan.group =
      static_cast<int>(std::clamp<int64_t>(kGroupBytes / row_tile_bytes, 1, kLargestGroup));
  return plan;
}

std::string to_string(const GemmPlan& plan) {
  return "gemm tile=" + std::to_string(kGemmRows) + "x" + std::to_string(kGemmClasses) +
         " stages=" + std::to_string(kGemmStages) + " cluster=" + std::to_string(kGemmCluster) +
         " clusters=" + std::to_string(plan.clusters) + " group=" + std::to_string(plan.group) +
         " epilogue=" + name_of_epilogue(plan) + kStoredNames[static_cast<int>(plan.stored)];
}

ProductPlan make_product_plan(int64_t tiles, int steps, int least_steps, int multiprocessors,
                              const Overrides& overrides) {
  if (tiles * kMostSplits > kMostTiles) {
    throw std::invalid_argument("softmax_xent: a GEMM has too many tiles");
  }
  // The splits set the order of the sums, so no override may change them.
  const int clusters = std::max(1, multiprocessors / kGemmCluster);
  ProductPlan plan;
  int64_t least_time = INT64_MAX;
  for (int most = 1; most <= kMostSplits; ++most) {
    const int steps_in_split = round_up(ceil_div(steps, most), least_steps);
    const int splits = ceil_div(steps, steps_in_split);
    const int64_t time =
        ceil_div<int64_t>(tiles * splits, clusters) * (steps_in_split + kStoreSteps);
    if (time >= least_time) continue;
    least_time = time;
    plan.splits = splits;
    plan.steps_in_split = steps_in_split;
  }
  plan.clusters = static_cast<int>(std::min<int64_t>(
      tiles * plan.splits, std::max(1, overrides.max_clusters.value_or(clusters))));
  plan.group = kLargestGroup;
  return plan;
}

}  // namespace xent::cuda
