// Cross-entropy: the loss of one row, and its derivatives.
//
// Let t be the target, w the class weights, e the smoothing, C the number of classes and p =
// softmax(z). Each class has the target mass q = w·((1 − e)·t + e/C), and the loss is −Σ q·log p +
// z_loss·logsumexp(z)². With respect to z, the first term has the gradient p·Σq − q, the logsumexp
// has p, and the entropy H has −p·(log p + H).
#pragma once

#include <cmath>

#include "core/arithmetic.h"
#include "core/element.h"
#include "core/loss.h"
#include "core/problem.h"
#include "core/profile.h"
#include "core/record.h"
#include "core/transform.h"

namespace xent {

template <Profile kProfile, class V>
class CrossEntropyFormula;

// The loss type of cross-entropy, with the options that `kProfile` allows.
template <Profile kProfile>
struct CrossEntropy : LossTraits {
  static_assert(!is_softmax(kProfile));
  static constexpr bool kMayHaveLabels = kProfile != Profile::kDense;
  static constexpr bool kMayReadTargets = kProfile >= Profile::kDense;
  static constexpr bool kMayReadWeights = kProfile >= Profile::kSmoothedWeighted;
  static constexpr bool kAlwaysReadsWeights = kProfile == Profile::kSmoothedWeighted;
  static constexpr bool kMayUseRowArrays = may_scale(kProfile);
  static constexpr bool kSpreadsMass = spreads_mass(kProfile);
  static constexpr bool kMayKeepStats = may_keep_stats(kProfile);
  static constexpr bool kCountsPeaks = kMayReadTargets || kMayKeepStats;
  static constexpr bool kMayCap = may_cap(kProfile);
  static constexpr bool kOutputIsScaledTerm = kProfile == Profile::kLabel;
  static constexpr bool kHasRunTimeOptions = kProfile >= Profile::kFull;
  static constexpr bool kIsGeneral = kProfile == Profile::kGeneral;
  static constexpr bool kMayTakeSlices = kIsGeneral || is_for_log_probs(kProfile);

  template <class V>
  using Formula = CrossEntropyFormula<kProfile, V>;
};

template <Profile kProfile, class V>
class CrossEntropyFormula {
 public:
  using Loss = CrossEntropy<kProfile>;
  using RowRecord = Record<Loss, V>;

  XENT_INLINE explicit CrossEntropyFormula(const Problem& problem)
      : keep_(splat<V>(Loss::kSpreadsMass ? 1 - problem.smoothing : 1)),
        spread_(Math<V>::divide(splat<V>(problem.smoothing), splat<V>(problem.all_classes))),
        transform_(problem.extras),
        problem_(problem) {}

  // Returns the formula of a row that has a temperature of its own.
  XENT_INLINE CrossEntropyFormula tempered(V temperature) const {
    CrossEntropyFormula formula = *this;
    formula.transform_.divide_by(temperature);
    return formula;
  }

  XENT_INLINE V rate() const { return transform_.rate(); }
  XENT_INLINE V shared_slope() const { return transform_.shared_slope(); }
  XENT_INLINE V value_of(V logit) const { return transform_.value_of(logit); }

  // Returns dz/dx.
  XENT_INLINE V slope_of(V logit) const {
    const V logits[] = {logit};
    return transform_.of(logits).slopes[0] * shared_slope();
  }

  XENT_INLINE void make_room_for(RowRecord& record, V logit) const {
    record.make_room_for(value_of(logit), rate());
  }

  // Adds elements to a record whose max already covers them. `hide_label(terms)` must set the
  // label's term to 0, and `class_of(i)` must return the class of element i, in rising order.
  template <int kCount, class HideLabel, class ClassOf>
  XENT_INLINE void add(RowRecord& record, const Element<V> (&batch)[kCount],
                       const HideLabel& hide_label, const ClassOf& class_of) const {
    add(record, batch, hide_label, class_of, [](auto&... /*unused*/) XENT_INLINE_LAMBDA {});
  }

