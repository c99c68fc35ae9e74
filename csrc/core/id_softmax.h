// The softmax over a row's ids, which are a support. Or over its ids and the rest, which stands for
// all the other classes and comes as their record (see segments.h).
//
// To the gradient the rest is one more class, whose logit is the logsumexp of its own. So the usual
// kernels give their gradient from that record, and write the ids' entries over it.
//
// A `Group` is as in gemm/rows.h. The order of its sums does not depend on a row's padding.
#pragma once

#include <cmath>
#include <cstdint>

#include "core/segments.h"

namespace xent {

enum class IdSoftmaxStep : uint8_t {
  kLogProbs,        // and any stats
  kGradient,        // fills the loss's IdEntries, and writes them to its output if it has one
  kRestForGradient  // copies the rest's record, in the form that a gradient's kernel needs
};

// Its untyped arrays are of the accumulator type.
struct IdSoftmaxProblem {
  Problem loss;  // a slice with labels; any slice records are those of the whole rest
  IdSoftmaxStep step = IdSoftmaxStep::kLogProbs;

  SortedIds ids;                   // ids that do not repeat may have any order
  const int64_t* order = nullptr;  // each id's place before the sort, or null if none has moved
  const void* id_logits = nullptr;

  // The log-probabilities, or for kGradient their upstream gradients. The first `targets` ids
  // before the sort have one. If the columns are one more, the last is the rest's.
  void* values = nullptr;
  int32_t targets = 0;
  int32_t columns = 0;

  // kGradient writes these for each row, if they are given. The first two are the upstream
  // gradients for the rest's kernel. Beside a rest, the third leaves out the entropy's part.
  void* rest_upstream = nullptr;
  void* rest_entropy_upstream = nullptr;
  void* temperature_gradient = nullptr;

  void* records_for_gradient = nullptr;

  XENT_INLINE bool has_rest() const { return loss.extras.slice_records != nullptr; }
};

template <class Acc, class Group>
class IdSoftmax {
 public:
  XENT_INLINE IdSoftmax(const IdSoftmaxProblem& problem, int64_t row, const Group& group)
      : problem_(problem),
        loss_(problem.loss),
        group_(group),
        row_(loss_.layout.locate(row)),
        label_(read_label<Acc>(loss_, row_)),
        formula_(formula_of_row<Profile::kFull, Acc>(loss_, row_.position)),
        first_(row_.position * problem.ids.count) {
    if (problem.has_rest() && label_.kept()) rest_.load(loss_, row_.position);
  }

  XENT_INLINE void run() {
    if (problem_.step == IdSoftmaxStep::kRestForGradient) return copy_rest_for_gradient();
    sum();
    problem_.step == IdSoftmaxStep::kLogProbs ? write_log_probs() : write_gradient();
  }

 private:
  using RowFormula = CrossEntropyFormula<Profile::kFull, Acc>;
  using RowRecord = typename RowFormula::RowRecord;

  // An id, or the rest.
  struct Outcome {
    Acc log_prob;
    Acc complement;  // 1 − p
    Acc deviation;   // of its mean z from the row's
  };

  static XENT_INLINE Acc total_of(const RowRecord& record) { return record.rest + record.peaks; }
  static XENT_INLINE Acc softplus(Acc x) {
    return (x > 0 ? x : 0) + Math<Acc>::log1p(Math<Acc>::exp(-Math<Acc>::abs(x)));
  }

  XENT_INLINE int64_t class_at(int32_t place) const { return problem_.ids.classes[first_ + place]; }
  XENT_INLINE bool counts(int32_t place) const {
    return label_.kept() && class_at(place) < loss_.all_classes;
  }
  XENT_INLINE bool is_first_of_class(int32_t place) const {
    return counts(place) && (place == 0 || class_at(place - 1) != class_at(place));
  }
  XENT_INLINE Acc logit_at(int32_t place) const {
    return static_cast<const Acc*>(problem_.id_logits)[first_ + place];
  }
  XENT_INLINE Acc shift_at(int32_t place) const {
    return formula_.value_of(logit_at(place)) - summary_.max;
  }
  XENT_INLINE int64_t column_of(int32_t place) const {
    return problem_.order != nullptr ? problem_.order[first_ + place] : place;
  }
  XENT_INLINE Acc& value(int64_t column) const {
    return static_cast<Acc*>(problem_.values)[row_.position * problem_.columns + column];
  }
  XENT_INLINE Acc upstream_at(int32_t place) const {
    return counts(place) && column_of(place) < problem_.targets ? value(column_of(place)) : 0;
  }
  XENT_INLINE bool is_rest_empty() const { return total_of(rest_.record) == 0; }

