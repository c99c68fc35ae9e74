// The steps that happen once for each row, before and after the GEMM.
//
// A `Group` is the threads that share a row: a warp, or one thread on the host. It has `size()`,
// `rank()`, and the all-reduces `max(v)` and `sum(v...)`.
#pragma once

#include <cmath>
#include <cstdint>

#include "core/gemm/fragment.h"

namespace xent::gemm {

// How far a row's shift may lie from its max, in nats, and the exponential of that. It leaves
// bfloat16's range room for small terms and for small upstream gradients.
constexpr float kLargestGap = 33;
constexpr float kLargestExponential = 0x1p48F;

// Where no label is known, the max is guessed to lie this many nats above the first class.
constexpr float kLeadOverFirstClass = 24;

// A row's scale is raised where the label's entry would otherwise overflow. That moves the other
// classes' gradients by at most this share of the label's.
constexpr float kLeastShareOfLabel = 0x1p-32F;

// The log of a stored exponential is off by up to 2^-9, which the entropy's gradient multiplies.
// Those factors may add up to this multiple of the gradient's own size. Flat rows exceed it.
constexpr float kLargestErrorGain = 1.5F;

// The class whose logit `first_shift` needs.
XENT_INLINE int32_t shifting_class(const Label<float>& label) {
  return label.index < 0 ? 0 : label.index;
}

// Guesses a kept row's max before the GEMM. `product` is that of the row and its shifting class.
XENT_INLINE float first_shift(const GemmProblem& problem, int64_t row, const Label<float>& label,
                              float product) {
  const FullFormula formula = formula_of_row<Profile::kFull>(problem.loss, row);
  float shift = formula.value_of(product + bias_of(problem.bias, shifting_class(label)));
  if (problem.loss.extras.other_slices > 0) {
    FullSliceRecord others{FullRecord::empty(), -INFINITY};
    others.merge_others(problem.loss, row, formula.rate());
    shift = Math<float>::max(shift, others.record.max);
  } else if (label.index < 0) {
    shift += kLeadOverFirstClass / formula.rate();
  }
  return Math<float>::abs(shift) < FLT_MAX ? shift : 0;
}

// Returns the record of one tile's part of a kept row, with the label if that lies there.
XENT_INLINE FullRecord record_of_tile(const GemmProblem& problem, const FullFormula& formula,
                                      int64_t row, const Label<float>& label, int32_t tile) {
  FullRecord record = FullRecord::empty();
  if (tile >= problem.class_tiles()) return record;
  const float* values = problem.partial_record(row, tile);
  for_each_partial_value(problem, record,
                         [&](float& value) XENT_INLINE_LAMBDA { value = *values++; });
  if (XENT_SELDOM(label.index >= 0 && label.index / kTileClasses == tile)) {
    const Element<float> batch[] = {label_element(label, problem.label_logits()[row])};
    formula.absorb(
        record, batch, [](float (&terms)[1]) XENT_INLINE_LAMBDA { terms[0] = 0; },
        [&](int) XENT_INLINE_LAMBDA { return problem.loss.extras.first_class + label.index; });
  }
  return record;
}

// Merges a row's other slices and its partial records into its slice record, from the last class to
// the first. Returns true to the group's first thread if it has replaced the row's shift.
template <class Group>
XENT_INLINE bool merge_row(const GemmProblem& problem, int64_t row, const Group& group) {
  const FullFormula formula = formula_of_row<Profile::kFull>(problem.loss, row);
  Label<float> label = label_of_row(problem.loss, row);
  if (problem.left_out.count > 0) label.index = -1;  // it is one of them
  const bool in_groups = problem.loss.extras.gives_log_probs;
  FullSliceRecord whole{FullRecord::empty(), -INFINITY};
  if (group.rank() == 0) whole.merge_others(problem.loss, row, formula.rate());
  for (int32_t end = round_up(problem.class_tiles(), group.size()); label.kept() && end > 0;
       end -= group.size()) {
    const int32_t tile = end - group.size() + group.rank();
    FullRecord partial = record_of_tile(problem, formula, row, label, tile);
    if (in_groups) partial.merge_across(group, formula.rate());
    whole.record.merge(partial, formula.rate());
  }
  if (!in_groups) whole.record.merge_across(group, formula.rate());
  if (group.rank() != 0) return false;
  if (label.index >= 0) whole.label_logit = problem.label_logits()[row];
  whole.store(problem.loss, row);

  if (problem.shifts == nullptr || !label.kept()) return false;
  const float gap = (whole.record.max - problem.shifts[row]) * formula.rate();
  if (Math<float>::abs(gap) <= kLargestGap) return false;
  problem.shifts[row] = whole.record.max;
  return true;
}

// A kept row in a backward pass.
class RowGradient : public SummedRow {
 public:
  XENT_INLINE RowGradient(const GemmProblem& problem, int64_t row, const Label<float>& label)
      : SummedRow(problem.loss, row, label), problem_(problem), row_(row), label_(label.index) {}

