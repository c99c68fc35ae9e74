// The loss of one row and its derivatives. With t the target, w the class weights and e the
// smoothing: q = w·((1 − e)·t + e/C), loss = −Σ q·log softmax(z), gradient = softmax(z)·Σq − q.
#pragma once

#include <cmath>

#include "core/arithmetic.h"
#include "core/problem.h"
#include "core/profile.h"
#include "core/record.h"

namespace xent {

// One class of one row. Labels leave `target` at 0: their one-hot share enters once a row.
// Padding, and the label of a row that has none, have a logit of −inf and a weight of 0.
template <class V>
struct Element {
  V logit;
  V target;
  V weight;

  static XENT_INLINE Element of(V logit) { return {logit, V{}, splat<V>(1)}; }
};

// What a row's outputs need, once its record is complete.
template <class V>
struct Summary {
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
        spread_(Math<V>::divide(splat<V>(problem.smoothing), splat<V>(problem.classes))),
        from_logits_(problem.from_logits),
        derivative_(problem.derivative) {}

  // Adds elements that the record has made room for. `hide_label(terms)` sets the label's to 0.
  template <int kCount, class HideLabel>
  XENT_INLINE void add(RowRecord& record, const Element<V> (&batch)[kCount],
                       const HideLabel& hide_label) const {
    if (!from_logits()) {
      XENT_UNROLL
      for (const Element<V>& element : batch) {
        record.dot = add_term(record.dot, share(element), Math<V>::log(element.logit));
      }
      return;
    }
    // The batch is summed apart, since small terms added one by one to a large sum would be lost.
    V terms[kCount];
    V mass = share(batch[0]);
    V dot{};
    XENT_UNROLL
    for (int i = 0; i < kCount; ++i) {
      const V shifted = batch[i].logit - record.max;
      terms[i] = Math<V>::exp(shifted);
      if (i > 0) mass += share(batch[i]);
      dot = add_term(dot, share(batch[i]), shifted);
    }
    if constexpr (spreads_mass(kProfile)) {
      record.mass += mass;
      record.dot += dot;
    }
    if constexpr (may_have_labels(kProfile)) hide_label(terms);
    V rest = -V{};  // unlike +0, adding to this costs no instruction
    XENT_UNROLL
    for (const V& term : terms) {
      if constexpr (RowRecord::kCountsPeaks) {
        record.peaks = term == 1 ? record.peaks + 1 : record.peaks;
        rest = term == 1 ? rest : rest + term;
      } else {
        rest += term;
      }
    }
    record.rest += rest;
  }

  template <int kCount, class HideLabel>
  XENT_INLINE void absorb(RowRecord& record, const Element<V> (&batch)[kCount],
                          const HideLabel& hide_label) const {
    V max = record.max;
    XENT_UNROLL
    for (const Element<V>& element : batch) max = Math<V>::max(element.logit, max);
    record.rebase(max);
    add(record, batch, hide_label);
  }

  XENT_INLINE Summary<V> summarise(const RowRecord& record, const Element<V>& label,
                                   V scale) const {
    V ones = RowRecord::kCountsPeaks ? record.peaks - 1 : splat<V>(-1);
    if constexpr (may_have_labels(kProfile)) ones += Math<V>::exp(label.logit - record.max);
    const V rest = record.rest + ones;
    const V mass = spreads_mass(kProfile) ? record.mass + one_hot(label) : one_hot(label);
    const V log_sum = derivative() == Derivative::kLogits ? V{} : Math<V>::log1p(rest);
    return {record.max, rest, log_sum, mass, scale, Math<V>::divide(scale, rest + 1)};
  }

  XENT_INLINE V loss(const RowRecord& record, const Summary<V>& row,
                     const Element<V>& label) const {
    const V loss = from_logits() ? add_term(row.mass * Math<V>::log1p(row.rest), one_hot(label),
                                            row.max - label.logit)
                                 : add_term(V{}, one_hot(label), -Math<V>::log(label.logit));
    return spreads_mass(kProfile) ? loss - record.dot : loss;
  }

  // Right for every class but the label, which takes `label_output`.
  XENT_INLINE V output(const Summary<V>& row, const Element<V>& element) const {
    if constexpr (!may_read_targets(kProfile)) {
      const V push = Math<V>::exp(element.logit - row.max) * (row.mass * row.scale_over_sum);
      return spreads_mass(kProfile) ? push - share(element) * row.scale : push;
    } else if (derivative() == Derivative::kLogits) {
      return gradient(row, element.logit, share(element));
    } else {
      const V surprisal =
          from_logits() ? row.log_sum - (element.logit - row.max) : -Math<V>::log(element.logit);
      const V slope = derivative() == Derivative::kTarget ? keep_ * element.weight
                                                          : keep_ * element.target + spread_;
      return add_term(V{}, slope * row.scale, surprisal);
    }
  }

  XENT_INLINE V label_output(const Summary<V>& row, const Element<V>& label) const {
    return gradient(row, label.logit,
                    spreads_mass(kProfile) ? one_hot(label) + share(label) : one_hot(label));
  }

 private:
  XENT_INLINE bool from_logits() const { return kProfile != Profile::kGeneral || from_logits_; }

  XENT_INLINE Derivative derivative() const {
    return kProfile == Profile::kGeneral ? derivative_ : Derivative::kLogits;
  }

  XENT_INLINE V one_hot(const Element<V>& label) const { return keep_ * label.weight; }

  XENT_INLINE V share(const Element<V>& element) const {
    return element.weight *
           (may_read_targets(kProfile) ? keep_ * element.target + spread_ : spread_);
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