  XENT_INLINE void write_for_row(void* array, Acc result) const {
    if (array != nullptr) static_cast<Acc*>(array)[row_.position] = label_.kept() ? result : 0;
  }

  XENT_INLINE void sum() {
    for (int32_t place = group_.rank(); place < problem_.ids.count; place += group_.size()) {
      if (!is_first_of_class(place)) continue;
      const Element<Acc> batch[] = {Element<Acc>::of(logit_at(place))};
      formula_.absorb(
          of_ids_, batch, [](auto& /*terms*/) XENT_INLINE_LAMBDA {},
          [&](int) XENT_INLINE_LAMBDA { return static_cast<int32_t>(class_at(place)); });
    }
    of_ids_.merge_across(group_, formula_.rate());
    whole_ = of_ids_;
    whole_.merge(rest_.record, formula_.rate());
    summary_ = formula_.summarise(whole_, {-INFINITY, 0, 0, -INFINITY}, {});
    summary_.log_sum = Math<Acc>::log1p(summary_.rest);
  }

  XENT_INLINE Outcome of_id(int32_t place) const {
    const Acc shift = shift_at(place);
    const Acc log_prob = shift * formula_.rate() - summary_.log_sum;
    return {log_prob, -std::expm1(log_prob), (shift - summary_.mean_shift) * formula_.rate()};
  }

  // It follows from the odds of the ids against the rest, so it is precise if either is tiny.
  XENT_INLINE Outcome of_rest() const {
    const RowRecord& rest = rest_.record;
    const Acc log_odds = is_rest_empty() ? total_of(of_ids_) * INFINITY
                                         : (of_ids_.max - rest.max) * formula_.rate() +
                                               Math<Acc>::log(total_of(of_ids_) / total_of(rest));
    const Acc mean_shift = rest.moment / total_of(rest) + (rest.max - summary_.max);
    return {-softplus(log_odds), Math<Acc>::exp(-softplus(-log_odds)),
            (mean_shift - summary_.mean_shift) * formula_.rate()};
  }

  XENT_INLINE void write_log_probs() const {
    for (int32_t place = group_.rank(); place < problem_.ids.count; place += group_.size()) {
      if (column_of(place) >= problem_.targets) continue;
      value(column_of(place)) = label_.loss_given(counts(place) ? of_id(place).log_prob : 0);
    }
    if (group_.rank() != 0) return;
    if (problem_.columns > problem_.targets) {
      value(problem_.targets) = label_.loss_given(of_rest().log_prob);
    }
    if (loss_.extras.rows.argmax == nullptr) return;
    RowStats<Acc> stats;
    if (label_.kept()) {
      // A record's argmax starts at class 0, which a support may lack.
      const bool is_unset = !problem_.has_rest() && whole_.argmax.logit == -INFINITY;
      stats = {formula_.logsumexp(summary_), formula_.entropy(summary_),
               is_unset ? class_at(0) : whole_.argmax.index()};
    }
    write_stats(loss_.extras.rows, row_.position, stats);
  }

  // Returns the gradient of an outcome's z. `others` is the upstream gradient of all the others.
  XENT_INLINE Acc gradient(const Outcome& outcome, Acc own, Acc others) const {
    const auto of_stats = read_upstream<Acc>(loss_.extras.rows, row_.position, 0);
    const Acc shared = add_term(of_stats.logsumexp - others, -of_stats.entropy, outcome.deviation);
    return add_term(own * outcome.complement, Math<Acc>::exp(outcome.log_prob), shared);
  }