  // Also calls `see_terms(terms, slopes)`, with each element's own part of the transform's slope.
  // Without smoothing or the entropy, a row's outputs are one multiple of their products.
  template <int kCount, class HideLabel, class ClassOf, class SeeTerms>
  XENT_INLINE void add(RowRecord& record, const Element<V> (&batch)[kCount],
                       const HideLabel& hide_label, const ClassOf& class_of,
                       const SeeTerms& see_terms) const {
    if (!from_logits()) {
      XENT_UNROLL
      for (const Element<V>& element : batch) {
        record.dot = add_term(record.dot, share(element), Math<V>::log(element.logit));
      }
      return;
    }
    // The batch is summed first, since small terms added one by one to a large sum would be lost.
    const auto shifts = shifted(batch, record.max);
    V terms[kCount];
    V mass = share(batch[0]);
    V dot{};
    XENT_UNROLL
    for (int i = 0; i < kCount; ++i) {
      terms[i] = term_of(shifts.values[i]);
      if (i > 0) mass += share(batch[i]);
      dot = add_term(dot, share(batch[i]), shifts.values[i]);
    }
    if constexpr (Loss::kSpreadsMass) {
      record.mass += mass;
      record.dot += dot;
    }
    if constexpr (Loss::kMayHaveLabels) hide_label(terms);
    see_terms(terms, shifts.slopes);
    record.add_terms(terms);
    if constexpr (RowRecord::kHasStats) {
      if (keeps_stats()) record.add_stats(batch, terms, shifts.values, class_of);
    }
  }

  // A quicker `add` for elements that have no target mass, and lie below a logit seen elsewhere.
  template <int kCount>
  XENT_INLINE void add_below_max(RowRecord& record, const Element<V> (&batch)[kCount]) const {
    const auto shifts = shifted(batch, record.max);
    V terms[kCount];
    XENT_UNROLL
    for (int i = 0; i < kCount; ++i) terms[i] = term_of(shifts.values[i]);
    record.template add_terms<false>(terms);
    if (keeps_stats()) record.add_moment(terms, shifts.values);
  }

  // The same in a row without stats.
  template <int kCount>
  XENT_INLINE void add_without_stats(RowRecord& record, const Element<V> (&batch)[kCount]) const {
    const auto shifts = shifted(batch, record.max);
    V terms[kCount];
    XENT_UNROLL
    for (int i = 0; i < kCount; ++i) terms[i] = term_of(shifts.values[i]);
    record.template add_terms<false>(terms);
  }

  template <int kCount, class HideLabel, class ClassOf>
  XENT_INLINE void absorb(RowRecord& record, const Element<V> (&batch)[kCount],
                          const HideLabel& hide_label, const ClassOf& class_of) const {
    V max = Loss::kMayCap ? splat<V>(-INFINITY) : record.max;
    XENT_UNROLL
    for (const Element<V>& element : batch) max = Math<V>::max(element.logit, max);
    record.rebase(Loss::kMayCap ? Math<V>::max(value_of(max), record.max) : max, rate());
    add(record, batch, hide_label, class_of);
  }

  XENT_INLINE Summary<V> summarise(const RowRecord& record, const Element<V>& label,
                                   const Upstream<V>& upstream) const {
    const V label_shift = shift_of(label, record.max);
    V ones = RowRecord::kCountsPeaks ? record.peaks - 1 : splat<V>(-1);
    if constexpr (Loss::kMayHaveLabels) ones += term_of(label_shift);

    Summary<V> row{record.max, record.rest + ones, V{}, V{}, V{}, V{}, -V{}, V{}, V{}};
    const V sum = row.rest + 1;
    const V slope = derivative() == Derivative::kLogits ? transform_.shared_slope() : splat<V>(1);
    row.mass = Loss::kSpreadsMass ? record.mass + one_hot(label) : one_hot(label);
    row.scale = upstream.loss * slope;
    row.scale_over_sum = Math<V>::divide(row.scale, sum);
    if (derivative() != Derivative::kLogits) row.log_sum = Math<V>::log1p(row.rest);
    if (has_z_loss()) row.logsumexp_factor = 2 * z_loss() * logsumexp(row) * row.scale_over_sum;
    if constexpr (RowRecord::kHasStats) {
      if (!keeps_stats()) return row;
      row.logsumexp_factor += Math<V>::divide(upstream.logsumexp * slope, sum);
      row.entropy_factor = Math<V>::divide(-upstream.entropy * slope * rate(), sum);
      row.mean_shift =
          Math<V>::divide(add_term(record.moment, term_of(label_shift), label_shift), sum);
    }
    return row;
  }

