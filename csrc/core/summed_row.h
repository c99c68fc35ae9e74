// A row whose record forward has stored, as the kernels around a linear layer's GEMMs see it. Their
// labels are contiguous int64, and their arithmetic is float32.
#pragma once

#include <cstdint>

#include "core/label.h"
#include "core/losses/cross_entropy.h"
#include "core/row_arrays.h"
#include "core/slice.h"
#include "core/steps.h"

namespace xent {

using FullFormula = Formula<CrossEntropy<Profile::kFull>, float>;
using FullRecord = FullFormula::RowRecord;
using FullSliceRecord = SliceRecord<FullRecord, float>;

XENT_INLINE Label<float> label_of_row(const Problem& loss, int64_t row) {
  return interpret_label<float>(loss, loss.target.as<int64_t>()[row]).within_slice(loss);
}

template <Profile kProfile, class V = float>
XENT_INLINE CrossEntropyFormula<kProfile, V> formula_of_row(const Problem& loss, int64_t row) {
  const CrossEntropyFormula<kProfile, V> formula(loss);
  if constexpr (!may_keep_stats(kProfile)) {
    return formula;  // no such profile serves log-probabilities, which alone have temperatures
  } else {
    const RowArrays& arrays = loss.extras.rows;
    if (arrays.temperature == nullptr) return formula;
    return formula.tempered(splat<V>(read_temperature<typename Math<V>::Scalar>(arrays, row)));
  }
}

XENT_INLINE Element<float> label_element(const Label<float>& label, float logit) {
  return {logit, 0, label.weight, -0.0F};
}

// Whether a class has the row's max, given that the other terms add up to less than ½.
template <class RowFormula, class Acc>
XENT_INLINE bool is_near_max(const RowFormula& formula, Acc value, Acc max) {
  return Math<Acc>::exp(value - max, formula.rate()) > Acc{0.75};
}

// A stored max comes from another kernel, which may round a logit or a tanh differently. If it is
// the label's own, this replaces it with the value computed here, so that a confident row keeps its
// precision.
template <class RowFormula, class WholeRow>
XENT_INLINE void take_max_from_label(const RowFormula& formula, WholeRow& whole) {
  const auto of_label = formula.value_of(whole.label_logit);
  const bool is_alone = whole.record.peaks == 0 && 2 * whole.record.rest < 1;
  if (is_alone && is_near_max(formula, of_label, whole.record.max)) whole.record.max = of_label;
}

// All that the gradient of a kept row needs, beside the logits.
struct SummedRow {
  FullFormula formula;
  FullSliceRecord whole{FullRecord::empty(), 0};
  Element<float> at_label{};
  Summary<float> summary{};

  // `is_from_walk` says that a walk over logits has stored the record, and not `merge_row`.
  XENT_INLINE SummedRow(const Problem& loss, int64_t row, const Label<float>& label,
                        bool is_from_walk = false)
      : formula(formula_of_row<Profile::kFull>(loss, row)) {
    whole.load(loss, row);
    if (is_from_walk) take_max_from_label(formula, whole);
    at_label = label_element(label, whole.label_logit);
    const float upstream = scales_each_row(loss)
                               ? scale_of_row<float>(loss, loss.layout.locate(row))
                               : Output<float>::of(loss).scale;
    const float weighted = upstream * read_sample_weight<float>(loss.extras, row);
    summary =
        formula.summarise(whole.record, at_label, read_upstream(loss.extras.rows, row, weighted));
  }

  XENT_INLINE float label_output() const { return formula.label_output(summary, at_label); }

  // With several ids, the largest of their gradients stands in.
  XENT_INLINE float label_gradient(const Problem& loss, int64_t row) const {
    const float* of_ids = loss.extras.entries.largest;
    return of_ids != nullptr ? of_ids[row] : label_output();
  }

  // Smoothing's share: the gradient of a class with no probability, and a weight of 1.
  XENT_INLINE float shared_gradient() const {
    return formula.output(summary, Element<float>::of(-INFINITY));
  }

  // What turns a term into its gradient, without smoothing or the entropy.
  XENT_INLINE float term_factor() const {
    return summary.mass * summary.scale_over_sum + summary.logsumexp_factor;
  }
};

}  // namespace xent
