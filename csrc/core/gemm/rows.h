// The steps that happen once for each row, before and after the GEMM.
//
// A `Group` is the threads that share a row: a warp, or one thread on the host. It has `size()`,
// `rank()`, and the all-reduces `max(v)` and `sum(v...)`.
#pragma once

#include <cmath>
#include <cstdint>

#include "core/gemm/fragment.h"

namespace xent::gemm {

// The largest distance allowed between a row's shift and its max, in nats, and its exponential.
// This leaves enough of bfloat16's range for small terms and small upstream gradients.
constexpr float kLargestGap = 33;
constexpr float kLargestExponential = 0x1p48F;

// If the label is not in this slice, the row's max is guessed to be the first class's logit plus
// this many nats.
constexpr float kLeadOverFirstClass = 24;

// The label's entry is its gradient divided by the row's scale, so a tiny scale would overflow it.
// The scale has a floor for that reason. The floor changes the other classes' gradients by at most
// this fraction of the label's.
constexpr float kLeastShareOfLabel = 0x1p-32F;

// The log of a stored exponential is off by up to 2^-9, and the entropy's gradient multiplies that
// error by a factor for each class. A row's factors may add up to this multiple of its gradient's
// size. Nearly flat rows exceed that, and are recomputed.
constexpr float kLargestErrorGain = 1.5F;

// The class whose logit `first_shift` needs.
XENT_INLINE int32_t shifting_class(const Label<float>& label) {
  return label.index < 0 ? 0 : label.index;
}

// Guesses the max of a row that is not ignored, before the GEMM runs. `product` is the dot product
// of the row's input with the weight of its `shifting_class`.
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

// Returns the row's record for one class tile, including the label if it is in that tile.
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

// Merges a row's partial records and its other slices into its slice record, from the last class to
// the first. If the row's shift was too far from its max, it replaces the shift, and returns true
// to the group's first thread.
template <class Group>
XENT_INLINE bool merge_row(const GemmProblem& problem, int64_t row, const Group& group) {
  const FullFormula formula = formula_of_row<Profile::kFull>(problem.loss, row);
  Label<float> label = label_of_row(problem.loss, row);
  if (problem.left_out.count > 0) label.index = -1;  // the label is a left-out id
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

// Turns the stored exponentials of one row, which is not ignored, into its gradient.
class RowGradient : public SummedRow {
 public:
  XENT_INLINE RowGradient(const GemmProblem& problem, int64_t row, const Label<float>& label)
      : SummedRow(problem.loss, row, label), problem_(problem), row_(row), label_(label.index) {}

  // Writes the entries that are no multiple of a stored exponential, such as the label's, and
  // returns the row's scale and offset.
  XENT_INLINE RowScale finish() const {
    const float of_label = label_gradient(problem_.loss, row_);
    const float divisor = this->divisor();
    const float offset = offset_gradient() / divisor;
    const BFloat16 label_entry = round_to_bfloat16(of_label / divisor - offset);
    BFloat16* entries = problem_.tile + row_ * problem_.pitch;
    if (problem_.has_entropy_upstream()) {
      // The argmax gets its entry from its exact logit. Its term may be near 1, where the log of a
      // rounded term has a large relative error.
      const int32_t argmax = this->argmax();
      if (argmax >= 0 && argmax < problem_.loss.classes) {
        const Element<float> largest = element(argmax, whole.record.argmax.logit);
        entries[argmax] = round_to_bfloat16(formula.output(summary, largest));
      }
    }
    if (label_ >= 0) entries[label_] = label_entry;
    if (problem_.has_entropy_upstream()) return {1};
    // The label's entry is usually larger than the norm of all the others. In that case the scale
    // is adjusted so that the label's gradient is exact, and its rounding error moves to the
    // others.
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
  // Returns how far their error exceeds what is allowed. If the sum of that over a row is positive,
  // the row must be recomputed.
  template <int kCount>
  XENT_INLINE float rewrite(const Factors& factors, int32_t first, float (&values)[kCount]) const {
    Element<float> batch[kCount];
    float terms[kCount];
    XENT_UNROLL
    for (int i = 0; i < kCount; ++i) {
      terms[i] = values[i] * factors.to_term;
      batch[i] = element(first + i, Math<float>::quick_log(terms[i]) * factors.inverse_rate);
    }
    Summary<float> from_max = summary;  // these logits are relative to the row's max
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

  // The factor that turns a stored exp(z − shift) into a term, exp(z − max).
  XENT_INLINE float to_term() const {
    return Math<float>::exp(problem_.shifts[row_] - summary.max, formula.rate());
  }

  // The tile's entries are the gradient divided by this, and then rounded. It is never 0.
  XENT_INLINE float divisor() const {
    if (problem_.has_entropy_upstream()) return 1;
    const float factor = term_factor() * to_term();
    const float size = Math<float>::abs(factor);
    if (problem_.rewrites_tile()) {
      // Dividing by the factor's mantissa makes each entry a power of two times its stored
      // exponential, so large entries are not rounded a second time.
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
