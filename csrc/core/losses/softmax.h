// Softmax, its logarithm and logsumexp, as formulas of a row that has no label.
#pragma once

#include <cmath>

#include "core/arithmetic.h"
#include "core/element.h"
#include "core/loss.h"
#include "core/problem.h"
#include "core/record.h"

namespace xent {

template <class V>
class SoftmaxFormula;

template <class V>
class SoftmaxBackwardFormula;

// The loss type of softmax, log_softmax and logsumexp.
struct Softmax : LossTraits {
  static constexpr bool kCountsPeaks = true;
  static constexpr bool kOutputIsScaledTerm = true;  // except for log_softmax

  template <class V>
  using Formula = SoftmaxFormula<V>;
};

// The loss type of the backward passes of softmax and log_softmax.
struct SoftmaxBackward : LossTraits {
  static constexpr bool kMayReadTargets = true;
  static constexpr bool kUsesMax = false;

  template <class V>
  using Formula = SoftmaxBackwardFormula<V>;
};

// The parts that both formulas share. `Self` provides `make_room_for`, `add`, `summarise`, `loss`
// and `outputs`.
template <class Self, class V>
class WithoutLabel {
 public:
  XENT_INLINE V rate() const { return splat<V>(1); }

  template <class RowRecord, int kCount, class TakeTerms, class ClassOf>
  XENT_INLINE void absorb(RowRecord& record, const Element<V> (&batch)[kCount],
                          const TakeTerms& take_terms, const ClassOf& class_of) const {
    V max = record.max;
    XENT_UNROLL
    for (const Element<V>& element : batch) max = Math<V>::max(element.logit, max);
    self().make_room_for(record, max);
    self().add(record, batch, take_terms, class_of);
  }

  XENT_INLINE V output(const Summary<V>& row, const Element<V>& element) const {
    const Element<V> batch[] = {element};
    V values[1];
    self().outputs(row, batch, values);
    return values[0];
  }

  XENT_INLINE V label_output(const Summary<V>& /*row*/, const Element<V>& /*label*/) const {
    return V{};
  }

 private:
  friend Self;
  WithoutLabel() = default;

  XENT_INLINE const Self& self() const { return static_cast<const Self&>(*this); }
};

// The row's loss is its logsumexp. The output is the gradient of that, which is the softmax, or for
// kLogSoftmax the logarithm of the softmax.
template <class V>
class SoftmaxFormula : public WithoutLabel<SoftmaxFormula<V>, V> {
 public:
  using RowRecord = Record<Softmax, V>;

  XENT_INLINE explicit SoftmaxFormula(const Problem& problem) : function_(problem.function) {}

  // The max stays finite, so that a logit of +inf makes the sum infinite and not NaN.
  XENT_INLINE void make_room_for(RowRecord& record, V logit) const {
    record.make_room_for(logit > -lowest<V>() ? -lowest<V>() : logit, this->rate());
  }

  template <int kCount, class TakeTerms, class ClassOf>
  XENT_INLINE void add(RowRecord& record, const Element<V> (&batch)[kCount],
                       const TakeTerms& take_terms, const ClassOf& /*class_of*/) const {
    V terms[kCount];
    V rest = -V{};
    XENT_UNROLL
    for (int i = 0; i < kCount; ++i) {
      const V shift = batch[i].logit - record.max;
      terms[i] = Math<V>::exp(shift, this->rate());
      record.peaks = shift >= 0 ? record.peaks + (1 + shift) : record.peaks;
      rest = shift >= 0 ? rest : rest + terms[i];
    }
    record.rest += rest;
    take_terms(terms);
  }

  XENT_INLINE Summary<V> summarise(const RowRecord& record, const Element<V>& /*label*/,
                                   const Upstream<V>& upstream) const {
    Summary<V> row{};
    row.max = record.max;
    row.rest = record.rest + (record.peaks - 1);
    // In a row with +inf, the logsumexp is +inf and the softmax is NaN, as in torch.
    if (function_ != Function::kLogsumexp) row.rest += row.rest * 0;
    if (function_ == Function::kLogSoftmax) row.log_sum = Math<V>::log1p(row.rest);
    row.scale_over_sum = Math<V>::divide(upstream.loss, row.rest + 1);
    return row;
  }

  XENT_INLINE V loss(const RowRecord& /*record*/, const Summary<V>& row,
                     const Element<V>& /*label*/) const {
    return row.rest == splat<V>(INFINITY) ? row.rest : row.max + Math<V>::log1p(row.rest);
  }

  template <int kCount>
  XENT_INLINE void outputs(const Summary<V>& row, const Element<V> (&batch)[kCount],
                           V (&values)[kCount]) const {
    if (function_ == Function::kLogSoftmax) {
      XENT_UNROLL
      for (int i = 0; i < kCount; ++i) values[i] = (batch[i].logit - row.max) - row.log_sum;
    } else {
      XENT_UNROLL
      for (int i = 0; i < kCount; ++i) {
        values[i] = Math<V>::exp(batch[i].logit - row.max, this->rate()) * row.scale_over_sum;
      }
    }
  }

 private:
  Function function_;
};

// An element's logit is the forward result y, and its target the upstream gradient g. The output is
// y·(g − Σ g·y) for the softmax, and g − exp(y)·Σ g for its log.
template <class V>
class SoftmaxBackwardFormula : public WithoutLabel<SoftmaxBackwardFormula<V>, V> {
 public:
  using RowRecord = Record<SoftmaxBackward, V>;

  XENT_INLINE explicit SoftmaxBackwardFormula(const Problem& problem)
      : of_log_(problem.function == Function::kLogSoftmaxBackward) {}

  XENT_INLINE void make_room_for(RowRecord& /*record*/, V /*logit*/) const {}

  template <int kCount, class TakeTerms, class ClassOf>
  XENT_INLINE void add(RowRecord& record, const Element<V> (&batch)[kCount],
                       const TakeTerms& /*take_terms*/, const ClassOf& /*class_of*/) const {
    V sum{};
    XENT_UNROLL
    for (const Element<V>& element : batch) {
      // Padding is −inf, and has no upstream gradient.
      const V factor = of_log_ ? splat<V>(1) : Math<V>::max(element.logit, V{});
      sum = Math<V>::multiply_add(element.target, factor, sum);
    }
    record.rest += sum;
  }

  XENT_INLINE Summary<V> summarise(const RowRecord& record, const Element<V>& /*label*/,
                                   const Upstream<V>& /*upstream*/) const {
    Summary<V> row{};
    row.mass = record.rest;
    return row;
  }

  XENT_INLINE V loss(const RowRecord& /*record*/, const Summary<V>& /*row*/,
                     const Element<V>& /*label*/) const {
    return V{};
  }

  template <int kCount>
  XENT_INLINE void outputs(const Summary<V>& row, const Element<V> (&batch)[kCount],
                           V (&values)[kCount]) const {
    if (of_log_) {
      XENT_UNROLL
      for (int i = 0; i < kCount; ++i) {
        values[i] = batch[i].target - Math<V>::exp(batch[i].logit, this->rate()) * row.mass;
      }
    } else {
      XENT_UNROLL
      for (int i = 0; i < kCount; ++i) values[i] = batch[i].logit * (batch[i].target - row.mass);
    }
  }

 private:
  bool of_log_;
};

}  // namespace xent
