// What the GEMM's epilogue computes from a fragment: the logits of one row that one thread holds.
//
// The sums are relative to the row's max within the tile, so the loss does not depend on the row's
// shift. They leave the label out, and `merge_row` in rows.h adds it later.
#pragma once

#include <cmath>
#include <cstdint>

#include "core/gemm/problem.h"
#include "core/summed_row.h"

namespace xent::gemm {

constexpr int kBatchSize = 8;

// Chooses the epilogue's profile. The GEMM stores the gradient directly only for calls with stats,
// so that case needs only kStats and kFull.
XENT_INLINE Profile epilogue_profile(const GemmProblem& problem) {
  const Profile profile = profile_of(problem.loss);
  if (problem.logits != nullptr) {
    return problem.loss.extras.capped ? Profile::kFull : Profile::kLogProbs;
  }
  if (problem.source == Source::kExact) {
    return problem.loss.extras.capped || problem.is_smoothed() ? Profile::kFull : Profile::kStats;
  }
  return profile == Profile::kSmoothedWeighted ? Profile::kFull : profile;
}

// Calls `visit` with each value of a partial record, in the order in which they are stored.
template <class RowRecord, class Visit>
XENT_INLINE void for_each_partial_value(const GemmProblem& problem, RowRecord& record,
                                        const Visit& visit) {
  const auto each = [&](auto&... values) XENT_INLINE_LAMBDA { (visit(values), ...); };
  each(record.max, record.rest);
  if (problem.is_smoothed()) each(record.mass, record.dot);
  if constexpr (RowRecord::kHasStats) {
    if (problem.counts_peaks()) each(record.peaks);
    if (!problem.loss.extras.keeps_stats) return;
    each(record.moment, record.argmax.logit, record.argmax.precedence);
  }
}

template <class RowRecord>
XENT_INLINE void store_partial_record(const GemmProblem& problem, int64_t row, int32_t class_tile,
                                      RowRecord record) {
  if (RowRecord::kCountsPeaks && !problem.counts_peaks()) record.rest += record.peaks;
  // NOLINTNEXTLINE(misc-const-correctness): it misses the write in a template's lambda.
  float* values = problem.partial_record(row, class_tile);
  for_each_partial_value(problem, record,
                         [&](float value) XENT_INLINE_LAMBDA { *values++ = value; });
}

// Returns a bit for each position of a fragment whose class is left out of the row.
template <Profile kProfile>
XENT_INLINE uint64_t positions_left_out(const GemmProblem& problem, int64_t row, int32_t class_tile,
                                        FragmentClasses classes) {
  constexpr bool kMayLeaveOut = is_for_log_probs(kProfile) || kProfile == Profile::kFull;
  if (!kMayLeaveOut || !XENT_SELDOM(problem.left_out.count > 0)) return 0;
  const int32_t* starts = problem.left_out_starts + row * (problem.class_tiles() + 1) + class_tile;
  uint64_t positions = 0;
  XENT_NO_UNROLL
  for (int32_t place = starts[0]; place < starts[1]; ++place) {
    const auto id = static_cast<int32_t>(problem.left_out.of_row(row)[place]);
    const int position = classes.position_of(id - problem.loss.extras.first_class);
    positions |= position >= 0 ? uint64_t{1} << position : 0;
  }
  return positions;
}

template <Profile kProfile>
class Fragment {
 public:
  using Loss = CrossEntropy<kProfile>;
  using RowFormula = Formula<Loss, float>;
  using RowRecord = typename RowFormula::RowRecord;

