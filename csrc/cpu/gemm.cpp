#include "cpu/gemm.h"

#include <algorithm>
#include <vector>

#include "core/gemm/exact_entries.h"
#include "core/gemm/logits.h"
#include "core/gemm/rows.h"
#include "cpu/one_thread.h"

namespace xent::cpu {
namespace {

using namespace gemm;

float product(const GemmProblem& problem, int64_t row, int64_t index) {
  return OneThread::dot(problem.input + row * problem.hidden,
                        problem.linear_weight + index * problem.hidden, problem.hidden);
}

float logit(const GemmProblem& problem, int64_t row, int32_t index) {
  if (index >= problem.loss.classes) return 0;
  return product(problem, row, index) + bias_of(problem.bias, index);
}

void store_value(const GemmProblem& problem, int64_t row, int32_t index, float value) {
  if (problem.has_tail()) {
    problem.tail.bytes_of(row)[place_of_class(index)] = E5M2::round(value);
  } else if (index < problem.pitch) {
    write(problem.tile, row * problem.pitch + index, value);
  }
}

template <Profile kProfile>
void multiply_tile(const GemmProblem& problem, int64_t row, int32_t class_tile) {
  const Label<float> label = label_of_row(problem.loss, row);
  const auto formula = formula_of_row<kProfile>(problem.loss, row);
  std::vector<Fragment<kProfile>> fragments;
  auto largest = lowest<float>();
  for (int index = 0; index < kFragmentsPerRow; ++index) {
    const FragmentClasses classes(class_tile, index);
    fragments.emplace_back(problem, formula, classes, label.index,
                           positions_left_out<kProfile>(problem, row, class_tile, classes),
                           [&](int i) { return logit(problem, row, classes[i]); });
    largest = std::max(largest, fragments.back().largest_logit());
  }

  const auto factor_for = [&](float max) {
    if (!problem.has_tail()) {
      const float shift = problem.tile != nullptr ? problem.shifts[row] : 0;
      return Math<float>::exp(max - shift, formula.rate());
    }
    const TailExponent of_tile(row, max, formula.rate());
    problem.tail.exponents_of(class_tile)[row] = label.kept() ? of_tile.exponent : -INFINITY;
    return of_tile.to_byte;
  };
  auto record = Fragment<kProfile>::RowRecord::empty();
  for (int index = 0; index < kFragmentsPerRow; ++index) {
    const FragmentClasses classes(class_tile, index);
    const auto store = [&](int first, const float (&values)[kBatchSize]) {
      for (int i = 0; i < kBatchSize; ++i) {
        store_value(problem, row, classes[first + i], label.kept() ? values[i] : 0);
      }
    };
    const Fragment<kProfile>& fragment = fragments[index];
    if (problem.source == Source::kExact) {
      fragment.differentiate(RowGradient(problem, row, label).summary, store);
      continue;
    }
    const auto sums = fragment.exponentiate(largest, factor_for, store);
    record.max = sums.max;
    record.add_sums(sums);
    if (problem.scratch != nullptr && fragment.holds_label()) {
      problem.label_logits()[row] = fragment.label_logit();
    }
  }
  if (problem.scratch != nullptr) store_partial_record(problem, row, class_tile, record);
}

void multiply(const GemmProblem& problem, int64_t row) {
  for (int32_t tile = 0; tile < problem.class_tiles(); ++tile) {
    switch (epilogue_profile(problem)) {
      case Profile::kScaled: multiply_tile<Profile::kScaled>(problem, row, tile); break;
      case Profile::kCapped: multiply_tile<Profile::kCapped>(problem, row, tile); break;
      case Profile::kStats: multiply_tile<Profile::kStats>(problem, row, tile); break;
      case Profile::kLogProbs: multiply_tile<Profile::kLogProbs>(problem, row, tile); break;
      case Profile::kCappedLogProbs:
        multiply_tile<Profile::kCappedLogProbs>(problem, row, tile);
        break;
      case Profile::kSmoothed: multiply_tile<Profile::kSmoothed>(problem, row, tile); break;
      default: multiply_tile<Profile::kFull>(problem, row, tile);
    }
  }
}

void store_logits(const GemmProblem& problem, int64_t row) {
  float* logits = problem.logits + row * problem.pitch;
  for (int32_t index = 0; index < problem.pitch; ++index)
    logits[index] = logit(problem, row, index);
  for (int32_t tile = 0; tile < problem.class_tiles(); ++tile) {
    const int count = problem.loss.classes - tile * kTileClasses;
    const auto logit_at = [&](int i) {
      return i < count ? logits[tile * kTileClasses + i] : -INFINITY;
    };
    store_segment<Profile::kFull, kTileClasses>(problem, row, tile, logit_at, count, OneThread{},
                                                true);
  }
}

void forward(const GemmProblem& problem, int64_t row) {
  if (problem.logits != nullptr) {
    store_logits(problem, row);
    return;
  }
  if (problem.shifts != nullptr) {
    const Label<float> label = label_of_row(problem.loss, row);
    problem.shifts[row] = 0;
    if (label.kept() && problem.loss.classes > 0) {
      const float of_class = product(problem, row, shifting_class(label));
      problem.shifts[row] = first_shift(problem, row, label, of_class);
    }
  }
  multiply(problem, row);
  if (merge_row(problem, row, OneThread{}) && problem.tile != nullptr) multiply(problem, row);
}

RowScale finish_kept_row(const GemmProblem& problem, int64_t row, const Label<float>& label) {
  const RowGradient gradient(problem, row, label);
  float excess = 0;
  for (int32_t index = 0; problem.rewrites_tile() && index < problem.pitch; ++index) {
    float values[] = {widen(problem.tile[row * problem.pitch + index])};
    excess += gradient.rewrite(gradient.factors(), index, values);
    write(problem.tile, row * problem.pitch + index, values[0]);
  }
  if (problem.checks_logs() && excess > 0) multiply(problem.with_exact_source(), row);
  return gradient.finish();
}

void backward(const GemmProblem& problem, int64_t row) {
  if (problem.source != Source::kKept) multiply(problem, row);
  if (problem.has_tail()) {
    split_row(problem, row, OneThread{});
    return;
  }
  const Label<float> label = label_of_row(problem.loss, row);
  const RowScale scale = label.kept() ? finish_kept_row(problem, row, label) : RowScale{};
  scale.write(problem, row);
  if (label.kept()) write_id_entries(problem, row, scale.scale, OneThread{});
}

}  // namespace

void run_gemm(const GemmProblem& problem) {
  for (int64_t row = 0; row < problem.loss.rows; ++row) {
    (problem.loss.computes_loss() ? forward : backward)(problem, row);
  }
}

}  // namespace xent::cpu
