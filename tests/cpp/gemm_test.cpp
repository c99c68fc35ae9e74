// The Hopper GEMM's plan, its scheduler and its mathematics, none of which needs a GPU.
#include "cpu/gemm.h"

#include <algorithm>
#include <set>
#include <utility>
#include <vector>

#include "core/gemm/fragment.h"
#include "core/slice.h"
#include "cuda/gemm/plan.h"
#include "cuda/gemm/scheduler.h"
#include "harness.h"

namespace xent::test {
namespace {

gemm::GemmProblem gemm_problem(int64_t rows, int32_t hidden, int32_t classes) {
  gemm::GemmProblem problem;
  problem.loss = shaped(rows, classes, 1, DType::kBFloat16, Pass::kLoss);
  static float unused_record = 0;  // a plan asks only whether there are any
  problem.loss.extras.slice_records = &unused_record;
  problem.hidden = hidden;
  return problem;
}

void test_plan() {
  auto problem = gemm_problem(8192, 4096, 128256);
  const auto printed = [&](int multiprocessors) {
    return cuda::to_string(cuda::make_gemm_plan(problem, multiprocessors));
  };
  expect(printed(132) == "gemm tile=128x192 stages=4 cluster=2 clusters=66 group=8 epilogue=plain",
         "a language model's plan");
  expect(cuda::make_gemm_plan(problem, 114).clusters == 57, "the grid follows the device");
  problem.hidden = 16384;
  expect(cuda::make_gemm_plan(problem, 132).group == 2, "a group's input stays in L2");
  expect(cuda::make_gemm_plan(gemm_problem(8, 64, 400), 132).clusters == 3, "no idle cluster");

  const auto has_epilogue = [&](const std::string& name) {
    expect(printed(132).substr(printed(132).find("epilogue=") + 9) == name, "the epilogue " + name);
  };
  problem.loss.extras.set_transform(1, 30);
  has_epilogue("capped");
  problem.loss.extras.keeps_stats = true;
  has_epilogue("full");
  problem.loss.extras.set_transform(1, 0);
  problem.source = gemm::Source::kExact;
  has_epilogue("stats gradient");
}

void test_scheduler_takes_each_tile_once() {
  const std::vector<int32_t> listed = {31, 0, 7, 12, 3, 9, 30, 1, 2, 20};
  for (const int32_t* list : {listed.data(), static_cast<const int32_t*>(nullptr)}) {
    for (const int row_tiles : {0, 1, 3, 10}) {
      for (const int group : {1, 3, 8}) {
        const cuda::TileScheduler scheduler{row_tiles, 5, group, list};
        std::multiset<std::pair<int, int>> taken;
        std::multiset<std::pair<int, int>> wanted;
        for (int index = 0; index < scheduler.tiles(); ++index) {
          taken.emplace(scheduler[index].first_row, scheduler[index].class_tile);
        }
        for (int index = 0; index < 5 * row_tiles; ++index) {
          wanted.emplace(256 * (list != nullptr ? list[index / 5] : index / 5), index % 5);
        }
        expect(taken == wanted, "the tiles of " + std::to_string(row_tiles) + " row tiles");
      }
    }
  }
}

void test_fragments_hold_each_class_once() {
  for (int32_t index = -1; index < 600; ++index) {
    int holders = 0;
    int below = 0;
    for (int fragment = 0; fragment < gemm::kFragmentsPerRow; ++fragment) {
      const gemm::FragmentClasses classes(1, fragment);
      const int position = classes.position_of(index);
      holders += position >= 0 && classes[position] == index ? 1 : 2 * (position >= 0);
      below += classes.count_below(index);
    }
    expect(holders == (index >= 192 && index < 384 ? 1 : 0), "the fragment of a class");
    expect(below == std::clamp(index - 192, 0, 192), "the classes below an end");
  }
}

// One row whose logits are `lead` for class 200, and sin(class) for the others. Its label is 5.
void test_row(float lead) {
  constexpr int32_t kClasses = 203;
  constexpr int32_t kPitch = 208;
  constexpr size_t kHidden = 8;
  std::vector<BFloat16> input(kHidden);
  std::vector<BFloat16> weight(kClasses * kHidden);
  input[0] = round_to_bfloat16(1);
  for (size_t index = 0; index < kClasses; ++index) {
    weight[index * kHidden] =
        round_to_bfloat16(index == 200 ? lead : std::sin(static_cast<float>(index)));
  }
  int64_t label = 5;
  float shift = NAN;
  float scale = NAN;
  std::vector<BFloat16> tile(kPitch, round_to_bfloat16(NAN));
  std::vector<float> record(kSliceRecordValues);
  std::vector<float> scratch(static_cast<size_t>(
      gemm::scratch_floats(1, kClasses, gemm::partial_values(false, false, false))));

  auto problem = gemm_problem(1, kHidden, kClasses);
  problem.loss.reduction = Reduction::kSum;
  problem.loss.target.data = &label;
  problem.loss.extras.slice_records = record.data();
  problem.input = input.data();
  problem.linear_weight = weight.data();
  problem.tile = tile.data();
  problem.pitch = kPitch;
  problem.shifts = &shift;
  problem.scratch = scratch.data();
  cpu::run_gemm(problem);
  problem.loss.pass = Pass::kGradient;
  problem.loss.extras.rows.row_scales = &scale;
  cpu::run_gemm(problem);

  const auto logit = [&](size_t index) { return double{widen(weight[index * kHidden])}; };
  const std::string name = " with a lead of " + std::to_string(lead);
  expect(shift == logit(lead > 33 ? 200 : 5), "the shift" + name);
  double sum = 0;
  for (size_t index = 0; index < kClasses; ++index) sum += std::exp(logit(index) - logit(200));
  for (size_t index = 0; index < kPitch; ++index) {
    const double probability = index < kClasses ? std::exp(logit(index) - logit(200)) / sum : 0;
    const double exact = probability - (index == 5 ? 1 : 0);
    const double allowed = (index == 5 ? 1e-6 : 0x1p-7) * std::abs(exact) + 1e-36;
    expect(std::abs(scale * widen(tile[index]) - exact) <= allowed, "the gradient" + name);
  }
}

}  // namespace
}  // namespace xent::test

int main() {
  using namespace xent;
  test::test_plan();
  test::test_scheduler_takes_each_tile_once();
  test::test_fragments_hold_each_class_once();
  for (const float lead : {0.0F, 20.0F, 100.0F, 10000.0F}) test::test_row(lead);
  return test::exit_code();
}