  // `logit_at(i)` returns the logit of `classes[i]`. `label` counts from the slice's first class.
  template <class LogitAt>
  XENT_INLINE Fragment(const GemmProblem& problem, const RowFormula& formula,
                       FragmentClasses classes, int32_t label, uint64_t left_out,
                       const LogitAt& logit_at)
      : loss_(problem.loss), formula_(formula), classes_(classes) {
    XENT_UNROLL
    for (int i = 0; i < kFragmentSize; ++i) logits_[i] = logit_at(i);
    const int count = classes.count_below(loss_.classes);
    const int label_position = classes.position_of(label);
    holds_label_ = label_position >= 0;
    absent_ =
        (~uint64_t{0} << count) | (holds_label_ ? uint64_t{1} << label_position : 0) | left_out;
    // Few fragments hold a label or the last class, so the others pay for no comparisons.
    if (XENT_SELDOM(holds_label_ || count < kFragmentSize || left_out != 0)) {
      XENT_UNROLL
      for (int i = 0; i < kFragmentSize; ++i) {
        label_logit_ = i == label_position ? logits_[i] : label_logit_;
        logits_[i] = is_absent(i) ? -INFINITY : logits_[i];
      }
    }
  }

  XENT_INLINE bool holds_label() const { return holds_label_; }
  XENT_INLINE float label_logit() const { return label_logit_; }

  XENT_INLINE float largest_logit() const {
    auto largest = lowest<float>();
    XENT_UNROLL
    for (const float logit : logits_) largest = Math<float>::max(logit, largest);
    return largest;
  }

  // Returns the fragment's record, whose max is `largest_logit` after any cap. Also calls `store(i,
  // values)` for each batch of exponentials, starting at position i. Each value is exp(z −
  // max)·`factor_for(max)`, times the cap's slope if there is a cap.
  template <class FactorFor, class Store>
  XENT_INLINE RowRecord exponentiate(float largest_logit, const FactorFor& factor_for,
                                     const Store& store) const {
    RowRecord record = RowRecord::empty();
    record.max = formula_.value_of(largest_logit);
    const float factor = factor_for(record.max);
    for_each_batch([&](int first, const Element<float>(&batch)[kBatchSize]) XENT_INLINE_LAMBDA {
      const auto class_of = [&](int i) XENT_INLINE_LAMBDA {
        return loss_.extras.first_class + classes_[first + i];
      };
      const auto store_terms = [&](const auto& terms, const auto& slopes) XENT_INLINE_LAMBDA {
        float values[kBatchSize];
        XENT_UNROLL
        for (int i = 0; i < kBatchSize; ++i) values[i] = terms[i] * factor * slopes[i];
        store(first, values);
      };
      const auto hide_nothing = [](auto& /*terms*/) XENT_INLINE_LAMBDA {};
      formula_.add(record, batch, hide_nothing, class_of, store_terms);
    });
    return record;
  }

  // Calls `store(i, values)` with each batch of the gradient, which is 0 in the label's place.
  template <class Store>
  XENT_INLINE void differentiate(const Summary<float>& summary, const Store& store) const {
    for_each_batch([&](int first, const Element<float>(&batch)[kBatchSize]) XENT_INLINE_LAMBDA {
      float values[kBatchSize];
      formula_.outputs(summary, batch, values);
      store(first, values);
    });
  }

 private:
  XENT_INLINE bool is_absent(int i) const { return (absent_ >> i & 1) != 0; }

  template <class Visit>
  XENT_INLINE void for_each_batch(const Visit& visit) const {
    const auto* weights = static_cast<const float*>(loss_.weight);
    const bool weighted = reads_weights<Loss>(loss_);
    XENT_UNROLL
    for (int first = 0; first < kFragmentSize; first += kBatchSize) {
      Element<float> batch[kBatchSize];
      XENT_UNROLL
      for (int i = 0; i < kBatchSize; ++i) {
        const bool present = !is_absent(first + i);
        float weight = present ? 1 : 0;
        if (weighted && present) weight = weights[loss_.extras.first_class + classes_[first + i]];
        batch[i] = {logits_[first + i], 0, weight, Element<float>::floor_if(present)};
      }
      visit(first, batch);
    }
  }

  const Problem& loss_;
  const RowFormula& formula_;
  FragmentClasses classes_;
  float logits_[kFragmentSize];
  uint64_t absent_;  // a bit for the label, for classes left out, and past the last class
  bool holds_label_;
  float label_logit_ = 0;
};

}  // namespace xent::gemm
