// The Hopper GEMM's plan, its scheduler and its mathematics, none of which needs a GPU.
#include "cpu/gemm.h"

#include <algorithm>
#include <set>
#include <utility>
#include <vector>

#include "core/gemm/fragment.h"
#include "core/gemm/tail_product.h"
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

void test_product_plan() {
  expect(cuda::make_product_plan(11022, 64, 2, 132).splits == 1, "many tiles are not split");
  expect(cuda::make_product_plan(4, 1002, 3, 132).splits == 16, "a few tiles fill the GPU");
  cuda::Overrides one_cluster;
  one_cluster.max_clusters = 1;
  for (const int steps : {3, 6, 393, 1002}) {
    for (const int tiles : {1, 7, 66, 67, 700}) {
      const auto plan = cuda::make_product_plan(tiles, steps, 3, 132);
      const int all_but_one = (plan.splits - 1) * plan.steps_in_split;
      expect(all_but_one < steps && steps <= all_but_one + plan.steps_in_split, "no empty split");
      expect(plan.steps_in_split % 3 == 0, "a split has whole class tiles");
      expect(cuda::make_product_plan(tiles, steps, 3, 132, one_cluster).splits == plan.splits,
             "the order of the sums does not depend on the clusters");
    }
  }
}

template <class Format>
void test_fp8_rounds_to_the_nearest(uint8_t largest) {
  for (uint8_t code = 0; code < largest; ++code) {
    const float low = Format::widen(code);
    const float high = Format::widen(code + 1);
    const float middle = (low + high) / 2;
    expect(low < high && Format::round(-low) == (code | 0x80), "an FP8 value stays");
    expect(Format::round(std::nextafter(middle, low)) == code, "FP8 rounds down");
    expect(Format::round(std::nextafter(middle, high)) == code + 1, "FP8 rounds up");
    expect(Format::round(middle) == code + code % 2, "FP8 rounds a tie to even");
  }
  expect(Format::round(INFINITY) == largest, "FP8 saturates");
}

void test_tail_bytes() {
  for (uint32_t code = 0; code <= 0x78; ++code) {
    const float value = E5M2::widen(code);
    expect(widen_e5m2(code << 16, 2) == value, "an e5m2 is half a float16");
    expect(e5m2_below(value) == code && e5m2_below(value * 1.1F) == code, "the e5m2 below");
    for (const int binades : {0, 1, 7, 30, 200}) {
      const uint32_t biases = gemm::bias_for(static_cast<float>(binades)) * 0x01010101U;
      const float wanted = std::ldexp(value, -binades);
      const float lowered = widen_e5m2(gemm::lower_bytes(code << 8 | 0x78, biases), 1);
      expect(wanted >= 0x1p-14F ? lowered == wanted : lowered < 0x1p-14F, "a lowered byte");
    }
  }
  for (int32_t index = 0; index < 400; ++index) {
    expect(gemm::class_at(gemm::place_of_class(index)) == index, "a class's place");
  }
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
          taken.emplace(scheduler[index].first_row, scheduler[index].column_tile);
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
  test::test_product_plan();
  test::test_fp8_rounds_to_the_nearest<E4M3>(0x7e);
  test::test_fp8_rounds_to_the_nearest<E5M2>(0x7b);
  test::test_tail_bytes();
  test::test_scheduler_takes_each_tile_once();
  test::test_fragments_hold_each_class_once();
  for (const float lead : {0.0F, 20.0F, 100.0F, 10000.0F}) test::test_row(lead);
  return test::exit_code();
}
