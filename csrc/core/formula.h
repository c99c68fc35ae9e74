// The loss of one row and its derivatives. With t the target, w the class weights and e the
// smoothing: q = w·((1 − e)·t + e/C), loss = −Σ q·log softmax(z), gradient = softmax(z)·Σq − q.
#pragma once

#include <cmath>

#include "core/arithmetic.h"
#include "core/problem.h"
#include "core/profile.h"
#include "core/record.h"

namespace xent {

// One class of one row. Labels leave `target` at 0: their one-hot share enters in `finish`.
template <class V>
struct Element {
  V logit;
  V target;
  V weight;

  static XENT_INLINE Element of(V logit) { return {logit, V{}, splat<V>(1)}; }
  static XENT_INLINE Element padding() { return {splat<V>(-INFINITY), V{}, V{}}; }
};

// All that is known about a row once its record is complete.
template <class V>
struct Summary {
  V loss;
  V label_output;  // replaces `output` at the label
  V max;
  V rest;  // Σ exp(z − max) − 1
  V log_sum;
  V mass;
  V scale;
  V scale_over_sum;
};

template <Profile kProfile, class V>
class Formula {
 public:
  using RowRecord = Record<kProfile, V>;

  XENT_INLINE explicit Formula(const Problem& problem)
      : keep_(splat<V>(spreads_mass(kProfile) ? 1 - problem.smoothing : 1)),
        spread_(splat<V>(problem.smoothing) / splat<V>(problem.classes)),
        from_logits_(problem.from_logits),
        derivative_(problem.derivative) {}

  template <int kCount>
  XENT_INLINE void absorb(RowRecord& record, const Element<V> (&batch)[kCount]) const {
    if (!from_logits()) {
      XENT_UNROLL
      for (const Element<V>& element : batch) {
        record.dot = add_term(record.dot, share(element), Math<V>::log(element.logit));
      }
      return;
    }
    V max = record.max;
    XENT_UNROLL
    for (const Element<V>& element : batch) max = Math<V>::max(element.logit, max);
    record.rebase(max);

    // A long run of equal shares would drift if each were added to the running sum by itself.
    V mass{};
    XENT_UNROLL
    for (const Element<V>& element : batch) {
      const V shifted = element.logit - max;
      const V term = Math<V>::exp(shifted);
      record.peaks = shifted == 0 ? record.peaks + 1 : record.peaks;
      record.rest = shifted == 0 ? record.rest : record.rest + term;
      if constexpr (spreads_mass(kProfile)) {
        mass += share(element);
        record.dot = add_term(record.dot, share(element), shifted);
      }
    }
    if constexpr (spreads_mass(kProfile)) record.mass += mass;
  }

  // `label` is the label's logit and class weight; a row without a label gives a weight of 0.
  XENT_INLINE Summary<V> finish(const RowRecord& record, const Element<V>& label, V scale) const {
    const V one_hot = keep_ * label.weight;
    Summary<V> row{};
    row.scale = scale;
    if (from_logits()) {
      row.max = record.max;
      row.rest = record.rest + (record.peaks - 1);
      row.log_sum = Math<V>::log1p(row.rest);
      row.mass = spreads_mass(kProfile) ? record.mass + one_hot : one_hot;
      row.scale_over_sum = scale / (row.rest + 1);
      row.loss = add_term(row.mass * row.log_sum, one_hot, row.max - label.logit);
    } else {
      row.loss = add_term(V{}, one_hot, -Math<V>::log(label.logit));
    }
    if constexpr (spreads_mass(kProfile)) row.loss -= record.dot;
    const V label_share = spreads_mass(kProfile) ? one_hot + label.weight * spread_ : one_hot;
    row.label_output = gradient(row, label.logit, label_share);
    return row;
  }

  XENT_INLINE V output(const Summary<V>& row, const Element<V>& element) const {
    if constexpr (!spreads_mass(kProfile)) {
      return Math<V>::exp(element.logit - row.max) * (row.mass * row.scale_over_sum);
    } else if (kProfile != Profile::kGeneral || derivative_ == Derivative::kLogits) {
      return gradient(row, element.logit, share(element));
    } else {
      const V surprisal =
          from_logits() ? row.log_sum - (element.logit - row.max) : -Math<V>::log(element.logit);
      const V slope = derivative_ == Derivative::kTarget ? keep_ * element.weight
                                                         : keep_ * element.target + spread_;
      return add_term(V{}, slope * row.scale, surprisal);
    }
  }

 private:
  XENT_INLINE bool from_logits() const { return kProfile != Profile::kGeneral || from_logits_; }

  XENT_INLINE V share(const Element<V>& element) const {
    if constexpr (may_read_targets(kProfile)) {
      return element.weight * (keep_ * element.target + spread_);
    } else {
      return element.weight * spread_;
    }
  }

  XENT_INLINE V gradient(const Summary<V>& row, V logit, V share) const {
    if (!from_logits()) return add_term(V{}, share, -row.scale / logit);
    // Over the common denominator 1 + rest, a confident row's first two terms cancel exactly.
    const V term = Math<V>::exp(logit - row.max);
    return ((term * row.mass - share) - share * row.rest) * row.scale_over_sum;
  }

  V keep_;
  V spread_;
  bool from_logits_;
  Derivative derivative_;
};

}  // namespace xent
