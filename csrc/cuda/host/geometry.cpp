#include "cuda/host/geometry.h"

#include <algorithm>
#include <limits>
#include <sstream>

#include "core/losses/divergence.h"

namespace xent::cuda {
namespace {

constexpr int64_t kLineBytes = 128;
constexpr int kDriverSharedBytes = 1024;

bool is_power_of_two(int value) { return value > 0 && (value & (value - 1)) == 0; }

int log2_of(int value) { return 31 - __builtin_clz(static_cast<unsigned>(value)); }

// Whether `test(class stride, innermost row stride)` holds for each array that has classes.
template <class Test>
bool every_array(const Problem& problem, const Test& test) {
  const Offsets& strides = problem.layout.axes[0].strides;
  return test(problem.logits.class_stride, strides.logits) &&
         (!problem.has_dense_target() || test(problem.target.class_stride, strides.target)) &&
         (problem.output.data == nullptr || test(problem.output.class_stride, strides.output));
}

// Whether a kernel is compiled for the divergence's own kind, on rows that take whole blocks.
bool has_tuned_divergence(const Plan& plan, const Problem& problem) {
  const DType student = problem.logits.dtype;
  const DType teacher = problem.target.dtype;
  const RowArrays& arrays = problem.extras.rows;
  const DivergenceOptionSet options = options_of_divergence(problem);
  if (student == DType::kFloat64 || teacher == DType::kFloat64) return false;
  if (options == DivergenceOptionSet::kNone) return true;
  return plan.kernel == Kernel::kStaged &&
         (options == DivergenceOptionSet::kStats || student == teacher) &&
         arrays.logsumexp_upstream == nullptr && arrays.entropy_upstream == nullptr;
}

// Returns the cheapest profile that covers the problem, among those that the plan's kernel is
// compiled for.
Profile compiled_profile(const Plan& plan, const Problem& problem) {
  const Profile least = profile_of(problem);
  const bool takes_blocks =
      (plan.kernel == Kernel::kStaged || plan.kernel == Kernel::kStreamed) && !plan.within_warp();
  if (is_divergence(least)) {
    const bool is_tuned = takes_blocks && has_tuned_divergence(plan, problem);
    return is_tuned ? kind_of_divergence(problem) : Profile::kAnyDivergence;
  }
  if (least <= Profile::kLabel || least == Profile::kGeneral) return least;
  if (plan.kernel == Kernel::kStrided) return Profile::kGeneral;
  if (problem.extras.gives_log_probs) return least;
  if (problem.is_slice()) return least <= Profile::kCapped ? least : Profile::kFull;
  // Branching over unused options costs kRegisterLoss 0.2 µs, so only it has kOnlySmoothed.
  if (plan.kernel == Kernel::kRegisterLoss) return may_scale(least) ? Profile::kFull : least;
  if (least == Profile::kOnlySmoothed) return Profile::kSmoothed;
  // kScaled, kCapped and kStats are for vocabularies, and compiled only for rows that take whole
  // blocks.
  if (spreads_mass(least) || takes_blocks) return least;
  return least == Profile::kScaled ? Profile::kSmoothed : Profile::kFull;
}

// The output does not count, since a pass without one must have the same plan.
bool may_hold_pack(const Plan& plan, Problem problem) {
  problem.output = {};
  for (int axis = 0; axis < problem.layout.rank; ++axis) {
    Offsets& strides = problem.layout.axes[0].strides;
    strides = problem.layout.axes[axis].strides;
    strides.output = 0;
    if (!has_whole_packs(problem)) return false;
  }
  return plan.kernel == Kernel::kStaged && is_divergence(plan.profile) &&
         plan.profile != Profile::kAnyDivergence;
}

// Slices and divergences are compiled for only some of the kernels.
bool has_instance(const Plan& plan, const Problem& problem) {
  const DType dtype = problem.logits.dtype;
  const bool is_streamed = plan.kernel == Kernel::kStreamed;
  const bool is_staged = plan.kernel == Kernel::kStaged;
  if (problem.is_divergence()) {
    const DType teacher = problem.target.dtype;
    return (is_streamed || is_staged) && (plan.profile != Profile::kAnyDivergence ||
                                          teacher == dtype || teacher == accumulator_of(dtype));
  }
  if (!problem.is_slice()) return true;
  const bool may_stage =
      problem.extras.gives_log_probs && !problem.computes_loss() && !plan.within_warp();
  return (is_streamed || (is_staged && may_stage)) &&
         (problem.has_labels() || problem.target.dtype == dtype);
}

bool suits(const Plan& plan, const Problem& problem) {
  if (plan.holds_pack && !may_hold_pack(plan, problem)) return false;
  // A FixedOrderWalk takes whole rows, and the ids' entries need one block to own each class's run.
  const bool gives_log_probs = problem.extras.gives_log_probs;
  const bool needs_one_block = problem.computes_loss() || plan.kernel == Kernel::kStrided;
  if (gives_log_probs && needs_one_block && plan.cluster > 1) return false;
  if (plan.kernel == Kernel::kStrided) return true;
  if (plan.profile == Profile::kGeneral || !has_instance(plan, problem)) return false;
  const bool contiguous = every_array(problem, [](int64_t across, int64_t) { return across == 1; });
  if (plan.kernel == Kernel::kRegisterSoftmax) {
    return contiguous && is_softmax(plan.profile) && problem.function != Function::kLogsumexp &&
           problem.layout.rank == 1 && problem.rows <= std::numeric_limits<int>::max() &&
           plan.cluster == 1 && (plan.within_warp() || plan.lanes == plan.threads);
  }
  if (plan.kernel == Kernel::kRegisterLoss) {
    return contiguous && problem.has_plain_labels() &&
           !reads_weights<CrossEntropy<Profile::kFull>>(problem) && !problem.accumulate &&
           problem.reduction != Reduction::kNone && problem.extras.rows.row_scales == nullptr &&
           (plan.within_warp() || plan.lanes >= kWarpSize);
  }
  if (plan.kernel != Kernel::kTiled) {
    const bool in_fixed_order = gives_log_probs && problem.computes_loss();
    const int most = resident_threads(
        plan.kernel == Kernel::kStaged || in_fixed_order, size_of(problem.logits.dtype),
        may_cap(plan.profile) || may_keep_stats(plan.profile) || problem.is_divergence());
    return contiguous && plan.threads <= most && (plan.within_warp() || plan.lanes == plan.threads);
  }
  // A tile's gradient is rounded before it is stored, so adding it would round twice.
  if (problem.accumulate || plan.cluster > 1 || !is_power_of_two(plan.tile_rows)) return false;
  return every_array(problem, [&](int64_t across, int64_t down) {
    return plan.columns ? down == 1 : across == 1 && down == problem.classes;
  });
}

TeamShape shape_of_team(const Plan& plan) {
  TeamShape team;
  team.per_block = plan.threads / plan.lanes;
  team.index_shift = plan.columns ? 0 : log2_of(plan.lanes);
  team.lane_shift = plan.columns ? log2_of(team.per_block) : 0;
  team.warp_mask = ((plan.lanes - 1) << team.lane_shift) & (kWarpSize - 1);
  team.member_bits = __builtin_popcount(static_cast<unsigned>(team.warp_mask));
  team.warps = plan.lanes >> team.member_bits;
  team.cluster_bits = log2_of(plan.cluster);
  return team;
}

template <class Acc>
int64_t record_bytes(Profile profile, const Problem& problem) {
  if (profile == Profile::kAnyDivergence) {
    return sizeof(typename DivergenceFormula<Profile::kAnyDivergence, Acc>::RowRecord);
  }
  if (is_divergence(profile)) {
    using WithStats =
        DivergenceFormula<Profile::kReverseKl, Acc, false, DivergenceOptionSet::kStats>;
    return options_of_divergence(problem) == DivergenceOptionSet::kNone
               ? sizeof(typename DivergenceFormula<Profile::kReverseKl, Acc>::RowRecord)
               : sizeof(typename WithStats::RowRecord);
  }
  return may_keep_stats(profile) ? sizeof(Record<CrossEntropy<Profile::kGeneral>, Acc>)
                                 : sizeof(Record<CrossEntropy<Profile::kDense>, Acc>);
}

int64_t exchange_bytes(const Plan& plan, const Problem& problem) {
  const int64_t records = int64_t{plan.team.warps} * plan.cluster;
  const int64_t record = problem.logits.dtype == DType::kFloat64
                             ? record_bytes<double>(plan.profile, problem)
                             : record_bytes<float>(plan.profile, problem);
  const auto mbarrier = static_cast<int64_t>(sizeof(uint64_t));
  return records > 1 ? 2 * (mbarrier + records * plan.team.per_block * record) : 0;
}

// Places an array's part of shared memory at `end`, and returns the new end. Runs are copied in
// whole packs, so each must be as misaligned there as it is in global memory.
int64_t place_stage(Stage& stage, int64_t end, const Operand& array, const Plan& plan,
                    const Problem& problem) {
  const int64_t size = size_of(array.dtype);
  const int64_t pack = kPackBytes;
  int64_t runs = 1;
  int64_t pitch = int64_t{plan.tile_rows} * problem.classes * size;
  if (plan.kernel == Kernel::kStaged) {
    runs = plan.team.per_block;
    pitch = round_up<int64_t>(plan.staged * size, plan.alignment) + plan.alignment;
  } else if (plan.columns) {
    runs = problem.classes;
    // This pitch gives every class's run the same misalignment as its source.
    const int64_t drift = array.class_stride * size % pack;
    pitch = round_up(plan.tile_rows * size, pack) + (drift == 0 ? pack : 2 * pack + drift);
  }
  const int64_t start = round_up(end, kLineBytes);
  stage = {static_cast<int>(start), static_cast<int>(pitch / size)};
  return start + runs * pitch + (plan.kernel == Kernel::kTiled ? 2 * pack : 0);
}

void divide_rows(Plan& plan, const Problem& problem) {
  if (plan.kernel != Kernel::kTiled) {
    plan.tile_rows = plan.team.per_block;
    plan.steps = ceil_div<int64_t>(problem.rows, plan.tile_rows);
    return;
  }
  const int64_t line = problem.layout.axes[0].size;
  plan.tiles_per_line = ceil_div<int64_t>(line, plan.tile_rows);
  plan.steps = problem.rows / line * plan.tiles_per_line;
  const int packs = ceil_div(plan.tile_rows * size_of(problem.logits.dtype), kPackBytes);
  plan.run_lane_bits = log2_of(plan.columns ? std::min(packs, plan.threads) : plan.threads);
}

void divide_classes(Plan& plan, const Problem& problem) {
  // A warp's accesses then cover whole cache lines. The loose elements before the first aligned
  // address are at most one for each lane.
  const int64_t size = size_of(problem.logits.dtype);
  plan.alignment = static_cast<int>(std::clamp<int64_t>(plan.lanes * size, kPackBytes, kLineBytes));
  plan.slice =
      round_up(ceil_div(problem.classes, plan.cluster), static_cast<int>(plan.alignment / size));
  const int held = plan.holds_pack ? plan.lanes * kPackBytes / static_cast<int>(size) : 0;
  plan.staged = std::max(plan.slice - held, 0);
}

// A block of kRegisterLoss does not loop, and needs a partial sum's room to store its guess.
bool lay_out_register_loss(Plan& plan, const Problem& problem) {
  const int needed = ceil_div(std::min(plan.slice, problem.classes), plan.lanes);
  plan.per_thread = plan.within_warp() ? kPerThreadWithinWarp : kPerThreadAcrossWarps;
  if (needed <= kFewPerThread) plan.per_thread = kFewPerThread;
  const bool may_pack = !plan.within_warp() && plan.profile != Profile::kFull;
  if (needed > plan.per_thread && may_pack && has_whole_packs(problem)) {
    plan.per_thread = elements_in_pack_fragment(problem);
  }
  return needed <= plan.per_thread && plan.threads <= kMaxRegisterThreads && problem.rows > 0 &&
         problem.classes > 0 && plan.steps * plan.cluster <= room_for_partials(problem.rows);
}

bool lay_out_register_softmax(Plan& plan, const Problem& problem) {
  const int unit = softmax_unit(problem);
  const int needed = ceil_div(problem.classes, plan.lanes * unit);
  plan.in_packs = has_whole_packs(problem);
  plan.per_thread =
      unit * (plan.within_warp() && needed <= 2 ? std::max(needed, 1) : kSoftmaxUnits);
  return needed <= kSoftmaxUnits && plan.threads <= kMaxRegisterThreads && problem.rows > 0;
}

bool has_plain_points(const Problem& problem) {
  const Offsets& strides = problem.layout.axes[0].strides;
  const bool writes_loss = problem.computes_loss() && !problem.sums_loss();
  const DType dtype = problem.logits.dtype;
  // A pass without an output has a stride of 0 for it. It must still take the kernel of a pass with
  // one, to give the same bits.
  const bool contiguous =
      problem.layout.rank == 1 && strides.logits == 1 && strides.target == 1 && strides.output <= 1;
  return contiguous && problem.target.dtype == dtype &&
         (!writes_loss || problem.loss.dtype == dtype) &&
         problem.pointwise.weight.data == nullptr && problem.pointwise.third.data == nullptr;
}

}  // namespace

int64_t bytes_per_class(const Problem& problem) {
  return size_of(problem.logits.dtype) +
         (problem.has_dense_target() ? size_of(problem.target.dtype) : 0);
}

bool has_whole_packs(const Problem& problem) {
  const Offsets& strides = problem.layout.axes[0].strides;
  const auto is_aligned = [&](const Operand& array, int64_t stride) {
    const auto address = static_cast<int64_t>(reinterpret_cast<uintptr_t>(array.data));
    return (address | (stride | problem.classes) * size_of(problem.logits.dtype)) % kPackBytes == 0;
  };
  return is_aligned(problem.logits, strides.logits) && is_aligned(problem.output, strides.output) &&
         (!problem.has_dense_target() || is_aligned(problem.target, strides.target));
}

int softmax_unit(const Problem& problem) {
  return has_whole_packs(problem) ? kPackBytes / size_of(problem.logits.dtype) : kFewPerThread;
}

int elements_in_pack_fragment(const Problem& problem) {
  return kPacksPerThread * kPackBytes / size_of(problem.logits.dtype);
}

int footprint(const Plan& plan) {
  return plan.shared_bytes + kStaticSharedBytes + kDriverSharedBytes;
}

bool lay_out(Plan& plan, const Problem& problem, const Device& device) {
  plan.profile = compiled_profile(plan, problem);
  const bool launchable = is_power_of_two(plan.threads) && is_power_of_two(plan.lanes) &&
                          is_power_of_two(plan.cluster) && plan.lanes <= plan.threads &&
                          plan.threads >= kWarpSize && plan.threads <= kMaxThreads &&
                          plan.cluster <= device.largest_cluster;
  if (!launchable || !suits(plan, problem)) return false;

  plan.team = shape_of_team(plan);
  divide_rows(plan, problem);
  divide_classes(plan, problem);
  if (plan.kernel == Kernel::kRegisterLoss && !lay_out_register_loss(plan, problem)) return false;
  if (plan.kernel == Kernel::kRegisterSoftmax) return lay_out_register_softmax(plan, problem);
  int64_t bytes = exchange_bytes(plan, problem);
  if (plan.kernel == Kernel::kStaged || plan.kernel == Kernel::kTiled) {
    bytes = place_stage(plan.logits, bytes, problem.logits, plan, problem);
    if (problem.has_dense_target()) {
      bytes = place_stage(plan.target, bytes, problem.target, plan, problem);
    }
  }
  plan.shared_bytes = static_cast<int>(bytes);
  return bytes + kStaticSharedBytes <= device.shared_bytes_per_block;
}

Plan lay_out_points(const Problem& problem) {
  const bool plain = has_plain_points(problem);
  Plan plan;
  plan.kernel = plain ? Kernel::kPlainPoints : Kernel::kPoints;
  plan.threads = kPointThreads;
  plan.team = shape_of_team(plan);
  const int64_t line = problem.layout.axes[0].size;
  plan.tiles_per_line = ceil_div<int64_t>(line * size_of(problem.logits.dtype), kPackBytes);
  plan.steps = ceil_div(problem.rows / line * plan.tiles_per_line,
                        int64_t{kPointThreads} * packs_in_flight(plain));
  return plan;
}

std::string to_string(const Plan& plan) {
  static constexpr const char* kProfiles[] = {"softmax",
                                              "softmax_backward",
                                              "forward_kl",
                                              "reverse_kl",
                                              "mixture",
                                              "any_divergence",
                                              "label",
                                              "scaled",
                                              "capped",
                                              "stats",
                                              "log_probs",
                                              "capped_log_probs",
                                              "only_smoothed",
                                              "smoothed",
                                              "smoothed_weighted",
                                              "dense",
                                              "full",
                                              "general"};
  std::ostringstream text;
  text << "kernel=" << kKernelNames[static_cast<int>(plan.kernel)]
       << " profile=" << kProfiles[static_cast<int>(plan.profile)] << " threads=" << plan.threads
       << " lanes=" << plan.lanes << " cluster=" << plan.cluster << " columns=" << plan.columns
       << " holds_pack=" << plan.holds_pack << " per_thread=" << plan.per_thread
       << " tile_rows=" << plan.tile_rows << " clusters=" << plan.clusters
       << " shared_bytes=" << plan.shared_bytes;
  return text.str();
}

}  // namespace xent::cuda