  // Returns the row's loss, before any sample weight.
  XENT_INLINE V loss(const RowRecord& record, const Summary<V>& row,
                     const Element<V>& label) const {
    const V loss = without_z_loss(record, row, label);
    return has_z_loss() ? loss + z_loss() * logsumexp(row) * logsumexp(row) : loss;
  }

  // Bounds the size of the row's gradient. `signed_mass` bounds Σ|q|, or is 0 if no q is negative.
  XENT_INLINE V bound_on_outputs(const RowRecord& record, const Summary<V>& row,
                                 const Element<V>& label, V signed_mass) const {
    // With q ≥ 0, |p·Σq − q| is at most Σ q·(1 − p), and so at most the mass and the loss.
    const V mass = Math<V>::abs(row.mass);
    V of_loss = min(Math<V>::abs(without_z_loss(record, row, label)), mass);
    // This leaves room for rounding errors, and keeps the summary finite once it is divided.
    const float least = Loss::kSpreadsMass && problem_.smoothing != 0 ? 0x1p-16F : 0x1p-100F;
    of_loss = Math<V>::max(of_loss, mass * least + 0x1p-100F);
    V bound = Math<V>::abs(row.scale) * Math<V>::max(2 * signed_mass, of_loss) +
              Math<V>::abs(row.logsumexp_factor);
    if (keeps_stats()) {
      // |p·(log p + H)| is at most H, and at most 2H + 1 times the largest p.
      const V entropy = Math<V>::abs(this->entropy(row));
      const V of_entropy = min(entropy * (row.rest + 1), 2 * entropy + 1) + 0x1p-100F;
      bound += Math<V>::abs(row.entropy_factor) * of_entropy / rate();
    }
    return bound;
  }

  XENT_INLINE V logsumexp(const Summary<V>& row) const {
    return row.max * rate() + Math<V>::log1p(row.rest);
  }

  XENT_INLINE V entropy(const Summary<V>& row) const {
    return Math<V>::log1p(row.rest) - row.mean_shift * rate();
  }

  // Computes the outputs of a batch. The label's is wrong, and the walk replaces it with
  // `label_output`.
  template <int kCount>
  XENT_INLINE void outputs(const Summary<V>& row, const Element<V> (&batch)[kCount],
                           V (&values)[kCount]) const {
    const auto shifts = shifted(batch, row.max);
    XENT_UNROLL
    for (int i = 0; i < kCount; ++i) {
      const V shift = shifts.values[i];
      if constexpr (!Loss::kMayReadTargets) {
        const V term = term_of(shift);
        V value = term * (row.mass * row.scale_over_sum + row.logsumexp_factor);
        if constexpr (Loss::kSpreadsMass) value -= batch[i].weight * (spread_ * row.scale);
        values[i] = with_entropy(value, row, term, shift) * shifts.slopes[i];
      } else if (derivative() == Derivative::kLogits) {
        values[i] = gradient(row, batch[i].logit, shift, share(batch[i])) * shifts.slopes[i];
      } else {
        const V surprisal =
            from_logits() ? row.log_sum - shift * rate() : -Math<V>::log(batch[i].logit);
        const V slope = derivative() == Derivative::kTarget ? keep_ * batch[i].weight
                                                            : keep_ * batch[i].target + spread_;
        values[i] = add_term(V{}, slope * row.scale, surprisal);
      }
    }
  }