  // Writes the entries that the exponentials cannot give.
  XENT_INLINE RowScale finish() const {
    const float of_label = label_gradient(problem_.loss, row_);
    const float divisor = this->divisor();
    const float offset = offset_gradient() / divisor;
    const BFloat16 label_entry = round_to_bfloat16(of_label / divisor - offset);
    BFloat16* entries = problem_.tile + row_ * problem_.pitch;
    if (problem_.has_entropy_upstream()) {
      // The entropy's gradient takes the log of a term, which for the largest may be near 0.
      const int32_t argmax = this->argmax();
      if (argmax >= 0 && argmax < problem_.loss.classes) {
        const Element<float> largest = element(argmax, whole.record.argmax.logit);
        entries[argmax] = round_to_bfloat16(formula.output(summary, largest));
      }
    }
    if (label_ >= 0) entries[label_] = label_entry;
    if (problem_.has_entropy_upstream()) return {1};
    // The label's entry usually has a larger norm than all the others. The scale then takes up its
    // rounding error, which so falls on them.
    const float rounded = widen(label_entry) + offset;
    const float size = Math<float>::abs(rounded);
    const bool dominates = 2 * Math<float>::abs(of_label) >= bound_on_other_classes() &&
                           size >= Math<float>::abs(offset);
    if (dominates && size >= FLT_MIN && size < FLT_MAX) return {of_label / rounded, offset};
    return {divisor == FLT_MIN ? 0 : divisor, offset};
  }

  // What `rewrite` needs for every batch of a row.
  struct Factors {
    float to_term;
    float inverse_rate;
    float inverse_divisor;
    float error_gain;  // of a term of 1, over kLargestErrorGain
  };

  XENT_INLINE Factors factors() const {
    const float inverse_rate = 1 / formula.rate();
    const float gain = Math<float>::abs(summary.entropy_factor) * inverse_rate;
    return {to_term(), inverse_rate, 1 / divisor(), gain / kLargestErrorGain};
  }

  // Replaces the exponentials of the classes from `first` on with their entries of the gradient.
  // If the results of a row's calls add up to more than 0, its entries are too coarse.
  template <int kCount>
  XENT_INLINE float rewrite(const Factors& factors, int32_t first, float (&values)[kCount]) const {
    Element<float> batch[kCount];
    float terms[kCount];
    XENT_UNROLL
    for (int i = 0; i < kCount; ++i) {
      terms[i] = values[i] * factors.to_term;
      batch[i] = element(first + i, Math<float>::quick_log(terms[i]) * factors.inverse_rate);
    }
    Summary<float> from_max = summary;  // these logits count from the row's max
    from_max.max = 0;
    formula.outputs(from_max, batch, values);
    float excess = 0;
    XENT_UNROLL
    for (int i = 0; i < kCount; ++i) {
      if (first + i != argmax())
        excess += terms[i] * factors.error_gain - Math<float>::abs(values[i]);
      values[i] *= factors.inverse_divisor;
    }
    return excess;
  }

 private:
  XENT_INLINE int32_t argmax() const {
    return whole.record.argmax.index() - problem_.loss.extras.first_class;
  }

  XENT_INLINE Element<float> element(int32_t index, float logit) const {
    const Problem& loss = problem_.loss;
    float weight = index < loss.classes ? 1 : 0;
    if (reads_weights<FullFormula::Loss>(loss) && index < loss.classes) {
      weight = static_cast<const float*>(loss.weight)[loss.extras.first_class + index];
    }
    return {logit, 0, weight, -0.0F};
  }

  // The part of the gradient that the offset holds.
  XENT_INLINE float offset_gradient() const {
    return problem_.row_offsets != nullptr ? shared_gradient() : 0;
  }

  // Bounds the norm of the other classes' gradient. No term is above 1, and no cap's slope above ¼.
  XENT_INLINE float bound_on_other_classes() const {
    const float sum = whole.record.rest + whole.record.peaks;
    const float slope = problem_.loss.extras.capped ? 0.25F : 1;
    return Math<float>::abs(term_factor()) * slope * (sum < 1 ? sum : std::sqrt(sum));
  }

  // What turns a stored exponential into a term, which is relative to the row's max.
  XENT_INLINE float to_term() const {
    return Math<float>::exp(problem_.shifts[row_] - summary.max, formula.rate());
  }

  // What the gradient is divided by, to give the entries before they are rounded. It is never 0.
  XENT_INLINE float divisor() const {
    if (problem_.has_entropy_upstream()) return 1;
    const float factor = term_factor() * to_term();
    const float size = Math<float>::abs(factor);
    if (problem_.rewrites_tile()) {
      // Without its exponent, the factor still lets a large exponential stay as it was rounded.
      constexpr int32_t kMantissa = 0x7fffff;
      const int32_t mantissa = Math<float>::bits_of(size) & kMantissa;
      return Math<float>::with_bits(Math<float>::bits_of(1) | mantissa);
    }
    const float largest =
        Math<float>::abs(label_gradient(problem_.loss, row_)) + Math<float>::abs(offset_gradient());
    const float least =
        largest * kLeastShareOfLabel * Math<float>::max(to_term(), 1 / kLargestExponential);
    const float floor = Math<float>::max(least, FLT_MIN);
    return size < floor ? floor : factor;
  }

  const GemmProblem& problem_;
  int64_t row_;
  int32_t label_;
};

template <class Group>
XENT_INLINE void write_id_entries(const GemmProblem& problem, int64_t row, float scale,
                                  const Group& group) {
  const auto write_entry = [&](int32_t index, float value) XENT_INLINE_LAMBDA {
    write(problem.tile, row * problem.pitch + index, scale == 0 ? 0 : value / scale);
  };
  for_each_id_entry<float>(problem.loss.extras, row, 0, problem.loss.classes, group.rank(),
                           group.size(), write_entry);
}

}  // namespace xent::gemm