  XENT_INLINE void write_gradient() const {
    const bool has_own = problem_.columns > problem_.targets && !is_rest_empty();
    const Acc of_rest = has_own ? value(problem_.targets) : 0;
    // A confident class's gradient is mostly the others' part, which a difference would lose.
    Acc at_max = 0;
    Acc below_max = 0;
    for (int32_t place = group_.rank(); place < problem_.ids.count; place += group_.size()) {
      if (counts(place)) (shift_at(place) == 0 ? at_max : below_max) += upstream_at(place);
    }
    group_.sum(at_max, below_max);

    Acc of_deviations = 0;
    Acc variance = 0;
    for (int32_t place = group_.rank(); place < problem_.ids.count; place += group_.size()) {
      if (!is_first_of_class(place)) {
        write_entry(place, -1, 0);
        continue;
      }
      Acc own = 0;
      for (int32_t at = place; at < problem_.ids.count && class_at(at) == class_at(place); ++at) {
        own += upstream_at(at);
      }
      const Outcome id = of_id(place);
      const bool is_alone_at_max = shift_at(place) == 0 && summary_.rest < 1;
      const Acc others = below_max + of_rest + (is_alone_at_max ? 0 : at_max - own);
      write_entry(place, static_cast<int32_t>(class_at(place)),
                  gradient(id, own, others) * formula_.slope_of(logit_at(place)));
      if (id.log_prob == -INFINITY) continue;  // as it is at every temperature
      of_deviations += own * id.deviation;
      variance = add_term(variance, Math<Acc>::exp(id.log_prob), id.deviation * id.deviation);
    }
    group_.sum(of_deviations, variance);
    if (group_.rank() == 0)
      write_row_gradients(of_rest, at_max + below_max, of_deviations, variance);
  }

  XENT_INLINE void write_entry(int32_t place, int32_t id, Acc entry) const {
    loss_.extras.entries.classes[first_ + place] = id;
    static_cast<Acc*>(loss_.extras.entries.values)[first_ + place] = entry;
    const int32_t index = id - loss_.extras.first_class;
    if (loss_.output.data == nullptr || index < 0 || index >= loss_.classes) return;
    write(loss_.output, row_.output + index * loss_.output.class_stride, entry);
  }

  XENT_INLINE void write_row_gradients(Acc own, Acc of_ids, Acc of_deviations, Acc variance) const {
    const RowArrays& arrays = loss_.extras.rows;
    const auto of_stats = read_upstream<Acc>(arrays, row_.position, 0);
    const Outcome rest = is_rest_empty() ? Outcome{-INFINITY, 0, 0} : of_rest();
    // The rest's kernel takes the upstream gradient of a log-probability, which has the other sign.
    write_for_row(problem_.rest_upstream, -gradient(rest, own, of_ids));
    write_for_row(problem_.rest_entropy_upstream, of_stats.entropy * Math<Acc>::exp(rest.log_prob));

    const Acc mean = (summary_.max + summary_.mean_shift) * formula_.rate();
    const Acc of_entropy = problem_.has_rest() ? 0 : of_stats.entropy * variance;
    const Acc total = add_term(of_deviations, own, rest.deviation) + of_stats.logsumexp * mean;
    write_for_row(problem_.temperature_gradient,
                  (of_entropy - total) / read_temperature<Acc>(arrays, row_.position));
  }

  // A gradient's kernel adds the label's term to the record, and divides by the sum.
  XENT_INLINE void copy_rest_for_gradient() {
    if (group_.rank() != 0) return;
    RowRecord& record = rest_.record;
    if (is_rest_empty()) {
      record.max = rest_.label_logit = 0;
    } else if (loss_.extras.capped) {  // even a logit of −inf then has a term
      const Acc shift = formula_.value_of(-INFINITY) - record.max;
      const Acc term = Math<Acc>::exp(shift, formula_.rate());
      record.rest -= term;
      record.moment -= term * shift;
    }
    rest_.store(static_cast<Acc*>(problem_.records_for_gradient) +
                row_.position * kSliceRecordValues);
  }

  const IdSoftmaxProblem& problem_;
  const Problem& loss_;
  const Group& group_;
  Offsets row_;
  Label<Acc> label_;
  RowFormula formula_;
  int64_t first_;  // the row's first place among all ids
  SliceRecord<RowRecord, Acc> rest_{RowRecord::empty(), -INFINITY};
  RowRecord of_ids_ = RowRecord::empty();
  RowRecord whole_ = RowRecord::empty();
  Summary<Acc> summary_{};
};

}  // namespace xent
