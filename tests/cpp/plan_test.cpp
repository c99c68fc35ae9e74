// The GPU planner, which needs no GPU.
#include "cuda/host/planner.h"

#include <algorithm>
#include <string>

#include "harness.h"

namespace xent::test {
namespace {

using cuda::Device;
using cuda::Kernel;
using cuda::Plan;

constexpr Device kH100{132, 228 << 10, 227 << 10, 16, true, 50 << 20};
constexpr Device kA100{108, 164 << 10, 163 << 10, 1, false};
constexpr Device kT4{40, 64 << 10, 64 << 10, 1, false};
constexpr Device kRtx4090{128, 100 << 10, 99 << 10, 1, false};
constexpr Device kRtx5090{170, 100 << 10, 99 << 10, 8, true, 96 << 20};
// These two have cluster sizes that a driver might give, and that are less than the portable one.
constexpr Device kSmallBlackwell{20, 100 << 10, 99 << 10, 4, true, 24 << 20};
constexpr Device kH100Slice{16, 228 << 10, 227 << 10, 7, true, 5 << 20};

Plan plan_for(const Device& device, int64_t outer, int32_t classes, int64_t inner = 1,
              Pass pass = Pass::kLossAndGuess) {
  return cuda::make_plan(shaped(outer, classes, inner, DType::kBFloat16, pass), device);
}

void test_choices() {
  const Plan vocabulary = plan_for(kH100, 8192, 128256);
  expect(vocabulary.kernel == Kernel::kStaged && vocabulary.cluster > 1, "long rows use a cluster");
  expect(plan_for(kA100, 8192, 128256).kernel == Kernel::kStreamed, "or else are read again");
  expect(plan_for(kA100, 8192, 32000).kernel == Kernel::kStaged, "what fits a block is staged");
  expect(plan_for(kH100, 8192, 1 << 22).kernel == Kernel::kStreamed, "nothing holds a huge row");
  expect(plan_for(kH100, 8192, 128256, 1, Pass::kLoss).kernel == Kernel::kStreamed,
         "the loss alone holds nothing");
  expect(plan_for(kH100, 131072, 1000).lanes <= cuda::kWarpSize, "short rows stay within a warp");
  expect(plan_for(kH100, 1 << 20, 300).kernel == Kernel::kTiled, "loose ends call for tiles");
  expect(plan_for(kH100, 1 << 20, 16).kernel == Kernel::kStreamed,
         "which whole sectors don't suit");
  expect(plan_for(kH100, 1 << 20, 257).kernel == Kernel::kStaged, "nor a round of banks");
  expect(plan_for(kH100, 256, 1 << 19).kernel == Kernel::kStaged, "a block may fill shared memory");
  expect(plan_for(kH100, 16, 150, 65536).columns, "an inner class axis is walked by columns");
  const Plan narrow = plan_for(kH100, 65536, 128, 4);
  expect(narrow.columns && narrow.team.per_block == 4, "a block takes all of a few columns");
  expect(plan_for(kH100, 1 << 20, 10, 3).kernel == Kernel::kStrided, "short lines make no tiles");
}

void test_small_problems() {
  const Plan tiny = plan_for(kH100, 100, 10);
  expect(tiny.kernel == Kernel::kRegisterLoss && tiny.clusters == 1,
         "a tiny problem takes one block");
  const Plan few = plan_for(kH100, 16, 151936);
  expect(few.kernel == Kernel::kRegisterLoss && few.cluster == cuda::kMaxCluster,
         "few rows are split");
  expect(plan_for(kH100, 16, 128256).threads == few.threads, "over blocks that fit in one wave");
  expect(few.reduces_in_kernel && few.pass == Pass::kLossAndGuess, "and guess within one launch");
  expect(plan_for(kH100, 16, 151937).pass == Pass::kLoss,
         "what does not fit registers makes no guess");
  expect(plan_for(kA100, 16, 151936).pass == Pass::kLoss, "as without clusters");
}

void test_profiles() {
  const auto profile = [](int32_t classes, double softcap, int32_t all_classes = 0) {
    Problem problem = shaped(8192, classes, 1, DType::kBFloat16, Pass::kGradient);
    problem.extras.set_transform(0.5, softcap);
    problem.all_classes = std::max(classes, all_classes);
    const Plan plan = cuda::make_plan(problem, kH100);
    expect(all_classes == 0 || plan.kernel == Kernel::kStreamed, "a slice is never staged");
    return plan.profile;
  };
  expect(profile(128256, 0) == Profile::kScaled, "a vocabulary pays only for its options");
  expect(profile(128256, 30) == Profile::kCapped, "a cap among them");
  expect(profile(128256, 100) == Profile::kFull, "a large cap needs the series");
  expect(profile(1000, 0) == Profile::kSmoothed, "short rows take a wider profile");
  expect(profile(8192, 0, 128256) == Profile::kScaled, "a slice does not");
}

Plan softmax_plan(Function function, int64_t rows, int32_t classes,
                  DType dtype = DType::kBFloat16) {
  const Pass pass = function == Function::kLogsumexp ? Pass::kLoss : Pass::kGradient;
  Problem problem = shaped(rows, classes, 1, dtype, pass);
  problem.function = function;
  problem.target = problem.has_dense_target() ? problem.logits : Operand{};
  problem.layout.axes[0].strides.target = classes;
  return cuda::make_plan(problem, kH100);
}

void test_softmax() {
  const auto plan = [](Function function) { return softmax_plan(function, 8192, 128256); };
  const Plan forward = plan(Function::kSoftmax);
  expect(forward.kernel == Kernel::kStaged && forward.profile == Profile::kSoftmax &&
             forward.shared_bytes == plan_for(kH100, 8192, 128256).shared_bytes,
         "softmax stages one array, as a loss with labels does");
  expect(plan(Function::kSoftmaxBackward).target.offset > 0, "its backward, two");
  expect(plan(Function::kLogsumexp).kernel == Kernel::kStreamed, "logsumexp, none");

  const auto in_registers = [](Function function, int64_t rows, int32_t classes) {
    return softmax_plan(function, rows, classes).kernel == Kernel::kRegisterSoftmax;
  };
  expect(in_registers(Function::kSoftmax, 512, 257), "a small softmax stays in registers");
  expect(in_registers(Function::kSoftmax, 1 << 20, 256), "as do rows that fill them");
  expect(!in_registers(Function::kSoftmax, 1 << 20, 264), "but not many that are half padding");
  expect(in_registers(Function::kSoftmaxBackward, 1 << 20, 264), "which backward has time for");
  expect(!in_registers(Function::kLogsumexp, 512, 512), "logsumexp has no such kernel");
  expect(!in_registers(Function::kSoftmax, int64_t{1} << 31, 8), "whose rows have 32-bit numbers");
}

void test_register_softmax_takes_everything(Function function, DType dtype) {
  for (const int64_t rows : {1, 100, 5000, 1 << 24}) {
    for (int32_t classes = 1; classes < 20000; classes += 1 + classes / 200) {
      const Plan plan = softmax_plan(function, rows, classes, dtype);
      if (plan.kernel != Kernel::kRegisterSoftmax) continue;
      expect(plan.per_thread * plan.lanes >= classes &&
                 int64_t{plan.clusters} * plan.tile_rows >= rows &&
                 plan.threads <= cuda::kMaxRegisterThreads &&
                 plan.in_packs == (classes * size_of(dtype) % cuda::kPackBytes == 0),
             to_string(plan));
    }
  }
}

Plan log_probs_plan(const Device& device, int64_t rows, int32_t classes, Pass pass) {
  Problem problem = shaped(rows, classes, 1, DType::kBFloat16, pass);
  problem.reduction = Reduction::kNone;
  problem.extras.gives_log_probs = true;
  problem.extras.slice_records = &problem;  // the planner only asks whether there are any
  return cuda::make_plan(problem, device);
}

void test_log_probs() {
  for (int32_t classes = 1; classes < 1 << 22; classes += 1 + classes / 7) {
    const Plan usual = log_probs_plan(kH100, 8192, classes, Pass::kLoss);
    for (const int64_t rows : {1, 3, 100, 100000}) {
      for (const Device& device : {kH100, kT4}) {
        const Plan plan = log_probs_plan(device, rows, classes, Pass::kLoss);
        expect(plan.kernel == Kernel::kStreamed && plan.cluster == 1 && plan.lanes == usual.lanes &&
                   plan.alignment == usual.alignment,
               "the order of the sums follows from the classes alone: " + to_string(plan));
      }
    }
  }
  expect(log_probs_plan(kH100, 8192, 128256, Pass::kGradient).kernel == Kernel::kStaged,
         "backward keeps many loads in flight");
}

void test_divergences() {
  const auto plan = [](const Device& device, int32_t classes, double beta, Pass pass) {
    Problem problem = shaped(4096, classes, 1, DType::kBFloat16, pass);
    problem.function = Function::kDivergence;
    problem.divergence.beta = beta;
    problem.target = problem.logits;
    problem.layout.axes[0].strides.target = classes;
    return cuda::make_plan(problem, device);
  };
  Device with_portable_clusters = kH100;
  with_portable_clusters.largest_cluster = cuda::kMaxCluster;
  const Plan usual = plan(kH100, 262144, 1, Pass::kLossAndGuess);
  expect(usual.kernel == Kernel::kStaged && usual.cluster == 16 &&
             usual.profile == Profile::kReverseKl,
         "two long rows take the largest cluster");
  expect(plan(with_portable_clusters, 262144, 0, Pass::kLossAndGuess).cluster == 8,
         "where the device has it");
  const Plan held = plan(kH100, 151936, 0, Pass::kLossAndGuess);
  expect(held.holds_pack && held.cluster == 8, "unless a pack in registers makes them fit");
  expect(!plan(kH100, 151937, 0, Pass::kLossAndGuess).holds_pack, "which must be whole");
  expect(plan(kA100, 151936, 0, Pass::kLossAndGuess).kernel == Kernel::kStreamed,
         "or are read again");
  expect(to_string(plan(kH100, 262144, 1, Pass::kLoss)) == to_string(usual),
         "the loss alone has the same plan");
  expect(plan(kH100, 100, 0.5, Pass::kLoss).profile == Profile::kAnyDivergence,
         "short rows share one kernel");
}

void test_divergences_with_options() {
  const auto plan = [](DType student, DType teacher, auto change) {
    Problem problem = shaped(4096, 151936, 1, student, Pass::kLossAndGuess);
    problem.function = Function::kDivergence;
    problem.target = problem.logits;
    problem.target.dtype = teacher;
    problem.layout.axes[0].strides.target = problem.classes;
    change(problem.extras);
    return cuda::make_plan(problem, kH100);
  };
  const auto is_tuned = [](const Plan& own) {
    return own.kernel == Kernel::kStaged && own.profile == Profile::kForwardKl;
  };
  const auto with_stats = [](Extras& extras) { extras.keeps_stats = true; };
  constexpr DType kBFloat16 = DType::kBFloat16;
  for (const DType student : {DType::kFloat16, kBFloat16, DType::kFloat32}) {
    for (const DType teacher : {DType::kFloat16, kBFloat16, DType::kFloat32}) {
      expect(is_tuned(plan(student, teacher, with_stats)), "any pair of dtypes, with the stats");
    }
  }
  expect(plan(kBFloat16, kBFloat16, with_stats).cluster == 8, "which need no larger cluster");
  expect(is_tuned(plan(kBFloat16, kBFloat16, [](Extras& extras) { extras.set_transform(2, 30); })),
         "a cap");
  const auto with_gradient = [](Extras& extras) {
    extras.keeps_stats = true;
    extras.rows.entropy_upstream = &extras;
  };
  expect(plan(kBFloat16, kBFloat16, with_gradient).profile == Profile::kAnyDivergence,
         "but not a gradient through the stats");
  expect(plan(kBFloat16, DType::kFloat16, with_gradient).kernel == Kernel::kStrided,
         "which has no contiguous kernel for an odd teacher");
}

void test_small_clusters() {
  expect(plan_for(kH100Slice, 8192, 262144).cluster == 4, "a slice of a GPU takes what it allows");
  expect(plan_for(kSmallBlackwell, 1, 151936).cluster == 4, "on few rows too");
  expect(plan_for(kSmallBlackwell, 8192, 262144).kernel == Kernel::kStreamed,
         "and reads again what they cannot hold");
}

void test_prefetching() {
  const auto ahead = [](const Device& device, int64_t rows, Pass pass = Pass::kLossAndGuess) {
    return plan_for(device, rows, 32768, 1, pass).rows_ahead;
  };
  expect(ahead(kH100, 8192) == 80, "a tenth of L2 is prefetched");
  expect(ahead(kH100Slice, 8192) == 8, "which is less on a slice of a GPU");
  expect(ahead(kH100, kMaxPartials) == 80, "as long as each cluster takes one row");
  expect(ahead(kH100, kMaxPartials + 1) == 0, "but not where clusters loop");
  expect(ahead(kH100, 8192, Pass::kGradientUnlessGuessed) == 0, "nor in a few waves");
  expect(ahead(kA100, 8192) == 0, "nor without the instruction");
  expect(plan_for(kH100, 1 << 18, 520).rows_ahead == 0, "nor on short rows");
  Problem weighted = shaped(8192, 32768, 1, DType::kBFloat16, Pass::kLossAndGuess);
  weighted.weight = &weighted;  // the planner never reads it
  expect(cuda::make_plan(weighted, kH100).rows_ahead > 0, "the label's weight alone costs nothing");
  weighted.smoothing = 0.1;
  expect(cuda::make_plan(weighted, kH100).rows_ahead == 0, "but all the weights do");
}

void test_a_forced_device() {
  const Problem problem = shaped(8192, 128256, 1, DType::kBFloat16, Pass::kLossAndGuess);
  const auto forced = [&](const Device& real, const Device& other) {
    cuda::Overrides overrides;
    overrides.device = other;
    return to_string(cuda::make_plan(problem, real, overrides));
  };
  for (const Device& device : {kT4, kA100, kSmallBlackwell, kH100Slice}) {
    const std::string own = to_string(cuda::make_plan(problem, device));
    expect(forced(kH100, device) == own, "an H100 can take a lesser GPU's plan");
    expect(forced(device, kH100) == own, "but that never gets an H100's");
  }
}

void test_points() {
  for (const int64_t elements : {0L, 1L, 4097L, 1L << 33}) {
    Problem problem = shaped(elements, 1, 1, DType::kBFloat16, Pass::kLossAndGuess);
    problem.function = Function::kBinary;
    problem.target = problem.logits;
    const Plan plan = cuda::make_plan(problem, kH100);
    const bool plain = plan.kernel == Kernel::kPlainPoints;
    expect(plain == (elements > 1), "a line of like arrays is plain");
    expect(plan.steps * plan.threads * cuda::packs_in_flight(plain) * 8 >= elements,
           "every element is taken");
    expect(plan.clusters <= room_for_partials(elements), "every block has a partial sum");
    problem.target.dtype = DType::kUInt8;
    expect(cuda::make_plan(problem, kH100).kernel == Kernel::kPoints, "another type is not plain");
  }
}

void test_is_launchable(const Problem& problem, const Device& device) {
  const Plan plan = cuda::make_plan(problem, device);
  const std::string name = std::to_string(problem.rows) + " rows of " +
                           std::to_string(problem.classes) + ", " + to_string(plan) + ": ";
  expect(plan.threads % cuda::kWarpSize == 0 && plan.threads <= cuda::kMaxThreads,
         name + "threads");
  expect(plan.shared_bytes + cuda::kStaticSharedBytes <= device.shared_bytes_per_block,
         name + "shared memory");
  expect(plan.cluster <= device.largest_cluster, name + "clusters");
  expect(plan.steps * plan.tile_rows >= problem.rows, name + "every row is taken");
  expect(int64_t{plan.slice} * plan.cluster >= problem.classes, name + "every class is taken");
  const int64_t partials = room_for_partials(problem.rows);
  expect(plan.clusters <= partials && plan.counting_blocks <= partials, name + "partial sums");
  if (plan.kernel == Kernel::kRegisterLoss) {
    expect(plan.clusters == plan.steps && plan.steps * plan.cluster <= partials, name + "grid");
    expect(int64_t{plan.per_thread} * plan.lanes * plan.cluster >= problem.classes,
           name + "registers");
  }
  if (problem.pass == Pass::kLoss) return;
  Problem backward = problem;
  if (plan.pass == Pass::kLoss) {
    backward.pass = Pass::kGradientUnlessGuessed;
    expect(cuda::make_plan(backward, device).pass == Pass::kGradient, name + "no guess is trusted");
    return;
  }

  // A gradient's bits follow from the team that sums its row.
  for (const Pass pass : {Pass::kGradient, Pass::kGradientUnlessGuessed}) {
    backward.pass = pass;
    expect(to_string(cuda::make_plan(backward, device)) == to_string(plan), name + "backward");
  }
}

void test_every_size(const Device& device, DType dtype, Pass pass) {
  for (const int64_t rows : {0, 1, 3, 100, 5000, 1 << 24}) {
    for (int64_t classes = 0; classes <= kMaxClasses; classes += 1 + classes / 3) {
      for (const int64_t inner : {1, 3, 49, 4096}) {
        if (static_cast<double>(rows) * static_cast<double>(classes * inner) > 1e12) continue;
        Problem problem = shaped(rows, static_cast<int32_t>(classes), inner, dtype, pass);
        test_is_launchable(problem, device);
        if (inner > 1) continue;
        problem.function = Function::kDivergence;
        problem.target = problem.logits;
        problem.layout.axes[0].strides.target = classes;
        test_is_launchable(problem, device);
      }
    }
  }
}

}  // namespace
}  // namespace xent::test

int main() {
  using namespace xent;
  test::test_choices();
  test::test_small_problems();
  test::test_profiles();
  test::test_softmax();
  test::test_log_probs();
  test::test_divergences();
  test::test_divergences_with_options();
  test::test_points();
  test::test_small_clusters();
  test::test_prefetching();
  test::test_a_forced_device();
  for (const DType dtype : {DType::kFloat16, DType::kFloat32, DType::kFloat64}) {
    test::test_register_softmax_takes_everything(Function::kSoftmax, dtype);
    test::test_register_softmax_takes_everything(Function::kSoftmaxBackward, dtype);
  }
  for (const auto& device : {test::kH100, test::kA100, test::kT4, test::kRtx4090, test::kRtx5090,
                             test::kSmallBlackwell, test::kH100Slice}) {
    for (const DType dtype : {DType::kFloat16, DType::kFloat32, DType::kFloat64}) {
      test::test_every_size(device, dtype, Pass::kLoss);
      test::test_every_size(device, dtype, Pass::kLossAndGuess);
    }
  }
  return test::exit_code();
}