  XENT_INLINE V output(const Summary<V>& row, const Element<V>& element) const {
    const Element<V> batch[] = {element};
    V values[1];
    outputs(row, batch, values);
    return values[0];
  }

  XENT_INLINE V label_output(const Summary<V>& row, const Element<V>& label) const {
    const Element<V> batch[] = {label};
    const auto shifts = shifted(batch, row.max);
    const V own = Loss::kSpreadsMass ? one_hot(label) + share(label) : one_hot(label);
    return gradient(row, label.logit, shifts.values[0], own) * shifts.slopes[0];
  }

 private:
  static XENT_INLINE V min(V a, V b) { return a < b ? a : b; }

  XENT_INLINE V without_z_loss(const RowRecord& record, const Summary<V>& row,
                               const Element<V>& label) const {
    V loss = from_logits() ? add_term(row.mass * Math<V>::log1p(row.rest), one_hot(label),
                                      -shift_of(label, row.max) * rate())
                           : add_term(V{}, one_hot(label), -Math<V>::log(label.logit));
    if constexpr (Loss::kSpreadsMass) loss -= record.dot * rate();
    return loss;
  }

  XENT_INLINE bool from_logits() const {
    return kProfile != Profile::kGeneral || problem_.from_logits;
  }

  XENT_INLINE Derivative derivative() const {
    return kProfile == Profile::kGeneral ? problem_.derivative : Derivative::kLogits;
  }

  XENT_INLINE bool keeps_stats() const {
    return kProfile == Profile::kStats || (RowRecord::kHasStats && problem_.extras.keeps_stats);
  }

  XENT_INLINE bool has_z_loss() const { return may_scale(kProfile) && problem_.extras.z_loss != 0; }
  XENT_INLINE V z_loss() const { return splat<V>(problem_.extras.z_loss); }

  // Returns v − max for each element, with the transform's slopes.
  template <int kCount>
  XENT_INLINE Transformed<V, kCount> shifted(const Element<V> (&batch)[kCount], V max) const {
    V logits[kCount];
    XENT_UNROLL
    for (int i = 0; i < kCount; ++i) logits[i] = batch[i].logit;
    auto result = transform_.of(logits);
    XENT_UNROLL
    for (int i = 0; i < kCount; ++i) {
      result.values[i] = result.values[i] + (Loss::kMayCap ? batch[i].floor : -V{}) - max;
    }
    return result;
  }

  XENT_INLINE V shift_of(const Element<V>& element, V max) const {
    const Element<V> batch[] = {element};
    return shifted(batch, max).values[0];
  }

  XENT_INLINE V term_of(V shift) const { return Math<V>::exp(shift, rate()); }
  XENT_INLINE V one_hot(const Element<V>& label) const { return keep_ * label.weight; }

  // The element's target mass q, without the label's one-hot part.
  XENT_INLINE V share(const Element<V>& element) const {
    return element.weight * (Loss::kMayReadTargets ? keep_ * element.target + spread_ : spread_);
  }

  XENT_INLINE V with_entropy(V value, const Summary<V>& row, V term, V shift) const {
    return keeps_stats() ? add_term(value, term, row.entropy_factor * (shift - row.mean_shift))
                         : value;
  }

  XENT_INLINE V gradient(const Summary<V>& row, V logit, V shift, V share) const {
    if (!from_logits()) return add_term(V{}, share, -row.scale / logit);
    // Over the common denominator 1 + rest, a confident row's first two terms cancel exactly.
    const V term = term_of(shift);
    V value = ((term * row.mass - share) - share * row.rest) * row.scale_over_sum;
    if constexpr (may_scale(kProfile)) value += term * row.logsumexp_factor;
    return with_entropy(value, row, term, shift);
  }

  V keep_;    // 1 − smoothing
  V spread_;  // smoothing / classes
  Transform<kProfile, V> transform_;
  const Problem& problem_;
};

}  // namespace xent
